"""Making up the inputs that are not state, when `steps=` is only a number."""

from __future__ import annotations

import numpy as np
import torch

from ..model.arguments.arrays import to_tensor
from ..model.arguments.call import Tensors
from ..model.reference import Reference
from ..probes.domains.integers import Integers
from ..probes.domains.kinds import Domain, Draw, Floats, Mask
from ..probes.eager.inputs import TorchRandom, example_domains


class StepDrawer:
    """Values like the example's. Positions advance, and a mask that spans the state grows."""

    def __init__(self, reference: Reference) -> None:
        self._eager = reference.eager
        domains = example_domains(reference)
        self._domains = {name: domains[name] for name in domains if name not in reference.carry}

    def next(self, step: str, last: Tensors, state: Tensors) -> Tensors:
        generator = TorchRandom(self._eager.generator(step))
        # A cache that went from 5 tokens to 6 gives {6: 1}: a mask of length 6 is to grow by 1.
        growth = {
            now: now - before
            for name, tensor in state.items()
            for now, before in zip(tensor.shape, last[name].shape, strict=True)
            if now > before
        }
        drawn = {
            name: self._drawn(name, last[name], growth, generator) if name not in state else tensor
            for name, tensor in last.items()
        }
        advanced = {
            name: positions
            for name, domain in self._domains.items()
            if (positions := _advanced(domain, last[name], growth)) is not None
        }
        # Only eager torch can tell a position from a flag or a code that starts at 0.
        if advanced and self._eager.attempt({**drawn, **state, **advanced}) is None:
            return drawn
        return {**drawn, **advanced}

    def _drawn(
        self, name: str, last: torch.Tensor, growth: dict[int, int], generator: TorchRandom
    ) -> torch.Tensor:
        domain, draw = self._domains[name], Draw(tuple(last.shape), generator)
        if isinstance(domain, Mask) and (more := growth.get(last.shape[-1])):
            return torch.cat([last, last.new_full((*last.shape[:-1], more), domain.kept)], -1)
        if isinstance(domain, Floats) and domain.is_constant and last.numel() > 1:
            low, high = domain.declared or (domain.span[0] - 1, domain.span[1] + 1)
            return to_tensor(domain.cast(low + (high - low) * draw.uniform()), last)
        drawn = None if isinstance(domain, Mask) else domain.like_example(draw)
        return last if drawn is None else to_tensor(drawn, last)


def _advanced(domain: Domain, last: torch.Tensor, growth: dict[int, int]) -> torch.Tensor | None:
    """The next positions, if the input counts up along its last axis and its range goes on."""
    if not isinstance(domain, Integers) or not (np.diff(np.atleast_1d(domain.example)) == 1).all():
        return None
    width = last.shape[-1] if last.dim() else 1
    later = last + width
    if domain.is_bounded:
        return later if int(later.max()) <= domain.whole_range()[1] else None
    # A single number may be a length instead, unless it starts at 0 or keeps up with a cache.
    return later if width > 1 or not domain.span[0] or int(later.max()) in growth else None

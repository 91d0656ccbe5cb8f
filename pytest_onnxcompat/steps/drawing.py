"""Making up the inputs that are not state, when `steps=` is only a number."""

from __future__ import annotations

import torch

from ..model.arguments.call import Tensors
from ..model.reference import Reference
from ..probes.domains.kinds import Draw, Floats, Mask
from ..probes.observe.observation import Observation
from ..probes.observe.observer import observe
from ..probes.search import domain_of


class StepDrawer:
    """Values like the example's. Positions advance, and a mask that spans the state grows."""

    def __init__(self, reference: Reference) -> None:
        self._eager = reference.eager
        seen = observe(reference.eager, reference.call.tensors) or Observation()
        drawn = [name for name in reference.call.tensors if name not in reference.carry]
        self._domains = {name: domain_of(reference, name, seen) for name in drawn}

    def next(self, step: str, last: Tensors, state: Tensors) -> Tensors:
        generator = self._eager.generator(step)
        # A cache that went from 5 tokens to 6 gives {6: 1}: a mask of length 6 is to grow by 1.
        growth = {
            now: now - before
            for name, tensor in state.items()
            for now, before in zip(tensor.shape, last[name].shape, strict=True)
            if now > before
        }
        return {
            name: self._drawn(name, last[name], growth, generator) if name not in state else tensor
            for name, tensor in last.items()
        }

    def _drawn(
        self, name: str, last: torch.Tensor, growth: dict[int, int], generator: torch.Generator
    ) -> torch.Tensor:
        domain, draw = self._domains[name], Draw(tuple(last.shape), generator)
        if isinstance(domain, Mask) and (more := growth.get(last.shape[-1])):
            return torch.cat([last, last.new_full((*last.shape[:-1], more), domain.kept)], -1)
        if "pos" in name.lower() and not last.is_floating_point() and last.dtype != torch.bool:
            return last + (last.shape[-1] if last.dim() else 1)
        if isinstance(domain, Floats) and domain.is_constant and last.numel() > 1:
            low, high = domain.declared or (domain.span[0] - 1, domain.span[1] + 1)
            return domain.cast(low + (high - low) * draw.uniform())
        drawn = None if isinstance(domain, Mask) else domain.like_example(draw)
        return last if drawn is None else drawn

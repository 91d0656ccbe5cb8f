"""The other inputs of steps that the user gave only a number of."""

from __future__ import annotations

import torch

from ..model.arguments.call import Tensors
from ..model.eager.randomness import derive_seed
from ..model.reference import Reference
from ..probes.domains.kinds import Draw, Floats, Mask
from ..probes.observe.observation import Observation
from ..probes.observe.observer import observe
from ..probes.search import domain_of


class StepDrawer:
    """Values like the example's. Positions advance, and a mask that spans the state grows."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        seen = observe(reference.eager, reference.call.tensors) or Observation()
        self._domains = {
            name: domain_of(reference, name, seen, ())
            for name in reference.call.tensors
            if name not in reference.carry
        }

    def next(self, step: str, last: Tensors, state: Tensors) -> Tensors:
        seed = derive_seed(self._reference.eager.seed, step)
        generator = torch.Generator().manual_seed(seed)
        # By the size that an axis of the state has now, how much it has just grown.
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

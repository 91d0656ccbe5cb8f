"""Between a torch model's inputs, and the arrays that the search makes."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ...core.recording import Array, Arrays, Case
from ...model.arguments.call import Tensors
from ...model.reference import Reference, as_values
from ..domains.kinds import Domain
from ..domains.reading import domains_of
from ..observe.observation import Observation
from ..observe.observer import observe


@dataclass(frozen=True)
class TorchRandom:
    """Baselines and markers name probes, so a torch model's are drawn by torch's generator."""

    generator: torch.Generator

    def random(self, size: tuple[int, ...]) -> Array:
        return torch.rand(size, generator=self.generator, dtype=torch.float64, device="cpu").numpy()

    def standard_normal(self, size: tuple[int, ...]) -> Array:
        drawn = torch.randn(size, generator=self.generator, dtype=torch.float64, device="cpu")
        return drawn.numpy()


def arrays_of(case: Case, likes: Tensors) -> Arrays:
    return {n: as_values(array, likes[n]) for n, array in case.inputs.items()}


def example_domains(reference: Reference) -> dict[str, Domain]:
    seen = observe(reference.eager, reference.call.tensors) or Observation()
    return domains_of(arrays_of(reference.example, reference.call.tensors), reference.ranges, seen)

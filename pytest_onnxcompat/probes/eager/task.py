"""The search for probes and pieces, for a torch model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ...core.recording import Case, Recording
from ...graph.axes import Axis, dynamic_axes
from ...model.eager.runs import threads_at_most
from ...model.reference import Reference
from ..automatic import Probes, Task
from ..generate.sizes import SizeProbes
from ..search import Scope
from .piecewise import EagerPiecewise
from .search import EagerSearch

_TINY = 5e5  # elements that the example makes, and weights


@dataclass(frozen=True)
class EagerTask(Task):
    reference: Reference

    @cached_property
    def axes(self) -> list[Axis]:
        request = self.reference.request
        declared = self.reference.axes
        axes = declared or (
            [] if request.settings or request.part else dynamic_axes(self.recording)
        )
        return [axis for axis in axes if not axis.is_stepped]

    def pieces(self, folder: Path, probes: Sequence[Case] | None = None) -> EagerPiecewise:
        scope = replace(_scope(self.reference, self.varying), stays_in_range=self.stays_in_range)
        search = EagerSearch(self.reference, self.recording, scope)
        return EagerPiecewise(search, self.to_cut, self.witness, folder, probes, bool(self.axes))

    def probes(self, folder: Path) -> Probes:
        eager, state = self.reference.eager, self.reference.eager.state
        if self.reference.request.has_own_assertions:
            return Probes()
        # For each small operator, threads would wait for the core on which a backend is building.
        is_tiny = eager.usual_cost.elements + sum(t.numel() for t in state.tensors) < _TINY
        with state.in_a_series(), threads_at_most(1 if is_tiny else None):
            probes = super().probes(folder)
        # If the model writes to its weights unseen, some calls did not start from the right ones.
        return super().probes(folder) if state.hides_writes else probes


def varying_in_eager(
    reference: Reference, axes: Sequence[Axis], recording: Recording
) -> list[Axis]:
    """Those of the axes at which eager torch takes another size."""
    if not (axes := [axis for axis in axes if axis.is_understood]):
        return []
    with np.errstate(all="ignore"):
        sizes = SizeProbes(EagerSearch(reference, recording, _scope(reference, axes)), axes)
        sizes.probe_near()
    return [axis for group in sizes.layout.free if sizes.has_moved(group) for axis in group.axes]


def _scope(reference: Reference, axes: Sequence[Axis]) -> Scope:
    request = reference.request
    return Scope(axes, reference.ranges, False, request.effort, request.auto_probes)

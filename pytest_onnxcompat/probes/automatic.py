"""The search for probes: more inputs for one export, to find what the export took for granted."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..backends.isolation.worker import Worker
from ..core.recording import Case, PieceGoal, Pieces, Recording
from ..core.result import Goal
from ..model.arguments.axes import Axis, dynamic_axes
from ..model.reference import Reference
from ..pieces.comparing import Bench
from .generate.axis_groups import is_fixed
from .generate.decisions import probe_decisions, settle_decisions
from .generate.doubts import probe_doubts
from .generate.far_sizes import probe_far, reach_far, reach_thresholds, settle_far
from .generate.sizes import SizeProbes
from .generate.sweep import sweep
from .generate.values import probe_ends, probe_near_example, probe_widely, settle_values
from .hidden_modules import settle_modules
from .piecewise import Piecewise
from .search import Search


class Probes(NamedTuple):
    cases: tuple[Case, ...] = ()
    second_round: tuple[Case, ...] = ()
    goals: tuple[Goal, ...] = ()
    notes: tuple[str, ...] = ()
    pieces: Pieces | None = None


@dataclass(frozen=True)
class Task:
    """What a search is for."""

    reference: Reference
    recording: Recording  # as it was exported
    # Values stay within the example's range unless `ranges=` gives another.
    stays_in_range: bool
    to_cut: Recording  # the same, or its graph after a transform that keeps the precision
    witness: Worker

    @cached_property
    def axes(self) -> list[Axis]:
        request = self.reference.request
        declared = self.reference.axes
        axes = declared or (
            [] if request.settings or request.part else dynamic_axes(self.recording)
        )
        return [axis for axis in axes if not axis.is_stepped]

    @cached_property
    def varying(self) -> list[Axis]:
        return [a for a in self.axes if a.is_understood and not is_fixed(a, self.recording)]

    def search(self) -> Search:
        return Search(self.reference, self.recording, self.varying, self.stays_in_range)

    def pieces(self, search: Search, folder: Path, probes: Sequence[Case]) -> Piecewise:
        cases = [self.reference.example, *(case for case in probes if case.origin)]
        return Piecewise(search, self.to_cut, self.witness, folder, cases, bool(self.axes))


def find_probes(task: Task, folder: Path) -> Probes:
    """The probes that eager torch accepts, and the goals that they and the user's own reach.

    The result is never cached: it depends on code and data that no run of the model has to touch.
    """
    reference = task.reference
    if reference.request.auto_probes is None:
        return Probes()
    with reference.eager.state.in_a_series():
        probes = _searched(task, folder)
    # If the model writes to its weights unseen, some calls did not start from the right ones.
    return _searched(task, folder) if reference.eager.state.hides_writes else probes


def _searched(task: Task, folder: Path) -> Probes:
    search, is_on = task.search(), task.reference.request.auto_probes
    sizes = SizeProbes(search, task.varying)
    if is_on:
        probe_near_example(search)
        sizes.probe_near()
        probe_widely(search)
        search.renew_calls()
        probe_far(sizes)
        sizes.probe_jointly()
        probe_decisions(search)
    pieces = task.pieces(search, folder, [trial.case for trial in search.trials])
    if is_on:
        search.begin_second_round()
        probe_ends(search)
        reach_far(sizes)
        sweep(sizes)
        search.renew_calls()
        reach_far(sizes)  # the sweep may have shown that a decision depends on a size
        reach_thresholds(sizes, pieces)
        probe_decisions(search, pieces)
        probe_doubts(search)
        pieces.compare()
        settle_far(sizes)
        settle_values(search)
    notes = tuple(sizes.settle(task.axes))
    settle_decisions(search, pieces)
    settle_modules(search)
    joined, why_not = pieces.settled()
    made = [trial.case for trial in (*search.trials, *search.doubtful)]
    return Probes(
        tuple(case for case in made if case.origin and not case.origin.goal),
        tuple(case for case in made if case.origin and case.origin.goal),
        search.settled_goals(),
        (*notes, *why_not),
        joined,
    )


def follow_up(
    task: Task, found: Probes, differing: Sequence[PieceGoal], bench: Bench
) -> tuple[dict[str, Goal], list[Case]]:
    """For the pieces that differ on a backend alone: their goals, and the probes that reach them.

    The model is traced and cut again, since the backends of a test each have a model of their own.
    """
    search, known = task.search(), [*task.reference.given, *found.cases, *found.second_round]
    search.begin_second_round()
    before = len(search.trials)
    with tempfile.TemporaryDirectory(prefix="onnxcompat-") as folder:
        pieces = task.pieces(search, Path(folder), found.cases)
        goals = {p.output: goal for p in differing if (goal := pieces.follow_up(p, bench, known))}
    return goals, [trial.case for trial in (*search.trials[before:], *search.doubtful)]


def varying_in_eager(
    reference: Reference, axes: Sequence[Axis], recording: Recording
) -> list[Axis]:
    """Those of the axes at which eager torch takes another size."""
    if not (axes := [axis for axis in axes if axis.is_understood]):
        return []
    sizes = SizeProbes(Search(reference, recording, axes, stays_in_range=False), axes)
    sizes.probe_near()
    return [axis for group in sizes.layout.free if sizes.has_moved(group) for axis in group.axes]

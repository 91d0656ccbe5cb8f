"""The search for probes: more inputs for one export, to find what the export took for granted."""

from __future__ import annotations

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..backends.isolation.worker import Worker
from ..backends.profiles import Profile
from ..core.progress import doing
from ..core.recording import Case, PieceGoal, Pieces, Recording
from ..core.result import Goal
from ..graph.axes import Axis
from ..pieces.comparing import Bench
from .generate.axis_groups import is_fixed
from .generate.decisions import probe_decisions, settle_decisions
from .generate.doubts import probe_doubts
from .generate.far_sizes import probe_far, reach_far, reach_thresholds, settle_far
from .generate.sizes import SizeProbes
from .generate.sweep import sweep
from .generate.values import probe_ends, probe_near_example, probe_widely, settle_values
from .piecewise import Piecewise


class Probes(NamedTuple):
    cases: tuple[Case, ...] = ()
    second_round: tuple[Case, ...] = ()
    goals: tuple[Goal, ...] = ()
    notes: tuple[str, ...] = ()
    pieces: Pieces | None = None


@dataclass(frozen=True)
class Task(ABC):
    """What a search is for. A torch model and a file each have a subclass."""

    recording: Recording  # as it was exported
    stays_in_range: bool
    to_cut: Recording  # the same, or its graph after a transform that keeps the precision
    witness: Worker
    profiles: Sequence[Profile] = field(default=(), kw_only=True)  # those of any backend

    @property
    @abstractmethod
    def axes(self) -> list[Axis]:
        """All that are meant to be dynamic."""

    @property
    def varying(self) -> list[Axis]:
        return [a for a in self.axes if a.is_understood and not is_fixed(a, self.recording)]

    @abstractmethod
    def pieces(self, folder: Path, probes: Sequence[Case] | None = None) -> Piecewise:
        """With a new search. They are cut on one of its first round, or else of these probes."""

    def probes(self, folder: Path) -> Probes:
        """The probes that the model accepts, and the goals that they and the user's own reach.

        They are never cached: they depend on code and data that no run of the model has to touch.
        """
        with doing("searching for probes"), np.errstate(all="ignore"):
            return _searched(self.pieces(folder), self)

    def follow_up(
        self, found: Probes, differing: Sequence[PieceGoal], bench: Bench
    ) -> tuple[dict[str, Goal], list[Case]]:
        """For the pieces that differ on a backend alone: their goals, and probes that reach them.

        The model is traced and cut again, since each backend of a test has a model of its own.
        """
        with np.errstate(all="ignore"), tempfile.TemporaryDirectory(prefix="onnxcompat-") as folder:
            pieces = self.pieces(Path(folder), found.cases)
            search, before = pieces.search, len(pieces.search.trials)
            search.begin_second_round()
            known = [*search.given, *found.cases, *found.second_round]
            goals = {p.output: g for p in differing if (g := pieces.follow_up(p, bench, known))}
        return goals, [trial.case for trial in (*search.trials[before:], *search.doubtful)]


def _searched(pieces: Piecewise, task: Task) -> Probes:
    search, is_on = pieces.search, pieces.search.is_on
    sizes = SizeProbes(search, task.varying)
    if is_on:
        probe_near_example(search)
        sizes.probe_near()
        probe_widely(search)
        search.probe_own()
        search.renew_calls()
        probe_far(sizes)
        sizes.probe_jointly()
        probe_decisions(search)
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
    joined, why_not = pieces.settled()
    made = [trial.case for trial in (*search.trials, *search.doubtful)]
    goals = search.settled_goals()  # the corners come after them, since not all backends get those
    made[:0] = sizes.at_corners(task.profiles) if is_on else ()
    return Probes(
        tuple(case for case in made if case.origin and not case.origin.goal),
        tuple(case for case in made if case.origin and case.origin.goal),
        goals,
        (*notes, *why_not),
        joined,
    )

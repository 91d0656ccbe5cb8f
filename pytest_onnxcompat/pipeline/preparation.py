"""The stage `prepare`: from a model to a recording, which all the backends then get.

This is what a torch model, in `prepare.py`, and a file, in `of_file.py`, have in common.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..cache.shared import Shared
from ..compare.cases import Comparer
from ..core.outcome import Tracker
from ..core.recording import Case, Graph, LiveModel, Recording, Sampling
from ..core.result import BackendUnavailable, Stage
from ..core.tolerance import Tolerance
from ..execute.backend import Prepared
from ..execute.head_start import give_head_start
from ..execute.pieces import FollowUp
from ..probes.automatic import Task
from ..transforms.applying import audited, run_audit, transformed
from ..transforms.chain import Transform, chain_name
from .resources import Resources


@dataclass(frozen=True)
class Context:
    """What a check gets from its test and its run, beside its own arguments."""

    resources: Resources
    seed: int
    shared: Shared
    chain: Sequence[Transform] = ()
    tolerances: Sequence[Tolerance] = ()
    waiting: Sequence[str] = ()  # the backends that are still to get the graph, and may start on it


class Preparation(ABC):
    """Its attributes hold how far the work got, which a failed cell has to show as well."""

    def __init__(self, context: Context, is_transform_optional: bool) -> None:
        self._context, self._is_transform_optional = context, is_transform_optional
        self.tracker = Tracker()
        self.shared = context.shared
        self.graph: Graph | None = None
        self.output_names: tuple[str, ...] = ()
        self.follow_up: FollowUp | None = None

    def prepared(self) -> Prepared:
        __tracebackhide__ = True
        context, comparer = self._context, None
        with self.tracker:
            comparer = Comparer(self.record(), self._live(), context.tolerances)
        outcome, names = self.tracker.outcome, self.output_names
        prepared = Prepared(outcome, comparer, self.graph, names, context.chain, self.shared)
        return replace(prepared, follow_up=self.follow_up)

    @abstractmethod
    def record(self) -> Recording: ...

    @abstractmethod
    def _live(self) -> LiveModel: ...

    @abstractmethod
    def _data(self, recording: Recording, folder: Path) -> tuple[Case, ...]: ...

    @abstractmethod
    def _task(self, recording: Recording, stays_in_range: bool, to_cut: Recording) -> Task | None:
        """None if there can be no search."""

    @abstractmethod
    def _sampling(self, recording: Recording) -> Sampling | None: ...

    def _extended(self, exported: Recording) -> Recording:
        """With the user's data and our probes, and after its transforms."""
        __tracebackhide__ = True
        chain, stage = self._context.chain, self.tracker.stage
        self._give_head_start(exported)
        with stage(Stage.REFERENCE):
            data = self.shared.obtain("data", partial(self._data, exported))
            # A transform may lower the precision, and is calibrated on what it will then be given.
            recording = self._with_probes(exported, data, bool(chain or exported.graph.precision))
        if chain:
            recording = self._transform(recording)
        if chain and not recording.graph.precision:  # so it gets the wider probes after all
            with stage(Stage.REFERENCE):
                source = self._with_probes(exported, data, stays_in_range=False, to_cut=recording)
            recording = replace(recording, cases=source.cases, untransformed=source)
            recording = replace(recording, goals=source.goals, second_round=source.second_round)
            recording = replace(recording, pieces=source.pieces)
        return recording

    def _give_head_start(self, exported: Recording) -> None:
        context, resources = self._context, self._context.resources
        if not (context.chain or exported.part or resources.settings.measures_latency):
            # The later backends get this very graph only if the check can be shared.
            names = context.waiting if self.shared.key else context.waiting[:1]
            give_head_start([resources.pool.workers[name] for name in names], exported)

    def _finished(self, recording: Recording) -> Recording:
        __tracebackhide__ = True
        worker, shared = self._context.resources.pool.for_transforms, self._after_transform
        with self.tracker.stage(Stage.REFERENCE):
            if sampling := shared.remember("draws", lambda: self._sampling(recording)):
                recording = _with_sampling(recording, sampling)
        with self.tracker.stage(Stage.TRANSFORM if self._context.chain else Stage.VALIDATE):
            found = shared.remember("audit", lambda: run_audit(recording, worker))
            return audited(recording, found)

    @property
    def _after_transform(self) -> Shared:
        return self.shared.within(chain_name(self._context.chain))

    def _with_probes(
        self,
        exported: Recording,
        data: tuple[Case, ...],
        stays_in_range: bool,
        to_cut: Recording | None = None,
    ) -> Recording:
        if (task := self._task(exported, stays_in_range, to_cut or exported)) is None:
            return replace(exported, cases=(*exported.cases, *data))
        task = replace(task, profiles=self._context.resources.profiles)
        shared = self._after_transform if to_cut else self.shared
        probes = shared.obtain(f"probes {stays_in_range}", task.probes)
        self.follow_up = partial(task.follow_up, probes)
        return replace(
            exported,
            cases=(*exported.cases, *data, *probes.cases),
            notes=(*exported.notes, *probes.notes),
            goals=probes.goals,
            second_round=probes.second_round,
            pieces=probes.pieces,
        )

    def _transform(self, source: Recording) -> Recording:
        chain, resources = self._context.chain, self._context.resources
        is_for_float32 = self._is_transform_optional and chain_name(chain) != "ir9"
        if is_for_float32 and source.graph.precision:
            raise BackendUnavailable(f"the graph is {source.graph.precision} already")
        worker, cache = resources.pool.for_transforms, resources.cache
        with self.tracker.stage(Stage.TRANSFORM):
            recording = self._after_transform.obtain(
                "graph", lambda to: transformed(source, chain, to, worker, worker.timeout, cache)
            )
        self.graph = recording.graph
        return recording


def _with_sampling(recording: Recording, sampling: Sampling) -> Recording:
    source = recording.untransformed and _with_sampling(recording.untransformed, sampling)
    left_out = tuple(sampling.draws)
    return replace(recording, sampling=sampling, left_out=left_out, untransformed=source)

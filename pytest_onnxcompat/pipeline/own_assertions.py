"""An exported and a loaded model, for tests that bring their own assertions."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ..backends.isolation.worker import Session
from ..backends.pool import WorkerPool
from ..compare.cases import Comparer
from ..core.inputs import Inputs
from ..core.outcome import Outcome, Tracker
from ..core.recording import Case
from ..core.result import (
    BackendUnavailable,
    CannotGoOn,
    Cell,
    Fault,
    Stage,
    StageError,
    Status,
    TensorInfo,
    mistake,
)
from ..diagnose.runner import Runner
from ..execute.backend import Executed, Prepared, build, recorded_facts
from ..execute.calls import run
from ..execute.timing import time_example
from ..graph.cutting import Cutter
from ..graph.model import read_model
from ..graph.nodes import Node, node_table
from ..graph.writing import private_copy
from ..model.arguments.arrays import restructure, to_array
from ..report.remarks import NEVER_CALLED
from ..verdict.judge import Judge
from .live import TorchModel
from .resources import Resources
from .stages import Keep, described, diagnosed


class ExportedModel:
    """A valid ONNX graph. Its file lasts until the test ends."""

    def __init__(self, prepared: Prepared, pool: WorkerPool, cleanup: contextlib.ExitStack) -> None:
        comparer = prepared.comparer
        assert comparer is not None
        self._comparer, self._recording, self._pool = comparer, comparer.recording, pool
        self._cleanup, self._prepared = cleanup, replace(prepared, outcome=Outcome(), shared=None)

    def __repr__(self) -> str:
        return f"<ExportedModel {self._recording.graph.path}>"

    @cached_property
    def path(self) -> Path:
        """A copy that the test may change. From then on it is the file that a backend loads."""
        graph = self._recording.graph
        copy = self._cleanup.enter_context(private_copy(graph.path))
        self._recording = replace(self._recording, graph=replace(graph, path=copy))
        self._comparer = replace(self._comparer, recording=self._recording)
        return copy

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The graph's inputs, each with a `name`, `dtype` and `shape`."""
        return self._recording.graph.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._recording.graph.outputs

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Each with `name`, `op_type`, `inputs`, `outputs`, `attributes`, `module`, `source`."""
        graph = self._recording.graph
        nodes = node_table(read_model(graph.path), graph.modules)
        unknown = [index for index, node in enumerate(nodes) if node.has_unknown_shapes]
        if not unknown:
            return nodes
        feed = self._recording.feed(self._recording.cases[0])
        with tempfile.TemporaryDirectory(prefix="onnxcompat-") as scratch:
            runner = Runner(Path(scratch), math.inf)
            values = runner.values([*self._pool.witnesses.values()], Cutter(graph), unknown, feed)
        return tuple(node.with_shapes_from(values) for node in nodes)


class OwnAssertions:
    """What such a test exports, loads and calls, which all adds up to one cell."""

    def __init__(self, resources: Resources, backend: str) -> None:
        self._resources, self._worker = resources, resources.pool.workers[backend]
        self._tracker = Tracker()
        self._last = Prepared(Outcome())  # the model that the test last worked on
        self._sessions = contextlib.ExitStack()
        self._session: Session | None = None  # the last that was opened, for its log
        self._has_loaded = False
        self._answered: tuple[Session, Comparer] | None = None  # the last that gave an output

    def exported(self, prepared: Prepared) -> ExportedModel:
        """A failed export is raised, and counts only if the test does not catch it."""
        __tracebackhide__ = True
        self._last, outcome = prepared, prepared.outcome
        found = replace(outcome, faults=(), error=None) + recorded_facts(prepared.comparer)
        self._tracker.outcome = replace(self._tracker.outcome, exporter=None) + found
        if prepared.comparer is None:
            raise outcome.error or StageError(*outcome.faults)
        return ExportedModel(prepared, self._resources.pool, self._sessions)

    def load(self, exported: ExportedModel) -> Callable[..., Any]:
        __tracebackhide__ = True
        if not isinstance(exported, ExportedModel):
            raise mistake(
                f"load() takes what onnx_export returns, not a {type(exported).__name__}. "
                "For a file of your own, use onnx_export(model, args, onnx_model=path)"
            )
        graph = exported._recording.graph
        self._last = replace(exported._prepared, comparer=exported._comparer, graph=graph)
        session = self._session = self._sessions.enter_context(Session(self._worker, graph.path))
        with self._watched():
            self._tracker.add(runtime=self._worker.runtime())
            build(session, exported._recording, self._tracker)
        self._has_loaded = True
        return partial(self._call, session, exported._comparer)

    def add_faults(self, faults: Iterable[Fault]) -> None:
        known = self._tracker.outcome.faults
        self._tracker.add(faults=tuple(fault for fault in faults if fault not in known))

    @property
    def has_a_cell(self) -> bool:
        outcome = self._tracker.outcome
        return bool(outcome.faults or outcome.skipped) or outcome.reached.order >= Stage.LOAD.order

    def cell(self, judge: Judge, keep: Keep) -> Cell:
        """It is `ran` only if the test's assertions had an output of the backend's to judge."""
        with Tracker() as starting:
            starting.add(runtime=self._worker.runtime())
        self.add_faults(starting.outcome.faults)
        outcome = self._tracker.outcome + replace(starting.outcome, faults=())
        outcome += described(self._last)
        if self._answered and self._resources.settings.measures_latency:
            outcome += time_example(*self._answered, outcome)
        if not (self._has_loaded or outcome.skipped):
            outcome += Outcome(skipped="the test never loaded a model into this backend")
        cell = judge.cell(outcome, Status.RAN if self._answered else Status.BUILT)
        if cell.status is Status.BUILT and not cell.message:
            return replace(cell, message=f"built, not run: {NEVER_CALLED}")
        # What the test called the model with is not kept, so a failed run cannot be repeated.
        if not cell.stage or cell.stage.order >= Stage.RUN.order:
            return cell
        executed = Executed(outcome, self._session.log if self._session else "")
        return diagnosed(cell, self._last, executed, self._resources, keep)

    def close(self) -> None:
        self._sessions.close()

    def _call(self, session: Session, comparer: Comparer, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the model's arguments, and returns the backend's outputs in its structure."""
        __tracebackhide__ = True
        assert isinstance(comparer.live, TorchModel)
        recording, reference = comparer.recording, comparer.live.reference
        tensors = reference.call.tensors_of(Inputs(args, kwargs), "the call")
        if self._worker.runtime().cannot_run:
            raise CannotGoOn
        feed = recording.feed(Case("the call", {n: to_array(t) for n, t in tensors.items()}))
        with self._watched(), self._tracker.stage(Stage.RUN):
            outputs = run(session, recording.graph, feed)
        self._answered = session, comparer
        return restructure(recording.named(outputs), reference.structure)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except BackendUnavailable as reason:
            self._tracker.add(skipped=str(reason))
            raise CannotGoOn from None
        except StageError as error:
            # A test may expect a refusal and catch it. A crash is no refusal.
            self.add_faults(f for f in error.faults if f.cause.is_fatal or not f.is_about_model)
            raise

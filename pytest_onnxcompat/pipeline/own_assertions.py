"""An exported and a loaded model, for tests that bring their own assertions."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..backends.isolation.worker import Session
from ..backends.pool import WorkerPool
from ..core.outcome import Outcome
from ..core.recording import Case, Recording
from ..core.result import (
    BackendUnavailable,
    CannotGoOn,
    Cell,
    Stage,
    StageError,
    Status,
    TensorInfo,
)
from ..diagnose.runner import Runner
from ..execute.calls import build, run
from ..execute.timing import time_example
from ..graph.cutting import Cutter
from ..graph.model import read_model
from ..graph.nodes import Node, node_table
from ..model.arguments.arrays import restructure, to_array
from ..model.arguments.call import Inputs
from ..report.remarks import NEVER_CALLED
from ..verdict.judge import Judge
from .live import TorchModel


class ExportedModel:
    """A valid ONNX graph. Its file lasts until the test ends."""

    def __init__(self, recording: Recording, live: TorchModel, pool: WorkerPool) -> None:
        self._recording, self._live, self._pool = recording, live, pool

    def __repr__(self) -> str:
        return f"<ExportedModel {self.path}>"

    @property
    def path(self) -> Path:
        return self._recording.graph.path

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
        nodes = node_table(read_model(self.path), graph.modules)
        unknown = [index for index, node in enumerate(nodes) if node.has_unknown_shapes]
        if not unknown:
            return nodes
        feed = self._recording.feed(self._recording.cases[0])
        with tempfile.TemporaryDirectory(prefix="onnxcompat-") as scratch:
            runner = Runner(Path(scratch), math.inf, lambda _: None)
            values = runner.values([*self._pool.witnesses.values()], Cutter(graph), unknown, feed)
        return tuple(node.with_shapes_from(values) for node in nodes)


class LoadedModel:
    """Takes the model's arguments, and returns the backend's outputs in the model's structure."""

    def __init__(self, exported: ExportedModel, session: Session, outcome: Outcome) -> None:
        self._recording, self._reference = exported._recording, exported._live.reference
        self._live = exported._live
        self._session = session
        self._outcome = outcome
        self._has_answered = False
        with self._watched():
            outcome.runtime = session.worker.runtime()
            build(session, self._recording, outcome)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        recording = self._recording
        tensors = self._reference.call.tensors_of(Inputs(args, kwargs), "the call")
        if self._session.worker.runtime().cannot_run:
            raise CannotGoOn
        feed = recording.feed(Case("the call", {n: to_array(t) for n, t in tensors.items()}))
        with self._watched(), self._outcome.stage(Stage.RUN):
            outputs = run(self._session, recording.graph, feed)
        self._has_answered = True
        return restructure(recording.named(outputs), self._reference.structure)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except BackendUnavailable as reason:
            self._outcome.skipped = str(reason)
            raise CannotGoOn from None
        except StageError as error:
            # A test may expect a refusal and catch it. A crash is no refusal.
            self._outcome.faults += [
                fault for fault in error.faults if fault.cause.is_fatal or not fault.is_about_model
            ]
            raise


def time_last_called(loaded: Sequence[LoadedModel], outcome: Outcome) -> None:
    for model in [model for model in loaded if model._has_answered][-1:]:
        time_example(model._session, model._recording, model._live, outcome)


def concluded(judge: Judge, outcome: Outcome, loaded: Sequence[LoadedModel]) -> Cell:
    """The cell is `ran` only if the test's assertions had an output of the backend's to judge."""
    if any(model._has_answered for model in loaded):
        return judge.cell(outcome, Status.RAN)
    if not loaded and not outcome.skipped:
        outcome.skipped = "the test never loaded a model into this backend"
    cell = judge.cell(outcome, Status.BUILT)
    if cell.status is Status.BUILT and not cell.message:
        return replace(cell, message=f"built, not run: {NEVER_CALLED}")
    return cell

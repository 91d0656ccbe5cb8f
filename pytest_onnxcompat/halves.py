"""An exported and a loaded model, for tests that bring their own assertions."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from .backends.base import BackendUnavailable
from .backends.worker import Session
from .diagnose.lab import Lab
from .execute import build, run
from .export.arrays import restructure
from .export.binding import Binding
from .export.call import Inputs
from .export.conversion import Conversion
from .graph.cutting import Cutter
from .graph.model import read_model
from .graph.nodes import Node, node_table
from .progress import Progress
from .result import CannotGoOn, Stage, StageError, TensorInfo
from .workshop import Workshop


class ExportedModel:
    """A valid ONNX graph. Its file lasts until the test ends."""

    def __init__(self, conversion: Conversion, binding: Binding, workshop: Workshop) -> None:
        self._workshop = workshop
        self._conversion = conversion
        self._binding = binding

    def __repr__(self) -> str:
        return f"<ExportedModel {self.path}>"

    @property
    def path(self) -> Path:
        return self._binding.graph.path

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The graph's inputs, each with a `name`, `dtype` and `shape`."""
        return self._binding.graph.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._binding.graph.outputs

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Each with `name`, `op_type`, `inputs`, `outputs`, `attributes`, `module`, `source`."""
        modules = self._conversion.module_classes
        nodes = node_table(read_model(self.path), modules)
        unknown = [index for index, node in enumerate(nodes) if node.has_unknown_shapes]
        if not unknown:
            return nodes
        feed = self._binding.feed(self._conversion.example.tensors)
        with tempfile.TemporaryDirectory(prefix="onnxcompat-") as scratch:
            lab = Lab(Path(scratch), math.inf, lambda _: None)
            values = lab.values(
                [*self._workshop.witnesses.values()], Cutter(self.path, modules), unknown, feed
            )
        return tuple(node.with_shapes_from(values) for node in nodes)


class LoadedModel:
    """Takes the model's arguments, and returns the backend's outputs in the model's structure."""

    def __init__(self, exported: ExportedModel, session: Session, progress: Progress) -> None:
        self._conversion, self._binding = exported._conversion, exported._binding
        self._session = session
        self._progress = progress
        feed = self._binding.feed(self._conversion.example.tensors)
        with self._watched():
            progress.runtime = session.worker.runtime()
            build(session, self._binding.graph, [feed], progress)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        tensors = self._conversion.call.tensors_of(Inputs(args, kwargs), "the call")
        if self._session.worker.runtime().cannot_run:
            raise CannotGoOn
        with self._watched(), self._progress.stage(Stage.RUN):
            outputs = run(self._session, self._binding.graph, self._binding.feed(tensors))
        return restructure(self._binding.named(outputs), self._conversion.example.outputs)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except BackendUnavailable as reason:
            self._progress.skipped = str(reason)
            raise CannotGoOn from None
        except StageError as error:
            # A test may expect a refusal and catch it. A crash is no refusal.
            self._progress.faults += [
                fault for fault in error.faults if fault.cause.is_fatal or not fault.is_about_model
            ]
            raise

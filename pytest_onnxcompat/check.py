"""The stages of a check, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from .backends.worker import Worker
from .case import Case
from .diagnose.subject import Subject
from .execute import execute
from .export.binding import Binding
from .export.conversion import Conversion, Request
from .export.randomness import derive_seed
from .export.store import ExportStore
from .graph.model import Graph, read_graph
from .progress import Progress
from .result import Cell, Fault, Stage
from .tolerance import Tolerance

T = TypeVar("T")


@dataclass
class Check:
    """One model on one backend. The fields after `progress` fill up as the stages go by."""

    request: Request
    test: str  # its id without backend, exporter and opset
    seed: int
    exports: ExportStore
    # Items share the export of the check with the same row, never that of another check: two
    # models can be equal in all that we can see, and still export differently.
    share_as: str | None
    progress: Progress
    conversion: Conversion | None = None
    graph: Graph | None = None
    binding: Binding | None = None
    cases: list[Case] = field(default_factory=list)
    _key: str | None = None

    def run(
        self, worker: Worker, tolerances: Sequence[Tolerance], is_expected: Callable[[Fault], bool]
    ) -> None:
        """Only the test's own exceptions come out. All else is in `progress`."""
        __tracebackhide__ = True
        progress = self.progress
        with progress.recording():
            conversion, binding = self.convert()
            with progress.stage(Stage.REFERENCE):
                progress.notes += conversion.add_automatic_probes(binding)
                self.cases = conversion.cases(binding, tolerances)
        with progress.recording():
            progress.runtime = worker.runtime()  # it has been starting meanwhile
            if not progress.faults:
                execute(worker, binding.graph, self.cases, progress, is_expected)

    def subject(self, cell: Cell, worker: Worker) -> Subject:
        """What there is to diagnose the failed cell with."""
        return Subject(
            cell,
            worker,
            self.graph,
            self.cases,
            self.binding.outputs if self.binding else None,
            self.progress.wrong_outputs.get(cell.faults[0].probe),
            self.progress.log,
            self.conversion,
        )

    def remember(self, question: str, answer: Callable[[], T]) -> T:
        """Work out an answer about the export once, for all the backends that share it."""
        if self._key is None:
            return answer()
        return self.exports.obtain(self.test, f"{self._key} {question}", lambda _: answer())

    def convert(self) -> tuple[Conversion, Binding]:
        """The stages that every backend has in common: reference, export and validate."""
        __tracebackhide__ = True
        progress = self.progress
        with progress.stage(Stage.REFERENCE):
            self.conversion = conversion = Conversion(
                self.request, derive_seed(self.seed, self.test)
            )
            fingerprint = conversion.fingerprint() if self.share_as else None
            self._key = fingerprint and f"{self.share_as} {fingerprint}"
        with progress.stage(Stage.EXPORT):
            path, notes = self.exports.obtain(self.test, self._key, conversion.write_graph)
            progress.notes += notes
        with progress.stage(Stage.VALIDATE):
            self.graph = graph = self.remember("graph", lambda: read_graph(path))
            progress.opset = graph.opset
            self.binding = binding = self.remember("binding", lambda: conversion.validate(graph))
            progress.notes += binding.notes
        return conversion, binding

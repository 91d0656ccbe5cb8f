"""The stages of a check, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .backends.worker import Worker
from .case import Case
from .execute import execute
from .export.binding import Binding
from .export.conversion import Conversion, Request
from .export.randomness import derive_seed
from .export.store import ExportStore
from .graph.model import read_graph
from .progress import Progress
from .result import Fault, Stage
from .tolerance import Tolerance


@dataclass
class Check:
    """One model on one backend. The fields after `progress` fill up as the stages go by."""

    request: Request
    test: str  # its id without backend, exporter and opset
    seed: int
    exports: ExportStore
    may_share_export: bool
    progress: Progress
    conversion: Conversion | None = None
    path: Path | None = None
    binding: Binding | None = None
    cases: list[Case] = field(default_factory=list)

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

    def convert(self) -> tuple[Conversion, Binding]:
        """The stages that every backend has in common: reference, export and validate."""
        __tracebackhide__ = True
        progress = self.progress
        with progress.stage(Stage.REFERENCE):
            self.conversion = conversion = Conversion(
                self.request, derive_seed(self.seed, self.test)
            )
            key = conversion.fingerprint() if self.may_share_export else None
        with progress.stage(Stage.EXPORT):
            path, notes = self.exports.obtain(self.test, key, conversion.write_graph)
            self.path = path
            progress.notes += notes
        with progress.stage(Stage.VALIDATE):
            graph = self.exports.obtain(
                self.test, key and f"{key} read", lambda _: read_graph(path)
            )
            progress.opset = graph.opset
            self.binding = binding = self.exports.obtain(
                self.test, key and f"{key} valid", lambda _: conversion.validate(graph)
            )
            progress.notes += binding.notes
        return conversion, binding

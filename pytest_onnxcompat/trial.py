"""One test on one backend: the checks that it makes, and the cells that they leave."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from .backends.base import BackendUnavailable
from .backends.worker import Session, Worker
from .check import Check
from .export.conversion import Request
from .export.exporters import ExportSettings
from .halves import ExportedModel, LoadedModel
from .plan import Plan, Variant
from .progress import Progress
from .report.account import account
from .result import (
    EXPORTERS,
    CannotGoOn,
    Cause,
    Cell,
    CheckFailed,
    Fault,
    Stage,
    StageError,
    Status,
    mistake,
)
from .text import describe_error, unknown_name
from .verdict import Judge
from .workshop import Workshop


class Trial:
    def __init__(self, plan: Plan, workshop: Workshop) -> None:
        self.plan = plan
        self.has_finished = False  # whether the test got to its end, and so made all its checks
        self._workshop = workshop
        self._cells: dict[str, Cell] = {}
        self._names: set[str | None] = set()
        self._outputs: set[str] = set()
        self._own = Progress()  # of what the test does through the two halves
        self._own_check: Check | None = None  # the one that they last worked on
        self._exported: dict[ExportedModel, Check] = {}
        self._sessions = contextlib.ExitStack()

    @property
    def cells(self) -> list[Cell]:
        return list(self._cells.values())

    @property
    def _worker(self) -> Worker:
        return self._workshop.workers[self.plan.variant.backend]

    def check(self, name: str | None, **arguments: Any) -> Cell:
        __tracebackhide__ = True
        is_foreign = arguments["onnx_model"] is not None
        variant = self.plan.variant.without(
            exporter=is_foreign or arguments["exporter"] is not None,
            opset=is_foreign or arguments["opset"] is not None,
        )
        judge = self._judge(self._claim(name), variant)
        progress = Progress()
        try:
            with progress.recording():
                # A test that knows its backend may change the model in ways that we cannot see.
                share_as = None if self.plan.has_own_assertions else judge.model
                check = self._prepare(progress, share_as, **arguments)
                check.run(
                    self._worker, self.plan.tolerances, partial(judge.expects, progress=progress)
                )
                self._outputs.update(check.conversion.compared_names if check.conversion else ())
        except Exception as error:
            progress.faults.append(_own_fault(error))
            self._cells[judge.model] = self._judged(judge, progress)
            raise
        cell = self._cells[judge.model] = self._judged(judge, progress)
        if cell.status is Status.FAIL:
            if cell.faults[0].is_excusable:
                cell = self._cells[judge.model] = self._diagnosed(check, cell)
            raise CheckFailed(account(cell))
        return cell

    def export(self, **arguments: Any) -> ExportedModel:
        __tracebackhide__ = True
        check = self._prepare(self._own, None, **arguments)
        self._own_check = check
        exported = ExportedModel(*check.convert(), self._workshop)
        self._exported[exported] = check
        return exported

    def load(self, exported: ExportedModel) -> Callable[..., Any]:
        __tracebackhide__ = True
        if not isinstance(exported, ExportedModel):
            raise mistake(
                f"load() takes what onnx_export returns, not a {type(exported).__name__}. "
                "For a file of your own, use onnx_export(model, args, onnx_model=path)"
            )
        self._own_check = self._exported.get(exported)
        session = self._sessions.enter_context(Session(self._worker, exported.path))
        return LoadedModel(exported, session, self._own)

    def conclude(self, error: StageError | CannotGoOn | None = None) -> None:
        """The test has ended: normally, or through a failure of one of the two halves."""
        own = self._own
        self.has_finished = error is None
        if isinstance(error, StageError):
            own.faults += [fault for fault in error.faults if fault not in own.faults]
        was_loaded = own.reached.order >= Stage.LOAD.order
        if own.faults or own.skipped or was_loaded or not self.plan.makes_checks:
            with own.recording():
                own.runtime = self._worker.runtime()
            if not was_loaded and not own.faults:
                own.notes.append("the test never loaded a model into this backend")
            judge = self._judge(self._claim(None, count=False), self.plan.variant)
            cell, check = judge.cell(own, Status.RAN), self._own_check
            is_open = cell.status is Status.FAIL and cell.faults[0].is_excusable
            # What the test called the model with is not kept, so a failed run cannot be repeated.
            if check and is_open and cell.faults[0].stage.order < Stage.RUN.order:
                if check.conversion and check.binding:
                    check.cases = check.conversion.cases(check.binding, ())
                cell = self._diagnosed(check, cell)
            self._cells[judge.model] = cell
        if error is not None:
            return
        if self.plan.makes_checks and not self._names:
            self.add_fault(
                mistake("the test asks for onnx_compat, but never calls check()").faults[0]
            )
        for tolerance in self.plan.tolerances:
            if (
                tolerance.output
                and self._outputs
                and not any(map(tolerance.applies_to, self._outputs))
            ):
                problem = unknown_name("output", tolerance.output, sorted(self._outputs))
                self.add_fault(mistake(f"onnx_tolerance: {problem}").faults[0])

    def add_error(self, error: BaseException) -> None:
        """Record an exception of the test's own, unless a check already has."""
        fault = _own_fault(error)
        if not any(fault in cell.faults for cell in self.cells):
            self.add_fault(fault)

    def add_fault(self, fault: Fault) -> None:
        judge = self._judge(None, self.plan.variant)
        cell = self._judged(judge, Progress(faults=[fault]))
        if before := self._cells.get(judge.model):
            if before.status is Status.FAIL:
                return
            cell = replace(
                cell, exporter=before.exporter, opset=before.opset, outputs=before.outputs
            )
        self._cells[judge.model] = cell

    def add_skip(self, reason: str, *, lacks_backend: bool = False) -> None:
        judge = self._judge(None, self.plan.variant)
        cell = replace(
            judge.cell(Progress(skipped=reason)), cannot_run=reason if lacks_backend else None
        )
        self._cells.setdefault(judge.model, cell)

    def crash_cell(self) -> Cell:
        """The cell to show should this very process die, which an exporter can cause."""
        message = "the pytest process died, in the export or in the test's own code"
        hint = "run this test alone and without xdist, to see Python's stack at the crash"
        progress = Progress(faults=[Fault(Stage.EXPORT, Cause.CRASH, message, hint=hint)])
        judge = self._judge(None, self.plan.variant)
        # What the check would have said about its name, exporter and opset is lost with it.
        gaps = [
            replace(gap, name=None, exporter=None, opset=None)
            for gap in judge.gaps
            if gap.cause is Cause.CRASH
        ]
        judge = replace(judge, gaps=gaps)
        needs_runtime = gaps or self._workshop.settings.baseline  # and so has to wait for it
        return self._judged(judge, progress) if needs_runtime else judge.cell(progress)

    def close(self) -> None:
        self._sessions.close()

    def _prepare(
        self,
        progress: Progress,
        share_as: str | None,
        *,
        exporter: str | None,
        opset: int | None,
        export_options: Mapping[str, Any] | None,
        onnx_model: Any,
        **arguments: Any,
    ) -> Check:
        source = onnx_model
        if onnx_model is None:
            variant = self.plan.variant
            source = ExportSettings(
                exporter or variant.exporter or EXPORTERS[0],
                variant.opset if opset is None else opset,
                export_options or {},
            )
            progress.exporter, progress.opset = source.exporter, source.opset
        elif exporter or opset or export_options:
            raise mistake("onnx_model= takes the place of exporter=, opset= and export_options=")
        return Check(
            Request(source=source, **arguments),
            self.plan.test,
            self._workshop.settings.seed,
            self._workshop.exports,
            share_as,
            progress,
        )

    def _diagnosed(self, check: Check, cell: Cell) -> Cell:
        from .diagnose.clinic import diagnosed  # a green run never needs it

        return diagnosed(check.subject(cell, self._worker), self._workshop, check.remember)

    def _claim(self, name: str | None, *, count: bool = True) -> str | None:
        """A name that no other check of this test has. Unnamed ones are numbered."""
        if name is None:
            numbered = itertools.chain([None], (f"#{n}" for n in itertools.count(2)))
            name = next(candidate for candidate in numbered if candidate not in self._names)
        elif not isinstance(name, str) or not name:
            raise mistake(f"name must be a string that is not empty, not {name!r}")
        elif name in self._names:
            raise mistake(f"two checks in this test are named {name!r}")
        if count:
            self._names.add(name)
        return name

    def _judge(self, name: str | None, variant: Variant) -> Judge:
        row = variant.row(self.plan.test)
        return Judge(
            row if name is None else f"{row}::{name}",
            variant.backend,
            self._workshop.settings.seed,
            name,
            self.plan.gaps,
            self._worker.backend.distributions,
            self._workshop.expectations,
        )

    def _judged(self, judge: Judge, progress: Progress) -> Cell:
        if progress.runtime is None:
            with contextlib.suppress(StageError, BackendUnavailable):
                progress.runtime = self._worker.runtime()
        return judge.cell(progress)


def _own_fault(error: BaseException) -> Fault:
    return Fault(Stage.REFERENCE, Cause.ERROR, describe_error(error))

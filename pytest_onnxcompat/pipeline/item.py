"""One test on one backend: what its fixtures do."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any

from ..cache.shared import Shared
from ..core.outcome import Tracker
from ..core.progress import ticking
from ..core.result import EXPORTERS, CannotGoOn, Cell, CheckFailed, StageError, Status, mistake
from ..core.row import Row
from ..core.seeds import derive_seed
from ..execute.backend import Executed, Prepared
from ..files.arguments import FileRequest, is_file
from ..report.account import account
from ..transforms.builtin import BUILT_IN
from ..transforms.chain import chain_name, read_chain
from . import stages
from .cells import Cells
from .plan import Plan
from .preparation import Context
from .recorder import Recorder
from .resources import Resources

if TYPE_CHECKING:
    from .own_assertions import ExportedModel, OwnAssertions


class Item:
    def __init__(
        self,
        plan: Plan,
        resources: Resources,
        recorder: Recorder | None = None,
        later: Sequence[str] = (),
    ) -> None:
        """`later` names the backends that will make the same checks after this one."""
        self.plan, self.recorder, self._later = plan, recorder, later
        self.cells = Cells(plan, resources)
        self.has_finished = False  # whether the test got to its end, and so made all its checks
        self._resources = resources
        self._seed = derive_seed(resources.settings.seed, plan.test)
        self._made: OwnAssertions | None = None

    @property
    def _own(self) -> OwnAssertions:
        from .own_assertions import OwnAssertions  # which imports torch, as a file's check must not

        self._made = self._made or OwnAssertions(self._resources, self.plan.variant.backend)
        return self._made

    def check(self, name: str | None, **arguments: Any) -> Cell:
        __tracebackhide__ = True
        row, backend = self._row(name, arguments), self.plan.variant.backend
        # What `cleanup` holds stays until the diagnosis is done.
        with ticking(f"{row.label} on {backend}"), contextlib.ExitStack() as cleanup:
            prepared, skip = self._prepare(row, cleanup, **arguments), None
            if self.recorder:  # a test is recorded even if its backend cannot be asked here
                prepared, skip = self.recorder.keep(row, prepared), self.cells.early_skip(row)
            cell, error = skip, prepared.outcome.error
            if cell is None or error:
                cell, executed = self._checked(row, prepared)
                error = executed.outcome.error
        self.cells.add_check(cell, prepared.output_names, error)
        if error:
            raise error
        # A recording needs the later checks too: on another backend this one may pass.
        if cell.status is Status.FAIL and not self.recorder:
            raise CheckFailed(account(cell))
        return cell

    def export(self, **arguments: Any) -> ExportedModel:
        __tracebackhide__ = True
        from .prepare import prepare
        from .requests import asked, request_of
        from .retry import with_retry

        resources, effort = self._resources, self._effort(None)
        request = request_of(self.plan.variant, resources, effort=effort, **arguments)
        request = replace(request, has_own_assertions=True)
        context = Context(resources, self._seed, Shared(resources.exports, self.plan.test, None))
        prepared = with_retry(prepare, request, context)
        return self._own.exported(replace(prepared, outcome=asked(request) + prepared.outcome))

    def load(self, exported: ExportedModel) -> Callable[..., Any]:
        __tracebackhide__ = True
        return self._own.load(exported)

    def conclude(self, error: StageError | CannotGoOn | None = None) -> None:
        """The test has ended: normally, or through a failure of an export or a loaded model."""
        self.has_finished = error is None
        if isinstance(error, StageError):
            self._own.add_faults(error.faults)
        if (self._made and self._made.has_a_cell) or not self.plan.makes_checks:
            row = replace(self.plan.row, name=self.cells.free_name(None), transform=None)
            cell = self._own.cell(self.cells.judge(row), self.cells.keep)
            self.cells.of_own_assertions = self.cells.add(cell)
        if error:
            return
        if self.plan.makes_checks and not self.cells.names:
            problem = mistake("the test asks for onnx_compat, but never calls check()")
            self.cells.add_fault(problem.faults[0])
        self.cells.add_unknown_outputs()

    def close(self) -> None:
        if self._made:
            self._made.close()

    def _checked(self, row: Row, prepared: Prepared) -> tuple[Cell, Executed]:
        __tracebackhide__ = True
        try:
            return stages.check(prepared, self.cells.judge(row), self._resources, self.cells.keep)
        except KeyboardInterrupt as interruption:
            if self.cells.unfinished and not row.is_from_test:  # a script shows only the traceback
                interruption.add_note(account(self.cells.unfinished))
            raise

    def _row(self, name: str | None, arguments: dict[str, Any]) -> Row:
        """A check that fixes its exporter, opset or transform is one row, whatever a run lists."""
        row = replace(self.plan.row, name=self.cells.free_name(name))
        self.cells.names.add(row.name)
        fixed = [key for key in ("exporter", "opset", "transform") if arguments[key] is not None]
        fixed += (
            ["exporter", "opset"]
            if arguments["onnx_model"] is not None or is_file(arguments["model"])
            else []
        )
        if not self._resources.is_torchs(arguments["exporter"] or row.exporter or EXPORTERS[0]):
            fixed.append("opset")  # the user's own exporter chooses it
        return replace(row, **dict.fromkeys(fixed))  # type: ignore[arg-type]

    def _prepare(
        self, row: Row, cleanup: contextlib.ExitStack, *, transform: Any, **arguments: Any
    ) -> Prepared:
        __tracebackhide__ = True
        resources, request = self._resources, None
        with Tracker() as reading:  # a mistake in the arguments is a cell like any other
            chain = read_chain(row.transform or transform, {**BUILT_IN, **resources.transforms})
            reading.add(transform=chain_name(chain))
            arguments["effort"] = self._effort(arguments.get("effort"))
            arguments["is_transform_optional"] = bool(row.transform)
            request = FileRequest.of(**arguments) if is_file(arguments["model"]) else None
        if reading.outcome.faults:
            return Prepared(reading.outcome)
        # A test that knows its backend may change the model in ways that we cannot see.
        share_as = None if self.plan.has_own_assertions else replace(row, transform=None).key
        context = Context(
            resources,
            self._seed,
            Shared(resources.exports, row.test, share_as),
            chain,
            self.plan.tolerances_for(reading.outcome.transform),
            () if self.plan.skip_reason else (self.plan.variant.backend, *self._later),
        )
        if request:
            from .of_file import prepare_file  # which imports onnx_ir

            prepared = prepare_file(request, context, cleanup)
        else:
            from .requests import prepare_model  # which imports torch

            prepared = prepare_model(self.plan.variant, context, cleanup, **arguments)
        return replace(prepared, outcome=reading.outcome + prepared.outcome)

    def _effort(self, given: Any) -> float:
        effort = self._resources.settings.effort if given is None else given
        is_number = isinstance(effort, Real) and not isinstance(effort, bool)
        if not is_number or not 0 < float(effort) < math.inf:
            raise mistake(f"effort must be a positive number, not {effort!r}")
        return float(effort)

"""One test on one backend: what its fixtures do."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

from ..cache.shared import Shared
from ..core.outcome import OWN, REDRAWN, Outcome, Tracker
from ..core.progress import Progress
from ..core.result import EXPORTERS, CannotGoOn, Cell, CheckFailed, StageError, Status, mistake
from ..core.row import Row
from ..core.text import function_name, unknown_name
from ..execute.backend import Executed, Prepared
from ..generation.trace import check_can_generate, one_call
from ..model.eager.randomness import derive_seed
from ..model.request import ExportSettings, OwnExporter, Request
from ..model.weights import redrawn_weights
from ..report.account import account
from ..transforms.builtin import BUILT_IN
from ..transforms.chain import chain_name, read_chain
from ..verdict.stars import with_code
from . import stages
from .cells import Cells
from .generation import prepare_generation
from .own_assertions import ExportedModel, OwnAssertions
from .plan import Plan
from .prepare import Context, prepare
from .recorder import Recorder
from .resources import Resources
from .retry import Prepare, with_retry


class Item:
    def __init__(self, plan: Plan, resources: Resources, recorder: Recorder | None = None) -> None:
        self.plan, self.recorder = plan, recorder
        self.cells = Cells(plan, resources)
        self.has_finished = False  # whether the test got to its end, and so made all its checks
        self._resources = resources
        self._seed = derive_seed(resources.settings.seed, plan.test)
        self._own = OwnAssertions(resources, plan.variant.backend)

    def check(self, name: str | None, **arguments: Any) -> Cell:
        __tracebackhide__ = True
        row = self._row(name, arguments)
        with contextlib.ExitStack() as weights:  # redrawn ones stay until the diagnosis is done
            prepared, skip = self._prepare(row, weights, **arguments), None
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
        request, shared = (
            self._request(**arguments),
            Shared(self._resources.exports, self.plan.test, None),
        )
        prepared = with_retry(prepare, request, Context(self._resources, self._seed, shared))
        return self._own.exported(replace(prepared, outcome=_asked(request) + prepared.outcome))

    def load(self, exported: ExportedModel) -> Callable[..., Any]:
        __tracebackhide__ = True
        return self._own.load(exported)

    def conclude(self, error: StageError | CannotGoOn | None = None) -> None:
        """The test has ended: normally, or through a failure of an export or a loaded model."""
        self.has_finished = error is None
        if isinstance(error, StageError):
            self._own.add_faults(error.faults)
        if self._own.has_a_cell or not self.plan.makes_checks:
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
        self._own.close()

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
        fixed += ["exporter", "opset"] if arguments["onnx_model"] is not None else []
        if not self._resources.is_torchs(arguments["exporter"] or row.exporter or EXPORTERS[0]):
            fixed.append("opset")  # the user's own exporter chooses it
        return replace(row, **dict.fromkeys(fixed))  # type: ignore[arg-type]

    def _prepare(
        self,
        row: Row,
        weights: contextlib.ExitStack,
        *,
        redraw_weights: bool,
        transform: Any,
        **arguments: Any,
    ) -> Prepared:
        __tracebackhide__ = True
        resources, is_generation = self._resources, "max_new_tokens" in arguments
        with Tracker() as reading:  # a mistake in the arguments is a cell like any other
            chain = read_chain(row.transform or transform, {**BUILT_IN, **resources.transforms})
            reading.add(transform=chain_name(chain), weights=REDRAWN if redraw_weights else OWN)
            request = self._request(is_transform_optional=bool(row.transform), **arguments)
            reading.outcome += _asked(request)
            if is_generation:
                check_can_generate(request.model, request.kwargs, request.max_new_tokens)
            if redraw_weights:
                sample = one_call(request) if is_generation else request
                weights.enter_context(redrawn_weights(sample, self._seed))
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
            Progress(resources.report, row.label),
        )
        stage = partial(_quoting_code, prepare_generation if is_generation else prepare)
        prepared = with_retry(stage, request, context)
        return replace(prepared, outcome=reading.outcome + prepared.outcome)

    def _request(
        self,
        *,
        exporter: Any,
        opset: int | None,
        export_options: Any,
        onnx_model: Any,
        effort: Any = None,
        **arguments: Any,
    ) -> Request:
        effort = self._resources.settings.effort if effort is None else effort
        is_number = isinstance(effort, Real) and not isinstance(effort, bool)
        if not is_number or not 0 < float(effort) < math.inf:
            raise mistake(f"effort must be a positive number, not {effort!r}")
        arguments["effort"] = float(effort)
        if onnx_model is not None:
            if exporter or opset or export_options:
                raise mistake(
                    "onnx_model= takes the place of exporter=, opset= and export_options="
                )
            return Request(source=onnx_model, **arguments)
        chosen = self.plan.variant.exporter or EXPORTERS[0] if exporter is None else exporter
        if not self._resources.is_torchs(chosen):
            own = self._own_exporter(chosen)
            # Where only the run lists this exporter, these are for the test's other rows.
            is_listed = exporter is None and self.plan.variant.exporter
            if not is_listed and (opset or export_options):
                raise mistake(
                    f"opset= and export_options= are for torch's exporters, not for '{own.name}'"
                )
            return Request(source=own, **arguments)
        settings = ExportSettings(
            chosen,
            self.plan.variant.opset if opset is None else opset,
            export_options or {},
            self._resources.settings.export_timeout,
            self._resources.cache,
        )
        return Request(source=settings, **arguments)

    def _own_exporter(self, chosen: Any) -> OwnExporter:
        known, timeout = self._resources.exporters, self._resources.settings.export_timeout
        if callable(chosen):  # a registered function keeps the name that markers know it by
            name = next((n for n in known if known[n] is chosen), function_name(chosen))
            return OwnExporter(name, chosen, timeout)
        if not isinstance(chosen, str) or chosen not in known:
            problem = unknown_name("exporter", chosen, [*EXPORTERS, *known])
            raise mistake(f"{problem}, or give a function")
        return OwnExporter(chosen, known[chosen], timeout)


def _quoting_code(stage: Prepare, request: Request, context: Context) -> Prepared:
    """The stars get the code of the lines that they name here, since a replay has no source."""
    __tracebackhide__ = True
    prepared = stage(request, context)
    if not (comparer := prepared.comparer):
        return prepared
    goals = (replace(g, reason=g.reason and with_code(g.reason)) for g in comparer.recording.goals)
    recording = replace(comparer.recording, goals=tuple(goals))
    return replace(prepared, comparer=replace(comparer, recording=recording))


def _asked(request: Request) -> Outcome:
    return Outcome(request.exporter, request.settings.opset if request.settings else None)

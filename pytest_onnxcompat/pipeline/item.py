"""One test on one backend: what its fixtures do."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ..backends.isolation.worker import Session
from ..cache.shared import Shared
from ..compare.cases import Comparer
from ..core.attribution import fault_of
from ..core.outcome import Outcome
from ..core.progress import Progress
from ..core.recording import LiveModel, Recording
from ..core.result import (
    EXPORTERS,
    CannotGoOn,
    Cell,
    CheckFailed,
    Stage,
    StageError,
    Status,
    mistake,
)
from ..core.tolerance import Tolerance
from ..generation.trace import check_can_generate, one_call
from ..model.eager.randomness import derive_seed
from ..model.request import ExportSettings, Request
from ..model.weights import redrawn_weights
from ..report.account import account
from ..transforms.applying import Shipper
from ..transforms.builtin import BUILT_IN
from ..transforms.chain import chain_name, read_chain
from .cells import Cells
from .generation import record_generation
from .own_assertions import ExportedModel, LoadedModel, concluded, time_last_called
from .plan import Plan, unknown_outputs
from .prepare import record
from .recorder import Recorder
from .resources import Resources
from .stages import check, diagnosed


class Item:
    def __init__(self, plan: Plan, resources: Resources, recorder: Recorder | None = None) -> None:
        self.plan, self.recorder = plan, recorder
        self._check = recorder.check if recorder else check
        self.cells = Cells(plan, resources)
        self.has_finished = False  # whether the test got to its end, and so made all its checks
        self._resources = resources
        self._seed = derive_seed(resources.settings.seed, plan.test)
        self._worker = resources.pool.workers[plan.variant.backend]
        self._output_names: set[str] = set()
        self._used_tolerances: list[Tolerance] = []
        self._own = Outcome()  # of what a test with its own assertions exports and loads
        self._own_comparer: Comparer | None = None  # for the model that it last worked on
        self._loaded: list[LoadedModel] = []
        self._sessions = contextlib.ExitStack()

    def check(
        self, name: str | None, *, redraw_weights: bool, transform: Any, **arguments: Any
    ) -> Cell:
        __tracebackhide__ = True
        resources, outcome = self._resources, Outcome()
        row = replace(self.plan.row, name=self.cells.free_name(name))
        self.cells.names.add(row.name)
        # A check that fixes these itself is one row, however many the run lists.
        if arguments["onnx_model"] is not None or arguments["exporter"] is not None:
            row = replace(row, exporter=None)
        if arguments["onnx_model"] is not None or arguments["opset"] is not None:
            row = replace(row, opset=None)
        row = replace(row, transform=row.transform if transform is None else None)
        shipper = Shipper(resources.pool.for_transforms, cache=resources.cache)
        with outcome.catching():
            known = {**BUILT_IN, **resources.transforms}
            shipper = replace(shipper, chain=read_chain(row.transform or transform, known))
        outcome.transform = chain_name(shipper.chain)
        tolerances = [t for t in self.plan.tolerances if t.is_for(outcome.transform)]
        judge = self.cells.judge(row)
        # A test that knows its backend may change the model in ways that we cannot see.
        share_as = None if self.plan.has_own_assertions else replace(row, transform=None).key
        shared = Shared(resources.exports, row.test, share_as)

        def source() -> tuple[Recording, LiveModel]:
            __tracebackhide__ = True
            if outcome.faults:
                raise StageError
            request = self._request(outcome, is_transform_optional=bool(row.transform), **arguments)
            is_generation = "max_new_tokens" in arguments
            if is_generation:
                check_can_generate(request.model, request.kwargs, request.max_new_tokens)
            if redraw_weights:
                weights.enter_context(
                    redrawn_weights(one_call(request) if is_generation else request, self._seed)
                )
            progress = Progress(resources.report, row.label)
            recorder = record_generation if is_generation else record
            return recorder(request, self._seed, outcome, shared, shipper, progress)

        try:
            with contextlib.ExitStack() as weights:
                cell = self._check(source, tolerances, judge, resources, outcome, shared, shipper)
        except Exception as error:
            outcome.faults.append(fault_of(error, outcome.reached))
            self.cells.add(self.cells.judged(judge, outcome))
            raise
        self._used_tolerances += tolerances
        self._output_names.update(outcome.output_names)
        # A recording needs the later checks too: on another backend this one may pass.
        if self.cells.add(cell).status is Status.FAIL and not self.recorder:
            raise CheckFailed(account(cell))
        return cell

    def export(self, **arguments: Any) -> ExportedModel:
        __tracebackhide__ = True
        own, shared = self._own, Shared(self._resources.exports, self.plan.test, None)
        own.graph = own.exporter = self._own_comparer = None
        request, shipper = (
            self._request(own, **arguments),
            Shipper(self._resources.pool.for_transforms),
        )
        recording, live = record(request, self._seed, own, shared, shipper, Progress())
        own.take(recording)
        self._own_comparer = Comparer(recording, live)
        return ExportedModel(recording, live, self._resources.pool)

    def load(self, exported: ExportedModel) -> Callable[..., Any]:
        __tracebackhide__ = True
        if not isinstance(exported, ExportedModel):
            raise mistake(
                f"load() takes what onnx_export returns, not a {type(exported).__name__}. "
                "For a file of your own, use onnx_export(model, args, onnx_model=path)"
            )
        self._own_comparer = Comparer(exported._recording, exported._live)
        self._own.graph = exported._recording.graph
        session = self._sessions.enter_context(Session(self._worker, exported.path))
        self._loaded.append(LoadedModel(exported, session, self._own))
        return self._loaded[-1]

    def conclude(self, error: StageError | CannotGoOn | None = None) -> None:
        """The test has ended: normally, or through a failure of an export or a loaded model."""
        self.has_finished = error is None
        if isinstance(error, StageError):
            self._own.add_faults(error)
        self._conclude_own_assertions()
        for problem in () if error else self._mistakes():
            self.cells.add_fault(mistake(problem).faults[0])

    def close(self) -> None:
        self._sessions.close()

    def _conclude_own_assertions(self) -> None:
        own = self._own
        was_loaded = own.reached.order >= Stage.LOAD.order
        if self.plan.makes_checks and not (own.faults or own.skipped or was_loaded):
            return
        with own.catching():
            own.runtime = self._worker.runtime()
        judge = self.cells.judge(
            replace(self.plan.row, name=self.cells.free_name(None), transform=None)
        )
        if self._resources.settings.measures_latency:
            time_last_called(self._loaded, own)
        cell = concluded(judge, own, self._loaded)
        # What the test called the model with is not kept, so a failed run cannot be repeated.
        if cell.stage and cell.stage.order < Stage.RUN.order:
            cell = diagnosed(cell, self._own_comparer, self._resources, own)
        self.cells.of_own_assertions = self.cells.add(cell)

    def _mistakes(self) -> Iterator[str]:
        if self.plan.makes_checks and not self.cells.names:
            yield "the test asks for onnx_compat, but never calls check()"
        yield from unknown_outputs(self._used_tolerances, self._output_names)

    def _request(
        self,
        outcome: Outcome,
        *,
        exporter: str | None,
        opset: int | None,
        export_options: Any,
        onnx_model: Any,
        **arguments: Any,
    ) -> Request:
        if onnx_model is not None:
            if exporter or opset or export_options:
                raise mistake(
                    "onnx_model= takes the place of exporter=, opset= and export_options="
                )
            return Request(source=onnx_model, **arguments)
        settings = ExportSettings(
            exporter or self.plan.variant.exporter or EXPORTERS[0],
            self.plan.variant.opset if opset is None else opset,
            export_options or {},
            self._resources.settings.export_timeout,
            self._resources.cache,
        )
        outcome.exporter, outcome.opset = settings.exporter, settings.opset
        return Request(source=settings, **arguments)

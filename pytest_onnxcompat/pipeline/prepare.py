"""The stage `prepare` for a torch model, which is run eagerly and exported."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ..core.recording import Case, Recording, Sampling
from ..core.result import Stage
from ..execute.backend import Prepared
from ..export.graphs import bind, named_axes, write_graph
from ..graph.data import data_cases
from ..graph.validate import check_graph
from ..model.padding import LEFT_OUT
from ..model.reference import Reference
from ..model.request import Request
from ..model.sampling import sampling_of
from ..probes.eager.task import EagerTask
from ..steps.taking import Steps, take_steps
from ..transforms.applying import read_in_order
from ..validate.inputs import check_graph_against_model
from .live import TorchModel
from .part import as_part
from .preparation import Context, Preparation


def prepare(request: Request, context: Context) -> Prepared:
    __tracebackhide__ = True
    return _OfModel(request, context).prepared()


class _OfModel(Preparation):
    reference: Reference

    def __init__(self, request: Request, context: Context) -> None:
        super().__init__(context, request.is_transform_optional)
        self._request = request

    def record(self) -> Recording:
        __tracebackhide__ = True
        if self._request.auto_probes:  # so that it starts during the export
            self._context.resources.pool.literal.launch()
        with self.tracker.stage(Stage.REFERENCE):
            steps = self._run_eagerly()
        recording = self._extended(self._with_steps(self._export(), steps))
        # A test with its own assertions chooses its own inputs.
        return recording if self._request.has_own_assertions else self._finished(recording)

    def _run_eagerly(self) -> Steps:
        __tracebackhide__ = True
        request, context = self._request, self._context
        # These keep the given cases, while the test goes on and may write to its tensors.
        is_kept = context.chain or request.carry or request.part or request.has_own_assertions
        pins_noise = not request.has_own_assertions
        reference = Reference(request, context.seed, borrows=not is_kept, pins_noise=pins_noise)
        if request.settings and request.dynamic_axes is not None:
            reference = reference.with_axes(named_axes(reference))
        self.reference = reference
        self.output_names = tuple(reference.example.compared)
        self.shared = self.shared.identified(reference.fingerprint)
        if not reference.carry and request.steps is None:
            return Steps()
        with reference.eager.state.in_a_series():
            steps = self.shared.obtain("steps", lambda to: take_steps(reference, to))
        self.reference = reference.with_axes(steps.axes)
        if steps.exported_from:
            self.reference = self.reference.exporting_from(steps.exported_from)
        return steps

    def _export(self) -> Recording:
        __tracebackhide__ = True
        reference, shared, tracker = self.reference, self.shared, self.tracker
        with tracker.stage(Stage.EXPORT):
            written = shared.obtain("file", lambda folder: write_graph(reference, folder))
            tracker.add(notes=written.notes, export_reused=written.is_reused)
            tracker.add(why_not_reusable=written.why_not_reusable)
        with tracker.stage(Stage.VALIDATE):
            graph, repairs = shared.obtain("graph", lambda to: read_in_order(written.path, to))
            graph = replace(graph, baked_at=written.baked_at, guards=written.limits.guards)
            graph = replace(graph, narrowed=dict(written.limits.narrowed))
            graph = self.graph = replace(graph, modules=reference.eager.module_classes)
            tracker.add(opset=graph.opset)
            is_users = self._request.settings is None
            unknown = shared.remember("checker", lambda: check_graph(graph, is_users=is_users))
            recording = bind(reference, graph)
            if not self._request.settings:
                reference = self.reference = reference.with_axes(named_axes(reference, recording))
            harmless = shared.remember(
                "inputs", lambda: check_graph_against_model(reference, recording)
            )
        padding = [LEFT_OUT] if reference.example.undecided else []
        return replace(
            recording,
            notes=(*written.notes, *unknown, *recording.notes, *harmless, *padding),
            unchecked=(*written.limits.unchecked, *repairs, *recording.unchecked),
        )

    def _with_steps(self, recording: Recording, steps: Steps) -> Recording:
        example, *probes = recording.cases
        recording = replace(
            recording,
            cases=(example, *steps.cases, *probes),
            carry=self.reference.carry,
            notes=(*recording.notes, *steps.notes),
        )
        return as_part(recording, part) if (part := self._request.part) else recording

    def _live(self) -> TorchModel:
        return TorchModel(self.reference)

    def _data(self, recording: Recording, folder: Path) -> tuple[Case, ...]:
        __tracebackhide__ = True
        if (data := self._request.data) is None:
            return ()
        read, run = self.reference.read_batch, self.reference.case_of
        return data_cases(data, read, run, recording, folder)

    def _task(self, recording: Recording, stays_in_range: bool, to_cut: Recording) -> EagerTask:
        witness = self._context.resources.pool.literal
        return EagerTask(recording, stays_in_range, to_cut, witness, self.reference)

    def _sampling(self, recording: Recording) -> Sampling | None:
        return sampling_of(self.reference, recording)

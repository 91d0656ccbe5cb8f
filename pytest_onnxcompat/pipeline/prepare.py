"""The stage `prepare`: from a torch model to a recording, which all the backends then get."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ..cache.shared import Shared
from ..compare.cases import Comparer
from ..core.outcome import Tracker
from ..core.progress import Progress
from ..core.recording import Case, Graph, Recording
from ..core.result import BackendUnavailable, Stage
from ..core.tolerance import Tolerance
from ..execute.backend import Prepared
from ..execute.pieces import FollowUp
from ..export.graphs import bind, named_axes, write_graph
from ..graph.validate import check_graph
from ..model.data import data_cases
from ..model.padding import LEFT_OUT
from ..model.reference import Reference
from ..model.request import Request
from ..model.sampling import sampling_of, with_sampling
from ..probes.eager.task import EagerTask
from ..steps.taking import Steps, take_steps
from ..transforms.applying import audited, read_in_order, run_audit, transformed
from ..transforms.chain import Transform, chain_name
from ..validate.inputs import check_graph_against_model
from .live import TorchModel
from .part import as_part
from .resources import Resources


@dataclass(frozen=True)
class Context:
    """What a check gets from its test and its run, beside its own arguments."""

    resources: Resources
    seed: int
    shared: Shared
    chain: Sequence[Transform] = ()
    tolerances: Sequence[Tolerance] = ()
    progress: Progress = field(default_factory=Progress)


def prepare(request: Request, context: Context) -> Prepared:
    __tracebackhide__ = True
    work, comparer = _Preparation(request, context), None
    with work.tracker:
        recording = work.record()
        comparer = Comparer(recording, TorchModel(work.reference), context.tolerances)
    outcome = work.tracker.outcome
    prepared = Prepared(
        outcome, comparer, work.graph, work.output_names, context.chain, work.shared
    )
    return replace(prepared, follow_up=work.follow_up)


class _Preparation:
    """Its attributes hold how far the work got, which a failed cell has to show as well."""

    reference: Reference

    def __init__(self, request: Request, context: Context) -> None:
        self._request, self._context = request, context
        self.tracker = Tracker()
        self.shared = context.shared
        self.graph: Graph | None = None
        self.output_names: tuple[str, ...] = ()
        self.follow_up: FollowUp | None = None

    def record(self) -> Recording:
        __tracebackhide__ = True
        request, chain, stage = self._request, self._context.chain, self.tracker.stage
        if request.auto_probes:  # so that it starts during the export
            self._context.resources.pool.literal.launch()
        with stage(Stage.REFERENCE):
            steps = self._run_eagerly()
        exported = self._with_steps(self._export(), steps)
        with stage(Stage.REFERENCE):
            data = self._data(exported)
            # A transform may lower the precision, and is calibrated on what it will then be given.
            recording = self._with_probes(exported, data, bool(chain or exported.graph.precision))
        if chain:
            recording = self._transform(recording)
        if chain and not recording.graph.precision:  # so it gets the wider probes after all
            with stage(Stage.REFERENCE):
                source = self._with_probes(exported, data, stays_in_range=False, to_cut=recording)
            recording = replace(recording, cases=source.cases, untransformed=source)
            recording = replace(recording, goals=source.goals, second_round=source.second_round)
            recording = replace(recording, pieces=source.pieces)
        if request.auto_probes is None:  # a test with its own assertions chooses its own inputs
            return recording
        worker, shared = self._context.resources.pool.for_transforms, self._after_transform
        with stage(Stage.REFERENCE):
            if sampling := shared.remember("draws", lambda: sampling_of(self.reference, recording)):
                recording = with_sampling(recording, sampling)
        with stage(Stage.TRANSFORM if chain else Stage.VALIDATE):
            return audited(
                recording, shared.remember("audit", lambda: run_audit(recording, worker))
            )

    @property
    def _after_transform(self) -> Shared:
        return self.shared.within(chain_name(self._context.chain))

    def _run_eagerly(self) -> Steps:
        __tracebackhide__ = True
        request, context = self._request, self._context
        # These keep the given cases, while the test goes on and may write to its tensors.
        is_kept = context.chain or request.carry or request.part or request.auto_probes is None
        reference = self.reference = Reference(request, context.seed, borrows=not is_kept)
        if request.settings and request.dynamic_axes is not None:
            reference.axes += named_axes(reference)
        self.output_names = tuple(reference.example.compared)
        self.shared = self.shared.identified(reference.fingerprint)
        if not reference.carry and request.steps is None:
            return Steps()
        with reference.eager.state.in_a_series():
            steps = self.shared.obtain(
                "steps", lambda to: take_steps(reference, to, context.progress)
            )
        reference.axes += steps.axes
        if steps.exported_from:
            reference.call.exported_with = reference.tensors(steps.exported_from)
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
            graph = replace(graph, baked_at=written.baked_at, narrowed=dict(written.narrowed))
            graph = replace(graph, guards=written.guards)
            graph = self.graph = replace(graph, modules=reference.eager.module_classes)
            tracker.add(opset=graph.opset)
            is_users = self._request.settings is None
            unknown = shared.remember("checker", lambda: check_graph(graph, is_users=is_users))
            recording = bind(reference, graph)
            if not self._request.settings:
                reference.axes += named_axes(reference, recording)
            harmless = shared.remember(
                "inputs", lambda: check_graph_against_model(reference, recording)
            )
        padding = [LEFT_OUT] if reference.example.undecided else []
        return replace(
            recording,
            notes=(*written.notes, *unknown, *recording.notes, *harmless, *padding),
            unchecked=(*written.unchecked, *repairs, *recording.unchecked),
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

    def _data(self, exported: Recording) -> tuple[Case, ...]:
        if self._request.data is None:
            return ()
        reference, progress = self.reference, self._context.progress
        return self.shared.obtain("data", lambda to: data_cases(reference, exported, to, progress))

    def _with_probes(
        self,
        exported: Recording,
        data: tuple[Case, ...],
        stays_in_range: bool,
        to_cut: Recording | None = None,
    ) -> Recording:
        witness = self._context.resources.pool.literal
        task = EagerTask(exported, stays_in_range, to_cut or exported, witness, self.reference)
        shared = self._after_transform if to_cut else self.shared
        probes = shared.obtain(f"probes {stays_in_range}", task.probes)
        self.follow_up = partial(task.follow_up, probes)
        return replace(
            exported,
            cases=(*exported.cases, *data, *probes.cases),
            notes=(*exported.notes, *probes.notes),
            goals=probes.goals,
            second_round=probes.second_round,
            pieces=probes.pieces,
        )

    def _transform(self, source: Recording) -> Recording:
        chain, resources = self._context.chain, self._context.resources
        is_for_float32 = self._request.is_transform_optional and chain_name(chain) != "ir9"
        if is_for_float32 and source.graph.precision:
            raise BackendUnavailable(f"the graph is {source.graph.precision} already")
        worker, cache = resources.pool.for_transforms, resources.cache
        with self.tracker.stage(Stage.TRANSFORM):
            recording = self._after_transform.obtain(
                "graph", lambda to: transformed(source, chain, to, worker, worker.timeout, cache)
            )
        self.graph = recording.graph
        return recording

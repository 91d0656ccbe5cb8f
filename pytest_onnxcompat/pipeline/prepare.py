"""From a torch model to a recording: the stages that all backends have in common."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..cache.shared import Shared
from ..core.outcome import Outcome
from ..core.progress import Progress
from ..core.recording import Case, Recording
from ..core.result import BackendUnavailable, Stage
from ..export.graphs import bind, write_graph
from ..graph.validate import check_graph
from ..model.data import data_cases
from ..model.padding import LEFT_OUT
from ..model.reference import Reference
from ..model.request import Request
from ..probes.automatic import find_probes
from ..steps.taking import Steps, take_steps
from ..transforms.applying import Shipper, audited, read_in_order
from ..validate.inputs import check_graph_against_model
from .live import TorchModel
from .part import as_part


def record(
    request: Request,
    seed: int,
    outcome: Outcome,
    shared: Shared,
    shipper: Shipper,
    progress: Progress,
) -> tuple[Recording, TorchModel]:
    __tracebackhide__ = True
    with outcome.stage(Stage.REFERENCE):
        # These keep the given cases, while the test goes on and may write to its tensors.
        is_kept = shipper.chain or request.carry or request.part or request.auto_probes is None
        reference = Reference(request, seed, borrows=not is_kept)
        outcome.output_names = list(reference.example.compared)
        shared.identify(reference.fingerprint)
        steps = _steps(reference, shared, progress)
    recording = _with_steps(_exported(reference, outcome, shared), reference, steps)
    with outcome.stage(Stage.REFERENCE):
        data: tuple[Case, ...] = ()
        if request.data is not None:
            data = shared.obtain("data", lambda to: data_cases(reference, recording, to, progress))
        probing = _Probing(reference, recording, data, shared)
        # A transform may lower the precision, and is calibrated on what it will then be given.
        probed = probing.completed(recording, bool(shipper.chain or recording.graph.precision))
    shared = shared.within(outcome.transform)
    if shipper.chain:
        if request.is_transform_optional and recording.graph.precision:
            raise BackendUnavailable(f"the graph is {recording.graph.precision} already")
        with outcome.stage(Stage.TRANSFORM):
            timeout = shipper.worker.timeout
            probed = shared.obtain("graph", lambda to: shipper.transformed(probed, to, timeout))
            outcome.graph = probed.graph
        if not probed.graph.precision:
            with outcome.stage(Stage.REFERENCE):
                probed = probing.widened(probed)
    if request.auto_probes is not None:  # a test with its own assertions chooses its own inputs
        with outcome.stage(Stage.TRANSFORM if shipper.chain else Stage.VALIDATE):
            probed = audited(probed, shared.remember("audit", lambda: shipper.audit(probed)))
    return probed, TorchModel(reference)


def _steps(reference: Reference, shared: Shared, progress: Progress) -> Steps:
    __tracebackhide__ = True
    if not reference.carry and reference.request.steps is None:
        return Steps()
    with reference.eager.state.in_a_series():
        steps = shared.obtain("steps", lambda folder: take_steps(reference, folder, progress))
    reference.axes += steps.axes
    if steps.exported_from:
        reference.call.exported_with = reference.tensors(steps.exported_from)
    return steps


def _with_steps(recording: Recording, reference: Reference, steps: Steps) -> Recording:
    example, *probes = recording.cases
    recording = replace(
        recording,
        cases=(example, *steps.cases, *probes),
        carry=reference.carry,
        notes=(*recording.notes, *steps.notes),
    )
    return as_part(recording, part) if (part := reference.request.part) else recording


def _exported(reference: Reference, outcome: Outcome, shared: Shared) -> Recording:
    __tracebackhide__ = True
    with outcome.stage(Stage.EXPORT):
        written = shared.obtain("file", lambda folder: write_graph(reference, folder))
        outcome.notes += written.notes
        outcome.export_reused = written.is_reused
    with outcome.stage(Stage.VALIDATE):
        graph, repairs = shared.obtain("graph", lambda to: read_in_order(written.path, to))
        graph = replace(graph, baked_at=written.baked_at, narrowed=dict(written.narrowed))
        graph = replace(graph, modules=reference.eager.module_classes)
        outcome.graph, outcome.opset = graph, graph.opset
        shared.remember("checker", lambda: check_graph(graph))
        recording = bind(reference, graph)
        harmless = shared.remember(
            "losses", lambda: check_graph_against_model(reference, recording)
        )
    padding = [LEFT_OUT] if reference.example.undecided else []
    return replace(
        recording,
        notes=(*written.notes, *recording.notes, *harmless, *padding),
        unchecked=(*written.unchecked, *repairs, *recording.unchecked),
    )


@dataclass(frozen=True)
class _Probing:
    reference: Reference
    exported: Recording
    data: tuple[Case, ...]
    shared: Shared

    def completed(self, recording: Recording, stays_in_range: bool) -> Recording:
        exported = self.exported
        probes = self.shared.remember(
            f"probes {stays_in_range}",
            lambda: find_probes(self.reference, exported, stays_in_range=stays_in_range),
        )
        return replace(
            recording,
            cases=(*exported.cases, *self.data, *probes.cases),
            notes=(*recording.notes, *probes.notes),
            unchecked=(*recording.unchecked, *probes.unchecked),
        )

    def widened(self, shipped: Recording) -> Recording:
        """For a transform that turned out to keep the precision."""
        assert shipped.untransformed is not None
        source = self.completed(self.exported, stays_in_range=False)
        added = shipped.unchecked[len(shipped.untransformed.unchecked) :]
        unchecked = (*source.unchecked, *added)
        return replace(shipped, cases=source.cases, unchecked=unchecked, untransformed=source)

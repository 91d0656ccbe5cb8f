"""From a model that generates to a chain of recordings, one for each graph."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..cache.shared import Shared
from ..compare.cases import Comparer
from ..core.inputs import Inputs
from ..core.outcome import Tracker
from ..core.recording import Graph
from ..core.result import Stage, mistake
from ..core.text import unknown_name
from ..execute.backend import Prepared
from ..export.own import call_exporter, kept
from ..generation.parts import PARTS, Generation
from ..generation.trace import one_call
from ..graph.model import read_graph
from ..graph.noise import Noise, noises_behind, pinned
from ..graph.writing import write_own_graph
from ..model.eager.runs import cloned
from ..model.reference import Reference
from ..model.request import OwnExporter, Request
from ..model.sampling import can_be_pinned
from ..transforms.builtin import BUILT_IN, MayMiss
from ..transforms.chain import Transform
from .live import TorchModel
from .preparation import Context
from .prepare import prepare

_PINNED = (
    "the model is random, so the backend ran a copy of the graph with the same fixed noise as "
    "eager torch. Its own random operators were not loaded or compared"
)


def prepare_generation(request: Request, context: Context) -> Prepared:
    __tracebackhide__ = True
    assert request.max_new_tokens is not None
    requests: list[Request] = []
    with Tracker() as tracker:
        source = request.source
        if isinstance(source, OwnExporter):
            source = _exported(source, request, context, tracker)
        with tracker.stage(Stage.REFERENCE):
            graphs = {} if request.settings else _own_graphs(source, context.shared)
            generation = Generation(request, request.max_new_tokens, context.seed, graphs)
            requests = list(generation.requests())
    chain = list(map(_for_several_graphs, context.chain)) if requests[1:] else context.chain
    whole = Prepared(tracker.outcome)
    for each in requests:
        assert each.part is not None
        part = prepare(each, replace(context, chain=chain))
        faults = tuple(fault.in_part(each.part.name) for fault in part.outcome.faults)
        outcome = whole.outcome + replace(part.outcome, faults=faults)
        if (comparer := part.comparer) is None:
            return replace(part, outcome=outcome)
        comparer = _with_pinned_noise(comparer, part.shared)
        if before := whole.comparer:
            assert isinstance(comparer.live, TorchModel)
            recording = replace(comparer.recording, before=before.recording)
            live = replace(comparer.live, before=before.live)
            comparer = replace(comparer, recording=recording, live=live)
        names = (*whole.output_names, *part.output_names)
        whole = Prepared(outcome, comparer, part.graph, names, context.chain)
    return whole


def _with_pinned_noise(comparer: Comparer, shared: Shared | None) -> Comparer:
    """A graph that draws random numbers is checked as a copy that draws eager torch's."""
    recording, live = comparer.recording, comparer.live
    assert isinstance(live, TorchModel)
    if not (shared and (eager := live.reference.eager).noise):
        return comparer
    kinds = set[Noise]().union(*noises_behind(recording.graph).values())
    if not can_be_pinned(eager, recording.graph, kinds):
        return comparer
    graph = shared.obtain(f"pinned {recording.transform}", partial(pinned, recording.graph))
    recording = replace(recording, graph=graph, unpinned=recording.graph)
    recording = replace(recording, unchecked=(*recording.unchecked, _PINNED))
    return replace(comparer, recording=recording, live=replace(live, is_pinned=True))


def _for_several_graphs(transform: Transform) -> Transform:
    keep = transform.options.get("keep")
    if transform.function not in BUILT_IN.values() or not isinstance(keep, list | tuple):
        return transform
    return replace(transform, options={**transform.options, "keep": list(map(MayMiss, keep))})


def _exported(
    exporter: OwnExporter, request: Request, context: Context, tracker: Tracker
) -> dict[str, Path]:
    """The user's exporter gets the whole model and the prompt, and makes all of the graphs."""
    with tracker.stage(Stage.REFERENCE):
        reference = Reference(one_call(request), context.seed)

    def export(folder: Path) -> dict[str, Path]:
        inputs = Inputs((), cloned(dict(request.kwargs or {})))
        made, _ = call_exporter(exporter, reference.eager, inputs, folder)
        return {
            name: kept(exporter, graph, Path(tempfile.mkdtemp(dir=folder)))
            for name, graph in _by_part(made).items()
        }

    with tracker.stage(Stage.EXPORT):
        return context.shared.identified(reference.fingerprint).obtain("graphs", export)


def _own_graphs(source: Any, shared: Shared) -> dict[str, Graph]:
    return {
        name: shared.obtain(name, lambda to, own=own: read_graph(write_own_graph(own, to)))  # type: ignore[misc]
        for name, own in _by_part(source).items()
    }


def _by_part(source: Any) -> Mapping[str, Any]:
    if hasattr(source, "components"):  # what transformers' own exporter returns
        source = {name: component.program for name, component in source.components.items()}
    sources = source if isinstance(source, Mapping) else {"decode": source}
    for name in sources:
        if name not in PARTS:
            raise mistake(f"onnx_model: {unknown_name('graph', name, PARTS)}")
    if "decode" not in sources:
        raise mistake("onnx_model needs a 'decode' graph, which takes the steps")
    return sources

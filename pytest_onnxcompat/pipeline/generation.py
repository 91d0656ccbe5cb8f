"""From a model that generates to a chain of recordings, one for each graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..cache.shared import Shared
from ..core.outcome import Tracker
from ..core.recording import Graph
from ..core.result import Stage, mistake
from ..core.text import unknown_name
from ..execute.backend import Prepared
from ..export.graphs import write_own_graph
from ..generation.parts import PARTS, Generation
from ..graph.model import read_graph
from ..model.request import Request
from ..transforms.builtin import BUILT_IN, MayMiss
from ..transforms.chain import Transform
from .live import TorchModel
from .prepare import Context, prepare


def prepare_generation(request: Request, context: Context) -> Prepared:
    __tracebackhide__ = True
    assert request.max_new_tokens is not None
    requests: list[Request] = []
    with Tracker() as tracker, tracker.stage(Stage.REFERENCE):
        graphs = {} if request.settings else _own_graphs(request.source, context.shared)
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
        if before := whole.comparer:
            assert isinstance(comparer.live, TorchModel)
            recording = replace(comparer.recording, before=before.recording)
            live = replace(comparer.live, before=before.live)
            comparer = replace(comparer, recording=recording, live=live)
        names = (*whole.output_names, *part.output_names)
        whole = Prepared(outcome, comparer, part.graph, names, context.chain)
    return whole


def _for_several_graphs(transform: Transform) -> Transform:
    keep = transform.options.get("keep")
    if transform.function not in BUILT_IN.values() or not isinstance(keep, list | tuple):
        return transform
    return replace(transform, options={**transform.options, "keep": list(map(MayMiss, keep))})


def _own_graphs(source: Any, shared: Shared) -> dict[str, Graph]:
    if hasattr(source, "components"):  # what transformers' own exporter returns
        source = {name: component.program for name, component in source.components.items()}
    sources = source if isinstance(source, Mapping) else {"decode": source}
    for name in sources:
        if name not in PARTS:
            raise mistake(f"onnx_model: {unknown_name('graph', name, PARTS)}")
    if "decode" not in sources:
        raise mistake("onnx_model needs a 'decode' graph, which takes the steps")
    return {
        name: shared.obtain(name, lambda to, own=own: read_graph(write_own_graph(own, to)))  # type: ignore[misc]
        for name, own in sources.items()
    }

"""From a model that generates to a chain of recordings, one for each graph."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..cache.shared import Shared
from ..core.outcome import Outcome
from ..core.progress import Progress
from ..core.recording import Graph, Recording
from ..core.result import Stage, StageError, mistake
from ..core.text import unknown_name
from ..export.graphs import write_own_graph
from ..generation.parts import PARTS, Generation
from ..graph.model import read_graph
from ..model.request import Request
from ..transforms.applying import Shipper
from ..transforms.builtin import BUILT_IN, MayMiss
from ..transforms.chain import Transform
from .live import TorchModel
from .prepare import record


def record_generation(
    request: Request,
    seed: int,
    outcome: Outcome,
    shared: Shared,
    shipper: Shipper,
    progress: Progress,
) -> tuple[Recording, TorchModel]:
    __tracebackhide__ = True
    assert request.max_new_tokens is not None
    with outcome.stage(Stage.REFERENCE):
        graphs = {} if request.settings else _own_graphs(request.source, shared)
        requests = list(Generation(request, request.max_new_tokens, seed, graphs).requests())
    if requests[1:]:
        shipper = replace(shipper, chain=list(map(_for_several_graphs, shipper.chain)))
    before, live, names = None, None, list[str]()
    for each in requests:
        assert each.part is not None
        outcome.graph = None
        try:
            recording, model = record(each, seed, outcome, copy.copy(shared), shipper, progress)
        except StageError as error:
            raise StageError(*(fault.in_part(each.part.name) for fault in error.faults)) from None
        before, live = replace(recording, before=before), replace(model, before=live)
        names += outcome.output_names
    outcome.output_names = names
    assert before is not None
    assert live is not None
    return before, live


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

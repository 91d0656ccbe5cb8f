"""Saving a graph, and putting its nodes in order."""

from __future__ import annotations

import graphlib
import heapq
import shutil
from pathlib import Path

import onnx

from .model import external_files, node_inputs, read_model, subgraphs

_INLINE_BYTES = 1 << 20  # beyond this, reading the graph alone should not cost its weights


def save_model(model: onnx.ModelProto, path: Path, inline_bytes: int = _INLINE_BYTES) -> Path:
    """Weights of more than `inline_bytes` in all move out of `model`, into a file beside it."""
    size = sum(weight.ByteSize() for weight in model.graph.initializer)
    data = path.with_name(f"{path.name}.data")
    data.unlink(missing_ok=True)  # onnx would append to it
    onnx.save(model, path, save_as_external_data=size > inline_bytes, location=data.name)
    return path


def copy_weights(model: onnx.ModelProto, source: Path, target: Path) -> None:
    """Copy a model's external data files from one folder to another, without loading them."""
    for location in external_files(model):
        (target / location).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / location, target / location)


def sorted_copy(path: Path, folder: Path) -> Path | None:
    """A copy of the file with its nodes sorted, or None if they are in order already."""
    model = read_model(path)
    if not sort_nodes(model.graph):
        return None
    onnx.load_external_data_for_model(model, str(path.parent))
    return save_model(model, folder / "sorted.onnx")


def sort_nodes(graph: onnx.GraphProto) -> bool:
    """Sort topologically, and say whether any node moved. A cycle is left to the checker."""
    inner = [sort_nodes(subgraph) for node in graph.node for subgraph in subgraphs(node)]
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needs = [{producers[n] for n in node_inputs(node) if n in producers} for node in graph.node]
    if all(earlier < index for index, own in enumerate(needs) for earlier in own):
        return any(inner)
    sorter = graphlib.TopologicalSorter(dict(enumerate(needs)))
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return any(inner)
    ready, order = list[int](), []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        order.append(heapq.heappop(ready))  # keeps the file's order wherever it can
        sorter.done(order[-1])
    nodes = [graph.node[index] for index in order]
    del graph.node[:]
    graph.node.extend(nodes)
    return True

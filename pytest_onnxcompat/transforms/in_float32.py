"""Running a float16 graph in float32, to see the values that float16 would have to hold."""

from __future__ import annotations

import copy
import math
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ..backends.ort import OrtBackend
from ..core.recording import Array, Arrays
from ..graph.model import subgraphs
from ..graph.writing import save_model

OVERFLOW = 65520.0  # from here on, float16 rounds to infinity
Extremes = dict[str, tuple[float, float]]  # the least and greatest finite element of each value
Float32Runner = Callable[[Arrays], tuple[Arrays, Extremes]]  # gives those of the watched values
_OURS = "onnxcompat_"
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def float32_runner(
    source: onnx.ModelProto,
    folder: Path,
    watched: Collection[str] = (),
    overflowing: Collection[str] = (),
    constants: Mapping[str, Array] = {},
) -> Float32Runner:
    """Run a copy of a model that has its weights loaded, and has been through `to_float32`.

    Values that are `overflowing` turn infinite as in float16. `constants` replace the graph's.
    """
    model = copy.deepcopy(source)
    graph = model.graph
    outputs = [output.name for output in graph.output]
    for name, tensor in constants_of(graph):
        if name in constants:
            tensor.CopyFrom(numpy_helper.from_array(constants[name], tensor.name))
    nodes = [
        helper.make_node("Constant", [], [_OURS + name], value=_scalar(number))
        for name, number in {"zero": 0.0, "infinity": math.inf, "limit": OVERFLOW}.items()
    ]
    for node in graph.node:
        nodes.append(node)
        for place, name in enumerate(node.output):
            if name in overflowing:
                node.output[place] = f"{_OURS}exact_{name}"
                nodes += _overflow(node.output[place], name)
            if name in watched:
                nodes += _extremes(name)
    del graph.node[:]
    graph.node.extend(nodes)
    ends = [f"{_OURS}{end}_{name}" for name in watched for end in ("Min", "Max")]
    graph.output.extend(helper.make_tensor_value_info(n, TensorProto.FLOAT, []) for n in ends)
    backend = OrtBackend(optimization="none")
    engine = backend.load(save_model(model, Path(tempfile.mkdtemp(dir=folder), "model.onnx")))

    def run(feed: Arrays) -> tuple[Arrays, Extremes]:
        wide = {n: x.astype(np.float32) if x.dtype == np.float16 else x for n, x in feed.items()}
        results = backend.run(engine, wide)
        figures = [float(figure) for figure in results[len(outputs) :]]
        pairs = zip(figures[::2], figures[1::2], strict=True)
        return dict(zip(outputs, results, strict=False)), dict(zip(watched, pairs, strict=True))

    return run


def constants_of(graph: onnx.GraphProto) -> Iterator[tuple[str, TensorProto]]:
    """Weights and tensor attributes, each under the name of the value that it gives."""
    yield from ((weight.name, weight) for weight in graph.initializer)
    for node in graph.node:
        yield from ((node.output[0], a.t) for a in node.attribute if a.t.data_type)


def to_float32(graph: onnx.GraphProto) -> None:
    del graph.value_info[:]
    for _, tensor in constants_of(graph):
        if tensor.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
        for subgraph in subgraphs(node):
            to_float32(subgraph)


def _scalar(number: float) -> TensorProto:
    return numpy_helper.from_array(np.array(number, np.float32))


def _below(name: str, limit: str, tag: str) -> list[onnx.NodeProto]:
    return [
        helper.make_node("Abs", [name], [f"{tag}_size"]),
        helper.make_node("Less", [f"{tag}_size", _OURS + limit], [tag]),
    ]


def _extremes(name: str) -> list[onnx.NodeProto]:
    fits, finite = f"{_OURS}is_finite_{name}", f"{_OURS}finite_{name}"
    return [
        *_below(name, "infinity", fits),
        helper.make_node("Where", [fits, name, f"{_OURS}zero"], [finite]),
        *(
            helper.make_node(f"Reduce{end}", [finite], [f"{_OURS}{end}_{name}"], keepdims=0)
            for end in ("Min", "Max")
        ),
    ]


def _overflow(exact: str, name: str) -> list[onnx.NodeProto]:
    fits, infinite = f"{_OURS}fits_{name}", f"{_OURS}infinite_{name}"
    return [
        *_below(exact, "limit", fits),
        helper.make_node("Mul", [exact, f"{_OURS}infinity"], [infinite]),
        helper.make_node("Where", [fits, exact, infinite], [name]),
    ]

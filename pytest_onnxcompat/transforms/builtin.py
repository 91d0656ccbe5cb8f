"""The built-in transforms. The arithmetic is their libraries'; they run in a worker process."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import onnx

from ..core.recording import Arrays
from ..core.text import name_matches, some_of
from ..graph.model import node_inputs
from ..graph.nodes import node_table
from ..graph.writing import save_model, sort_nodes
from .ir_version import ir9

# What TensorRT has int8 kernels for. Quantising the rest adds error and no speed.
_QUANTISED = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
_ROUND_TRIP = (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT)


class MayMiss(str):
    """An entry of `keep` that may match nothing, because the model has other graphs too."""


def fp16(source: Path, target: Path, feeds: Iterable[Arrays], keep: Collection[str] = ()) -> None:
    """Inputs and outputs stay float32."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = _with_types(source)
    kept, own = _kept_nodes(model, keep), {node.name for node in model.graph.node}
    _give_own_constants(model.graph, kept)
    model = convert_float_to_float16(
        model, keep_io_types=True, disable_shape_infer=True, node_block_list=kept
    )
    sort_nodes(model.graph)
    _drop_round_trips(model.graph, own)
    save_model(model, target)


def int8(source: Path, target: Path, feeds: Iterable[Arrays], keep: Collection[str] = ()) -> None:
    """Static, and symmetric with a float bias, which is the only form that TensorRT takes."""
    from onnxruntime import quantization

    model = _with_types(source)
    kept = _kept_nodes(model, keep)
    # The quantiser writes beside its input, which may be in a folder of the user's.
    prepared = save_model(model, target.with_name("float32.onnx"))
    quantization.quantize_static(
        prepared,
        target,
        SimpleNamespace(get_next=partial(next, iter(feeds), None)),  # a CalibrationDataReader
        op_types_to_quantize=_QUANTISED,
        nodes_to_exclude=kept,
        per_channel=True,
        reduce_range=True,  # or onnxruntime's sums saturate, on an x86 processor without VNNI
        use_external_data_format=prepared.with_suffix(".onnx.data").exists(),
        extra_options={
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": _QUANTISED,
            "DedicatedQDQPair": True,  # or a node that is kept would share its neighbour's
        },
    )
    for file in target.parent.glob("float32*"):
        file.unlink()


def slim(source: Path, target: Path, feeds: Iterable[Arrays]) -> None:
    import onnxslim

    save_model(onnxslim.slim(onnx.load(source)), target)


BUILT_IN: dict[str, Callable[..., None]] = {"fp16": fp16, "int8": int8, "slim": slim, "ir9": ir9}


def _with_types(source: Path) -> onnx.ModelProto:
    """Load a model with inferred types. Weights come last, since inference fails beyond 2 GB."""
    model = onnx.shape_inference.infer_shapes(onnx.load(source, load_external_data=False))
    # The converter and the quantiser would leave a weight and its value_info contradicting.
    weights = {weight.name for weight in model.graph.initializer}
    values = [value for value in model.graph.value_info if value.name not in weights]
    del model.graph.value_info[:]
    model.graph.value_info.extend(values)
    onnx.load_external_data_for_model(model, str(source.parent))
    return model


def _kept_nodes(model: onnx.ModelProto, keep: Collection[str]) -> list[str]:
    """`keep` has names of nodes, operators or modules, or patterns of those."""
    if isinstance(keep, str):
        raise TypeError(f"keep must be a list of names, not {keep!r}")
    for number, node in enumerate(model.graph.node):
        node.name = node.name or f"{node.op_type}_{number}"
    kept: dict[str, None] = {}
    table = node_table(model, {}, {}) if keep else ()
    unknown = []
    for pattern in keep:
        found = [
            node.name
            for node in table
            if any(name_matches(name, pattern) for name in (node.name, node.op_type, node.module))
            or name_matches(node.module, f"{pattern}.*")
        ]
        kept.update(dict.fromkeys(found))
        unknown += [] if found or isinstance(pattern, MayMiss) else [pattern]
    if unknown:
        raise ValueError(f"keep: the graph has no node, operator or module {some_of(unknown)}")
    return list(kept)


def _give_own_constants(graph: onnx.GraphProto, kept: Collection[str]) -> None:
    """The converter rounds a constant for all its readers, unless every one of them is kept."""
    constants = {weight.name: weight for weight in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
    shared = {name for node in graph.node if node.name not in kept for name in node_inputs(node)}
    shared |= constants.keys() - {weight.name for weight in graph.initializer}
    copies: dict[str, onnx.TensorProto] = {}
    for node in (node for node in graph.node if node.name in kept):
        for place, name in enumerate(node.input):
            if name in shared and name in constants:
                node.input[place] = f"{name}_float32"
                copies.setdefault(name, copy.copy(constants[name])).name = node.input[place]
    graph.initializer.extend(copies.values())


def _drop_round_trips(graph: onnx.GraphProto, own: Collection[str]) -> None:
    """Between two nodes that are kept, the converter still goes through float16 and back."""
    added = {n.output[0]: n for n in graph.node if n.op_type == "Cast" and n.name not in own}
    for cast in added.values():
        before = added.get(cast.input[0])
        if before and (before.attribute[0].i, cast.attribute[0].i) == _ROUND_TRIP:
            cast.input[0] = before.input[0]
    read = {name for node in graph.node for name in node_inputs(node)}
    read.update(output.name for output in graph.output)
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type in ("Cast", "Constant") and node.output[0] not in read:
            del graph.node[index]

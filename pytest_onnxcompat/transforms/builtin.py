"""The built-in transforms. The arithmetic is their libraries'; they run in a worker process.

A remedy prints their source, and its users give them folders that hold other files too.
"""

from __future__ import annotations

import contextlib
import copy
import tempfile
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import onnx

from ..core.recording import Arrays
from ..core.text import name_matches, some_of
from ..graph.model import nested, node_inputs
from ..graph.nodes import module_of, unwrapped
from ..graph.writing import save_model, sort_nodes
from .ir_version import ir9

# What TensorRT has int8 kernels for. Quantising the rest adds error and no speed.
_QUANTISED = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
# The float inputs that decide the size of a result, by position. Rounded, 1.6 * 10 is less than 16.
_SCALES = {"Resize": (1, 2), "Upsample": (1,)}
_SIZING = {**_SCALES, "Range": (0, 1, 2), "NonMaxSuppression": (3, 4)}
_INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
_ROUND_TRIP = (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT)


class MayMiss(str):
    """An entry of `keep` that may match nothing, because the model has other graphs too."""


def fp16(source: Path, target: Path, feeds: Iterable[Arrays], keep: Collection[str] = ()) -> None:
    """Inputs and outputs stay float32."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = _with_types(source)
    kept, own = _kept_nodes(model, keep), {node.name for node in model.graph.node}
    kept += _size_arithmetic(model.graph)
    _give_own_constants(model.graph, set(kept))
    model = convert_float_to_float16(
        model, keep_io_types=True, disable_shape_infer=True, node_block_list=kept
    )
    _drop_round_trips(model.graph, own)
    _move_casts_inward(model.graph, own)
    sort_nodes(model.graph)
    save_model(model, target)


def int8(source: Path, target: Path, feeds: Iterable[Arrays], keep: Collection[str] = ()) -> None:
    """Static, and symmetric with a float bias, which is the only form that TensorRT takes."""
    from onnxruntime import quantization

    model = _with_types(source, least_opset=13)  # the first with a scale for each channel
    kept, target = _kept_nodes(model, keep), target.absolute()
    # The quantiser writes beside its input, and refuses to save external weights under a name that
    # is taken in the working folder. If it is taken beside the target, it appends to that file.
    with tempfile.TemporaryDirectory(dir=target.parent) as folder, contextlib.chdir(folder):
        prepared = save_model(model, Path(folder, f"float32-{target.name}"))
        Path(f"{target}.data").unlink(missing_ok=True)
        quantization.quantize_static(
            prepared,
            target,
            SimpleNamespace(get_next=partial(next, iter(feeds), None)),  # a CalibrationDataReader
            op_types_to_quantize=_QUANTISED,
            nodes_to_exclude=kept,
            per_channel=True,
            reduce_range=True,  # or onnxruntime's sums saturate, on an x86 without VNNI
            use_external_data_format=Path(f"{prepared}.data").exists(),
            extra_options={
                "ActivationSymmetric": True,
                "WeightSymmetric": True,
                "QuantizeBias": False,
                "OpTypesToExcludeOutputQuantization": _QUANTISED,
                "DedicatedQDQPair": True,  # or a node that is kept would share its neighbour's
                "TensorQuantOverrides": {
                    n: [{"symmetric": True}] for n in _without_channels(model.graph)
                },
            },
        )


def slim(source: Path, target: Path, feeds: Iterable[Arrays]) -> None:
    import onnxslim

    save_model(onnxslim.slim(onnx.load(source)), target)


def fold(source: Path, target: Path, feeds: Iterable[Arrays] = ()) -> None:
    """All that is constant is computed beforehand."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(target)
    # The weights get a new file, which no other graph in that folder can be using.
    weights = f"{Path(target).name}.{uuid.uuid4().hex[:8]}.data"
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", weights
    )
    onnxruntime.InferenceSession(str(source), options, ["CPUExecutionProvider"])


def inlined(source: Path, target: Path, feeds: Iterable[Arrays], operators: Iterable[str]) -> None:
    """These operators are replaced with ONNX's own definitions of them."""
    from onnx.inliner import inline_selected_functions

    model = onnx.load(source, load_external_data=False)
    for operator in operators:
        model = onnx.shape_inference.infer_shapes(model)  # a definition may depend on the types
        model = inline_selected_functions(model, [("", operator)], inline_schema_functions=True)
    onnx.load_external_data_for_model(model, str(Path(source).parent))
    onnx.save(model, target, save_as_external_data=True, size_threshold=2**20)


BUILT_IN: dict[str, Callable[..., None]] = {"fp16": fp16, "int8": int8, "slim": slim, "ir9": ir9}
OUR_OWN = (*BUILT_IN.values(), fold, inlined)  # only remedies use the last two
LOWERING = ("fp16", "int8")  # those that lower the precision, and take keep=


def _with_types(source: Path, least_opset: int = 0) -> onnx.ModelProto:
    """Load a model with inferred types. Weights come last, since inference fails beyond 2 GB."""
    model = onnx.load(source, load_external_data=False)
    if any(o.version < least_opset for o in model.opset_import if o.domain in ("", "ai.onnx")):
        model = onnx.version_converter.convert_version(model, least_opset)
    model = onnx.shape_inference.infer_shapes(model)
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
    for number, node in enumerate([*model.graph.node, *nested(model.graph, onnx.NodeProto)]):
        node.name = node.name or f"{node.op_type}_{number}"
    kept: dict[str, None] = {}
    table = [(node, module_of(node)) for node in model.graph.node] if keep else ()
    unknown = []
    for pattern in keep:
        found = [
            node.name
            for node, module in table
            if any(name_matches(name, pattern) for name in (node.name, node.op_type, module))
            or name_matches(module, f"{pattern}.*")
            or name_matches(unwrapped(node.name), pattern)
        ]
        kept.update(dict.fromkeys(found))
        unknown += [] if found or isinstance(pattern, MayMiss) else [pattern]
    if unknown:
        raise ValueError(f"keep: the graph has no node, operator or module {some_of(unknown)}")
    return list(kept)


def _without_channels(graph: onnx.GraphProto) -> list[str]:
    """The weights that get one scale, since the quantiser's axis is not their output channels'.

    For a MatMul it takes axis 1, which is right only for a matrix on the right-hand side. For a
    weight that is read in two ways, such as a tied one, it takes the first reader's.
    """
    ranks = {weight.name: len(weight.dims) for weight in graph.initializer}
    axes: dict[str, set[int | None]] = defaultdict(set)
    for node in (node for node in graph.node if node.op_type in _QUANTISED):
        left, right = node.input[:2]
        is_transposed = any(a.name == "transB" and a.i for a in node.attribute)
        axis = 0 if node.op_type == "Conv" or is_transposed else 1
        axes[left].add(None)
        axes[right].add(None if node.op_type == "MatMul" and ranks.get(right) != 2 else axis)
    return [name for name, own in axes.items() if name in ranks and own not in ({0}, {1})]


def _size_arithmetic(graph: onnx.GraphProto) -> list[str]:
    """The nodes that compute scales, or that get to sizes and indices by way of floats."""
    nodes, graphs = [*nested(graph, onnx.NodeProto)], [graph, *nested(graph, onnx.GraphProto)]
    types = {v.name: v.type.tensor_type.elem_type for v in nested(graph, onnx.ValueInfoProto)}
    floats = {name for name, kind in types.items() if kind == onnx.TensorProto.FLOAT}
    data = {v.name for g in graphs for v in g.input} - {w.name for w in graph.initializer}
    for node in nodes:
        if node.op_type not in ("Shape", "Size") and data.intersection(node_inputs(node)):
            data.update(node.output)
    kept, exact = [], set[str]()
    for node in reversed(nodes):
        is_to_index = node.op_type == "Cast" and types.get(node.output[0]) in _INDEX_TYPES
        is_truncation = is_to_index and node.input[0] in floats and node.input[0] not in data
        if is_truncation or any(name in exact and name in floats for name in node.output):
            kept += [] if node.op_type == "Constant" else [node.name]
            exact.update(node.input)
        # Following data any further would keep whole networks in float32.
        sizing = [name for i, name in enumerate(node.input) if i in _SIZING.get(node.op_type, ())]
        exact.update(name for name in sizing if node.op_type in _SCALES or name not in data)
    return kept


def _give_own_constants(graph: onnx.GraphProto, kept: Collection[str]) -> None:
    """The converter rounds a constant, unless it is a weight and all its readers take float32."""
    readers = Counter(name for node in nested(graph, onnx.NodeProto) for name in node.input)
    weights, outer = {weight.name for weight in graph.initializer}, _float_constants(graph)
    for number, inner in enumerate([graph, *nested(graph, onnx.GraphProto)]):
        constants, copies = {**outer, **_float_constants(inner)}, dict[str, onnx.TensorProto]()
        places = [
            (node, place, name)
            for node in inner.node
            for place, name in enumerate(node.input)
            if name in constants and (node.name in kept or place in _SIZING.get(node.op_type, ()))
        ]
        exact_readers = Counter(name for _, _, name in places)
        for node, place, name in places:
            if name not in weights or exact_readers[name] < readers[name]:
                node.input[place] = f"{name}_float32{number or ''}"
                copies.setdefault(name, copy.copy(constants[name])).name = node.input[place]
        graph.initializer.extend(copies.values())


def _float_constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    constants = {weight.name: weight for weight in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
    return {name: x for name, x in constants.items() if x.data_type == onnx.TensorProto.FLOAT}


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


def _move_casts_inward(graph: onnx.GraphProto, own: Collection[str]) -> None:
    """The converter adds its casts to the outermost graph, even those of a branch's values."""
    for inner in list(nested(graph, onnx.GraphProto)):
        values = {value.name for value in inner.input} | {w.name for w in inner.initializer}
        values.update(name for node in inner.node for name in node.output)
        added = (node for node in graph.node if node.name not in own)
        for cast in [node for node in added if node.input[0] in values]:
            inner.node.append(cast)
            graph.node.remove(cast)

"""Copies of a graph that tell more than it does: watched, perturbed, and in float64."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ..graph.cutting import Cutter
from ..graph.model import all_tensors, nested, read_model
from ..graph.writing import save_model

_EPSILON = float(np.finfo(np.float32).eps)
_MARGIN = 1e-5  # by which a value must clear a threshold or a rival, relative to its size
# Runtimes approximate these with an absolute error of about epsilon, however small the result is.
_APPROXIMATED = ("Cos", "Erf", "Sigmoid", "Sin", "Tanh")
# Runtimes round these in their own ways. The rest they round alike, or not at all.
_ROUNDED = re.compile(
    "Attention|AveragePool|Conv|CumSum|Einsum|Exp$|GRU|Gelu|Gemm|LSTM|Log|MatMul|Norm|Pow"
    "|Reduce(L|Mean|Sum)|Soft"
)
_PERIODIC = ("Cos", "Sin", "Tan")  # which magnify even the error of a fused product
_DISCONTINUOUS = frozenset(
    {"ArgMax", "ArgMin", "Ceil", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
    | {"Mod", "NonMaxSuppression", "Round", "Sign", "TopK"}
)


def watched(cutter: Cutter, measured: Sequence[str], shown: Iterable[str]) -> Path:
    """Its further outputs are the sizes of the `measured` values, and then the `shown` ones."""
    model = read_model(cutter.graph.path)
    for op_type, name in (*(("Size", n) for n in measured), *(("Identity", n) for n in shown)):
        model.graph.node.append(helper.make_node(op_type, [name], [made := f"{name}/{op_type}"]))
        model.graph.output.append(onnx.ValueInfoProto(name=made))
    return _saved(model, cutter, "watched")


def perturbed(cutter: Cutter) -> Path:
    """Each result that runtimes round in their own ways gets a random error of that size."""
    model, nodes = read_model(cutter.graph.path), list[onnx.NodeProto]()
    types = cutter.types
    # What is made of integers alone, such as a count of tokens, is exact.
    inexact = {name for name in cutter.readers if name not in cutter.producers}
    inexact = {name for name in inexact if name in types and "float" in (types[name].dtype or "")}
    inexact -= {n for n in inexact if (weight := cutter.weight(n)) is not None and weight.size < 2}
    rounded = set[str]()
    for index, node in enumerate(model.graph.node):
        nodes.append(node)
        op, reads, name = node.op_type, cutter.reads([index]), node.output[0]
        is_scaled = "Dequantize" in op or "Integer" in op
        if (inexact.isdisjoint(reads) and not is_scaled) or op in ("Shape", "Size"):
            continue
        inexact.update(node.output)
        rounds = op in _APPROXIMATED or bool(_ROUNDED.search(op))
        readers = {cutter.nodes[at].op_type for at in cutter.readers.get(name, ())}
        rounds |= op in ("Add", "Div", "Mul") and not readers.isdisjoint(_PERIODIC)
        if cutter.is_data(name) and (rounds or not rounded.isdisjoint(reads)):
            rounded.update(node.output)
        if name not in rounded or name not in types or types[name].dtype != "float32":
            continue
        is_judged = not _DISCONTINUOUS.isdisjoint(readers)
        if rounds or is_judged:
            step = _MARGIN if is_judged else 2 * _EPSILON
            middle, join = (0.0, "Add") if op in _APPROXIMATED and not is_judged else (1.0, "Mul")
            node.output[0], error = (exact := f"{name}/exact"), f"{name}/error"
            ends = {"low": middle - step, "high": middle + step, "seed": float(index)}
            nodes.append(helper.make_node("RandomUniformLike", [exact], [error], **ends))  # type: ignore[arg-type]
            nodes.append(helper.make_node(join, [exact, error], [name]))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return _saved(model, cutter, "perturbed")


def in_float64(cutter: Cutter) -> Path:
    """For the ONNX reference, which computes in whichever type it is given."""
    model = onnx.load(cutter.graph.path)
    for tensor in (t for t in all_tensors(model) if t.data_type == TensorProto.FLOAT):
        values = numpy_helper.to_array(tensor).astype(float)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for attribute in nested(model, onnx.AttributeProto):
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.DOUBLE
        elif attribute.name in ("value_float", "value_floats"):
            values = np.array(helper.get_attribute_value(attribute), float)
            attribute.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(values)))
    for node in nested(model, onnx.NodeProto):
        if node.op_type == "ConstantOfShape" and not node.attribute:
            node.attribute.append(
                helper.make_attribute("value", numpy_helper.from_array(np.zeros(1)))
            )
    return save_model(model, cutter.graph.path.with_suffix(".float64.onnx"))


def _saved(model: onnx.ModelProto, cutter: Cutter, kind: str) -> Path:
    """Beside the graph, whose weights it shares."""
    (path := cutter.graph.path.with_suffix(f".{kind}.onnx")).write_bytes(model.SerializeToString())
    return path

"""The precision that a graph computes in, going by its own types and operators."""

from __future__ import annotations

import onnx

from ..core.recording import Precision, coarsest

_HALVES = {
    onnx.TensorProto.FLOAT16: Precision.FLOAT16,
    onnx.TensorProto.BFLOAT16: Precision.BFLOAT16,
}
_QUANTISED = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantize", "QLinear", "QAttention")
_INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger", "MatMulNBits", "MatMulBnb4", "QGemm")


def precisions_of(graph: onnx.GraphProto) -> dict[str, Precision]:
    """For each output that has one, the coarsest precision on the way to it.

    A cast there and straight back computes nothing, and earns no wider tolerance.
    """
    found = {weight.name: _HALVES.get(weight.data_type) for weight in graph.initializer}
    found |= {value.name: _HALVES.get(value.type.tensor_type.elem_type) for value in graph.input}
    cast: dict[str, Precision | None] = {}
    for node in graph.node:
        own = [found.get(name) for name in node.input]
        if node.op_type == "Cast":
            cast[node.output[0]] = next(_HALVES.get(a.i) for a in node.attribute if a.name == "to")
        else:
            own += [cast.get(name) for name in node.input]
        if node.op_type.startswith(_QUANTISED + _INTEGER_PRODUCTS):
            own.append(Precision.QUANTISED)
        for attribute in node.attribute:
            if attribute.HasField("t"):
                own.append(_HALVES.get(attribute.t.data_type))
            elif attribute.HasField("g"):
                own += precisions_of(attribute.g).values()
                own += [found.get(name) for inner in attribute.g.node for name in inner.input]
        # A size is exact, whatever it is the size of.
        found |= dict.fromkeys(node.output, None if node.op_type == "Shape" else coarsest(own))
    ends = {
        value.name: coarsest([found.get(value.name), _HALVES.get(value.type.tensor_type.elem_type)])
        for value in graph.output
    }
    return {name: precision for name, precision in ends.items() if precision}


def has_float16(graph: onnx.GraphProto) -> bool:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    types = [weight.data_type for weight in graph.initializer]
    types += [value.type.tensor_type.elem_type for value in graph.input]
    types += [a.i if a.name == "to" else a.t.data_type for a in attributes]
    inner = (attribute.g for attribute in attributes if attribute.HasField("g"))
    return onnx.TensorProto.FLOAT16 in types or any(map(has_float16, inner))

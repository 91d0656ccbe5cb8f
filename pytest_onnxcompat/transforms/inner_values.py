"""The sums and squares that a node forms on the way to its result, for the overflow audit.

ONNX leaves their precision to the kernel, so they overflow on some runtimes and not on others.
"""

from __future__ import annotations

from collections.abc import Collection

import onnx
from onnx import TensorProto, helper

_FLOAT = TensorProto.FLOAT
_MEANS = frozenset({"ReduceMean", "GlobalAveragePool"})
_ROOTS = frozenset({"ReduceL2"})
_NORMS = frozenset({"LpNormalization", "InstanceNormalization", "MeanVarianceNormalization", "LRN"})
# These square in the type that `stash_type` names, which is float32 by default.
_STASHING = frozenset({"LayerNormalization", "RMSNormalization", "GroupNormalization"})


def add_inner_values(graph: onnx.GraphProto, halves: Collection[str]) -> dict[str, onnx.NodeProto]:
    """Adds nodes that compute them to a float32 graph. Returns their names, each with its node."""
    inner = {}
    for node in [node for node in graph.node if node.output[0] in halves and node.input]:
        x, y, name = node.input[0], node.output[0], f"onnxcompat_inner_{node.output[0]}"
        given = {attribute.name: attribute.i for attribute in node.attribute}
        is_unstashed = node.op_type in _STASHING and given.get("stash_type") == TensorProto.FLOAT16
        if node.op_type in _MEANS:
            for end, value in (("x", x), ("y", y)):
                size = f"{name}_{end}"
                graph.node.append(helper.make_node("Size", [value], [f"{size}_int"]))
                graph.node.append(helper.make_node("Cast", [f"{size}_int"], [size], to=_FLOAT))
            graph.node.append(helper.make_node("Div", [f"{name}_x", f"{name}_y"], [f"{name}_n"]))
            factors = [y, f"{name}_n"]
        elif node.op_type in _ROOTS:
            factors = [y, y]
        elif is_unstashed or (node.op_type in _NORMS and given.get("p") != 1):
            factors = [x, x]
        else:
            continue
        graph.node.append(helper.make_node("Mul", factors, [name]))
        inner[name] = node
    return inner

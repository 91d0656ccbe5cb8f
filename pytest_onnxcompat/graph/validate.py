"""Whether a graph is valid ONNX, and whether given arrays fit its inputs."""

from __future__ import annotations

import re

import onnx

from ..core.recording import Array, Arrays, Graph, type_of
from ..core.result import Fault, StageError, Symptom, TensorInfo
from ..core.text import excerpt
from .model import invalid
from .nodes import find_node

_NODE_IN_MESSAGE = re.compile(r"node name: ([^)]+)\)|Name: (\S+) OpType")


def check_graph(graph: Graph) -> None:
    for what, version, newest in (
        ("IR version", graph.ir_version, onnx.IR_VERSION),
        ("opset", graph.opset or 0, onnx.defs.onnx_opset_version()),
    ):
        if version > newest:
            message = (
                f"the model has {what} {version}; onnx {onnx.__version__} knows up to {newest}"
            )
            raise StageError(invalid(message, f"upgrade onnx, or save with an older {what}"))
    try:
        onnx.checker.check_model(graph.path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise StageError(_explain(graph, str(error))) from None


def misfit(graph: Graph, feed: Arrays) -> str | None:
    """Why the graph cannot take these inputs, if it cannot."""
    for info in graph.inputs:
        if not fits(info, feed[info.name]):
            given = type_of(info.name, feed[info.name])
            return f"the graph's input '{info.name}' is {info}, and cannot take {given}"
    return None


def fits(info: TensorInfo, array: Array) -> bool:
    shape = array.shape if info.shape is None else info.shape
    if info.dtype not in (None, array.dtype.name) or len(shape) != array.ndim:
        return False
    return all(size == array.shape[i] for i, size in enumerate(shape) if isinstance(size, int))


def _explain(graph: Graph, complaint: str) -> Fault:
    # Every later line is about a node that merely lacks the first one's result.
    message = f"the ONNX checker rejects the graph: {excerpt(complaint).splitlines()[0]}"
    found = _NODE_IN_MESSAGE.search(complaint)
    node = find_node(graph, found[1] or found[2]) if found else None
    if node is None:
        return invalid(message, symptom=Symptom.INVALID)
    clues = {"operator": node.op_type, "node": node.name, "symptom": Symptom.INVALID}
    message += f"\n{node.op_type} '{node.name}' is given {', '.join(map(str, node.inputs))}"
    kernel = node.attributes.get("kernel_shape")
    shape = node.inputs[0].shape if node.inputs else None
    if not kernel or shape is None or len(shape) == len(kernel) + 2:
        return invalid(message, None, **clues)
    return invalid(
        f"the input of {node.op_type} has rank {len(shape)}, but with a {len(kernel)}-D kernel "
        f"ONNX needs rank {len(kernel) + 2}: batch, channels and {len(kernel)} spatial axes. "
        f"The operator itself is supported\n{message}",
        "torch lets the batch axis be left out and ONNX does not: add it with unsqueeze(0), "
        "or use the dynamo exporter",
        **clues,
    )

"""Whether a graph is valid ONNX, and whether given arrays fit its inputs."""

from __future__ import annotations

import re
from pathlib import Path

import onnx

from ..core.recording import Array, Arrays, Graph, type_of
from ..core.result import Fault, StageError, Symptom, TensorInfo
from ..core.text import excerpt, some_of
from .model import all_tensors, invalid, nested, opset_of, read_model
from .nodes import find_node

_NODE_IN_MESSAGE = re.compile(r"node name: ([^)]+)\)|Name: (\S+) OpType")
_CUSTOM = onnx.helper.make_opsetid("left.to.the.backend", 1)


def check_graph(graph: Graph, *, is_users: bool = False) -> tuple[str, ...]:
    """Returns notes. The user's own graph may have operators that only some runtimes know."""
    for what, version, newest in (
        ("IR version", graph.ir_version, onnx.IR_VERSION),
        ("opset", graph.opset or 0, onnx.defs.onnx_opset_version()),
    ):
        if version > newest:
            message = (
                f"the model has {what} {version}; onnx {onnx.__version__} knows up to {newest}"
            )
            raise StageError(invalid(message, f"upgrade onnx, or save with an older {what}"))
    complaint, notes = _complaint(graph.path), []
    if complaint and is_users and _is_for_one_runtime(model := read_model(graph.path)):
        if unknown := _set_aside_unknown(model):
            standard = f"ONNX opset {graph.opset} has no operator {some_of(unknown)}"
            notes.append(f"{standard}, so that is left to each backend")
        # Tools that write such graphs state the types of inner values by hand, and some wrongly.
        if complaint := _complaint(model):
            notes.append(f"a type that the graph states is wrong: {_first_line(complaint)}")
            del model.graph.value_info[:]
            complaint = _complaint(model)
    if complaint:
        raise StageError(_explain(graph, complaint))
    return tuple(notes)


def misfit(graph: Graph, feed: Arrays) -> str | None:
    """Why the graph cannot take these inputs, if it cannot."""
    for info in graph.inputs:
        if info.name in feed and not fits(info, feed[info.name]):
            given = type_of(info.name, feed[info.name])
            return f"the graph's input '{info.name}' is {info}, and cannot take {given}"
    return None


def fits(info: TensorInfo, array: Array) -> bool:
    shape = array.shape if info.shape is None else info.shape
    if info.dtype not in (None, array.dtype.name) or len(shape) != array.ndim:
        return False
    return all(size == array.shape[i] for i, size in enumerate(shape) if isinstance(size, int))


def _explain(graph: Graph, complaint: str) -> Fault:
    message = f"the ONNX checker rejects the graph: {_first_line(complaint)}"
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


def _complaint(model: Path | onnx.ModelProto) -> str | None:
    if isinstance(model, onnx.ModelProto):
        # The checker would look for the weights in the wrong folder. A "#" tells it not to look.
        for entry in (entry for weight in all_tensors(model) for entry in weight.external_data):
            entry.value = f"#{entry.value}" if entry.key == "location" else entry.value
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return str(error)
    return None


def _first_line(complaint: str) -> str:
    """Every later line is about a node that merely lacks the first one's result."""
    # The checker puts a node's name on a line of its own, in the middle of a sentence.
    return excerpt(re.sub(r"(?<=of node:)\s*\n(.*)\n\s*", r" \1 ", complaint)).splitlines()[0]


def _is_for_one_runtime(model: onnx.ModelProto) -> bool:
    opset = opset_of(model) or 1
    return any(
        node.domain == "com.microsoft" or _is_unknown(node, opset)
        for node in nested(model, onnx.NodeProto)
    )


def _is_unknown(node: onnx.NodeProto, opset: int) -> bool:
    return node.domain in ("", "ai.onnx") and not onnx.defs.has(node.op_type, opset)


def _set_aside_unknown(model: onnx.ModelProto) -> list[str]:
    """Move operators that the standard lacks to a custom domain, where the checker allows any."""
    opset = opset_of(model) or 1
    unknown = [node for node in nested(model, onnx.NodeProto) if _is_unknown(node, opset)]
    for node in unknown:
        node.domain = _CUSTOM.domain
    for holder in (model, *model.functions):
        holder.opset_import.append(_CUSTOM)
    return list(dict.fromkeys(node.op_type for node in unknown))

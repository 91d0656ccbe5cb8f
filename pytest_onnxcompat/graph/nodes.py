"""The node table: each node's operator, types, and origin in the torch model."""

from __future__ import annotations

import ast
import contextlib
import re
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from ..result import TensorInfo
from .model import dtype_name, tensor_info

# Where a model is exported through our wrapper, its modules' names begin with this attribute.
WRAPPED = "onnxcompat_model"
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_OUR_FOLDER = Path(__file__).parents[1]


@dataclass(frozen=True)
class Node:
    name: str
    op_type: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    attributes: Mapping[str, Any]  # the numbers and strings; not tensors or subgraphs
    module: str | None  # as `named_modules()` gives it, so "" for the model itself
    module_class: str | None
    source: str | None  # "file:line"

    @property
    def signature(self) -> str:
        return f"{', '.join(map(str, self.inputs))} -> {', '.join(map(str, self.outputs))}"


def node_table(
    model: onnx.ModelProto, types: Mapping[str, TensorInfo] | None = None
) -> tuple[Node, ...]:
    known = value_types(model) if types is None else types

    def described(names: Iterable[str]) -> tuple[TensorInfo, ...]:
        return tuple(known.get(name, TensorInfo(name, None, None)) for name in names if name)

    return tuple(
        Node(
            node.name,
            node.op_type,
            described(node.input),
            described(node.output),
            _plain_attributes(node),
            *_origin(node),
        )
        for node in model.graph.node
    )


def value_types(model: onnx.ModelProto) -> dict[str, TensorInfo]:
    """The types that the file states, and those that inference finds beside them."""
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    graph = model.graph
    types = {v.name: tensor_info(v) for v in [*graph.value_info, *graph.output, *graph.input]}
    for weight in graph.initializer:
        types[weight.name] = TensorInfo(weight.name, dtype_name(weight.data_type), (*weight.dims,))
    return types


def frames_in(text: str) -> list[tuple[str, int]]:
    return [(file, int(line)) for file, line in _FRAME.findall(text)]


def users_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """Of frames from the outermost inwards, the innermost that is most the user's own."""
    libraries = [sysconfig.get_path(kind) for kind in ("purelib", "platlib", "stdlib")]
    own, in_library = None, None
    for file, line in frames:
        path = Path(file)
        if file.startswith("<") or path.is_relative_to(_OUR_FOLDER):
            continue
        library = next((folder for folder in libraries if path.is_relative_to(folder)), None)
        if library is None:
            shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
            own, in_library = f"{shown.as_posix()}:{line}", None
        elif library != libraries[-1] and not _is_machinery(path.relative_to(library)):
            in_library = f"{path.relative_to(library).as_posix()}:{line}"
    # A model from a package, such as transformers, is better located there than at its caller.
    return in_library or own


def _is_machinery(path: Path) -> bool:
    return path.parts[0] in ("torch", "onnxscript", "onnx_ir", "onnx", "sympy", "_pytest", "pluggy")


def _origin(node: onnx.NodeProto) -> tuple[str | None, str | None, str | None]:
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    module = module_class = None
    # Both lists end with the torch operator, after the modules that it was called in.
    if scopes := _listed(metadata.get("pkg.torch.onnx.name_scopes"))[:-1]:
        module = scopes[-1]
        if classes := _listed(metadata.get("pkg.torch.onnx.class_hierarchy"))[:-1]:
            module_class = classes[-1].rpartition(".")[2]
    elif node.name.startswith("/"):
        module = _module_of_traced(node.name.split("/")[1:-1])
    if module is not None:
        module = module.removeprefix(WRAPPED).removeprefix(".")
    return (
        module,
        module_class,
        users_line(frames_in(metadata.get("pkg.torch.onnx.stack_trace", ""))),
    )


def _module_of_traced(scopes: list[str]) -> str:
    """Torchscript repeats a container's name in its child's scope: /features/features.0/Conv."""
    parts: list[str] = []
    for scope in scopes:
        if parts and scope.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(scope)
    return ".".join(parts)


def _listed(text: str | None) -> list[str]:
    try:
        return [str(item) for item in ast.literal_eval(text or "[]")]
    except (ValueError, SyntaxError, TypeError):
        return []


def _plain_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    kinds = onnx.AttributeProto
    values = {
        attribute.name: onnx.helper.get_attribute_value(attribute)
        for attribute in node.attribute
        if attribute.type in (kinds.INT, kinds.INTS, kinds.FLOAT, kinds.FLOATS, kinds.STRING)
    }
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for name, value in values.items()
    }

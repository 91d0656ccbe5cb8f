"""The node table: each node's operator, types, and origin in the torch model."""

from __future__ import annotations

import ast
import contextlib
import os
import re
import sysconfig
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import onnx

from ..core.recording import Arrays, Graph
from ..core.result import TensorInfo
from .model import dtype_name, read_model, tensor_info

# Where a model is exported through our wrapper, its modules' names begin with this attribute.
WRAPPED = "onnxcompat_model"
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_MACHINERY = ("torch", "onnxscript", "onnx_ir", "onnx", "sympy", "kernels", "_pytest", "pluggy")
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

    @property
    def has_unknown_shapes(self) -> bool:
        return any(map(_is_incomplete, self.outputs))

    def with_shapes_from(self, values: Arrays) -> Node:
        """Fill in the types and sizes that inference left unknown, from the values of one run."""

        def completed(info: TensorInfo) -> TensorInfo:
            value = values.get(info.name)
            if value is None or not _is_incomplete(info):
                return info
            sizes = info.shape if info.shape and len(info.shape) == value.ndim else value.shape
            shape = (n if _is_unknown(s) else s for s, n in zip(sizes, value.shape, strict=True))
            return TensorInfo(info.name, value.dtype.name, tuple(shape))

        inputs, outputs = (tuple(map(completed, side)) for side in (self.inputs, self.outputs))
        return replace(self, inputs=inputs, outputs=outputs)


def _is_incomplete(info: TensorInfo) -> bool:
    return info.dtype is None or info.shape is None or any(map(_is_unknown, info.shape))


def _is_unknown(size: int | str | None) -> bool:
    return size is None or str(size).startswith("unk__")  # shape inference makes these names up


def node_table(
    model: onnx.ModelProto,
    modules: Mapping[str, str],
    types: Mapping[str, TensorInfo] | None = None,
) -> tuple[Node, ...]:
    """`modules` has the class of each of the torch model's modules, if there is a model."""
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
            *_origin(node, modules),
        )
        for node in model.graph.node
    )


def unwrapped(name: str) -> str:
    """A node's name as torchscript gives it where the model is exported without our wrapper."""
    return re.sub(f"^/{WRAPPED}/", "/", name)


def find_node(graph: Graph, name: str) -> Node | None:
    nodes = node_table(read_model(graph.path), graph.modules)
    return next((node for node in nodes if node.name == name), None)


def torch_operators(graph: Graph | None, name: str | None, types: Collection[str]) -> list[str]:
    """What became the node of this name, and those of these types, such as "aten.lstm.input".

    Only dynamo records that. Otherwise it is the type, since many are named as in torch.
    """
    found = []
    for node in read_model(graph.path).graph.node if graph else ():
        if node.name == name or node.op_type in types:
            metadata = {entry.key: entry.value for entry in node.metadata_props}
            found += _listed(metadata.get("pkg.torch.onnx.class_hierarchy"))[-1:] or [node.op_type]
    return found or list(types)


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
    """The innermost "file:line" that is not in torch or its tools. Frames come outermost first."""
    own, in_library = None, None
    for file, line in frames:
        is_own, shown = _classify(file, os.getcwd())  # noqa: PTH109 (a Path is slow to make)
        if shown and is_own:
            own, in_library = f"{shown}:{line}", None
        elif shown:
            in_library = f"{shown}:{line}"
    # A model from a package, such as transformers, is better located there than at its caller.
    return in_library or own


@cache
def _classify(file: str, here: str) -> tuple[bool, str | None]:
    """Whether a file is the user's own, and its short name. Ours and torch's have none."""
    path = Path(file)
    if file.startswith("<") or path.is_relative_to(_OUR_FOLDER):
        return False, None
    for index, folder in reversed(list(enumerate(path.parts[:-1]))):
        if folder in ("site-packages", "dist-packages"):
            inside = path.parts[index + 1 :]
            return False, None if inside[0] in _MACHINERY else "/".join(inside)
    if path.is_relative_to(sysconfig.get_path("stdlib")):
        return False, None
    return True, (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()


def module_of(node: onnx.NodeProto) -> str | None:
    """The name of the torch module, as far as the exporter has recorded it."""
    if scopes := _callers(node, "name_scopes"):
        module = scopes[-1]
    elif node.name.startswith("/"):
        module = _module_of_traced(node.name.split("/")[1:-1])
    else:
        return None
    return module.removeprefix(WRAPPED).removeprefix(".")


def _callers(node: onnx.NodeProto, key: str) -> list[str]:
    """dynamo lists the modules that a torch operator was called in, and then that operator."""
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    return _listed(metadata.get(f"pkg.torch.onnx.{key}"))[:-1]


def _origin(
    node: onnx.NodeProto, modules: Mapping[str, str]
) -> tuple[str | None, str | None, str | None]:
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    module, module_class = module_of(node), None
    if classes := _callers(node, "class_hierarchy"):
        module_class = classes[-1].rpartition(".")[2]
    elif module is not None and modules:
        module = _full_name(module, modules)
        module_class = None if module is None else modules[module]
    frames = frames_in(metadata.get("pkg.torch.onnx.stack_trace", ""))
    return module, module_class, users_line(frames)


def _module_of_traced(scopes: list[str]) -> str:
    """Torchscript repeats a container's name in its child's scope: /features/features.0/Conv."""
    parts: list[str] = []
    for scope in scopes:
        if parts and scope.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(scope)
    return ".".join(parts)


def _full_name(traced: str, modules: Collection[str]) -> str | None:
    """The module that a trace calls "best.1_2" may be "heads.best.1", in its third call.

    A trace leaves out containers that are not themselves called, and numbers repeated calls.
    """
    for name in (traced, re.sub(r"_\d+(?=\.|$)", "", traced)):
        if name in modules:
            return name
        pattern = re.compile(
            "".join(rf"\.(?:[^.]+\.)*{re.escape(part)}" for part in name.split("."))
        )
        fitting = [module for module in modules if pattern.fullmatch(f".{module}")]
        if len(fitting) == 1:
            return fitting[0]
    return None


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

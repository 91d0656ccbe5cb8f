"""Reading an ONNX file's interface, with plain words for the ways that a file can be damaged."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
from onnx import inliner

from ..core.exhaustion import exhaustion
from ..core.recording import Graph
from ..core.result import Cause, Fault, Stage, StageError, TensorInfo
from .precision import has_float16, precisions_of

T = TypeVar("T")
_LFS_POINTER = b"version https://git-lfs"
_ZIP = b"PK\x03\x04"
_TORCH_PICKLE = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")  # the first thing that torch pickled
# By a file that it holds. The first match counts: a TorchScript archive has a data.pkl too.
_TORCH_ARCHIVES = {
    "archive_format": "a torch.export archive",
    "serialized_exported_program.json": "a torch.export archive",
    "constants.pkl": "a TorchScript archive",
    "data.pkl": "a torch checkpoint",
}
_READS_SHAPE_ONLY = ("Shape", "Size")
_LEAVES = (onnx.TensorProto, onnx.ValueInfoProto, onnx.StringStringEntryProto)


def invalid(message: str, hint: str | None = None, **details: Any) -> Fault:
    return Fault(Stage.VALIDATE, Cause.ERROR, message, hint=hint, **details)


def read_graph(path: Path, model: onnx.ModelProto | None = None) -> Graph:
    """`model` spares reading the file again."""
    graph = graph_of(model or read_model(path), path)
    _check_external_data(graph)
    return graph


def graph_of(model: onnx.ModelProto, path: Path) -> Graph:
    weights = {weight.name for weight in model.graph.initializer}
    inputs = tuple(tensor_info(value) for value in model.graph.input if value.name not in weights)
    return Graph(
        path,
        inputs,
        tuple(map(tensor_info, model.graph.output)),
        opset_of(model),
        model.ir_version,
        frozenset(_values_read(model.graph) & {info.name for info in inputs}),
        precisions_of(model.graph),
        has_float16(model.graph),
        external_files(model),
    )


def opset_of(model: onnx.ModelProto) -> int | None:
    return next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), None)


def read_model(path: Path) -> onnx.ModelProto:
    """The model without its external weights."""
    _refuse_lfs_pointer(path)
    if kind := _kind_of_checkpoint(path):
        raise _damaged(
            f"{path.name} is {kind}, not an ONNX model",
            "load it in torch, and check or export that model",
        )
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        if exhaustion(error):
            raise
        model = onnx.ModelProto()
    # A file that was cut off between two fields parses, but lacks the later ones.
    if not model.graph.output or not (model.opset_import or 0 < model.ir_version < 3):
        raise _damaged(
            f"{path.name} ({path.stat().st_size} bytes) is truncated, or is not an ONNX model",
            "export or download it again",
        )
    return model


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """With the nodes of its local functions in place of their calls."""
    return inliner.inline_local_functions(model) if model.functions else model


def tensor_info(value: onnx.ValueInfoProto) -> TensorInfo:
    tensor = value.type.tensor_type
    sizes = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return TensorInfo(
        value.name, dtype_name(tensor.elem_type), sizes if tensor.HasField("shape") else None
    )


def dtype_name(onnx_type: int) -> str | None:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(onnx_type).name
    except KeyError:  # not a tensor, or a type that is newer than this onnx
        return None


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def node_inputs(node: onnx.NodeProto) -> list[str]:
    """What a node reads, including what its branches and loop bodies take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {w.name for w in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in node_inputs(inner)]
        names += [name for name in [*used, *(v.name for v in graph.output)] if name not in own]
    return list(dict.fromkeys(names))


def _values_read(graph: onnx.GraphProto) -> set[str]:
    needed = {value.name for value in graph.output}
    for node in reversed(graph.node):
        if needed.intersection(node.output) and node.op_type not in _READS_SHAPE_ONLY:
            needed.update(node_inputs(node))
    return needed


def external_files(model: onnx.ModelProto) -> dict[str, int]:
    """The files with the model's weights, relative to its own, and the least size of each."""
    sizes: dict[str, int] = {}
    for weight in all_tensors(model):
        if weight.data_location == onnx.TensorProto.EXTERNAL:
            where = {entry.key: entry.value for entry in weight.external_data}
            end = int(where.get("offset", 0)) + int(where.get("length", 0))
            location = where.get("location", "")
            sizes[location] = max(sizes.get(location, 0), end)
    return sizes


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return nested(model, onnx.TensorProto)


def nested(message: Any, *kinds: type[T]) -> Iterator[T]:
    """The messages of these kinds at any depth: in branches, functions and attributes too."""
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                if isinstance(part, kinds):
                    yield part
                if not isinstance(part, _LEAVES):
                    yield from nested(part, *kinds)


def _check_external_data(graph: Graph) -> None:
    path = graph.path
    for location, needed in graph.external_files.items():
        file = path.parent / location
        if not file.is_file():
            raise _damaged(
                f"{path.name} keeps its weights in the external data file '{location}', "
                "which is missing",
                "put that file beside the model, under that name",
            )
        _refuse_lfs_pointer(file)
        if file.stat().st_size < needed:
            raise _damaged(
                f"the external data file '{location}' is truncated: "
                f"it has {file.stat().st_size} of {needed} bytes",
                "export or download it again",
            )


def _kind_of_checkpoint(path: Path) -> str | None:
    """Goes by the first bytes and by an archive's file names, since unpickling would run code."""
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(pickle.PROTO) and _TORCH_PICKLE in start:
        return "a torch checkpoint"
    if start[8:10] == b'{"' and int.from_bytes(start[:8], "little") < path.stat().st_size:
        return "a safetensors checkpoint"
    if not start.startswith(_ZIP):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return None
    return next((kind for member, kind in _TORCH_ARCHIVES.items() if member in members), None)


def _refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise _damaged(
                f"{path.name} is a Git LFS pointer, not the file itself", "run `git lfs pull`"
            )


def _damaged(problem: str, remedy: str) -> StageError:
    return StageError(invalid(f"{problem}: {remedy}", is_about_model=False))

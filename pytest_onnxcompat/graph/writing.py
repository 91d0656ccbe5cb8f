"""Saving and copying a graph, and putting its nodes in order."""

from __future__ import annotations

import contextlib
import copy
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import set_external_data

from ..core.result import mistake
from .model import external_files, nested, node_inputs, read_model

KINDS = "a path, a ModelProto, an onnx_ir.Model or an ONNXProgram"
_INLINE_BYTES = 1 << 20  # beyond this, reading the graph alone should not cost its weights
_SMALL_BYTES = 1024  # a smaller tensor stays inline, since shape inference may need its values


def save_model(model: onnx.ModelProto, path: Path, inline_bytes: int = _INLINE_BYTES) -> Path:
    """Weights of more than `inline_bytes` in all move out of `model`, into a file beside it."""
    size = sum(weight.ByteSize() for weight in model.graph.initializer)
    data = path.with_name(f"{path.name}.data")
    data.unlink(missing_ok=True)  # onnx would append to it
    # Not `save_as_external_data`, which refuses a name that is taken in the working folder.
    for graph in nested(model, onnx.GraphProto) if size > inline_bytes else ():
        for weight in graph.initializer:
            if weight.HasField("raw_data") and weight.ByteSize() >= _SMALL_BYTES:
                set_external_data(weight, data.name)
    onnx.save(model, path)
    return path


def write_own_graph(source: Any, folder: Path, keyword: str = "onnx_model") -> Path:
    """The file of a graph that the user has given in any form."""
    # Links are not resolved: in a hub's cache, the weights lie beside the link, not its target.
    if isinstance(source, str | os.PathLike):
        if not Path(source).is_file():
            raise mistake(f"{keyword}: there is no file {Path(source).absolute()}")
        return Path(source).absolute()
    if isinstance(source, onnx.ModelProto):
        # Saving with external data moves the weights out of the message, hence the copy.
        return save_model(copy.deepcopy(source), folder / "model.onnx", inline_bytes=0)
    import onnx_ir  # slow, and not needed for an export that is reused

    model = source.model if type(source).__name__ == "ONNXProgram" else source
    if not isinstance(model, onnx_ir.Model):
        raise mistake(f"{keyword} must be {KINDS}, not {type(source).__name__}")
    onnx_ir.save(model, folder / "model.onnx", external_data="weights")
    return folder / "model.onnx"


def copy_weights(model: onnx.ModelProto, source: Path, target: Path) -> None:
    """Copy a model's external data files from one folder to another, without loading them."""
    for location in external_files(model):
        own = target / location
        # The others are for the checker or the runtime to complain about.
        if (source / location).is_file() and own.resolve().is_relative_to(target.resolve()):
            own.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / location, own)


def copy_graph(path: Path, folder: Path) -> Path:
    copy_weights(read_model(path), path.parent, folder)
    return shutil.copyfile(path, folder / path.name)


def without_links(model: onnx.ModelProto, path: Path, folder: Path) -> Path:
    """The graph itself, or a copy in `folder` if its weights are behind a link.

    onnx loads no weights through a link, and that is how a hub's cache or DVC keeps them.
    """
    files = [path.parent.resolve() / location for location in external_files(model)]
    if all(file.resolve() == file and file.stat().st_nlink == 1 for file in files):
        return path
    return copy_graph(path, Path(tempfile.mkdtemp(dir=folder)))


@contextlib.contextmanager
def private_copy(path: Path) -> Iterator[Path]:
    """The graph and its weights in a folder of their own, for code that might write to them.

    Nothing cheaper will do: writing goes through a link, and no file is read-only for root.
    """
    with tempfile.TemporaryDirectory(prefix="onnxcompat-", ignore_cleanup_errors=True) as folder:
        yield copy_graph(path, Path(folder))


def sorted_copy(model: onnx.ModelProto, path: Path, folder: Path) -> Path | None:
    """A copy of the file with its nodes sorted, or None if they are in order already."""
    if not sort_nodes(model.graph):
        return None
    onnx.load_external_data_for_model(model, str(path.parent))
    return save_model(model, folder / "sorted.onnx")


def sort_nodes(graph: onnx.GraphProto) -> bool:
    """Sort topologically, and say whether any node moved. A cycle is left to the checker."""
    if all(map(_is_in_order, [graph, *nested(graph, onnx.GraphProto)])):
        return False
    import onnx_ir  # slow, and seldom needed here

    ordered = onnx_ir.serde.deserialize_graph(graph)
    try:
        ordered.sort()
    except ValueError:
        return False
    nodes = [onnx_ir.serde.serialize_node(node) for node in ordered]
    del graph.node[:]
    graph.node.extend(nodes)
    return True


def _is_in_order(graph: onnx.GraphProto) -> bool:
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    reads = ((index, name) for index, node in enumerate(graph.node) for name in node_inputs(node))
    return all(producers.get(name, -1) < index for index, name in reads)

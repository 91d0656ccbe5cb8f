"""A copy of a graph that stands by itself, and says nothing of the machine that made it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import BinaryIO

import onnx

from ..graph.model import all_tensors, nested, read_model

# Runtimes map a large weight into memory if it starts on a page, as Windows counts them.
_PAGE, _LARGE = 1 << 16, 1 << 20
_STACK = re.compile(r'\.py\(\d+\)|File ".*", line \d')  # as TorchScript and Python write one


def write_copy(source: Path, target: Path) -> list[Path]:
    """Returns the files written. Weights that were external go into one, which comes first."""
    model, data = read_model(source), target.with_name(f"{target.name}.data")
    for node in nested(model, onnx.NodeProto):
        if _STACK.search(node.doc_string):
            node.ClearField("doc_string")
        for entry in [entry for entry in node.metadata_props if _STACK.search(entry.value)]:
            node.metadata_props.remove(entry)
    external = [t for t in all_tensors(model) if t.data_location == onnx.TensorProto.EXTERNAL]
    if external:
        with data.open("xb") as file:
            for tensor in external:
                _append(tensor, source.parent, file, data.name)
    target.write_bytes(model.SerializeToString())
    return [data, target] if external else [target]


def _append(tensor: onnx.TensorProto, folder: Path, data: BinaryIO, name: str) -> None:
    where = {entry.key: entry.value for entry in tensor.external_data}
    with (folder / where["location"]).open("rb") as file:
        file.seek(int(where.get("offset", 0)))
        content = file.read(int(where.get("length", -1)))
    data.write(bytes(-data.tell() % (_PAGE if len(content) >= _LARGE else 64)))
    del tensor.external_data[:]
    for key, value in (("location", name), ("offset", data.tell()), ("length", len(content))):
        tensor.external_data.add(key=key, value=str(value))
    data.write(content)

"""Reading a graph's interface without reading its weights or its nodes."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

from ..core.result import Interface
from .model import read_model, tensor_info

_WANTED = {
    "ir_version": None,
    "opset_import": None,
    "graph": {"input": None, "output": None, "initializer": {"name": None}},
}
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


def interface_of(path: Path) -> Interface:
    model = onnx.ModelProto()
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            _merge(model, _WANTED, data, 0, len(data))
    except (DecodeError, LookupError, OSError, ValueError):
        model.Clear()
    if not (model.graph.output and model.opset_import):
        model = read_model(path)  # which says what is wrong with the file
    weights = {weight.name for weight in model.graph.initializer}
    opsets = sorted((opset.domain or "ai.onnx", opset.version) for opset in model.opset_import)
    return Interface(
        tuple(tensor_info(value) for value in model.graph.input if value.name not in weights),
        tuple(map(tensor_info, model.graph.output)),
        dict(opsets),
        model.ir_version,
    )


def _merge(message: Any, wanted: Mapping[str, Any], data: mmap.mmap, start: int, end: int) -> None:
    """Parses the wanted fields and jumps over the rest, all of which protobuf would copy."""
    names = {message.DESCRIPTOR.fields_by_name[name].number: name for name in wanted}
    for number, head, body, tail in _fields(data, start, end):
        if (name := names.get(number)) and wanted[name]:
            inner = getattr(message, name)
            _merge(inner.add() if hasattr(inner, "add") else inner, wanted[name], data, body, tail)
        elif name:
            message.MergeFromString(data[head:tail])


def _fields(data: mmap.mmap, head: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where it starts, where its content starts, and where it ends."""
    while head < end:
        tag, body = _varint(data, head)
        number, kind = divmod(tag, 8)
        size, body = (
            _varint(data, body) if kind in (_VARINT, _SIZED) else (_FIXED_BYTES[kind], body)
        )
        tail = body if kind == _VARINT else body + size
        if tail > end or not number:
            raise DecodeError
        yield number, head, body, tail
        head = tail


def _varint(data: mmap.mmap, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError

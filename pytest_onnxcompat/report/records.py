"""Frozen records to JSON values and back, guided by their type annotations."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def to_plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, tuple | list):
        return [to_plain(item) for item in value]
    items = value if isinstance(value, Mapping) else vars(value)
    return {key: to_plain(item) for key, item in items.items()}


def from_plain(kind: type[T], value: Any) -> T:
    """Raises ValueError, naming the field, for a value that is not of the kind."""
    record: T = _reader(typing.cast(Any, kind))(value)
    return record


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        read = _reader(arguments[0])
        return lambda value: None if value is None else read(value)
    if origin is tuple:
        read = _reader(arguments[0])
        return lambda value: tuple(map(read, _expect(list, value)))
    if origin is Mapping:
        read = _reader(arguments[1])
        return lambda value: {key: read(item) for key, item in _expect(dict, value).items()}
    if dataclasses.is_dataclass(kind):
        return _record_reader(kind)
    if issubclass(kind, enum.Enum):
        return typing.cast(Callable[[Any], Any], kind)
    return functools.partial(_expect, kind)


def _record_reader(kind: Any) -> Callable[[Any], Any]:
    readers = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}
    required = [
        field.name
        for field in dataclasses.fields(kind)
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    ]

    def read(value: Any) -> Any:
        fields = {}
        # Keys that we do not know are additions of a later release to the same format.
        for name in _expect(dict, value).keys() & readers.keys():
            try:
                fields[name] = readers[name](value[name])
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        if missing := [name for name in required if name not in fields]:
            raise ValueError(f"'{missing[0]}' is missing")
        return kind(**fields)

    return read


def _expect(kind: type, value: Any) -> Any:
    fits = (
        type(value) in (int, float) and math.isfinite(value)
        if kind is float
        else type(value) is kind
    )
    if not fits:
        raise ValueError(f"expected {kind.__name__}, found {value!r:.40}")
    return value

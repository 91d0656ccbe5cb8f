"""Records to JSON's types and back, by their annotations: a new plain field needs no code here.

msgspec does the leaves. It cannot do the whole, since arrays and graphs go to files of their own.
"""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Callable, Mapping, Sized
from functools import cache
from typing import Any, TypeVar

import msgspec
import numpy as np
from packaging.requirements import Requirement

T = TypeVar("T")
# Custom converters, by a field's name or type. Each is called with the field's name and value.
Special = Mapping[Any, Callable[[str, Any], Any]]


def to_plain(record: Any, special: Special) -> dict[str, Any]:
    """Fields at their default are left out, so that an older release can still read the rest."""
    hints = _hints(record.__class__)
    return {
        field.name: _written(field.name, hints[field.name], value, special)
        for field in dataclasses.fields(record)
        if not _is_default(value := getattr(record, field.name), field)
    }


def from_plain(kind: type[T], plain: object, special: Special) -> T:
    """The inverse of `to_plain`. Raises ValueError for an unknown, missing or mistyped field."""
    values = read_fields(kind, plain, special)
    try:
        return kind(**values)
    except TypeError as error:
        raise ValueError(str(error).replace(".__init__()", " is", 1)) from None


def read_fields(kind: type, plain: object, special: Special) -> dict[str, Any]:
    values, hints = {}, _hints(kind)
    for name, value in msgspec.convert(plain, dict[str, Any]).items():
        if name not in hints:  # ignoring the field might pass something that was never checked
            raise ValueError(f"{name!r} is unknown here: if a newer release wrote it, upgrade")
        try:
            values[name] = _read(name, hints[name], value, special)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return values


def _written(name: str, hint: Any, value: Any, special: Special) -> Any:
    if value is None:
        return None
    hint = _without_none(hint)
    if convert := special.get(name) or special.get(hint):
        return convert(name, value)
    if dataclasses.is_dataclass(hint):
        return to_plain(value, special)
    if member := _record_in(hint):
        return [_written(name, member, each, special) for each in value]
    return msgspec.to_builtins(value, enc_hook=_builtin)


def _read(name: str, hint: Any, value: Any, special: Special) -> Any:
    bare = _without_none(hint)
    if value is None and bare is not hint:
        return None
    if convert := special.get(name) or special.get(bare):
        return convert(name, value)
    if dataclasses.is_dataclass(bare) and isinstance(bare, type):
        return from_plain(bare, value, special)
    if member := _record_in(bare):
        return tuple(_read(name, member, each, special) for each in msgspec.convert(value, list))
    return msgspec.convert(
        value, hint, dec_hook=lambda kind, text: kind(msgspec.convert(text, str))
    )


@cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind, localns={"Requirement": Requirement})


@cache
def _without_none(hint: Any) -> Any:
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    others = [option for option in typing.get_args(hint) if option is not types.NoneType]
    return others[0] if is_union and len(others) == 1 else hint


def _record_in(hint: Any) -> Any:
    """For `tuple[Record, ...]` the dataclass `Record`, and for any other type None."""
    members = typing.get_args(hint)
    return members[0] if members[1:] == (...,) and dataclasses.is_dataclass(members[0]) else None


def _is_default(value: object, field: dataclasses.Field[Any]) -> bool:
    if callable(field.default_factory):  # comparing would read arrays from disk
        return isinstance(value, Sized) and not value
    return type(value) is type(field.default) and value == field.default


def _builtin(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Requirement | str):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} cannot be recorded")

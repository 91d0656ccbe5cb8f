"""Options that one test gives a backend."""

from __future__ import annotations

import contextlib
import dataclasses
import typing
from collections.abc import Mapping
from typing import Any

import msgspec

from ..core.text import unknown_name
from .base import Backend


def with_options(backend: Backend, options: Mapping[str, Any]) -> Backend:
    """Raises ValueError for an option that its class does not have or take."""
    if not options:
        return backend
    kind = type(backend)
    if not dataclasses.is_dataclass(backend):
        raise ValueError(f"{kind.__name__} has no options, since it is not a dataclass")
    known = [f.name for f in dataclasses.fields(backend) if f.init and not f.name.startswith("_")]
    for name, value in options.items():
        if name not in known:
            raise ValueError(unknown_name("option", name, known))
        try:
            with contextlib.suppress(NameError, TypeError):  # a type that msgspec cannot check
                msgspec.convert(value, typing.get_type_hints(kind)[name])
        except msgspec.ValidationError as error:
            raise ValueError(f"{name}={value!r}: {error}") from None
    return dataclasses.replace(backend, **options)

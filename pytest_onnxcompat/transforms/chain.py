"""Reading `transform=`: which functions to apply, in which order, and with which options."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.result import NO_TRANSFORM, mistake
from ..core.text import function_name, unknown_name

Function = Callable[..., None]


@dataclass(frozen=True)
class Transform:
    name: str
    function: Function
    options: Mapping[str, Any] = field(default_factory=dict)


def read_chain(spec: Any, known: Mapping[str, Function]) -> tuple[Transform, ...]:
    """A name, a function, `{name: options}`, or a list of those."""
    if spec is None or (isinstance(spec, str) and spec == NO_TRANSFORM):
        return ()
    if isinstance(spec, list | tuple):
        return tuple(transform for part in spec for transform in read_chain(part, known))
    if isinstance(spec, Mapping):
        return tuple(_named(name, options, known) for name, options in spec.items())
    if isinstance(spec, str):
        return (_named(spec, {}, known),)
    if not callable(spec):
        raise mistake(f"transform must be a name, a function or a list of those, not {spec!r}")
    return (_fitting(Transform(function_name(spec), spec)),)


def chain_name(chain: Sequence[Transform]) -> str | None:
    return "+".join(transform.name for transform in chain) or None


def _named(name: Any, options: Any, known: Mapping[str, Function]) -> Transform:
    if name not in known:
        raise mistake(unknown_name("transform", name, [*known, NO_TRANSFORM]))
    if not isinstance(options, Mapping):
        raise mistake(f"the options of transform '{name}' must be a dict, not {options!r}")
    return _fitting(Transform(name, known[name], options))


def _fitting(transform: Transform) -> Transform:
    try:
        inspect.signature(transform.function).bind("source", "target", "feeds", **transform.options)
    except TypeError as error:
        call = ", ".join(["source", "target", "feeds", *(f"{key}=" for key in transform.options)])
        raise mistake(f"transform '{transform.name}' cannot take ({call}): {error}") from None
    return transform

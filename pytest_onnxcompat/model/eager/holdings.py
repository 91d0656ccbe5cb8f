"""Finding what a model refers to: the modules behind a function, and the values inside objects."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch import nn

CONTAINERS = (dict, list, set, collections.deque)
MOST_ITEMS = 256  # a longer container is a vocabulary or the like, and is not looked into
_DEPTH = 3  # how far to look for modules, in functions and objects within one another
_MOST_NESTING = 12  # how far to look for state
# The insides of a lock, a logger or a pytest fixture are no part of a model that holds one.
LIBRARIES = {*sys.stdlib_module_names, "torch", "_pytest", __name__.partition(".")[0]}
LIBRARIES -= {"argparse", "collections", "types"}  # for their namespaces, and for UserDict


def modules_behind(model: Callable[..., Any], depth: int = _DEPTH) -> list[nn.Module]:
    """The module itself, or those that a method, closure or partial function refers to."""
    if isinstance(model, nn.Module):
        return [model]
    referred: list[Any] = []
    if inspect.ismethod(model):
        referred = [model.__self__, model.__func__]
    elif isinstance(model, functools.partial):
        referred = [model.func, *model.args, *model.keywords.values()]
    elif inspect.isfunction(model):
        referred = [*outer_variables(model).values(), *(model.__defaults__ or ())]
        referred += (model.__kwdefaults__ or {}).values()
    elif not inspect.ismodule(model) and not isinstance(model, type):
        referred = list(getattr(model, "__dict__", {}).values())
    if isinstance(model, list | tuple | dict):
        referred = list(model.values() if isinstance(model, dict) else model)
    found = [
        module
        for value in referred
        if isinstance(value, nn.Module) or depth
        for module in modules_behind(value, depth - 1)
    ]
    return list({id(module): module for module in found}.values())


def outer_variables(function: Any) -> dict[str, Any]:
    """The globals that a function names, and the variables of its closure."""
    known = function.__globals__
    variables = {name: known[name] for name in _names(function.__code__) if name in known}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            variables[name] = cell.cell_contents
    return variables


def _names(code: CodeType) -> Iterator[str]:
    """A generator expression, a comprehension or an inner function has code of its own."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def attributes_of(value: Any) -> dict[str, Any] | None:
    """An object's own table of attributes, unless it is one that is not to be looked into."""
    is_code = isinstance(value, type) or inspect.ismodule(value) or inspect.isroutine(value)
    is_foreign = str(type(value).__module__).partition(".")[0] in LIBRARIES
    if is_code or (is_foreign and not isinstance(value, nn.Module)):
        return None
    attributes = getattr(value, "__dict__", None)
    return attributes if isinstance(attributes, dict) else None


def inside(
    name: str, value: Any, seen: set[int], depth: int = _MOST_NESTING
) -> Iterator[tuple[str, Any, Any, Any]]:
    """Each value within this one: its name, itself, the container that has it, and its key there.

    Values whose id is in `seen` are not looked into, and the others are added to it.
    """
    if not depth or id(value) in seen or isinstance(value, str | int | float | set):
        return
    seen.add(id(value))
    is_container = isinstance(value, (*CONTAINERS, tuple))
    holder = value if is_container else attributes_of(value)
    if holder is None or len(holder) > MOST_ITEMS:
        return
    for key, item in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        inner = f"{name}[{key!r}]" if is_container else f"{name}.{key}"
        yield inner, item, holder, key
        yield from inside(inner, item, seen, depth - 1)

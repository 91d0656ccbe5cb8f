"""Finding what a model refers to: the modules behind a function, and the values inside objects."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, MutableMapping
from types import CodeType, MemberDescriptorType
from typing import Any, cast

from torch import nn

CONTAINERS = (dict, list, set, collections.deque)
MOST_ITEMS = 256  # of a longer container, only the items that can change are looked into
_MOST_CHANGEABLE = 4096  # of those, since each is compared after every call
_FIXED = (str, bytes, int, float, type(None))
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
        referred = list(_table_of(model).values())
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
    has_table = isinstance(getattr(value, "__dict__", None), dict) or _slots_of(type(value))
    return _table_of(value) if has_table else None


def _table_of(value: Any) -> dict[str, Any]:
    table = _WithSlots(value) if _slots_of(type(value)) else getattr(value, "__dict__", {})
    return cast(dict[str, Any], table)


def _slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    bases = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {n: x for base in bases for n, x in base.items() if isinstance(x, MemberDescriptorType)}


class _WithSlots(MutableMapping[str, Any], dict[str, Any]):  # type: ignore[metaclass, misc]
    """Reads and writes the attributes of an object with `__slots__`, as `vars` does for others.

    It is a dict only so that it is treated as one. All its methods are the mapping's.
    """

    def __init__(self, owner: Any) -> None:
        self._owner, self._slots = owner, _slots_of(type(owner))
        self._others = getattr(owner, "__dict__", {})

    def _now(self) -> dict[str, Any]:
        attributes = dict(self._others)
        for name, slot in self._slots.items():
            with contextlib.suppress(AttributeError):  # it is not set
                attributes[name] = slot.__get__(self._owner)
        return attributes

    def __iter__(self) -> Iterator[str]:
        return iter(self._now())

    def __len__(self) -> int:
        return len(self._now())

    def __getitem__(self, name: str) -> Any:
        return self._now()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._slots:
            self._slots[name].__set__(self._owner, value)
        else:
            self._others[name] = value

    def __delitem__(self, name: str) -> None:
        if name in self._slots:
            self._slots[name].__delete__(self._owner)
        else:
            del self._others[name]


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
    if holder is None:
        return
    items = list(holder.items() if isinstance(holder, dict) else enumerate(holder))
    if len(items) > MOST_ITEMS:  # such as a vocabulary
        changeable = (pair for pair in items if not _is_fixed(pair[1]))
        items = list(itertools.islice(changeable, _MOST_CHANGEABLE))
    for key, item in items:
        inner = f"{name}[{key!r}]" if is_container else f"{name}.{key}"
        yield inner, item, holder, key
        yield from inside(inner, item, seen, depth - 1)


def _is_fixed(value: Any) -> bool:
    return all(map(_is_fixed, value)) if isinstance(value, tuple) else isinstance(value, _FIXED)

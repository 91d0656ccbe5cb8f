"""Everything that a model holds, by name, to tell what a call changed."""

from __future__ import annotations

import collections
import contextlib
import inspect
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_DEPTH = 3  # containers and plain objects within one another
_MOST_ITEMS = 256  # a longer container is a vocabulary or the like, and only its length counts
_MISSING = object()
_MACHINERY = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class _Entry:
    value: Any
    owner: nn.Module | None  # where it is a module's own attribute
    attribute: str


@dataclass(frozen=True)
class Change:
    name: str
    before: Any
    entry: _Entry
    in_place: bool = False

    @property
    def can_be_undone(self) -> bool:
        return self.entry.owner is not None

    def undo(self) -> None:
        if self.in_place:
            self.entry.value.data.copy_(self.before)
        elif self.entry.owner is not None and self.before is _MISSING:
            delattr(self.entry.owner, self.entry.attribute)
        elif self.entry.owner is not None:
            setattr(self.entry.owner, self.entry.attribute, self.before)

    def put_forward(self, calls: int) -> None:
        """If it is a counter."""
        value = self.entry.value
        if type(value) is int and type(self.before) is int and self.entry.owner is not None:
            setattr(self.entry.owner, self.entry.attribute, value + calls)
        elif self.in_place and value.numel() == 1 and not (value.double() % 1).any():
            value.data.add_(calls)


class Contents:
    def __init__(self, model: Callable[..., Any], modules: Sequence[nn.Module]) -> None:
        self._model, self._modules = model, modules
        self._before = dict(self._entries())

    def changes(self, written: Collection[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[Change]:
        """`written` has the tensors that were changed in place, each with its earlier values."""
        earlier = {id(tensor): values for tensor, values in written}
        for name, entry in list(self._entries()):
            before = self._before[name].value if name in self._before else _MISSING
            if before is entry.value and id(before) in earlier:
                yield Change(name, earlier[id(before)], entry, in_place=True)
            elif before is not entry.value and not _are_equal_numbers(before, entry.value):
                yield Change(name, before, entry)

    def _entries(self) -> Iterator[tuple[str, _Entry]]:
        for root in self._modules:
            for prefix, module in root.named_modules():
                own = {k: v for k, v in vars(module).items() if k not in _MACHINERY}
                own.update(module.named_buffers(recurse=False))
                own.update(module.named_parameters(recurse=False))
                for attribute, value in own.items():
                    name = f"{prefix}.{attribute}" if prefix else attribute
                    yield name, _Entry(value, module, attribute)
                    yield from _inside(name, value, _DEPTH)
        if inspect.isfunction(self._model):
            with contextlib.suppress(ValueError):  # a variable that is not assigned yet
                variables = inspect.getclosurevars(self._model)
                for name, value in {**variables.globals, **variables.nonlocals}.items():
                    yield name, _Entry(value, None, name)
                    yield from _inside(name, value, _DEPTH)
        elif not isinstance(self._model, nn.Module):
            yield from _inside("self", getattr(self._model, "__self__", self._model), _DEPTH)


def _inside(name: str, value: Any, depth: int) -> Iterator[tuple[str, _Entry]]:
    is_opaque = isinstance(value, torch.Tensor | nn.Module | type | logging.Logger)
    if not depth or is_opaque or inspect.ismodule(value) or inspect.isroutine(value):
        return
    if isinstance(value, dict | list | tuple | collections.deque):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        items = (
            {f"{name}[{key!r}]": item for key, item in pairs} if len(value) <= _MOST_ITEMS else {}
        )
    else:
        items = {f"{name}.{key}": item for key, item in getattr(value, "__dict__", {}).items()}
    for inner, item in items.items():
        yield inner, _Entry(item, None, inner)
        yield from _inside(inner, item, depth - 1)


def _are_equal_numbers(one: Any, other: Any) -> bool:
    return type(one) is type(other) and type(one) in (int, float, str) and one == other

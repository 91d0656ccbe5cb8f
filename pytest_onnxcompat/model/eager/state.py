"""The snapshot of a model's state: putting it back, and naming what a call has changed."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ...core.result import mistake
from .tensors import LARGE, is_same

_DEPTH = 3  # how far to look into containers and plain objects within one another
_MOST_ITEMS = 256  # a longer container is a vocabulary or the like, and is not looked into
_MISSING = object()
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Variable:
    """Something that the model holds, such as `encoder.calls` or `history[0]`."""

    value: Any
    owner: nn.Module | None = None  # set for a module's own attribute, which we can assign to
    attribute: str = ""
    before: Any = _MISSING  # set by `ModelState.changes`, as is the next
    is_written_in_place: bool = False

    def undo(self) -> None:
        if self.is_written_in_place:
            self.value.data.copy_(self.before)
        elif self.owner is not None and self.before is _MISSING:
            delattr(self.owner, self.attribute)
        elif self.owner is not None:
            setattr(self.owner, self.attribute, self.before)

    def advance_if_counter(self, calls: int) -> None:
        value = self.value
        if type(value) is int and type(self.before) is int and self.owner is not None:
            setattr(self.owner, self.attribute, value + calls)
        elif self.is_written_in_place and value.numel() == 1 and not (value.double() % 1).any():
            value.data.add_(calls)


def modules_behind(model: Callable[..., Any], depth: int = _DEPTH) -> list[nn.Module]:
    """The module itself, or those that a method, closure or partial function refers to."""
    if isinstance(model, nn.Module):
        return [model]
    referred: list[Any] = []
    if inspect.ismethod(model):
        referred = [model.__self__]
    elif isinstance(model, functools.partial):
        referred = [model.func, *model.args, *model.keywords.values()]
    elif inspect.isfunction(model):
        referred = [model.__globals__.get(name) for name in model.__code__.co_names]
        referred += model.__defaults__ or ()
        for cell in model.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that is not assigned yet
                referred.append(cell.cell_contents)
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


class ModelState:
    """Training flags, attributes, buffers and parameters, to be restored any number of times."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self._model, self.roots = model, modules_behind(model)
        modules = {id(module): module for root in self.roots for module in root.modules()}.values()
        self._modules = [(m, getattr(m, "training", None), dict(vars(m))) for m in modules]
        # These include the tables of parameters and buffers, whose entries `forward` may rebind.
        self._containers = [
            (value, copy.copy(value))
            for module in modules
            for value in vars(module).values()
            if isinstance(value, dict | list)
        ]
        tensors = {id(tensor): tensor for module in modules for tensor in _own_tensors(module)}
        if any(map(nn.parameter.is_lazy, tensors.values())):
            raise mistake("the model has lazy modules without weights yet: call it once first")
        if any(tensor.is_meta for tensor in tensors.values()):
            raise mistake("the model has weights on the meta device: load real ones first")
        self.tensors = list(tensors.values())
        self._saved = [(t, t.data, t.detach().clone()) for t in self.tensors]
        self._versions: dict[int, int] = {}  # by id; see `in_a_series`

    @contextlib.contextmanager
    def in_a_series(self) -> Iterator[None]:
        """Restore more cheaply during many short calls, and in full once at the end.

        Comparing the weights may take longer than a step does. So a large parameter is compared
        only if its version counter has moved, although that misses writes through `.data`.
        """
        large = (t for t in self.tensors if isinstance(t, nn.Parameter) and t.numel() > LARGE)
        self._versions = {id(t): t._version for t in large if not t.is_inference()}
        try:
            yield
        finally:
            self._versions = {}
            self.restore()

    def restore(self) -> None:
        for module, training, attributes in self._modules:
            vars(module).clear()
            vars(module).update(attributes)
            if training is not None:  # TorchScript keeps it elsewhere, and drops it when frozen
                module.training = training
        for container, content in self._containers:
            if isinstance(container, list):
                container[:] = content
            elif _differs(container, content):
                container.clear()
                container.update(content)
        for tensor, data, values in self._saved:
            tensor.data = data
            if id(tensor) in self._versions and self._versions[id(tensor)] == tensor._version:
                continue
            if _was_written(data, values):
                with torch.inference_mode(data.is_inference()):
                    data.copy_(values)

    def variables(self) -> Iterator[tuple[str, Variable]]:
        """All that the model holds now, including what `restore` cannot reach, like a global."""
        for root in self.roots:
            for prefix, module in root.named_modules():
                own = {k: v for k, v in vars(module).items() if k not in _TORCH_ATTRIBUTES}
                own.update(module.named_buffers(recurse=False))
                own.update(module.named_parameters(recurse=False))
                for attribute, value in own.items():
                    name = f"{prefix}.{attribute}" if prefix else attribute
                    yield name, Variable(value, module, attribute)
                    yield from _inside(name, value)
        if inspect.isfunction(self._model):
            with contextlib.suppress(ValueError):  # a variable that is not assigned yet
                outer = inspect.getclosurevars(self._model)
                for name, value in {**outer.globals, **outer.nonlocals}.items():
                    yield name, Variable(value)
                    yield from _inside(name, value)
        elif not isinstance(self._model, nn.Module):
            yield from _inside("self", getattr(self._model, "__self__", self._model))

    def changes(self, since: Mapping[str, Variable]) -> Iterator[tuple[str, Variable]]:
        """The variables that were assigned or written to, given an earlier `variables()`."""
        written = {id(t): values for t, _, values in self._saved if _was_written(t.data, values)}
        for name, now in list(self.variables()):
            before = since[name].value if name in since else _MISSING
            if before is now.value and id(before) in written:
                yield name, replace(now, before=written[id(before)], is_written_in_place=True)
            elif before is not now.value and not _are_equal_scalars(before, now.value):
                yield name, replace(now, before=before)


def _inside(name: str, value: Any, depth: int = _DEPTH) -> Iterator[tuple[str, Variable]]:
    is_opaque = isinstance(value, torch.Tensor | nn.Module | type | logging.Logger)
    if not depth or is_opaque or inspect.ismodule(value) or inspect.isroutine(value):
        return
    if not isinstance(value, dict | list | tuple | collections.deque):
        items = {f"{name}.{key}": item for key, item in getattr(value, "__dict__", {}).items()}
    elif len(value) <= _MOST_ITEMS:
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        items = {f"{name}[{key!r}]": item for key, item in pairs}
    else:
        return
    for inner, item in items.items():
        yield inner, Variable(item)
        yield from _inside(inner, item, depth - 1)


def _are_equal_scalars(one: Any, other: Any) -> bool:
    return type(one) is type(other) and type(one) in (int, float, str) and one == other


def _was_written(now: torch.Tensor, before: torch.Tensor) -> bool:
    return now.layout == torch.strided and not is_same(now, before)


def _differs(now: Any, before: Any) -> bool:
    return list(now) != list(before) or any(now[key] is not before[key] for key in before)


def _own_tensors(module: nn.Module) -> list[torch.Tensor]:
    attributes = [value for value in vars(module).values() if isinstance(value, torch.Tensor)]
    return [*module.parameters(recurse=False), *module.buffers(recurse=False), *attributes]

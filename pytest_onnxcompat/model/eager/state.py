"""The snapshot of a model's state: putting it back, and naming what a call has changed."""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from ...core.result import mistake
from .holdings import CONTAINERS, MOST_ITEMS, attributes_of, inside, modules_behind, outer_variables
from .tensors import LARGE, is_dense, is_same

_MISSING = object()
_MUTABLE = (*CONTAINERS, np.ndarray)
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Variable:
    """Something that the model holds, such as `encoder.calls` or `history[0]`."""

    value: Any
    holder: Any = None  # the container or table of attributes that has it; None if out of reach
    key: Any = None
    before: Any = _MISSING  # set by `ModelState.changes`, as is the next
    is_written_in_place: bool = False

    def undo(self) -> None:
        if self.is_written_in_place:
            _put_back(self.value, self.before)
        elif isinstance(self.holder, dict) and self.before is _MISSING:
            self.holder.pop(self.key, None)
        elif self.before is not _MISSING:
            self._assign(self.before)

    def advance_if_counter(self, calls: int) -> None:
        value, is_tensor = self.value, self.is_written_in_place and torch.is_tensor(self.value)
        if type(value) is int and type(self.before) is int:
            self._assign(value + calls)
        elif is_tensor and value.numel() == 1 and not (value.double() % 1).any():
            value.data.add_(calls)

    def _assign(self, value: Any) -> None:
        with contextlib.suppress(TypeError, IndexError):  # a tuple, or a list that is shorter now
            self.holder[self.key] = value


class ModelState:
    """Training flags, and all that the model holds, to be restored any number of times."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self._model, self.roots = model, modules_behind(model)
        modules = {id(module): module for root in self.roots for module in root.modules()}.values()
        self._modes = [(module, getattr(module, "training", None)) for module in modules]
        self._classes = [(module, type(module), _parametrised(module)) for module in modules]
        tensors = {id(tensor): tensor for module in modules for tensor in _own_tensors(module)}
        if any(map(nn.parameter.is_lazy, tensors.values())):
            raise mistake("the model has lazy modules without weights yet: call it once first")
        if any(tensor.is_meta for tensor in tensors.values()):
            raise mistake("the model has weights on the meta device: load real ones first")
        # These include the tables of parameters and buffers, whose entries `forward` may rebind.
        held: list[Any] = [value for module in modules for value in vars(module).values()]
        held += [variable.value for _, variable in self.variables() if variable.holder is not None]
        held += [*modules, getattr(model, "__self__", model)]
        tensors |= {id(t): t for t in held if is_dense(t) and not nn.parameter.is_lazy(t)}
        self.tensors = list(tensors.values())
        self._saved = [(t, t.data, t.detach().clone()) for t in self.tensors]
        self._gradients = [(t, t.requires_grad, t.grad) for t in self.tensors if t.is_leaf]
        mutable = (v if isinstance(v, _MUTABLE) else attributes_of(v) for v in held)
        self._contents = {id(v): (v, _content(v)) for v in mutable if v is not None}
        self._versions: dict[int, int] = {}  # by id; see `in_a_series`
        self.hides_writes = False  # whether a series has missed a write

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
            self.hides_writes |= self.restore()

    def restore(self) -> bool:
        """Returns whether a tensor had been written to."""
        was_written = False
        for value, content in self._contents.values():
            if _differs(value, content):
                _put_back(value, content)
        for module, kind, properties in self._classes:
            if type(module) is not kind:
                module.__class__ = kind
            for name, getter in properties.items():
                setattr(kind, name, getter)
        for module, training in self._modes:
            # TorchScript keeps it outside its attributes, and drops it when frozen.
            if training is not None and module.training != training:
                module.training = training
        for tensor, data, values in self._saved:
            tensor.data = data
            if id(tensor) in self._versions and self._versions[id(tensor)] == tensor._version:
                continue
            if _was_written(data, values):
                was_written = True
                with torch.inference_mode(data.is_inference()):
                    data.copy_(values)
        for tensor, requires_grad, grad in self._gradients:
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.requires_grad_(requires_grad)
            if tensor.is_leaf and tensor.grad is not grad:
                tensor.grad = grad
        return was_written

    def variables(self) -> Iterator[tuple[str, Variable]]:
        """All that the model holds now, including what `restore` cannot reach, like a global."""
        seen = {id(module) for module, _ in self._modes}

        def with_insides(name: str, variable: Variable) -> Iterator[tuple[str, Variable]]:
            yield name, variable
            for inner, value, holder, key in inside(name, variable.value, seen):
                yield inner, Variable(value, None if variable.holder is None else holder, key)

        for prefix, module in (pair for root in self.roots for pair in root.named_modules()):
            for table in (vars(module), module._buffers, module._parameters):
                for key, value in list(table.items()):
                    if key not in _TORCH_ATTRIBUTES:
                        name = f"{prefix}.{key}" if prefix else key
                        yield from with_insides(name, Variable(value, table, key))
        # A method's object is the model. A function's surroundings belong to the test.
        for name, value, holder, key in inside(
            "self", getattr(self._model, "__self__", self._model), seen
        ):
            yield name, Variable(value, holder, key)
        if inspect.isfunction(self._model):
            for name, value in outer_variables(self._model).items():
                yield from with_insides(name, Variable(value))

    def changes(self, since: Mapping[str, Variable]) -> Iterator[tuple[str, Variable]]:
        """The variables that were assigned or written to, given an earlier `variables()`."""
        written = {id(t): values for t, _, values in self._saved if _was_written(t.data, values)}
        for value, content in self._contents.values():
            # What was added or assigned in any other container shows as a variable of its own.
            is_opaque = isinstance(value, set | np.ndarray) or len(value) > MOST_ITEMS
            if (is_opaque or len(value) < len(content)) and _differs(value, content):
                written[id(value)] = content
        for name, now in list(self.variables()):
            before = since[name].value if name in since else _MISSING
            if before is now.value and id(before) in written:
                yield name, replace(now, before=written[id(before)], is_written_in_place=True)
            elif before is not now.value and not _are_equal_scalars(before, now.value):
                yield name, replace(now, before=before)


def _are_equal_scalars(one: Any, other: Any) -> bool:
    return type(one) is type(other) and type(one) in (int, float, str) and one == other


def _was_written(now: torch.Tensor, before: torch.Tensor) -> bool:
    return now.layout == torch.strided and not is_same(now, before)


def _content(value: Any) -> Any:
    """A shallow copy of a container, or the values of an array."""
    if isinstance(value, np.ndarray):
        # An array on disk, or one that nobody can write to, is not worth a copy.
        return value.copy() if type(value) is np.ndarray and value.flags.writeable else value
    # `dict(value)` would look each key up, and some subclasses then make a new value.
    return dict(value.items()) if isinstance(value, dict) else list(value)


def _differs(value: Any, content: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value is not content and value.tobytes() != content.tobytes()
    if len(value) == len(content) == 0:  # as most of a module's tables of hooks are
        return False
    if len(value) != len(content) or not all(map(operator.is_, value, content)):
        return True
    return isinstance(value, dict) and not all(map(operator.is_, value.values(), content.values()))


def _put_back(value: Any, content: Any) -> None:
    if isinstance(value, torch.Tensor):
        value.data.copy_(content)
    elif isinstance(value, np.ndarray):
        value[...] = content
    elif isinstance(value, dict):
        value.clear()
        for key, item in content.items():  # some subclasses refuse `update`
            value[key] = item
    else:
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(content)


def _parametrised(module: nn.Module) -> dict[str, property]:
    """torch computes such weights in properties of a class that it makes for this one module."""
    own = vars(type(module)) if parametrize.is_parametrized(module) else {}
    return {name: value for name, value in own.items() if isinstance(value, property)}


def _own_tensors(module: nn.Module) -> list[torch.Tensor]:
    attributes = [value for value in vars(module).values() if isinstance(value, torch.Tensor)]
    return [*module.parameters(recurse=False), *module.buffers(recurse=False), *attributes]

"""Putting a model back as it was found."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ...core.result import mistake
from .tensor_bytes import have_same_bits

_MANY = 1 << 14  # elements, below which viewing a tensor takes longer than comparing it


def modules_behind(model: Callable[..., Any], depth: int = 3) -> list[nn.Module]:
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

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        modules = {id(module): module for root in roots for module in root.modules()}.values()
        self._modules = [
            (module, getattr(module, "training", None), dict(vars(module))) for module in modules
        ]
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
        self._tensors = [(t, t.data, t.detach().clone()) for t in tensors.values()]
        self._versions: dict[int, int] = {}  # of the tensors that are trusted to count their writes

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor, _, _ in self._tensors]

    def changed_tensors(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each with the values that it had."""
        return [(t, values) for t, _, values in self._tensors if not _is_same(t.data, values)]

    @contextlib.contextmanager
    def in_a_series(self) -> Iterator[None]:
        """For steps, of which one may take less time than comparing the weights does.

        Meanwhile a large parameter is restored only if torch has counted a write to it.
        """
        large = (t for t in self.tensors if isinstance(t, nn.Parameter) and t.numel() > _MANY)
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
        for tensor, data, values in self._tensors:
            tensor.data = data
            if id(tensor) in self._versions and self._versions[id(tensor)] == tensor._version:
                continue
            if not _is_same(data, values):
                with torch.inference_mode(data.is_inference()):
                    data.copy_(values)


def _is_same(now: torch.Tensor, before: torch.Tensor) -> bool:
    if now.layout != torch.strided:
        return True
    # A tensor's version counter would be quicker still, but misses writes through `.data`.
    if (now.numel() > _MANY and have_same_bits(now, before)) or torch.equal(now, before):
        return True
    return now.is_floating_point() and bool(
        ((now == before) | (now.isnan() & before.isnan())).all()
    )


def _differs(now: Any, before: Any) -> bool:
    return list(now) != list(before) or any(now[key] is not before[key] for key in before)


def _own_tensors(module: nn.Module) -> list[torch.Tensor]:
    attributes = [value for value in vars(module).values() if isinstance(value, torch.Tensor)]
    return [*module.parameters(recurse=False), *module.buffers(recurse=False), *attributes]

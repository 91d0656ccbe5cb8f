"""Putting a model back as it was found."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ..result import mistake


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
    if isinstance(model, list | tuple):
        referred = list(model)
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
        self._modules = [(module, module.training, dict(vars(module))) for module in modules]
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
        self._tensors = [(t, t.data, t.detach().clone()) for t in tensors.values()]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor, _, _ in self._tensors]

    def has_changed_tensors(self) -> bool:
        return any(
            data.layout == torch.strided and not torch.equal(data.nan_to_num(), values.nan_to_num())
            for _, data, values in self._tensors
            if not data.is_quantized
        )

    def restore(self) -> None:
        for module, training, attributes in self._modules:
            vars(module).clear()
            vars(module).update(attributes)
            module.training = training  # TorchScript keeps it elsewhere
        for container, content in self._containers:
            if isinstance(container, list):
                container[:] = content
            elif _differs(container, content):
                container.clear()
                container.update(content)
        for tensor, data, values in self._tensors:
            tensor.data = data
            if data.layout == torch.strided and not torch.equal(data, values):
                with torch.inference_mode(data.is_inference()):
                    data.copy_(values)


def _differs(now: Any, before: Any) -> bool:
    return list(now) != list(before) or any(now[key] is not before[key] for key in before)


def _own_tensors(module: nn.Module) -> list[torch.Tensor]:
    attributes = [value for value in vars(module).values() if isinstance(value, torch.Tensor)]
    return [*module.parameters(recurse=False), *module.buffers(recurse=False), *attributes]

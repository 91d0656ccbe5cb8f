"""Seeing which torch functions and which modules an eager run calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Args = Sequence[Any]
Kwargs = Mapping[str, Any]


class FunctionHook(TorchFunctionMode):
    """While entered, `handle(name, func, args, kwargs)` is called in place of a torch function."""

    def __init__(self, handle: Callable[[str, Any, Args, Kwargs], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        return self._handle(getattr(func, "__name__", None) or str(func), func, args, kwargs or {})


@contextlib.contextmanager
def tracking_modules(root: torch.nn.Module, running: list[str], called: set[str]) -> Iterator[None]:
    """Keep the names of the modules in `running` as a call stack, and gather them in `called`."""

    def enter(name: str, *_: Any) -> None:
        running.append(name)
        called.add(name)

    def leave(*_: Any) -> None:
        running.pop()

    with contextlib.ExitStack() as hooks:
        for name, module in root.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
                hooks.enter_context(module.register_forward_hook(leave))
        yield

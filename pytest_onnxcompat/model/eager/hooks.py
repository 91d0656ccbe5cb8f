"""Seeing which torch functions and which modules an eager run calls."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from ...core.attribution import call_users, note_own_error
from ...graph.nodes import users_line

Args = Sequence[Any]
Kwargs = Mapping[str, Any]


class FunctionHook(TorchFunctionMode):
    """While entered, `handle(name, func, args, kwargs)` is called in place of a torch function."""

    def __init__(self, handle: Callable[[str, Any, Args, Kwargs], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return self._handle(getattr(func, "__name__", None) or str(func), func, args, kwargs)
        except Exception as error:
            note_own_error(error, lambda: func(*args, **kwargs))
            raise


def calling_line() -> str | None:
    """The model's line that is being run, however deep inside torch we are."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_code is call_users.__code__:
            break
        if source := users_line([(frame.f_code.co_filename, line)]):
            return source
    return None


@contextlib.contextmanager
def tracking_modules(
    names: Mapping[int, str], running: list[str], called: set[str]
) -> Iterator[None]:
    """Keep the modules' names in `running` as a call stack, and gather them in `called`.

    `names` has them by id. Two hooks for all modules cost far less than two for each.
    """

    def hook(module: torch.nn.Module, _: Any, *result: Any) -> None:
        try:  # as in `own_code`, which is too slow to enter for each module
            if id(module) in names and result:
                running.pop()
            elif (name := names.get(id(module))) is not None:
                running.append(name)
                called.add(name)
        except Exception as error:
            note_own_error(error)
            raise

    with register_module_forward_pre_hook(hook), register_module_forward_hook(hook):
        yield

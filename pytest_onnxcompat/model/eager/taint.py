"""Taint tracking: following values through an eager run, one of torch's operators at a time."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch

from ..arguments.call import Tensors
from .hooks import Args, Kwargs
from .limits import Cost
from .runs import Eager
from .tensors import is_dense

T = TypeVar("T")


class TaintTracker(Generic[T]):
    """Keeps a taint for each storage, so that views and writes in place share it."""

    def __init__(self) -> None:
        self._taints: weakref.WeakKeyDictionary[Any, T] = weakref.WeakKeyDictionary()
        self.is_paused = False
        self.error: Exception | None = None  # what the model raised, or TooCostly

    def start(self, tensors: Tensors) -> contextlib.AbstractContextManager[Any]:
        """Taint the model's own copies of the inputs. The result is entered around the call."""
        return contextlib.nullcontext()

    def on_operator(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """Call an operator and taint its results. `name` is "add" for `add` and `add_` alike."""
        raise NotImplementedError

    def on_view(self, name: str, args: Args) -> None:
        """Called instead for an operator that reads no values, such as `view` or `zeros_like`."""

    def run(self, eager: Eager, tensors: Tensors, limit: Cost | None = None) -> Any | None:
        """The model's outputs. None if it raises or is stopped, which `error` tells apart."""
        try:
            return eager.run_bounded(tensors, self, limit)
        except Exception as error:
            self.error = error
            return None

    def taint_of(self, value: Any) -> T | None:
        return self._taints.get(value.untyped_storage()) if is_dense(value) else None

    def set_taint(self, tensor: torch.Tensor, taint: T) -> None:
        self._taints[tensor.untyped_storage()] = taint

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps our own arithmetic on the model's tensors from being tracked."""
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def handle(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if self.is_paused:
            return func(*args, **kwargs)
        if name.endswith("_like") or name.startswith("new_") or getattr(func, "is_view", False):
            self.on_view(name, args)
            return func(*args, **kwargs)
        self.is_paused = True  # as in `paused`, which is too slow to enter for each operator
        try:
            return self.on_operator(name, func, args, kwargs)
        finally:
            self.is_paused = False

"""Following the inputs' values through an eager run, one of torch's operators at a time."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...model.arguments.call import Tensors
from ...model.eager.runs import Eager

Mark = TypeVar("Mark")


class Follower(TorchDispatchMode, Generic[Mark]):
    """Keeps a mark on each block of memory, so that views and writes in place share it."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._marks: weakref.WeakKeyDictionary[Any, Mark] = weakref.WeakKeyDictionary()
        self.is_paused = False
        self.error: Exception | None = None  # that the model raised

    def start(self, tensors: Tensors) -> contextlib.AbstractContextManager[Any]:
        """Mark the model's own copies of the inputs. The result is entered around the call."""
        raise NotImplementedError

    def follow(self, name: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call an operator that is no mere view. `name` is its own, in place or not."""
        raise NotImplementedError

    def pass_over(self, name: str) -> None:
        """Told of each operator that reads no values, such as a view."""

    def run(self, eager: Eager, tensors: Tensors) -> Any | None:
        """The model's outputs, or None if it raises."""

        @contextlib.contextmanager
        def around(copies: Tensors) -> Iterator[None]:
            # Compiled code would hide its operators, and be compiled anew for each probe.
            with torch.compiler.set_stance("force_eager"), self.start(copies), self:
                yield

        try:
            with warnings.catch_warnings(action="ignore"):
                return eager.run(tensors, around)
        except Exception as error:
            self.error = error
            return None

    def mark_of(self, value: Any) -> Mark | None:
        return self._marks.get(value.untyped_storage()) if is_dense(value) else None

    def set_mark(self, tensor: torch.Tensor, mark: Mark) -> None:
        self._marks[tensor.untyped_storage()] = mark

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For our own arithmetic on the model's tensors."""
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = func.__name__.partition(".")[0].strip("_")
        reads_no_values = name.endswith("_like") or name.startswith("new_")
        if self.is_paused:
            return func(*args, **(kwargs or {}))
        if reads_no_values or getattr(func, "is_view", False):
            self.pass_over(name)
            return func(*args, **(kwargs or {}))
        with self.paused():
            return self.follow(name, func, args, kwargs or {})


def is_dense(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or value.is_meta)
    )


def tensors_in(value: Any) -> list[torch.Tensor]:
    """An operator's operands or results, which nest in lists alone."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if is_dense(value) else []


def is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)

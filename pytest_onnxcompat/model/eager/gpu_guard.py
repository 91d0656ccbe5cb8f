"""Refusing on a GPU what the CPU refuses.

Where a CPU kernel raises, as for an index out of range, a CUDA kernel has a device-side assert.
After one of those, every use of the GPU fails until the process ends.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..arguments.containers import map_leaves
from .hazards import indices_of
from .hooks import Args, Kwargs
from .limits import described
from .tensors import dense_tensors, is_integer

# Their kernels assert something of floats or of a mask, such as that a probability is at most 1.
_ASSERTING = frozenset(
    {"assert_async", "bernoulli", "binary_cross_entropy", "masked_scatter", "multinomial"}
    | {"normal", "poisson"}
)
# For an integer divided by zero, a GPU gives an arbitrary number, which no graph need match.
_DIVIDING = frozenset({"div", "floor_divide", "fmod", "remainder"})


class GpuGuard(TorchDispatchMode):
    """Tries a doubtful operator on the CPU first, so that it raises there and never runs.

    It is entered before any watcher, and so looks to them like torch itself.
    """

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # as for `Meter`

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        name, is_view, is_native = described(func)
        if name in ("cond", "while_loop"):  # torch leaves this mode to call their functions
            args = [self._guarded(arg) if callable(arg) else arg for arg in args]
        elif is_native and not is_view and _may_assert(name, func, args):
            _try_on_cpu(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def _guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with self:
                return function(*args)

        return call


def _may_assert(name: str, func: Any, args: Args) -> bool:
    operands = dense_tensors(args)
    if not any(operand.is_cuda for operand in operands):
        return False
    if name in _DIVIDING:
        return all(map(is_integer, operands))
    # Valid indices spare us copying their table. Others may still be legal, as -1 is in `x[i]`.
    if known := list(indices_of(name, args)):
        return any(((indices < 0) | (indices >= size)).any() for indices, size in known)
    has_indices = any(operand.dtype in (torch.int32, torch.int64) for operand in operands)
    return name in _ASSERTING or (has_indices and torch.Tag.pointwise not in func.tags)


def _try_on_cpu(func: Any, args: Args, kwargs: Kwargs) -> None:
    def on_cpu(_: object, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to("cpu", copy=True)
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return torch.Generator() if isinstance(value, torch.Generator) else value

    args, kwargs = map_leaves(on_cpu, (tuple(args), dict(kwargs)))
    # Some operators exist only for CUDA.
    with contextlib.suppress(NotImplementedError), torch.random.fork_rng(devices=[]):
        func(*args, **kwargs)

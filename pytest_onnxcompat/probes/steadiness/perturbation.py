"""Running a model with the rounding errors of some other runtime.

An input on which that changes the result is ill-conditioned or has ties, and two correct
implementations may disagree on it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from ...model.arguments.call import Tensors
from ...model.eager.runs import Eager
from ..observe.hazards import RANKINGS, shut_rows
from ..observe.taint import Follower, is_integer, tensors_in

# These move or select values, and are exact everywhere. An `x == x.max()` relies on that.
_EXACT = frozenset(
    {"abs", "amax", "amin", "aminmax", "cat", "clamp", "clamp_max", "clamp_min", "clone"}
    | {"constant_pad_nd", "copy", "embedding", "fill", "flip", "gather", "hardtanh", "index"}
    | {"index_copy", "index_put", "index_select", "masked_fill", "masked_select"}
    | {"max_pool2d_with_indices", "max_pool3d_with_indices", "maximum", "minimum", "neg", "relu"}
    | {"repeat", "roll", "scatter", "stack", "to_copy", "tril", "triu", "unsafe_view"}
    | {"upsample_nearest1d", "upsample_nearest2d", "where"}
)
# Runtimes approximate these to a step of 1.0, however small the result is.
_APPROXIMATED = frozenset({"sigmoid", "tanh", "erf", "erfc", "sin", "cos"})
_JUMPS = frozenset(
    {"bucketize", "ceil", "floor", "floor_divide", "fmod", "frac", "ge", "gt", "le", "lt"}
    | {"remainder", "round", "sign", "trunc"}
)
_ROUNDING = 2  # steps of the type, at the most
_MARGIN = 1e-5  # by which a value must clear a threshold or a rival, relative to the scale
_PATTERN = 4099  # a prime, so that no axis is a multiple of it


def shaken(eager: Eager, tensors: Tensors) -> Iterator[Any | None]:
    """The outputs, and where the model has jumps, again with each error reversed."""
    for sign in (1, -1):
        shaker = _Shaker(sign)
        yield shaker.run(eager, tensors)
        if not shaker.has_jumps:
            break


def with_shut_rows_scrambled(eager: Eager, tensors: Tensors) -> Any | None:
    """The outputs, had the queries that see no key been given something other than zeros."""
    return _Scrambler().run(eager, tensors)


class _Scrambler(Follower[None]):
    def start(self, tensors: Tensors) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def follow(self, name: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if (shut := shut_rows(name, args, kwargs)) is not None:
            values = tensors_in(result)[0]
            values.add_(shut * _noise(values, 0).add(1e-3))
        return result


class _Shaker(Follower[bool]):
    """Marks what depends on the inputs, with whether it has been rounded on the way."""

    def __init__(self, sign: int) -> None:
        super().__init__()
        self.has_jumps = False
        self._sign, self._count = sign, 0

    def start(self, tensors: Tensors) -> contextlib.AbstractContextManager[Any]:
        for tensor in tensors.values():
            self.set_mark(tensor, False)
        return contextlib.nullcontext()

    def follow(self, name: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        operands = tensors_in([args, list(kwargs.values())])
        marks = [mark for tensor in operands if (mark := self.mark_of(tensor)) is not None]
        if not marks:
            return func(*args, **kwargs)
        is_exact = name in _EXACT or name in RANKINGS or name in _JUMPS
        is_cast = name == "to_copy" and not (kwargs.get("dtype") or torch.float).is_floating_point
        if (name in _JUMPS or is_cast) and any(marks) and not func.__name__.count("_."):
            result = func(self._off_the_edge(args[0], args[1:2]), *args[1:], **kwargs)
        else:
            result = func(*args, **kwargs)
        if name in RANKINGS and self.mark_of(args[0]) is not None:
            result = self._with_ties_broken(name, func, args, kwargs, result)
        for tensor in tensors_in(result):
            is_rounded = tensor.is_floating_point() and not is_exact
            if is_rounded and tensor.numel():
                step = _ROUNDING * torch.finfo(tensor.dtype).eps
                if name in _APPROXIMATED:  # also where it saturates, and so makes ties
                    tensor.add_(self._noise(tensor) * (tensor != 0), alpha=step / 2)
                else:
                    tensor.copy_(_unless_round(tensor, tensor * (1 + self._noise(tensor) * step)))
            self.set_mark(tensor, is_rounded or any(marks))
        return result

    def _off_the_edge(self, values: Any, others: Sequence[Any]) -> Any:
        if not tensors_in(values) or not values.is_floating_point() or not values.numel():
            return values
        self.has_jumps = True
        moved = _unless_round(values, values + self._sign * _margin(values))
        # A value that is compared with a copy of itself, as with its maximum, stays equal to it.
        for other in tensors_in(others):
            if torch.broadcast_shapes(other.shape, values.shape) == values.shape:
                moved = torch.where(values == other, values, moved)
        return moved

    def _with_ties_broken(
        self, name: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
    ) -> Any:
        scores, is_pair = args[0], isinstance(result, tuple)
        # Of exactly equal scores, torch and ONNX both promise the first from these.
        takes_first = name.endswith(("max", "min")) or kwargs.get("stable")
        if not (is_pair or name.startswith("arg")) or not scores.numel() or "out" in func.__name__:
            return result
        if takes_first and not (scores.is_floating_point() and self.mark_of(scores)):
            return result
        self.has_jumps = True
        # Where nothing has rounded them, only equal scores are tied.
        share = 1 if self.mark_of(scores) else 1e-4
        size = 0.25 if is_integer(scores) else _margin(scores).double() * share
        moved = scores.double() + self._noise(scores.double()) * size
        moved = _unless_round(scores.double(), moved) if takes_first else moved
        other = func(moved, *args[1:], **kwargs)
        return (result[0], other[1]) if is_pair else other

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        self._count += 1
        return _noise(like, self._count, self._sign)


def _noise(like: torch.Tensor, number: int, sign: int = 1) -> torch.Tensor:
    pattern = _pattern().roll(number * 613).to(like) * sign
    return pattern.repeat(-(-like.numel() // _PATTERN))[: like.numel()].view(like.shape)


@cache
def _pattern() -> torch.Tensor:
    """Evenly from -1 to 1, in a fixed and shuffled order."""
    order = torch.randperm(_PATTERN, generator=torch.Generator().manual_seed(0), device="cpu")
    return order.double() / (_PATTERN // 2) - 1


def _margin(values: torch.Tensor) -> torch.Tensor:
    sizes = values.abs().nan_to_num(0, 0, 0) if values.is_floating_point() else values.double()
    typical = sizes.flatten()[:: max(1, sizes.numel() // _PATTERN)].median()
    share = max(_MARGIN, 2 * torch.finfo(sizes.dtype).eps)
    return share * (sizes + typical) + torch.finfo(sizes.dtype).tiny


def _unless_round(values: torch.Tensor, moved: torch.Tensor) -> torch.Tensor:
    """Values such as 0, 1.5 or a mask's were most likely not rounded, here or anywhere."""
    is_rounded = ((values * 256).frac() != 0) | (values.abs() > 4096)
    is_fill = ~(values.abs() < torch.finfo(values.dtype).max / 4)
    return torch.where(is_rounded & ~is_fill, moved, values)

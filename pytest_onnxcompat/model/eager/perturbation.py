"""Perturbation: running a model with rounding errors like those of some other runtime.

An input on which that changes the result is ill-conditioned or has ties, and two correct
implementations may disagree on it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from ..arguments.call import Tensors
from .hazards import RANKINGS, fully_masked_rows, takes_first
from .hooks import Args, Kwargs
from .limits import Cost
from .runs import Eager
from .taint import TaintTracker
from .tensors import dense_tensors, is_integer

# These move or select values, and are exact in every runtime. `x == x.max()` relies on that.
_EXACT = frozenset(
    {"abs", "amax", "amin", "aminmax", "cat", "clamp", "clamp_max", "clamp_min", "clone"}
    | {"constant_pad_nd", "copy", "embedding", "fill", "flip", "gather", "hardtanh", "index"}
    | {"index_copy", "index_put", "index_select", "masked_fill", "masked_select"}
    | {"max_pool2d_with_indices", "max_pool3d_with_indices", "maximum", "minimum", "neg", "relu"}
    | {"repeat", "roll", "scatter", "stack", "to_copy", "tril", "triu", "unsafe_view"}
    | {"upsample_nearest1d", "upsample_nearest2d", "where"}
)
# Runtimes approximate these with an absolute error of about epsilon, however small the result is.
_APPROXIMATED = frozenset({"sigmoid", "tanh", "erf", "erfc", "sin", "cos"})
_DISCONTINUOUS = frozenset(
    {"bucketize", "ceil", "floor", "floor_divide", "fmod", "frac", "ge", "gt", "le", "lt"}
    | {"remainder", "round", "sign", "trunc"}
)
_ROUNDING = 2  # the largest relative error that is added, in units of the dtype's epsilon
_MARGIN = 1e-5  # by which a value must clear a threshold or a rival, relative to the scale
_PATTERN = 4099  # the length of the noise: a prime, so that it does not repeat in step with an axis
_PIECE = 16 * _PATTERN  # elements that are perturbed at a time, so that they stay in the cache
_STEPS, _FAR = 256, 4096  # multiples of 1/256 up to this size are taken to be exact
_FILL = -1e9  # in float32, adding a score to a mask's fill of this size gives just that fill


def perturbed_outputs(eager: Eager, tensors: Tensors, limit: Cost) -> Iterator[Any | None]:
    """The outputs of one run. A model with thresholds gets a second, with each error reversed."""
    for sign in (1, -1):
        perturber = Perturber(sign)
        yield perturber.run(eager, tensors, limit)
        if perturber.error or not perturber.is_discontinuous:
            break


def with_masked_rows_scrambled(eager: Eager, tensors: Tensors) -> Any | None:
    """The outputs if attention gave noise, and not zeros, for queries whose keys are all masked."""
    return _Scrambler().run(eager, tensors)


class _Scrambler(TaintTracker[None]):
    def on_operator(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        if (masked := fully_masked_rows(name, args, kwargs)) is not None:
            values = dense_tensors(result)[0]
            values.add_(masked * _noise(values, 0).add(1e-3))
        return result


class Perturber(TaintTracker[bool]):
    """Taints what depends on the inputs: True once it has been rounded, and False until then."""

    def __init__(self, sign: int) -> None:
        super().__init__()
        self.is_discontinuous = False
        self._sign, self._count = sign, 0

    def start(self, tensors: Tensors) -> contextlib.AbstractContextManager[Any]:
        for tensor in tensors.values():
            self.set_taint(tensor, False)
        return contextlib.nullcontext()

    def on_operator(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
        operands = dense_tensors([*args, *kwargs.values()])
        taints = [taint for tensor in operands if (taint := self.taint_of(tensor)) is not None]
        if not taints:
            return func(*args, **kwargs)
        is_exact = name in _EXACT or name in RANKINGS or name in _DISCONTINUOUS
        is_cast = name == "to_copy" and not (kwargs.get("dtype") or torch.float).is_floating_point
        if (name in _DISCONTINUOUS or is_cast) and any(taints) and not func.__name__.count("_."):
            result = func(self._shifted(args[0], args[1:2]), *args[1:], **kwargs)
        else:
            result = func(*args, **kwargs)
        if name in RANKINGS and self.taint_of(args[0]) is not None:
            result = self._with_ties_broken(name, func, args, kwargs, result)
        for tensor in dense_tensors(result):
            is_rounded = tensor.is_floating_point() and not is_exact
            if is_rounded and tensor.numel():
                step = _ROUNDING * torch.finfo(tensor.dtype).eps
                if name in _APPROXIMATED:  # even where it saturates, since that makes ties
                    tensor.add_(self._noise(tensor) * (tensor != 0), alpha=step / 2)
                else:
                    self._round(tensor, step)
            self.set_taint(tensor, is_rounded or any(taints))
        return result

    def _round(self, values: torch.Tensor, step: float) -> None:
        """Move the values by a relative error of up to `step`, except for the exact ones."""
        self._count += 1
        is_long = values.numel() > _PIECE and values.is_contiguous()
        for piece in values.view(-1).split(_PIECE) if is_long else [values]:
            errors, (low, high) = _noise(piece, self._count, self._sign, step), piece.aminmax()
            # Both ways do the same, but the first needs no boolean tensors, which are slow.
            if low.item() >= -_FAR and high.item() <= _FAR:
                piece.addcmul_(piece, (piece * _STEPS).frac_().ne_(0).mul_(errors))
            else:
                piece.copy_(_unless_exact(piece, piece * (1 + errors)))

    def _shifted(self, values: Any, others: Args) -> Any:
        """The values moved by a margin, so that any which are close to a threshold cross it."""
        if not dense_tensors(values) or not values.is_floating_point() or not values.numel():
            return values
        self.is_discontinuous = True
        moved = _unless_exact(values, values + self._sign * margin_of(values))
        # A value that is compared with a copy of itself, as with its maximum, stays equal to it.
        for other in dense_tensors(others):
            if torch.broadcast_shapes(other.shape, values.shape) == values.shape:
                moved = torch.where(values == other, values, moved)
        return moved

    def _with_ties_broken(
        self, name: str, func: Any, args: Args, kwargs: Kwargs, result: Any
    ) -> Any:
        """The result of a ranking, with the indices that slightly other scores would give."""
        scores, is_pair = args[0], isinstance(result, tuple)
        is_promised = takes_first(name, kwargs)
        if not (is_pair or name.startswith("arg")) or not scores.numel() or "out" in func.__name__:
            return result
        if is_promised and not (scores.is_floating_point() and self.taint_of(scores)):
            return result
        self.is_discontinuous = True
        # Where nothing has rounded them, only equal scores are tied.
        share = 1 if self.taint_of(scores) else 1e-4
        size = 0.25 if is_integer(scores) else margin_of(scores).double() * share
        moved = scores.double() + self._noise(scores.double()) * size
        moved = _unless_exact(scores.double(), moved) if is_promised else moved
        other = func(moved, *args[1:], **kwargs)
        return (result[0], other[1]) if is_pair else other

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        self._count += 1
        return _noise(like, self._count, self._sign)


def _noise(like: torch.Tensor, number: int, sign: int = 1, step: float = 0) -> torch.Tensor:
    """Do not write to it, since it may be a view of the pattern."""
    pattern, start = _pattern(like.dtype, like.device, sign, step), -number * 613 % _PATTERN
    if (end := start + like.numel()) > pattern.numel():
        pattern = pattern.repeat(-(-end // pattern.numel()))
    return pattern[start:end].view(like.shape)


@cache
def _pattern(dtype: torch.dtype, device: torch.device, sign: int, step: float) -> torch.Tensor:
    """Numbers spread evenly from -1 to 1, shuffled in a fixed way, and repeated past a piece.

    With a `step`, they are scaled to it, and rounded as they would be in a factor near 1.
    """
    order = torch.randperm(_PATTERN, generator=torch.Generator().manual_seed(0), device="cpu")
    pattern = (order.double() / (_PATTERN // 2) - 1).to(device, dtype) * sign
    return (1 + pattern * step - 1 if step else pattern).repeat(_PIECE // _PATTERN + 1)


def margin_of(values: torch.Tensor) -> torch.Tensor:
    sizes = values.abs().nan_to_num(0, 0, 0) if values.is_floating_point() else values.double()
    typical = sizes.flatten()[:: max(1, sizes.numel() // _PATTERN)].median()
    share = max(_MARGIN, 2 * torch.finfo(sizes.dtype).eps)
    return share * (sizes + typical) + torch.finfo(sizes.dtype).tiny


def _unless_exact(values: torch.Tensor, moved: torch.Tensor) -> torch.Tensor:
    """`moved`, except for values such as 0, 1.5 or a mask's fill, which no runtime rounds."""
    is_rounded = ((values * _STEPS).frac() != 0) | (values.abs() > _FAR)
    is_extreme_fill = ~(values.abs() < torch.finfo(values.dtype).max / 4) | (values <= _FILL)
    return torch.where(is_rounded & ~is_extreme_fill, moved, values)

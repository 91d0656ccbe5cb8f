"""Values at which an operator jumps, such as the halves for `round` or the 5 of `x >= 5`.

Random floats never sit on one, and it is there that runtimes differ.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...model.eager.hooks import Args, Kwargs
from ...model.eager.tensors import is_dense

_WHOLE = ("floor", "ceil", "trunc", "frac")
_DIVISIONS = ("remainder", "fmod", "floor_divide")
_ORDERINGS = ("gt", "ge", "lt", "le", "threshold", "bucketize")


class Edge(NamedTuple):
    """The values `at + k * period`, for each whole k."""

    at: float
    period: float = 0

    def is_reached_by(self, values: torch.Tensor) -> bool:
        if not self.period:
            return bool((values == self.at).any())
        # Zero is a multiple of everything, and shows nothing.
        return bool((((values.double() - self.at) % self.period == 0) & (values != 0)).any())


def edge_of(
    name: str, args: Args, kwargs: Kwargs, varies: Callable[[Any], bool]
) -> tuple[torch.Tensor, Edge] | None:
    """The operand at which an operator can jump, and where it does. See also `limits_of`."""
    dtype = kwargs.get("dtype") if name == "to_copy" else None
    if name == "round":
        # With one decimal, 0.25 and 0.75 are the halves that a float holds exactly.
        period = 2.0 ** -max(0, kwargs.get("decimals", 0))
        values, edge = args[0], Edge(period / 2, period)
    elif name in _WHOLE or (dtype and not dtype.is_floating_point and dtype != torch.bool):
        values, edge = args[0], Edge(0, 1)
    elif name in _DIVISIONS or (name == "div" and kwargs.get("rounding_mode")):
        values, edge = args[0], Edge(0, abs(_number(args[1])))
    elif name in _ORDERINGS or (name in ("eq", "ne") and args[0].is_floating_point()):
        values, bound = args[1::-1] if varies(args[1]) and not varies(args[0]) else args[:2]
        edge = Edge(math.nan if varies(bound) else _number(bound))
    elif name in ("sign", "sgn"):
        values, edge = args[0], Edge(0)
    else:
        return None
    if not is_dense(values) or not values.numel() or values.is_complex():
        return None
    is_idle = edge.period == 1 and not values.is_floating_point()  # as `floor` is on integers
    is_number = math.isfinite(edge.at + edge.period)
    return (values, edge) if is_number and not is_idle and values.dtype != torch.bool else None


def _number(bound: object) -> float:
    """The bound itself, or the middle one of several."""
    if (
        isinstance(bound, torch.Tensor)
        and is_dense(bound)
        and bound.numel()
        and not bound.is_complex()
    ):
        return float(bound.flatten()[bound.numel() // 2])
    return float(bound) if isinstance(bound, int | float) else math.nan

"""Thresholds inside operators, like the 6 of `x.clamp(max=6)`, that an example may not reach."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ...model.eager.hooks import Args
from ...model.eager.tensors import is_dense

CLAMPS = ("clamp", "clamp_min", "clamp_max", "hardtanh")
# For each comparison, whether `bound` itself gives the same answer as a value above it.
_ORDERINGS = {"gt": False, "le": False, "ge": True, "lt": True, "threshold": False}


class Limit(NamedTuple):
    values: torch.Tensor
    against: float
    is_upper: bool
    is_inclusive: bool = False
    bounds: torch.Tensor | None = None  # replaces `against` where the bound depends on inputs too

    def margin(self) -> float:
        if self.bounds is None:
            return float(self.values.amax() if self.is_upper else self.values.amin()) - self.against
        margins = self.values.double() - self.bounds
        return float(margins.max() if self.is_upper else margins.min())

    def is_crossed_by(self, margin: float) -> bool:
        return (margin > 0 if self.is_upper else margin < 0) or (self.is_inclusive and not margin)


def limits_of(name: str, args: Args, varies: Callable[[Any], bool]) -> Iterator[Limit]:
    """`varies` tells whether an operand depends on the inputs' values."""
    if name in ("tril", "triu") and len(args) > 1 and abs(args[1]) > 1:  # a sliding window
        yield Limit(torch.tensor(args[0].shape[-1] - 1), abs(args[1]), is_upper=True)
    elif name == "embedding" and _is_ordered(args[1]) and not varies(args[1]):
        yield Limit(args[1], len(args[0]) - 2, is_upper=True)  # the last position in its table
    for values, bound, is_upper, is_inclusive in _sides(name, args, varies):
        if not _is_ordered(values):
            continue
        if isinstance(bound, int | float):
            yield Limit(values, bound, is_upper, is_inclusive)
        elif _is_ordered(bound):
            low, high = map(float, bound.aminmax())
            limit = Limit(values, high if is_upper else low, is_upper, is_inclusive)
            if varies(bound):
                if name not in _ORDERINGS:
                    yield limit._replace(bounds=bound)
            elif low == high or name not in _ORDERINGS:
                yield limit
            elif is_upper:  # as in `lengths[:, None] > arange(n)`, whose limit is the last position
                yield limit._replace(is_inclusive=True)


def _sides(
    name: str, args: Args, varies: Callable[[Any], bool]
) -> list[tuple[Any, Any, bool, bool]]:
    """For each limit: the values, the bound, `is_upper` and `is_inclusive`."""
    if name in CLAMPS:
        sides = (True,) if name == "clamp_max" else (False, True)
        ends = list(zip(sides, args[1:], strict=False))
        # Inside matters too: the example may have all of its values clamped.
        return [(args[0], end, up != is_in, False) for is_in in (False, True) for up, end in ends]
    if name in ("remainder", "fmod"):
        return [(args[0], args[1], True, True)]
    if name not in _ORDERINGS and name not in ("minimum", "maximum"):
        return []
    is_swapped = varies(args[1]) and not varies(args[0])
    values, bound = args[1::-1] if is_swapped else args[:2]
    if name not in _ORDERINGS:
        return [(values, bound, up == (name == "minimum"), False) for up in (True, False)]
    is_above = _ORDERINGS[name] != is_swapped
    return [(values, bound, True, is_above), (values, bound, False, not is_above)]


def _is_ordered(values: Any) -> bool:
    if not is_dense(values) or not values.numel():
        return False
    return not values.is_complex() and values.dtype != torch.bool

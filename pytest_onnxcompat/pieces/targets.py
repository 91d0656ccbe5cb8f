"""The values at which a piece differs, as something to aim at and to show."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.trace import Array

_CLEARLY = 30  # times the tolerance, from which a difference is likely to outlast later layers
_FEW = 3  # targets. Up to so many, a draw gives further ones, since no input may hit the first


@dataclass(frozen=True)
class Target:
    """One draw on which a piece differs."""

    number: int  # of the draw
    draws: Sequence[Array]  # for each of the piece's inputs
    # For each input: its element beside the wrong result, or else its most extreme one.
    values: Sequence[float]
    rows: Sequence[Array]  # for each input, the row that lies where the wrong result's does
    actual: float
    expected: float
    is_elementwise: bool
    is_vanishing: bool  # whether the values are far smaller than the example's

    def nearest(self, arriving: Sequence[Array]) -> tuple[float, tuple[float, ...]]:
        """How far these inputs of the piece are from the target, and their values that say so."""
        if not self.is_elementwise:
            arriving = [
                _telling(x, wanted, self) for x, wanted in zip(arriving, self.values, strict=True)
            ]
        columns = [x.ravel() for x in np.broadcast_arrays(*arriving)]
        distances = sum(map(_distance, columns, self.values))
        at = int(np.argmin(distances))
        return float(np.ravel(distances)[at]), tuple(float(column[at]) for column in columns)

    @property
    def given(self) -> str:
        if self.is_elementwise or any(map(math.isnan, self.values)):
            return listed(self.values)
        if not any(self.values):
            return "only zeros"
        return (
            f"values {'as small' if self.is_vanishing else 'as far out'} as {listed(self.values)}"
        )

    def __str__(self) -> str:
        return f"For {self.given} it gives {self.actual:.6g}, and the model {self.expected:.6g}"


def listed(values: Sequence[float]) -> str:
    return " and ".join(f"{x}" if isinstance(x, int) else f"{x:.4g}" for x in values)


def targets_of(
    inputs: Sequence[Array], actual: Array, expected: Array, excess: Array, is_elementwise: bool
) -> list[Target]:
    """The nearest to the example first. The arrays have the draws along their first axis.

    `excess` is each error in multiples of its tolerance, and zero where it is within that.
    """
    found: dict[str, Target] = {}
    usual = max(float(np.abs(stack[0].astype(float)).mean()) for stack in inputs)
    numbers = np.flatnonzero(excess.reshape(len(excess), -1).any(1)).tolist()
    for rank, number in itertools.product(range(_FEW if is_elementwise else 1), numbers):
        if rank and len(found) >= _FEW:
            break
        draws, errors = [stack[number, ...] for stack in inputs], excess[number].ravel()
        is_clear = errors >= min(_CLEARLY, errors.max())
        if is_elementwise:
            columns = [np.broadcast_to(x, excess.shape[1:]).ravel() for x in draws]
            sizes = sum(np.abs(np.nan_to_num(column.astype(float))) for column in columns)
            places = np.flatnonzero(is_clear)
            by_size = places[np.unique(np.asarray(sizes)[places], return_index=True)[1]]
            at = int(by_size[min(rank, len(by_size) - 1)])
            values = [column[at].item() for column in columns]
        else:
            at = int(errors.argmax())
            values = [x.ravel()[np.abs(x.astype(float)).argmax()].item() for x in draws]
        tables = [x.reshape(-1, x.shape[-1] if x.ndim else 1) for x in draws]
        rows = [table[at * len(table) // len(errors)] for table in tables]
        got, wanted = (float(side[number].ravel()[at]) for side in (actual, expected))
        is_vanishing = max(map(abs, values)) < usual / 10
        target = Target(number, draws, values, rows, got, wanted, is_elementwise, is_vanishing)
        found.setdefault(listed(values), target)
    return sorted(found.values(), key=lambda t: t.nearest([stack[0] for stack in inputs])[0])


def _telling(values: Array, wanted: float, target: Target) -> Array:
    """The size of the smallest row, if one is to vanish. Otherwise the nearest element."""
    if target.is_vanishing:
        return np.array(np.abs(np.atleast_1d(values).astype(float)).max(-1).min())
    return np.array(values.ravel()[_distance(values.ravel(), wanted).argmin()])


def _distance(values: Array, wanted: float) -> Array:
    """By ratio where the two are large, and by difference where they are small."""
    if math.isnan(wanted):
        return np.where(values != values, 0, np.inf)
    with np.errstate(invalid="ignore"):
        distances = np.abs(np.arcsinh(values.astype(float)) - math.asinh(wanted))
    return np.where(distances == distances, distances, np.inf)

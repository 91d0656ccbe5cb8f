"""An output beside the expected one: how large its errors are, and where they lie."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ..core.recording import Array
from .blocks import Block, Floats, Mask, blocks, finite_values
from .fills import counted_elements, find_fills
from .scale import scale_of

_MAP_ROWS, _MAP_COLUMNS = 32, 64

Index = tuple[int, ...]


@dataclass(frozen=True)
class Chunk:
    """The values of one block in float64, set to zero where either side is not finite."""

    block: Block
    actual: Floats
    expected: Floats
    misplaced: Mask  # a NaN or infinity that the other side does not have
    error: Floats
    size: Floats  # what an error is relative to: the element's magnitude, plus its scale

    def index(self, flat: int) -> Index:
        """Where one of the chunk's elements is in the whole output."""
        within = np.unravel_index(flat, self.error.shape)
        return tuple(cut.start + int(i) for cut, i in zip(self.block, within, strict=True))


# Gives three arrays: whether each element is wrong, how bad it is, and the limit on its error.
# Where the limit is above zero, the badness is the error's share of it.
Rule = Callable[[Chunk], tuple[Mask, Floats, Floats]]


@dataclass(frozen=True)
class Element:
    index: Index = ()
    badness: float = -1.0
    error: float = 0.0
    limit: float = 0.0


@dataclass(frozen=True)
class Errors:
    max_abs: float
    max_scaled: float
    differing: int
    worst: Element
    first_misplaced: Index | None
    error_map: tuple[str, ...]


class Pair:
    def __init__(self, actual: Array, expected: Array) -> None:
        self.actual, self.expected = np.atleast_1d(actual, expected)
        self.counted = counted_elements(self.actual, self.expected)
        self.fills = find_fills(self.expected, self.counted)
        self.scale = scale_of(self.expected, self.counted, self.fills)

    def chunks(self) -> Iterator[Chunk]:
        for block in blocks(self.expected):
            got, wanted, finite = finite_values(self.actual, self.expected, block)
            misplaced = ~finite & unequal(self.actual[block], self.expected[block])
            size = np.minimum(np.abs(wanted) + self.scale(block), np.finfo(float).max)
            yield Chunk(block, got, wanted, misplaced, np.abs(got - wanted), size)

    def errors(self, rule: Rule) -> Errors:
        largest, differing, worst, misplaced = np.zeros(2), 0, Element(), None
        error_map = _ErrorMap(self.expected.shape)
        for chunk in self.chunks():
            wrong, badness, limit = rule(chunk)
            largest = np.maximum(largest, [chunk.error.max(), ratio(chunk.error, chunk.size).max()])
            at = int(badness.argmax())
            if not badness.flat[at] <= worst.badness:
                figures = (float(values.flat[at]) for values in (badness, chunk.error, limit))
                worst = Element(chunk.index(at), *figures)
            if misplaced is None and chunk.misplaced.any():
                misplaced = chunk.index(int(chunk.misplaced.argmax()))
            if wrong.any():
                differing += int(wrong.sum())
                error_map.add(chunk.block, np.where(wrong, np.where(limit > 0, badness, np.inf), 0))
        max_abs, max_scaled = largest.tolist()
        return Errors(max_abs, max_scaled, differing, worst, misplaced, error_map.rows())


def unequal(actual: Array, expected: Array) -> Mask:
    """As `!=`, except that NaN equals NaN."""
    differing: Mask = (actual != expected) & ((actual == actual) | (expected == expected))
    return differing


def ratio(error: Floats, size: Floats) -> Floats:
    return np.where(error == 0, 0.0, error / size)


class _ErrorMap:
    """A thumbnail of the last two axes longer than 1. Each pixel shows its worst error, 0 to 9."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        axes = [axis for axis, length in enumerate(shape) if length > 1][-2:]
        most = zip(axes, (_MAP_ROWS, _MAP_COLUMNS)[2 - len(axes) :], strict=True)
        self._steps = {axis: math.ceil(shape[axis] / pixels) for axis, pixels in most}
        self._worst = np.zeros([math.ceil(shape[axis] / self._steps[axis]) for axis in axes])

    def add(self, block: Block, shares: Floats) -> None:
        plane = shares.max(axis=tuple(a for a in range(shares.ndim) if a not in self._steps))
        pixels = (
            (block[axis].start + np.arange(shares.shape[axis])) // step
            for axis, step in self._steps.items()
        )
        np.maximum.at(self._worst, np.ix_(*pixels), plane)

    def rows(self) -> tuple[str, ...]:
        plane = np.atleast_2d(self._worst)
        levels = np.where(plane > 1, np.clip(np.ceil(2 * np.log10(plane)), 1, 9), 0).astype(int)
        return tuple("".join(map(str, row)) for row in levels)

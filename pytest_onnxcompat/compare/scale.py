"""How large an output's numbers are, so that a tolerance can be relative to that."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from ..core.recording import Array
from .blocks import Block, Floats, Mask, blocks
from .fills import FEW_VALUES, Fills

Scale = Callable[[Block], Floats]  # gives the scales of a block's elements, or one for them all

# Slices along an axis form a group of their own where the next larger slice is this much larger.
GROUP_GAP = 8
# A group may be mere cancellation noise, so its scale is at least this share of the overall one.
_GROUP_FLOOR = 1e-2
_FLOOR_FOR_FEW = 1e-1  # the same, for a group with so few values that they may be small by chance
# Leaving out doubtful fills lowers the scale no further than this, the usual size of scores.
_FLOOR_IF_UNCERTAIN = 1.0


def scale_of(expected: Array, counted: Mask, fills: Fills | None) -> Scale:
    """Each element's scale. Leaving out fills can only lower it."""
    with_fills = _grouped_rms(expected, counted)
    if fills is None:
        return with_fills
    without_fills = _grouped_rms(expected, fills.others)
    floor = max(fills.spread, 0.0 if fills.is_certain else _FLOOR_IF_UNCERTAIN)
    return lambda block: np.minimum(with_fills(block), np.maximum(without_fills(block), floor))


def rms(values: Array, counted: Mask) -> float:
    largest = squares = 0.0  # the squares are relative to the largest so far, lest they overflow
    for block in blocks(values):
        sizes = np.abs(values[block][counted[block]].astype(np.float64))
        if peak := max(largest, float(sizes.max(initial=0))):
            squares = squares * (largest / peak) ** 2 + float(np.square(sizes / peak).sum())
            largest = peak
    return largest * math.sqrt(squares / np.count_nonzero(counted)) if largest else 0.0


def _grouped_rms(expected: Array, counted: Mask) -> Scale:
    """The rms of the counted elements, or of an element's own group of much smaller slices.

    In a detector's rows of [x, y, width, height, score], the scores thus get a scale of their own.
    """
    # A copy of the whole output, and so in the narrowest type that holds the magnitudes.
    width = expected.itemsize
    for_integers = f"u{width}" if width < 4 else f"f{min(width, 8)}"
    is_float = "float" in expected.dtype.name
    sizes: Array = np.empty(expected.shape, expected.dtype if is_float else for_integers)
    for block in blocks(expected):
        sizes[block] = np.where(counted[block], np.abs(expected[block].astype(np.float64)), 0)
    overall = rms(sizes, counted)
    axes = [axis for axis, length in enumerate(sizes.shape) if length > 1 and overall]
    by_axis = [scale for axis in axes if (scale := _groups_along(axis, sizes, counted, overall))]
    return lambda block: reduce(np.minimum, [s(block) for s in by_axis], np.asarray(overall))


def _groups_along(axis: int, sizes: Array, counted: Mask, overall: float) -> Scale | None:
    """Group the slices along an axis by their peaks. The group of the largest gets infinity."""
    across = tuple(other for other, n in enumerate(sizes.shape) if other != axis and n > 1)
    peaks = sizes.max(axis=across, keepdims=True) if across else sizes  # saves a copy
    tops = before_gaps(peaks)
    if not tops:
        return None
    peaks, scales, bottom = np.broadcast_to(peaks, sizes.shape), [math.inf], 0.0
    members = np.empty_like(counted)
    for top in tops:
        nonzero = 0
        for block in blocks(sizes):
            peak = peaks[block].astype(np.float64)
            members[block] = counted[block] & (bottom < peak) & (peak <= top)
            nonzero += int(np.count_nonzero(sizes[block][members[block]]))
        is_few = nonzero < FEW_VALUES
        floor = overall * (_FLOOR_FOR_FEW if is_few else _GROUP_FLOOR)
        scale = max(rms(sizes, members), floor)
        # Groups of few values join the next one, and take its scale.
        joined = sum(earlier > bottom for earlier in tops[: len(scales) - 1])
        scales[len(scales) - joined :] = [scale] * (joined + 1)
        bottom = bottom if is_few else top
    bounds, by_group = np.array([0, *tops]), np.array([*scales, math.inf])
    return lambda block: by_group[np.searchsorted(bounds, peaks[block].astype(np.float64))]


def before_gaps(peaks: Array) -> list[float]:
    """The largest peak of each group but the last: [2, 30] for the peaks 1, 2, 30 and 900."""
    rising, tops = np.sort(peaks, axis=None), []
    for block in blocks(rising[1:]):
        lower, upper = rising[:-1][block].astype(np.float64), rising[1:][block].astype(np.float64)
        tops += lower[(lower > 0) & (upper / GROUP_GAP >= lower)].tolist()
    return tops

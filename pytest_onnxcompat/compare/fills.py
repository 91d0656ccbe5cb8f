"""Recognising mask fills: values such as -1e9 that only say "masked", as in attention scores.

A tolerance is relative to an output's scale, so a fill that counted in it would hide errors.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from ..core.recording import Array
from .blocks import Floats, Mask, blocks, finite_values

FEW_VALUES = 4  # fewer than this may be small, or alike, by chance

# From which magnitude a value is taken for a fill. The more other evidence, the lower the bar.
_CUSTOMARY_FILL = 1e4  # the least that people commonly mask with
FILL_BY_SIZE = 0.9 * _CUSTOMARY_FILL  # with room for the scores that it was added to
_FILL_BY_GAP = 1e3  # where it is also ten times as large as all smaller values
_FILL_BY_CLUSTER = 10  # see `find_fills`. A smaller fill would hide nothing from a softmax

_HUGE_GAP = 30  # how many times larger than all else a fill must be, if it is not exactly equal
# Neighbours within the first ratio form a cluster. A fill's cluster spans at most the second.
_CLUSTER_STEP, _CLUSTER_WIDTH = 1.25, 3
_MOST_CLUSTERS = 4  # masks that are added up make several, but more than this are a heavy tail
# The ratio from a cluster to the next smaller value: if it is negative and recurs, and if not.
_MASK_GAP, _OUTLIER_GAP = 2, 8
_NOISE = 1e-6  # the share of a value that its cancellation leaves behind


@dataclass(frozen=True)
class Fills:
    others: Mask  # the counted elements that are not fills
    spread: float  # of the fills: an added mask keeps the spread of the values under it
    is_certain: bool  # if not, the "fills" may be a saturation or a peak, and the rest its noise


def counted_elements(actual: Array, expected: Array) -> Mask:
    """The elements that are finite on both sides, less the huge ones on which both agree."""
    counted = np.empty(expected.shape, bool)
    least_huge, largest_other = math.inf, -1.0
    for block in blocks(expected):
        got, wanted, finite = finite_values(actual, expected, block)
        size = np.abs(wanted)
        # A mask that is added rather than filled in leaves values around it, with their rounding.
        huge = (size >= FILL_BY_SIZE) & (np.abs(got - wanted) <= 1e-6 * size)
        counted[block] = finite & ~huge
        least_huge = min(least_huge, float(size[huge].min(initial=math.inf)))
        largest_other = max(largest_other, float(size[~huge].max(initial=-1)))
    if not 0 <= largest_other * _HUGE_GAP < least_huge:
        for block in blocks(expected):
            got, wanted, finite = finite_values(actual, expected, block)
            counted[block] = finite & ~((np.abs(wanted) >= _CUSTOMARY_FILL) & (got == wanted))
    return counted


def find_fills(expected: Array, counted: Mask) -> Fills | None:
    """Find smaller fills too, such as -100: they lie in narrow clusters, far from all else."""
    if "float" not in expected.dtype.name:
        return None
    below, spread_below = _least_fill(expected, counted, -1)
    above, spread_above = _least_fill(expected, counted, 1)
    if below == above == math.inf:
        return None
    others, nonzero, highest = np.empty_like(counted), 0, 0.0
    for block in blocks(expected):
        values = expected[block].astype(np.float64)
        kept = others[block] = counted[block] & (-below < values) & (values < above)
        nonzero += int(np.count_nonzero(values[kept]))
        highest = max(highest, float(values[kept].max(initial=0)))
    # Neither a saturation nor a peak has sizeable values on the other side of zero.
    is_certain = above == math.inf and nonzero >= FEW_VALUES and highest > _NOISE * below
    return Fills(others, max(spread_below, spread_above), is_certain)


def without_distant_fills(sizes: Floats) -> Floats:
    """A quick test that is good enough for a mean: of [0.5, 2, 5000], it keeps [0.5, 2]."""
    small, large = sizes[sizes < _FILL_BY_GAP], sizes[sizes >= _FILL_BY_GAP]
    return small if len(small) and large.min(initial=math.inf) > 10 * small.max() else sizes


def _large_magnitudes(expected: Array, counted: Mask, sign: int) -> Array:
    """The sorted magnitudes of one sign that are large enough to be a fill, or to be near one."""
    found, count = np.empty(expected.size, expected.dtype), 0
    for block in blocks(expected):
        values = sign * expected[block].astype(np.float64)
        values = values[counted[block] & (values >= _FILL_BY_CLUSTER / _OUTLIER_GAP)]
        found[count : count + len(values)] = values
        count += len(values)
    found[:count].sort()
    return found[:count]


def _least_fill(expected: Array, counted: Mask, sign: int) -> tuple[float, float]:
    """The least magnitude of the fills of one sign (infinite if none), and their spread."""
    sizes = _large_magnitudes(expected, counted, sign)
    found, spread, end = (math.inf, 0.0), 0.0, len(sizes)
    for _ in range(_MOST_CLUSTERS):
        if not end or sizes[end - 1] < _FILL_BY_CLUSTER:
            break
        start = end - 1
        while (lower := bisect_left(sizes, sizes[start] / _CLUSTER_STEP, hi=start)) < start:
            start = lower
        cluster, count = sizes[start:end], end - start
        if cluster[-1] / _CLUSTER_WIDTH > cluster[0]:
            break
        spread = max(spread, float(cluster[3 * count // 4] - cluster[count // 4]) / 2)
        recurs = count >= FEW_VALUES or (count > 1 and cluster[0] == cluster[-1])
        gap = _MASK_GAP if sign < 0 and recurs else _OUTLIER_GAP
        if not start or sizes[start - 1] <= cluster[0] / gap:
            found = float(cluster[0]), spread
        end = start
    return found

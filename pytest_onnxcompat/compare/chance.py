"""Elements that are small by chance, and so must not be held to a scale of their own.

In a batch of one, each feature is a slice of one element, and of many features some are tiny. They
are as far off as their neighbours, since they are sums of terms as large. The score beside a box
is small for a reason, which shows in that it is a fair part of its row, and small on every input.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..core.recording import Array
from .blocks import Mask, blocks
from .fills import FEW_VALUES
from .pair import Pair
from .scale import GROUP_GAP, before_gaps

_FAIR_PART = 1 / 16  # of an output's values. A score beside a box is a fifth
_AS_FAR = 2  # times the largest error among the values that are not small


def without_usual_errors(pair: Pair, factor: float) -> Array | None:
    """The output, less those errors of stray small values that the other values have too."""
    if (strays := _strays(pair, _FAIR_PART * pair.expected.size)) is None:
        return None
    usual = max(chunk.error[~strays[chunk.block]].max(initial=0) for chunk in pair.chunks())
    return _cleared(pair, strays, min(_AS_FAR * usual, factor * _whole_scale(pair)))


def without_chance_errors(pair: Pair, factor: float, others: Iterable[Array]) -> Array | None:
    """The output, less the errors that the whole scale allows in values that are large elsewhere.

    `others` are the same output for other inputs, and may differ in the size of the batch.
    """
    if (strays := _strays(pair, FEW_VALUES)) is None:
        return None
    shape, scale, is_large = pair.expected.shape, _whole_scale(pair), np.zeros_like(strays)
    for other in (np.atleast_1d(other) for other in others):
        if other.ndim == len(shape) and other.shape[np.argmax(shape)] == max(shape):
            resized = tuple(axis for axis, n in enumerate(shape) if n != other.shape[axis])
            is_large |= (np.abs(other) >= scale / GROUP_GAP).any(resized, keepdims=True)
    return _cleared(pair, strays & is_large, factor * scale)


def _strays(pair: Pair, few: float) -> Mask | None:
    """The elements of those groups of small slices that have under `few` values."""
    shape = pair.expected.shape
    if pair.expected.size >= FEW_VALUES * max(shape):  # so many are not all small by chance
        return None
    across = tuple(axis for axis in range(len(shape)) if axis != np.argmax(shape))
    peaks = np.abs(pair.expected).max(across, keepdims=True, where=pair.counted, initial=0)
    strays, tops = np.zeros(shape, bool), before_gaps(peaks)
    for bottom, top in zip([0, *tops], tops, strict=False):
        if np.count_nonzero(group := pair.counted & (bottom < peaks) & (peaks <= top)) < few:
            strays |= group
    return strays if strays.any() else None


def _whole_scale(pair: Pair) -> float:
    return max(float(np.max(pair.scale(block))) for block in blocks(pair.expected))


def _cleared(pair: Pair, where: Mask, limit: float) -> Array:
    cleared = pair.actual.copy()
    for chunk in pair.chunks():
        is_allowed = where[chunk.block] & (chunk.error <= limit)
        np.copyto(cleared[chunk.block], pair.expected[chunk.block], where=is_allowed)
    return cleared

"""Walking arrays in small blocks, so that no float64 copy of a whole output is ever made."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ..core.recording import Array

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Block = tuple[slice, ...]  # an index into an array, with one slice for each axis

BLOCK_ELEMENTS = 1 << 15  # a dozen temporaries of this size still fit a processor's cache


def blocks(array: Array, weight: int = 1) -> Iterator[Block]:
    """The array's blocks in row-major order. Each element counts as `weight` towards their size."""
    if not array.size:
        return
    room, cuts = max(BLOCK_ELEMENTS // weight, 1), []
    for length in reversed(array.shape):
        cuts.append([slice(start, start + room) for start in range(0, length, room)])
        room = max(room // length, 1)
    yield from itertools.product(*reversed(cuts))


def finite_values(actual: Array, expected: Array, block: Block) -> tuple[Floats, Floats, Mask]:
    """Both blocks in float64, zeroed where either is not finite, and the mask of the rest."""
    got, wanted = actual[block].astype(np.float64), expected[block].astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(wanted)
    got[~finite] = wanted[~finite] = 0
    return got, wanted, finite

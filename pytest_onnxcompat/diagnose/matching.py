"""Finding the equal of a tensor among thousands, without comparing it with each of them."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np

from ..compare.outputs import default_factor, is_float
from ..core.recording import Array
from .runner import deviation

_SAMPLE = 64  # elements that are compared before a whole tensor is
_NEAREST = 16  # tensors that are compared with one that is looked up
_FAR = 1e3  # beyond the arcsinh of any finite number


@dataclass(frozen=True, eq=False)
class Tensor:
    array: Array

    @cached_property
    def sample(self) -> Array:
        return self.array.ravel()[:: max(1, self.array.size // _SAMPLE)].astype(np.float64)

    @cached_property
    def peak(self) -> float:
        sizes = np.abs(self.array.astype(np.float64))
        return float(sizes.max(initial=0, where=np.isfinite(sizes)))

    @cached_property
    def projection(self) -> float:
        """The tensor along a random direction: rounding hardly moves this, and other changes do."""
        # Compressed, or a mask's fill would outweigh all other elements.
        elements = np.arcsinh(self.array.ravel().astype(np.float64))
        np.nan_to_num(elements, copy=False, nan=2 * _FAR, posinf=_FAR, neginf=-_FAR)
        return float(elements @ _direction(elements.size))

    @cached_property
    def is_distinctive(self) -> bool:
        """False for masks, indices and constants, which can come out right from a wrong input."""
        return is_float(self.array) and len(np.unique(self.sample)) > 2


def values_match(theirs: Tensor, torchs: Tensor, threshold: float) -> bool:
    """Whether a graph's value is eager torch's, up to a reshape and `threshold` tolerances."""
    actual, wanted = theirs.array, torchs.array
    if actual.size != wanted.size:
        return False
    if is_float(actual) and is_float(wanted):
        # A quick rejection by the samples: no element's tolerance is wider than the largest one's.
        factor = max(default_factor(actual), default_factor(wanted))
        if (np.abs(theirs.sample - torchs.sample) > 3 * threshold * factor * torchs.peak).any():
            return False
        # A graph may have been converted to half precision since its export.
        if actual.itemsize == 2:
            wanted = wanted.astype(actual.dtype)
            if (np.isfinite(wanted) != np.isfinite(torchs.array)).any():
                return False
    return deviation(actual.reshape(wanted.shape), wanted) <= threshold


def neighbour_search(
    of_size: Callable[[int], Iterable[Tensor]], check_clock: Callable[[], None]
) -> Callable[[Tensor], list[Tensor]]:
    """Gives a function that finds the few tensors with the nearest `projection` to a given one."""

    @cache
    def in_order(size: int) -> list[Tensor]:
        distinct = {}  # copies of one value would crowd out its neighbours
        for tensor in of_size(size):
            check_clock()
            distinct[tensor.projection, tensor.array.dtype.name] = tensor
        return [distinct[key] for key in sorted(distinct)]

    def nearest(tensor: Tensor) -> list[Tensor]:
        check_clock()
        row, wanted = in_order(tensor.array.size), tensor.projection
        at = bisect.bisect(row, wanted, key=lambda other: other.projection)
        around = row[max(0, at - _NEAREST) : at + _NEAREST]
        return sorted(around, key=lambda other: abs(other.projection - wanted))[:_NEAREST]

    return nearest


@lru_cache(maxsize=4)
def _direction(size: int) -> Array:
    return np.random.default_rng(0).uniform(-1, 1, size)

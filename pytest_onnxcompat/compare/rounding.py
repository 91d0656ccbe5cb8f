"""The float64 second opinion: whether rounding explains each element that is over the limit.

It does where eager torch, in that place, is about as far from its float64 result as the backend.
In one run it may be nearly exact by luck, so a live model is also run with other roundings.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ..core.recording import Array, Arrays
from .blocks import Floats, blocks
from .pair import Chunk, Pair, ratio

OTHER_ROUNDINGS = 8  # the most runs that are made to see how far a result scatters
_TRUSTED_EAGER_ERROR = 1e-2  # beyond this, eager and float64 are not the same function
# How much further from float64 a backend may be than eager torch is at its worst, and than it is
# in the same place. The latter is higher, since in any one place eager torch may just be lucky.
_OVERALL_RATIO, _LOCAL_RATIO = 10, 100
_QUANTILE = 0.25  # a row or column has the noise that three in four of its elements reach
_SCATTER_RATIO = 10  # how many times its own scatter an element may be off
_HOPELESS = 100  # times that, at which no further run will help


class Exact(dict[str, Array]):
    """A live model's results in float64, with the means to see how far float32 scatters.

    Each of the `changes` says how eager torch's error moved in one more run with other roundings.
    """

    def __init__(self, results: Arrays, changes: Iterator[Arrays]) -> None:
        super().__init__(results)
        self._changes, self._largest = changes, dict[str, Array]()

    def scatters(self, name: str) -> Iterator[Array]:
        """By element, the largest change so far. Asking for the next one costs two runs."""
        if name in self._largest:
            yield self._largest[name]
        for changes in self._changes:
            self._largest |= {n: np.fmax(x, self._largest.get(n, 0)) for n, x in changes.items()}
            if name in changes:
                yield self._largest[name]


@dataclass(frozen=True)
class Opinion:
    eager_error: float  # the largest scaled error against float64, as is the backend's
    backend_error: float
    is_rounding: bool

    @property
    def is_trusted(self) -> bool:
        return self.eager_error <= _TRUSTED_EAGER_ERROR


def second_opinion(pair: Pair, exact: Array, limit_of: Callable[[Chunk], Floats]) -> Opinion:
    # The noise is kept as its logarithm, for which the narrowest float will do.
    largest, noise = np.zeros(2), np.empty(exact.shape, np.float16)
    for chunk in pair.chunks():
        eager, backend = _errors(pair, chunk, exact)
        largest = np.maximum(largest, [eager.max(), backend.max()])
        # Zeros and constants say nothing about noise. It is taken relative to the value itself,
        # because that is how the small probabilities of a softmax show it.
        shows_noise = (chunk.expected != 0) & ((eager > 0) | (backend > 0))
        noise[chunk.block] = np.where(
            shows_noise, np.log(eager * chunk.size / np.abs(chunk.expected)), np.nan
        )
    eager_error, backend_error = largest.tolist()
    if not backend_error <= _OVERALL_RATIO * eager_error:
        return Opinion(eager_error, backend_error, False)
    lines = [_noise_along(axis, noise) for axis, length in enumerate(exact.shape) if length > 1]

    def is_explained(chunk: Chunk) -> bool:
        nearby, backend = _errors(pair, chunk, exact)
        for line in lines:
            nearby = np.fmax(nearby, np.exp(line[chunk.block].astype(np.float64)))
        return bool(((chunk.error <= limit_of(chunk)) | (backend <= _LOCAL_RATIO * nearby)).all())

    return Opinion(eager_error, backend_error, all(map(is_explained, pair.chunks())))


def is_within_scatter(
    pair: Pair,
    scatters: Iterator[Array],
    limit_of: Callable[[Chunk], Floats],
    times: float = _SCATTER_RATIO,
) -> bool:
    """Whether other roundings move eager torch about as far, in each element over the limit."""
    largest = max(chunk.error.max() for chunk in pair.chunks())
    for scatter in scatters:
        # An error of a few steps of the type is often exactly the same, so the usual one counts.
        usual, worst = np.median(scatter), 0.0
        for chunk in pair.chunks():
            ratios = ratio(chunk.error, np.fmax(scatter[chunk.block], usual))
            worst = max(worst, ratios[chunk.error > limit_of(chunk)].max(initial=0))
        if worst <= times:
            return True
        if 0 < _HOPELESS * times * scatter.max() < largest:
            break
    return False


def _errors(pair: Pair, chunk: Chunk, exact: Array) -> tuple[Floats, Floats]:
    """The scaled errors of eager torch and of the backend, against the float64 result."""
    # Mask fills may follow the dtype (finfo.min), and are equal on both sides anyway.
    is_judged = pair.counted[chunk.block] | (chunk.error > 0)
    truth = np.where(is_judged, exact[chunk.block].astype(np.float64), chunk.expected)
    eager, backend = np.abs(chunk.expected - truth), np.abs(chunk.actual - truth)
    return ratio(eager, chunk.size), ratio(backend, chunk.size)


def _noise_along(axis: int, noise: Array) -> Array:
    """For each element, the noise along `axis` through it. NaN unless two elements show any."""
    typical = np.empty((*noise.shape[:axis], 1, *noise.shape[axis + 1 :]), noise.dtype)
    for block in blocks(typical, weight=noise.shape[axis]):
        lines = np.sort(noise[(*block[:axis], slice(None), *block[axis + 1 :])], axis)  # NaN last
        known = np.sum(lines == lines, axis, keepdims=True)
        rank = (np.maximum(known - 1, 0) * _QUANTILE).astype(np.intp)
        typical[block] = np.where(known > 1, np.take_along_axis(lines, rank, axis), np.nan)
    return np.broadcast_to(typical, noise.shape)

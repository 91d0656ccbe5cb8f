"""Timing a call that is repeated, in the same way for an engine and for eager torch."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from time import perf_counter

from .result import Latency

_WARMING_SECONDS = 0.1
# Pairs of calls and seconds. Sampling ends once both of either pair are reached.
_ENOUGH = ((10, 0.5), (3, 5.0))


def sample(call: Callable[[], object], before: Callable[[], object] = tuple) -> list[float]:
    """The seconds that each call took, after calls that warm up and do not count.

    `before` precedes each call, and is not timed.
    """

    def timed() -> float:
        before()
        started = perf_counter()
        call()
        return perf_counter() - started

    warm_at = perf_counter() + _WARMING_SECONDS
    timed()
    while perf_counter() < warm_at:
        timed()
    samples: list[float] = []
    start = perf_counter()
    while not any(len(samples) >= n and perf_counter() - start >= least for n, least in _ENOUGH):
        samples.append(timed())
    return samples


def longest_sampling(seconds_per_call: float) -> float:
    calls, seconds = _ENOUGH[-1]
    return _WARMING_SECONDS + seconds + (1 + calls) * seconds_per_call


def latency_of(samples: Sequence[float]) -> Latency:
    lower, median, upper = statistics.quantiles(samples, n=4, method="inclusive")
    p95 = sorted(samples)[math.ceil(0.95 * len(samples)) - 1]
    return Latency(median, p95, noise=upper - lower)

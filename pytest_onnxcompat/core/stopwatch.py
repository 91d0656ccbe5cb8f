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


def sample(call: Callable[[], object]) -> list[float]:
    """The seconds that each call took, after calls that warm up and do not count."""
    warm_at = perf_counter() + _WARMING_SECONDS
    call()
    while perf_counter() < warm_at:
        call()
    samples: list[float] = []
    spent = 0.0
    while not any(len(samples) >= calls and spent >= seconds for calls, seconds in _ENOUGH):
        started = perf_counter()
        call()
        samples.append(perf_counter() - started)
        spent += samples[-1]
    return samples


def longest_sampling(seconds_per_call: float) -> float:
    calls, seconds = _ENOUGH[-1]
    return _WARMING_SECONDS + seconds + (1 + calls) * seconds_per_call


def latency_of(samples: Sequence[float]) -> Latency:
    lower, median, upper = statistics.quantiles(samples, n=4, method="inclusive")
    p95 = sorted(samples)[math.ceil(0.95 * len(samples)) - 1]
    return Latency(median, p95, noise=upper - lower)

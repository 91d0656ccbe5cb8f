"""Values for one input that may make a decision point go the other way."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from dataclasses import replace

import numpy as np

from ...core.recording import Array
from ..domains.integers import Integers
from ..domains.kinds import Complex, Floats, Mask, row_axis
from ..observe.observation import DecisionPoint, Kind
from ..search import Search, Trial

_SECANT_STEPS = 4
_SEED = "fork"  # part of the seed of the random candidates, so changing it changes the probes
# Yields values for one input, and is sent the margin that each of them gave.
_Candidates = Generator[Array | None, float | None, None]


def guided(search: Search, point: DecisionPoint, start: Trial, name: str) -> _Candidates:
    """Scale or shift the values towards what the comparison was against."""
    tensor, before = start.tensors[name], start.seen.decisions[point]
    domain, margin, against = search.domains[name], before.margin, before.against
    if not isinstance(domain, Floats | Integers) or margin is None or against is None:
        return
    if not math.isfinite(margin + against):
        return
    values = tensor.astype(float)
    own, size = margin + against, float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0
    if own and against:
        stretch = against / own * (0.8 if abs(own) > abs(against) else 1.25) - 1
        yield from _secant(lambda t: domain.conformed(values * (1 + t)), margin, against, stretch)
    shift = -1.25 * margin or size / 10
    yield from _secant(lambda t: domain.conformed(values + t), margin, against, shift)
    planted = values.copy()
    planted.flat[values.size // 2] = against
    for candidate in (planted, *(np.full_like(values, against + by) for by in (0, 1, -1))):
        yield domain.conformed(candidate)
    # A model may map ids beyond its table back into it.
    if isinstance(domain, Integers) and against >= domain.whole_range()[1]:
        unbounded = replace(domain, context=replace(domain.context, lookups=()))
        yield unbounded.planted([int(against), int(against) + 1, 2 * int(against) + 1])


def _secant(
    moved: Callable[[float], Array | None], margin: float, against: float, step: float
) -> _Candidates:
    """The secant method, for a `step` at which the margin has the other sign."""
    # Aim far enough past the threshold to be safe from rounding, but not past a second one.
    goal, last = -math.copysign(min(abs(margin), abs(against) or math.inf) / 4, margin), 0.0
    for _ in range(_SECANT_STEPS):
        now = yield moved(step)
        if now is None or now == margin or not math.isfinite(now):
            return
        step, last, margin = step - (now - goal) * (step - last) / (now - margin), step, now


def unguided(search: Search, point: DecisionPoint, start: Trial, name: str) -> _Candidates:
    """Values that often change a decision: another input's, extremes, and random ones."""
    tensor, before, kind = start.tensors[name], start.seen.decisions[point], point.kind
    if isinstance(domain := search.domains[name], Complex):
        return
    values = tensor.astype(float)
    for other in sorted(before.inputs - {name}) if kind is Kind.BRANCH else ():
        equal = start.tensors[other]  # the question may be whether the two are equal
        if (equal.shape, equal.dtype) == (tensor.shape, tensor.dtype):
            yield domain.conformed(equal)
    if isinstance(domain, Mask):
        ones = np.ones(tensor.shape, bool)
        yield domain.of(ones)
        draw = replace(search.draws(_SEED, name)[name], shape=tuple(tensor.shape))
        if tensor.size > 1:
            yield domain.padded(draw, on_left=True)
        if kind is not Kind.LIMIT:  # a model that asks whether a mask is empty expects one
            yield domain.of(ones.cumsum(row_axis(tensor.shape)) == 1)
            yield domain.of(~ones)
    elif isinstance(domain, Integers):
        low, high = domain.whole_range()
        sought = sorted(start.seen.sought.get(name, ()))
        for value in dict.fromkeys([*sought, low, high, (low + high) // 2, high - 1, low + 1]):
            yield domain.conformed(np.full_like(values, value))
    else:
        for factor in (0, -1, 1e-3, 1e3, -1e3):
            yield domain.conformed(values * factor)
        for changed in (np.abs(values), -np.abs(values), values + 1, values - 1):
            yield domain.conformed(changed)
    for number in range(8 if tensor.shape == domain.example.shape else 0):
        draw = search.draws(_SEED, name, number)[name]
        if isinstance(domain, Integers):
            low, high = domain.whole_range()
            yield domain.between(draw, low, max(low, high - number % 2), has_ends=False)
        else:
            yield domain.like_example(draw)

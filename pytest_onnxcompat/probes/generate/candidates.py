"""Values for one input that may make a decision point go the other way."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from dataclasses import replace

import torch

from ..domains.integers import Integers
from ..domains.kinds import Floats, Mask, row_axis
from ..observe.observation import DecisionPoint, Kind
from ..search import Search, Trial

_SECANT_STEPS = 4
_SEED = "fork"  # part of the seed of the random candidates, so changing it changes the probes
# Yields values for one input, and is sent the margin that each of them gave.
_Candidates = Generator[torch.Tensor | None, float | None, None]


def guided(search: Search, point: DecisionPoint, start: Trial, name: str) -> _Candidates:
    """Scale or shift the values towards what the comparison was against."""
    tensor, before = start.tensors[name], start.seen.decisions[point]
    domain, margin, against = search.domains[name], before.margin, before.against
    if not isinstance(domain, Floats | Integers) or margin is None or against is None:
        return
    if not math.isfinite(margin + against):
        return
    values = tensor.cpu().double()
    own, size = margin + against, float(values.abs().nan_to_num(0, 0, 0).max()) or 1.0
    if own and against:
        stretch = against / own * (0.8 if abs(own) > abs(against) else 1.25) - 1
        yield from _secant(lambda t: domain.conformed(values * (1 + t)), margin, against, stretch)
    shift = -1.25 * margin or size / 10
    yield from _secant(lambda t: domain.conformed(values + t), margin, against, shift)
    planted = values.clone()
    planted.view(-1)[values.numel() // 2] = against
    for candidate in (planted, *(torch.full_like(values, against + by) for by in (0, 1, -1))):
        yield domain.conformed(candidate)
    # A model may map ids beyond its table back into it. Try those on a CPU only: on a GPU, an index
    # out of range is an error that the process does not recover from.
    if isinstance(domain, Integers) and against >= domain.whole_range()[1] and tensor.is_cpu:
        unbounded = replace(domain, context=replace(domain.context, lookups=()))
        yield unbounded.planted([int(against), int(against) + 1, 2 * int(against) + 1])


def _secant(
    moved: Callable[[float], torch.Tensor | None], margin: float, against: float, step: float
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
    if tensor.is_complex():
        return
    domain, values = search.domains[name], tensor.cpu().double()
    for other in sorted(before.inputs - {name}) if kind is Kind.BRANCH else ():
        equal = start.tensors[other]  # the question may be whether the two are equal
        if (equal.shape, equal.dtype) == (tensor.shape, tensor.dtype):
            yield domain.conformed(equal)
    if isinstance(domain, Mask):
        ones = torch.ones(tensor.shape, dtype=torch.bool)
        yield domain.of(ones)
        draw = replace(search.draws(_SEED, name)[name], shape=tuple(tensor.shape))
        if tensor.numel() > 1:
            yield domain.padded(draw, on_left=True)
        if kind is not Kind.LIMIT:  # a model that asks whether a mask is empty expects one
            yield domain.of(ones.cumsum(row_axis(tensor.shape)) == 1)
            yield domain.of(~ones)
    elif isinstance(domain, Integers):
        low, high = domain.whole_range()
        sought = sorted(start.seen.sought.get(name, ()))
        for value in dict.fromkeys([*sought, low, high, (low + high) // 2, high - 1, low + 1]):
            yield domain.conformed(torch.full_like(values, value))
    else:
        for factor in (0, -1, 1e-3, 1e3, -1e3):
            yield domain.conformed(values * factor)
        for changed in (values.abs(), -values.abs(), values + 1, values - 1):
            yield domain.conformed(changed)
    for number in range(8 if tensor.shape == domain.example.shape else 0):
        draw = search.draws(_SEED, name, number)[name]
        if isinstance(domain, Integers):
            low, high = domain.whole_range()
            yield domain.between(draw, low, max(low, high - number % 2), has_ends=False)
        else:
            yield domain.like_example(draw)

"""Finding the values on which a trace and a graph agree, without comparing each with each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..compare.fills import FILL_BY_SIZE
from ..core.trace import INPUT, SAMPLE, Array, Sample, Step

_AGREE = 2e-4  # a scaled difference. Rounding errors grow to half of it in a deep model
_NEAREST = 8  # on either side of a value, in the order of their projections
_NOT_FINITE = 1e30
_DIRECTION = np.random.default_rng(0).uniform(-1, 1, SAMPLE)


class Cut(NamedTuple):
    """A step, and the value of the graph that is equal to it, perhaps in another shape."""

    step: int
    value: str


def find_cuts(
    steps: Sequence[Step], values: Mapping[str, Sample], among: Sequence[int] | None = None
) -> list[Cut]:
    """`values` are the graph's, in its order. `among` are the steps, or else all distinctive ones.

    Of equal values, the earliest on each side is taken. So a clamp or an epsilon that does nothing
    to this input lies inside the next piece, where its absence shows.
    """
    groups: dict[tuple[str, int], tuple[list[int], list[str]]] = defaultdict(lambda: ([], []))
    for number in among or (at for at, step in enumerate(steps) if is_distinctive(step.sample)):
        groups[steps[number].sample.dtype, steps[number].sample.size][0].append(number)
    for name, sample in values.items():
        if (key := (sample.dtype, sample.size)) in groups:
            groups[key][1].append(name)
    cuts = []
    for (dtype, _), (numbers, names) in groups.items():
        allowed = _AGREE if "float" in dtype else 0
        ours = _rows([steps[number].sample for number in numbers])
        theirs = _rows([values[name] for name in names])
        # A wide margin, or a value could count as new on one side and as a repeat on the other.
        firsts = _earliest_equal(ours, ours, 10 * allowed)
        for row, found in enumerate(_earliest_equal(ours, theirs, allowed) if names else ()):
            is_new = firsts[row] == row and steps[numbers[row]].operator != INPUT
            if is_new and found is not None:
                cuts.append(Cut(numbers[row], names[found]))
    return sorted(cuts)


def agree(one: Sample, other: Sample, tolerance: float = _AGREE) -> bool:
    if (one.dtype, one.size, len(one.values)) != (other.dtype, other.size, len(other.values)):
        return False
    allowed = tolerance if "float" in one.dtype else 0
    return not one.size or bool(_distances(_rows([one]), _rows([other])[None]) <= allowed)


def is_distinctive(sample: Sample) -> bool:
    """False for masks and constants, which may come out equal by chance."""
    return len(set(sample.values[sample.values == sample.values].tolist())) > 2


def is_total(sample: Sample) -> bool:
    """Too few floats to be distinctive, but none of them a round number."""
    return "float" in sample.dtype and sample.size in (1, 2) and bool((sample.values % 1 > 0).all())


def _rows(samples: Sequence[Sample]) -> Array:
    rows = np.array([sample.values for sample in samples], np.float64)
    return np.nan_to_num(rows, nan=2 * _NOT_FINITE).clip(-_NOT_FINITE, 2 * _NOT_FINITE)


def _earliest_equal(rows: Array, among: Array, tolerance: float) -> list[int | None]:
    """For each row, the first of `among` that equals it."""
    # Copies of one value would crowd out its neighbours. These are the first of each.
    projections, firsts = np.unique(_projected(among), return_index=True)
    places = np.searchsorted(projections, _projected(rows))[:, None]
    nearest = firsts[(places + np.arange(-_NEAREST, _NEAREST)).clip(0, len(firsts) - 1)]
    is_equal = _distances(rows, among[nearest]) <= tolerance
    equals = (row[where] for row, where in zip(nearest, is_equal, strict=True))
    return [int(found.min()) if len(found) else None for found in equals]


def _projected(rows: Array) -> Array:
    """Rounding hardly moves this. It is compressed, or a mask's fill would outweigh all else."""
    projections: Array = (np.arcsinh(rows) * _DIRECTION[: rows.shape[1]]).sum(1)
    return projections


def _distances(rows: Array, others: Array) -> Array:
    """The largest scaled difference of each row from each of its own `others`."""
    sizes = np.abs(rows)
    is_counted = sizes < FILL_BY_SIZE
    scales = (sizes * is_counted).sum(1) / np.maximum(is_counted.sum(1), 1)
    limits = sizes + scales[:, None] + np.finfo(float).tiny
    with np.errstate(over="ignore"):
        distances: Array = (np.abs(others - rows[:, None]) / limits[:, None]).max(-1)
    return distances

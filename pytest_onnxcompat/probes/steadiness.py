"""Whether the model's result for a candidate is one that every correct graph must give."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ..compare.outputs import default_factor, is_float
from ..compare.probes import largest_difference, without_absolute_noise
from ..core.recording import Array, Arrays, Case
from .goals import UNSTEADY, Refusal, Why
from .search import Admitted

_JUMP = 1e-2  # a scaled difference beyond this comes from a tie or a threshold, not from rounding
# Up to this difference, rounding cannot explain a backend's error that is so many times as large.
_SLIGHT, _LEEWAY = 1e-3, 100
# The same on an input that is only just steady. Adding in another order has given five times.
_STEADY_LEEWAY = 10
_NEAR_TIES = 0.01  # the share of an output's indices that may be left out as undecided
_FLOAT32, _FLOAT16 = np.zeros(0, np.float32), np.zeros(0, np.float16)
Differences = Mapping[str, float]  # how far perturbing has moved each output


def rounding_allowance(expected: Array) -> float:
    """How far a perturbation may move a float output: a share of the default tolerance."""
    return 0.3 * default_factor(expected)


def differs_beyond_rounding(actual: Array | None, expected: Array) -> bool:
    allowance = rounding_allowance(expected) if is_float(expected) else 0
    return largest_difference(actual, expected) > allowance


def not_finite(case: Case, example: Case) -> Refusal | None:
    """A NaN is how most operators reject an input, and an infinity how they overflow."""
    for test in (np.isnan, np.isinf) if case.origin and case.origin.is_wide else (np.isnan,):
        if _has(case.outputs, test) and not _has(example.outputs, test):
            return Refusal(Why.REJECTED, "the model gives NaN or infinity for it")
    return None


def if_steady(
    case: Case,
    example: Case,
    perturbed: Iterable[Arrays],
    usual: Callable[[], Differences],
    is_coarse: bool,
) -> Admitted | Refusal:
    """`perturbed` has the results of such runs, and `usual` gives the example's differences.

    `is_coarse` says that the graph rounds far more than a perturbation does, as in float16.
    """
    origin = case.origin
    assert origin is not None

    def is_small(output: str, difference: float) -> bool:
        # Near the example only jumps count: there, the run in float64 later excuses rounding.
        expected = case.compared[output]
        limit = rounding_allowance(expected) if origin.is_wide and is_float(expected) else _JUMP
        if difference <= max(limit, rounding_allowance(_FLOAT16) if is_coarse else 0):
            return True
        before = usual().get(output, 0)
        # Where the example itself has ties, the user has chosen to live with them.
        return not origin.is_wide if before > _JUMP else difference <= 3 * before

    for decided, differences in _movements(case, example, perturbed):
        case, largest = decided, max(differences.values(), default=0)
        is_steady = all(is_small(*found) for found in differences.items())
        if not is_steady and (largest > _SLIGHT or not origin.resizes or origin.leaves_range):
            return UNSTEADY
    if all(name in case.undecided and case.undecided[name].all() for name in differences):
        return UNSTEADY
    leeway = _leeway_if_steady(case, differences) if is_steady else _LEEWAY * largest
    return Admitted(replace(case, origin=replace(origin, leeway=leeway)), is_steady)


def usual_differences(example: Case, perturbed: Iterable[Arrays]) -> Differences:
    """How far the perturbed runs together have moved each of the example's outputs."""
    return list(_movements(example, example, perturbed))[-1][1]


def _movements(
    case: Case, example: Case, perturbed: Iterable[Arrays]
) -> Iterator[tuple[Case, Differences]]:
    """After each run, the case without its near ties and how far each output has moved."""
    differences = dict.fromkeys(case.compared, 0.0)
    for outputs in perturbed:
        actual = without_absolute_noise(outputs, case, example)
        for name, expected in case.compared.items():
            difference = largest_difference(actual.get(name), expected)
            if difference and not is_float(expected) and math.isfinite(difference):
                flipped = actual[name] != expected
                difference = 0 if flipped.mean() <= _NEAR_TIES else math.inf
                where = flipped | case.undecided.get(name, False)
                case = replace(case, undecided={**case.undecided, name: where})
            differences[name] = max(differences[name], difference)
        yield case, differences


def _leeway_if_steady(case: Case, differences: Differences) -> float:
    """Zero, unless a far input makes a float32 output so sensitive that the tolerance is tight."""
    if not (case.origin and case.origin.is_wide):
        return 0
    moved = [x for name, x in differences.items() if case.compared[name].dtype == np.float32]
    leeway = _STEADY_LEEWAY * min(max(moved, default=0), rounding_allowance(_FLOAT32))
    return leeway if leeway > default_factor(_FLOAT32) else 0


def _has(outputs: Arrays, test: np.ufunc) -> bool:
    return any(is_float(array) and test(array).any() for array in outputs.values())

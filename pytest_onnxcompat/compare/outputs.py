"""Deciding whether a backend's output is the expected one. NumPy alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.recording import Array, Arrays
from ..core.result import EXAMPLE, Cause, Fault, OnlyRounding, OutputResult, Stage, Symptom
from ..core.text import quoted
from ..core.tolerance import Tolerance, tolerance_for
from .blocks import Floats, Mask, blocks
from .pair import Pair, Part, ratio, unequal
from .rounding import second_opinion
from .scale import rms
from .survey import Index, Survey, survey

# The factor of the default tolerance, and the type's smallest step. docs/tolerances.md has the
# measurements behind the factors.
_FLOAT_TYPES = {
    "float64": (1e-7, 2.0**-1074),
    "float32": (1e-4, 2.0**-149),
    "float16": (1e-2, 2.0**-24),
    "bfloat16": (8e-2, 2.0**-133),
}


@dataclass(frozen=True)
class Comparison:
    results: tuple[OutputResult, ...] = ()
    faults: tuple[Fault, ...] = ()
    only_rounding: tuple[OnlyRounding, ...] = ()
    # False where the expected outputs are in doubt, so that the faults count against no backend.
    is_binding: bool = True
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Finding:
    result: OutputResult
    problem: str | None = None
    hint: str | None = None
    only_rounding: OnlyRounding | None = None
    about: str | None = None  # what is wrong, if not the values
    symptom: Symptom | None = None


def is_float(array: Array) -> bool:
    return array.dtype.name in _FLOAT_TYPES


def default_factor(array: Array) -> float:
    return _FLOAT_TYPES[array.dtype.name][0]


def least_atol(expected: Array) -> float:
    """The absolute part of the default tolerance, where it is tightest."""
    pair = Pair.of(expected, expected)
    scales = (float(np.min(pair.scale.at(block))) for block in blocks(pair.expected))
    return default_factor(expected) * min(scales, default=0.0)


def compare_outputs(
    actual: Arrays,
    expected: Arrays,
    *,
    probe: str = EXAMPLE,
    tolerances: Sequence[Tolerance] = (),
    in_float64: Callable[[], Arrays] = dict,
    types: Mapping[str, str] | None = None,
) -> Comparison:
    """Compare structure, shape, dtype and values. `in_float64` is called only when needed.

    `types` has the float type that an output was computed in, where that is not its own.
    """
    results, faults, only_rounding = [], [], []
    if extra := [name for name in actual if name not in expected]:
        problem = f"unexpected outputs {quoted(extra)}, beside {quoted(expected)}"
        faults.append(Fault(Stage.COMPARE, Cause.MISMATCH, problem, probe))
    for name, wanted in expected.items():
        blank = OutputResult(name, probe, elements=wanted.size)
        with np.errstate(all="ignore"):
            tolerance, coarse = tolerance_for(name, tolerances), (types or {}).get(name)
            found = _compare(blank, actual.get(name), wanted, tolerance, in_float64, coarse)
        results.append(found.result)
        if found.problem:
            fault = Fault(Stage.COMPARE, Cause.MISMATCH, found.problem, probe, name)
            faults.append(replace(fault, about=found.about, hint=found.hint, symptom=found.symptom))
        if found.only_rounding:
            only_rounding.append(found.only_rounding)
    return Comparison(tuple(results), tuple(faults), tuple(only_rounding))


def are_identical(actual: Arrays, expected: Arrays) -> bool:
    return actual.keys() == expected.keys() and all(
        _are_equal(actual[name], array) for name, array in expected.items()
    )


def _are_equal(actual: Array, expected: Array) -> bool:
    return actual.shape == expected.shape and not any(
        np.any(unequal(actual[block], expected[block])) for block in blocks(expected)
    )


def _compare(
    blank: OutputResult,
    actual: Array | None,
    expected: Array,
    tolerance: Tolerance | None,
    in_float64: Callable[[], Arrays],
    coarse: str | None,
) -> _Finding:
    name = blank.name
    if actual is None:
        hint = "if it is left out on purpose, select the outputs to compare with postprocess="
        return _Finding(blank, f"output '{name}' is missing", hint, about="missing")
    if actual.shape != expected.shape:
        shapes = f"got {list(actual.shape)}, expected {list(expected.shape)}"
        return _Finding(blank, f"wrong shape of '{name}': {shapes}", about="shape")
    if _is_text(actual) and _is_text(expected):
        return _compare_text(blank, actual.astype(str), expected.astype(str))
    if actual.dtype != expected.dtype:
        types = f"got {actual.dtype.name}, expected {expected.dtype.name}"
        return _Finding(blank, f"wrong dtype of '{name}': {types}", about="dtype")
    # A tolerance for a whole test is meant for its floats, and must not blur its indices.
    is_counted = tolerance and (tolerance.output or tolerance.min_agreement or tolerance.metric)
    is_exact = not is_float(expected) and not is_counted
    if _are_equal(actual, expected):
        equal = replace(blank, max_abs_error=0.0, max_scaled_error=0.0)
        return _Finding(equal if is_exact else replace(equal, share_of_limit=0.0))
    pair = Pair.of(actual, expected)
    if is_exact:
        return _compare_exactly(blank, pair)
    if tolerance is None:
        return _compare_by_default(blank, pair, in_float64, coarse)
    rtol, atol = tolerance.rtol, tolerance.atol
    if rtol is not None and atol is not None:
        found = _against_limit(blank, pair, lambda part: atol + rtol * np.abs(part.expected))
    else:  # all that can be said of one call is whether its NaNs are in place
        found = _against_limit(blank, pair, lambda part: np.full_like(part.error, np.inf))
        found = replace(found, result=replace(found.result, share_of_limit=None))
    if tolerance.min_cosine is not None and tolerance.axis is None and not found.problem:
        found = _compare_directions(blank, pair, tolerance.min_cosine)
    return found


def _measured(blank: OutputResult, found: Survey) -> OutputResult:
    if found.first_misplaced is not None:
        return blank
    return replace(
        blank,
        max_abs_error=_if_finite(found.max_abs_error),
        max_scaled_error=_if_finite(found.max_scaled_error),
    )


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _is_text(array: Array) -> bool:
    return array.dtype.kind in "OSU"


def _compare_text(blank: OutputResult, actual: Array, expected: Array) -> _Finding:
    differing = np.flatnonzero(actual != expected)
    if not len(differing):
        return _Finding(replace(blank, max_abs_error=0.0, max_scaled_error=0.0))
    result, first = replace(blank, differing=len(differing)), differing[0]
    example = f"got {str(actual.flat[first])!r}, expected {str(expected.flat[first])!r}"
    return _Finding(result, f"{_headline(result)}\n{example}")


def _compare_exactly(blank: OutputResult, pair: Pair) -> _Finding:
    def rule(part: Part) -> tuple[Mask, Floats, Floats]:
        # As they came, since float64 cannot tell large int64 apart.
        wrong = unequal(pair.actual[part.block], pair.expected[part.block])
        return wrong, np.where(wrong, np.maximum(part.error, 1), 0), np.zeros_like(part.error)

    found = survey(pair, rule)
    result = replace(
        _measured(blank, found),
        max_abs_error=found.worst.badness,
        differing=found.differing,
        error_map=found.error_map,
    )
    worst = _describe_element(pair, found.worst.index)
    return _Finding(result, f"{_headline(result)}\n{worst}; these must be equal")


def _against_limit(blank: OutputResult, pair: Pair, limit_of: Callable[[Part], Floats]) -> _Finding:
    def rule(part: Part) -> tuple[Mask, Floats, Floats]:
        limit = limit_of(part)
        shares = np.where(part.misplaced, np.inf, ratio(part.error, limit))
        return part.misplaced | (part.error > limit), shares, limit

    found = survey(pair, rule)
    worst, misplaced = found.worst, found.first_misplaced
    result = replace(
        _measured(blank, found), share_of_limit=_if_finite(worst.badness), differing=found.differing
    )
    if not result.differing:
        return _Finding(result)
    if misplaced:
        verdict = "NaN and infinities must be in the same places"
    else:
        verdict = f"difference {worst.error:.3g}, limit {worst.limit:.3g}"
    return _Finding(
        replace(result, error_map=found.error_map),
        f"{_headline(result)}\n{_describe_element(pair, misplaced or worst.index)}; {verdict}",
        symptom=Symptom.NON_FINITE if misplaced else None,
    )


def _compare_by_default(
    blank: OutputResult, pair: Pair, in_float64: Callable[[], Arrays], coarse: str | None
) -> _Finding:
    own = pair.expected.dtype.name
    factor = max(_FLOAT_TYPES[own][0], _FLOAT_TYPES[coarse or own][0])
    step = _FLOAT_TYPES[own][1]  # what underflows in a coarser type is lost, not rounded

    def limit_of(part: Part) -> Floats:
        return factor * part.size + step

    found = _against_limit(blank, pair, limit_of)
    if (
        not found.problem
        or found.symptom is Symptom.NON_FINITE
        or factor > default_factor(pair.expected)
    ):
        return found
    exact = in_float64().get(blank.name)
    if exact is None or np.atleast_1d(exact).shape != pair.expected.shape:
        return found
    opinion = second_opinion(pair, np.atleast_1d(exact), limit_of)
    if not opinion.is_trusted:
        doubt = (
            f"eager torch is itself {opinion.eager_error:.1g} (scaled) from its float64 result: "
            "the model is random, depends on its dtype or is ill-conditioned"
        )
        return replace(found, problem=f"{found.problem}\n{doubt}")
    if opinion.is_rounding:
        excuse = OnlyRounding(blank.name, blank.probe, opinion.backend_error, opinion.eager_error)
        return _Finding(replace(found.result, error_map=()), only_rounding=excuse)
    return found


def _compare_directions(blank: OutputResult, pair: Pair, min_cosine: float) -> _Finding:
    found = survey(pair, lambda part: (part.error > 0, part.error, np.zeros_like(part.error)))
    directions = [_direction(pair, pair.counted)]
    if pair.fills and pair.fills.is_certain:  # a mask would set the direction by itself
        directions.append(_direction(pair, pair.fills.others))
    cosine, gain = max(directions, key=lambda direction: _distance(*direction))
    # Cosine is blind to a wrong gain, so the length may be off by as much as the direction may.
    result, slack = _measured(blank, found), math.sqrt(2 * (1 - min_cosine))
    if slack:
        result = replace(result, share_of_limit=_if_finite(_distance(cosine, gain) / slack))
    if cosine >= min_cosine and abs(gain - 1) <= slack:
        return _Finding(result)
    return _Finding(
        replace(result, differing=found.differing),
        f"wrong values in '{blank.name}': cosine similarity {cosine:.6g} (limit {min_cosine}), "
        f"ratio of norms {gain:.4g} (limit 1 +- {slack:.2g})\n"
        + _describe_element(pair, found.worst.index),
    )


def _direction(pair: Pair, counted: Mask) -> tuple[float, float]:
    """The cosine, and the ratio of the norms."""
    actual_norm, expected_norm = rms(pair.actual, counted), rms(pair.expected, counted)
    if not (actual_norm and expected_norm):
        return 0.0, math.inf if actual_norm else 0.0
    products = sum(
        ((part.actual / actual_norm) * (part.expected / expected_norm))[counted[part.block]].sum()
        for part in pair.parts()
    )
    return float(products / np.count_nonzero(counted)), actual_norm / expected_norm


def _distance(cosine: float, gain: float) -> float:
    return max(math.sqrt(2 * max(1 - cosine, 0)), abs(gain - 1))


def _headline(result: OutputResult) -> str:
    return f"wrong values in '{result.name}': {result.differing} of {result.elements} differ"


def _describe_element(pair: Pair, index: Index) -> str:
    return f"worst at {list(index)}: got {pair.actual[index]!s}, expected {pair.expected[index]!s}"

"""Deciding whether a backend's output is the expected one. NumPy alone."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..core.recording import Array, Arrays
from ..core.result import EXAMPLE, Cause, Fault, OnlyRounding, OutputResult, Stage, Symptom
from ..core.text import quoted
from ..core.tolerance import Tolerance, tolerance_for
from .blocks import Floats, Mask, blocks
from .chance import without_usual_errors
from .pair import Chunk, Errors, Index, Pair, ratio, unequal
from .rounding import Exact, is_within_scatter, second_opinion
from .scale import rms

# The factor of the default tolerance, and the type's smallest step. docs/results.md has the
# measurements behind the factors.
_FLOAT_TYPES = {
    "float64": (1e-7, 2.0**-1074),
    "float32": (1e-4, 2.0**-149),
    "float16": (1e-2, 2.0**-24),
    "bfloat16": (8e-2, 2.0**-133),
}
_MOST_ROUNDING = 10  # times the tolerance. To excuse more than that leaves an output unchecked


@dataclass(frozen=True)
class Comparison:
    results: tuple[OutputResult, ...] = ()
    faults: tuple[Fault, ...] = ()
    only_rounding: tuple[OnlyRounding, ...] = ()
    is_undecided: bool = False  # it has no faults only thanks to its probe's leeway
    # False where the expected outputs are in doubt, so that the faults count against no backend.
    is_binding: bool = True
    notes: tuple[str, ...] = ()
    # By output, the star for a difference that cannot be told from a fault.
    doubts: Mapping[str, str] = field(default_factory=dict)


def is_float(array: Array) -> bool:
    return array.dtype.name in _FLOAT_TYPES


def is_text(array: Array) -> bool:
    return array.dtype.kind in "OSU"


def default_factor(array: Array) -> float:
    return _FLOAT_TYPES[array.dtype.name][0]


def factor_for(array: Array, computed_in: str | None) -> float:
    return max(default_factor(array), _FLOAT_TYPES[computed_in][0] if computed_in else 0)


def least_atol(expected: Array) -> float:
    """The absolute part of the default tolerance, where it is tightest."""
    pair = Pair(expected, expected)
    scales = (float(np.min(pair.scale(block))) for block in blocks(pair.expected))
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
    results, faults, only_rounding = list[OutputResult](), list[Fault](), list[OnlyRounding]()
    doubts: dict[str, str] = {}
    if extra := [name for name in actual if name not in expected]:
        problem = f"unexpected outputs {quoted(extra)}, beside {quoted(expected)}"
        faults.append(Fault(Stage.COMPARE, Cause.MISMATCH, problem, probe))
    for name, wanted in expected.items():
        blank = OutputResult(name, probe, elements=wanted.size)
        with np.errstate(all="ignore"):
            tolerance, coarse = tolerance_for(name, tolerances), (types or {}).get(name)
            if name in actual:
                found = _compare(blank, actual[name], wanted, tolerance, in_float64, coarse)
            else:
                hint = f"if it is left out on purpose, pass outputs={json.dumps(list(actual))}"
                found = _mismatch(blank, f"output '{name}' is missing", hint=hint, about="missing")
        results += found.results
        faults += found.faults
        only_rounding += found.only_rounding
        doubts |= found.doubts
    return Comparison(tuple(results), tuple(faults), tuple(only_rounding), doubts=doubts)


def are_identical(actual: Arrays, expected: Arrays) -> bool:
    return actual.keys() == expected.keys() and all(
        _are_equal(actual[name], array) for name, array in expected.items()
    )


def cosine_distance(cosine: Floats | float, gain: Floats | float = 1.0) -> Any:
    """How far a vector is off, in direction or in length. `gain` is the ratio of the norms.

    Cosine is blind to a wrong gain, so `min_cosine` allows as much in length as in direction.
    """
    return np.maximum(np.sqrt(2 * np.maximum(1 - cosine, 0)), np.abs(gain - 1))


def _are_equal(actual: Array, expected: Array) -> bool:
    return actual.shape == expected.shape and not any(
        np.any(unequal(actual[block], expected[block])) for block in blocks(expected)
    )


def _compare(
    blank: OutputResult,
    actual: Array,
    expected: Array,
    tolerance: Tolerance | None,
    in_float64: Callable[[], Arrays],
    coarse: str | None,
) -> Comparison:
    """Compare one output. `blank` is its result so far, which has names and no figures."""
    name = blank.name
    if actual.shape != expected.shape:
        shapes = f"got {list(actual.shape)}, expected {list(expected.shape)}"
        return _mismatch(blank, f"wrong shape of '{name}': {shapes}", about="shape")
    if is_text(actual) and is_text(expected):
        return _compare_text(blank, actual.astype(str), expected.astype(str))
    if actual.dtype != expected.dtype:
        types = f"got {actual.dtype.name}, expected {expected.dtype.name}"
        return _mismatch(blank, f"wrong dtype of '{name}': {types}", about="dtype")
    # A tolerance for a whole test is meant for its floats, and must not blur its indices.
    is_meant = tolerance and (tolerance.output or tolerance.min_agreement or tolerance.metric)
    is_exact = not is_float(expected) and not is_meant
    if _are_equal(actual, expected):
        equal = replace(blank, max_abs_error=0.0, max_scaled_error=0.0)
        return Comparison((equal if is_exact else replace(equal, share_of_limit=0.0),))
    pair = Pair(actual, expected)
    if is_exact:
        return _compare_exactly(blank, pair)
    if tolerance is None:
        return _compare_by_default(blank, pair, in_float64, coarse)
    rtol, atol = tolerance.rtol, tolerance.atol
    if rtol is not None and atol is not None:
        found = _against_limit(blank, pair, lambda chunk: atol + rtol * np.abs(chunk.expected))
    else:  # metrics are judged over all calls, and one call only has to have its NaNs in place
        found = _against_limit(blank, pair, lambda chunk: np.full_like(chunk.error, np.inf))
        found = replace(found, results=(replace(found.results[0], share_of_limit=None),))
    if tolerance.min_cosine is not None and tolerance.axis is None and not found.faults:
        return _compare_cosine(blank, pair, tolerance.min_cosine)
    return found


def _mismatch(result: OutputResult, problem: str, **details: Any) -> Comparison:
    fault = Fault(Stage.COMPARE, Cause.MISMATCH, problem, result.probe, result.name, **details)
    return Comparison((result,), (fault,))


def _wrong_values(result: OutputResult, example: str, **details: Any) -> Comparison:
    headline = f"wrong values in '{result.name}': {result.differing} of {result.elements} differ"
    return _mismatch(result, f"{headline}\n{example}", **details)


def _measured(blank: OutputResult, errors: Errors) -> OutputResult:
    result = replace(blank, differing=errors.differing)
    if errors.first_misplaced is not None:
        return result
    absolute, scaled = _if_finite(errors.max_abs), _if_finite(errors.max_scaled)
    return replace(result, max_abs_error=absolute, max_scaled_error=scaled)


def _if_finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _compare_text(blank: OutputResult, actual: Array, expected: Array) -> Comparison:
    differing = np.flatnonzero(actual != expected)
    if not len(differing):
        return Comparison((replace(blank, max_abs_error=0.0, max_scaled_error=0.0),))
    got, wanted = str(actual.flat[differing[0]]), str(expected.flat[differing[0]])
    result = replace(blank, differing=len(differing))
    return _wrong_values(result, f"got {got!r}, expected {wanted!r}")


def _compare_exactly(blank: OutputResult, pair: Pair) -> Comparison:
    def rule(chunk: Chunk) -> tuple[Mask, Floats, Floats]:
        # In their own type, since float64 cannot tell large int64 apart.
        wrong = unequal(pair.actual[chunk.block], pair.expected[chunk.block])
        return wrong, np.where(wrong, np.maximum(chunk.error, 1), 0), np.zeros_like(chunk.error)

    errors = pair.errors(rule)
    worst, result = errors.worst, _measured(blank, errors)
    result = replace(result, max_abs_error=worst.badness, error_map=errors.error_map)
    return _wrong_values(result, f"{_describe_element(pair, worst.index)}; these must be equal")


def _against_limit(
    blank: OutputResult, pair: Pair, limit_of: Callable[[Chunk], Floats]
) -> Comparison:
    def rule(chunk: Chunk) -> tuple[Mask, Floats, Floats]:
        limit = limit_of(chunk)
        shares = np.where(chunk.misplaced, np.inf, ratio(chunk.error, limit))
        return chunk.misplaced | (chunk.error > limit), shares, limit

    errors = pair.errors(rule)
    worst, misplaced = errors.worst, errors.first_misplaced
    result = replace(_measured(blank, errors), share_of_limit=_if_finite(worst.badness))
    if not result.differing:
        return Comparison((result,))
    result = replace(result, error_map=errors.error_map)
    element = _describe_element(pair, misplaced or worst.index)
    if misplaced:
        demand = "NaN and infinities must be in the same places"
        return _wrong_values(result, f"{element}; {demand}", symptom=Symptom.NON_FINITE)
    figures = f"difference {worst.error:.3g}, limit {worst.limit:.3g}"
    return _wrong_values(result, f"{element}; {figures}")


def _compare_by_default(
    blank: OutputResult, pair: Pair, in_float64: Callable[[], Arrays], coarse: str | None
) -> Comparison:
    # The step is that of the output's own type: an underflow in a coarser one is no rounding.
    own_factor, step = _FLOAT_TYPES[pair.expected.dtype.name]
    factor = factor_for(pair.expected, coarse)

    def limit_of(chunk: Chunk) -> Floats:
        return factor * chunk.size + step

    found = _against_limit(blank, pair, limit_of)
    if not found.faults or found.faults[0].symptom is Symptom.NON_FINITE:
        return found
    if (cleared := without_usual_errors(pair, factor)) is not None:
        pair = Pair(cleared, pair.expected)
        found = _against_limit(blank, pair, limit_of)
    if not found.faults or factor > own_factor:
        return found
    return _with_second_opinion(found, pair, in_float64(), limit_of)


def _with_second_opinion(
    found: Comparison, pair: Pair, results: Arrays, limit_of: Callable[[Chunk], Floats]
) -> Comparison:
    [result], [fault] = found.results, found.faults
    exact = results.get(result.name)
    if exact is None or np.atleast_1d(exact).shape != pair.expected.shape:
        return found
    opinion = second_opinion(pair, np.atleast_1d(exact), limit_of)
    is_rounding = is_shown = opinion.is_trusted and opinion.is_rounding
    if isinstance(results, Exact):
        is_shown = is_within_scatter(pair, results.scatters(result.name), limit_of)
    if not (is_rounding or is_shown):
        doubt = (
            f"the model is itself {opinion.eager_error:.1g} (scaled) from its float64 result: "
            "the model is random, depends on its dtype or is ill-conditioned"
        )
        return found if opinion.is_trusted else _mismatch(result, f"{fault.message}\n{doubt}")
    found = Comparison((replace(result, error_map=()),))
    if opinion.is_trusted:
        errors = opinion.backend_error, opinion.eager_error
        found = replace(found, only_rounding=(OnlyRounding(result.name, result.probe, *errors),))
    is_slight = is_shown and (result.share_of_limit or math.inf) <= _MOST_ROUNDING
    if is_slight or (is_rounding and opinion.backend_error <= default_factor(pair.expected)):
        return found
    doubt = (
        f"rounding may hide a fault in '{result.name}': on {result.probe} it is up to "
        f"{result.max_abs_error or 0:.1g} off, which is over the tolerance, but the output is "
        "ill-conditioned there or is only rounding noise. Say what is good enough with an atol"
    )
    return replace(found, doubts={result.name: doubt})


def _compare_cosine(blank: OutputResult, pair: Pair, min_cosine: float) -> Comparison:
    errors = pair.errors(lambda chunk: (chunk.error > 0, chunk.error, np.zeros_like(chunk.error)))
    candidates = [_whole_cosine(pair, pair.counted)]
    if pair.fills and pair.fills.is_certain:  # a mask would set the direction by itself
        candidates.append(_whole_cosine(pair, pair.fills.others))
    cosine, gain = max(candidates, key=lambda candidate: cosine_distance(*candidate))
    result, slack = _measured(blank, errors), cosine_distance(min_cosine)
    if slack:
        result = replace(result, share_of_limit=_if_finite(cosine_distance(cosine, gain) / slack))
    if cosine >= min_cosine and abs(gain - 1) <= slack:
        return Comparison((replace(result, differing=0),))
    return _mismatch(
        result,
        f"wrong values in '{blank.name}': cosine similarity {cosine:.6g} (limit {min_cosine}), "
        f"ratio of norms {gain:.4g} (limit 1 +- {slack:.2g})\n"
        + _describe_element(pair, errors.worst.index),
    )


def _whole_cosine(pair: Pair, counted: Mask) -> tuple[float, float]:
    """The cosine of the counted elements as one vector, and the ratio of the norms."""
    actual_norm, expected_norm = rms(pair.actual, counted), rms(pair.expected, counted)
    if not (actual_norm and expected_norm):
        return 0.0, math.inf if actual_norm else 0.0
    products = sum(
        ((c.actual / actual_norm) * (c.expected / expected_norm))[counted[c.block]].sum()
        for c in pair.chunks()
    )
    return float(products / np.count_nonzero(counted)), actual_norm / expected_norm


def _describe_element(pair: Pair, index: Index) -> str:
    return f"worst at {list(index)}: got {pair.actual[index]!s}, expected {pair.expected[index]!s}"

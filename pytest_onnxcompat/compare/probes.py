"""What a comparison allows for on an automatic probe, an input that the user did not choose."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from glob import escape

import numpy as np

from ..core.recording import Array, Arrays, Case
from ..core.result import Fault, OnlyRounding, OutputResult
from ..core.tolerance import Tolerance, tolerance_for
from .fills import without_distant_fills
from .outputs import compare_outputs, default_factor, factor_for, is_float
from .pair import Pair
from .rounding import is_within_scatter

_ROOM = 10  # how many times as far from 1 as `min_cosine` a probe of the second round may be
_FAR = 10  # times eager torch's own error
_FLIPPED = 0.05  # the share of an output's integers that unsteady floats may have changed
_COARSER = {"float16": 2**13, "bfloat16": 2**16}  # how many times float32's step theirs is
_MOST_COARSE = 5  # times the tolerance, beyond which no rounding is an excuse


def without_undecided(actual: Arrays, case: Case) -> dict[str, Array]:
    """The outputs, with eager's values in the elements that the case leaves out."""
    cleared = dict(actual)
    for name, where in case.undecided.items():
        got, expected = actual.get(name), case.compared[name]
        if got is not None and (got.shape, got.dtype) == (expected.shape, expected.dtype):
            cleared[name] = np.where(where, expected, got)
    return cleared


def blanked(arrays: Arrays, case: Case, tolerances: Sequence[Tolerance]) -> dict[str, Array]:
    """With zeros in the elements that the case leaves out, where a cosine judges the output.

    Equal values on both sides would raise the cosine.
    """
    cleared = dict(arrays)
    for name, where in case.undecided.items():
        tolerance, own = tolerance_for(name, tolerances), arrays.get(name)
        fits = own is not None and own.shape == case.compared[name].shape
        if fits and tolerance and tolerance.min_cosine is not None:
            cleared[name] = np.where(where, np.zeros((), arrays[name].dtype), arrays[name])
    return cleared


def without_absolute_noise(actual: Arrays, case: Case, example: Case) -> Arrays:
    """As `without_undecided`, and also forgives tiny errors in an output that all but vanishes.

    A sigmoid that gives 1e-9 on a probe has nothing left but the runtime's absolute error. That
    is allowed as far as it would be on the example's larger output.
    """
    cleared = without_undecided(actual, case)
    if case.origin and not (case.origin.leaves_range or case.origin.goal):
        return cleared
    for name, expected in case.compared.items():
        got = cleared.get(name)
        if got is None or (got.shape, got.dtype) != (expected.shape, expected.dtype):
            continue
        usual = _mean_size(example.compared.get(name))
        if is_float(expected) and _mean_size(expected) < usual / 2:
            with np.errstate(all="ignore"):
                is_noise = np.abs(got - expected) <= default_factor(expected) * usual
            cleared[name] = np.where(is_noise, expected, got)
    return cleared


def scaled_up(tolerances: Sequence[Tolerance], case: Case, example: Case) -> list[Tolerance]:
    """An `atol` was chosen for the example's outputs, and grows with each on a wider input."""
    if not any(tolerance.atol for tolerance in tolerances):
        return list(tolerances)
    sizes = {name: _mean_size(array) for name, array in case.compared.items()}
    usual = {name: _mean_size(example.compared.get(name)) for name in sizes}
    growths = {name: max(sizes[name] / usual[name], 1.0) for name in sizes if usual[name]}
    own, most = [], max(growths.values(), default=1.0)
    for name, growth in growths.items():
        if (tolerance := tolerance_for(name, tolerances)) and (atol := tolerance.atol):
            array = case.compared[name]
            # Probabilities do not grow with their logits, but their rounding errors do.
            inherited = min(atol * most, default_factor(array) * _largest(array))
            own.append(replace(tolerance, output=escape(name), atol=max(atol * growth, inherited)))
    return [*own, *tolerances]


def with_room(tolerances: Sequence[Tolerance]) -> list[Tolerance]:
    """A `min_cosine` is tuned on a few cases, and noise would break it on one of dozens more."""
    return [
        replace(t, min_cosine=max(1 - _ROOM * (1 - t.min_cosine), t.min_cosine / 2))
        if t.min_cosine
        else t
        for t in tolerances
    ]


def is_within_leeway(fault: Fault, case: Case, results: Sequence[OutputResult]) -> bool:
    """Whether it is about values that may differ only because eager torch is unsteady there."""
    leeway, expected = case.origin and case.origin.leeway, case.compared.get(fault.output or "")
    if not leeway or expected is None or fault.about or fault.symptom:
        return False
    if is_float(expected):
        return fault.size is not None and fault.size <= leeway
    differing = sum(result.differing for result in results if result.name == fault.output)
    return differing <= math.ceil(_FLIPPED * expected.size)


def is_unsteady_and_far(case: Case, excused: Sequence[OnlyRounding]) -> bool:
    """Whether rounding has excused far more than eager torch's own error, where it is unsteady."""
    is_far = any(each.backend_error > _FAR * each.eager_error for each in excused)
    return is_far and bool(case.origin and case.origin.leeway)


def is_near_miss(fault: Fault, expected: Array, coarse: str) -> bool:
    return (fault.size or math.inf) <= _MOST_COARSE * factor_for(expected, coarse)


def is_coarse_rounding(pair: Pair, coarse: str, scatters: Iterator[Array]) -> bool:
    """Whether the model would scatter as far, if it rounded as the graph's type does.

    That is a failure on the user's own input. On one that we made up, it says little.
    """
    factor = factor_for(pair.expected, coarse)
    if pair.expected.dtype != np.float32:
        return False
    with np.errstate(all="ignore"):
        return is_within_scatter(pair, scatters, lambda c: factor * c.size, _COARSER[coarse])


def largest_difference(actual: Array | None, expected: Array) -> float:
    """The largest scaled error, as a cell shows it. Infinite where the two cannot be compared."""
    if actual is None:
        return math.inf
    [result] = compare_outputs({"": actual}, {"": expected}).results
    return math.inf if result.max_scaled_error is None else result.max_scaled_error


def _mean_size(output: Array | None) -> float:
    """The mean magnitude of a sample of the elements, leaving out a mask's fill."""
    if output is None or not is_float(output):
        return 0.0
    sizes = np.abs(output.ravel()[:: max(1, output.size // 65521)].astype(np.float64))
    sizes = without_distant_fills(sizes[np.isfinite(sizes)])
    return float(sizes.mean()) if len(sizes) else 0.0


def _largest(output: Array) -> float:
    return float(without_distant_fills(np.abs(output[np.isfinite(output)])).max(initial=0))

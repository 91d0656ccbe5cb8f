"""Figures that are judged over all the calls of a check, in memory that does not grow with them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ..core.attribution import call_users
from ..core.recording import Array
from ..core.result import Cause, Fault, Metric, Stage, mistake
from ..core.text import describe_error
from ..core.tolerance import NamedMetric, Tolerance, function_name
from .blocks import Floats
from .fills import FILL_BY_SIZE
from .outputs import cosine_distance, is_float

_ROWS_AT_ONCE = 1 << 20  # elements
_RANK_OF_MAPS = 4  # torch has a map's classes along its second axis
UNRELATED = 0.5  # as a cosine, or as the share of equal integers
_MOST_GAIN = 4
_FEWEST_LABELS = 8  # fewer may all be close calls
_LEAST_ERASED = 8  # elements; fewer may all round to zero by chance


@dataclass
class Tally:
    """The running figures of one output. A slice is a vector along `axis=`, by default a row."""

    output: str
    tolerance: Tolerance | None
    agreeing: int = 0  # how many of the predictions
    predictions: int = 0
    are_integers: bool = False
    has_classes: bool = True
    rank: int = 0  # of scores
    calls: int = 0
    # The least cosine and the largest `cosine_distance`, of a call's whole tensor and of a slice.
    least_whole: float = 1.0
    farthest_whole: float = 0.0
    least_slice: float = 1.0
    farthest_slice: float = 0.0
    gain: float = 1.0  # the ratio of norms, of the last call's whole tensor
    where: str = ""  # describes the farthest slice
    erased: str | None = None  # a part of the example's output that is zero, and should not be
    pairs: list[tuple[Array, Array]] = field(default_factory=list)  # kept only for `metric=`

    def add(self, probe: str, actual: Array, expected: Array) -> None:
        self.calls += 1
        if self.tolerance and self.tolerance.metric:
            # Copies, since the function may write to them, and other backends share `expected`.
            self.pairs.append((actual.copy(), expected.copy()))
        if not expected.size:
            return
        if not is_float(expected):
            self.are_integers = True
            self.agreeing += int((actual == expected).sum())
            self.predictions += expected.size
            if self._has_cosine:
                self._add_cosines(probe, np.atleast_1d(actual), np.atleast_1d(expected))
            return
        if self.calls == 1 and not self.tolerance:
            self.erased = _erased_part(actual, expected)
        self._add_cosines(probe, np.atleast_1d(actual), np.atleast_1d(expected))
        axis, self.rank = self._axis, expected.ndim
        self.has_classes &= expected.ndim > 0 and expected.shape[axis] > 1
        if self.has_classes:
            # Where eager's best scores tie, any of them agrees.
            picked = np.take_along_axis(expected, actual.argmax(axis, keepdims=True), axis)
            self.agreeing += int((picked >= expected.max(axis, keepdims=True)).sum())
            self.predictions += picked.size

    @property
    def _axis(self) -> int:
        return -1 if not self.tolerance or self.tolerance.axis is None else self.tolerance.axis

    @property
    def _has_cosine(self) -> bool:
        """A marker is meant for floats, unless it names an output."""
        tolerance = self.tolerance
        is_meant = not self.are_integers or bool(tolerance and tolerance.output)
        return bool(tolerance and tolerance.min_cosine is not None and is_meant)

    @property
    def agreement(self) -> float | None:
        return self.agreeing / self.predictions if self.predictions and self.has_classes else None

    @property
    def agreement_name(self) -> str:
        return "agreement" if self.are_integers else "top-1"

    def metrics(self) -> Iterator[tuple[Metric, Fault | None]]:
        """Each metric that the tolerance asks for, with its fault if it misses the limit."""
        tolerance = self.tolerance
        if tolerance is None:
            return
        if tolerance.min_agreement is not None:
            yield self._agreement(tolerance.min_agreement)
        if (limit := tolerance.min_cosine) is not None and self._has_cosine:
            if tolerance.axis is None:  # `compare_outputs` has judged this one, call by call
                yield Metric("cosine", self.output, self.least_whole, limit), None
            else:
                slack = cosine_distance(limit)
                is_off = self.least_slice < limit - 1e-12 or self.farthest_slice > slack + 1e-7
                problem = f"{self.where} (limits {limit}, and 1 +- {slack:.2g})"
                yield self._judged("cosine", self.least_slice, limit, problem if is_off else None)
        if tolerance.at_least is not None and not isinstance(tolerance.metric, NamedMetric):
            yield self._users_metric(tolerance, tolerance.at_least)

    def unchecked(self) -> str | None:
        """What a metric may miss, where the user has not said along which axis it goes."""
        tolerance = self.tolerance
        if not tolerance or tolerance.axis is not None:
            return None
        if tolerance.min_agreement is not None and self.rank >= _RANK_OF_MAPS:
            return (
                f"min_agreement took the classes of '{self.output}' to be along the last of its "
                f"{self.rank} axes. Say where they are with axis=1 or axis=-1"
            )
        if tolerance.min_cosine is None:
            return None
        # A cosine over a whole tensor hardly notices one wrong row among many.
        harmless = max(10 * (1 - tolerance.min_cosine), 0.05)
        if 1 - self.least_slice <= harmless and self.least_slice > 0:
            return None
        return (
            f"min_cosine holds '{self.output}' as a whole, but {self.where}. Give axis=-1 to "
            "hold each row to it"
        )

    def how_far(self, is_exact: bool) -> str | None:
        """The figure that puts the output beyond what any loss of precision explains, if any."""
        if self.are_integers or (self.tolerance and self.tolerance.min_agreement is not None):
            is_telling = is_exact or self.predictions >= _FEWEST_LABELS
            if is_telling and self.agreeing < UNRELATED * self.predictions:
                return f"{self.agreeing} of {self.predictions} predictions agree"
        if self.are_integers:
            return None
        if self.least_whole < UNRELATED:
            return f"cosine {self.least_whole:.2f}"
        is_alike = 1 / _MOST_GAIN <= self.gain <= _MOST_GAIN
        return None if is_alike else f"{self.gain:.3g} times as large"

    def _judged(
        self, name: str, value: float, limit: float, problem: str | None
    ) -> tuple[Metric, Fault | None]:
        metric = Metric(name, self.output, value, limit)
        message, size = f"wrong values in '{self.output}': {problem}", max(limit - value, 0) or None
        fault = Fault(Stage.COMPARE, Cause.MISMATCH, message, output=self.output, about=name)
        return metric, replace(fault, size=size) if problem else None

    def _agreement(self, limit: float) -> tuple[Metric, Fault | None]:
        if (value := self.agreement) is None:
            raise mistake(
                f"tolerance: min_agreement needs integers, or scores of two or more classes "
                f"along its axis, and '{self.output}' has neither. Narrow it with output="
            )
        problem = (
            f"{self.agreeing} of {self.predictions} predictions agree with the reference's, "
            f"{value:.1%} (limit {limit:.1%})"
        )
        return self._judged(self.agreement_name, value, limit, problem if value < limit else None)

    def _users_metric(self, tolerance: Tolerance, limit: float) -> tuple[Metric, Fault | None]:
        assert tolerance.metric is not None
        name = function_name(tolerance.metric)
        try:
            value = call_users(tolerance.metric, *map(list, zip(*self.pairs, strict=True)))
        except Exception as error:
            problem = f"raises on '{self.output}': {describe_error(error)}"
            raise mistake(f"tolerance: metric={name} {problem}") from None
        value = value.item() if getattr(value, "shape", None) == () else value
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            problem = f"must return a finite number, and gives {value!r} for '{self.output}'"
            raise mistake(f"tolerance: metric={name} {problem}")
        problem = f"{name} is {float(value):.6g} (limit {limit:g})"
        return self._judged(name, float(value), limit, problem if value < limit else None)

    def _add_cosines(self, probe: str, actual: Array, expected: Array) -> None:
        named_axis, axis = self.tolerance.axis if self.tolerance else None, self._axis
        if not -expected.ndim <= axis < expected.ndim:
            problem = f"axis={axis}, but '{self.output}' has the shape {list(expected.shape)}"
            raise mistake(f"tolerance: {problem}")
        sums = _products(np.moveaxis(actual, axis, -1), np.moveaxis(expected, axis, -1))
        whole = _cosines_and_gains(sums.sum(1, keepdims=True))
        self.least_whole = min(self.least_whole, float(whole[0][0]))
        self.gain = float(whole[1][0])
        self.farthest_whole = max(self.farthest_whole, float(cosine_distance(*whole)[0]))
        if expected.shape[axis] == 1 and named_axis is None:
            return
        cosines, gains = _cosines_and_gains(sums)
        self.least_slice = min(self.least_slice, float(cosines.min()))
        distances = cosine_distance(cosines, gains)
        if distances[worst := int(distances.argmax())] > self.farthest_slice:
            self.farthest_slice = float(distances[worst])
            index = list(map(str, np.unravel_index(worst, np.delete(expected.shape, axis))))
            index.insert(axis % expected.ndim, ":")
            self.where = (
                f"on {probe}, [{', '.join(index)}] has the cosine similarity {cosines[worst]:.6g} "
                f"and the ratio of norms {gains[worst]:.4g}"
            )


def _erased_part(actual: Array, expected: Array) -> str | None:
    """Small values that share a scale with large ones all round to zero, which no cosine shows."""
    for axis in reversed(range(expected.ndim)):
        others = tuple(other for other in range(expected.ndim) if other != axis)
        is_erased = ~actual.any(others) & (np.mean(expected != 0, others) > 0.5)
        if is_erased.any() and expected.size >= _LEAST_ERASED * expected.shape[axis]:
            index = [":"] * len(others)
            index.insert(axis, str(is_erased.argmax()))
            return f"[{', '.join(index)}]"
    return None


def _products(actual: Array, expected: Array) -> Floats:
    """Three dot products for each row: actual with expected, and each of them with itself."""
    rows = [side.reshape(-1, side.shape[-1]) for side in (actual, expected)]
    step, parts = max(1, _ROWS_AT_ONCE // expected.shape[-1]), []
    for start in range(0, len(rows[0]), step):
        got, wanted = (side[start : start + step].astype(np.float64) for side in rows)
        # A mask's fill would set the direction by itself.
        is_fill = (np.maximum(wanted, got) <= -FILL_BY_SIZE) & (wanted == wanted.min())
        counted = np.isfinite(got) & np.isfinite(wanted) & ~is_fill
        got, wanted = np.where(counted, got, 0), np.where(counted, wanted, 0)
        parts.append([(got * wanted).sum(1), (got * got).sum(1), (wanted * wanted).sum(1)])
    return np.concatenate(parts, 1)


def _cosines_and_gains(sums: Floats) -> tuple[Floats, Floats]:
    """A gain is the ratio of the norms. Two rows of zeros count as equal."""
    with np.errstate(all="ignore"):
        own, wanted = np.sqrt(sums[1]), np.sqrt(sums[2])
        are_zero = (own == 0) & (wanted == 0)
        cosines = np.nan_to_num(sums[0] / own / wanted, nan=0, posinf=0, neginf=0).clip(-1, 1)
        return np.where(are_zero, 1.0, cosines), np.where(are_zero, 1.0, own / wanted)

"""Figures that are judged over all the calls of a check, in memory that does not grow with them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..core.attribution import call_users
from ..core.recording import Array
from ..core.result import Cause, Fault, Metric, Stage, mistake
from ..core.text import describe_error
from ..core.tolerance import NamedMetric, Tolerance
from .blocks import Floats
from .outputs import is_float

_ROWS_AT_ONCE = 1 << 20  # elements


@dataclass
class Tally:
    """One output's."""

    output: str
    tolerance: Tolerance | None
    agreeing: int = 0
    predictions: int = 0
    are_integers: bool = False
    has_classes: bool = True
    calls: int = 0
    least_whole: float = 1.0  # cosines: of a call's whole tensor
    farthest_whole: float = 0.0  # by its direction or its length
    least_slice: float = 1.0  # and of a slice along the axis
    farthest: float = 0.0  # the largest distance of a slice, by its direction or its length
    where: str = ""  # that slice
    pairs: list[tuple[Array, Array]] = field(default_factory=list)  # for `metric=` alone

    def add(self, probe: str, actual: Array, expected: Array) -> None:
        self.calls += 1
        if self.tolerance and self.tolerance.metric:
            self.pairs.append((actual, expected))
        if not expected.size:
            return
        if not is_float(expected):
            self.are_integers = True
            self.agreeing += int((actual == expected).sum())
            self.predictions += expected.size
            return
        self.has_classes &= expected.ndim > 0 and expected.shape[-1] > 1
        if self.has_classes:
            # Where eager's best scores tie, any of them agrees.
            picked = np.take_along_axis(expected, actual.argmax(-1)[..., None], -1)[..., 0]
            self.agreeing += int((picked >= expected.max(-1)).sum())
            self.predictions += picked.size
        self._add_cosines(probe, np.atleast_1d(actual), np.atleast_1d(expected))

    @property
    def agreement(self) -> float | None:
        return self.agreeing / self.predictions if self.predictions and self.has_classes else None

    def metrics(self) -> Iterator[tuple[Metric, str | None]]:
        """Each with what is wrong, if it misses its limit here. Whole cosines are judged apart."""
        tolerance = self.tolerance
        if tolerance is None or not self.calls:
            return
        if tolerance.min_agreement is not None:
            yield self._agreement(tolerance.min_agreement)
        if (limit := tolerance.min_cosine) is not None and not self.are_integers:
            if tolerance.axis is None:
                yield Metric("cosine", self.output, self.least_whole, limit), None
            else:
                slack = math.sqrt(2 * (1 - limit))
                is_off = self.least_slice < limit - 1e-12 or self.farthest > slack + 1e-7
                problem = f"{self.where} (limits {limit}, and 1 +- {slack:.2g})" if is_off else None
                yield Metric("cosine", self.output, self.least_slice, limit), problem
        if tolerance.at_least is not None and not isinstance(tolerance.metric, NamedMetric):
            yield self._users(tolerance, tolerance.at_least)

    def faults(self) -> Iterator[tuple[Metric, Fault | None]]:
        for metric, problem in self.metrics():
            fault = Fault(
                Stage.COMPARE,
                Cause.MISMATCH,
                f"wrong values in '{self.output}': {problem}",
                output=self.output,
                about=metric.name,
                size=max((metric.limit or 0) - metric.value, 0) or None,
            )
            yield metric, fault if problem else None

    def unchecked(self) -> str | None:
        """A cosine over a whole tensor hardly notices one wrong row among many."""
        tolerance = self.tolerance
        if not tolerance or tolerance.min_cosine is None or tolerance.axis is not None:
            return None
        if (
            1 - self.least_slice <= max(10 * (1 - tolerance.min_cosine), 0.05)
            and self.least_slice > 0
        ):
            return None
        return (
            f"min_cosine holds '{self.output}' as a whole, but {self.where}. Give axis=-1 to "
            "hold each row to it"
        )

    def _agreement(self, limit: float) -> tuple[Metric, str | None]:
        if self.agreement is None:
            raise mistake(
                f"onnx_tolerance: min_agreement needs integers, or scores of two or more classes "
                f"along the last axis, and '{self.output}' has neither. Narrow it with output="
            )
        name = "agreement" if self.are_integers else "top-1"
        problem = (
            f"{self.agreeing} of {self.predictions} predictions agree with the reference's, "
            f"{self.agreement:.1%} (limit {limit:.1%})"
        )
        metric = Metric(name, self.output, self.agreement, limit)
        return metric, problem if self.agreement < limit else None

    def _users(self, tolerance: Tolerance, limit: float) -> tuple[Metric, str | None]:
        assert tolerance.metric is not None
        name = tolerance.metric_name
        try:
            value = call_users(tolerance.metric, *map(list, zip(*self.pairs, strict=True)))
        except Exception as error:
            problem = f"raises on '{self.output}': {describe_error(error)}"
            raise mistake(f"onnx_tolerance: metric={name} {problem}") from None
        value = value.item() if getattr(value, "shape", None) == () else value
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            problem = f"must return a finite number, and gives {value!r} for '{self.output}'"
            raise mistake(f"onnx_tolerance: metric={name} {problem}")
        problem = f"{name} is {float(value):.6g} (limit {limit:g})"
        return Metric(name, self.output, float(value), limit), problem if value < limit else None

    def _add_cosines(self, probe: str, actual: Array, expected: Array) -> None:
        axis = self.tolerance.axis if self.tolerance and self.tolerance.axis is not None else -1
        if not -expected.ndim <= axis < expected.ndim:
            problem = f"axis={axis}, but '{self.output}' has the shape {list(expected.shape)}"
            raise mistake(f"onnx_tolerance: {problem}")
        sums = _products(np.moveaxis(actual, axis, -1), np.moveaxis(expected, axis, -1))
        whole = _directions(sums.sum(1, keepdims=True))
        self.least_whole = min(self.least_whole, float(whole[0][0]))
        self.farthest_whole = max(self.farthest_whole, float(_distances(*whole)[0]))
        if expected.shape[axis] == 1 and not (self.tolerance and self.tolerance.axis is not None):
            return
        cosines, gains = _directions(sums)
        self.least_slice = min(self.least_slice, float(cosines.min()))
        distances = _distances(cosines, gains)
        if distances[worst := int(distances.argmax())] > self.farthest:
            self.farthest = float(distances[worst])
            index = list(map(str, np.unravel_index(worst, np.delete(expected.shape, axis))))
            index.insert(axis % expected.ndim, ":")
            self.where = (
                f"on {probe}, [{', '.join(index)}] has the cosine similarity {cosines[worst]:.6g} "
                f"and the ratio of norms {gains[worst]:.4g}"
            )


def cosine(actual: Array, expected: Array) -> float:
    sums = _products(np.atleast_1d(actual), np.atleast_1d(expected))
    return float(_directions(sums.sum(1, keepdims=True))[0][0])


def _distances(cosines: Floats, gains: Floats) -> Floats:
    """Cosine is blind to a wrong gain, so the length may be off by as much as the direction may."""
    distances: Floats = np.maximum(np.sqrt(2 * np.maximum(1 - cosines, 0)), np.abs(gains - 1))
    return distances


def _products(actual: Array, expected: Array) -> Floats:
    """For each row: actual with expected, and each with itself."""
    rows = [side.reshape(-1, side.shape[-1]) for side in (actual, expected)]
    step, parts = max(1, _ROWS_AT_ONCE // expected.shape[-1]), []
    for start in range(0, len(rows[0]), step):
        got, wanted = (side[start : start + step].astype(np.float64) for side in rows)
        # A mask's fill would set the direction by itself.
        is_fill = (wanted <= -9e3) & (got <= -9e3) & (wanted == wanted.min())
        counted = np.isfinite(got) & np.isfinite(wanted) & ~is_fill
        got, wanted = np.where(counted, got, 0), np.where(counted, wanted, 0)
        parts.append([(got * wanted).sum(1), (got * got).sum(1), (wanted * wanted).sum(1)])
    return np.concatenate(parts, 1)


def _directions(sums: Floats) -> tuple[Floats, Floats]:
    """Cosines, and ratios of norms. Two rows of zeros are alike."""
    with np.errstate(all="ignore"):
        own, wanted = np.sqrt(sums[1]), np.sqrt(sums[2])
        are_zero = (own == 0) & (wanted == 0)
        cosines = np.nan_to_num(sums[0] / own / wanted, nan=0, posinf=0, neginf=0).clip(-1, 1)
        return np.where(are_zero, 1.0, cosines), np.where(are_zero, 1.0, own / wanted)

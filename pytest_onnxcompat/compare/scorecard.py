"""What all the calls of a check add up to: metrics, and the figures of a quantised graph."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..core.recording import Array, Arrays, Case, Precision, Recording, Role
from ..core.result import Fault, Metric
from ..core.text import plural
from ..core.tolerance import Tolerance, tolerance_for
from .metrics import Tally
from .outputs import is_float


@dataclass
class Scorecard:
    recording: Recording
    tolerances: Sequence[Tolerance]
    _tallies: dict[str, Tally] = field(default_factory=dict)
    _doubts: dict[str, str] = field(default_factory=dict)  # by output, for `unchecked`

    def add(self, case: Case, actual: Arrays) -> set[str]:
        """Returns the outputs whose metrics leave this call out."""
        uncounted = set()
        for name in filter(actual.__contains__, case.compared):
            tolerance = tolerance_for(name, self.tolerances)
            is_tallied = tolerance.has_metrics if tolerance else self._is_quantised(name)
            is_named = bool(tolerance and tolerance.output)
            if not is_tallied or (self.recording.is_beside_logits(name) and not is_named):
                continue
            got, expected = actual[name], case.compared[name]
            if got.shape != expected.shape:
                continue
            where = case.undecided.get(name)
            axis, last = tolerance and tolerance.axis, (-1, got.ndim - 1)
            is_counted = bool(tolerance and tolerance.min_agreement is not None and axis in last)
            is_by_rows = not (tolerance and tolerance.metric) and (axis is None or is_counted)
            if where is not None and where.shape == (*got.shape[:-1], 1) and is_by_rows:
                # Undecided rows were given eager's values, and would all count as agreeing.
                rank = got.ndim if is_counted else 2  # so that `axis` is still the last
                got, expected = (np.array(x[~where[..., 0]], ndmin=rank) for x in (got, expected))
            # Automatic probes would blur a figure that was asked of real data.
            is_pooled = tolerance is None or tolerance.is_pooled
            is_late = bool(case.origin and case.origin.goal)  # of the second round
            is_left_out = is_late or bool(case.origin and self.recording.has_data and is_pooled)
            if is_left_out:
                uncounted.add(name)
                which = "Probes of the second round" if is_late else "With data=, automatic probes"
                why = f"{which} do not count towards a metric"
            else:
                self._tallies.setdefault(name, Tally(name, tolerance)).add(case.name, got, expected)
                why = "A metric over all the calls hardly shows one of them"
            if not (is_left_out or (case.role is Role.PROBE and _is_averaged(tolerance, expected))):
                continue
            alone = Tally(name, tolerance)
            alone.add(case.name, got, expected)
            # An automatic probe has no close calls, unless the graph has less precision.
            is_exact = bool(case.origin and not self.recording.precision_of(name))
            if far := alone.how_far(is_exact):
                self._doubts.setdefault(
                    name,
                    f"on the probe {case.name}, '{name}' is far from the model's ({far}). "
                    f"{why}, so it did not fail",
                )
        return uncounted

    def add_doubts(self, doubts: Mapping[str, str]) -> None:
        """Each output keeps its first."""
        self._doubts = {**doubts, **self._doubts}

    def verdict(self) -> tuple[list[Metric], list[Fault], list[str]]:
        """The metrics, the faults of those that miss their limit, and what is left unchecked."""
        judged = [pair for tally in self._tallies.values() for pair in tally.metrics()]
        unchecked = [*filter(None, map(Tally.unchecked, self._tallies.values()))]
        faults = [fault for _, fault in judged if fault]
        return [metric for metric, _ in judged], faults, [*unchecked, *self._doubts.values()]

    def with_figures(self, faults: Sequence[Fault]) -> tuple[list[Fault], list[Metric]]:
        """A quantised graph has no default tolerance, so its failure says what it did reach."""
        told, reached, left = [], [], {n: t for n, t in self._tallies.items() if not t.tolerance}
        for fault in faults:
            if fault.is_of_values and not fault.symptom and fault.output in left:
                tally = left.pop(fault.output)
                reached += (figures := list(_figures(tally)))
                listed = ", ".join(f"{metric.name} {metric.value:.6g}" for metric in figures)
                message = (
                    f"{fault.message}\nthe graph is quantised, and no tolerance fits all such "
                    f"graphs. Over {plural(tally.calls, 'call')} it reached: {listed}"
                )
                fault = replace(fault, message=message, hint=self._advice(tally))
            told.append(fault)
        return told, reached

    def _is_quantised(self, output: str) -> bool:
        return self.recording.precision_of(output) is Precision.QUANTISED

    def _advice(self, tally: Tally) -> str:
        if tally.erased:
            return (
                f"'{tally.output}'{tally.erased} is all zero, which a tolerance would only hide. "
                "If it shares a scale with larger values, give it an output of its own"
            )
        is_alone = len(self.recording.cases[0].compared) == 1 or self.recording.logits
        narrowing = {"transform": self.recording.transform, "output": not is_alone and tally.output}
        keywords = [f"{key}={json.dumps(value)}" for key, value in narrowing.items() if value]
        # Another processor rounds otherwise, so the marker leaves a little room.
        if tally.are_integers:
            limit = f"min_agreement={_below(tally.agreement or 0)}"
        elif (whole := 1 - tally.farthest_whole**2 / 2) > 0.1:
            limit = f"min_cosine={_below(whole)}"
        else:
            return "these figures are too low for a tolerance: keep more of the graph in float32"
        marker = f"@pytest.mark.onnx_tolerance({', '.join([limit, *keywords])})"
        return f"if that is good enough, a pytest test can say so: {marker}"


def _is_averaged(tolerance: Tolerance | None, expected: Array) -> bool:
    """Whether nothing judges a single call. A cosine is for integers only if it names them."""
    if tolerance is None or tolerance.rtol is not None:
        return False
    return tolerance.min_cosine is None or not (is_float(expected) or tolerance.output)


def _figures(tally: Tally) -> Iterator[Metric]:
    if tally.agreement is not None:
        yield Metric(tally.agreement_name, tally.output, tally.agreement)
    if not tally.are_integers:
        yield Metric("cosine", tally.output, tally.least_whole)
        yield Metric("cosine of the worst row", tally.output, tally.least_slice)


def _below(value: float) -> str:
    """A limit with room: 1.5 times as far from 1, and rounded down. 0.9871 gives 0.980."""
    distance = max(1.5 * (1 - value), 1e-6)
    digits = 1 - math.floor(math.log10(distance))
    return f"{max(math.floor((1 - distance) * 10**digits) / 10**digits, 0.01):.{digits}f}"

"""What a replay makes of a check that needs the test's own code: never a pass, unless it has it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..compare.cases import Comparer
from ..compare.outputs import Comparison
from ..compare.scorecard import Scorecard
from ..core.outcome import Outcome
from ..core.recording import Array, Case, LiveModel, Recording
from ..core.result import Fault, Stage, TensorInfo
from ..core.text import some_of
from ..core.tolerance import NamedMetric, Tolerance, tolerance_for
from ..verdict.gaps import Gap

Metrics = Mapping[str, Callable[..., Any]]  # the functions that the user has named, by name


def comparer_for(
    recording: Recording, live: LiveModel, tolerances: Sequence[Tolerance], metrics: Metrics
) -> Comparer:
    if recording.cases[0].postprocessed is not None:
        # The other tolerances may be written for what `postprocess` returns.
        general = [t for t in tolerances if not (t.output or t.has_metrics)]
        return _BeforePostprocess(_raw(recording), live, general)
    tolerances = [_with_function(tolerance, metrics) for tolerance in tolerances]
    names = (name for part in recording.parts for case in part.cases for name in case.outputs)
    applied = {name: tolerance_for(name, tolerances) for name in dict.fromkeys(names)}
    unmeasured = {
        n: t.metric for n, t in applied.items() if t and isinstance(t.metric, NamedMetric)
    }
    if unmeasured:
        return _WithoutMetric(recording, live, tolerances, unmeasured=unmeasured)
    return Comparer(recording, live, tolerances)


def gaps_for(comparer: Comparer | None, gaps: Sequence[Gap]) -> list[Gap]:
    """A mismatch that could not show has not been mended, so its gap is not strict here."""
    is_partial = isinstance(comparer, _BeforePostprocess | _WithoutMetric)
    return [
        replace(gap, strict=False) if is_partial and gap.stage in (None, Stage.COMPARE) else gap
        for gap in gaps
    ]


class _BeforePostprocess(Comparer):
    """A difference may be one that `postprocess` is there to excuse, and it may magnify a match."""

    def compare(
        self, case: Case, outputs: Sequence[Array], scorecard: Scorecard | None = None
    ) -> Comparison:
        return replace(super().compare(case, outputs), results=(), is_binding=False)

    def compare_types(self, parsed: Sequence[TensorInfo]) -> list[Fault]:
        return []

    def reservations(self, set_aside: Comparison | None) -> Outcome:
        found = "agree with eager torch's" if set_aside else "were not compared"
        if set_aside and set_aside.faults:
            found = f"differ from eager torch's ({set_aside.faults[0].message.splitlines()[0]})"
        return _no_verdict(
            "it is judged after postprocess, which needs the test's code and torch. "
            f"Before that, the outputs {found}"
        )


@dataclass(frozen=True, kw_only=True)
class _WithoutMetric(Comparer):
    """Shapes, types and NaNs are judged as they are beside a metric, but its figure is missing."""

    unmeasured: Mapping[str, NamedMetric]  # by output

    def compare(
        self, case: Case, outputs: Sequence[Array], scorecard: Scorecard | None = None
    ) -> Comparison:
        found = super().compare(case, outputs, scorecard)
        results = (result for result in found.results if result.name not in self.unmeasured)
        return replace(found, results=tuple(results))

    def reservations(self, set_aside: Comparison | None) -> Outcome:
        metric = next(iter(self.unmeasured.values()))
        remedy = (
            f"give --metric=FILE.py:{metric.name}"
            if metric.is_plain
            else "only a function at the top level of a file can be given with --metric"
        )
        return _no_verdict(
            f"{some_of(self.unmeasured)} is judged by metric={metric.name}, and a recording holds "
            f"no code: {remedy}"
        )


def _no_verdict(reason: str) -> Outcome:
    return Outcome(skipped=f"it ran, but {reason}", unchecked=(reason,))


def _with_function(tolerance: Tolerance, metrics: Metrics) -> Tolerance:
    named = tolerance.metric
    if isinstance(named, NamedMetric) and named.is_plain and named.name in metrics:
        return replace(tolerance, metric=metrics[named.name])
    return tolerance


def _raw(recording: Recording) -> Recording:
    cases, second_round = (
        tuple(replace(case, postprocessed=None, undecided={}) for case in given)
        for given in (recording.cases, recording.second_round)
    )
    source = recording.untransformed and _raw(recording.untransformed)
    return replace(recording, cases=cases, second_round=second_round, untransformed=source)

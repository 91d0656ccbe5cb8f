"""What a replay makes of a check that needs the test's own code: never a pass, unless it has it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..backends.isolation.worker import Worker
from ..compare.cases import Comparer
from ..core.outcome import Outcome
from ..core.recording import Recording
from ..core.result import Stage
from ..core.text import some_of
from ..core.tolerance import NamedMetric, Tolerance, tolerance_for
from ..verdict.gaps import Gap

OTHER_BACKEND = (
    "the test asks for onnx_backend, so it may do otherwise on each backend, and it was not "
    "recorded for this one"
)
Metrics = Mapping[str, Callable[..., Any]]  # the functions that the user has named, by name


@dataclass(frozen=True)
class _StandIn:
    """Lets shapes, types and NaNs be judged as they are beside a metric. Its figure is dropped."""

    metric: NamedMetric

    def __call__(self, *arguments: object) -> float:
        return 0


class WithoutCode:
    """The part of a check that can be made, and what has to be said of the rest."""

    def __init__(
        self,
        recording: Recording,
        tolerances: Sequence[Tolerance],
        metrics: Metrics,
    ) -> None:
        self.recording = recording
        self.tolerances = [_with_function(tolerance, metrics) for tolerance in tolerances]
        self._is_postprocessed = recording.cases[0].postprocessed is not None
        self._unmeasured: dict[str, NamedMetric] = {}  # by output
        if self._is_postprocessed:
            self.recording = _raw(recording)
            # The others may be written for what `postprocess` returns.
            self.tolerances = [t for t in self.tolerances if not (t.output or t.has_metrics)]
        cases = [case for part in recording.parts for case in part.cases]
        for name in dict.fromkeys(name for case in cases for name in case.outputs):
            tolerance = tolerance_for(name, self.tolerances)
            if tolerance and isinstance(tolerance.metric, _StandIn):
                self._unmeasured[name] = tolerance.metric.metric

    def lenient(self, gaps: Sequence[Gap]) -> list[Gap]:
        """A mismatch that could not show has not been mended."""
        is_partial = self._is_postprocessed or self._unmeasured
        return [
            replace(gap, strict=False) if is_partial and gap.stage in (None, Stage.COMPARE) else gap
            for gap in gaps
        ]

    def review(self, worker: Worker, comparer: Comparer, outcome: Outcome) -> None:
        if self._is_postprocessed:
            reason = _withdraw_raw_comparison(outcome)
        elif self._unmeasured:
            reason = self._withdraw_metrics(outcome)
        else:
            return
        if outcome.reached.order >= Stage.RUN.order:
            outcome.skipped = f"it ran, but {reason}"
            outcome.unchecked.append(reason)

    def _withdraw_metrics(self, outcome: Outcome) -> str:
        outcome.metrics = [m for m in outcome.metrics if m.name != _StandIn.__name__]
        outcome.outputs = [o for o in outcome.outputs if o.name not in self._unmeasured]
        metric = next(iter(self._unmeasured.values()))
        remedy = (
            f"give --metric=FILE.py:{metric.name}"
            if metric.is_plain
            else "only a function at the top level of a file can be given with --metric"
        )
        return (
            f"{some_of(self._unmeasured)} is judged by metric={metric.name}, and a recording holds "
            f"no code: {remedy}"
        )


def _with_function(tolerance: Tolerance, metrics: Metrics) -> Tolerance:
    if not isinstance(named := tolerance.metric, NamedMetric):
        return tolerance
    if named.is_plain and named.name in metrics:
        return replace(tolerance, metric=metrics[named.name])
    return replace(tolerance, metric=_StandIn(named), at_least=0)


def _raw(recording: Recording) -> Recording:
    cases = tuple(replace(case, postprocessed=None, undecided={}) for case in recording.cases)
    source = recording.untransformed and _raw(recording.untransformed)
    return replace(recording, cases=cases, untransformed=source)


def _withdraw_raw_comparison(outcome: Outcome) -> str:
    """A difference may be one that `postprocess` is there to excuse, and it may magnify a match."""
    wrong = [fault for fault in outcome.faults if fault.stage is Stage.COMPARE]
    outcome.faults = [fault for fault in outcome.faults if fault not in wrong]
    found = "agree with eager torch's" if outcome.outputs else "were not compared"
    outcome.outputs, outcome.metrics = [], []
    if wrong:
        found = f"differ from eager torch's ({wrong[0].message.splitlines()[0]})"
    return (
        "it is judged after postprocess, which needs the test's code and torch. "
        f"Before that, the outputs {found}"
    )

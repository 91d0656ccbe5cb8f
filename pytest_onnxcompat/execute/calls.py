"""The backend's stages: load, compile, run and compare. They need no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..backends.isolation.worker import Session
from ..compare.cases import Comparer
from ..compare.outputs import Comparison
from ..compare.scorecard import Scorecard
from ..compare.weakness import has_only_nan, weak_outputs
from ..core.outcome import Outcome
from ..core.progress import Progress
from ..core.recording import Array, Arrays, Case, Graph, Recording, Role
from ..core.result import LATER_CALLS, Cause, Fault, OutputResult, Stage, StageError, TensorInfo
from ..core.text import plural
from ..graph.validate import misfit
from ..report.wording import rounding_note
from ..verdict.gaps import Gap
from .carried import Carried, by_drift, by_itself, is_in_sequence
from .placing import placed

_NOTHING_TO_COMPARE = "it ran, but there is nothing to compare with. Give --inputs and --outputs"
_ONLY_NAN = Fault(
    Stage.COMPARE,
    Cause.ERROR,
    "nothing was compared: the expected outputs are NaN throughout",
    about="nothing compared",
    hint="give an example on which the model's result is a number",
)
_SAMPLE = 32  # cases, of which weak outputs are judged


def build(session: Session, recording: Recording, outcome: Outcome) -> Sequence[TensorInfo]:
    """Returns the graph's inputs and outputs as the runtime understood them, if it can tell."""
    graph = recording.graph
    try:
        with outcome.stage(Stage.LOAD):
            parsed = session.load()
        declared = {info.name: info.dtype for info in (*graph.inputs, *graph.outputs)}
        outcome.notes += [
            f"the runtime silently changed '{info.name}' from {declared[info.name]} to {info.dtype}"
            for info in parsed
            if declared.get(info.name) not in (None, info.dtype)
        ]
        with outcome.stage(Stage.COMPILE):
            session.compile([feed for feed in recording.feeds() if not misfit(graph, feed)])
    except StageError as error:
        raise StageError(*(fault.in_part(recording.part) for fault in error.faults)) from None
    finally:
        outcome.log = session.log
    return parsed


def run(session: Session, graph: Graph, feed: Arrays) -> list[Array]:
    if problem := misfit(graph, feed):
        hint = "declare the axes that vary in dynamic_shapes="
        raise StageError(Fault(Stage.RUN, Cause.ERROR, problem, hint=hint))
    outputs = session.run(feed)
    if len(outputs) != len(graph.outputs):
        problem = f"the graph has {len(graph.outputs)} outputs, but the runtime gave {len(outputs)}"
        raise StageError(Fault(Stage.COMPARE, Cause.MISMATCH, problem))
    return outputs


def run_cases(
    session: Session,
    comparer: Comparer,
    outcome: Outcome,
    is_expected: Callable[[Fault], bool] = lambda _: False,
    progress: Progress | None = None,
    gaps: Sequence[Gap] = (),
    carried: Carried | None = None,  # from the model's earlier graphs
) -> None:
    calls = _Calls(session, comparer, outcome, carried or Carried(), gaps)
    cases = comparer.recording.cases
    for number, case in enumerate(cases):
        if progress:
            progress.show(f"{number} of {plural(len(cases), 'call')} compared")
        # One known crash must not hide the other probes, but each may cost the whole timeout.
        if any(fault.cause.is_fatal and not is_expected(fault) for fault in calls.make(case)):
            break
    with outcome.stage(Stage.RUN if outcome.reached is Stage.RUN else Stage.COMPARE):
        calls.conclude()


class _Call(NamedTuple):
    outputs: list[Array] | None
    comparison: Comparison


class _Calls:
    def __init__(
        self,
        session: Session,
        comparer: Comparer,
        outcome: Outcome,
        carried: Carried,
        gaps: Sequence[Gap],
    ) -> None:
        self._session, self._comparer, self._outcome = session, comparer, outcome
        self._carried, self._gaps = carried, gaps
        self._recording = comparer.recording
        self._scorecard = Scorecard(comparer.recording, comparer.tolerances)
        self._remarks: list[str] = []
        self._more_remarks = 0
        # Of a long series of calls, only the first fault of a kind is told, and the rest counted.
        self._repeats: dict[tuple[object, ...], tuple[int, int]] = {}
        self._worst_of_data: dict[str, OutputResult] = {}

    def make(self, case: Case) -> Sequence[Fault]:
        if is_in_sequence(self._recording, case):
            outputs, comparison = self._step(case)
        else:
            outputs, comparison = self._call(case, case, self._scorecard)
        self._keep_results(case, comparison)
        self._outcome.log = self._session.log
        if self._tell(case, comparison.faults) and outputs is not None:
            self._outcome.wrong_outputs[case.name] = outputs
        return comparison.faults

    def _call(self, case: Case, fed: Case, scorecard: Scorecard | None) -> _Call:
        try:
            with self._outcome.stage(Stage.RUN):
                outputs = run(self._session, self._recording.graph, self._recording.feed(fed))
        except StageError as error:
            faults = tuple(replace(fault, probe=case.name) for fault in error.faults)
            return _Call(None, Comparison(faults=faults))
        with self._outcome.stage(Stage.COMPARE):
            return _Call(outputs, self._comparer.compare(case, outputs, scorecard))

    def _step(self, case: Case) -> _Call:
        """On the backend's own state. One that fails is taken again from eager's, to tell why."""
        recording, carried = self._recording, self._carried
        own = carried.own_case(recording, case)
        outputs, comparison = self._call(case, own or case, self._scorecard)
        faults = comparison.faults
        carried.may_be_rounding |= bool(comparison.only_rounding)
        carried.keep(recording, case, recording.named(outputs) if outputs else {})
        if faults and own and not any(fault.cause.is_fatal for fault in faults):
            outputs, alone = self._call(case, case, None)
            if alone.faults:
                faults = tuple(map(by_itself, alone.faults))
            elif recording.handed and all(f.output != recording.logits for f in faults):
                faults = ()  # the earlier graph's error, which was judged there, in an inner value
            elif carried.may_be_rounding:
                carried.restart(recording, case)
                return _Call(outputs, alone)
            else:  # after a step that was wrong, the state is off because of that
                faults = (
                    () if carried.is_spoilt else tuple(by_drift(f, alone.results) for f in faults)
                )
        carried.is_spoilt |= any(not fault.is_drift for fault in faults)
        return _Call(outputs, replace(comparison, faults=faults))

    def conclude(self) -> None:
        outcome, cases = self._outcome, self._recording.cases
        outcome.outputs += self._worst_of_data.values()
        for position, count in self._repeats.values():
            if count:
                fault = outcome.faults[position]
                more = f"{fault.message}\nand on {plural(count, LATER_CALLS)}"
                outcome.faults[position] = replace(fault, message=more)
        more = f" (and {self._more_remarks} more like it)" if self._more_remarks else ""
        outcome.notes += [remark + more for remark in self._remarks]
        if not all(case.outputs for case in cases):
            outcome.skipped = _NOTHING_TO_COMPARE
        elif not outcome.faults and has_only_nan(cases):
            outcome.faults.append(_ONLY_NAN)
            outcome.outputs.clear()
        else:
            metrics, faults, unchecked = self._scorecard.verdict()
            outcome.faults, reached = self._scorecard.with_figures([*outcome.faults, *faults])
            outcome.metrics += [*metrics, *reached]
            sample = dict.fromkeys([*range(len(cases))[:_SAMPLE], *range(len(cases))[-_SAMPLE:]])
            outcome.unchecked += [*unchecked, *weak_outputs([cases[index] for index in sample])]

    def _keep_results(self, case: Case, comparison: Comparison) -> None:
        for excuse in comparison.only_rounding:
            self._more_remarks += bool(self._remarks)
            self._remarks = self._remarks or [rounding_note(excuse)]
        if case.role is not Role.DATA:
            wrong = {fault.output for fault in comparison.faults}
            self._outcome.outputs += [
                result
                for result in comparison.results
                if result.name in wrong or not self._recording.is_beside_logits(result.name)
            ]
            return
        for result in comparison.results:
            known = self._worst_of_data.get(result.name, result)
            self._worst_of_data[result.name] = max(known, result, key=_badness)

    def _tell(self, case: Case, faults: Sequence[Fault]) -> bool:
        outcome, new = self._outcome, list[Fault]()
        role = Role.STEP if is_in_sequence(self._recording, case) else case.role
        for fault in faults:
            # A gap for one call must not cover the others by being the first.
            covering = tuple(gap.covers(fault) for gap in self._gaps)
            kind: tuple[object, ...] = (
                role,
                fault.stage,
                fault.cause,
                fault.output,
                fault.about,
                fault.symptom,
            )
            kind += (fault.is_drift, covering)
            if kind in self._repeats:
                position, count = self._repeats[kind]
                self._repeats[kind] = position, count + 1
                if position < len(outcome.faults):
                    first = outcome.faults[position]
                    size = first.size and max(first.size, fault.size or 0)
                    outcome.faults[position] = replace(first, size=size)
                continue
            if role is not Role.PROBE:
                self._repeats[kind] = len(outcome.faults) + len(new), 0
            new.append(placed(fault, case, self._recording, outcome))
        outcome.faults += new
        return bool(new)


def _badness(result: OutputResult) -> float:
    return float("inf") if result.max_scaled_error is None else result.max_scaled_error

"""Calling a loaded graph with each case of its recording, and adding up the comparisons."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..backends.isolation.worker import Session
from ..compare.cases import Comparer
from ..compare.outputs import Comparison
from ..compare.scorecard import Scorecard
from ..compare.weakness import has_only_nan, weak_outputs
from ..core.outcome import Outcome, Tracker
from ..core.progress import Progress
from ..core.recording import Array, Arrays, Case, Graph, Role
from ..core.result import (
    Cause,
    Fault,
    Goal,
    GoalState,
    OnlyRounding,
    OutputResult,
    Stage,
    StageError,
)
from ..core.text import plural
from ..graph.validate import misfit
from ..report.wording import rounding_note, with_repeats, wrong_by_drift, wrong_by_itself
from ..verdict.judge import Judge
from .carried import Carried, is_in_sequence
from .placing import doubted, placed, undecided

_ONLY_NAN = Fault(
    Stage.COMPARE,
    Cause.ERROR,
    "nothing was compared: the expected outputs are NaN throughout",
    about="nothing compared",
    hint="give an example on which the model's result is a number",
)
_SAMPLE = 32  # cases at each end of a long series, by which an output is found to prove little


def run(session: Session, graph: Graph, feed: Arrays) -> list[Array]:
    if problem := misfit(graph, feed):
        hint = "declare the axes that vary in dynamic_shapes="
        raise StageError(Fault(Stage.RUN, Cause.ERROR, problem, hint=hint))
    outputs = session.run(feed)
    if len(outputs) != len(graph.outputs):
        problem = f"the graph has {len(graph.outputs)} outputs, but the runtime gave {len(outputs)}"
        raise StageError(Fault(Stage.COMPARE, Cause.MISMATCH, problem))
    return outputs


class _Call(NamedTuple):
    outputs: list[Array] | None
    comparison: Comparison


class Calls:
    def __init__(
        self,
        session: Session,
        comparer: Comparer,
        tracker: Tracker,
        carried: Carried,
        judge: Judge | None,
    ) -> None:
        self.wrong_outputs: dict[str | None, Sequence[Array]] = {}
        #: Of the comparisons that are not binding, the first with a fault, or else any.
        self.set_aside: Comparison | None = None
        self._session, self._comparer, self._tracker = session, comparer, tracker
        self._carried, self._judge = carried, judge
        self._recording = comparer.recording
        self._scorecard = Scorecard(comparer.recording, comparer.tolerances)
        self._faults: dict[object, Fault] = {}  # by kind
        self._results: list[OutputResult] = []
        self._worst_of_data: dict[str, OutputResult] = {}  # by output
        self._only_rounding: list[OnlyRounding] = []

    def make_all(self, progress: Progress) -> None:
        cases, tracker = self._recording.cases, self._tracker
        try:
            for number, case in enumerate(cases):
                progress.show(f"{number} of {plural(len(cases), 'call')} compared")
                # A known crash must not hide the other probes, but each may cost a whole timeout.
                fatal = [fault for fault in self._make(case) if fault.cause.is_fatal]
                if not all(map(self._is_expected, fatal)):
                    break
            self._second_round(progress)
            with tracker.stage(
                Stage.RUN if tracker.outcome.reached is Stage.RUN else Stage.COMPARE
            ):
                tracker.outcome += self._conclusions()
        finally:  # a metric that raises must not hide what had been found
            tracker.add(faults=tuple(map(with_repeats, self._faults.values())))

    @property
    def _so_far(self) -> Outcome:
        return self._tracker.outcome + Outcome(faults=tuple(self._faults.values()))

    def _is_expected(self, fault: Fault) -> bool:
        return self._judge is not None and self._judge.expects(fault, self._so_far)

    def _second_round(self, progress: Progress) -> None:
        """It ends at its first fault. One on a doubtful input only leaves that goal unmet."""
        cases = self._recording.second_round
        has_failed = bool(cases and (self._so_far.faults or self._scorecard.verdict()[1]))
        for number, case in enumerate(cases):
            assert case.origin is not None
            goal, doubts = case.origin.goal or case.name, list[str]()
            if has_failed or self._faults:
                doubts = [f"not tried after the fault: {goal}"]
            else:
                progress.show(f"{number} of {plural(len(cases), 'further probe')} compared")
                scorecard = Scorecard(self._recording, self._comparer.tolerances)
                outputs, comparison = self._call(case, case, scorecard)
                doubts = [f"{goal}: {doubt}" for doubt in scorecard.verdict()[2]]
                if case.origin.doubt and comparison.faults:
                    doubts = [doubted(comparison.faults[0], case.origin)]
                else:
                    self._keep(case, outputs, comparison)
            self._tracker.add(goals=tuple(Goal(goal, GoalState.UNMET, why) for why in doubts[:1]))

    def _make(self, case: Case) -> Sequence[Fault]:
        if is_in_sequence(self._recording, case):
            outputs, comparison = self._step(case)
        else:
            outputs, comparison = self._call(case, case, self._scorecard)
        self._keep(case, outputs, comparison)
        return comparison.faults

    def _keep(self, case: Case, outputs: list[Array] | None, comparison: Comparison) -> None:
        if comparison.is_undecided:
            self._tracker.add(goals=(undecided(case),))
        self._keep_results(case, comparison)
        if self._keep_faults(case, comparison.faults) and outputs is not None:
            self.wrong_outputs[case.name] = outputs

    def _call(self, case: Case, fed: Case, scorecard: Scorecard | None) -> _Call:
        try:
            with self._tracker.stage(Stage.RUN):
                outputs = run(self._session, self._recording.graph, self._recording.feed(fed))
        except StageError as error:
            faults = tuple(replace(fault, probe=case.name) for fault in error.faults)
            return _Call(None, Comparison(faults=faults))
        with self._tracker.stage(Stage.COMPARE):
            comparison = self._comparer.compare(case, outputs, scorecard)
        if comparison.is_binding:
            return _Call(outputs, comparison)
        if not (self.set_aside and self.set_aside.faults):
            self.set_aside = comparison
        return _Call(outputs, replace(comparison, faults=()))

    def _step(self, case: Case) -> _Call:
        """A step starts from the backend's own state.

        One that fails is taken again from eager torch's state, which tells a step that is wrong
        by itself from the drift that earlier steps left in the state.
        """
        recording, carried = self._recording, self._carried
        own = carried.own_case(recording, case)
        outputs, comparison = self._call(case, own or case, self._scorecard)
        faults = comparison.faults
        carried.may_be_rounding |= bool(comparison.only_rounding)
        carried.keep(recording, case, recording.named(outputs) if outputs else {})
        if faults and own and not any(fault.cause.is_fatal for fault in faults):
            outputs, alone = self._call(case, case, None)
            if alone.faults:
                faults = tuple(map(wrong_by_itself, alone.faults))
            elif recording.handed and all(f.output != recording.logits for f in faults):
                faults = ()  # the error is an earlier graph's, and was judged there
            elif carried.may_be_rounding:
                carried.restart(recording, case)
                return _Call(outputs, alone)
            elif carried.is_spoilt:
                faults = ()  # the state is off because of a wrong step, which has its own fault
            else:
                faults = tuple(wrong_by_drift(fault, alone.results) for fault in faults)
        carried.is_spoilt |= any(not fault.is_drift for fault in faults)
        return _Call(outputs, replace(comparison, faults=faults))

    def _conclusions(self) -> Outcome:
        """What only all the calls together show, such as a metric."""
        cases, results = self._recording.cases, (*self._results, *self._worst_of_data.values())
        notes = (rounding_note(self._only_rounding),) if self._only_rounding else ()
        found, reservations = Outcome(notes=notes), self._comparer.reservations(self.set_aside)
        if not all(case.outputs for case in cases):
            return found + Outcome(outputs=results) + reservations
        if not (self._so_far.faults or self.set_aside) and has_only_nan(cases):
            self._faults[_ONLY_NAN.about] = _ONLY_NAN
            return found + reservations
        metrics, missed, unchecked = self._scorecard.verdict()
        faults, reached = self._scorecard.with_figures([*self._faults.values(), *missed])
        self._faults = dict(enumerate(faults))
        sample = dict.fromkeys([*range(len(cases))[:_SAMPLE], *range(len(cases))[-_SAMPLE:]])
        unchecked += weak_outputs([cases[index] for index in sample])
        found += Outcome(outputs=results, metrics=(*metrics, *reached), unchecked=tuple(unchecked))
        return found + reservations

    def _keep_results(self, case: Case, comparison: Comparison) -> None:
        self._only_rounding += comparison.only_rounding
        if comparison.notes:
            self._tracker.add(notes=comparison.notes)
        wrong = {fault.output for fault in comparison.faults}
        for result in comparison.results:
            if case.role is Role.DATA:
                known = self._worst_of_data.get(result.name, result)
                self._worst_of_data[result.name] = max(known, result, key=_badness)
            elif result.name in wrong or not self._recording.is_beside_logits(result.name):
                self._results.append(result)

    def _keep_faults(self, case: Case, faults: Sequence[Fault]) -> bool:
        """Of data and steps, only the first fault of a kind is kept, and the rest are counted.

        Returns whether any was new.
        """
        role = Role.STEP if is_in_sequence(self._recording, case) else case.role
        count = len(self._faults)
        for fault in faults:
            # A gap for one call must not cover the others by being the first.
            gaps = tuple(gap.covers(fault) for gap in self._judge.gaps) if self._judge else ()
            what = (fault.stage, fault.cause, fault.output, fault.about, fault.symptom)
            kind = object() if role is Role.PROBE else (role, *what, fault.is_drift, gaps)
            if first := self._faults.get(kind):
                size = first.size and max(first.size, fault.size or 0)
                self._faults[kind] = replace(first, size=size, repeats=first.repeats + 1)
            else:
                self._faults[kind] = placed(fault, case, self._recording, self._so_far)
        return len(self._faults) > count


def _badness(result: OutputResult) -> float:
    return float("inf") if result.max_scaled_error is None else result.max_scaled_error

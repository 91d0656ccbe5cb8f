"""Calling a loaded graph with each case of its recording, and adding up the comparisons."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..backends.isolation.worker import Session
from ..compare.cases import Comparer
from ..compare.outputs import Comparison
from ..compare.scorecard import Scorecard
from ..compare.weakness import has_only_nan, weak_outputs
from ..core.outcome import Outcome, Tracker
from ..core.progress import got_to
from ..core.recording import Array, Arrays, Case, Graph, Pieces, Role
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
from ..report.wording import (
    rounding_note,
    with_repeats,
    wrong_by_drift,
    wrong_by_itself,
    wrong_only_once,
)
from ..verdict.judge import Judge
from .carried import Carried, is_in_sequence
from .placing import doubted, placed, strayed, undecided
from .repeats import NAMES_OF_REACHING, goes_the_same_way, is_alike

_ONLY_NAN = Fault(
    Stage.COMPARE,
    Cause.ERROR,
    "nothing was compared: the expected outputs are NaN throughout",
    about="nothing compared",
    hint="give an example on which the model's result is a number",
)
CheckPieces = Callable[[Pieces], tuple[Sequence[Goal], Sequence[Case]]]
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
        self.further: Sequence[Case] = ()  # the probes that were made for this backend alone
        self._session, self._comparer, self._tracker = session, comparer, tracker
        self._carried, self._judge = carried, judge
        self._recording = comparer.recording
        self._scorecard = Scorecard(comparer.recording, comparer.tolerances)
        self._faults: dict[object, Fault] = {}  # by kind
        self._right: list[Case] = []  # the probes without a fault
        self._results: list[OutputResult] = []
        self._worst_of_data: dict[str, OutputResult] = {}  # by output
        self._only_rounding: list[OnlyRounding] = []

    def make_all(self, check_pieces: CheckPieces) -> None:
        cases, tracker = self._recording.cases, self._tracker
        try:
            for number, case in enumerate(cases):
                got_to(f"{number} of {plural(len(cases), 'call')} compared")
                # A known crash must not hide the other probes, but each may cost a whole timeout.
                fatal = [fault for fault in self._make(case) if fault.cause.is_fatal]
                if not all(map(self._is_expected, fatal)):
                    break
            self._second_round(check_pieces)
            with tracker.stage(
                Stage.RUN if tracker.outcome.reached is Stage.RUN else Stage.COMPARE
            ):
                tracker.outcome += self._conclusions()
        finally:  # a metric that raises must not hide what had been found
            tracker.add(faults=tuple(map(with_repeats, self._faults.values())))
            got_to("")

    @property
    def _so_far(self) -> Outcome:
        return self._tracker.outcome + Outcome(faults=tuple(self._faults.values()))

    def _is_expected(self, fault: Fault) -> bool:
        return self._judge is not None and self._judge.expects(fault, self._so_far)

    def _second_round(self, check_pieces: CheckPieces) -> None:
        """It ends at a fault that cannot be a known one."""
        cases, failed = self._recording.second_round, list[tuple[Case, _Call]]()
        pieces = self._recording.pieces
        known = [*self._so_far.faults, *self._scorecard.verdict()[1]] if cases or pieces else []
        is_over = not all(map(self._is_expected, known))
        if pieces and not is_over:
            got_to("comparing the graph piece by piece")
            with self._tracker.stage(Stage.RUN):
                goals, self.further = check_pieces(pieces)
            origins = {case.name: case.origin for case in self.further}
            self._tracker.add(goals=tuple(goals), origins={**self._so_far.origins, **origins})
            cases += tuple(self.further)
        for number, case in enumerate(cases):
            # A crash costs a new engine, and a time-out its whole limit, so neither is repeated.
            if is_over or any(f.cause.is_fatal and self._follows(case, f) for f in known):
                self._leave_unmet(case, "not tried after the fault")
                continue
            got_to(f"{number} of {plural(len(cases), 'further probe')} compared")
            if faults := (call := self._further_call(case)).comparison.faults:
                case, call = self._as_expected(case, call, [*cases, *(c for c, _ in failed)])
                faults = call.comparison.faults
                failed.append((case, call))
                known += filter(self._is_expected, faults)
                is_over = not all(any(is_alike(new, old) for old in known) for new in faults)
        self._keep_unless_repeated(failed)

    def _further_call(self, case: Case) -> _Call:
        """A fault on a doubtful input only leaves its goal unmet."""
        assert case.origin is not None
        goal, scorecard = _goal_of(case), Scorecard(self._recording, self._comparer.tolerances)
        outputs, comparison = self._call(case, case, scorecard)
        doubts = [f"{goal}: {doubt}" for doubt in scorecard.verdict()[2]]
        if case.origin.needs_only_numbers:
            faults = (fault for fault in comparison.faults if not fault.is_of_values)
            doubts, comparison = [], Comparison(faults=tuple(faults))
        if case.origin.doubt and comparison.faults:
            doubts, comparison = [doubted(comparison.faults[0], case.origin)], Comparison()
        elif not comparison.faults:
            self._keep(case, outputs, comparison)
        self._tracker.add(goals=tuple(Goal(goal, GoalState.UNMET, why) for why in doubts[:1]))
        return _Call(outputs, comparison)

    def _as_expected(self, case: Case, call: _Call, others: Sequence[Case]) -> tuple[Case, _Call]:
        """A probe that reaches a piece takes the name under which its fault is known, if any.

        How such an input is made depends on what the search tries first, and so do its name and
        the size of its error. Neither makes it another fault.
        """
        faults = call.comparison.faults
        if not (case.origin and case.origin.reaches_piece) or all(map(self._is_expected, faults)):
            return case, call
        taken = {fault.probe for fault in self._faults.values()}
        taken |= {c.name for c in others if c.origin and c.origin.reaches_piece} - {case.name}
        for name in (name for name in (case.name, *NAMES_OF_REACHING) if name not in taken):
            renamed = tuple(replace(f, probe=name, size=None, symptom=None) for f in faults)
            if all(map(self._is_expected, renamed)):
                comparison = replace(call.comparison, faults=renamed)
                return replace(case, name=name), call._replace(comparison=comparison)
        return case, call

    def _keep_unless_repeated(self, failed: Sequence[tuple[Case, _Call]]) -> None:
        """This comes after all the calls, since the right ones tell where a known fault ends."""
        is_over = False
        for case, (outputs, comparison) in failed:
            known = [*self._so_far.faults, *self._scorecard.verdict()[1]]
            new = tuple(f for f in comparison.faults if not self._is_repeat(f, case, known))
            if new and not is_over:
                self._keep(case, outputs, replace(comparison, faults=new))
                is_over = not all(map(self._is_expected, new))
            else:
                self._leave_unmet(case, "it has a fault that another input has shown")

    def _is_repeat(self, fault: Fault, case: Case, known: Sequence[Fault]) -> bool:
        """Never if it has a marker of its own, which would otherwise count as fixed."""
        gaps = self._judge.gaps if self._judge else ()
        if any(gap.covers(fault) and not any(map(gap.covers, known)) for gap in gaps):
            return False
        return any(is_alike(fault, old) and self._follows(case, old) for old in known)

    def _follows(self, case: Case, known: Fault) -> bool:
        """A fault of no single call, such as a missed metric, stands for one of the example."""
        recording, example = self._recording, self._recording.cases[0]
        cases = (*recording.cases, *recording.second_round, *self.further)
        shown_on = next((c for c in cases if c.name == known.probe), example)
        is_probe = shown_on.role is Role.PROBE
        return not is_probe or goes_the_same_way(case, shown_on, example, self._right)

    def _leave_unmet(self, case: Case, why: str) -> None:
        goals = (_goal_of(case), *(case.origin.other_goals if case.origin else ()))
        self._tracker.add(goals=tuple(Goal(g, GoalState.UNMET, f"{why}: {g}") for g in goals))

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
        if not comparison.faults and case.role is Role.PROBE:
            self._right.append(case)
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
            has_run = all(fault.output for fault in faults)  # no rounding excuses an error
            if alone.faults:
                faults = tuple(map(wrong_by_itself, alone.faults))
            elif has_run and recording.handed and all(f.output != recording.logits for f in faults):
                faults = ()  # the error is an earlier graph's, and was judged there
            elif has_run and carried.may_be_rounding:
                stars = [strayed(fault, case) for fault in faults if not fault.is_of_values]
                self._tracker.add(unchecked=tuple(stars[:1]))
                carried.restart(recording, case)
                return _Call(outputs, alone)
            elif carried.is_spoilt:
                faults = ()  # the state is off because of a wrong step, which has its own fault
            elif not self._call(case, own, None).comparison.faults:
                faults = tuple(map(wrong_only_once, faults))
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


def _goal_of(case: Case) -> str:
    return (case.origin and case.origin.goal) or case.name


def _badness(result: OutputResult) -> float:
    return float("inf") if result.max_scaled_error is None else result.max_scaled_error

"""The search on a torch model, which is watched while it runs in eager torch."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ...core.attribution import WatcherError
from ...core.exhaustion import exhaustion
from ...core.recording import Arrays, Case, Origin, Recording, Role
from ...core.text import describe_error
from ...model.arguments.arrays import output_arrays, to_tensor
from ...model.arguments.call import Tensors
from ...model.eager.hazards import NO_KEYS
from ...model.eager.limits import NO_LIMIT, TooCostly
from ...model.eager.runs import tolerating_failure
from ...model.reference import Reference
from ..goals import Refusal, Why, rejected, stopped
from ..observe.observation import Choice, DecisionPoint, Kind, Observation, OtherSide
from ..observe.observer import Observer, observe
from ..observe.source import is_deliberate
from ..search import Admitted, Scope, Search, Trial
from ..steadiness import differs_beyond_rounding
from .admission import Admission
from .hidden_modules import settle_modules
from .inputs import TorchRandom, arrays_of
from .text_lengths import settle_text_lengths

_UNWATCHED = Refusal(Why.STOPPED, "pytest-onnxcompat's own code failed on it")
_BACKSTOP = 8  # times the limit on other calls


class EagerSearch(Search):
    def __init__(self, reference: Reference, recording: Recording, scope: Scope) -> None:
        self.reference, eager, given = reference, reference.eager, []
        eager.runaways = 0  # what came before differs from one backend to the next
        self.exporter = reference.request.exporter
        self.is_dynamo = getattr(reference.request.settings, "exporter", None) == "dynamo"
        self.may_bake_numbers = not self.is_dynamo
        # The first and the last step show which sizes and branches the state reaches.
        steps = [case for case in recording.cases if case.role is Role.STEP]
        for case in (*reference.given, *steps[:1], *steps[1:][-1:]):
            seen = observe(eager, reference.tensors(case), NO_LIMIT)
            self.is_blind |= seen is None
            given.append(Trial(case, self.inputs_of(case), seen or Observation()))
        super().__init__(recording, scope, given, sum(t.numel() for t in eager.state.tensors))
        self.errors = eager.watcher_errors
        self._admission = Admission(reference, can_perturb=not self.is_blind)
        self._allowed = {hazard for trial in given for hazard in trial.seen.hazards}

    @property
    def calls(self) -> int:
        return self.reference.eager.calls

    def count_calls(self, number: int) -> None:
        self.reference.eager.calls += number

    def generator(self, *label: object) -> TorchRandom:
        return TorchRandom(self.reference.eager.generator(*label))

    def inputs_of(self, case: Case) -> Arrays:
        return arrays_of(case, self.reference.call.tensors)

    def tensors(self, arrays: Arrays) -> Tensors:
        """Those that are the example's stay the test's own, with their strides."""
        own = self.reference.call.tensors
        changed = (name for name, x in arrays.items() if x is not self.example[name])
        return {**own, **{name: to_tensor(arrays[name], own[name], copy=False) for name in changed}}

    def case_for(self, tensors: Arrays) -> Case | None:
        reference, given = self.reference, self.tensors(tensors)
        with tolerating_failure():  # the user's postprocess may reject them too
            return reference.case("", given, reference.eager.run_bounded(given))
        return None

    def _observed(self, tensors: Arrays, until: Choice | None = None) -> Observation | Refusal:
        eager, refusal = self.reference.eager, None
        observer = Observer(eager, allowed=self._allowed, known=self.usual.visible)
        observer.until = until
        try:
            outputs = eager.run_bounded(self.tensors(tensors), None if self.is_blind else observer)
        except WatcherError:
            refusal = _UNWATCHED
        except TooCostly as error:
            refusal = stopped(error)
        except Exception as error:
            if exhaustion(error):  # such as a full disk, which says nothing about the input
                raise
            refusal = rejected(describe_error(error, 1))
            last = [*observer.seen.decisions.items()][::-1]
            same_line = itertools.takewhile(lambda pair: pair[0].source == last[0][0].source, last)
            self.raising.update((p, d.outcome) for p, d in same_line if is_deliberate(error))
        observer.inputs = {}  # free them now, since the observer is in a reference cycle
        if observer.has_ended_early:
            return observer.seen
        if hazards := observer.seen.hazards - self._allowed:
            refusal = Refusal(Why.REJECTED, f"torch leaves the result undefined for {min(hazards)}")
        return refusal or observer.finish(outputs)

    def _admitted(
        self, name: str, origin: Origin, tensors: Arrays, seen: Observation
    ) -> Admitted | Refusal:
        with contextlib.suppress(WatcherError):
            return self._admission.case(name, origin, self.tensors(tensors), seen)
        return _UNWATCHED

    def settle_own(self) -> None:
        settle_modules(self, self.reference.eager.root)
        if part := self.reference.request.part:
            settle_text_lengths(self, part.longest)
        if self.is_blind and not self.errors:
            goal = "its branches"
            star = "the model fails while it is watched through a torch dispatch mode"
            self.goals.miss(goal, f"{star}, so {goal} were not looked for")

    def other_side(self, point: DecisionPoint, trial: Trial) -> OtherSide:
        """Found by forcing the model there."""
        if trial.seen.decisions[point].is_assertion:
            return OtherSide.RAISES
        if point.kind in (Kind.BRANCH, Kind.SIZE) and trial.seen.decisions[point].can_be_forced:
            with contextlib.suppress(WatcherError):
                return self.once((point, id(trial.seen)), partial(self._forced, point, trial))
        return OtherSide.DIFFERS

    def _forced(self, point: DecisionPoint, trial: Trial) -> OtherSide:
        observer = Observer(self.reference.eager, forced=point, known=self.usual.visible)
        outputs = observer.run(self.reference.eager, self.tensors(trial.tensors))
        if observer.error:
            return OtherSide.RAISES if is_deliberate(observer.error) else OtherSide.DIFFERS
        seen, own = observer.finish(outputs), trial.seen
        is_same = (seen.operators, seen.result) == (own.operators, own.result)
        return OtherSide.SAME if is_same else OtherSide.DIFFERS

    def rests_on_rounding(self, tensors: Arrays) -> bool:
        eager, given = self.reference.eager, self.tensors(tensors)
        with tolerating_failure():
            own = output_arrays(eager.run_bounded(given))
            exact = output_arrays(eager.run_in_float64(given, eager.limit_for(given)))
            return any(
                differs_beyond_rounding(exact[name].astype(x.dtype), x) for name, x in own.items()
            )
        return False

    @contextlib.contextmanager
    def allowing_empty_rows(self) -> Iterator[None]:
        before, self._allowed = self._allowed, self._allowed | {NO_KEYS}
        try:
            yield
        finally:
            self._allowed = before

    @contextlib.contextmanager
    def vouching(self) -> Iterator[None]:
        eager = self.reference.eager
        before, eager.effort = eager.effort, eager.effort * _BACKSTOP
        try:
            yield
        finally:
            eager.effort = before

    def begin_second_round(self) -> None:
        super().begin_second_round()
        if not self.leaves_range:  # float16 rounds far more coarsely than a perturbation does
            self._admission = replace(self._admission, is_coarse=True)

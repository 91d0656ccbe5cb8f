"""Trying candidate inputs in eager torch, within a budget of calls, and keeping some as probes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar, cast

import torch

from ..core.attribution import WatcherError
from ..core.exhaustion import exhaustion
from ..core.recording import Case, Origin, Recording, Role
from ..core.result import Goal
from ..core.text import describe_error
from ..model.arguments.axes import Axis
from ..model.arguments.call import Tensors
from ..model.eager.limits import NO_LIMIT, TooCostly
from ..model.eager.tensors import is_integer
from ..model.reference import Reference
from .admission import Admission, Admitted
from .domains.fields import as_fields
from .domains.integers import Integers
from .domains.kinds import Complex, Context, Domain, Draw, Flag, Floats, as_mask
from .goals import NO_CANDIDATE, UNSTEADY, Goals, Refusal, Why, stopped
from .observe.observation import DecisionPoint, Observation
from .observe.observer import Observer, observe
from .observe.recorder import Choice
from .observe.source import is_deliberate

T = TypeVar("T")
# A model is heavy if a call makes more elements than this, or if it has more weights. Each probe
# then costs a slow backend seconds, so it gets fewer.
_HEAVY_WORK, _HEAVY_WEIGHTS = 5e6, 2e7
_CALLS, _CALLS_IF_HEAVY = 400, 100  # at the start, and after each `renew_calls`
_GOALS_IN_A_BUDGET = 10  # one decision point may take this share of the calls
_UNWATCHED = Refusal(Why.STOPPED, "pytest-onnxcompat's own code failed on it")
_GLANCE = 1024  # elements, which nearly always show that two large inputs differ


@dataclass(frozen=True)
class Trial:
    """A case, and what was seen while eager torch ran it."""

    case: Case
    tensors: Tensors
    seen: Observation


class Search:
    def __init__(
        self, reference: Reference, recording: Recording, axes: Sequence[Axis], stays_in_range: bool
    ) -> None:
        reference.eager.runaways = 0  # what came before differs from one backend to the next
        self.leaves_range = not stays_in_range
        self.reference, self.recording = reference, recording
        self.example = reference.call.tensors
        self.is_dynamo = getattr(reference.request.settings, "exporter", None) == "dynamo"
        #: The user's cases, and then the probes that were kept.
        self.trials: list[Trial] = []
        #: Kept apart, since an input that may be illegal meets no goal.
        self.doubtful: list[Trial] = []
        #: By name, sizes at which eager torch is slightly unsteady. A goal may still need one.
        self.unsteady: dict[str, Trial] = {}
        self.goals, self.effort = Goals(), reference.request.effort
        self.is_in_second_round = False
        #: Why the latest candidates were not kept, and the same for those that changed each input.
        self.refusal = NO_CANDIDATE
        self.refusals: dict[str, Refusal] = {}
        self.pursued: dict[DecisionPoint, Refusal] = {}  # each with why it may be open still
        self.raising: set[Choice] = set()  # the last decisions before the model rejected an input
        self.assumed: set[str] = set()  # the inputs whose structure the user's probes confirm
        self._asked: set[Hashable] = set()
        self._answers: dict[Hashable, tuple[object, int]] = {}  # each with the calls that it took
        self.is_blind = False  # whether the model fails when observed, though it runs otherwise
        # The first and the last step show which sizes and branches the state reaches.
        steps = [case for case in recording.cases if case.role is Role.STEP]
        for case in (*reference.given, *steps[:1], *steps[1:][-1:]):
            tensors = reference.tensors(case)
            seen = observe(reference.eager, tensors, NO_LIMIT)
            self.is_blind |= seen is None
            self.trials.append(Trial(case, tensors, seen or Observation()))
        self.usual = self.trials[0].seen  # what the example does
        self.domains = {name: domain_of(reference, name, self.usual, axes) for name in self.example}
        self.weights = sum(tensor.numel() for tensor in reference.eager.state.tensors)
        self.is_heavy = sum(self.usual.work) > _HEAVY_WORK or self.weights > _HEAVY_WEIGHTS
        self._calls = (_CALLS_IF_HEAVY if self.is_heavy else _CALLS) * self.effort
        self.calls_for_one = self._calls / self.effort / _GOALS_IN_A_BUDGET
        self.renew_calls()
        self._admission = Admission(reference, can_perturb=not self.is_blind)
        self._allowed = {hazard for trial in self.trials for hazard in trial.seen.hazards}

    @property
    def has_calls_left(self) -> bool:
        return self.reference.eager.calls < self._last_call

    def renew_calls(self) -> None:
        self._last_call = self.reference.eager.calls + self._calls

    @contextlib.contextmanager
    def allowing(self, hazard: str) -> Iterator[None]:
        before, self._allowed = self._allowed, self._allowed | {hazard}
        try:
            yield
        finally:
            self._allowed = before

    def begin_second_round(self) -> None:
        self.renew_calls()
        self.is_in_second_round = True
        if not self.leaves_range:  # float16 rounds far more coarsely than a perturbation does
            self._admission = replace(self._admission, is_coarse=True)

    def settled_goals(self) -> tuple[Goal, ...]:
        if errors := self.reference.eager.watcher_errors:
            self.goals.miss(
                "a complete search",
                "the search for probes is incomplete, since pytest-onnxcompat's own code failed "
                f"while it watched the model ({errors[0][:120]}). Please report that",
            )
        elif self.is_blind:
            goal = "its branches"
            star = "the model fails while it is watched through a torch dispatch mode"
            self.goals.miss(goal, f"{star}, so {goal} were not looked for")
        return self.goals.all(self.effort, 1 / _GOALS_IN_A_BUDGET)

    def free_name(self, label: str, others: Iterable[str] = ()) -> str:
        """The label, with a number after it if a probe has it already."""
        taken = {*others, *(trial.case.name for trial in (*self.trials, *self.doubtful))}
        names = (f"{label} {number}" if number > 1 else label for number in itertools.count(1))
        return next(name for name in names if name not in taken)

    def may_leave_range(self, name: str) -> bool:
        """A graph in reduced precision was made for the example's range, unless one is declared."""
        return self.leaves_range or name in self.reference.ranges

    def draws(self, *label: object, attempt: int = 0) -> dict[str, Draw]:
        """A `Draw` for each input, at the example's size. The label and the attempt seed them."""
        label += (attempt,) if attempt else ()
        generator = self.reference.eager.generator(*label)
        return {name: Draw(tuple(t.shape), generator) for name, t in self.example.items()}

    def observe(
        self, tensors: Tensors, key: Hashable = None, until: Choice | None = None
    ) -> Observation | None:
        """None where eager torch rejects the inputs, or leaves their result undefined.

        `key` identifies inputs that may be asked about again. The first time, the run ends early
        if the model decides as in `until`, and the observation then goes only that far.
        """
        is_once = key is not None and not (until and key not in self._asked)
        ask = partial(self._observed, tensors, until=None if is_once else until)
        seen = self.once(key, ask) if is_once else ask()
        self._asked.add(key)
        if isinstance(seen, Refusal):
            self._refuse(tensors, seen)
            return None
        return seen

    def _observed(self, tensors: Tensors, until: Choice | None = None) -> Observation | Refusal:
        eager, refusal = self.reference.eager, None
        observer = Observer(eager, allowed=self._allowed, known=self.usual.visible)
        observer.until = until
        try:
            outputs = eager.run_bounded(tensors, None if self.is_blind else observer)
        except WatcherError:
            refusal = _UNWATCHED
        except TooCostly as error:
            refusal = stopped(error)
        except Exception as error:
            if exhaustion(error):  # such as a full disk, which says nothing about the input
                raise
            refusal = Refusal(
                Why.REJECTED, f"eager torch rejects it ({describe_error(error, 1)[:120]})"
            )
            last = [*observer.seen.decisions.items()][::-1]
            same_line = itertools.takewhile(lambda pair: pair[0].source == last[0][0].source, last)
            self.raising.update((p, d.outcome) for p, d in same_line if is_deliberate(error))
        observer.inputs = {}  # free them now, since the observer is in a reference cycle
        if observer.has_ended_early:
            return observer.seen
        if hazards := observer.seen.hazards - self._allowed:
            refusal = Refusal(Why.REJECTED, f"torch leaves the result undefined for {min(hazards)}")
        return refusal or observer.finish(outputs)

    def once(self, key: Hashable, work: Callable[[], T]) -> T:
        """Calls of the model that were made before are not made again, but count as they did.

        Many decision points try the same inputs, such as zeros, and one run answers for them all.
        """
        eager = self.reference.eager
        if key in self._answers:
            answer, calls = self._answers[key]
            eager.calls += calls
            return cast(T, answer)
        before, answer = eager.calls, work()
        self._answers[key] = answer, eager.calls - before
        return answer

    def first_of(self, name: str, origin: Origin, attempts: Iterable[Tensors]) -> Trial | None:
        """Keep the first attempt that is new and is admitted, as the probe of this name."""
        self.refusal = NO_CANDIDATE
        for tensors in attempts:
            if any(all(repeats(tensors[n], t.tensors[n]) for n in tensors) for t in self.trials):
                continue
            seen = self.observe(tensors)
            if seen and (trial := self.keep(name, origin, tensors, seen)):
                return trial
        return None

    def keep(self, name: str, origin: Origin, tensors: Tensors, seen: Observation) -> Trial | None:
        changed = self._changed(tensors)
        origin = replace(
            origin,
            changed=origin.changed or changed,
            has_new_integers=any(not tensors[name].is_floating_point() for name in changed),
            goal=(origin.goal or origin.special) if self.is_in_second_round else None,
        )
        admitted: Admitted | Refusal = _UNWATCHED
        with contextlib.suppress(WatcherError):
            admitted = self._admission.case(name, origin, tensors, seen)
        if isinstance(admitted, Refusal):
            self._refuse(tensors, admitted)
            return None
        trial = Trial(admitted.case, tensors, seen)
        if not admitted.is_steady:
            self.unsteady[name] = trial
            self._refuse(tensors, UNSTEADY)
            return None
        (self.doubtful if origin.doubt else self.trials).append(trial)
        return trial

    def _changed(self, tensors: Tensors) -> tuple[str, ...]:
        pairs = ((name, tensor, self.example[name]) for name, tensor in tensors.items())
        return tuple(name for name, new, old in pairs if new is not old and not repeats(new, old))

    def _refuse(self, tensors: Tensors, refusal: Refusal) -> None:
        self.refusal = max(self.refusal, refusal)
        for name in self._changed(tensors):
            self.refusals[name] = max(self.refusals.get(name, refusal), refusal)


def domain_of(
    reference: Reference, name: str, seen: Observation, axes: Sequence[Axis] = ()
) -> Domain:
    tensors = reference.call.tensors
    example, declared = tensors[name], reference.ranges.get(name)
    if not example.numel():
        return Domain(example, declared)
    if example.is_complex():
        return Complex(example)
    sizes = {size for other, t in tensors.items() if other != name for size in t.shape}
    dynamic = {axis.index for axis in axes if axis.input == name}
    context = Context(declared, seen.lookups.get(name, ()), sizes, dynamic, seen.uses.get(name, ()))
    if special := as_fields(example, context) or as_mask(example, context):
        return special
    if example.is_floating_point():
        return Floats(example, declared)
    return Integers(example, declared, context=context) if is_integer(example) else Flag(example)


def repeats(new: torch.Tensor, old: torch.Tensor) -> bool:
    """Whether `new` has nothing to add. Unlike in `is_same`, a NaN in it matches any value."""
    if new.shape != old.shape:
        return False
    starts = new.flatten()[:_GLANCE], old.flatten()[:_GLANCE]
    return all(((a == b) | (a != a)).all() for a, b in (starts, (new, old)))

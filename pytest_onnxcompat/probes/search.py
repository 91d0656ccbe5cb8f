"""Trying candidate inputs on the model, within a budget of calls, and keeping some as probes."""

from __future__ import annotations

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar, cast

from ..compare.outputs import is_float
from ..core.recording import Array, Arrays, Case, Origin, Recording, Role
from ..core.result import Goal
from ..graph.axes import Axis
from .domains.kinds import Draw, Random, Range
from .domains.reading import domains_of
from .goals import NO_CANDIDATE, UNSTEADY, Goals, Refusal
from .observe.observation import Choice, DecisionPoint, Observation, OtherSide

T = TypeVar("T")
# A model is heavy if a call makes more elements than this, or if it has more weights. Each probe
# then costs a slow backend seconds, so it gets fewer.
_HEAVY_WORK, _HEAVY_WEIGHTS = 5e6, 2e7
_CALLS, _CALLS_IF_HEAVY = 400, 100  # at the start, and after each `renew_calls`
_GOALS_IN_A_BUDGET = 10  # one decision point may take this share of the calls
_GLANCE = 1024  # elements, which nearly always show that two large inputs differ


@dataclass(frozen=True)
class Trial:
    """A case, and what was seen while the model ran it."""

    case: Case
    tensors: Arrays  # the case's inputs, but with complex numbers as such
    seen: Observation


class Admitted(NamedTuple):
    case: Case
    is_steady: bool = True  # False only for a slightly unsteady size, which a goal may yet need


@dataclass(frozen=True)
class Scope:
    """What the user has asked of a search."""

    axes: Sequence[Axis]  # those that vary
    ranges: Mapping[str, Range]
    stays_in_range: bool  # values stay within the example's range, unless `ranges` has another
    effort: float
    is_on: bool  # or else only the user's own inputs are held against the goals


class Search(ABC):
    """The generators are written against this. A torch model and a file each have a subclass."""

    exporter: str | None = None
    is_dynamo = False
    may_bake_numbers = False  # as a trace does with `.item()`
    is_blind = False  # whether the model fails when observed, though it runs otherwise

    def __init__(
        self, recording: Recording, scope: Scope, given: Sequence[Trial], weights: int
    ) -> None:
        """`given` has the user's cases, the example first. `weights` is their number."""
        self.recording, self.ranges, self.weights = recording, scope.ranges, weights
        self.leaves_range, self.is_on = not scope.stays_in_range, scope.is_on
        self.example, self.usual = given[0].tensors, given[0].seen
        self.given = [trial.case for trial in given if trial.case.role is Role.PROBE]
        #: The user's cases, and then the probes that were kept.
        self.trials = list(given)
        #: Kept apart, since an input that may be illegal meets no goal.
        self.doubtful: list[Trial] = []
        #: By name, sizes at which the model is slightly unsteady. A goal may still need one.
        self.unsteady: dict[str, Trial] = {}
        self.goals, self.effort = Goals(), scope.effort
        self.is_in_second_round = False
        #: Why the latest candidates were not kept, and the same for those that changed each input.
        self.refusal = NO_CANDIDATE
        self.refusals: dict[str, Refusal] = {}
        self.pursued: dict[DecisionPoint, Refusal] = {}  # each with why it may be open still
        self.raising: set[Choice] = set()  # the last decisions before the model rejected an input
        self.assumed: set[str] = set()  # the inputs whose structure the user's probes confirm
        self._asked: set[Hashable] = set()
        self._answers: dict[Hashable, tuple[object, int]] = {}  # each with the calls that it took
        self.errors: list[str] = []  # of our own code
        self.domains = domains_of(self.example, scope.ranges, self.usual, scope.axes)
        self.is_heavy = sum(self.usual.work) > _HEAVY_WORK or self.weights > _HEAVY_WEIGHTS
        self._calls = (_CALLS_IF_HEAVY if self.is_heavy else _CALLS) * self.effort
        self.calls_for_one = self._calls / self.effort / _GOALS_IN_A_BUDGET
        self.renew_calls()

    @property
    @abstractmethod
    def calls(self) -> int:
        """How often the model has run."""

    @abstractmethod
    def count_calls(self, number: int) -> None: ...

    @abstractmethod
    def generator(self, *label: object) -> Random:
        """The same label gives the same numbers."""

    @abstractmethod
    def inputs_of(self, case: Case) -> Arrays: ...

    @abstractmethod
    def case_for(self, tensors: Arrays) -> Case | None:
        """With the model's outputs, and no questions asked. None if the model fails."""

    @abstractmethod
    def _observed(self, tensors: Arrays, until: Choice | None = None) -> Observation | Refusal: ...

    @abstractmethod
    def _admitted(
        self, name: str, origin: Origin, tensors: Arrays, seen: Observation
    ) -> Admitted | Refusal:
        """A case, if a correct graph must agree with the model on these inputs."""

    @abstractmethod
    def settle_own(self) -> None:
        """Settle the goals that only this kind of model has."""

    def probe_own(self) -> None:  # noqa: B027 (most have none)
        """Make the first round's probes that only this kind of model has."""

    def other_side(self, point: DecisionPoint, trial: Trial) -> OtherSide:
        return OtherSide.DIFFERS

    def rests_on_rounding(self, tensors: Arrays) -> bool:
        """In a way that admission misses, as for a sum that was steered to zero."""
        return False

    def allowing_empty_rows(self) -> contextlib.AbstractContextManager[None]:
        """Admit attention that has no key to attend to."""
        return contextlib.nullcontext()

    def vouching(self) -> contextlib.AbstractContextManager[None]:
        """The cost of a size has been estimated, so the limit on a call is only a backstop."""
        return contextlib.nullcontext()

    @property
    def has_calls_left(self) -> bool:
        return self.calls < self._last_call

    def renew_calls(self) -> None:
        self._last_call = self.calls + self._calls

    def begin_second_round(self) -> None:
        self.renew_calls()
        self.is_in_second_round = True

    def settled_goals(self) -> tuple[Goal, ...]:
        self.settle_own()
        if self.errors:
            self.goals.miss(
                "a complete search",
                "the search for probes is incomplete, since pytest-onnxcompat's own code failed "
                f"while it watched the model ({self.errors[0][:120]}). Please report that",
            )
        return self.goals.all(self.effort, 1 / _GOALS_IN_A_BUDGET)

    def free_name(self, label: str, others: Iterable[str] = ()) -> str:
        """The label, with a number after it if a probe has it already."""
        taken = {*others, *(trial.case.name for trial in (*self.trials, *self.doubtful))}
        names = (f"{label} {number}" if number > 1 else label for number in itertools.count(1))
        return next(name for name in names if name not in taken)

    def may_leave_range(self, name: str) -> bool:
        """A graph in reduced precision was made for the example's range, unless one is declared."""
        return self.leaves_range or name in self.ranges

    def draws(self, *label: object, attempt: int = 0) -> dict[str, Draw]:
        """A `Draw` for each input, at the example's size. The label and the attempt seed them."""
        label += (attempt,) if attempt else ()
        generator = self.generator(*label)
        return {name: Draw(tuple(t.shape), generator) for name, t in self.example.items()}

    def observe(
        self, tensors: Arrays, key: Hashable = None, until: Choice | None = None
    ) -> Observation | None:
        """None where the model rejects the inputs, or leaves their result undefined.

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

    def once(self, key: Hashable, work: Callable[[], T]) -> T:
        """Calls of the model that were made before are not made again, but count as they did.

        Many decision points try the same inputs, such as zeros, and one run answers for them all.
        """
        if key in self._answers:
            answer, calls = self._answers[key]
            self.count_calls(calls)
            return cast(T, answer)
        before, answer = self.calls, work()
        self._answers[key] = answer, self.calls - before
        return answer

    def first_of(self, name: str, origin: Origin, attempts: Iterable[Arrays]) -> Trial | None:
        """Keep the first attempt that is new and is admitted, as the probe of this name."""
        self.refusal = NO_CANDIDATE
        for tensors in attempts:
            if any(all(repeats(tensors[n], t.tensors[n]) for n in tensors) for t in self.trials):
                continue
            seen = self.observe(tensors)
            if seen and (trial := self.keep(name, origin, tensors, seen)):
                return trial
        return None

    def keep(self, name: str, origin: Origin, tensors: Arrays, seen: Observation) -> Trial | None:
        changed = self._changed(tensors)
        origin = replace(
            origin,
            changed=origin.changed or changed,
            has_new_integers=any(not is_float(tensors[name]) for name in changed),
            goal=(origin.goal or origin.special) if self.is_in_second_round else None,
        )
        admitted = self._admitted(name, origin, tensors, seen)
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

    def _changed(self, tensors: Arrays) -> tuple[str, ...]:
        pairs = ((name, tensor, self.example[name]) for name, tensor in tensors.items())
        return tuple(name for name, new, old in pairs if new is not old and not repeats(new, old))

    def _refuse(self, tensors: Arrays, refusal: Refusal) -> None:
        self.refusal = max(self.refusal, refusal)
        for name in self._changed(tensors):
            if tensors[name].shape == self.example[name].shape:  # or the size may be the reason
                self.refusals[name] = max(self.refusals.get(name, refusal), refusal)


def repeats(new: Array, old: Array) -> bool:
    """Whether `new` has nothing to add. A NaN in it matches any value."""
    if new.shape != old.shape:
        return False
    starts = new.flat[:_GLANCE], old.flat[:_GLANCE]
    return all(((a == b) | (a != a)).all() for a, b in (starts, (new, old)))

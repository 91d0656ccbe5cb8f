"""Looking for a legal input of the whole model that gets to where a piece differs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...compare.cases import Comparer
from ...core.recording import Array, Arrays, Case, Origin, Recording
from ...core.result import Goal, GoalState
from ...pieces.cutting import Piece
from ...pieces.steering import Conformed, Steering
from ...pieces.suspect import Suspect
from ...pieces.targets import Target, listed
from ...verdict.stars import with_code
from ..domains.integers import Integers
from ..domains.kinds import Complex, Floats, clamped
from ..goals import NO_CANDIDATE, UNSTEADY
from ..search import Search
from .doubts import how_to_settle

_TARGETS, _PLACES = 4, 3  # the most that are aimed at for one kind of piece
_CLEARLY = 10  # times the tolerance. A smaller error might not show on every machine
_TRIES = 300  # inputs for one kind of piece, or a tenth as many for a heavy model
_REDRAWS = 12


@dataclass
class Reaching:
    search: Search
    recording: Recording  # with the graph that the pieces are from
    suspect: Suspect
    goal: str
    steering: Callable[[Piece, Conformed], Steering]
    known: Sequence[Case]  # the probes so far
    _nearest: tuple[float, Sequence[float]] = (math.inf, ())
    _arriving: Sequence[Array] = ()  # what the piece got for the last input that was tried
    _hidden: str | None = None  # why an input that got there shows nothing

    def outcome(self) -> Goal:
        """A probe that was found is left with the search."""
        every = self.suspect.targets
        # The furthest may be the easiest, since any input that goes their way gets far enough.
        if not (targets := [*every[:_TARGETS], *every[_TARGETS:][-2:]]):
            return Goal(self.goal, GoalState.RULED_OUT, self.suspect.why_impossible)
        with self.suspect:
            # A doubtful probe gives only a star, so a legal one is looked for first.
            for is_doubtful in (False, True):
                if self._is_shown_by(is_doubtful) or self._is_reached(targets, is_doubtful):
                    return Goal(self.goal)
            if self._needs_another_structure(targets):
                why = "it takes an input without the structure that all of the test's inputs have"
                return Goal(self.goal, GoalState.RULED_OUT, why)
        if self.suspect.is_decided_by_rounding:
            why = "it differs only at a jump, and rounding in the layers before it decides the side"
            return Goal(self.goal, GoalState.RULED_OUT, why)
        how_near = self._hidden or "no legal input that was tried gets there"
        if not self._hidden and self._nearest[1]:
            how_near += f", and the nearest gives it {listed(self._nearest[1])}"
        star = (
            f"the graph differs from the model on {with_code(self.goal)}, where it has "
            f"{self.suspect.operators}. {targets[0]}, but {how_near}. To check it, give such an "
            "input in probes="
        )
        return Goal(self.goal, GoalState.UNMET, star)

    def _is_shown_by(self, is_doubtful: bool) -> bool:
        """If a known probe gets there, another would only give the same fault a second name."""
        known = (c for c in self.known if bool(c.origin and c.origin.doubt) == is_doubtful)
        for case, steering in itertools.product(known, self._steerings):
            tensors = self.search.inputs_of(case)
            is_alike = all(tensor.shape == self.start[n].shape for n, tensor in tensors.items())
            if is_alike and self._gets_there(steering, tensors) and self._excess(case) > 1:
                return True
        return False

    def _is_reached(self, targets: Sequence[Target], is_doubtful: bool) -> bool:
        candidates_for = self._doubtful if is_doubtful else self._legal
        tries = int(_TRIES * self.search.effort / (10 if self.search.is_heavy else 1))
        steerings, weak = self._steerings, list[tuple[float, Arrays, Target]]()
        for steering in steerings:
            candidates = candidates_for(steering, targets)
            for changes in itertools.islice(candidates, tries // len(steerings)):
                tensors = {**self.start, **changes}
                if (
                    not self._gets_there(steering, tensors)
                    or (excess := self._try(tensors)) is None
                ):
                    continue
                target = min(targets, key=lambda t: t.nearest(self._arriving)[0])
                if excess > 1 and (excess < _CLEARLY or self.search.rests_on_rounding(tensors)):
                    weak.append((excess, tensors, target))
                # Where the steps say nothing of these inputs, the whole model has the last word.
                elif excess <= 1 and (self._hidden or steering.is_as_traced(tensors)):
                    self._hidden = (
                        "on the inputs that get there, later operators hide the difference"
                    )
                elif self._keep(tensors, target, is_doubtful):
                    return True
        weak.sort(key=lambda found: -found[0])
        return any(self._keep(*found[1:], is_doubtful) for found in weak[:_TARGETS])

    def _needs_another_structure(self, targets: Sequence[Target]) -> bool:
        """Whether it differs on unsorted values, say, which the user's probes have ruled out."""
        return any(
            changes.keys() & self.search.assumed
            and self._gets_there(steering, {**self.start, **changes})
            for steering in self._steerings
            for changes in steering.planted(targets)
        )

    def _legal(self, steering: Steering, targets: Sequence[Target]) -> Iterator[Arrays]:
        """The cheap ones first."""
        shifts = {
            n: {x.size: x.shift for x in d.context.lookups} for n, d in self._integers.items()
        }
        ways = (steering.planted(targets), steering.from_tables(shifts), steering.scaled())
        for changes in itertools.chain(
            *ways, self._redrawn(steering), steering.descending(targets)
        ):
            legal = {n: x for n in changes if (x := self._conformed(n, changes[n])) is not None}
            if any(not _is_same(tensor, self.start[name]) for name, tensor in legal.items()):
                yield legal

    def _redrawn(self, steering: Steering) -> Iterator[Arrays]:
        """Large floats of both signs, and few integers, whose repeats make counts and ties."""
        for number in range(_REDRAWS):
            draws, changes = self.search.draws("reaching", attempt=number), {}
            for name in steering.sources:
                if isinstance(domain := self.search.domains[name], Floats):
                    changes[name] = draws[name].normal() * domain.magnitude * 4 ** (number % 4)
                elif isinstance(domain, Integers):
                    low, high = domain.whole_range()
                    high = high if number % 2 else min(high, low + 1 + number // 4)
                    values = domain.between(draws[name], low, high, has_ends=False)
                    changes[name] = self.start[name] if values is None else values
            yield changes

    def _doubtful(self, steering: Steering, targets: Sequence[Target]) -> Iterator[Arrays]:
        """Integers beyond those that the example shows to be legal."""
        for changes in steering.planted(targets):
            free = {n: d for n, d in self._integers.items() if n in changes and not d.is_bounded}
            if free:
                yield {name: domain.cast(changes[name]) for name, domain in free.items()}

    @property
    def _integers(self) -> dict[str, Integers]:
        return {n: d for n, d in self.search.domains.items() if isinstance(d, Integers)}

    def _conformed(self, name: str, values: Array) -> Array | None:
        domain, may_leave = self.search.domains[name], self.search.may_leave_range(name)
        if isinstance(domain, Complex):
            return domain.cast(values) if may_leave else None
        if domain.is_pinned or not isinstance(domain, Floats | Integers):
            return None
        if isinstance(domain, Integers):
            values = clamped(values, *domain.whole_range() if may_leave else domain.span)
            return self._without_doubted_repeats(name, domain.conformed(values))
        return domain.conformed(values if may_leave else values.clip(*domain.span))

    def _without_doubted_repeats(self, name: str, values: Array | None) -> Array | None:
        """Where all legal inputs have distinct values, as indices may, repeats earn only a star."""
        domain, legal = self._integers[name], (trial.tensors[name] for trial in self.search.trials)
        if values is None or not domain.is_distinct or not domain.repeats_in(values).any():
            return values
        if any(domain.repeats_in(tensor).any() for tensor in legal):
            return values
        values = domain.ordered(np.where(domain.repeats_in(values), self.start[name], values))
        return None if domain.repeats_in(values).any() else values

    @cached_property
    def _steerings(self) -> list[Steering]:
        return [self.steering(piece, self._conformed) for piece in self.suspect.pieces[:_PLACES]]

    @property
    def start(self) -> Arrays:
        """The inputs that the pieces were cut on."""
        return self._steerings[0].start

    def _gets_there(self, steering: Steering, tensors: Arrays) -> bool:
        if (arriving := steering.arriving(tensors)) is None:
            return False
        self._arriving = arriving
        self._nearest = min(self._nearest, self.suspect.targets[0].nearest(self._arriving))
        return self.suspect.differs_on(steering.piece, self._arriving)

    def _try(self, tensors: Arrays) -> float | None:
        """How wrong the whole graph is on these inputs, in multiples of the tolerance."""
        if case := self.search.case_for(tensors):
            return self._excess(case)
        is_raw = self.search.recording.cases[0].postprocessed is None
        who = "the model" if is_raw else "the model or postprocess"
        self._hidden = self._hidden or f"{who} rejects the inputs that get there"
        return None

    def _excess(self, case: Case) -> float:
        """By the outputs themselves, since `postprocess` is the backend's to be judged by."""
        recording = self.recording
        if (outputs := self.suspect.run_whole(recording.feed(case))) is None:
            return math.inf
        case = replace(case, postprocessed=None, origin=Origin("", leaves_range=True))
        found = Comparer(recording).compare(case, outputs)
        wrong = {fault.output for fault in found.faults}
        shares = (r.share_of_limit or math.inf for r in found.results if r.name in wrong)
        return max(shares, default=0)

    def _keep(self, tensors: Arrays, target: Target, is_doubtful: bool) -> bool:
        search = self.search
        changed = [name for name in tensors if not _is_same(tensors[name], search.example[name])]
        what = self.goal.removeprefix("edge values for ")
        special = f"{what} gets {target.given}, for which its piece of the graph differs"
        origin = Origin(special, leaves_range=True, changed=(*changed,), goal=self.goal)
        origin = replace(origin, reaches_piece=True)
        if is_doubtful:
            goal = f"values such as {listed(target.values)} for {with_code(what)}"
            origin = replace(origin, goal=goal, doubt=self._how_to_settle(tensors, changed))
        taken = [case.name for case in self.known]
        name = search.free_name(self.suspect.label(target), taken)
        search.refusal = NO_CANDIDATE
        if self.suspect.is_behind_weights and search.rests_on_rounding(tensors):
            search.refusal = UNSTEADY
        elif (seen := search.observe(tensors)) and search.keep(name, origin, tensors, seen):
            return True
        self._hidden = (
            f"no probe could be made of the inputs that get there: {search.refusal.reason}"
        )
        return False

    def _how_to_settle(self, tensors: Arrays, names: Sequence[str]) -> str:
        ranges = {}
        for name in names:
            domain, ends = self.search.domains[name], tensors[name]
            assert isinstance(domain, Integers)
            low, high = domain.span
            ranges[name] = (min(low, int(np.min(ends))), max(high, int(np.max(ends)))), (low, high)
        return how_to_settle(ranges)


def _is_same(one: Array, other: Array) -> bool:
    return one.shape == other.shape and bool(
        ((one == other) | (one != one) & (other != other)).all()
    )

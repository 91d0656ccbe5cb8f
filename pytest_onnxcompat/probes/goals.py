"""The search's goals, and why a candidate input did not reach one. Its stars come from here."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

from ..core.result import Goal, GoalState

# Elements of one tensor. Eager torch and a runtime each hold a few, which takes several GB.
_MOST_TO_ADVISE = 2**28


class Why(IntEnum):
    """Where several candidates fail, the one that got furthest gives the reason."""

    NO_CANDIDATE = auto()
    REJECTED = auto()  # so the input is illegal
    NOT_FOUND = auto()
    UNSTEADY = auto()
    NOT_COMPARED = auto()  # the model takes it, but the user's postprocess does not
    STOPPED = auto()  # its values made the model do far more work than the example's
    TOO_COSTLY = auto()
    SPENT = auto()


class Refusal(NamedTuple):
    why: Why
    reason: str


NO_CANDIDATE = Refusal(
    Why.NO_CANDIDATE, "the search found no such input that keeps the example's structure and range"
)
NOT_FOUND = Refusal(Why.NOT_FOUND, "no input that was tried gets there")
UNSTEADY = Refusal(
    Why.UNSTEADY,
    "the model takes such input, but its own result then depends on rounding or on how ties are "
    "broken, so a correct graph might differ from it too",
)
NOT_COMPARED = Refusal(Why.NOT_COMPARED, "the model takes such input, but postprocess then fails")
SPENT = Refusal(Why.SPENT, "the search had spent its calls of the model, which are limited")


def rejected(error: str) -> Refusal:
    return Refusal(Why.REJECTED, f"the model rejects it ({error[:120]})")


def stopped(reason: Exception | str) -> Refusal:
    advice = "A larger effort= allows more"
    return Refusal(Why.STOPPED, f"the model was stopped on it, as {reason}. {advice}")


def too_costly(effort: float, largest: float) -> Refusal:
    """`largest` is the number of elements in the call's largest tensor."""
    if largest <= _MOST_TO_ADVISE:
        return Refusal(Why.TOO_COSTLY, f"that is too much work at this effort. {_advice(effort)}")
    return Refusal(
        Why.TOO_COSTLY,
        f"that is too much work, with a tensor of about {4 * largest / 1e9:,.0f} GB. If the axis "
        "never gets that large, declare the most that it does with Dim(..., max=)",
    )


def _advice(effort: float) -> str:
    return f"Give effort={2 ** max(0, math.ceil(math.log2(effort)))} to try it"


@dataclass
class Goals:
    """Several attempts may share a goal, which is met if any of them reaches it."""

    _goals: dict[str, Goal] = field(default_factory=dict)
    _starved: set[str] = field(default_factory=set)  # unmet for lack of calls

    def __contains__(self, goal: str) -> bool:
        return goal in self._goals

    def meet(self, goal: str) -> None:
        self._goals[goal] = Goal(goal)

    def rule_out(self, goal: str, reason: str) -> None:
        self._goals.setdefault(goal, Goal(goal, GoalState.RULED_OUT, reason))

    def miss(self, goal: str, star: str, refusal: Refusal | None = None) -> None:
        """`star` is a sentence that names the goal. The refusal's reason is added to it."""
        if goal in self._goals and self._goals[goal].state is GoalState.MET:
            return
        reason = f"{star}: {refusal.reason}" if refusal else star
        if refusal and refusal.why in (Why.NO_CANDIDATE, Why.NOT_FOUND, Why.UNSTEADY):
            reason += ". To check it, give such an input in probes="
        self._goals[goal] = Goal(goal, GoalState.UNMET, reason)
        self._starved = self._starved | {goal} if refusal is SPENT else self._starved - {goal}

    def refuse(self, goal: str, star: str, refusal: Refusal) -> None:
        """The goal is ruled out if it is the model itself that keeps it out of reach."""
        if refusal.why <= Why.REJECTED:
            self.rule_out(goal, refusal.reason)
        else:
            self.miss(goal, star, refusal)

    def all(self, effort: float, effort_for_one: float) -> tuple[Goal, ...]:
        """The goals that lacked calls share one budget, so each names the effort for them all."""
        advice = _advice(effort + len(self._starved) * effort_for_one)
        return tuple(
            Goal(goal.goal, goal.state, f"{goal.reason}. {advice}")
            if goal.goal in self._starved and goal.state is GoalState.UNMET
            else goal
            for goal in self._goals.values()
        )

"""Comparing a recording's pieces on a backend. That gives goals and probes, but no fault."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ..core.recording import Case, PieceGoal, Pieces
from ..core.result import Goal, GoalState
from ..pieces.comparing import Bench, Difference, compare_pieces, coverage
from ..pieces.targets import listed

#: Looks for inputs that reach these pieces, where they differ on this backend. It needs the model.
FollowUp = Callable[[Sequence[PieceGoal], Bench], tuple[Mapping[str, Goal], Sequence[Case]]]


def check_pieces(
    pieces: Pieces, bench: Bench, follow_up: FollowUp | None
) -> tuple[list[Goal], Sequence[Case]]:
    """The goals, and the inputs that reach a piece which only this backend gets wrong."""
    differences = compare_pieces(bench, pieces)
    goals, new, covered = list[Goal](), list[PieceGoal](), pieces.linear
    for piece in pieces.goals:
        if (difference := differences.get(piece.output)) is None:
            why = "the backend could not run its piece by itself. Give such an input in probes="
            goals += (
                Goal(g, GoalState.UNMET, f"no probe had {g}, and {why}") for g in piece.limits
            )
            if piece.outcome and piece.outcome.state is GoalState.UNMET:
                goals.append(piece.outcome)  # it differs on the witness, which did run it
            continue
        covered += piece.nodes
        if not difference.draws:
            goals.append(Goal(piece.goal))
        elif piece.outcome and set(difference.draws) <= set(piece.known_draws):
            goals.append(piece.outcome)
        else:
            new.append(piece)
    outcomes, cases = follow_up(new, bench) if new and follow_up else ({}, ())
    goals += (outcomes.get(p.output) or _unfollowed(pieces, p, differences[p.output]) for p in new)
    return [*goals, Goal(coverage(covered, pieces.nodes))], cases


def _unfollowed(pieces: Pieces, piece: PieceGoal, difference: Difference) -> Goal:
    number = difference.draws[0]
    at = int(difference.wrong[number].argmax())
    actual, expected = (
        x[number].flat[at] for x in (difference.actual, pieces.expected[piece.output])
    )
    star = (
        f"the graph differs from the model on {piece.goal}. It gives {listed([actual])} in "
        f"place of {listed([expected])}. Whether an input can get there is not known, since "
        "looking for one needs the model: run its test on this backend"
    )
    return Goal(piece.goal, GoalState.UNMET, star)

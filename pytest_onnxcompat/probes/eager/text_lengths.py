"""Branches that a generation would take only on longer or shorter text than its calls had."""

from __future__ import annotations

from collections.abc import Sequence

from ..generate.decisions import open_points, skips_a_mask
from ..observe.observation import Decision, Kind, OtherSide
from ..search import Search


def settle_text_lengths(search: Search, longest: float) -> None:
    """A generation has no search for sizes, and every exporter keeps one side of such a branch."""
    for point, trial in open_points(search, Kind.SIZE).items():
        made = [t.seen.decisions[point] for t in search.trials if point in t.seen.decisions]
        if skips_a_mask(point) or not _can_change(made, longest):
            continue
        if search.other_side(point, trial) is OtherSide.DIFFERS:
            goal = f"the branch at {point.source}"
            search.goals.miss(
                goal,
                f"{goal} compares a size with {made[0].against:g}, and went only one way. To check "
                "its other side, give a prompt or a max_new_tokens that gets there",
            )


def _can_change(made: Sequence[Decision], longest: float) -> bool:
    """Whether a size that varies is compared with one limit, which some legal text would cross."""
    limits, margins = {each.against for each in made}, {each.margin or 0 for each in made}
    if len(limits) > 1 or len(margins) < 2:
        return False
    least = 0 if max(margins) <= 0 else 1  # no text is shorter than one token
    return least < (limits.pop() or 0) < longest

"""Branches that a generation would take only on longer text than any of its calls had."""

from __future__ import annotations

from ..generate.decisions import open_points, skips_a_mask
from ..observe.observation import Kind, OtherSide
from ..search import Search


def settle_longer_text(search: Search, longest: float) -> None:
    """A generation has no search for sizes, and every exporter keeps one side of such a branch."""
    for point, trial in open_points(search, Kind.SIZE).items():
        made = [t.seen.decisions[point] for t in search.trials if point in t.seen.decisions]
        limits, margins = {each.against for each in made}, {each.margin or 0 for each in made}
        # One limit for all the calls, and a size that varies below it.
        is_ahead = len(limits) == 1 and len(margins) > 1 and max(margins) <= 0
        if not is_ahead or skips_a_mask(point) or not 0 < (limit := limits.pop() or 0) < longest:
            continue
        if search.other_side(point, trial) is OtherSide.DIFFERS:
            goal = f"the branch at {point.source}"
            search.goals.miss(
                goal,
                f"{goal} compares a size with {limit:g}, and no call went beyond that. "
                "To check longer text, give a longer prompt or more max_new_tokens",
            )

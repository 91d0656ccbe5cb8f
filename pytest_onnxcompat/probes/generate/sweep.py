"""Many ordinary sizes for each axis, and one large one, as far as they are cheap.

A wrong padding, stride or shift often shows at one size in ten, and nothing points to which.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ...core.text import plural
from ..goals import Why
from ..observe.observation import Kind
from ..search import Search, Trial
from .axis_groups import AxisGroup
from .decisions import open_points
from .sizes import AFFORDABLE, SizeProbes

# The elements for all the sizes of a check together. A larger model gets up to four times as many,
# so that they pay for this many calls like the example.
_SWEEP_WORK, _EXAMPLES = 2e7, 20
_LARGE_WORK, _LARGE_BATCH_WORK = 1e7, 2e6  # for the one large size of an axis
# What an operator and a call cost beside their elements, as that many elements.
_OPERATOR, _CALL = 3e3, 1e5
_SIZES = 40  # for each axis. A fault at one size in ten then gets past one sweep in 70
_LARGE = 1024
_MOST = 256  # times that effort multiplies these two
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, however few of them are used


def sweep(sizes: SizeProbes) -> None:
    search = sizes.search
    # Groups that move together need only one sweep.
    leaders = {tuple(moving): group for group, moving in reversed(sizes.moving_with.items())}
    groups = list(leaders.values())[::-1]
    for group in groups:
        if search.has_calls_left:
            _probe_large(sizes, group)
            sizes.probe_apart(group)
    start, swept = len(search.trials), list(_probe_many(sizes, groups))
    del search.trials[start:]
    counts = Counter(group for group, _ in swept)
    # A backend stops at the first size that fails, and the smallest is the easiest to understand.
    swept.sort(key=lambda pair: sum(x.size for x in pair[1].tensors.values()))
    for group, trial in swept:
        _put_back(search, trial, f"{group.label} at {plural(counts[group], 'further size')}")


def _probe_many(sizes: SizeProbes, groups: list[AxisGroup]) -> Iterator[tuple[AxisGroup, Trial]]:
    """The axes take turns until the work is spent. A batch seldom hides faults, and gets fewer."""
    usual = max((_cost(sizes, group, group.n) for group in groups), default=0)
    left = min(max(_SWEEP_WORK, _EXAMPLES * usual), 4 * _SWEEP_WORK) * sizes.search.effort
    untried = {group: _sizes(sizes, group) for group in groups}
    for turn in range(3 * _count(sizes)):
        for group in (group for group in groups if group.axes[0].index or turn % 3 == 0):
            if (n := next(untried[group], None)) and (cost := _cost(sizes, group, n)) <= left:
                trial = sizes.probe(group, n, "one of many sizes that were tried")
                left -= cost if trial else cost / 3  # a rejected size takes one call of three
                if trial:
                    yield group, trial


def _put_back(search: Search, trial: Trial, goal: str) -> None:
    """A size is routine unless it takes a new side of a branch, which every backend must get."""
    assert trial.case.origin is not None
    before = open_points(search, Kind.SIZE)
    search.trials.append(trial)
    is_routine = before.keys() <= open_points(search, Kind.SIZE).keys()
    origin = replace(trial.case.origin, goal=goal, is_routine=is_routine)
    search.trials[-1] = replace(trial, case=replace(trial.case, origin=origin))
    search.goals.meet(goal)


def _probe_large(sizes: SizeProbes, group: AxisGroup) -> None:
    """The largest power of two that is cheap, or one more, unless a probe is larger already."""
    search, reached = sizes.search, max(sizes.visited(group))
    work = _LARGE_WORK if group.axes[0].index else _LARGE_BATCH_WORK
    # A size that the trace made a constant of may change only far away, as a logarithm does.
    allowance = (AFFORDABLE if search.recording.graph.baked_at else work) * search.effort
    for power in range(int(math.log2(max(_LARGE, 8 * group.n) * min(search.effort, _MOST))), 0, -1):
        if (n := 2**power) <= reached or not search.has_calls_left:
            return
        goal = f"{group.label} at a large size"
        tries = (sizes.probe(group, m, "a large size", goal) for m in (n + 1, n))
        if sizes.allows(group, n + 1) and _cost(sizes, group, n + 1) <= allowance and any(tries):
            search.goals.meet(goal)
            return


def _sizes(sizes: SizeProbes, group: AxisGroup) -> Iterator[int]:
    """The smallest sizes in turn with others up to thrice the example's, as a stride allows."""
    count, least, unit = _count(sizes), group.least, 1
    span = min(max(3 * group.n, least + count), group.most or math.inf) - least + 1
    spread = (least + int(span * (step * _GOLDEN % 1)) for step in range(1, 3 * count))
    pairs = itertools.zip_longest(spread, range(least + 1, least + 8))
    tried = sizes.visited(group)
    for size in filter(None, itertools.chain.from_iterable(pairs)):
        if count and (n := size // unit * unit) not in tried and sizes.allows(group, n):
            count -= 1
            tried.add(n)
            yield n
            # A larger size than the example's is not too small, so a stride has forbidden it.
            refusal = sizes.refusals.get((group, n))
            is_rejected = refusal and refusal.why is Why.REJECTED and n > group.n
            if is_rejected and math.gcd(*sizes.visited(group) - {least}) % (2 * unit) == 0:
                unit *= 2


def _count(sizes: SizeProbes) -> int:
    return math.ceil(_SIZES * min(sizes.search.effort, _MOST))


def _cost(sizes: SizeProbes, group: AxisGroup, n: int) -> float:
    work, operators, _ = sizes.cost(group, n)
    search = sizes.search
    return work + _OPERATOR * (operators + len(search.example)) + _CALL + search.weights / 10

"""Sizes that an axis should reach: its ends, and the other side of each threshold on it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ...pieces.thresholds import closing_size
from ..domains.kinds import Mask
from ..goals import NOT_FOUND, SPENT, Why, too_costly
from ..observe.observation import Decision, DecisionPoint, Kind, OtherSide
from ..piecewise import Piecewise
from ..search import Search
from .axis_groups import AxisGroup
from .decisions import open_points
from .sizes import AFFORDABLE, FAR_PROBES, SizeProbes

_PRODUCTION = 2e8  # elements that one call may make for a goal: about BERT-base's on 512 tokens
_OPERATORS = 20_000  # that one call may run for a goal
_NO_LIMIT = 2**24  # a threshold beyond this is there to catch overflow
_KERNELS_END = 2**30  # elements. A guard about a tensor of this order is on the width of an index
_CORRECTIONS = 3  # of an estimated size, where a stride or a curve makes the first one fall short
_MAXIMUM, _TABLE = "its declared maximum", "the end of its table"
_THRESHOLDS = (Kind.SIZE, Kind.BRANCH, Kind.LIMIT, Kind.REMAINDER)
_HARMLESS = "both sides compute the same, or torch.export has a guard for it, which is probed apart"
_SPECIAL = {
    Kind.SIZE: "where the branch at {source} goes the other way",
    Kind.BRANCH: "where the branch at {source} goes the other way",
    Kind.LIMIT: "past a limit at {source}",
    Kind.REMAINDER: "where the remainder at {source} changes to or from 0",
    Kind.TABLE: _TABLE,
}


class _Target(NamedTuple):
    n: int
    special: str
    point: DecisionPoint | None = None  # the decision that is to change there

    @property
    def is_end(self) -> bool:
        return self.special in (_MAXIMUM, _TABLE)

    def goal(self, group: AxisGroup) -> str:
        if self.point and not self.is_end:  # its size is only an estimate
            return f"a size {self.special}"
        return f"{group.label} at {self.n}, {self.special}"

    def nearby(self) -> list[int]:
        """A stride or a window may forbid the size itself, so multiples of 2, 8 and 32 follow."""
        step = -1 if self.is_end else 1
        return list(dict.fromkeys(-(-self.n * step // u) * u * step for u in (1, 2, 8, 32)))


def probe_far(sizes: SizeProbes) -> None:
    """The first round: a few cheap sizes for each axis, with the other axes as in the example."""
    search = sizes.search
    for group in sizes.moving_with:
        found = {target.n: target for target in _narrowed(search, group)}
        for target in _crossings(sizes, group, (Kind.SIZE, Kind.BRANCH, Kind.LIMIT)):
            if len(found) < FAR_PROBES and group.allows(target.n) and _is_legal(search, target):
                found.setdefault(target.n, target)
        for divisor in sorted(search.usual.divisors)[:FAR_PROBES]:
            rests = {n % divisor == 0 for n in sizes.visited(group)}
            if len(rests) == 1 and divisor <= 8 * group.n:
                n = (group.n // divisor + 1) * divisor + rests.pop()
                found.setdefault(n, _Target(n, f"and the model divides a size by {divisor}"))
        found |= {t.n: t for t in _ends(sizes, group) if t.n in found or t.special == _MAXIMUM}
        for n, target in sorted(found.items()):
            is_new = group.allows(n) and n not in sizes.visited(group)
            if is_new and search.has_calls_left and _effort(sizes, group, n, AFFORDABLE) <= 1:
                any(sizes.probe(group, size, target.special) for size in target.nearby())


def reach_far(sizes: SizeProbes) -> None:
    """The second round: every target that is left, at the cost of a call in production."""
    search = sizes.search
    for group in sizes.moving_with:
        targets = [*_ends(sizes, group), *_narrowed(search, group), *_guarded(sizes, group)]
        for target in targets:
            _reach(sizes, group, target)
            if target.special == _TABLE:
                _look_past_table(sizes, group, target.n)
        for _ in range(_CORRECTIONS):
            for target in list(_crossings(sizes, group, _THRESHOLDS)):
                if _is_legal(search, target):
                    _reach(sizes, group, target)
                else:
                    search.goals.rule_out(target.goal(group), "the model raises an exception there")
        # An estimate may have ruled a size too costly that is below one which has been run since.
        for target in targets:
            if target.goal(group) in sizes.missed and target.n <= max(sizes.visited(group)):
                _reach(sizes, group, target)


def reach_thresholds(sizes: SizeProbes, pieces: Piecewise) -> None:
    """Sizes past those that the graph itself has as limits, such as the end of a Slice."""
    for group in sizes.moving_with:
        cheap = {n: t for n, t in sizes.along[group].items() if sum(t.seen.work) <= AFFORDABLE}
        if (far := max(cheap, default=0)) <= group.n:
            continue
        found: dict[int, str] = {}
        for operator, near, gap in pieces.thresholds(cheap[far].case):
            if gap >= 0 and (n := closing_size((group.n, near), (far, gap))):
                found.setdefault(n, operator)
        ends = [end.n for end in _ends(sizes, group)]
        for n, operator in sorted(found.items()):
            # A threshold at the end of the axis is that end's goal.
            if max(sizes.visited(group)) < n < min(_NO_LIMIT, *ends, math.inf):
                _reach(sizes, group, _Target(n, f"past a limit of the graph's {operator}"))


def _look_past_table(sizes: SizeProbes, group: AxisGroup, rows: int) -> None:
    """A table ends its axis, unless the model computes further rows when it needs them."""
    if rows in sizes.visited(group):
        _reach(sizes, group, _Target(rows + 1, "past the end of its table"))
    if max(sizes.visited(group)) <= rows:
        sizes.table_ends[group] = rows


def settle_far(sizes: SizeProbes) -> None:
    """Settle the goals on sizes. This comes last, so that it speaks of all the probes."""
    search, goals = sizes.search, sizes.search.goals
    for goal, (group, refusal) in sizes.missed.items():
        star = f"{group} was probed at sizes up to {max(sizes.visited(group))}, but not with {goal}"
        goals.refuse(goal, star, refusal)
    for group in filter(sizes.has_moved, sizes.layout.free):
        if group.most not in (visited := sizes.visited(group)):
            goal = f"{group.label} up to {max(visited)}, the largest size that was tried"
            _meet_at(search, group, max(visited), goal)
        for n, special in ((group.least, "its least size"), (group.most, _MAXIMUM)):
            goal = f"{group.label} at {n}, {special}"
            if n is not None and n in visited:
                _meet_at(search, group, n, goal)
            elif n is not None and goal not in goals:
                goals.refuse(goal, f"{group} was not probed with {goal}", sizes.refusal(group, n))
    for kind in (Kind.SIZE, Kind.LIMIT, Kind.REMAINDER):
        still_open = open_points(search, kind)
        margins: dict[DecisionPoint, set[float | None]] = {}
        for point, decision in (p for t in search.trials for p in t.seen.decisions.items()):
            if point.kind is kind and point.source and not decision.inputs:
                margins.setdefault(point, set()).add(decision.margin)
        # A place counts as reached only if every one of its turns that follows a size was.
        moving = [point for point in margins if len(margins[point]) > 1]
        missed = {point.source for point in moving if point in still_open}
        for source in (point.source for point in moving if point.source not in missed):
            goals.meet(f"a size {_SPECIAL[kind].format(source=source)}")
        for point in filter(still_open.__contains__, moving):
            goal = f"a size {_SPECIAL[kind].format(source=point.source)}"
            if kind is not Kind.SIZE:  # a graph keeps both sides of these
                continue
            if _is_harmless(search, point):
                goals.rule_out(goal, _HARMLESS)
            elif goal not in goals:
                goals.miss(goal, f"no probe had {goal}", NOT_FOUND)


def _meet_at(search: Search, group: AxisGroup, n: int, goal: str) -> None:
    """A goal that an axis has this size. It holds for a backend only if it gets that probe."""
    search.goals.meet(goal)
    at, trial = next((i, t) for i, t in enumerate(search.trials) if group.n_in(t.tensors) == n)
    if origin := trial.case.origin:
        origin = replace(origin, is_routine=False, other_goals=(*origin.other_goals, goal))
        search.trials[at] = replace(trial, case=replace(trial.case, origin=origin))


def _reach(sizes: SizeProbes, group: AxisGroup, target: _Target) -> None:
    search, goal = sizes.search, target.goal(group)
    point = None if target.is_end else target.point
    sizes.missed.pop(goal, None)
    if point and point not in open_points(search, point.kind):
        return
    if not sizes.allows(group, target.n):
        search.goals.rule_out(goal, "the axis cannot have that size")
        return
    if not point and target.n in sizes.visited(group):
        search.goals.meet(goal)
        return
    others, share = dict[AxisGroup, int](), 1.0
    if (needed := _effort(sizes, group, target.n, AFFORDABLE)) > 1:
        others, share = _smallest_others(sizes, group)
        is_known = target.n <= max(sizes.visited(group))  # a larger call has been made
        needed = 0 if is_known else _effort(sizes, group, target.n, _PRODUCTION / share)
    if needed > 1 or not search.has_calls_left:
        largest = sizes.cost(group, target.n).largest * share
        refusal = too_costly(needed * search.effort, largest) if needed > 1 else SPENT
        sizes.refusals |= {(member, target.n): refusal for member in sizes.moving_with[group]}
    else:
        # The last rows of a table may be out of reach, as where positions start at 2.
        nearby = target.nearby()
        nearby[1:1] = [target.n - 1, target.n - 2] if target.is_end else []
        tries = (sizes.probe(group, n, target.special, goal, others=others) for n in nearby)
        trial, refusal = next(filter(None, tries), None), sizes.refusal(group, target.n)
        if trial and (point or group.n_in(trial.tensors) == target.n):
            # Whether a decision changed is settled once the estimate has been corrected.
            if not point:
                search.goals.meet(goal)
            return
        if _as_last_resort(sizes, group, target):
            return
    if point and refusal.why > Why.REJECTED and _is_harmless(search, point):
        search.goals.rule_out(goal, _HARMLESS)
    else:
        sizes.missed[goal] = group, refusal


def _as_last_resort(sizes: SizeProbes, group: AxisGroup, target: _Target) -> bool:
    """Take a slightly unsteady probe, on which a graph can still match, raise, or be far off."""
    search, goal = sizes.search, target.goal(group)
    if not (trial := sizes.unsteady(group, target.n)) or not (origin := trial.case.origin):
        return False
    if target.is_end or not target.point:
        search.goals.meet(goal)
    else:  # this goal is settled later, with the other turns of the same line
        before = open_points(search, target.point.kind).get(target.point)
        now = trial.seen.decisions.get(target.point)
        if not (before and now) or now.outcome == before.seen.decisions[target.point].outcome:
            return False
    case = replace(trial.case, origin=replace(origin, goal=goal))
    # As one of the trials, it leaves open the branches that no other input reaches.
    search.trials.append(replace(trial, case=case))
    return True


def _is_harmless(search: Search, point: DecisionPoint) -> bool:
    """Where dynamo bakes in a branch on a size, it makes a guard, which is a target of its own."""
    if point.kind not in (Kind.SIZE, Kind.BRANCH):
        return False
    trial = next(trial for trial in search.trials if point in trial.seen.decisions)
    return search.is_dynamo or search.other_side(point, trial) is not OtherSide.DIFFERS


def _is_legal(search: Search, target: _Target) -> bool:
    trial = next(trial for trial in search.trials if target.point in trial.seen.decisions)
    return not target.point or search.other_side(target.point, trial) is not OtherSide.RAISES


def _effort(sizes: SizeProbes, group: AxisGroup, n: int, allowance: float) -> float:
    """How many times the present effort it takes for a call at this size to be allowed."""
    if n <= max(sizes.along[group]):
        return 0
    work, operators, _ = sizes.cost(group, n)
    return max(work / allowance, operators / _OPERATORS) / sizes.search.effort


def _smallest_others(sizes: SizeProbes, group: AxisGroup) -> tuple[dict[AxisGroup, int], float]:
    """The other axes at their least, and the share of the work that this leaves."""
    others, share, usual = dict[AxisGroup, int](), 1.0, sum(sizes.search.usual.work) or 1
    for other, moving in sizes.moving_with.items():
        n, trial = min(sizes.along[other].items())
        # Only a batch is made small. At a length or a height of 1, a model does little of its work.
        if group not in moving and other not in others and n < other.n and not other.axes[0].index:
            others |= {member: member.n_in(trial.tensors) or n for member in moving}
            share *= max(sum(trial.seen.work) / usual, n / other.n)
    return others, share


def _ends(sizes: SizeProbes, group: AxisGroup) -> Iterator[_Target]:
    """The declared maximum, and the end of the shortest table of positions if that comes first."""
    table = min(_crossings(sizes, group, (Kind.TABLE,)), default=None, key=lambda end: end.n)
    if table and table.n >= group.n and (group.most is None or table.n < group.most):
        yield table
    if group.most is not None:
        yield _Target(group.most, _MAXIMUM)


def _narrowed(search: Search, group: AxisGroup) -> Iterator[_Target]:
    for axis in group.axes:
        if (most := search.recording.graph.narrowed.get((axis.input, axis.index))) is not None:
            beyond = (most - axis.offset) // axis.factor + 1
            yield _Target(beyond, f"past the {most} that the exporter limited it to")


def _guarded(sizes: SizeProbes, group: AxisGroup) -> Iterator[_Target]:
    axes = {(axis.input, axis.index): axis for axis in group.axes}
    for guard in sizes.search.recording.graph.guards:
        if axis := axes.get((guard.input, guard.axis)):
            n = -((axis.offset - guard.size) // axis.factor)
            if sizes.cost(group, n).largest < _KERNELS_END:
                yield _Target(n, f"against the exporter's guard {guard.condition}")


def _crossings(sizes: SizeProbes, group: AxisGroup, kinds: tuple[Kind, ...]) -> Iterator[_Target]:
    """For each open point, the size at which it changes, going by its margins at two sizes."""
    search = sizes.search
    trials = sorted({**sizes.along[group], group.n: search.trials[0]}.items())
    # The example and the largest probe say most. A smaller probe serves only if there is no other.
    trials = [(n, trial) for n, trial in trials if n >= min(group.n, max(sizes.along[group]))]
    for kind in kinds:
        for point in search.usual.decisions if kind is Kind.TABLE else open_points(search, kind):
            met = [(n, t.seen.decisions[point]) for n, t in trials if point in t.seen.decisions]
            if point.kind is not kind or len(met) < 2:
                continue
            near, far = (met[0], met[-1]) if met[-1][0] > group.n else (met[-1], met[0])
            # The margin must follow from the size. Among values, only positions and masks do.
            domains = [search.domains[name] for name in near[1].inputs]
            is_by_size = all(
                isinstance(d, Mask) or getattr(d, "is_consecutive", False) for d in domains
            )
            if kind is Kind.TABLE or (point.source and is_by_size):
                n = _crossing(kind, near, far)
                if n is not None and abs(n) < _NO_LIMIT:
                    yield _Target(n, _SPECIAL[kind].format(source=point.source), point)


def _crossing(kind: Kind, near: tuple[int, Decision], far: tuple[int, Decision]) -> int | None:
    (n, first), (size, second) = near, far
    if first.margin is None or second.margin is None or first.margin == second.margin:
        return None
    margin, slope = first.margin, (second.margin - first.margin) / (size - n)
    if kind is Kind.TABLE and (slope < 0 or (first.inputs and not 0.75 <= slope <= 1)):
        return None  # positions that are counted from ids or a mask rise by one for each token
    if kind is Kind.TABLE and first.inputs:
        n, margin, slope = size, second.margin, 1
    if kind is Kind.REMAINDER and first.against:  # its margin is the number that is divided
        margin = -(-margin % first.against or 1)
        return n + math.ceil(-margin / slope) if slope > 0 else None
    if not math.isfinite(root := n - margin / slope):
        return None
    if first.is_equality or kind is Kind.TABLE:
        return round(root)
    if root < n:
        return math.ceil(root) - 1
    # Behind a stride, a margin of 0 lasts for several sizes.
    return max(math.floor(root) + 1, 0 if second.margin else size + round(1 / abs(slope)))

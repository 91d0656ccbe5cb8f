"""Searching for values that make each decision point go the other way."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Collection
from dataclasses import replace

from ...core.recording import Array, Arrays, Origin
from ...core.text import some_of
from ..domains.integers import Integers
from ..domains.kinds import Floats
from ..goals import NO_CANDIDATE, NOT_FOUND, SPENT, Refusal, Why
from ..observe.observation import Decision, DecisionPoint, Kind, OtherSide
from ..piecewise import Piecewise
from ..search import Search, Trial, repeats
from .candidates import guided, unguided

# For each kind: the probe's name, what is special about it, and the most such probes in the first
# round, for a light model and for a heavy one.
_GOALS = {
    Kind.BRANCH: ("other branch", "takes the branch{at} the other way", (6, 2)),
    Kind.NUMBER: ("other number", "changes the number that Python takes from a tensor{at}", (2, 1)),
    Kind.EMPTY: ("empty selection", "decides otherwise whether a selection is empty", (2, 2)),
    Kind.LIMIT: ("past a limit", "crosses {against}, which the model has as a limit{at}", (3, 1)),
}
_NAMES = {
    Kind.BRANCH: "the branch{at}",
    Kind.NUMBER: "the number that Python takes from a tensor{at}",
    Kind.EMPTY: "a selection both empty and not",
    Kind.LIMIT: "{side} the limit {against}{at}",
}
# What an export bakes in: what its star says, and what the user's own probes would have to do.
_BAKED = {
    Kind.BRANCH: ("went only one way, so its other side is unchecked", "take the other side"),
    Kind.NUMBER: ("never changed, so the graph may hold it as a constant", "change it"),
}
_PLAIN = ("__int__", "__float__")
_SIDES = {True: "values above", False: "values below", None: "the other side of"}
_RAISES = Refusal(Why.REJECTED, "the other side raises an exception")
_BY_RANGES = "no value within the inputs' ranges gets there"
_MOST_AXES = 5
_FARTHEST = 1e7  # beyond this, a limit is there to catch overflow
_ONLY_ZEROS = (
    "went its other way only on zeros, which may hide a fault",
    "take that way with other values",
)
_Points = dict[DecisionPoint, Trial]  # each with the first trial that reached it


def open_points(search: Search, kind: Kind, *, zeros_count: bool = True) -> _Points:
    """The points that have gone only one way. Without `zeros_count`, zeros do not close one."""
    first: _Points = {}
    closed = set()
    for trial in search.trials:
        for point, decision in trial.seen.decisions.items():
            if point.kind is not kind:
                continue
            before = first.setdefault(point, trial).seen.decisions[point]
            differs = before.outcome != decision.outcome
            counts = differs and (zeros_count or not _are_zeros(trial.tensors, decision.inputs))
            if counts or decision.is_settled:
                closed.add(point)
    # A probe that makes a loop run longer adds a point for each turn. Pursuing those has no end.
    places = {(point.source, point.column) for point in closed if point.source}
    return {
        point: trial
        for point, trial in first.items()
        if point not in closed
        and not (trial.case.origin and (point.source, point.column) in places and _is_loop(point))
    }


def skips_a_mask(point: DecisionPoint) -> bool:
    """transformers leaves out a mask that would hide nothing, but never during an export."""
    return (point.source or "").startswith("transformers/masking_utils")


def _is_loop(point: DecisionPoint) -> bool:
    """A comparison of two shapes also repeats in one place, once for each axis, but is no loop."""
    return point.kind is not Kind.SIZE or point.turn >= _MOST_AXES


def probe_decisions(search: Search, pieces: Piecewise | None = None) -> None:
    """The first round keeps a few probes of each kind. The second pursues what `pieces` leave."""
    for kind, (label, _, counts) in _GOALS.items():
        most = math.inf if search.is_in_second_round else counts[search.is_heavy]
        tried, kept = 0, 0
        # A probe may close several points, and show new ones behind them.
        while kept < most and search.has_calls_left and tried < 4 * most:
            if pieces:
                points = _worth_pursuing(search, kind, pieces)
            else:  # both sides of a branch often give the same result for zeros, so look for more
                points = _by_values(search, kind, zeros_count=kind is not Kind.BRANCH)
            if (point := next((p for p in points if p not in search.pursued), None)) is None:
                break
            tried += 1
            if search.other_side(point, points[point]) is OtherSide.RAISES:
                search.pursued[point] = _RAISES
            elif _pursue(search, point, points[point], search.free_name(label)):
                search.pursued[point], kept = NOT_FOUND, kept + 1
            elif search.has_calls_left:
                search.pursued[point] = max(search.refusal, NOT_FOUND)


def settle_decisions(search: Search, pieces: Piecewise) -> None:
    goals, is_on = search.goals, search.is_on
    for kind in _GOALS if is_on else _BAKED:
        still_open = _by_values(search, kind)
        but_for_zeros = _by_values(search, kind, zeros_count=False) if kind is Kind.BRANCH else {}
        for goal, points in _points_by_goal(search, kind).items():
            left = {point: still_open[point] for point in points if point in still_open}
            if kind is Kind.NUMBER:
                _settle_number(search, goal, points, left)
            elif not left and (blank := _between_inputs(points, but_for_zeros)):
                _settle_baked(search, goal, blank, _ONLY_ZEROS)
            elif not left or (kind not in _BAKED and len(left) < len(points)):
                goals.meet(goal)
            elif kind in _BAKED:
                _settle_baked(search, goal, left)
            else:
                _settle_unreached(search, goal, points, pieces)
    # The tracer also warns of sizes that Python made plain numbers. Other sizes change those.
    is_resized = any(t.case.origin and t.case.origin.resizes for t in search.trials)
    for source in search.recording.graph.baked_at:
        if _NAMES[Kind.NUMBER].format(at=f" at {source}") not in goals and is_resized:
            goals.meet(f"other sizes for the constant that the trace made at {source}")


def _settle_unreached(
    search: Search, goal: str, points: dict[DecisionPoint, Decision], pieces: Piecewise
) -> None:
    """For a limit or a selection that no legal probe has taken the other way."""
    goals, (point, decision) = search.goals, next(iter(points.items()))
    doubtful = (
        trial.seen.decisions.get(p, d) for trial in search.doubtful for p, d in points.items()
    )
    refusal = max((search.pursued[p] for p in points if p in search.pursued), default=SPENT)
    if pieces.meets(goal, point.source, decision) or any(
        now.outcome != decision.outcome for now in doubtful
    ):
        goals.meet(goal)
    elif all(search.domains[name].is_pinned for name in decision.inputs):
        goals.rule_out(goal, _BY_RANGES)
    elif any(_raises(search, *pair) for pair in points.items()):
        goals.rule_out(goal, _RAISES.reason)
    elif reason := pieces.why_uncrossed(point.source, decision):
        goals.rule_out(goal, reason)
    elif _is_ruled_out(search, decision) and not decision.operator:
        goals.rule_out(goal, _BY_RANGES)
    # No selection of a right graph needs to be empty, and reduced precision stays in range anyway.
    elif refusal is SPENT or (point.kind is Kind.LIMIT and search.leaves_range):
        goals.miss(goal, f"no probe had {goal}", refusal)


def _settle_number(
    search: Search, goal: str, points: dict[DecisionPoint, Decision], left: _Points
) -> None:
    source, baked = next(iter(points)).source, search.recording.graph.baked_at
    # Dynamo and a script keep a plain number in the graph. A trace says where it does not.
    may_be_baked = source in baked or search.exporter is None
    lost = [
        decision
        for decision in points.values()
        if not decision.is_followed and (may_be_baked or decision.operator not in _PLAIN)
        if not all(search.domains[name].is_pinned for name in decision.inputs)
    ]
    if left and not search.is_dynamo:
        _settle_baked(search, goal, left)
    elif lost:
        taker = (
            "Python takes a plain number" if lost[0].operator in _PLAIN else "NumPy takes values"
        )
        search.goals.miss(
            goal,
            f"{taker} from a tensor at {source}, where the search cannot "
            "follow. An export keeps only what came of the example's, so do that with tensors",
        )
    elif not left:
        search.goals.meet(goal)


def _raises(search: Search, point: DecisionPoint, decision: Decision) -> bool:
    return any(known == point and outcome != decision.outcome for known, outcome in search.raising)


def _between_inputs(points: dict[DecisionPoint, Decision], among: _Points) -> _Points:
    """Zeros may be all that takes a test of one input, but hardly a test between two."""
    return {
        p: among[p] for p, decision in points.items() if p in among and len(decision.inputs) > 1
    }


def _settle_baked(
    search: Search, goal: str, left: _Points, words: tuple[str, str] | None = None
) -> None:
    """For a branch or a number of Python's, which an export keeps only one side of."""
    goals = search.goals
    for point, trial in left.items():
        if _is_ruled_out(search, trial.seen.decisions[point]):
            goals.rule_out(goal, _BY_RANGES)
        elif _is_asked_again(point, trial):
            goals.rule_out(goal, "an earlier branch tests the same, so one side is unreachable")
        elif skips_a_mask(point):
            goals.rule_out(goal, "it decides whether to skip a mask, which no export does")
        elif _raises(search, point, trial.seen.decisions[point]):
            goals.rule_out(goal, _RAISES.reason)
        else:
            if (other := search.other_side(point, trial)) is not OtherSide.DIFFERS:
                deed = "raises an exception" if other is OtherSide.RAISES else "computes the same"
                goals.rule_out(goal, f"the other side {deed}")
                return
            refusal = search.pursued.get(point, SPENT if search.is_on else NOT_FOUND)
            star, advice = words or _BAKED[point.kind]
            if refusal is SPENT or refusal.why is Why.UNSTEADY:
                goals.miss(goal, f"{goal} {star}", refusal)
            else:
                goals.miss(goal, f"{goal} {star}: give probes= that {advice}")
            return


def _points_by_goal(search: Search, kind: Kind) -> dict[str, dict[DecisionPoint, Decision]]:
    """Every point that depends on values. Python's branches inside torch are the exporter's."""
    found: dict[str, dict[DecisionPoint, Decision]] = {}
    for point, decision in (pair for t in search.trials for pair in t.seen.decisions.items()):
        is_ours = point.source or kind not in _BAKED
        if point.kind is kind and is_ours and _is_by_values(point, decision):
            found.setdefault(_goal(point, decision), {}).setdefault(point, decision)
    return found


def _worth_pursuing(search: Search, kind: Kind, pieces: Piecewise) -> _Points:
    """Each open branch or number, and one point of each other goal that no probe has aimed at."""
    still_open, found = _by_values(search, kind), _Points()
    for points in _points_by_goal(search, kind).values():
        left = [point for point in points if point in still_open]
        if kind in _BAKED:
            found |= {point: still_open[point] for point in left}
        elif len(left) == len(points) and search.pursued.keys().isdisjoint(points):
            is_compared = pieces.piece_across(left[0].source, points[left[0]])
            found |= {} if is_compared else {left[0]: still_open[left[0]]}
    return {} if kind is Kind.NUMBER and search.is_dynamo else found


def _goal(point: DecisionPoint, decision: Decision, text: str | None = None) -> str:
    at, against = f" at {point.source}" if point.source else "", f"{decision.against or 0:g}"
    return (text or _NAMES[point.kind]).format(
        at=at, against=against, side=_SIDES[decision.is_upper]
    )


def _is_by_values(point: DecisionPoint, decision: Decision) -> bool:
    is_far = point.kind is Kind.LIMIT and abs(decision.against or 0) >= _FARTHEST
    return bool(decision.inputs) and not is_far


def _by_values(search: Search, kind: Kind, *, zeros_count: bool = True) -> _Points:
    """The open points that depend on the inputs' values, and not just on their sizes."""
    return {
        point: trial
        for point, trial in open_points(search, kind, zeros_count=zeros_count).items()
        if _is_by_values(point, trial.seen.decisions[point])
    }


def _are_zeros(tensors: Arrays, names: Collection[str]) -> bool:
    return bool(names) and not any(tensors[name].any() for name in names)


def _is_asked_again(point: DecisionPoint, trial: Trial) -> bool:
    """Whether a probe has decided the same earlier, as with `if a:` inside another `if a:`."""
    decisions, own = trial.seen.decisions, trial.seen.decisions[point]
    # Two tests of a tensor may just happen to agree. An equal margin shows that they are one.
    is_telling = own.margin is not None or all(trial.tensors[n].size == 1 for n in own.inputs)
    earlier = itertools.takewhile(lambda other: other != point, decisions)
    return bool(trial.case.origin and is_telling) and any(
        other.kind is point.kind and decisions[other] == own for other in earlier
    )


def _is_ruled_out(search: Search, decision: Decision) -> bool:
    """Whether the inputs are pinned or declared, so that the search has seen their extremes."""
    domains = [search.domains[name] for name in decision.inputs]
    return all(d.is_pinned or (d.declared and not decision.depends_on_weights) for d in domains)


def _pursue(search: Search, point: DecisionPoint, start: Trial, probe: str) -> bool:
    """Change one input of `start` at a time, until a probe is kept that decides otherwise."""
    before = start.seen.decisions[point]
    names = [n for n in start.tensors if n in before.inputs and not search.domains[n].is_pinned]
    names.sort(key=lambda name: start.tensors[name].size)
    last_call, search.refusal = search.calls + search.calls_for_one, NO_CANDIDATE
    needs_more_than_zeros = point not in open_points(search, point.kind)
    effect = _goal(point, before, _GOALS[point.kind][1])
    for strategy, name in itertools.product([guided, unguided], names):
        special = f"{some_of([name])} {effect}"
        candidates, margin = strategy(search, point, start, name), None
        while search.has_calls_left and search.calls < last_call:
            try:
                tensor, margin = candidates.send(margin), None
            except StopIteration:
                break
            if tensor is None or not _is_allowed(search, name, tensor):
                continue
            tensors = {**start.tensors, name: tensor}
            is_blank = needs_more_than_zeros and _are_zeros(tensors, before.inputs)
            if is_blank or repeats(tensor, start.tensors[name]):
                continue
            # Most guided values serve this point alone, so their run is of no use beyond it.
            until = (point, before.outcome) if strategy is guided else None
            key = (id(start.seen), name, hashlib.sha256(tensor.tobytes()).digest())
            seen = search.observe(tensors, key, until)
            if not seen or not (now := seen.decisions.get(point)):
                continue
            margin = now.margin
            resizes = any(t.shape != search.example[n].shape for n, t in tensors.items())
            origin = Origin(special, leaves_range=True, resizes=resizes, changed=(name,))
            if search.is_in_second_round:
                origin = replace(origin, goal=_goal(point, before))
            if now.outcome != before.outcome and search.keep(probe, origin, tensors, seen):
                return True
    return False


def _is_allowed(search: Search, name: str, tensor: Array) -> bool:
    domain = search.domains[name]
    if search.may_leave_range(name) or not isinstance(domain, Floats | Integers):
        return True
    return bool(((tensor >= domain.span[0]) & (tensor <= domain.span[1])).all())

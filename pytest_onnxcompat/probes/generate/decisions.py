"""Searching for values that make each decision point go the other way."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import replace

import torch

from ...core.recording import Origin
from ...core.text import some_of
from ...model.arguments.call import Tensors
from ..domains.integers import Integers
from ..domains.kinds import Floats, Mask, row_axis
from ..observe.observation import Decision, DecisionPoint, Kind
from ..search import Search, Trial, repeats
from .forcing import OtherSide, other_side

# For each kind: the probe's name, what is special about it, and the most such probes for a light
# model and for a heavy one.
_GOALS = {
    Kind.BRANCH: ("other branch", "takes the branch{at} the other way", (6, 2)),
    Kind.NUMBER: ("other number", "changes the number that Python takes from a tensor{at}", (2, 1)),
    Kind.EMPTY: ("empty selection", "decides otherwise whether a selection is empty", (2, 2)),
    Kind.LIMIT: ("past a limit", "crosses {against}, which the model has as a limit{at}", (3, 1)),
    Kind.OVERFLOW: ("near overflow", "gives an exponential{at} more than {against}", (1, 0)),
}
_CALLS_FOR_ONE = 40  # eager calls that one decision point may take
_SECANT_STEPS = 4
_MOST_AXES = 5
_FARTHEST = 1e7  # beyond this, a limit is there to catch overflow
_SEED = "fork"  # part of the seed of the random candidates, so changing it changes the probes
# Yields values for one input, and is sent the margin that each of them gave.
_Candidates = Generator[torch.Tensor | None, float | None, None]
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


def _is_loop(point: DecisionPoint) -> bool:
    """A comparison of two shapes also repeats in one place, once for each axis, but is no loop."""
    return point.kind is not Kind.SIZE or point.turn >= _MOST_AXES


def probe_decisions(search: Search) -> None:
    for kind, (label, _, counts) in _GOALS.items():
        most = counts[search.is_heavy]
        tried: set[DecisionPoint] = set()
        kept = 0
        # A probe may close several points, and show new ones behind them.
        while kept < most and search.has_calls_left and len(tried) < 4 * most:
            # Both sides of a branch often give the same result for zeros, so look for more.
            points = _by_values(search, kind, zeros_count=kind is not Kind.BRANCH)
            if (point := next((p for p in points if p not in tried), None)) is None:
                break
            tried.add(point)
            name = f"{label} {kept + 1}" if kept else label
            if other_side(search, point, points[point]) is not OtherSide.RAISES:
                kept += _pursue(search, point, points[point], name)


def unchecked_decisions(search: Search) -> Iterator[str]:
    """Sentences on the open points in the model's code. Those inside torch are the exporter's."""
    sentences = {
        Kind.BRANCH: "the branch at {} went only one way: give probes= that take the other",
        Kind.NUMBER: "the number that Python takes from a tensor at {} never changed: "
        "give probes= that change it",
    }
    for kind in [Kind.BRANCH] if search.is_dynamo else sentences:  # dynamo bakes in no numbers
        by_line: dict[str, tuple[DecisionPoint, Trial]] = {}
        for point, trial in _by_values(search, kind).items():
            is_ruled_out = _is_ruled_out(search, trial.seen.decisions[point])
            if point.source and not is_ruled_out and not _is_asked_again(point, trial):
                by_line.setdefault(point.source, (point, trial))
        for source, (point, trial) in by_line.items():
            # That file only decides whether eager torch can skip a mask, which no export does.
            if source.startswith("transformers/masking_utils"):
                continue
            if other_side(search, point, trial) is OtherSide.DIFFERS:
                yield sentences[kind].format(source)


def _by_values(search: Search, kind: Kind, *, zeros_count: bool = True) -> _Points:
    """The open points that depend on the inputs' values, and not just on their sizes."""
    return {
        point: trial
        for point, trial in open_points(search, kind, zeros_count=zeros_count).items()
        if (decision := trial.seen.decisions[point]).inputs
        and (kind is not Kind.LIMIT or abs(decision.against or 0) < _FARTHEST)
    }


def _are_zeros(tensors: Tensors, names: Collection[str]) -> bool:
    return bool(names) and not any(tensors[name].any() for name in names)


def _is_asked_again(point: DecisionPoint, trial: Trial) -> bool:
    """Whether a probe has decided the same earlier, as with `if a:` inside another `if a:`."""
    decisions = trial.seen.decisions
    earlier = itertools.takewhile(lambda other: other != point, decisions)
    return bool(trial.case.origin) and any(
        decisions[other] == decisions[point] for other in earlier
    )


def _is_ruled_out(search: Search, decision: Decision) -> bool:
    """Whether the inputs are pinned or declared, so that the search has seen their extremes."""
    domains = [search.domains[name] for name in decision.inputs]
    return all(d.is_pinned or (d.declared and not decision.depends_on_weights) for d in domains)


def _pursue(search: Search, point: DecisionPoint, start: Trial, probe: str) -> bool:
    """Change one input of `start` at a time, until a probe is kept that decides otherwise."""
    before, eager = start.seen.decisions[point], search.reference.eager
    names = [n for n in start.tensors if n in before.inputs and not search.domains[n].is_pinned]
    names.sort(key=lambda name: start.tensors[name].numel())
    last_call = eager.calls + _CALLS_FOR_ONE // (4 if search.is_heavy else 1)
    strategies = [_guided] if point.kind is Kind.OVERFLOW else [_guided, _unguided]
    needs_more_than_zeros = point not in open_points(search, point.kind)
    at, against = f" at {point.source}" if point.source else "", f"{before.against or 0:g}"
    effect = _GOALS[point.kind][1].format(at=at, against=against)
    for strategy, name in itertools.product(strategies, names):
        special = f"{some_of([name])} {effect}"
        candidates, margin = strategy(search, point, start, name), None
        while search.has_calls_left and eager.calls < last_call:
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
            seen = search.observe(tensors)
            if not seen or not (now := seen.decisions.get(point)):
                continue
            margin = now.margin
            resizes = any(t.shape != search.example[n].shape for n, t in tensors.items())
            origin = Origin(special, leaves_range=True, resizes=resizes, changed=(name,))
            if now.outcome != before.outcome and search.keep(probe, origin, tensors, seen):
                return True
    return False


def _is_allowed(search: Search, name: str, tensor: torch.Tensor) -> bool:
    domain = search.domains[name]
    if search.may_leave_range(name) or not isinstance(domain, Floats | Integers):
        return True
    return bool(((tensor >= domain.span[0]) & (tensor <= domain.span[1])).all())


def _guided(search: Search, point: DecisionPoint, start: Trial, name: str) -> _Candidates:
    """Scale or shift the values towards what the comparison was against."""
    tensor, before = start.tensors[name], start.seen.decisions[point]
    domain, margin, against = search.domains[name], before.margin, before.against
    if not isinstance(domain, Floats | Integers) or margin is None or against is None:
        return
    if not math.isfinite(margin + against):
        return
    values = tensor.cpu().double()
    own, size = margin + against, float(values.abs().nan_to_num(0, 0, 0).max()) or 1.0
    if own and against:
        stretch = against / own * (0.8 if abs(own) > abs(against) else 1.25) - 1
        yield from _secant(lambda t: domain.conformed(values * (1 + t)), margin, against, stretch)
    shift = -1.25 * margin or size / 10
    yield from _secant(lambda t: domain.conformed(values + t), margin, against, shift)
    planted = values.clone()
    planted.view(-1)[values.numel() // 2] = against
    for candidate in (planted, *(torch.full_like(values, against + by) for by in (0, 1, -1))):
        yield domain.conformed(candidate)
    # A model may map ids beyond its table back into it. Try those on a CPU only: on a GPU, an index
    # out of range is an error that the process does not recover from.
    if isinstance(domain, Integers) and against >= domain.whole_range()[1] and tensor.is_cpu:
        unbounded = replace(domain, context=replace(domain.context, lookups=()))
        yield unbounded.planted([int(against), int(against) + 1, 2 * int(against) + 1])


def _secant(
    moved: Callable[[float], torch.Tensor | None], margin: float, against: float, step: float
) -> _Candidates:
    """The secant method, for a `step` at which the margin has the other sign."""
    # Aim far enough past the threshold to be safe from rounding, but not past a second one.
    goal, last = -math.copysign(min(abs(margin), abs(against) or math.inf) / 4, margin), 0.0
    for _ in range(_SECANT_STEPS):
        now = yield moved(step)
        if now is None or now == margin or not math.isfinite(now):
            return
        step, last, margin = step - (now - goal) * (step - last) / (now - margin), step, now


def _unguided(search: Search, point: DecisionPoint, start: Trial, name: str) -> _Candidates:
    """Values that often change a decision: another input's, extremes, and random ones."""
    tensor, before, kind = start.tensors[name], start.seen.decisions[point], point.kind
    if tensor.is_complex():
        return
    domain, values = search.domains[name], tensor.cpu().double()
    for other in sorted(before.inputs - {name}) if kind is Kind.BRANCH else ():
        equal = start.tensors[other]  # the question may be whether the two are equal
        if (equal.shape, equal.dtype) == (tensor.shape, tensor.dtype):
            yield domain.conformed(equal)
    if isinstance(domain, Mask):
        ones = torch.ones(tensor.shape, dtype=torch.bool)
        yield domain.of(ones)
        draw = replace(search.draws(_SEED, name)[name], shape=tuple(tensor.shape))
        if tensor.numel() > 1:
            yield domain.padded(draw, on_left=True)
        if kind is not Kind.LIMIT:  # a model that asks whether a mask is empty expects one
            yield domain.of(ones.cumsum(row_axis(tensor.shape)) == 1)
            yield domain.of(~ones)
    elif isinstance(domain, Integers):
        low, high = domain.whole_range()
        sought = sorted(start.seen.sought.get(name, ()))
        for value in dict.fromkeys([*sought, low, high, (low + high) // 2, high - 1, low + 1]):
            yield domain.conformed(torch.full_like(values, value))
    else:
        for factor in (0, -1, 1e-3, 1e3, -1e3):
            yield domain.conformed(values * factor)
        for changed in (values.abs(), -values.abs(), values + 1, values - 1):
            yield domain.conformed(changed)
    for number in range(8 if tensor.shape == domain.example.shape else 0):
        draw = search.draws(_SEED, name, number)[name]
        if isinstance(domain, Integers):
            low, high = domain.whole_range()
            yield domain.between(draw, low, max(low, high - number % 2), has_ends=False)
        else:
            yield domain.like_example(draw)

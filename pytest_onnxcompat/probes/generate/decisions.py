"""Searching for values that take each fork the other way."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import replace
from functools import partial

import torch

from ...core.recording import Origin
from ...core.text import some_of
from ...model.arguments.call import Tensors
from ..domains.integers import Integers
from ..domains.kinds import Floats, Mask, row_axis
from ..observe.observation import Fork, Kind, Observation, Reading
from ..search import Search, Trial, are_equal
from .forcing import Detour, detour

# For each kind: the probe's name, what is special about it, and how many a backend is sent, of a
# small model and of a large one.
_GOALS = {
    Kind.BRANCH: ("other branch", "takes the branch{at} the other way", (6, 2)),
    Kind.NUMBER: ("other number", "changes the number that Python takes from a tensor{at}", (2, 1)),
    Kind.EMPTY: ("empty selection", "decides otherwise whether a selection is empty", (2, 2)),
    Kind.LIMIT: ("past a limit", "crosses {against}, which the model has as a limit{at}", (3, 1)),
    Kind.OVERFLOW: ("near overflow", "gives an exponential{at} more than {against}", (1, 0)),
}
_CALLS_FOR_ONE = 40
_SECANT_STEPS = 4
_MOST_AXES = 5
_FARTHEST = 1e7  # beyond this, a limit is there to catch overflow
_Candidates = Generator[torch.Tensor | None, float | None, None]  # is sent each one's margin


def open_forks(search: Search, kind: Kind, *, zeros_count: bool = True) -> dict[Fork, Trial]:
    """Those that every case so far passed alike, each with the first that did."""
    first: dict[Fork, Trial] = {}
    closed = set()
    for trial in search.trials:
        for fork, reading in trial.seen.readings.items():
            if fork.kind is not kind:
                continue
            before = first.setdefault(fork, trial).seen.readings[fork]
            if reading.is_settled or (
                before.outcome != reading.outcome
                and (zeros_count or not _are_zeros(trial.tensors, reading.inputs))
            ):
                closed.add(fork)
    # A loop that a probe took further has a new fork for each turn, and would have without end.
    places = {(fork.source, fork.column) for fork in closed if fork.source}
    return {
        fork: trial
        for fork, trial in first.items()
        if fork not in closed
        and not (trial.case.origin and (fork.source, fork.column) in places and _is_loop(fork))
    }


def _is_loop(fork: Fork) -> bool:
    """Two shapes are compared in one place too, an axis at a time."""
    return fork.kind is not Kind.SIZE or fork.turn >= _MOST_AXES


def probe_forks(search: Search) -> None:
    for kind, (label, _, counts) in _GOALS.items():
        most = counts[search.is_heavy]
        tried: set[Fork] = set()
        kept = 0
        # A probe may close several forks, and show new ones behind them.
        while kept < most and search.has_calls_left and len(tried) < 4 * most:
            # Both ways of a branch often make the same of zeros, so look for something better.
            forks = _by_values(search, kind, zeros_count=kind is not Kind.BRANCH)
            goals = (g for g in forks.items() if g[0] not in tried)
            if (goal := next(goals, None)) is None:
                break
            tried.add(goal[0])
            if detour(search, *goal) is not Detour.REFUSAL:
                kept += _pursue(search, *goal, f"{label} {kept + 1}" if kept else label)


def unchecked_forks(search: Search) -> Iterator[str]:
    """Dynamo keeps numbers symbolic, and torch's own branches are the exporter's business."""
    is_dynamo = getattr(search.reference.request.settings, "exporter", None) == "dynamo"
    sentences = {
        Kind.BRANCH: "the branch at {} went only one way: give probes= that take the other",
        Kind.NUMBER: "the number that Python takes from a tensor at {} never changed: "
        "give probes= that change it",
    }
    for kind in [Kind.BRANCH] if is_dynamo else sentences:
        by_line: dict[str, list[tuple[Fork, Trial]]] = {}
        for fork, trial in _by_values(search, kind).items():
            is_ruled_out = _is_ruled_out(search, trial.seen.readings[fork])
            if fork.source and not is_ruled_out and not _is_asked_again(fork, trial):
                by_line.setdefault(fork.source, []).append((fork, trial))
        for source, forks in by_line.items():
            # There eager torch only decides whether it can do without a mask, which no export does.
            if source.startswith("transformers/masking_utils"):
                continue
            if detour(search, *forks[0]) is Detour.OTHER:
                yield sentences[kind].format(source)


def _by_values(search: Search, kind: Kind, *, zeros_count: bool = True) -> dict[Fork, Trial]:
    return {
        fork: trial
        for fork, trial in open_forks(search, kind, zeros_count=zeros_count).items()
        if (reading := trial.seen.readings[fork]).inputs
        and (kind is not Kind.LIMIT or abs(reading.against or 0) < _FARTHEST)
    }


def _are_zeros(tensors: Tensors, names: Collection[str]) -> bool:
    return bool(names) and not any(tensors[name].any() for name in names)


def _is_asked_again(fork: Fork, trial: Trial) -> bool:
    """Behind a branch that a probe took, the same question can have only the same answer."""
    readings = trial.seen.readings
    earlier = itertools.takewhile(lambda other: other != fork, readings)
    return bool(trial.case.origin) and any(readings[other] == readings[fork] for other in earlier)


def _is_ruled_out(search: Search, reading: Reading) -> bool:
    """The search has been to both ends of all that the inputs can be."""
    domains = [search.domains[name] for name in reading.inputs]
    return all(d.is_pinned or (d.declared and not reading.is_learned) for d in domains)


def _pursue(search: Search, fork: Fork, start: Trial, probe: str) -> bool:
    before = start.seen.readings[fork]
    names = [n for n in start.tensors if n in before.inputs and not search.domains[n].is_pinned]
    names.sort(key=lambda name: start.tensors[name].numel())
    last_call = search.reference.eager.calls + _CALLS_FOR_ONE // (4 if search.is_heavy else 1)
    strategies: list[Callable[..., _Candidates]] = [_guided, partial(_unguided, fork.kind, start)]
    strategies = strategies[:1] if fork.kind is Kind.OVERFLOW else strategies
    needs_more_than_zeros = fork not in open_forks(search, fork.kind)
    for strategy, name in itertools.product(strategies, names):
        candidates, margin = strategy(search, name, start.tensors[name], before), None
        while search.has_calls_left and search.reference.eager.calls < last_call:
            try:
                tensor = candidates.send(margin)
            except StopIteration:
                break
            margin = None
            if tensor is None or not _is_allowed(search, name, tensor):
                continue
            tensors = {**start.tensors, name: tensor}
            is_blank = needs_more_than_zeros and _are_zeros(tensors, before.inputs)
            if is_blank or are_equal({name: tensor}, start.tensors):
                continue
            seen = search.observe(tensors)
            if seen and (now := seen.readings.get(fork)):
                margin = now.margin
                if now.outcome != before.outcome and _keep(
                    search, probe, fork, start, tensors, seen
                ):
                    return True
    return False


def _keep(
    search: Search, probe: str, fork: Fork, start: Trial, tensors: Tensors, seen: Observation
) -> bool:
    reading = start.seen.readings[fork]
    at, against = f" at {fork.source}" if fork.source else "", f"{reading.against or 0:g}"
    changed = [name for name, tensor in tensors.items() if tensor is not start.tensors[name]]
    special = f"{some_of(changed)} {_GOALS[fork.kind][1].format(at=at, against=against)}"
    resizes = any(tensor.shape != search.example[name].shape for name, tensor in tensors.items())
    origin = Origin(special, leaves_range=True, resizes=resizes, changed=tuple(changed))
    return search.keep(probe, origin, tensors, seen) is not None


def _is_allowed(search: Search, name: str, tensor: torch.Tensor) -> bool:
    domain = search.domains[name]
    if search.may_leave_range(name) or not isinstance(domain, Floats | Integers):
        return True
    return bool(((tensor >= domain.span[0]) & (tensor <= domain.span[1])).all())


def _guided(search: Search, name: str, tensor: torch.Tensor, before: Reading) -> _Candidates:
    """Scale or shift the values towards what the comparison was against."""
    domain, margin, against = search.domains[name], before.margin, before.against
    if not isinstance(domain, Floats | Integers) or margin is None or against is None:
        return
    if not math.isfinite(margin + against):
        return
    values = tensor.cpu().double()
    own, size = margin + against, float(values.abs().nan_to_num(0, 0, 0).max()) or 1.0
    if own and against:
        factor = against / own * (0.8 if abs(own) > abs(against) else 1.25)
        yield from _secant(
            lambda t: domain.conformed(values * (1 + t)), margin, against, factor - 1
        )
    shift = -1.25 * margin or size / 10
    yield from _secant(lambda t: domain.conformed(values + t), margin, against, shift)
    planted = values.clone()
    planted.view(-1)[values.numel() // 2] = against
    for candidate in (planted, *(torch.full_like(values, against + by) for by in (0, 1, -1))):
        yield domain.conformed(candidate)
    # Ids may go beyond their table where the model maps them into it. If it does not after all, a
    # GPU answers with an error that the process does not recover from.
    if isinstance(domain, Integers) and against >= domain.whole_range()[1] and tensor.is_cpu:
        unbounded = replace(domain, context=replace(domain.context, lookups=()))
        yield unbounded.planted([int(against), int(against) + 1, 2 * int(against) + 1])


def _secant(
    moved: Callable[[float], torch.Tensor | None], margin: float, against: float, step: float
) -> _Candidates:
    # Past the threshold, so that rounding does not decide, but not over a narrow band.
    goal, last = -math.copysign(min(abs(margin), abs(against) or math.inf) / 4, margin), 0.0
    for _ in range(_SECANT_STEPS):
        now = yield moved(step)
        if now is None or now == margin or not math.isfinite(now):
            return
        step, last, margin = step - (now - goal) * (step - last) / (now - margin), step, now


def _unguided(
    kind: Kind, start: Trial, search: Search, name: str, tensor: torch.Tensor, before: Reading
) -> _Candidates:
    if tensor.is_complex():
        return
    domain, values = search.domains[name], tensor.cpu().double()
    for other in sorted(before.inputs - {name}) if kind is Kind.BRANCH else ():
        twin = start.tensors[other]  # the question may be whether the two are equal
        if (twin.shape, twin.dtype) == (tensor.shape, tensor.dtype):
            yield domain.conformed(twin)
    if isinstance(domain, Mask):
        ones = torch.ones(tensor.shape, dtype=torch.bool)
        yield domain.of(ones)
        draw = replace(search.draws("fork", name)[name], shape=tuple(tensor.shape))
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
        draw = search.draws("fork", name, number)[name]
        if isinstance(domain, Integers):
            low, high = domain.whole_range()
            yield domain.between(draw, low, max(low, high - number % 2), has_ends=False)
        else:
            yield domain.like_example(draw)

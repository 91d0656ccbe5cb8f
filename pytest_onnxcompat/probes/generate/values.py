"""Probes of the example's size, with other values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from ...compare.outputs import is_float
from ...core.recording import Array, Arrays, Origin
from ...core.text import some_of
from ..domains.integers import Integers
from ..domains.kinds import UNLIMITED, Complex, Domain, Draw, Floats, Mask
from ..goals import NO_CANDIDATE, Refusal, Why
from ..search import Search, repeats

D = TypeVar("D", bound=Domain)
_Change = Callable[[D, Draw], Array | None]
_DRAWS = 3  # another draw is usually free of the tie that spoilt the last one
_ALONE = 3  # how many inputs are changed one at a time, if the model rejects changing them all


def probe_near_example(search: Search) -> None:
    domains = {
        name: domain
        for name, domain in search.domains.items()
        if isinstance(domain, Complex | Floats | Mask)
        and (is_float(domain.example) or isinstance(domain, Complex))
    }
    origin = Origin("other values, within the example's range", is_wide=False)
    _probe(search, "redrawn", origin, domains, [lambda d, draw: d.like_example(draw)] * _DRAWS)
    # A single number has no range to redraw from, and is what a trace bakes in with `.item()`.
    if search.may_bake_numbers:
        for name in search.recording.inputs:
            origin = Origin(f"'{name}' changed a little", is_wide=False)
            nudged = ({**search.example, name: value} for value in _nudged(search.domains[name]))
            search.first_of(f"other {name}", origin, nudged)


def probe_widely(search: Search) -> None:
    _whole_ranges(search)
    _special_values(search)
    _paddings(search)
    floats: dict[str, Floats | Complex] = {**_of_kind(search, Floats), **_of_kind(search, Complex)}
    floats = {name: domain for name, domain in floats.items() if search.may_leave_range(name)}
    larger = [_scaled(by, signed) for by in (30, 8, 3) for signed in (True, False)]
    kinds: dict[str, tuple[str, list[_Change[Floats]]]] = {
        "larger values": ("values many times the example's", larger),
        "zeros": ("nothing but zeros", [lambda d, draw: _inside(d, np.zeros(draw.shape))]),
        "negated": ("values of the other sign", [_negated] * 2),
        "smaller values": ("values far below the example's", [_scaled(1e-3), _scaled(3e-2)]),
    }
    # A heavy model gets only the first two. Its decision points still get the others, if needed.
    for name, (special, changes) in list(kinds.items())[: 2 if search.is_heavy else None]:
        by_parts = [partial(_by_parts, change) for change in changes]
        _probe(search, name, Origin(special, leaves_range=True), floats, by_parts)


def probe_ends(search: Search) -> None:
    """The second round: ends that no probe has had, and floats with every value at one end."""
    domains = _ranged(search)
    for side, label in ((0, "low end"), (-1, "high end")):
        ends = {
            n: e for n, d in domains.items() if (e := _known_ends(search, d).get(side)) is not None
        }
        missing = {name: domains[name] for name in ends if not _has_seen(search, name, ends[name])}
        origin = Origin(f"the {label} of the range", leaves_range=True)
        changes = [partial(_over_range, search, side)] * 2
        _probe(search, search.free_name(f"at the {label}"), origin, missing, changes)
        # One pixel of 255 does not make a sum overflow, and a white image may.
        floats = {n: d for n, d in domains.items() if n in ends and isinstance(d, Floats)}
        goal = f"every value of {some_of(floats)} at the {label} of its range"
        fill: _Change[Floats] = partial(_filled, side)
        if _probe(search, f"all at the {label}", Origin(goal, leaves_range=True), floats, [fill]):
            search.goals.meet(goal)


def settle_values(search: Search) -> None:
    goals, ranged = search.goals, _ranged(search)
    constant, refused = [], dict[Refusal, list[str]]()
    for name, in_graph in search.recording.inputs.items():
        domain, refusal = search.domains[name], search.refusals.get(name, NO_CANDIDATE)
        for end in _known_ends(search, ranged[name]).values() if name in ranged else ():
            kind = "declared range" if domain.declared else "table"
            goal = (
                f"'{name}' at {end if isinstance(end, int) else f'{end:g}'}, an end of its {kind}"
            )
            if _has_seen(search, name, end):
                goals.meet(goal)
            elif domain.declared and refusal.why is Why.REJECTED:
                advice = "If that is no valid input, narrow ranges="
                goals.miss(goal, f"input {goal}, was not probed: {refusal.reason}. {advice}")
            elif domain.declared or refusal.why > Why.REJECTED:
                goals.miss(goal, f"input {goal}, was not probed", refusal)
            else:
                goals.rule_out(goal, refusal.reason)
        if in_graph not in search.recording.graph.values_read:
            continue
        if _has_other_values(search, name):
            goals.meet(f"other values of '{name}'")
        elif domain.is_pinned:
            goals.rule_out(f"other values of '{name}'", "its range or its structure allows none")
        elif isinstance(domain, Floats) and domain.is_constant and not search.may_leave_range(name):
            constant.append(name)
        elif domain.example.size > 1:
            refused.setdefault(refusal, []).append(name)
    if constant:
        goals.miss(
            goal := f"input {some_of(constant)}",
            f"{goal} was probed with no other values, since its example is constant: use a random "
            "one, or give ranges=",
        )
    for refusal, names in refused.items():
        goal = f"input {some_of(names)}"
        goals.miss(goal, f"{goal} was probed with no other values", refusal)


def _has_other_values(search: Search, name: str) -> bool:
    example = search.example[name]
    return bool(example.size) and any(
        not repeats(example, tensor)
        if tensor.shape == example.shape
        else bool((tensor != example.flat[0]).any())
        for tensor in (trial.tensors[name] for trial in (*search.trials, *search.doubtful))
    )


def _filled(side: int, domain: Floats, draw: Draw) -> Array:
    return domain.conformed(np.full(draw.shape, domain.limits[side], float))


def _whole_ranges(search: Search) -> None:
    domains, spread = _ranged(search), partial(_over_range, search)
    ranges = {name: _range_to_visit(search, domain) for name, domain in domains.items()}

    def planted(domain: Integers | Floats, draw: Draw) -> Array | None:
        if isinstance(domain, Floats):
            return spread(-1, domain, draw)
        low, high = _range_to_visit(search, domain)
        return domain.planted([int(high), int(low)])

    def like_example(domain: Integers | Floats, draw: Draw) -> Array | None:
        return domain.between(draw, *domain.span) if isinstance(domain, Integers) else None

    origin = Origin("values from one end of the range to the other", leaves_range=True)
    changes: list[_Change[Integers | Floats]] = [partial(spread, -1), partial(spread, -1)]
    _probe(search, "whole range", origin, domains, [*changes, planted, like_example])
    for end, label in ((-1, "high end"), (0, "low end")):
        left = {n: d for n, d in domains.items() if not _has_seen(search, n, ranges[n][end])}
        origin = Origin(f"the {label} of the range", leaves_range=True)
        _probe(search, label, origin, left, [partial(spread, end)])


def _ranged(search: Search) -> dict[str, Integers | Floats]:
    """The inputs with ends to visit: integers, and floats that are declared or constant."""
    domains: dict[str, Integers | Floats] = {**_of_kind(search, Integers)}
    for name, floats in _of_kind(search, Floats).items():
        is_blank = floats.is_constant and floats.example.size > 1
        if floats.declared or (is_blank and search.may_leave_range(name)):
            domains[name] = floats
    return domains


def _over_range(search: Search, end: int, domain: Integers | Floats, draw: Draw) -> Array | None:
    low, high = _range_to_visit(search, domain)
    if isinstance(domain, Floats):
        return _spread(domain, draw, low, high, end)
    return domain.between(draw, int(low), int(high), end)


def _known_ends(search: Search, domain: Integers | Floats) -> dict[int, float]:
    """The ends that are declared or belong to a table, as 0 for the low and -1 for the high one."""
    ends = dict(zip((0, -1), _range_to_visit(search, domain), strict=True))
    has_table = isinstance(domain, Integers) and domain.context.lookups and not domain.declared
    if has_table and search.leaves_range:
        return ends
    return {side: end for side, end in ends.items() if end == domain.limits[side]}


def _paddings(search: Search) -> None:
    masks = {n: d for n, d in _of_kind(search, Mask).items() if d.example.size > 1}
    # Real padding needs rows of unequal length. If the example has one row, use a larger probe.
    single = [n for n, d in masks.items() if d.example.ndim > 1 and len(d.example) == 1]
    batches = (t.tensors for t in search.trials if any(len(t.tensors[n]) > 1 for n in single))
    batch = next(batches, None)
    for side in ("right", "left"):
        name, on_left = f"padded on the {side}", side == "left"
        paddings = [partial(Mask.padded, on_left=on_left)] * 2
        origin = Origin(f"{some_of(masks)} {name}")
        if batch:
            origin = replace(origin, leaves_range=True, resizes=True, changed=tuple(masks))
        _probe(search, name, origin, masks, paddings, batch)


def _special_values(search: Search) -> None:
    """Probe integers that the model looks for, such as a special token, if no probe had them."""
    domains, missing = _of_kind(search, Integers), {}
    for name, domain in domains.items():
        sought = sorted(search.usual.sought.get(name, ()))
        low, high = domain.whole_range() if domain.is_bounded else UNLIMITED
        low, high = (low, high) if search.may_leave_range(name) else domain.span
        if new := [n for n in sought if low <= n <= high and not _has_seen(search, name, n)]:
            missing[name] = new
    # Try them alone too, since one may be rejected, as an image token is without its image.
    alone = [{name: [value]} for name, values in missing.items() for value in values]
    planted = (
        {name: domains[name].planted(values) for name, values in chosen.items()}
        for chosen in [missing, *(alone[:_ALONE] if len(alone) > 1 else ())]
    )
    origin = Origin("values that the model looks for", leaves_range=True)
    search.first_of("special values", origin, (_with(search.example, new) for new in planted))


def _range_to_visit(search: Search, domain: Integers | Floats) -> tuple[float, float]:
    if isinstance(domain, Floats):
        (low, high), reach = domain.limits, domain.magnitude
        least, most = domain.span[0] - reach, domain.span[1] + reach
        return low if math.isfinite(low) else least, high if math.isfinite(high) else most
    # A constant, as token types often are, shows no range to stay in. Its table does.
    is_open = domain.declared or (domain.context.lookups and domain.span[0] == domain.span[1])
    return domain.whole_range() if search.leaves_range or is_open else domain.span


def _has_seen(search: Search, name: str, value: float) -> bool:
    return any((trial.tensors[name] == value).any() for trial in search.trials)


def _of_kind(search: Search, kind: type[D]) -> dict[str, D]:
    return {n: d for n, d in search.domains.items() if isinstance(d, kind) and not d.is_pinned}


def _probe(
    search: Search,
    label: str,
    origin: Origin,
    domains: Mapping[str, D],
    changes: Sequence[_Change[D]],
    start: Arrays | None = None,
) -> bool:
    """Try each change on all these inputs, then on fewer, and keep the first that is admitted."""
    start = start or search.example
    by_size = sorted(domains, key=lambda name: -domains[name].example.size)[:_ALONE]
    fewer = [[n for n in domains if n != left] for left in by_size[::-1] if len(domains) > 2]
    fewer += [[name] for name in by_size if len(domains) > 1]
    rounds = [(list(domains), change) for change in changes]
    rounds += itertools.product(fewer, dict.fromkeys(changes[:2]))

    def attempts() -> Iterator[Arrays]:
        for number, (names, change) in enumerate(rounds if domains else ()):
            draws = search.draws(label, attempt=number)
            draws = {name: replace(draws[name], shape=tuple(start[name].shape)) for name in names}
            yield _with(start, {name: change(domains[name], draws[name]) for name in names})

    return search.first_of(label, origin, attempts()) is not None


def _with(start: Arrays, changed: Mapping[str, Array | None]) -> Arrays:
    return {**start, **{n: t for n, t in changed.items() if t is not None}}


def _by_parts(change: _Change[Floats], domain: Floats | Complex, draw: Draw) -> Array | None:
    if isinstance(domain, Floats):
        return change(domain, draw)
    real, imaginary = (change(part, draw) for part in domain.parts)
    return None if real is None or imaginary is None else domain.of(real, imaginary)


def _spread(domain: Floats, draw: Draw, low: float, high: float, end: int) -> Array:
    share = draw.uniform()
    for place, value in [(-1, 0), (0, 1)][:: 1 if end else -1]:
        share.flat[place] = value
    return domain.conformed(low * (1 - share) + high * share)


def _scaled(factor: float, has_both_signs: bool = False) -> _Change[Floats]:
    def change(domain: Floats, draw: Draw) -> Array | None:
        values = domain.like_example(draw).astype(float)
        if has_both_signs and values.size > 1:
            values = (2 * draw.uniform() - 1) * domain.magnitude
        return _inside(domain, values * factor)

    return change


def _negated(domain: Floats, draw: Draw) -> Array | None:
    """All negative, or all positive for a negative example. Mixed signs would show neither."""
    values = np.abs(domain.like_example(draw).astype(float))
    return _inside(domain, values if domain.span[1] <= 0 else -values)


def _inside(domain: Floats, values: Array) -> Array | None:
    low, high = domain.limits
    is_inside = ((values >= low) & (values <= high)).all()
    return domain.conformed(values) if is_inside else None


def _nudged(domain: Domain) -> Iterator[Array]:
    tensor = domain.example
    if tensor.size != 1 or domain.is_pinned:
        return
    if tensor.dtype == bool:
        yield domain.cast(~tensor)
    elif is_float(tensor) or isinstance(domain, Complex):
        yield domain.cast(tensor * 0.75 if tensor.item() else tensor + 0.25)
    else:
        number = tensor.astype(np.int64)
        yield from (domain.cast(number + by) for by in ((-1, 1) if number > 1 else (1,)))

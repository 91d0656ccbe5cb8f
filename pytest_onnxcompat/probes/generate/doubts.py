"""Inputs that break what the other probes assume from the example, such as that it is sorted.

One example cannot tell whether they are legal. So a graph that differs on one earns a star.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...core.recording import Array, Origin
from ...core.text import some_of
from ..domains.fields import Fields
from ..domains.integers import Integers
from ..domains.kinds import Causal, Domain, Floats, Mask, row_axis
from ..goals import SPENT, Refusal, Why
from ..search import Search

_FAR = 4099  # float16 cannot tell whole numbers apart from 2048 on
_ALONE = 4  # up to this many inputs get a probe each, so that a star can name the one at fault
_EMPTY_ROW = "an empty row"
_Ranges = tuple[tuple[int, int], tuple[int, int]]  # with and without what is doubted


class _Doubt(NamedTuple):
    what: str
    tensors: Sequence[Array]
    is_in: Callable[[Array], object]  # whether a tensor has what is doubted
    ranges: _Ranges | None = None


def probe_doubts(search: Search) -> None:
    alike: dict[str, dict[str, _Doubt]] = {}
    for name, in_graph in search.recording.inputs.items():
        domain = search.domains[name]
        if in_graph not in search.recording.graph.values_read or not domain.example.size:
            continue
        for doubt in _doubts(domain) if domain.limits[0] != domain.limits[1] else ():
            goal, (example, *others) = f"{doubt.what} in '{name}'", search.trials
            given = [trial.tensors[name] for trial in others if not trial.case.origin]
            if any(t.tensors[name].size and doubt.is_in(t.tensors[name]) for t in others):
                search.goals.meet(goal)
            elif not doubt.ranges and any(
                not np.array_equal(t, example.tensors[name]) for t in given
            ):
                search.goals.rule_out(goal, "all of the test's inputs have the example's structure")
                search.assumed.add(name)
            else:
                alike.setdefault(doubt.what, {})[name] = doubt
    for doubts in alike.values():
        for names in [list(doubts)] if len(doubts) > _ALONE else [[name] for name in doubts]:
            is_empty = doubts[names[0]].what == _EMPTY_ROW
            with search.allowing_empty_rows() if is_empty else contextlib.nullcontext():
                _probe(search, {name: doubts[name] for name in names})


def _probe(search: Search, doubts: dict[str, _Doubt]) -> None:
    """Change all these inputs at once, or each half of them if that is refused."""
    names, first = list(doubts), next(iter(doubts.values()))
    goal, refusals = f"{first.what} in {some_of(names)}", []
    ranges = {name: doubt.ranges for name, doubt in list(doubts.items())[:3] if doubt.ranges}
    origin = Origin(goal, leaves_range=True, goal=goal, doubt=how_to_settle(ranges))
    # Runtimes differ in what attention to nothing gives, but a NaN would spoil the whole batch.
    origin = replace(origin, needs_only_numbers=first.what == _EMPTY_ROW)
    for variant in zip(*(doubt.tensors for doubt in doubts.values()), strict=False):
        tensors = {**search.example, **dict(zip(names, variant, strict=True))}
        if not search.has_calls_left:
            refusals.append(SPENT)
        elif search.first_of(search.free_name(first.what), origin, [tensors]):
            search.goals.meet(goal)
        else:
            refusals.append(search.refusal)
    if goal in search.goals:
        return
    if len(names) > 1 and SPENT not in refusals:
        for half in (names[: len(names) // 2], names[len(names) // 2 :]):
            _probe(search, {name: doubts[name] for name in half})
    else:
        _leave_out(search, goal, max(refusals))


def _leave_out(search: Search, goal: str, refusal: Refusal) -> None:
    """An input that may be illegal anyway is no goal if it is unsteady, or cannot be made."""
    if refusal is SPENT or refusal.why is Why.REJECTED:
        search.goals.refuse(goal, f"no probe had {goal}", refusal)


def how_to_settle(ranges: Mapping[str, _Ranges]) -> str:
    if not ranges:
        return (
            "If the model can get such input, give one in probes=, which makes this a failure. If "
            "not, give a second input with the example's structure there, which removes the star"
        )
    wider, narrower = ({name: pair[which] for name, pair in ranges.items()} for which in (0, 1))
    return (
        f"If the model can get such values, give ranges={wider}, which makes this a failure. If "
        f"not, give ranges={narrower}, which removes the star"
    )


def _doubts(domain: Domain) -> Iterator[_Doubt]:
    if isinstance(domain, Integers):
        yield from _of_range(domain)
        yield from _of_rows(domain) if not isinstance(domain, Fields) else ()
    elif isinstance(domain, Floats) and domain.example.ndim and not domain.is_constant:
        yield from _of_floats(domain)
    elif isinstance(domain, Causal):
        full = np.full_like(domain.example, domain.below)
        yield _Doubt("a mask that is not triangular", [full], lambda t: not domain.fits(t))
    elif isinstance(domain, Mask):
        yield from _of_mask(domain)


def _of_range(domain: Integers) -> Iterator[_Doubt]:
    example, (low, high) = domain.example, domain.span
    if domain.declared or example.dtype.kind == "u":
        return
    most = max(high, domain.whole_range()[1])
    if low >= 0:
        # Every other value stays, so that both signs meet. A small dummy gets some variety first.
        places = np.arange(example.size).reshape(example.shape)
        mirrored = -1 - example.astype(np.int64) - (places // 2 % 4 if high < 4 else 0)
        mirrored = np.maximum(mirrored, -1 - max(most, 3))
        mixed = domain.ordered(np.where(places % 2 == 0, mirrored, example))
        ranges = (min(int(mixed.min()), -most), most), (0, most)
        yield _Doubt("negative values", [mixed], lambda t: (t < 0).any(), ranges)
    if not domain.is_bounded and high < np.iinfo(example.dtype).max:
        # A bound that a trace baked in, such as the longest length, is harmless for smaller ones.
        raised, ranges = domain.cast(example + (example == high)), ((low, high + 1), (low, high))
        yield _Doubt("slightly larger values", [raised], lambda t: (t > high).any(), ranges)
    if not domain.is_bounded and high < _FAR:
        ranges = (low, high + _FAR), (low, most)
        yield _Doubt(
            "far larger values", [domain.cast(example + _FAR)], lambda t: (t >= _FAR).any(), ranges
        )


def _of_rows(domain: Integers) -> Iterator[_Doubt]:
    example, axis = domain.example, domain.axis_of_rows

    if domain.is_distinct:
        width = example.shape[axis]
        pairs = example.take(np.arange(width) // 2 * 2, axis)
        yield _Doubt("repeated values", [pairs], lambda t: domain.repeats_in(t).any())
    yield from _of_order(example, axis, domain.order)


def _of_floats(domain: Floats) -> Iterator[_Doubt]:
    example = domain.example
    yield from _of_order(example, -1, domain.order)
    if domain.are_boxes and not domain.order:
        swapped = np.roll(example, 2, -1)
        yield _Doubt("swapped corners", [swapped], lambda t: (t[..., -2:] < t[..., :2]).any())
    if domain.norm:
        halved = domain.cast(example / 2)
        what = "rows that are not normalised"
        yield _Doubt(what, [halved], lambda t: t.shape[-1] > 1 and not Floats(t).norm)


def _of_order(example: Array, axis: int, order: int) -> Iterator[_Doubt]:
    def is_unsorted(tensor: Array) -> bool:
        return bool((np.diff(tensor.astype(float), 1, axis) * order < 0).any())

    if order:  # a reversed row is still monotonic, and a rotated one is not
        unsorted = [np.flip(example, axis).copy(), np.roll(example, 1, axis)]
        yield _Doubt("unsorted values", unsorted, is_unsorted)


def _of_mask(domain: Mask) -> Iterator[_Doubt]:
    example, axis = domain.example, row_axis(domain.example.shape)

    def has_holes(tensor: Array) -> bool:
        return bool((np.diff(tensor == domain.kept, 1, axis).sum(axis) > 1).any())

    def has_an_empty_row(tensor: Array) -> bool:
        return bool((tensor != domain.kept).all(axis).any())

    if example.shape[axis] > 2 and not has_holes(example):
        is_kept = np.ones(example.shape, bool)
        np.moveaxis(is_kept, axis, -1)[..., 1] = False
        yield _Doubt("holes", [domain.of(is_kept)], has_holes)
    if example.shape[axis] > 1 and not has_an_empty_row(example):
        is_kept = example == domain.kept
        np.moveaxis(is_kept, axis, -1)[(-1,) * (example.ndim - 1)] = False
        yield _Doubt(_EMPTY_ROW, [domain.of(is_kept)], has_an_empty_row)
    if domain.may_be_weights:
        shares = np.linspace(0.25, 2, example.size).reshape(example.shape)
        yield _Doubt("values other than 0 and 1", [domain.cast(shares)], lambda t: (t % 1).any())

"""Which dynamic axes move together, and which are sums of others."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...core.recording import Arrays, Recording
from ...graph.axes import Axis

_LINEAR = re.compile(r"(?:(\d+)\*)?([A-Za-z_]\w*)(?: ?([+-]) ?(\d+))?")  # as "2*n + 1"


@dataclass(frozen=True, eq=False)
class AxisGroup:
    """Axes whose sizes are functions of one n, such as `n` and `2*n + 1`."""

    axes: tuple[Axis, ...]
    n: int  # in the example
    symbols: frozenset[str] = frozenset()  # the user's and the graph's names for n

    def __str__(self) -> str:
        return str(self.axes[0])

    @property
    def label(self) -> str:
        first = self.axes[0]
        named = (axis.symbol for axis in self.axes if axis.symbol)
        return next(named, f"{first.input}.{first.index}")

    @cached_property
    def inputs(self) -> set[str]:
        return {axis.input for axis in self.axes}

    @cached_property
    def least(self) -> int:
        return max(max(1, a.least, -((a.offset - 1) // a.factor)) for a in self.axes)

    @cached_property
    def most(self) -> int | None:
        return min((axis.most for axis in self.axes if axis.most is not None), default=None)

    def allows(self, n: int) -> bool:
        return n >= self.least and (self.most is None or n <= self.most)

    def n_in(self, tensors: Arrays) -> int | None:
        axis = self.axes[0]
        sizes = tensors[axis.input].shape[axis.index :]
        return (sizes[0] - axis.offset) // axis.factor if sizes else None


@dataclass(frozen=True)
class Layout:
    free: tuple[AxisGroup, ...]  # those that a probe chooses a size for
    sums: Mapping[AxisGroup, tuple[AxisGroup, ...]]  # a mask's length may be past + new

    def sizes(self, moved: Mapping[AxisGroup, int]) -> dict[tuple[str, int], int] | None:
        """The new sizes by input and axis, or None where a declared range forbids them."""
        moved = dict(moved)
        for total, parts in self.sums.items():
            if growth := sum(moved.get(part, part.n) - part.n for part in parts):
                moved[total] = total.n + growth
        if not all(group.allows(n) for group, n in moved.items()):
            return None
        return {
            (a.input, a.index): a.factor * n + a.offset for g, n in moved.items() for a in g.axes
        }


def layout_of(axes: Sequence[Axis], recording: Recording, masks: Collection[str]) -> Layout:
    groups = groups_of(axes, recording)
    of_masks = {group for group in groups if _is_of_masks(group, recording, masks)}
    sums: dict[AxisGroup, tuple[AxisGroup, ...]] = {}
    # With an empty cache, the mask and the new tokens are equally long. The mask is the sum.
    for total in sorted(groups, key=lambda group: (-group.n, group not in of_masks)):
        others = [group for group in groups if group is not total and group not in sums]
        parts = _named_terms(total, others, recording)
        if parts := parts or _likely_terms(total, others, recording, total in of_masks):
            sums[total] = parts
    # Shorter sums come first, since they may be terms of longer ones.
    return Layout(tuple(g for g in groups if g not in sums), dict(reversed(sums.items())))


def is_fixed(axis: Axis, recording: Recording) -> bool:
    return isinstance(_graph_size(axis, recording), int)


def groups_of(axes: Sequence[Axis], recording: Recording) -> list[AxisGroup]:
    """Axes belong together where the user or the export gave them one symbol."""
    groups: list[tuple[set[tuple[str, str, int]], list[Axis], int]] = []
    for axis in axes:
        size = recording.cases[0].inputs[axis.input].shape[axis.index]
        symbols = [("declared", axis.symbol)] if axis.symbol else []
        if linear := _LINEAR.fullmatch(str(_graph_size(axis, recording) or "")):
            factor, offset = int(linear[1] or 1), int(f"{linear[3] or '+'}{linear[4] or 0}")
            symbols.append(("graph", linear[2]))
            if (axis.factor, axis.offset) == (1, 0):
                axis = replace(
                    axis,
                    factor=factor,
                    offset=offset,
                    symbol=axis.symbol if (factor, offset) == (1, 0) else None,
                    least=-((offset - axis.least) // factor),
                    most=None if axis.most is None else (axis.most - offset) // factor,
                )
        n = (size - axis.offset) // axis.factor
        keys, members = {(*symbol, n) for symbol in symbols}, [axis]
        for other in [group for group in groups if group[0] & keys]:
            groups.remove(other)
            keys, members = keys | other[0], other[1] + members
        groups.append((keys, members, n))
    return [
        AxisGroup(tuple(axes), n, frozenset(key[1] for key in keys)) for keys, axes, n in groups
    ]


def _graph_size(axis: Axis, recording: Recording) -> int | str | None:
    info = recording.input_info(axis.input)
    return info.shape[axis.index] if info and info.shape and axis.index < len(info.shape) else None


def _named_terms(
    total: AxisGroup, others: Sequence[AxisGroup], recording: Recording
) -> tuple[AxisGroup, ...]:
    """The terms in a name such as "past+new". One that names no dynamic axis is a constant."""
    names = [axis.symbol or "" for axis in total.axes]
    names += [str(_graph_size(axis, recording)) for axis in total.axes]
    for name in filter(lambda name: "+" in name, names):
        terms = [term.strip() for term in name.split("+")]
        parts = [next((g for g in others if term in g.symbols), None) for term in terms]
        if any(parts):
            return tuple(filter(None, parts))
    return ()


def _likely_terms(
    total: AxisGroup, others: Sequence[AxisGroup], recording: Recording, is_of_masks: bool
) -> tuple[AxisGroup, ...]:
    """Terms guessed from the example, where an axis is as long as two others together."""
    example = recording.cases[0].inputs
    # The first of several axes is a batch, which is no sum.
    if any(axis.index == 0 and example[axis.input].ndim > 1 for axis in total.axes):
        return ()
    apart = [group for group in others if not _is_batch(group, total)]
    lengths = {group.n for group in apart}
    terms = [group for group in apart if total.n - group.n in lengths]
    for first, second in itertools.combinations(terms, 2):
        in_all_three = total.inputs & first.inputs & second.inputs
        if first.n + second.n == total.n and first.inputs != second.inputs and not in_all_three:
            return first, second
    # A mask may be as long as a cache plus a fixed axis, such as that of one new token.
    if not is_of_masks:
        return ()
    varying = {(axis.input, axis.index) for group in (total, *others) for axis in group.axes}
    for part in (group for group in apart if group.n <= total.n):
        fixed = {
            size
            for name in example.keys() - total.inputs - part.inputs
            for index, size in enumerate(example[name].shape)
            if (name, index) not in varying
        }
        if total.n - part.n in fixed and not part.inputs & total.inputs:
            return (part,)
    return ()


def _is_of_masks(group: AxisGroup, recording: Recording, masks: Collection[str]) -> bool:
    examples = {name: recording.cases[0].inputs[name] for name in group.inputs}
    return all(
        name in masks or (values.any() and ((values == 0) | (values == 1)).all())
        for name, values in examples.items()
    )


def _is_batch(group: AxisGroup, total: AxisGroup) -> bool:
    return any(axis.index == 0 and axis.input in total.inputs for axis in group.axes)

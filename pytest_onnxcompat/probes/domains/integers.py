"""The domain of an integer input: ids, lengths, offsets, positions or pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...core.recording import Array
from .kinds import Context, Domain, Draw, clamped, in_order, is_integer, order_of, row_axis

_SAMPLE_TYPES = (np.uint8, np.int8, np.int16)  # pixels and sound use their whole range
_FAR = 2**31 - 1
_EXACT = 2**53  # float64 holds every whole number up to this


@dataclass(frozen=True, kw_only=True)
class Integers(Domain):
    context: Context

    @cached_property
    def rows(self) -> Array:
        """The example as a matrix. Structure, such as an order, is looked for within each row."""
        rows = np.moveaxis(np.atleast_1d(self.example.astype(np.int64)), self.axis_of_rows, -1)
        return rows.reshape(-1, rows.shape[-1])

    @cached_property
    def span(self) -> tuple[int, int]:
        return int(self.rows.min()), int(self.rows.max())

    @property
    def is_pinned(self) -> bool:
        """Positions cannot move if they fill their table, or continue after a cache."""
        low, high = self.whole_range()
        is_stuck = self._starts_at_a_size or high - low < self.rows.shape[1]
        return super().is_pinned or (self.is_consecutive and is_stuck) or low == high

    @property
    def is_bounded(self) -> bool:
        return bool(self.declared or self.context.lookups) or self.example.dtype in _SAMPLE_TYPES

    def whole_range(self, draw: Draw | None = None) -> tuple[int, int]:
        """The lowest and highest value that the model is known to take, at the draw's sizes."""
        (low, high), moved = self.span, draw.moved if draw else {}
        if self.context.lookups:
            low = min(low, max(-shift for _, shift, _ in self.context.lookups))
            high = min(moved.get(n, n) - 1 - shift for n, shift, _ in self.context.lookups)
        elif self.example.dtype in _SAMPLE_TYPES:
            low, high = np.iinfo(self.example.dtype).min, np.iinfo(self.example.dtype).max
        elif self.is_consecutive:
            high += 0 if self._starts_at_a_size else 3
        else:
            # These may be lengths. Nothing shows that larger ones are legal, but smaller ones are.
            low, high = min(low, 1), moved.get(high, self._fitted(high, draw))
            # A single 0 or 1 is likely a placeholder for a step or an offset, so allow one more.
            high += self.example.size == 1 and low == self.span[1] == high
        if self.declared:
            low = math.ceil(self.declared[0]) if math.isfinite(self.declared[0]) else low
            if math.isfinite(self.declared[1]):
                most = math.floor(self.declared[1])
                high = min(most, high) if moved and high != self.span[1] else most
        limits = np.iinfo(self.example.dtype)
        return max(low, limits.min), min(high, limits.max)

    def like_example(self, draw: Draw) -> Array | None:
        (low, high), most = self.span, self.whole_range(draw)[1]
        if self.is_consecutive:
            moved = draw.moved if self._starts_at_a_size else {}
            return self._consecutive(draw, [moved.get(start, start) for start in self._starts])
        if self.is_distinct or self._ends_at_a_size:
            return self.between(draw, low, most)
        return self.between(draw, min(low, most), min(high, most))

    def between(
        self, draw: Draw, low: int, high: int, end: int = -1, *, has_ends: bool = True
    ) -> Array | None:
        """Random values that include both ends. If only one fits, `end` is -1 (high) or 0."""
        count, width = self._count_and_width(draw)
        if low > high:
            return None
        if self.is_consecutive:
            start = max(low, high - width + 1) if end else low
            return self._consecutive(draw, [start])
        if (total := self._total) is not None:
            return self._split_sizes(draw, draw.moved.get(total, total))
        if self.is_distinct and high - low + 1 >= width:
            rows = np.stack([_distinct(draw, low, high, width) for _ in range(count)])
        elif self.is_distinct and self._are_offsets:
            return None
        else:
            rows = _spread(draw.uniform(count, width), low, high)
        # Put the low end last, since it is often the id of padding.
        for place, value in [(-1, low), (0, high)][:: 1 if end else -1]:
            if has_ends and not (rows == value).any():
                rows[place, place] = value
        if self._are_offsets:
            np.put_along_axis(rows, rows.argmin(1, keepdims=True), 0, 1)
        if self._ends_at_a_size:
            np.put_along_axis(rows, rows.argmax(1, keepdims=True), high, 1)
        return self._shaped(in_order(rows, self.order), draw)

    def planted(self, new: Sequence[int]) -> Array | None:
        """The example with these in the middle of its first row, sparing start and end tokens."""
        values = self.example.astype(np.int64).flatten()
        start, new = max(0, (self.rows.shape[1] - len(new)) // 2), new[: len(values)]
        values[start : start + len(new)] = new
        return self.conformed(values.reshape(self.example.shape))

    def conformed(self, values: Array) -> Array | None:
        if self.is_consecutive or self._are_offsets or self._total is not None:
            return None
        low, high = self.whole_range() if self.is_bounded else (-_FAR, _FAR)
        if not is_integer(values):
            values = np.nan_to_num(values.astype(float)).round().clip(-_EXACT, _EXACT)
        return self.ordered(clamped(values, low, high))

    def repeats_in(self, values: Array) -> Array:
        """Where a value has come before in its row."""
        axis = self.axis_of_rows
        rows = np.moveaxis(values, axis, -1)
        places, is_repeat = rows.argsort(kind="stable"), np.zeros(rows.shape, bool)
        steps = np.diff(np.take_along_axis(rows, places, -1))
        np.put_along_axis(is_repeat, places[..., 1:], steps == 0, -1)
        return np.moveaxis(is_repeat, -1, axis)

    def ordered(self, values: Array) -> Array:
        """The values sorted as the example is, if it is."""
        return self.cast(in_order(values, self.order, self.axis_of_rows))

    @property
    def axis_of_rows(self) -> int:
        return row_axis(self.example.shape, self.context.dynamic)

    @property
    def _starts(self) -> list[int]:
        return list(map(int, self.rows[:, 0]))

    @cached_property
    def is_consecutive(self) -> bool:
        """Whether the values are positions, each one more than the last."""
        width = self.rows.shape[1]
        is_likely = width > 2 or (width == 2 and (self.span[0] == 0 or self._starts_at_a_size))
        return is_likely and bool((np.diff(self.rows) == 1).all())

    @cached_property
    def _starts_at_a_size(self) -> bool:
        """Whether it starts at the length of something else, as positions do after a cache."""
        return len(set(self._starts)) == 1 and self._starts[0] in self.context.other_sizes

    @cached_property
    def is_distinct(self) -> bool:
        return self.rows.shape[1] > 1 and bool(np.diff(np.sort(self.rows)).all())

    @cached_property
    def order(self) -> int:
        return order_of(self.rows, 2)

    @property
    def _are_offsets(self) -> bool:
        return self.order > 0 and not any(self._starts)

    @cached_property
    def _ends_at_a_size(self) -> bool:
        """Whether each row's maximum is another input's size, as with lengths or offsets."""
        is_shared = (self.rows.max(1) == self.span[1]).all() and self.rows.shape[1] > 1
        is_bound = self.span[1] == self.whole_range()[1]
        return bool(is_shared) and is_bound and self.span[1] in self.context.other_sizes

    @cached_property
    def _total(self) -> int | None:
        """The size of another input that each row adds up to, as the sizes for a `split` do."""
        totals = set(self.rows.sum(1).tolist())
        is_split = self.span[0] > 0 and self.rows.shape[1] > 1 and not self.context.lookups
        is_split = is_split and len(totals) == 1 and not self._ends_at_a_size
        return next((t for t in totals if is_split and t in self.context.other_sizes), None)

    def _fitted(self, high: int, draw: Draw | None) -> int:
        """Lowers `high`, which may be a length, to fit each axis that it fitted in the example."""
        moved = draw.moved.items() if draw else ()
        return min([high, *(new for old, new in moved if old >= high)])

    def _count_and_width(self, draw: Draw) -> tuple[int, int]:
        width = draw.shape[self.axis_of_rows] if draw.shape else 1
        return math.prod(draw.shape) // width, width

    def _consecutive(self, draw: Draw, starts: list[int]) -> Array:
        count, width = self._count_and_width(draw)
        return self._shaped(np.resize(starts, (count, 1)) + np.arange(width), draw)

    def _split_sizes(self, draw: Draw, total: int) -> Array | None:
        count, width = self._count_and_width(draw)
        if total < width:
            return None
        cuts = np.sort(draw.uniform(count, max(total - 1, 1)).argsort()[:, : width - 1]) + 1
        return self._shaped(in_order(np.diff(cuts, prepend=0, append=total), self.order), draw)

    def _shaped(self, rows: Array, draw: Draw) -> Array:
        if draw.shape:
            shape = list(draw.shape)
            width = shape.pop(self.axis_of_rows)
            rows = np.moveaxis(rows.reshape(*shape, width), -1, self.axis_of_rows)
        return rows.reshape(draw.shape).astype(self.example.dtype, order="C")


def _distinct(draw: Draw, low: int, high: int, count: int) -> Array:
    """Distinct random values. Unlike a permutation, this takes no memory for a wide range."""
    values = np.sort(_spread(draw.uniform(count), low, high + 1 - count))
    return np.asarray(values + np.arange(count))[draw.uniform(count).argsort()]


def _spread(shares: Array, low: int, high: int) -> Array:
    """Maps 0 to 1 onto the range. That of all int64 has more values than int64 can count."""
    if high - low < _EXACT:
        return low + clamped(shares * (high - low + 1), 0, high - low)
    most = float((high - low) // 2 - 2048)  # less what rounding could add
    half = (shares * most).astype(np.int64)
    return low + half + half

"""The domain of an integer input: ids, lengths, offsets, positions or pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from .kinds import Context, Domain, Draw, order_of, row_axis

_SAMPLE_TYPES = (torch.uint8, torch.int8, torch.int16)  # pixels and sound use their whole range
_FAR = 2**31 - 1
_EXACT = 2**53  # float64 holds every whole number up to this


@dataclass(frozen=True, kw_only=True)
class Integers(Domain):
    context: Context

    @cached_property
    def rows(self) -> torch.Tensor:
        """The example as a matrix. Structure, such as an order, is looked for within each row."""
        rows: torch.Tensor = torch.atleast_1d(self.example.cpu().long()).movedim(
            self.axis_of_rows, -1
        )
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
            low, high = torch.iinfo(self.example.dtype).min, torch.iinfo(self.example.dtype).max
        elif self.is_consecutive:
            high += 0 if self._starts_at_a_size else 3
        else:
            # These may be lengths. Nothing shows that larger ones are legal, but smaller ones are.
            low, high = min(low, 1), moved.get(high, self._fitted(high, draw))
            # A single 0 or 1 is likely a placeholder for a step or an offset, so allow one more.
            high += self.example.numel() == 1 and low == self.span[1] == high
        if self.declared:
            low = math.ceil(self.declared[0]) if math.isfinite(self.declared[0]) else low
            if math.isfinite(self.declared[1]):
                most = math.floor(self.declared[1])
                high = min(most, high) if moved and high != self.span[1] else most
        limits = torch.iinfo(self.example.dtype)
        return max(low, limits.min), min(high, limits.max)

    def like_example(self, draw: Draw) -> torch.Tensor | None:
        (low, high), most = self.span, self.whole_range(draw)[1]
        if self.is_consecutive:
            moved = draw.moved if self._starts_at_a_size else {}
            return self._consecutive(draw, [moved.get(start, start) for start in self._starts])
        if self.is_distinct or self._ends_at_a_size:
            return self.between(draw, low, most)
        return self.between(draw, min(low, most), min(high, most))

    def between(
        self, draw: Draw, low: int, high: int, end: int = -1, *, has_ends: bool = True
    ) -> torch.Tensor | None:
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
            rows = torch.stack([_distinct(draw, low, high, width) for _ in range(count)])
        elif self.is_distinct and self._are_offsets:
            return None
        else:
            rows = _spread(draw.uniform(count, width), low, high)
        # Put the low end last, since it is often the id of padding.
        for place, value in [(-1, low), (0, high)][:: 1 if end else -1]:
            if has_ends and not (rows == value).any():
                rows[place, place] = value
        if self._are_offsets:
            rows.scatter_(1, rows.argmin(1, keepdim=True), 0)
        if self._ends_at_a_size:
            rows.scatter_(1, rows.argmax(1, keepdim=True), high)
        return self._shaped(self._ordered(rows), draw)

    def planted(self, new: Sequence[int]) -> torch.Tensor | None:
        """The example with these in the middle of its first row, sparing start and end tokens."""
        values = self.example.cpu().long().flatten().clone()
        start, new = max(0, (self.rows.shape[1] - len(new)) // 2), new[: len(values)]
        values[start : start + len(new)] = torch.tensor(new)
        return self.conformed(values.view(self.example.shape))

    def conformed(self, values: torch.Tensor) -> torch.Tensor | None:
        if self.is_consecutive or self._are_offsets or self._total is not None:
            return None
        low, high = self.whole_range() if self.is_bounded else (-_FAR, _FAR)
        if values.is_floating_point():
            values = values.double().nan_to_num().round().clamp(-_EXACT, _EXACT)
        return self.ordered(values.cpu().long().clamp(low, high))

    def repeats_in(self, values: torch.Tensor) -> torch.Tensor:
        """Where a value has come before in its row."""
        axis = self.axis_of_rows
        # As int64, since torch cannot subtract wide unsigned numbers.
        ordered, places = values.long().sort(dim=axis, stable=True)
        first = ordered.narrow(axis, 0, min(1, ordered.shape[axis]))
        is_repeat = ordered.diff(1, axis, prepend=first - 1) == 0
        return is_repeat.scatter(axis, places, is_repeat)

    def ordered(self, values: torch.Tensor) -> torch.Tensor:
        """The values sorted as the example is, if it is."""
        if values.dim() and self.order:
            values = values.sort(self.axis_of_rows, descending=self.order < 0).values
        return self.cast(values)

    @property
    def axis_of_rows(self) -> int:
        return row_axis(self.example.shape, self.context.dynamic)

    @property
    def _starts(self) -> list[int]:
        return self.rows[:, 0].tolist()

    @cached_property
    def is_consecutive(self) -> bool:
        """Whether the values are positions, each one more than the last."""
        width = self.rows.shape[1]
        is_likely = width > 2 or (width == 2 and (self.span[0] == 0 or self._starts_at_a_size))
        return is_likely and bool((self.rows.diff() == 1).all())

    @cached_property
    def _starts_at_a_size(self) -> bool:
        """Whether it starts at the length of something else, as positions do after a cache."""
        return len(set(self._starts)) == 1 and self._starts[0] in self.context.other_sizes

    @cached_property
    def is_distinct(self) -> bool:
        return self.rows.shape[1] > 1 and bool(self.rows.sort().values.diff().all())

    @cached_property
    def order(self) -> int:
        return order_of(self.rows, 2)

    @property
    def _are_offsets(self) -> bool:
        return self.order > 0 and not any(self._starts)

    @cached_property
    def _ends_at_a_size(self) -> bool:
        """Whether each row's maximum is another input's size, as with lengths or offsets."""
        is_shared = (self.rows.amax(1) == self.span[1]).all() and self.rows.shape[1] > 1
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

    def _consecutive(self, draw: Draw, starts: list[int]) -> torch.Tensor:
        count, width = self._count_and_width(draw)
        firsts = torch.tensor(starts).repeat(count)[:count, None]
        return self._shaped(firsts + torch.arange(width), draw)

    def _split_sizes(self, draw: Draw, total: int) -> torch.Tensor | None:
        count, width = self._count_and_width(draw)
        if total < width:
            return None
        cuts = draw.uniform(count, max(total - 1, 1)).argsort()[:, : width - 1].sort().values + 1
        edges = torch.cat([cuts.new_zeros(count, 1), cuts, cuts.new_full((count, 1), total)], 1)
        return self._shaped(self._ordered(edges.diff()), draw)

    def _ordered(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.sort(descending=self.order < 0).values if self.order else rows

    def _shaped(self, rows: torch.Tensor, draw: Draw) -> torch.Tensor:
        if draw.shape:
            shape = list(draw.shape)
            width = shape.pop(self.axis_of_rows)
            rows = rows.reshape(*shape, width).movedim(-1, self.axis_of_rows)
        return rows.reshape(draw.shape).to(self.example).contiguous()


def _distinct(draw: Draw, low: int, high: int, count: int) -> torch.Tensor:
    """Distinct random values. Unlike `randperm`, this takes no memory for a wide range."""
    values = _spread(draw.uniform(count), low, high + 1 - count).sort().values
    return (values + torch.arange(count))[draw.uniform(count).argsort()]


def _spread(shares: torch.Tensor, low: int, high: int) -> torch.Tensor:
    """Maps 0 to 1 onto the range. That of all int64 has more values than int64 can count."""
    if high - low < _EXACT:
        return low + (shares * (high - low + 1)).long().clamp(max=high - low)
    half = (shares * float((high - low) // 2 - 2048)).long()  # less what rounding could add
    return low + half + half

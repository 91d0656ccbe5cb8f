"""The domain of an integer input whose columns index different tables, as a recommender's do."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from ...core.recording import Array
from .integers import Integers
from .kinds import Context, Draw


@dataclass(frozen=True, kw_only=True)
class Fields(Integers):
    axis: int
    fields: tuple[Integers, ...]  # a domain for each column along that axis

    @property
    def is_consecutive(self) -> bool:
        return False

    def whole_range(self, draw: Draw | None = None) -> tuple[int, int]:
        lows, highs = zip(*(field.whole_range(draw) for field in self.fields), strict=True)
        return int(max(min(lows), self.limits[0])), int(min(max(highs), self.limits[1]))

    def like_example(self, draw: Draw) -> Array | None:
        return self._stacked(field.like_example(self._for_one(draw)) for field in self.fields)

    def between(
        self, draw: Draw, low: int, high: int, end: int = -1, *, has_ends: bool = True
    ) -> Array | None:
        ranges = (field.whole_range(draw) for field in self.fields)
        return self._stacked(
            field.between(
                self._for_one(draw), max(low, least), min(high, most), end, has_ends=has_ends
            )
            for field, (least, most) in zip(self.fields, ranges, strict=True)
        )

    def conformed(self, values: Array) -> Array | None:
        pairs = zip(self.fields, _columns(values, self.axis), strict=True)
        return self._stacked(field.conformed(column) for field, column in pairs)

    def _for_one(self, draw: Draw) -> Draw:
        return replace(draw, shape=draw.shape[: self.axis] + draw.shape[self.axis + 1 :])

    def _stacked(self, columns: Iterable[Array | None]) -> Array | None:
        made = [column for column in columns if column is not None]
        return self.cast(np.stack(made, self.axis)) if len(made) == len(self.fields) else None


def as_fields(example: Array, context: Context) -> Fields | None:
    """None unless the columns index different tables."""
    axes = {lookup.column.axis if lookup.column else None for lookup in context.lookups}
    if len(axes) != 1 or (axis := axes.pop()) is None or axis in context.dynamic:
        return None
    tables = [
        {each._replace(column=None) for each in context.lookups if each.column == (axis, index)}
        for index in range(example.shape[axis])
    ]
    if all(lookups == tables[0] for lookups in tables):
        return None
    dynamic = {other - (other > axis) for other in context.dynamic}
    fields = tuple(
        Integers(
            column,
            None if lookups else context.declared,
            context=replace(context, lookups=lookups, dynamic=dynamic),
        )
        for column, lookups in zip(_columns(example, axis), tables, strict=True)
    )
    return Fields(example, context.declared, context=context, axis=axis, fields=fields)


def _columns(values: Array, axis: int) -> list[Array]:
    return [np.asarray(column) for column in np.moveaxis(values, axis, 0)]

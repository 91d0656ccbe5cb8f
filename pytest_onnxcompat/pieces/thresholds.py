"""Sizes at which a graph starts to do something else, which eager torch need not know of.

A `Slice` may end at 3840, or positions may be compared with a window. Each such node has a *gap*
between what it is given and its threshold, which closes as some axis grows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from ..core.trace import Sample
from ..graph.cutting import Cutter

_NO_LIMIT = 2**24  # a threshold beyond this only says "to the end"
_COMPARING = ("Clip", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min")


def gaps(cutter: Cutter, samples: Mapping[str, Sample]) -> dict[tuple[int, int], float]:
    """By node, and by which of its thresholds it is. Those that are crossed are negative."""
    found: dict[tuple[int, int], float] = {}
    for index, node in enumerate(cutter.nodes):
        if node.op_type in ("Gather", "Slice", *_COMPARING):
            names = [value.name or "" if value else "" for value in node.inputs]
            operands = [_sample(cutter, samples, name) for name in names]
            if node.op_type in _COMPARING:
                own = _between(cutter, names, operands, node.op_type)
            elif node.op_type == "Slice":
                own = _of_slice(cutter, names, operands)
            else:
                own = _of_table(cutter, names, operands, node.attributes.get_int("axis", 0))
            found |= {(index, at): gap for at, gap in enumerate(own) if abs(gap) < _NO_LIMIT}
    return found


def closing_size(near: tuple[int, float], far: tuple[int, float]) -> int | None:
    """From a gap at two sizes of an axis, a size at which it is crossed. None if it never is."""
    (n, before), (size, gap) = near, far
    if (closed := before - gap) <= 0:
        return None
    # Behind a stride, a gap closes in steps, so that the true slope may be a little less.
    slope = (closed - bool(closed % (size - n) and closed > 1)) / (size - n)
    return size + math.ceil((gap + 1) / slope)


def _between(
    cutter: Cutter, names: list[str], operands: list[Sample | None], op_type: str
) -> Iterator[float]:
    """How far the ranges of two operands are from overlapping."""
    first = operands[0]
    for name, other in zip(names[1:], operands[1:], strict=True):
        is_by_size = cutter.is_size(names[0]) or cutter.is_size(name)
        if is_by_size and first and first.ends and other and other.ends:
            above, below = first.ends[0] - other.ends[1], other.ends[0] - first.ends[1]
            # Some comparisons change where the two touch, and not only beyond that.
            above -= op_type in ("Greater", "LessOrEqual")
            below -= op_type in ("Less", "GreaterOrEqual")
            yield max(above, below)


def _of_slice(cutter: Cutter, names: list[str], operands: list[Sample | None]) -> Iterator[float]:
    """A fixed end that the axis grows towards, or a fixed axis that the end grows towards."""
    data, *bounds = operands[:3]
    axes = operands[3].values.tolist() if operands[3:] and operands[3] else range(99)
    for name, bound in zip(names[1:], bounds, strict=False):
        if data and bound and not cutter.is_data(name):
            for axis, end in zip(axes, map(abs, bound.values.tolist()), strict=False):
                if not cutter.is_size(name):
                    yield end - data.shape[axis]
                elif not (cutter.is_data(names[0]) or cutter.is_size(names[0])):
                    yield data.shape[axis] - end


def _of_table(
    cutter: Cutter, names: list[str], operands: list[Sample | None], axis: int
) -> Iterator[float]:
    table, positions = operands
    is_fixed = not (cutter.is_data(names[0]) or cutter.is_size(names[0]))
    if is_fixed and cutter.is_size(names[1]) and table and positions and positions.ends:
        yield table.shape[axis] - 1 - positions.ends[1]


def _sample(cutter: Cutter, samples: Mapping[str, Sample], name: str) -> Sample | None:
    if not name or name in samples or (weight := cutter.weight(name)) is None:
        return samples.get(name)
    if weight.size > 8:
        return Sample("", tuple(weight.shape.numpy()), np.empty(0))
    return Sample.of(weight.numpy(), with_ends=True)

"""An input's domain: the range of its values, and the structure that probes must keep."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from ...compare.outputs import is_float
from ...core.recording import Array
from ..observe.observation import Lookup, Use

Range = tuple[float, float]
UNLIMITED: Range = (-math.inf, math.inf)
_FILL_FOR_NEW_MASKS = -1e4  # for an additive mask of all zeros; twice this still fits float16


class Random(Protocol):
    """As much of NumPy's generator as the probes use. Both methods give float64."""

    def random(self, size: tuple[int, ...], /) -> Array: ...

    def standard_normal(self, size: tuple[int, ...], /) -> Array: ...


@dataclass(frozen=True)
class Draw:
    """What it takes to draw one input of a probe."""

    shape: tuple[int, ...]
    generator: Random
    moved: Mapping[int, int] = field(default_factory=dict)  # {size in the example: size here}

    def uniform(self, *shape: int) -> Array:
        return self.generator.random(shape or self.shape)

    def normal(self) -> Array:
        return self.generator.standard_normal(self.shape)


@dataclass(frozen=True)
class Domain:
    """The base class. It also serves an empty example, which gives nothing to go by."""

    example: Array
    declared: Range | None = None

    @property
    def limits(self) -> Range:
        return self.declared or UNLIMITED

    @property
    def is_pinned(self) -> bool:
        """Whether the input can have no other values at the example's size."""
        return self.limits[0] == self.limits[1] or not self.example.size

    def like_example(self, draw: Draw) -> Array | None:
        """Other values within the example's range. None if its structure allows none."""
        return self.cast(draw.normal() if is_float(self.example) else np.zeros(draw.shape))

    def conformed(self, values: Array) -> Array | None:
        """The values made to fit the structure: sorted, say, if the example is. None if not."""
        return None

    def cast(self, values: Any) -> Array:
        values = np.asarray(values)
        if self.declared and is_integer(values) and is_integer(self.example):
            values = clamped(values, *self.declared)
        elif self.declared:
            values = values.astype(float).clip(*self.declared)
        return np.asarray(values).astype(self.example.dtype, order="C", copy=False)


class Complex(Domain):
    @property
    def parts(self) -> tuple[Floats, Floats]:
        return Floats(self.example.real), Floats(self.example.imag)

    def like_example(self, draw: Draw) -> Array:
        return self.of(*(part.like_example(draw) for part in self.parts))

    def of(self, real: Array, imaginary: Array) -> Array:
        return np.stack([real, imaginary], -1).view(self.example.dtype)[..., 0]


class Flag(Domain):
    """A single boolean."""

    def like_example(self, draw: Draw) -> Array:
        return self.example

    def conformed(self, values: Array) -> Array:
        return self.cast(values > 0)


class Floats(Domain):
    @cached_property
    def values(self) -> Array:
        return self.example.astype(float)

    @cached_property
    def span(self) -> Range:
        example = self.example
        low, high = (float(example.min()), float(example.max())) if example.size else (0, 0)
        if math.isfinite(low) and math.isfinite(high):  # the usual case needs no float64 copy
            return low, high
        finite = self.values[np.isfinite(self.values)]
        return (float(finite.min()), float(finite.max())) if len(finite) else (0, 0)

    @property
    def magnitude(self) -> float:
        return max(map(abs, self.span)) or 1.0

    @property
    def is_constant(self) -> bool:
        return self.span[0] == self.span[1]

    def like_example(self, draw: Draw) -> Array:
        (low, high), share = self.span, draw.uniform()
        values = np.asarray(1 - share)  # the rest is in place, since an image takes long to copy
        values *= low
        share *= high
        values += share
        return self.conformed(values.clip(low, high, out=values))

    def conformed(self, values: Array) -> Array:
        values = np.asarray(values, float)
        if self.example.ndim and not self.is_constant:
            if self.order:
                values = in_order(values, self.order)
            elif self.are_boxes and values.shape[-1] == 4:
                values = np.sort(values.reshape(-1, 2, 2), -2).reshape(values.shape)
            if self.norm:
                values = np.abs(values) if self.span[0] >= 0 else values
                values = values / np.linalg.norm(values, self.norm, -1, keepdims=True)
        return self.cast(values)

    @cached_property
    def order(self) -> int:
        return order_of(self.example, 3)

    @cached_property
    def are_boxes(self) -> bool:
        corners = self.example
        return corners.shape[-1] == 4 and bool((corners[..., 2:] > corners[..., :2]).all())

    @cached_property
    def norm(self) -> int | None:
        """1 if each row sums to one, like probabilities. 2 if each has unit length."""
        example = self.example

        def is_unit(rows: Array, p: int) -> bool:
            return bool((abs(np.linalg.norm(rows.astype(float), p, -1) - 1) < 1e-6).all())

        first = example[(0,) * (example.ndim - 1)]  # a quick no, without a copy of them all
        norms = (p for p in (1, 2) if len(first) > 1 and is_unit(first, p) and is_unit(example, p))
        return next(norms, None)


@dataclass(frozen=True, kw_only=True)
class Mask(Domain):
    kept: float
    hidden: float
    may_be_weights: bool = False  # whether only its use as a factor says that it is a mask

    def like_example(self, draw: Draw) -> Array:
        is_kept = self.example == self.kept
        if is_kept.all():
            return self.of(np.ones(draw.shape, bool))
        axis = row_axis(is_kept.shape)
        if order := order_of(np.moveaxis(is_kept, axis, -1), 2):
            return self.padded(draw, on_left=order > 0, axis=axis)
        drawn = draw.uniform() < is_kept.mean()
        # Attention is undefined for a row that is all masked. So a value that occurs in every row
        # of the example is put into every row here.
        common = [value for value in (True, False) if (is_kept == value).any(-1).all()]
        for column, value in zip(range(draw.shape[-1]), common, strict=False):
            drawn[..., column] = value
        return self.of(drawn)

    def padded(self, draw: Draw, *, on_left: bool, axis: int | None = None) -> Array:
        """Rows of random lengths, none empty. Of several, the first is full, as in a batch."""
        axis = row_axis(draw.shape) if axis is None else axis
        shape = list(draw.shape)
        width, shape[axis] = shape[axis], 1
        lengths = (draw.uniform(*shape) * (width - 1)).astype(np.int64) + 1
        if lengths.size > 1:
            lengths.flat[0] = width
        shape = [width if other == axis % len(shape) else 1 for other in range(len(shape))]
        is_kept = np.arange(width).reshape(shape) < lengths
        return self.of(np.flip(is_kept, axis) if on_left else is_kept)

    def of(self, is_kept: Array) -> Array:
        return self.cast(np.where(is_kept, float(self.kept), float(self.hidden)))


@dataclass(frozen=True, kw_only=True)
class Causal(Domain):
    """A triangular mask, which its shape alone decides."""

    below: float
    above: float
    diagonal: int

    @property
    def is_pinned(self) -> bool:
        return True

    def like_example(self, draw: Draw) -> Array:
        return self._of_shape(draw.shape)

    def fits(self, mask: Array) -> bool:
        return np.array_equal(mask, self._of_shape(mask.shape))

    def _of_shape(self, shape: Sequence[int]) -> Array:
        return self.cast(np.where(_triangle(shape, self.diagonal), self.below, self.above))


@dataclass(frozen=True)
class Context:
    """What the rest of the call says about one input."""

    declared: Range | None
    lookups: Collection[Lookup]
    other_sizes: Collection[int]  # of the axes of the other inputs
    dynamic: Collection[int]  # its own axes that vary
    uses: Collection[Use] = ()


def as_mask(example: Array, context: Context) -> Domain | None:
    """The domain of a mask, if the example is one."""
    if len(np.unique(example.flat[:64].astype(float))) > 2:  # a quick no, without a copy
        return None
    values = example.astype(float)
    low, high = float(values.min()), float(values.max())
    if not example.ndim or not ((values == low) | (values == high)).all():
        return None
    is_binary = {low, high} <= {0, 1}
    if low != high and example.ndim > 1 and min(example.shape[-2:]) > 1:
        below, above = float(values[..., -1, 0].max()), float(values[..., 0, -1].max())
        for diagonal in (0, -1):
            is_causal = values == np.where(_triangle(values.shape, diagonal), below, above)
            # [[1, 1, 0], [1, 1, 1]] is triangular, but is more likely a padded batch.
            if is_causal.all() and (values.shape[-2] > 2 or _is_square(values) or values.ndim > 2):
                return Causal(example, below=below, above=above, diagonal=diagonal)
    is_used = Use.SWITCH in context.uses or (Use.FACTOR in context.uses and low == 1)
    is_used = is_used and Use.DATA not in context.uses and (values.size > 1 or values.ndim > 1)
    if is_float(example) and not is_used:
        # Any tensor of two elements has two values. It is a mask only if they are whole numbers.
        if low == high or (values.size == 2 and (values[np.isfinite(values)] % 1).any()):
            return None
    elif is_integer(example):
        is_dummy = values.size == 1 or _is_blank_image(example)
        if not is_binary or context.lookups or (is_dummy and not is_used):
            return None
    if context.declared and context.declared[1] > 1 and is_binary and example.dtype != bool:
        return None
    if low == high:
        hidden = _FILL_FOR_NEW_MASKS if is_float(example) and not low else 1 - low
        is_unsure = is_float(example) and Use.SWITCH not in context.uses
        return Mask(example, context.declared, kept=low, hidden=hidden, may_be_weights=is_unsure)
    # In torch's own padding masks, true means hidden. Then some row is all zeros, none all ones.
    rows = np.moveaxis(values, row_axis(values.shape), -1)
    keeps_low = (rows == low).all(-1).any() and not (rows == high).all(-1).any()
    kept, hidden = (low, high) if keeps_low and is_binary else (high, low)
    return Mask(example, context.declared, kept=kept, hidden=hidden)


def is_integer(values: Array) -> bool:
    return values.dtype.kind in "iu"


def clamped(values: Array, low: float, high: float) -> Array:
    """As int64, with no detour through floats, which would round large numbers."""
    limits = np.iinfo(np.int64)
    low, high = int(max(low, limits.min)), int(min(high, limits.max))
    return np.asarray(np.asarray(values).astype(np.int64).clip(low, high))


def order_of(rows: Array, least: int) -> int:
    """1 if every row rises, -1 if every row falls, else 0. Too short a row may do so by chance."""
    if rows.shape[-1] < least:
        return 0
    rises, falls = (rows[..., 1:] >= rows[..., :-1]).all(), (rows[..., 1:] <= rows[..., :-1]).all()
    return int(rises) - int(falls)


def in_order(values: Array, order: int, axis: int = -1) -> Array:
    """Sorted as `order_of` says."""
    if not (order and values.ndim):
        return values
    return np.sort(values, axis) if order > 0 else np.flip(np.sort(values, axis), axis)


def row_axis(shape: Sequence[int], dynamic: Collection[int] = ()) -> int:
    """The last axis that is or can be longer than 1."""
    long = [axis for axis, size in enumerate(shape) if size > 1 or axis in dynamic]
    return long[-1] if long else -1


def _triangle(shape: Sequence[int], diagonal: int) -> Array:
    return np.tril(np.ones(tuple(shape), bool), shape[-1] - shape[-2] + diagonal)


def _is_square(values: Array) -> bool:
    return values.ndim > 1 and values.shape[-1] == values.shape[-2] > 1


def _is_blank_image(example: Array) -> bool:
    return example.dtype == np.uint8 and example.ndim > 2 and example.min() == example.max()

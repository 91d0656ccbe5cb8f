"""An input's domain: the range of its values, and the structure that probes must keep."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from ...model.eager.tensors import is_integer
from ..observe.observation import Lookup, Use

Range = tuple[float, float]
UNLIMITED: Range = (-math.inf, math.inf)
_FILL_FOR_NEW_MASKS = -1e4  # for an additive mask of all zeros; twice this still fits float16


@dataclass(frozen=True)
class Draw:
    """What it takes to draw one input of a probe."""

    shape: tuple[int, ...]
    generator: torch.Generator
    moved: Mapping[int, int] = field(default_factory=dict)  # {size in the example: size here}

    def uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape or self.shape, generator=self.generator, dtype=torch.float64)

    def normal(self) -> torch.Tensor:
        return torch.randn(self.shape, generator=self.generator, dtype=torch.float64)


@dataclass(frozen=True)
class Domain:
    """The base class. It also serves an empty example, which gives nothing to go by."""

    example: torch.Tensor
    declared: Range | None = None

    @property
    def limits(self) -> Range:
        return self.declared or UNLIMITED

    @property
    def is_pinned(self) -> bool:
        """Whether the input can have no other values at the example's size."""
        return self.limits[0] == self.limits[1] or not self.example.numel()

    def like_example(self, draw: Draw) -> torch.Tensor | None:
        """Other values within the example's range. None if its structure allows none."""
        values = draw.normal() if self.example.is_floating_point() else torch.zeros(draw.shape)
        return self.cast(values)

    def conformed(self, values: torch.Tensor) -> torch.Tensor | None:
        """The values made to fit the structure: sorted, say, if the example is. None if not."""
        return None

    def cast(self, values: torch.Tensor) -> torch.Tensor:
        if self.declared and is_integer(values) and is_integer(self.example):
            low, high = (end if math.isfinite(end) else None for end in self.declared)
            values = values.long().clamp(low, high) if (low, high) != (None, None) else values
        elif self.declared:
            values = values.double().clamp(*self.declared)
        return values.to(self.example.device, self.example.dtype).contiguous()


class Complex(Domain):
    @property
    def parts(self) -> tuple[Floats, Floats]:
        return Floats(self.example.real), Floats(self.example.imag)

    def like_example(self, draw: Draw) -> torch.Tensor:
        return torch.complex(*(part.like_example(draw) for part in self.parts))


class Flag(Domain):
    """A single boolean."""

    def like_example(self, draw: Draw) -> torch.Tensor:
        return self.example

    def conformed(self, values: torch.Tensor) -> torch.Tensor:
        return self.cast(values > 0)


class Floats(Domain):
    @cached_property
    def values(self) -> torch.Tensor:
        return self.example.cpu().double()

    @cached_property
    def span(self) -> Range:
        low, high = map(float, self.example.aminmax()) if self.example.numel() else (0, 0)
        if math.isfinite(low) and math.isfinite(high):  # the usual case needs no float64 copy
            return low, high
        finite = self.values[self.values.isfinite()]
        return (float(finite.min()), float(finite.max())) if len(finite) else (0, 0)

    @property
    def magnitude(self) -> float:
        return max(map(abs, self.span)) or 1.0

    @property
    def is_constant(self) -> bool:
        return self.span[0] == self.span[1]

    def like_example(self, draw: Draw) -> torch.Tensor:
        (low, high), share = self.span, draw.uniform()
        return self.conformed((1 - share).mul_(low).add_(share.mul_(high)).clamp_(low, high))

    def conformed(self, values: torch.Tensor) -> torch.Tensor:
        values = values.cpu().double()
        if self.example.dim() and not self.is_constant:
            if self.order:
                values = values.sort(descending=self.order < 0).values
            elif self.are_boxes and values.shape[-1] == 4:
                values = values.unflatten(-1, (2, 2)).sort(-2).values.flatten(-2)
            if self.norm:
                values = values.abs() if self.span[0] >= 0 else values
                values = values / values.norm(self.norm, -1, keepdim=True)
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
        is_unit = {p: ((self.values.norm(p, -1) - 1).abs() < 1e-6).all() for p in (1, 2)}
        return next((p for p in is_unit if is_unit[p] and self.values.shape[-1] > 1), None)


@dataclass(frozen=True, kw_only=True)
class Mask(Domain):
    kept: float
    hidden: float
    may_be_weights: bool = False  # whether only its use as a factor says that it is a mask

    def like_example(self, draw: Draw) -> torch.Tensor:
        is_kept = self.example.cpu() == self.kept
        if is_kept.all():
            return self.of(torch.ones(draw.shape, dtype=torch.bool))
        axis = row_axis(is_kept.shape)
        if order := order_of(is_kept.movedim(axis, -1).int(), 2):
            return self.padded(draw, on_left=order > 0, axis=axis)
        drawn = draw.uniform() < is_kept.double().mean()
        # Attention is undefined for a row that is all masked. So a value that occurs in every row
        # of the example is put into every row here.
        common = [value for value in (True, False) if (is_kept == value).any(-1).all()]
        for column, value in zip(range(draw.shape[-1]), common, strict=False):
            drawn[..., column] = value
        return self.of(drawn)

    def padded(self, draw: Draw, *, on_left: bool, axis: int | None = None) -> torch.Tensor:
        """Rows of random lengths, none empty. Of several, the first is full, as in a batch."""
        axis = row_axis(draw.shape) if axis is None else axis
        shape = list(draw.shape)
        width, shape[axis] = shape[axis], 1
        lengths = (draw.uniform(*shape) * (width - 1)).long() + 1
        if lengths.numel() > 1:
            lengths.view(-1)[0] = width
        shape = [width if other == axis % len(shape) else 1 for other in range(len(shape))]
        is_kept = torch.arange(width).view(shape) < lengths
        return self.of(is_kept.flip(axis) if on_left else is_kept)

    def of(self, is_kept: torch.Tensor) -> torch.Tensor:
        values = torch.tensor([self.hidden, self.kept], dtype=torch.float64)
        return self.cast(values[is_kept.long()])


@dataclass(frozen=True, kw_only=True)
class Causal(Domain):
    """A triangular mask, which its shape alone decides."""

    below: float
    above: float
    diagonal: int

    @property
    def is_pinned(self) -> bool:
        return True

    def like_example(self, draw: Draw) -> torch.Tensor:
        values = torch.tensor([self.above, self.below], dtype=torch.float64)
        return self.cast(values[_triangle(draw.shape, self.diagonal).long()])

    def fits(self, mask: torch.Tensor) -> bool:
        return torch.equal(mask, self.like_example(Draw(tuple(mask.shape), torch.Generator())))


@dataclass(frozen=True)
class Context:
    """What the rest of the call says about one input."""

    declared: Range | None
    lookups: Collection[Lookup]
    other_sizes: Collection[int]  # of the axes of the other inputs
    dynamic: Collection[int]  # its own axes that vary
    uses: Collection[Use] = ()


def as_mask(example: torch.Tensor, context: Context) -> Domain | None:
    """The domain of a mask, if the example is one."""
    if len(example.flatten()[:64].cpu().double().unique()) > 2:  # a quick no, without a copy
        return None
    values = example.cpu().double()
    low, high = float(values.min()), float(values.max())
    if not example.dim() or not ((values == low) | (values == high)).all():
        return None
    is_binary = {low, high} <= {0, 1}
    if low != high and example.dim() > 1 and min(example.shape[-2:]) > 1:
        below, above = float(values[..., -1, 0].max()), float(values[..., 0, -1].max())
        for diagonal in (0, -1):
            is_causal = values == torch.where(_triangle(values.shape, diagonal), below, above)
            # [[1, 1, 0], [1, 1, 1]] is triangular, but is more likely a padded batch.
            if is_causal.all() and (values.shape[-2] > 2 or _is_square(values) or values.dim() > 2):
                return Causal(example, below=below, above=above, diagonal=diagonal)
    is_used = Use.SWITCH in context.uses or (Use.FACTOR in context.uses and low == 1)
    is_used = is_used and Use.DATA not in context.uses and (values.numel() > 1 or values.dim() > 1)
    if example.is_floating_point() and not is_used:
        # Any tensor of two elements has two values. It is a mask only if they are whole numbers.
        if low == high or (values.numel() == 2 and values.nan_to_num(0, 0, 0).frac().any()):
            return None
    elif is_integer(example):
        is_dummy = values.numel() == 1 or _is_blank_image(example)
        if not is_binary or context.lookups or (is_dummy and not is_used):
            return None
    if context.declared and context.declared[1] > 1 and is_binary and example.dtype != torch.bool:
        return None
    if low == high:
        hidden = _FILL_FOR_NEW_MASKS if example.is_floating_point() and not low else 1 - low
        is_unsure = example.is_floating_point() and Use.SWITCH not in context.uses
        return Mask(example, context.declared, kept=low, hidden=hidden, may_be_weights=is_unsure)
    # In torch's own padding masks, true means hidden. Then some row is all zeros, none all ones.
    rows = values.movedim(row_axis(values.shape), -1)
    keeps_low = (rows == low).all(-1).any() and not (rows == high).all(-1).any()
    kept, hidden = (low, high) if keeps_low and is_binary else (high, low)
    return Mask(example, context.declared, kept=kept, hidden=hidden)


def order_of(rows: torch.Tensor, least: int) -> int:
    """1 if every row rises, -1 if every row falls, else 0. Too short a row may do so by chance."""
    if rows.shape[-1] < least:
        return 0
    rises, falls = (rows[..., 1:] >= rows[..., :-1]).all(), (rows[..., 1:] <= rows[..., :-1]).all()
    return int(rises) - int(falls)


def row_axis(shape: Sequence[int], dynamic: Collection[int] = ()) -> int:
    """The last axis that is or can be longer than 1."""
    long = [axis for axis, size in enumerate(shape) if size > 1 or axis in dynamic]
    return long[-1] if long else -1


def _triangle(shape: Sequence[int], diagonal: int) -> torch.Tensor:
    return torch.ones(tuple(shape), dtype=torch.bool).tril(shape[-1] - shape[-2] + diagonal)


def _is_square(values: torch.Tensor) -> bool:
    return values.dim() > 1 and values.shape[-1] == values.shape[-2] > 1


def _is_blank_image(example: torch.Tensor) -> bool:
    return example.dtype == torch.uint8 and example.dim() > 2 and len(example.unique()) == 1

"""Operands too small to show in an operator's result, like the block in `x + 1e-6 * block(x)`.

This asks whether a fault in the operand could be seen at all, not whether a difference is rounding.
"""

from __future__ import annotations

import math

import torch

from ...model.eager.hooks import Args
from ...model.eager.tensors import is_dense

# A term below this share of the other could be a tenth off and still be within the tolerance.
_NEGLIGIBLE = 5e-4
_LEAST_FILL_IN_A_SUM = 1e3  # a larger term may be an added mask, and does not set the scale
# For operators that add a bias to a product: the positions of the input and the weight.
_AFFINE = {
    "addmm": (1, 2),
    "convolution": (0, 1),
    "native_batch_norm": (0, 1),
    "native_batch_norm_legit_no_training": (0, 1),
    "native_group_norm": (0, 1),
    "native_layer_norm": (0, 2),
}
_NEGLIGIBLE_WEIGHT = 1e-5  # with every weight below this, the result is just the bias


def negligible_operands(name: str, args: Args) -> Args:
    if name in _AFFINE:
        values, weight = (args[place] for place in _AFFINE[name])
        is_tiny = is_dense(weight) and is_within(weight, _NEGLIGIBLE_WEIGHT)
        return [values, weight] if is_tiny else ()
    if name not in ("add", "sub", "addcmul", "lerp"):
        return ()
    if not all(is_dense(term) and term.is_floating_point() for term in args[:2]):
        return ()
    first, second, others = args[0], args[1], args[1:3]
    if name in ("addcmul", "lerp"):
        second = (second - first if name == "lerp" else second) * args[2]
    if _is_negligible(first, second):
        return [first]
    return others if _is_negligible(second, first) else ()


def is_within(tensor: torch.Tensor, most: float) -> bool:
    """Whether it is a float tensor with no value further than `most` from zero."""
    if not tensor.is_floating_point() or not tensor.numel():
        return False
    # The first element usually settles it, without a pass over the rest.
    return abs(float(tensor[(0,) * tensor.dim()])) <= most and float(tensor.abs().max()) <= most


def _is_negligible(own: torch.Tensor, other: torch.Tensor) -> bool:
    if not own.numel() or not other.numel():
        return False
    if (largest := _largest(own)) >= _NEGLIGIBLE * _largest(other):  # a quick no, without a copy
        return False
    sizes = other.abs().float()
    scale = torch.where(sizes < _LEAST_FILL_IN_A_SUM, sizes, math.nan).nanmean()
    return bool(largest < _NEGLIGIBLE * scale)


def _largest(values: torch.Tensor) -> float:
    return max(abs(float(end)) for end in values.aminmax())

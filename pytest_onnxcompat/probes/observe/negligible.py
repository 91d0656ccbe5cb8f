"""Which of an operator's operands weigh in its result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from .taint import is_dense

# A block that adds less than this share could be a tenth off and still be within the tolerance.
_DROWNED = 5e-4
_FILL = 1e3  # larger values may be a mask, which says nothing of the scale
# For operators that add a bias to a product: where their input and their weight are.
_AFFINE = {
    "addmm": (1, 2),
    "convolution": (0, 1),
    "native_batch_norm": (0, 1),
    "native_batch_norm_legit_no_training": (0, 1),
    "native_group_norm": (0, 1),
    "native_layer_norm": (0, 2),
}
_IDLE = 1e-5  # a weight that is below this throughout


def is_matrix(weight: torch.Tensor) -> bool:
    """Unlike a bias or a class token, such a parameter hides something if it is zero."""
    return sum(size > 1 for size in weight.shape) > 1


def drowned_operands(name: str, args: Sequence[Any]) -> Sequence[Any]:
    if name in _AFFINE:
        values, weight = (args[place] for place in _AFFINE[name])
        return [values, weight] if is_dense(weight) and is_within(weight, _IDLE) else ()
    if name not in ("add", "sub", "addcmul", "lerp"):
        return ()
    if not all(is_dense(term) and term.is_floating_point() for term in args[:2]):
        return ()
    first, second, others = args[0], args[1], args[1:3]
    if name in ("addcmul", "lerp"):
        second = (second - first if name == "lerp" else second) * args[2]
    sizes = [term.abs().flatten().float() for term in (first, second)]
    if _is_drowned(*sizes):
        return [first]
    return others if _is_drowned(*sizes[::-1]) else ()


def is_within(tensor: torch.Tensor, most: float) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return False
    # The first element usually settles it, without a pass over the rest.
    return abs(float(tensor[(0,) * tensor.dim()])) <= most and float(tensor.abs().max()) <= most


def _is_drowned(own: torch.Tensor, other: torch.Tensor) -> bool:
    scale = torch.where(other < _FILL, other, math.nan).nanmean()
    return bool(own.numel() and own.max() < _DROWNED * scale)

"""Recognising indices that differ only because the scores behind them are equal."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ...compare.outputs import compare_outputs
from ...core.recording import Array
from ..arguments.arrays import to_array
from ..arguments.call import Tensors
from .hooks import Args, FunctionHook, Kwargs
from .runs import Eager, tolerating_failure

# For each ranking function: the position of its `dim` argument, and the default.
_RANKINGS = {
    "argmax": (1, None),
    "argmin": (1, None),
    "max": (1, None),
    "min": (1, None),
    "argsort": (1, -1),
    "sort": (1, -1),
    "topk": (2, -1),
}


def differ_by_ties(eager: Eager, tensors: Tensors, actual: Array, expected: Array) -> bool | None:
    """Whether `actual` picks scores that are as good. None unless `expected` is from a ranking."""
    if expected.dtype.kind != "i" or actual.shape != expected.shape:
        return None
    rankings: list[tuple[Array, int | None, Array]] = []  # the scores, axis and `_takes_first`

    def record(name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        if name in _RANKINGS and args and (isinstance(result, tuple) or name.startswith("arg")):
            position, default = _RANKINGS[name]
            axis = args[position] if len(args) > position else kwargs.get("dim", default)
            indices = result[1] if isinstance(result, tuple) else result
            if np.array_equal(to_array(indices).ravel(), expected.ravel()):
                first = _takes_first(name, args[0], kwargs, tensors)
                rankings.append((to_array(args[0]), axis, first))
        return result

    with tolerating_failure(), FunctionHook(record):
        eager.run(tensors)
    if not rankings:
        return None
    return any(_picks_equal_scores(*ranking, actual, expected) for ranking in rankings)


def _takes_first(name: str, scores: torch.Tensor, kwargs: Kwargs, inputs: Tensors) -> Array:
    """Where the first of equal scores is promised, and no runtime can have rounded them apart."""
    is_given = any(torch.equal(scores, x) for x in inputs.values() if x.device == scores.device)
    is_exact = to_array(scores == 0) | is_given | (not scores.is_floating_point())
    return np.logical_and(is_exact, name.endswith(("max", "min")) or bool(kwargs.get("stable")))


def _picks_equal_scores(
    scores: Array, axis: int | None, takes_first: Array, actual: Array, expected: Array
) -> bool:
    if axis is None or not scores.ndim:
        scores, axis = scores.ravel(), 0
    shape = list(scores.shape)
    shape[axis] = -1
    actual, expected = actual.reshape(shape), expected.reshape(shape)
    in_range = ((actual >= 0) & (actual < scores.shape[axis])).all()
    if not in_range or not np.diff(np.sort(actual, axis), axis=axis).all():
        return False
    picked, wanted = (np.take_along_axis(scores, side, axis) for side in (actual, expected))
    is_promised = np.take_along_axis(takes_first.reshape(scores.shape), expected, axis)
    if (is_promised & (picked == wanted) & (actual != expected)).any():
        return False
    return not compare_outputs({"scores": picked}, {"scores": wanted}).faults

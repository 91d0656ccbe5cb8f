"""How much rounding changes a model's results: eager torch beside itself in float64."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..compare.outputs import is_float
from ..compare.rounding import OTHER_ROUNDINGS, Exact
from ..core.recording import Arrays, Case
from .arguments.call import Tensors
from .eager.limits import Cost
from .eager.runs import tolerating_failure
from .reference import Reference

_GROWTH = 1.3e-5  # enough to change every rounding in float32, and too little to change much else


def exact_results(reference: Reference, case: Case, tensors: Tensors) -> Exact:
    exact = _grown_run(reference, tensors, reference.eager.run_in_float64, 0)
    return Exact(exact, _changes(reference, case, tensors, exact))


def _changes(reference: Reference, case: Case, tensors: Tensors, exact: Arrays) -> Iterator[Arrays]:
    """How eager torch's error moves when the inputs and the weights grow a little.

    Both precisions get the same numbers, so a threshold that these cross makes no error. Nor does
    what a model does on purpose for its dtype, since that stays as it is from run to run.
    """
    eager = reference.eager

    def run(grown: Tensors, limit: Cost) -> Any:
        return eager.run_bounded(grown, limit=limit)

    for times in range(1, OTHER_ROUNDINGS + 1):
        changes = {}
        with tolerating_failure():
            narrow = _grown_run(reference, tensors, run, times)
            wide = _grown_run(reference, tensors, eager.run_in_float64, times)
            for name, own in case.compared.items():
                if is_float(own) and own.shape == narrow[name].shape == wide[name].shape:
                    change = np.abs((narrow[name] - wide[name]) - (own - exact[name]))
                    changes[name] = np.atleast_1d(np.where(np.isfinite(change), change, 0))
        yield changes


def _grown_run(
    reference: Reference, tensors: Tensors, run: Callable[[Tensors, Cost], Any], times: int
) -> Arrays:
    eager, grown = reference.eager, {name: _grown(x, times) for name, x in tensors.items()}

    def with_grown_weights(limit: Cost) -> Any:
        with eager.bounded_calls():  # which puts them back
            for weight in eager.weights.values():
                weight.data = _grown(weight.data, times)
            return run(grown, limit)

    return reference.compared(eager.near(tensors, with_grown_weights), grown)


def _grown(tensor: torch.Tensor, times: int) -> torch.Tensor:
    """A mask or a flag stays, since a model may multiply its distance from 1 by a billion."""
    if not (times and tensor.is_floating_point() and tensor.numel()):
        return tensor
    if torch.equal(tensor, tensor.round()) and len(tensor.unique()) <= 2:
        return tensor
    return tensor * (1 + times * max(_GROWTH, torch.finfo(tensor.dtype).eps))

"""Steering a torch model's inputs along its gradients."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core.recording import Array, Arrays
from ...model.arguments.arrays import to_array
from ...model.arguments.call import Tensors
from ...model.eager.hooks import Args, Kwargs
from ...model.eager.replay import Call, TorchTrace, run_call
from ..steering import Steering
from ..targets import Target

_STEPS, _PATIENCE = 40, 6  # of one descent, and those after which it must have come nearer


class _Aim(NamedTuple):
    target: Target
    inputs: Sequence[int]  # those of the piece's that are to get there
    is_for_a_row: bool  # and not for one element


@dataclass
class TorchSteering(Steering):
    trace: TorchTrace
    traced: Callable[[Arrays], TorchTrace]  # on other inputs

    def arriving(self, tensors: Arrays) -> list[Array] | None:
        try:
            return list(map(to_array, self._arriving(self._tensors(tensors), run_call)))
        except Exception:
            return None

    def is_as_traced(self, tensors: Arrays) -> bool:
        """False where a kernel has chosen its operators by values, as one for packed sequences."""
        then, now = (t.steps[: self.piece.end.step + 1] for t in (self.trace, self.traced(tensors)))
        return [(s.settings, s.sample.shape) for s in then] == [
            (s.settings, s.sample.shape) for s in now
        ]

    def descending(self, targets: Sequence[Target]) -> Iterator[Arrays]:
        """Towards each target: with all of the piece's inputs, and then with each alone."""
        count = len(self.piece.inputs)
        subsets = [range(count), *([at] for at in range(count) if count > 1)]
        aims = {}
        for inputs, is_for_a_row, target in itertools.product(subsets, (True, False), targets):
            if not (is_for_a_row and target.is_elementwise):
                key = (*inputs, is_for_a_row, *(target.values[at] for at in inputs))
                aims[key] = _Aim(target, inputs, is_for_a_row)
        for aim in aims.values() if self._floats else ():
            yield from self._descent(aim)

    def _descent(self, aim: _Aim) -> Iterator[Arrays]:
        """Each step goes as far as would reach the aim if the model were linear."""
        tensors, errors = dict(self.start), list[float]()
        for number in range(_STEPS):
            # A ReLU that is off, or a `floor`, has no slope. Then each is taken to have one.
            steps = (self._step(tensors, aim, run) for run in (run_call, _with_slope))
            if (found := next(filter(None, steps), None)) is None:
                return
            errors.append(found[0])
            if min(errors[-_PATIENCE:]) > 0.9 * min(errors[:-_PATIENCE], default=math.inf):
                return
            # Some steps go too far, or a threshold would be approached for ever.
            length = 1.9 if number % 3 else 1
            for name, direction in found[1].items():
                moved = self.conformed(name, tensors[name].astype(float) - length * direction)
                tensors[name] = tensors[name] if moved is None else moved
            yield {name: tensors[name] for name in found[1]}

    def _step(self, tensors: Arrays, aim: _Aim, handler: Any) -> tuple[float, Arrays] | None:
        """The error, and the step that would remove it."""
        given = self._tensors(tensors)
        leaves = {name: given[name].clone().requires_grad_() for name in self._floats}
        try:
            with torch.enable_grad():
                error = _squared_error(self._arriving({**given, **leaves}, handler), aim)
                slopes = torch.autograd.grad(error / 2, [*leaves.values()], materialize_grads=True)
        except Exception:  # no gradient, or values that torch rejects
            return None
        slopes = tuple(slope.double().nan_to_num(0, 0, 0) for slope in slopes)
        if not 0 < (steepness := sum(float(slope.square().sum()) for slope in slopes)) < math.inf:
            return None
        pairs, left = zip(leaves, slopes, strict=True), float(error.detach())
        return left, {n: (x * left / steepness).numpy() for n, x in pairs}

    def _arriving(self, tensors: Tensors, handler: Any) -> list[torch.Tensor]:
        given = {step: tensors[name] for name, step in self.trace.inputs.items()}
        values = self.trace.run(self._before, given, handler)
        return [values[cut.step] for cut in self.piece.inputs]

    def _tensors(self, arrays: Arrays) -> Tensors:
        return {name: self.trace.tensor(self.trace.inputs[name], x) for name, x in arrays.items()}


def _with_slope(step: int, call: Call, args: Args, kwargs: Kwargs) -> Any:
    first = args[0].clone() if isinstance(args[0], torch.Tensor) else None  # it may be written to
    result = run_call(step, call, args, kwargs)
    is_simple = len(call.operands) == 1 and torch.Tag.pointwise in getattr(call.func, "tags", ())
    if is_simple and first is not None and first.requires_grad and result.is_floating_point():
        return result.detach() + (first - first.detach())
    return result


def _squared_error(arriving: Sequence[torch.Tensor], aim: _Aim) -> torch.Tensor:
    """Of the element, or the row, that is nearest to the target."""
    target, values = aim.target, {at: arriving[at].double() for at in aim.inputs}
    if target.is_elementwise:
        offsets = [each - target.values[at] for at, each in values.items()]
        return torch.stack(torch.broadcast_tensors(*offsets)).square().sum(0).min()
    errors = []
    for at, each in values.items():
        width = each.shape[-1] if aim.is_for_a_row and each.dim() else 1
        wanted = target.rows[at] if aim.is_for_a_row else target.values[at]
        row = torch.from_numpy(np.resize(wanted, width)).double()
        errors.append((each.reshape(-1, width) - row).square().sum(1).min())
    return torch.stack(errors).sum()

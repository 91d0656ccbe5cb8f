"""Inputs of the whole model that may give a piece the values at which it differs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.trace import Array
from ..model.arguments.call import Tensors
from ..model.eager.hooks import Args, Kwargs
from ..model.eager.replay import Call, TorchTrace, run_call
from .cutting import Piece
from .targets import Target

_FACTORS = (4, -4, 16, -16, 0, 1e-2, 100, -100, 1e-4, 1e3, -1e3, 1e-6, 1e4, 1e6, -1e6)
_STEPS, _PATIENCE = 40, 6  # of one descent, and those after which it must have come nearer
_ROWS = 8  # of a table, for each way in which a row may stand out
_LOOKUPS = ("embedding", "index")
_Changes = Mapping[str, torch.Tensor]


class _Aim(NamedTuple):
    target: Target
    inputs: Sequence[int]  # those of the piece's that are to get there
    is_for_a_row: bool  # and not for one element


@dataclass
class Steering:
    trace: TorchTrace
    piece: Piece
    start: Tensors  # the traced inputs
    #: Makes an input's values legal, or gives None.
    conformed: Callable[[str, torch.Tensor], torch.Tensor | None]

    @cached_property
    def sources(self) -> list[str]:
        """The inputs that the piece depends on."""
        before = {parent for step in self._before for parent in self.trace.steps[step].parents}
        before.update(cut.step for cut in self.piece.inputs)
        return [name for name, step in self.trace.inputs.items() if step in before]

    def arriving(self, tensors: Tensors) -> list[torch.Tensor] | None:
        """What the piece gets for these inputs. None if torch rejects them on the way."""
        try:
            return self._arriving(tensors, run_call)
        except Exception:
            return None

    def planted(self, targets: Sequence[Target]) -> Iterator[_Changes]:
        """The values themselves. Floats only where nothing changes them on their way, or NaN."""
        for target, is_whole in itertools.product(targets, (False, True)):
            changes = {}
            for name in self.sources:
                if (at := self._input_behind(name, target)) is not None:
                    changes[name] = _planted(self.start[name], target, at, is_whole)
            yield changes

    def from_tables(self, shifts: Mapping[str, Mapping[int, int]]) -> Iterator[_Changes]:
        """Ids of the rows that stand out, which no gradient could lead to.

        `shifts` has what is added to each input's ids, by the number of rows in the table.
        """
        for call in (self.trace.results[step][0] for step in self._before):
            table = call.operands[0].constant if call and call.name.startswith(_LOOKUPS) else None
            if table is None or not table.is_floating_point() or not table.numel():
                continue
            rows = table.cpu().reshape(len(table), -1).float()
            norms, ends = rows.norm(dim=1), rows.aminmax(dim=1)
            spreads = ends.max - ends.min
            for score, name in itertools.product(
                (norms, -norms, *ends, -ends.min, -spreads), shifts
            ):
                if name in self.sources and len(rows) in shifts[name]:
                    ids = score.topk(min(_ROWS, len(rows))).indices - shifts[name][len(rows)]
                    yield {name: _tiled(ids.numpy(), self.start[name])}

    def scaled(self) -> Iterator[_Changes]:
        for factor in _FACTORS:
            yield {name: self.start[name] * factor for name in self._floats}

    def descending(self, targets: Sequence[Target]) -> Iterator[_Changes]:
        """Towards each target: with all of the piece's inputs, and then with each alone."""
        count = len(self.piece.inputs)
        subsets = [range(count), *([at] for at in range(count) if count > 1)]
        aims = {
            (*inputs, is_for_a_row, *(target.values[at] for at in inputs)): (
                target,
                inputs,
                is_for_a_row,
            )
            for inputs, is_for_a_row, target in itertools.product(subsets, (True, False), targets)
            if not (is_for_a_row and target.is_elementwise)
        }
        for aim in aims.values() if self._floats else ():
            yield from self._descent(_Aim(*aim))

    def _descent(self, aim: _Aim) -> Iterator[_Changes]:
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
                moved = self.conformed(name, tensors[name].double() - length * direction)
                tensors[name] = tensors[name] if moved is None else moved
            yield {name: tensors[name] for name in found[1]}

    def _step(self, tensors: Tensors, aim: _Aim, handler: Any) -> tuple[float, _Changes] | None:
        """The error, and the step that would remove it."""
        leaves = {n: tensors[n].detach().cpu().clone().requires_grad_() for n in self._floats}
        try:
            with torch.enable_grad():
                error = _squared_error(self._arriving({**tensors, **leaves}, handler), aim)
                slopes = torch.autograd.grad(error / 2, [*leaves.values()], materialize_grads=True)
        except Exception:  # no gradient, or values that torch rejects
            return None
        slopes = tuple(slope.double().nan_to_num(0, 0, 0) for slope in slopes)
        if not 0 < (steepness := sum(float(slope.square().sum()) for slope in slopes)) < math.inf:
            return None
        pairs, left = zip(leaves, slopes, strict=True), float(error.detach())
        return left, {n: (x * left / steepness).to(tensors[n].device) for n, x in pairs}

    def _arriving(self, tensors: Tensors, handler: Any) -> list[torch.Tensor]:
        given = {step: tensors[name].cpu() for name, step in self.trace.inputs.items()}
        values = self.trace.run(self._before, given, handler)
        return [values[cut.step] for cut in self.piece.inputs]

    def _input_behind(self, name: str, target: Target) -> int | None:
        """Which of the piece's inputs is to be set through this input of the model's."""
        is_float, step = self.start[name].is_floating_point(), self.trace.inputs[name]
        for at, cut in enumerate(self.piece.inputs):
            way = self.trace.needed([cut.step], self.trace.inputs.values())
            if cut.step != step and not any(step in self.trace.steps[s].parents for s in way):
                continue
            is_unchanged = all(self.trace.steps[s].is_view for s in way)
            is_whole_number = not is_float and target.draws[at].dtype.kind in "iu"
            if is_unchanged or is_whole_number or (is_float and math.isnan(target.values[at])):
                return at
        return None

    @cached_property
    def _before(self) -> list[int]:
        return self.trace.needed([c.step for c in self.piece.inputs], self.trace.inputs.values())

    @cached_property
    def _floats(self) -> list[str]:
        names = (name for name in self.sources if self.start[name].is_floating_point())
        return [name for name in names if self.conformed(name, self.start[name]) is not None]


def _planted(start: torch.Tensor, target: Target, at: int, is_whole: bool) -> torch.Tensor:
    """The whole draw, or else its telling value in place of every other element."""
    if is_whole or start.is_complex():
        return _tiled(target.draws[at], start)
    is_chosen = _tiled(np.array([True, False]), start)
    return torch.where(is_chosen, _tiled(np.array(target.values[at]), start).to(start.dtype), start)


def _tiled(values: Array, like: torch.Tensor) -> torch.Tensor:
    if like.is_complex():
        pairs = torch.from_numpy(np.resize(values, (*like.shape, 2)))
        return torch.view_as_complex(pairs).to(like.device)
    return torch.from_numpy(np.resize(values, like.shape)).to(like.device)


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

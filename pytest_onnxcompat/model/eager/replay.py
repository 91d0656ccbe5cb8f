"""Running the steps of a trace again, on the CPU, where an index out of range only raises."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ...core.trace import Array, Sample, Step
from ...graph.cutting import reachable
from ..arguments.arrays import to_array, to_tensor
from .hazards import (
    RANKINGS,
    checks_its_integers,
    fully_masked_rows,
    has_misfit_shapes,
    hazard_of,
    ranking_axis,
    takes_first,
)
from .hooks import Args, Kwargs
from .tensors import dense_tensors, is_integer


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor that an operator was given: an earlier step, or else a constant."""

    step: int | None
    constant: torch.Tensor | None = None
    is_written: bool = False


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    func: Any
    args: Args
    kwargs: Kwargs

    @cached_property
    def operands(self) -> list[Operand]:
        each_operand((found := list[Operand]()).append, self.args, self.kwargs, Operand)
        return found

    def argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def has_a_mask(self, steps: Sequence[Step]) -> bool:
        return any(
            o.step is not None and steps[o.step].sample.dtype == "bool" for o in self.operands
        )

    def filled(self, value_of: Callable[[Operand], Any]) -> tuple[Args, Kwargs]:
        args, kwargs = each_operand(value_of, self.args, self.kwargs, Operand)
        return args, {**kwargs, "device": "cpu"} if kwargs.get("device") else kwargs


def each_operand(
    change: Callable[[Any], Any], args: Args, kwargs: Kwargs, kind: type
) -> tuple[Args, Kwargs]:
    def changed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(changed, value))
        return change(value) if isinstance(value, kind) else value

    return changed(tuple(args)), {key: changed(value) for key, value in kwargs.items()}


#: Is given a step, its call and that call's arguments, and returns the call's result.
Handler = Callable[[int, Call, Args, Kwargs], Any]


def run_call(step: int, call: Call, args: Args, kwargs: Kwargs) -> Any:
    if call.name in ("view", "unsafe_view") and isinstance(args[-1], list):
        return args[0].reshape(args[1])  # other values need not have the traced ones' strides
    if has_misfit_shapes(call.name, args):  # as when a piece is tried at a smaller size
        raise Undefined
    return call.func(*args, **kwargs)


class Undefined(Exception):
    """Torch takes these values, but promises nothing of its result."""


@dataclass
class TorchTrace:
    steps: list[Step] = field(default_factory=list)
    inputs: dict[str, int] = field(default_factory=dict)
    outputs: dict[str, int] = field(default_factory=dict)
    # For each step: its call, and which of that call's results it is.
    results: list[tuple[Call | None, int]] = field(default_factory=list)
    dtypes: list[torch.dtype] = field(default_factory=list)
    kept: dict[int, torch.Tensor] = field(default_factory=dict)  # the values that are at hand
    read: set[int] = field(default_factory=set)  # the steps whose value Python took
    #: Is shown each call of a checked computation, before it is made.
    watcher: Callable[[int, Call, Args], None] | None = None

    def needed(self, steps: Collection[int], given: Collection[int]) -> list[int]:
        """These steps and those before them, back to the given ones, in order."""
        found = reachable(steps, lambda step: () if step in given else self.steps[step].parents)
        return sorted(step for step in found if step not in given)

    def run(
        self, steps: Sequence[int], given: Mapping[int, torch.Tensor], handler: Handler = run_call
    ) -> dict[int, torch.Tensor]:
        """All of the values. Raises whatever torch does."""
        values, results = dict(given), dict[Call, list[torch.Tensor]]()

        def value_of(operand: Operand) -> Any:
            tensor = operand.constant if operand.step is None else values[operand.step]
            assert tensor is not None
            return tensor.cpu().clone() if operand.is_written else tensor.cpu()

        with warnings.catch_warnings(action="ignore"):
            for step in steps:
                call, position = self.results[step]
                assert call is not None
                if call not in results:
                    results[call] = dense_tensors(handler(step, call, *call.filled(value_of)))
                values[step] = results[call][position]
        return values

    def values(self, steps: Collection[int]) -> dict[int, Array]:
        found = self.run(self.needed(steps, self.kept), self.kept)
        return {step: to_array(found[step], copy=False) for step in steps}

    def constants(self, step: int) -> list[Array]:
        operands = call.operands if (call := self.results[step][0]) else ()
        return [to_array(o.constant, copy=False) for o in operands if o.constant is not None]

    def compute(
        self, steps: Sequence[int], given: Mapping[int, Array], *, is_checked: bool = False
    ) -> Array | None:
        tensors = {step: self.tensor(step, array) for step, array in given.items()}
        try:
            values = self.run(steps, tensors, self._checked if is_checked else run_call)
        except Exception:
            return None
        if is_checked and not all(self._holds(step, value) for step, value in values.items()):
            return None
        return to_array(values[steps[-1]], copy=False)

    def tensor(self, step: int, array: Array) -> torch.Tensor:
        return to_tensor(array, torch.empty(0, dtype=self.dtypes[step], device="cpu"), copy=False)

    def _holds(self, step: int, value: torch.Tensor) -> bool:
        """Whether what later steps have built in of this one is still true."""
        if not self.steps[step].is_assumed:
            return True
        now, traced = Sample.of(to_array(value, copy=False)), self.steps[step].sample
        if step not in self.read:
            return now.shape == traced.shape
        return now.shape == traced.shape and np.array_equal(now.values, traced.values)

    def _checked(self, step: int, call: Call, args: Args, kwargs: Kwargs) -> Any:
        if not self._may_get(step, call, args, kwargs):
            raise Undefined
        masked = fully_masked_rows(call.name, args, kwargs)
        if hazard_of(call.name, args, kwargs) or (masked is not None and masked.any()):
            raise Undefined
        if self._may_order_ties(step, call, args, kwargs):
            raise Undefined
        if self.watcher:
            self.watcher(step, call, args)
        return run_call(step, call, args, kwargs)

    def _may_get(self, step: int, call: Call, args: Args, kwargs: Kwargs) -> bool:
        """Many kernels trust their integers, and write or allocate wherever those say."""
        own = self.steps[step]
        if own.is_elementwise or own.is_linear or checks_its_integers(call.name):
            return True
        tensors = dense_tensors([*args, *kwargs.values()])
        return all(
            np.array_equal(
                Sample.of(to_array(tensor)).values, self.steps[operand.step].sample.values
            )
            for operand, tensor in zip(call.operands, tensors, strict=True)
            if operand.step is not None and is_integer(tensor)
        )

    def _may_order_ties(self, step: int, call: Call, args: Args, kwargs: Kwargs) -> bool:
        is_open = call.name in RANKINGS and not takes_first(call.name, kwargs)
        if not is_open or not self._has_used_indices(step, call):
            return False
        axis = ranking_axis(call.name, args, kwargs)
        return bool(args[0].dim()) and bool((args[0].sort(axis).values.diff(1, axis) == 0).any())

    def _has_used_indices(self, step: int, call: Call) -> bool:
        indices = step if self.results[step][1] else step + 1
        is_own = indices < len(self.steps) and self.results[indices][0] is call
        return is_own and (indices == step or indices in self._parents)

    @cached_property
    def _parents(self) -> set[int]:
        return {parent for step in self.steps for parent in step.parents}

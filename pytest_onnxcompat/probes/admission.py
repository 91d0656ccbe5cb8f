"""Admitting a candidate as a probe, if a correct graph must agree with eager torch on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..compare.outputs import default_factor, is_float
from ..compare.probes import largest_difference, without_absolute_noise
from ..core.recording import Array, Arrays, Case, Origin
from ..model.arguments.call import Tensors
from ..model.eager.limits import NO_LIMIT, UNCOUNTED, Cost, TooCostly
from ..model.eager.perturbation import perturbed_outputs, with_masked_rows_scrambled
from ..model.eager.runs import tolerating_failure
from ..model.reference import Reference
from .goals import UNSTEADY, Refusal, Why, stopped
from .observe.observation import Kind, Observation

T = TypeVar("T")
_JUMP = 1e-2  # a scaled difference beyond this comes from a tie or a threshold, not from rounding
# Up to this difference, rounding cannot explain a backend's error that is so many times as large.
_SLIGHT, _LEEWAY = 1e-3, 100
# The same on an input that is only just steady. Adding in another order has given five times.
_STEADY_LEEWAY = 10
_NEAR_TIES = 0.01  # the share of an output's indices that may be left out as undecided


def rounding_allowance(expected: Array) -> float:
    """How far a perturbation may move a float output: a share of the default tolerance."""
    return 0.3 * default_factor(expected)


_HALF_ALLOWANCE = rounding_allowance(np.zeros(0, np.float16))
_FLOAT32 = np.zeros(0, np.float32)


class Admitted(NamedTuple):
    case: Case
    is_steady: bool = True  # False only for a slightly unsteady size, which a goal may yet need


@dataclass(frozen=True)
class Admission:
    reference: Reference
    can_perturb: bool
    is_coarse: bool = False  # whether the graph computes in less than float32

    def case(
        self, name: str, origin: Origin, tensors: Tensors, seen: Observation
    ) -> Admitted | Refusal:
        """A case if eager torch accepts the inputs, and is steady and free of ties on them."""
        reference, case = self.reference, None
        limit = self._limit(tensors, len(seen.operators) + len(seen.decisions))
        # Unless Python reads a tensor's values, it goes the way that it went when it was observed.
        if not any(point.kind in (Kind.BRANCH, Kind.NUMBER) for point in seen.decisions):
            limit = replace(limit, lines=UNCOUNTED)
        with tolerating_failure():  # the user's postprocess may reject them too
            try:
                with reference.eager.bounded_calls():
                    outputs = reference.eager.call_again(reference.call.copies(tensors), limit)
                case = self._bounded(lambda: reference.case(name, tensors, outputs))
            except TooCostly as error:
                return stopped(error)
        if case is None:
            return Refusal(Why.REJECTED, "the model or its postprocess fails on it")
        # A NaN is how most operators reject an input, and an infinity how they overflow.
        for test in (np.isnan, np.isinf) if origin.is_wide else (np.isnan,):
            if _has(case.outputs, test) and not _has(reference.example.outputs, test):
                return Refusal(Why.REJECTED, "eager torch gives NaN or infinity for it")
        case = replace(case, origin=origin)
        if not self.can_perturb or origin.needs_only_numbers:
            return Admitted(case)
        if seen.has_masked_rows:
            case = replace(case, undecided=self._padding_by_experiment(case, tensors))
        for decided, differences in self._perturbed(case, tensors, limit):
            case, largest = decided, max(differences.values(), default=0)
            is_steady = all(self._is_steady(case, origin, *found) for found in differences.items())
            if not is_steady and (largest > _SLIGHT or not origin.resizes or origin.leaves_range):
                return UNSTEADY
        if all(name in case.undecided and case.undecided[name].all() for name in differences):
            return UNSTEADY
        leeway = _leeway_if_steady(case, differences) if is_steady else _LEEWAY * largest
        return Admitted(replace(case, origin=replace(origin, leeway=leeway)), is_steady)

    def _padding_by_experiment(self, case: Case, tensors: Tensors) -> Arrays:
        """The elements that depend on fully masked queries. Compare `left_padding`."""
        actual = self._compared(with_masked_rows_scrambled(self.reference.eager, tensors), tensors)
        changed = {
            name: actual[name] != expected
            for name, expected in case.compared.items()
            if name in actual and actual[name].shape == expected.shape
        }
        # Leave out whole tokens, since a feature may stay equal by chance, as after a ReLU.
        return {
            name: where | where.any(-1, keepdims=True) if where.ndim > 2 else where
            for name, where in changed.items()
            if where.any()
        }

    def _is_steady(self, case: Case, origin: Origin, output: str, difference: float) -> bool:
        # Near the example only jumps count: there, the run in float64 later excuses rounding.
        expected = case.compared[output]
        limit = rounding_allowance(expected) if origin.is_wide and is_float(expected) else _JUMP
        if difference <= max(limit, _HALF_ALLOWANCE if self.is_coarse else 0):
            return True
        usual = self._example_differences.get(output, 0)
        # Where the example itself has ties, the user has chosen to live with them.
        return not origin.is_wide if usual > _JUMP else difference <= 3 * usual

    @cached_property
    def _example_differences(self) -> dict[str, float]:
        tensors, usual = self.reference.call.tensors, self.reference.eager.usual_cost
        limit = self._limit(tensors, usual.operators)
        return list(self._perturbed(self.reference.example, tensors, limit))[-1][1]

    def _limit(self, tensors: Tensors, operators: float) -> Cost:
        """A loop that runs until nothing changes never ends when perturbed, so give up early."""
        return replace(self.reference.eager.limit_for(tensors), operators=4 * operators + 500)

    def _perturbed(
        self, case: Case, tensors: Tensors, limit: Cost
    ) -> Iterator[tuple[Case, dict[str, float]]]:
        """After each run, the case without its near ties and how far each output has moved."""
        differences = dict.fromkeys(case.compared, 0.0)
        for outputs in perturbed_outputs(self.reference.eager, tensors, limit):
            actual = without_absolute_noise(
                self._compared(outputs, tensors), case, self.reference.example
            )
            for name, expected in case.compared.items():
                difference = largest_difference(actual.get(name), expected)
                if difference and not is_float(expected) and math.isfinite(difference):
                    flipped = actual[name] != expected
                    difference = 0 if flipped.mean() <= _NEAR_TIES else math.inf
                    where = flipped | case.undecided.get(name, False)
                    case = replace(case, undecided={**case.undecided, name: where})
                differences[name] = max(differences[name], difference)
            yield case, differences

    def _compared(self, outputs: Any, tensors: Tensors) -> Arrays:
        with tolerating_failure():
            return self._bounded(lambda: self.reference.compared(outputs, tensors))
        return {}

    def _bounded(self, call: Callable[[], T]) -> T:
        """For a call of the user's postprocess, which may run away just as their model may."""
        if self.reference.request.postprocess is None:
            return call()
        return self.reference.eager.bounded(call, {}, self._postprocess_limit)

    @cached_property
    def _postprocess_limit(self) -> Cost:
        reference, eager = self.reference, self.reference.eager
        on_example = partial(reference.compared, reference.structure, reference.call.tensors)
        eager.bounded(on_example, {}, NO_LIMIT)
        return eager.last_cost.allowance(effort=eager.effort)


def _leeway_if_steady(case: Case, differences: dict[str, float]) -> float:
    """Zero, unless a far input makes a float32 output so sensitive that the tolerance is tight."""
    if not (case.origin and case.origin.is_wide):
        return 0
    moved = [x for name, x in differences.items() if case.compared[name].dtype == np.float32]
    leeway = _STEADY_LEEWAY * min(max(moved, default=0), rounding_allowance(_FLOAT32))
    return leeway if leeway > default_factor(_FLOAT32) else 0


def _has(outputs: Arrays, test: np.ufunc) -> bool:
    return any(is_float(array) and test(array).any() for array in outputs.values())

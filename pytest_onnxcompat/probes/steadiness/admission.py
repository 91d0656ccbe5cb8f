"""Whether eager torch's result on an input is one that a graph can be held to."""

from __future__ import annotations

import contextlib
import math
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...compare.outputs import default_factor, is_float
from ...compare.probes import largest_difference, without_absolute_noise
from ...core.recording import Arrays, Case, Origin
from ...model.arguments.call import Tensors
from ...model.reference import Reference
from ..observe.observation import Observation
from .perturbation import shaken, with_shut_rows_scrambled

_STEADY = 0.3  # the share of the default tolerance that rounding may take on a wide probe
_JUMP = 1e-2  # a scaled difference beyond this is a tie, or no longer the same function
_NEAR_TIES = 0.01  # the share of an output's indices that may be left out as undecided


@dataclass(frozen=True)
class Admission:
    reference: Reference
    can_shake: bool

    def case(self, name: str, origin: Origin, tensors: Tensors, seen: Observation) -> Case | None:
        """None unless eager torch accepts the inputs, and is steady and free of ties on them."""
        reference = self.reference
        try:
            with warnings.catch_warnings(action="ignore"):
                case = reference.case(name, tensors, reference.eager.run(tensors))
        except Exception:  # postprocess may reject them too
            return None
        # A NaN is how most operators reject an input, and an infinity how they overflow.
        for test in (np.isnan, np.isinf) if origin.is_wide else (np.isnan,):
            if _has(case.outputs, test) and not _has(reference.example.outputs, test):
                return None
        case = replace(case, origin=origin)
        if not self.can_shake:
            return case
        case = self.without_padding(case, tensors) if seen.has_shut_rows else case
        case, differences = self._shaken(case, tensors)
        is_steady = all(self._is_steady(case, origin, *found) for found in differences.items())
        is_void = all(name in case.undecided and case.undecided[name].all() for name in differences)
        return case if is_steady and not is_void else None

    def without_padding(self, case: Case, tensors: Tensors) -> Case:
        """Leave out what depends on the queries that see no key."""
        actual = self._compared(with_shut_rows_scrambled(self.reference.eager, tensors), tensors)
        undecided = {
            name: actual[name] != expected
            for name, expected in case.compared.items()
            if name in actual and actual[name].shape == expected.shape
        }
        # A feature that came out equal by chance, as after a ReLU, is its token's all the same.
        undecided = {
            name: where | where.any(-1, keepdims=True) if where.ndim > 2 else where
            for name, where in undecided.items()
            if where.any()
        }
        return replace(case, undecided=undecided)

    def _is_steady(self, case: Case, origin: Origin, output: str, difference: float) -> bool:
        # The float64 second opinion answers for smooth errors near the example.
        expected, limit = case.compared[output], _JUMP
        if origin.is_wide and is_float(expected):
            limit = _STEADY * default_factor(expected)
        if difference <= limit:
            return True
        usual = self._example_differences.get(output, 0)
        # Where the example itself has ties, the user has chosen to live with them.
        return not origin.is_wide if usual > _JUMP else difference <= 3 * usual

    @cached_property
    def _example_differences(self) -> dict[str, float]:
        return self._shaken(self.reference.example, self.reference.call.tensors)[1]

    def _shaken(self, case: Case, tensors: Tensors) -> tuple[Case, dict[str, float]]:
        """How far rounding moves each output, but for a few indices that turn on near ties."""
        differences = dict.fromkeys(case.compared, 0.0)
        for outputs in shaken(self.reference.eager, tensors):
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
        return case, differences

    def _compared(self, outputs: Any, tensors: Tensors) -> Arrays:
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            return self.reference.compared(outputs, tensors)
        return {}


def _has(outputs: Arrays, test: np.ufunc) -> bool:
    return any(is_float(array) and test(array).any() for array in outputs.values())

"""Finding the steps at which the model itself has magnified rounding errors in its state.

Eager torch takes the steps a second time, on state that is perturbed as another runtime's would be.
A backend that drifts where this run does too is not at fault. `probes/steadiness.py` asks the same
of a single call, and perturbs each operator instead of the state.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..core.recording import Case
from ..model.arguments.arrays import output_arrays
from ..model.arguments.call import Tensors
from ..model.reference import Reference
from ..probes.steadiness import differs_beyond_rounding

# In units of the dtype's epsilon. A runtime's tanh or exp is off by a few, and biased by about one.
_SCATTER, _BIAS = 3.0, 1.0
_SHARE_IN_16_BITS = 1 / 8  # of that error, since runtimes compute in float32 and round only once


class PerturbedSteps:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._generator = reference.eager.generator("twin")  # another label would change the noise
        self._state: Tensors = {}

    def diverges_at(self, case: Case, tensors: Tensors, state_of: Callable[[Any], Tensors]) -> bool:
        """Take this step. After a divergence, the next step starts from the unperturbed state."""
        carry, start = self._reference.carry, self._state or tensors
        state = {name: self._perturbed(start[name]) for name in carry}
        eager, outputs = self._reference.eager, None
        with contextlib.suppress(Exception):
            outputs = eager.near(tensors, partial(eager.run_bounded, {**tensors, **state}, None))
        actual = output_arrays(outputs)
        diverges = any(
            differs_beyond_rounding(actual.get(name), expected)
            for name, expected in case.outputs.items()
        )
        self._state = {} if diverges else state_of(outputs)
        return diverges

    def _perturbed(self, tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        if not tensor.is_complex() and bool((tensor == tensor.round()).all()):
            return tensor  # a count, or a mask, which every runtime gets exactly
        eps = torch.finfo(tensor.dtype).eps
        eps *= _SHARE_IN_16_BITS if tensor.element_size() == 2 else 1
        noise = torch.randn(
            tensor.shape, generator=self._generator, dtype=torch.float64, device="cpu"
        )
        return (tensor * (1 + eps * (_BIAS + _SCATTER * noise)).to(tensor.device)).to(tensor.dtype)

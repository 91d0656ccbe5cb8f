"""Eager torch a second time, on state that is rounded otherwise, to see how fast that grows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..compare.outputs import default_factor, is_float
from ..compare.probes import largest_difference
from ..core.recording import Case
from ..model.arguments.arrays import output_arrays
from ..model.arguments.call import Tensors
from ..model.eager.randomness import derive_seed
from ..model.reference import Reference

_SHARE = 0.3  # of the default tolerance, that rounding may take
# In steps of the type. A runtime's tanh or exp is off by a few, and to one side by about one.
_SCATTER, _BIAS = 3.0, 1.0
_IN_HALVES = 1 / 8  # which are computed wider, and rounded once


class Twin:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._generator = torch.Generator().manual_seed(derive_seed(reference.eager.seed, "twin"))
        self._state: Tensors | None = None

    def parts_from(
        self, case: Case, tensors: Tensors, state: Tensors, state_of: Callable[[Any], Tensors]
    ) -> bool:
        """Take the step. Where the twin has strayed too far, it goes on from eager's state."""
        own = {name: self._rounded(tensor) for name, tensor in (self._state or state).items()}
        outputs = self._reference.eager.attempt({**tensors, **own})
        actual = {} if outputs is None else output_arrays(outputs)
        has_parted = any(
            largest_difference(actual.get(name), expected)
            > (_SHARE * default_factor(expected) if is_float(expected) else 0)
            for name, expected in case.outputs.items()
        )
        self._state = None if has_parted else state_of(outputs)
        return has_parted

    def _rounded(self, tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        if not tensor.is_complex() and bool((tensor == tensor.round()).all()):
            return tensor  # a count, or a mask, which every runtime gets exactly
        step = torch.finfo(tensor.dtype).eps * (_IN_HALVES if tensor.element_size() == 2 else 1)
        noise = torch.randn(tensor.shape, generator=self._generator, dtype=torch.float64)
        return (tensor * (1 + step * (_BIAS + _SCATTER * noise)).to(tensor.device)).to(tensor.dtype)

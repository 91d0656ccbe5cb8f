"""The lowest and the highest value that a step can take, given those of the model's inputs."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ...core.trace import Sample
from ...model.eager.hazards import RANKINGS
from ...model.eager.replay import Call, Operand, TorchTrace
from ..bounds import ANY, Range, hull

_FAR = 1e30  # stands for infinity, whose products with zero would be NaN
_POINTS = 65  # at which an elementwise function is tried, for each operand
_SLACK = 0.01  # of a range's width, for a peak between two points
# Each result is an element of the first operand, or an average of some.
_PICKING = frozenset(
    {"adaptive_avg_pool2d", "amax", "amin", "clone", "embedding", "flip", "gather", "index", "mean"}
    | {"index_select", "max_pool2d_with_indices", "repeat", "roll", "upsample_nearest2d", *RANKINGS}
    | {"upsample_bilinear2d", "view"}
)
_PRODUCTS = {"addmm": 1, "mm": 0, "convolution": 0}  # the position of the data, before the weight


@dataclass
class TorchBounds:
    trace: TorchTrace
    of_inputs: Mapping[str, Range]
    # The storages of the model's weights, if its sizes vary. Other constants may then vary too.
    fixed: Collection[Any] | None
    varying: Collection[float] = ()  # the numbers that come from such sizes
    _known: dict[int, Range] = field(default_factory=dict)
    _making_nan: set[int] = field(default_factory=set)

    def of(self, step: int) -> Range:
        if not self._known:
            self._known = {at: self.of_inputs.get(n, ANY) for n, at in self.trace.inputs.items()}
        for number in self.trace.needed([step], self._known):
            try:
                low, high = self._of_step(number)
            except (RuntimeError, TypeError, IndexError):  # an operator that takes no float64
                low, high = ANY
            self._known[number] = _end(low, -math.inf), _end(high, math.inf)
            if _is_refuted(self._known[number], self.trace.steps[number].sample):
                self._known[number] = ANY
        return self._known[step]

    def may_be_nan(self, steps: Collection[int]) -> bool:
        """A range says nothing of that. Any infinity on the way may turn into a NaN."""
        before = self.trace.needed(steps, ())
        is_bounded = all(math.isfinite(end) for step in before for end in self.of(step))
        return not is_bounded or not self._making_nan.isdisjoint(before)

    def grows_with_a_size(self, step: int) -> bool:
        is_sum = self.trace.steps[step].operator in ("sum", "cumsum")
        return self._has_a_size(step) or (is_sum and self.fixed is not None)

    def _has_a_size(self, step: int) -> bool:
        numbers = self.trace.steps[step].numbers
        return any(math.isclose(x, y, rel_tol=1e-5) for x in numbers for y in self.varying)

    def _of_step(self, number: int) -> Range:
        step, (call, position) = self.trace.steps[number], self.trace.results[number]
        assert call is not None
        name, dtype = call.name, self.trace.dtypes[number]
        if dtype == torch.bool:
            return 0, 1
        if name in RANKINGS and (position or name.startswith("arg")):
            return 0, math.inf
        if step.is_view or (name in _PICKING and not position):
            return self._of_operand(call.operands[0])
        if self._has_a_size(number):
            return ANY
        if name in ("cat", "stack", "copy", "where"):
            chosen = call.operands[1:] if name == "where" else call.operands
            return hull([self._of_operand(operand) for operand in chosen])
        if name in ("softmax", "safe_softmax"):
            return 0, 1
        if name in ("linalg_vector_norm", "std", "var"):
            return 0, math.inf
        if name in ("sum", "cumsum"):
            low, high = self._of_operand(call.operands[0])
            most = self.trace.steps[step.parents[0]].sample.size if self.fixed is None else _FAR
            most = most if name == "cumsum" else most / max(1, step.sample.size)
            return min(low, low * most), max(high, high * most)
        if name == "native_layer_norm" and not position:
            return self._of_layer_norm(call)
        # With statistics of its own input, as in an instance norm, it is no product.
        is_affine = name.startswith("native_batch_norm") and not any(x is True for x in call.args)
        if name in _PRODUCTS or (is_affine and not position):
            return self._of_product(call)
        return self._by_trying(number, call) if step.is_elementwise else ANY

    def _of_operand(self, operand: Operand) -> Range:
        if operand.step is not None:
            return self._known[operand.step]
        if (constant := operand.constant) is None or not constant.numel():
            return ANY
        may_vary = self.fixed is not None and constant.untyped_storage() not in self.fixed
        if may_vary and constant.numel() > 1:
            return ANY
        return float(constant.min()), float(constant.max())

    def _of_layer_norm(self, call: Call) -> Range:
        """However its row is spread, no element is further from the mean than this."""
        most = math.sqrt(math.prod(call.args[1]) - 1)
        gain = max(map(abs, self._of_operand(call.args[2]))) if call.args[2] else 1
        low, high = self._of_operand(call.args[3]) if call.args[3] else (0, 0)
        return low - most * gain, high + most * gain

    def _of_product(self, call: Call) -> Range:
        """The middle of the range goes through the weights, and its radius through their sizes."""
        data = call.args[_PRODUCTS.get(call.name, 0)]
        if data.step is None or any(o.step is not None for o in call.operands if o is not data):
            return ANY
        low, high = self._known[data.step]
        if not math.isfinite(high - low):
            return ANY
        # A convolution pads with zeros, at whatever size.
        low, high = (min(low, 0), max(high, 0)) if call.name == "convolution" else (low, high)
        shape = self.trace.steps[data.step].sample.shape

        def result(value: float, *, by_size: bool) -> torch.Tensor:
            def filled(operand: Operand) -> torch.Tensor:
                if operand.constant is None:
                    return torch.full(shape, float(value), device="cpu")
                return (operand.constant.abs() if by_size else operand.constant).cpu().float()

            args, kwargs = call.filled(filled)
            made = call.func(*args, **kwargs)
            return made if isinstance(made, torch.Tensor) else made[0]

        middle = result((low + high) / 2, by_size=False)
        radius = (result((high - low) / 2, by_size=True) - result(0.0, by_size=True)).abs()
        return float((middle - radius).min()), float((middle + radius).max())

    def _by_trying(self, step: int, call: Call) -> Range:
        """An elementwise function on a grid over its operands' ranges."""
        operands = list({o.step if o.step is not None else o: o for o in call.operands}.values())
        if len(operands) > 2:
            return ANY
        grids = torch.meshgrid(*(_grid(*self._of_operand(o)) for o in operands), indexing="ij")
        by_step = {operand.step: grid for operand, grid in zip(operands, grids, strict=True)}

        def filled(operand: Operand) -> torch.Tensor:
            grid = grids[operands.index(operand)] if operand in operands else by_step[operand.step]
            return grid.clone()

        args, kwargs = call.filled(filled)
        values = args[0] if call.name == "to_copy" else call.func(*args, **kwargs).double()
        if values.isnan().any():
            self._making_nan.add(step)
        if not len(numbers := values[values == values]):  # a NaN is how torch refuses a value
            return ANY
        low, high = float(numbers.min()), float(numbers.max())
        if call.name == "to_copy" and not (kwargs.get("dtype") or torch.float).is_floating_point:
            return float(math.trunc(low)), float(math.trunc(high))
        # An end that lies at a corner of the grid, or that is flat, is the true one.
        corners = values[(slice(None, None, values.shape[0] - 1),) * values.dim()]
        slack = _SLACK * min(high - low, max(1, min(abs(low), abs(high))))
        return (
            low - (0 if low in corners or low == 0 else slack),
            high + (0 if high in corners or high == 0 else slack),
        )


def _grid(low: float, high: float) -> torch.Tensor:
    """Even steps over the range and around zero, and powers of ten towards zero and the ends."""
    low, high = max(low, -_FAR), min(high, _FAR)
    options: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
    powers = torch.logspace(-30, 30, 21, **options)
    spans = (torch.linspace(a, b, _POINTS, **options) for a, b in ((low, high), (-8.0, 8.0)))
    return torch.cat([*spans, powers, -powers]).clamp(low, high).sort().values


def _is_refuted(bounds: Range, sample: Sample) -> bool:
    """The traced values can occur, so a range without them rests on a wrong rule."""
    values = sample.values[np.isfinite(sample.values)].astype(float)
    room = 1e-3 * np.abs(values).max(initial=0)
    return bool((values < bounds[0] - room).any() or (values > bounds[1] + room).any())


def _end(value: float, unknown: float) -> float:
    """What has grown from our stand-in for infinity, or has come near it, has no bound."""
    return value if abs(value) < math.sqrt(math.sqrt(_FAR)) else unknown

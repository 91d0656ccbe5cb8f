"""Replacements for operators that ONNX's reference evaluator gets wrong or runs too slowly.

It goes by class name. Most are for old opsets, to which the evaluator gives the newest opset's
meaning and defaults.
"""

from __future__ import annotations

import math
from importlib import import_module
from typing import Any

import numpy as np
from onnx.defs import get_schema
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_dequantize_linear, op_erf, op_roi_align

from ..core.recording import Array

try:  # older versions of onnx keep the fast convolution apart
    _convolution = import_module("onnx.reference.ops_optimized.op_conv_optimized")
except ImportError:
    _convolution = import_module("onnx.reference.ops.op_conv")


class Conv(_convolution.Conv):  # type: ignore[misc,name-defined]
    """Sums in float64. In float32, BLAS rounds equal channels unequally, by their position."""

    def _run(self, x: Array, *weights: Array, **attributes: Any) -> Any:
        wide = x.astype(np.float64) if x.dtype == np.float32 else x
        return (super()._run(wide, *weights, **attributes)[0].astype(x.dtype),)


class Erf(op_erf.Erf):
    """The evaluator's own calls Python for each element, which is most of a transformer's time."""

    _STEP = 2**-10
    _TABLE = np.array([math.erf(step / 1024) for step in range(-6 * 1024, 6 * 1024 + 1)])

    def _run(self, x: Array) -> Any:
        if x.dtype == np.float64 or not np.isfinite(x).all():
            return (np.vectorize(math.erf, otypes=[float])(x).astype(x.dtype),)
        # Taylor's series around the nearest entry is exact to far beyond float32.
        x, dtype = np.clip(x.astype(float), -6, 6), x.dtype
        steps = np.rint(x / self._STEP)
        near = steps * self._STEP
        d, slope = x - near, np.exp(-near * near) * (2 / math.sqrt(math.pi))
        rise = slope * d * (1 - d * (near - d * (2 * near * near - 1) / 3))
        entry = self._TABLE[steps.astype(np.intp) + len(self._TABLE) // 2]
        return (np.asarray(entry + rise).astype(dtype),)


class _OverFlattened(OpRun):
    """Works on the rows of a matrix, in which `axis` and all later axes make one row."""

    op_schema = get_schema("Softmax", 11)  # the same for all three: `axis` is 1 by default

    def _run(self, x: Array, axis: int) -> tuple[Array]:
        if not x.size:
            return (x,)
        rows = x.reshape(-1, math.prod(x.shape[axis:])).astype(np.float64)
        shifted = np.subtract(rows, rows.max(1, keepdims=True), out=rows)
        return (self._of_rows(shifted).astype(x.dtype).reshape(x.shape),)

    def _of_rows(self, shifted: Array) -> Any:
        raise NotImplementedError


class Softmax(_OverFlattened):
    def _of_rows(self, shifted: Array) -> Any:
        powers = np.exp(shifted, out=shifted)
        return np.divide(powers, powers.sum(1, keepdims=True), out=powers)


class LogSoftmax(_OverFlattened):
    def _of_rows(self, shifted: Array) -> Any:
        return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


class Hardmax(_OverFlattened):
    def _of_rows(self, shifted: Array) -> Any:
        return np.arange(shifted.shape[1]) == shifted.argmax(1, keepdims=True)


class BatchNormalization(OpRun):
    """The evaluator's own mixes in the batch's statistics, as if it were training."""

    def _run(self, x: Array, *weights: Array, epsilon: float, **others: Any) -> tuple[Array]:
        is_test = self.run_params["opsets"][""] >= 7 or others.get("is_test")
        if not is_test or any(self.onnx_node.output[1:]):
            raise NotImplementedError("BatchNormalization in training mode, before opset 14")
        # With spatial=0 they have all the axes after the batch's, and not just the channels'.
        scale, bias, mean, variance = (
            w.reshape(w.shape + (1,) * (x.ndim - 1 - w.ndim)) for w in weights
        )
        return (((x - mean) / np.sqrt(variance + epsilon) * scale + bias).astype(x.dtype),)


class Unsqueeze(OpRun):
    """`axes` are positions in the result, in any order."""

    op_schema = get_schema("Unsqueeze", 11)

    def _run(self, x: Array, axes: list[int]) -> tuple[Array]:
        return (np.expand_dims(x, tuple(axes)),)


class RoiAlign(op_roi_align.RoiAlign):
    """Boxes are not shifted by half a pixel."""

    def _run(self, *inputs: Array, **attributes: Any) -> Any:
        attributes["coordinate_transformation_mode"] = "output_half_pixel"
        return super()._run(*inputs, **attributes)  # type: ignore[no-untyped-call]


class DequantizeLinear(op_dequantize_linear.DequantizeLinear_19):
    """Opset 19 only added types, but the evaluator has nothing for the earlier ones."""

    op_schema = get_schema("DequantizeLinear", 19)


_REPLACED_IN: dict[type[OpRun], int] = {
    Softmax: 13,
    LogSoftmax: 13,
    Hardmax: 13,
    Unsqueeze: 13,
    BatchNormalization: 14,
    RoiAlign: 16,
    DequantizeLinear: 19,
}


def operators_for(opset: int) -> list[type[OpRun]]:
    return [Conv, Erf, *(old for old, replaced_in in _REPLACED_IN.items() if opset < replaced_in)]

"""A failing graph with random weights and inputs, so that its reproducer gives nothing away."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from ..core.recording import Array, Arrays
from ..core.result import Cause, Stage
from ..graph.model import all_tensors, nested
from ..graph.writing import save_model
from .failed_check import FailedCheck
from .reduce import is_same_fault
from .runner import Runner, largest_deviation

_MOST_SETTINGS = 16  # a list of whole numbers up to this long is a shape, a padding or the like
_TAKE_SCALES = ("Resize", "Upsample")  # whose floats are sizes


class Specimen(NamedTuple):
    """What a reproducer runs."""

    path: Path
    feed: Arrays
    expected: Arrays


def redrawn(
    real: Specimen, failed: FailedCheck, runner: Runner, threshold: float, patience: float
) -> Specimen | None:
    """None unless it fails in the same way. An output is wrong beyond the `threshold`."""
    model, generator = onnx.load(real.path), np.random.default_rng(0)
    if not _redraw_weights(model, generator):
        return None
    path = save_model(model, runner.folder / "redrawn.onnx")
    feed = {name: _like(array, generator) for name, array in real.feed.items()}
    names, fault = [output.name for output in model.graph.output], failed.fault
    if fault.stage is Stage.VALIDATE:  # the checker reads no values
        return Specimen(path, feed, {})
    if fault.cause is not Cause.MISMATCH:
        found = runner.attempt(failed.worker, path, [feed], until=fault.stage, patience=patience)
        is_alike = found.fault and is_same_fault(found.fault, fault)
        return Specimen(path, feed, {}) if is_alike else None

    def compared(outputs: Sequence[Array] | None) -> Arrays:
        return {n: x for n, x in zip(names, outputs or (), strict=False) if n in real.expected}

    # Torch does not have these weights. A runtime that is right on the real ones takes its place.
    for witness in (worker for some in failed.pool.others(failed.worker) for worker in some):
        theirs = compared(runner.attempt(witness, real.path, [real.feed]).outputs)
        if theirs and largest_deviation(theirs, real.expected) <= threshold:
            expected = compared(runner.attempt(witness, path, [feed]).outputs)
            is_legal = expected and _has_nan(expected) <= _has_nan(real.expected)
            return Specimen(path, feed, expected) if is_legal else None
    return None


def _redraw_weights(model: onnx.ModelProto, generator: np.random.Generator) -> bool:
    """False if some are in lists of attributes, as a tree ensemble's are, and so stay real."""
    nodes, settings = list(nested(model, onnx.NodeProto)), list[Any]()
    scales = {name for node in nodes if node.op_type in _TAKE_SCALES for name in node.input[1:]}
    for node in nodes:
        if any(len(attribute.floats) > _MOST_SETTINGS for attribute in node.attribute):
            return False
        if node.op_type == "Constant" and node.output[0] in scales:
            settings.append(node.attribute[0].t)
    for tensor in list(all_tensors(model)):
        array = numpy_helper.to_array(tensor)
        is_setting = array.dtype.name in ("int32", "int64", "bool") and array.size <= _MOST_SETTINGS
        if array.ndim and not (is_setting or tensor.name in scales or tensor in settings):
            tensor.CopyFrom(numpy_helper.from_array(_like(array, generator), tensor.name))
    # An exporter keeps paths and lines of the model's code in these.
    kinds = onnx.GraphProto, onnx.FunctionProto, onnx.NodeProto, onnx.ValueInfoProto
    parts: list[Any] = [model, *nested(model, *kinds)]
    for part in parts:
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    return True


def _like(real: Array, generator: np.random.Generator) -> Array:
    """Keeps only the type, the shape, roughly the range, and where a mask has its infinities."""
    if real.dtype.kind in "OSU":
        return np.full(real.shape, "text", real.dtype)
    is_finite = np.isfinite(values := real.astype(float))
    if not is_finite.any():
        return real
    if real.dtype.name.startswith(("int", "uint", "bool")):
        low, high = min(int(real.min()), 1), int(real.max())
        kind = np.uint64 if low >= 0 else np.int64
        return np.asarray(generator.integers(low, high, real.shape, kind, True)).astype(real.dtype)
    least, most = _outwards(values[is_finite].min(), -1), _outwards(values[is_finite].max(), 1)
    share = generator.random(real.size)
    if real.size > 2:  # many faults show only at an end of the range
        share[generator.choice(real.size, 2, replace=False)] = 0, 1
    drawn = (least * (1 - share) + most * share).reshape(real.shape).astype(real.dtype)
    # That overflows where a mask is the type's lowest number
    return np.where(is_finite & np.isfinite(drawn.astype(float)), drawn, real)


def _outwards(end: float, sign: int) -> float:
    """To one digit, since even one real weight is not ours to pass on."""
    unit = 10.0 ** math.floor(math.log10(abs(end) or 1))
    return float(sign * math.ceil(sign * end / unit) * unit)


def _has_nan(arrays: Arrays) -> bool:
    return any((array != array).any() for array in arrays.values())

"""The transform `ir9`, for runtimes such as onnxruntime 1.17 that refuse a later IR version."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx

from ..backends.base import Refusal
from ..core.recording import Arrays
from ..graph.model import all_tensors, nested
from ..graph.writing import save_model

_IR_VERSION = 9
# What onnx 1.15, the last release with that IR version, had. Data types are numbered in order.
_LAST_OPSETS = {"ai.onnx": 20, "ai.onnx.ml": 4}
_LAST_TYPE = onnx.TensorProto.FLOAT8E5M2FNUZ


def ir9(source: Path, target: Path, feeds: Iterable[Arrays]) -> None:
    """The nodes keep their metadata, which an older runtime skips and a diagnosis needs."""
    model = onnx.load(source)
    needs = [*_later_opsets(model), *_later_types(model), *_overloads(model)]
    if needs:
        reasons = "\n".join(dict.fromkeys(needs))
        raise Refusal(f"the graph needs more than IR version {_IR_VERSION}\n{reasons}")
    for owner in [model, *model.functions]:
        # These are not in use, but a runtime would refuse them all the same.
        for opset in [opset for opset in owner.opset_import if _is_later(opset)]:
            owner.opset_import.remove(opset)
    # Raising the version would gain nothing, and could change what the graph's inputs mean.
    model.ir_version = min(model.ir_version, _IR_VERSION)
    save_model(model, target)


def _is_later(opset: onnx.OperatorSetIdProto) -> bool:
    return opset.version > _LAST_OPSETS.get(opset.domain or "ai.onnx", opset.version)


def _later_opsets(model: onnx.ModelProto) -> Iterator[str]:
    used = {node.domain or "ai.onnx" for node in nested(model, onnx.NodeProto)} | {"ai.onnx"}
    for opset in nested(model, onnx.OperatorSetIdProto):
        if _is_later(opset) and (domain := opset.domain or "ai.onnx") in used:
            last = _LAST_OPSETS[domain]
            advice = f": export it with opset={last} or lower" if domain == "ai.onnx" else ""
            yield f"it uses opset {opset.version} of {domain}, and the limit is {last}{advice}"


def _later_types(model: onnx.ModelProto) -> Iterator[str]:
    typed = [(tensor.data_type, tensor.name) for tensor in all_tensors(model)]
    for value in nested(model, onnx.ValueInfoProto):
        tensors = nested(value, onnx.TypeProto.Tensor)  # also those in a sequence or an optional
        typed += [(tensor.elem_type, value.name) for tensor in tensors]
    examples = {kind: name for kind, name in sorted(typed) if kind > _LAST_TYPE}
    for kind, name in examples.items():
        holder = f"'{name}'" if name else "a constant"
        yield f"{holder} has the data type {onnx.TensorProto.DataType.Name(kind)}, which came later"


def _overloads(model: onnx.ModelProto) -> Iterator[str]:
    """An older runtime would not see the overload, and could call another function of that name."""
    for function in model.functions:
        if function.overload:
            yield f"its function '{function.name}' has overloads, which came with IR version 10"

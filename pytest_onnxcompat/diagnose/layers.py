"""The error that each layer of a graph in reduced precision adds by itself."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from ..backends.isolation.worker import Worker
from ..compare.fills import FILL_BY_SIZE
from ..compare.outputs import is_float
from ..core.recording import Array, Case, Recording
from ..core.result import LayerError
from ..graph.cutting import Cutter
from ..graph.nodes import Node
from ..graph.writing import save_model
from .runner import Runner

_OVERFLOWED = 1.0  # the error of a value that overflows


def layer_errors(
    recording: Recording, case: Case, runner: Runner, workers: Sequence[Worker]
) -> list[LayerError]:
    """Each layer is fed the float32 graph's values, so that it inherits no earlier error."""
    source = recording.untransformed
    assert source is not None
    exact, reduced = Cutter(source.graph), Cutter(recording.graph)
    truth = runner.values(workers[::-1], exact, range(len(exact.table)), source.feed(case))
    # The converter gives a graph's output a new name, and keeps the node's.
    by_name = {node.name: node for node in reduced.table if node.name}
    layers: dict[str, tuple[Node, Array]] = {}  # by the value's name in the converted graph
    decided: dict[str, tuple[Node, Array]] = {}  # the integers and booleans made from floats
    for node in exact.table:
        if node.outputs and (converted := by_name.get(node.name)) and converted.outputs:
            name, info = node.outputs[0].name, converted.outputs[0]
            # In a later opset, it may take further nodes to get to the same value.
            if (same := reduced.types.get(name)) and same.dtype == info.dtype:
                info = same
            # A table may be quantised as it is, so that its rows are floats again only later.
            readers = [reduced.table[index] for index in reduced.readers.get(info.name, ())]
            if dequantising := [r for r in readers if r.op_type == "DequantizeLinear"]:
                info = dequantising[0].outputs[0]
            is_known = name in truth and exact.is_data(name) and info.dtype
            if is_known and is_float(truth[name]) and is_float(np.empty(0, info.dtype)):
                layers[info.name] = node, truth[name]
            elif (
                is_known
                and not is_float(truth[name])
                and any(x.dtype == "float32" for x in node.inputs)
            ):
                decided[info.name] = node, truth[name]
    if not layers:
        return []
    # Each layer's result becomes an output, and its readers get the true value as an input.
    model = onnx.load(recording.graph.path)
    graph, feed, measured = model.graph, dict(recording.feed(case)), []
    del graph.output[:], graph.value_info[:]
    known = layers | decided
    for proto in graph.node:
        if proto.output and (name := proto.output[0]) in known:
            if name in decided:  # the least error in the float before it can make it wrong
                proto.input[:] = [f"{x} by itself" if x in layers else x for x in proto.input]
            feed[name] = known[name][1].astype(reduced.types[name].dtype)
            proto.output[0] = f"{name} by itself"
            kind = onnx.helper.np_dtype_to_tensor_dtype(feed[name].dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, kind, feed[name].shape))
            graph.output.append(onnx.helper.make_tensor_value_info(proto.output[0], kind, None))
            measured.append(known[name])
    path = save_model(model, runner.folder / "layers.onnx")
    for worker in workers:
        runner.step("measuring the error of each layer")
        if outputs := runner.attempt(worker, path, [feed]).outputs:
            errors = {n.name: _error(y, x) for (n, x), y in zip(measured, outputs, strict=True)}
            for node, _ in decided.values():  # each has measured the nodes that it reads as well
                for before in (x.name for x in node.inputs if x.name in exact.producers):
                    name = exact.table[exact.producers[before]].name
                    errors[name] = max(errors.get(name, 0), errors[node.name])
            return [LayerError(n.name, n.op_type, n.module, errors[n.name]) for n, _ in measured]
    return []


def _error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return _OVERFLOWED
    if not is_float(expected):
        return float(f"{np.mean(actual != expected) if expected.size else 0:.3g}")
    counted = np.isfinite(expected) & (expected > -FILL_BY_SIZE)
    got, wanted = actual[counted].astype(np.float64), expected[counted].astype(np.float64)
    error = float(np.linalg.norm(got - wanted) / (np.linalg.norm(wanted) or 1))
    return float(f"{error:.3g}") if np.isfinite(error) else _OVERFLOWED

"""A second opinion on a failed cell, from torch and the runtime alone."""

import copy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.architectures.sample import build


def fault_without_the_plugin(name, column, evidence, is_graph_in_doubt):
    """What goes wrong for someone who does it by hand, or None if nothing does.

    A graph that has passed on another backend is not exported again.
    """
    graph, inputs = evidence / "model.onnx", evidence / f"{column}.npz"
    with tempfile.TemporaryDirectory() as folder:
        if is_graph_in_doubt:
            graph = Path(folder, "model.onnx")
            if fault := _fault_of_export(graph, **_arguments(name, evidence)):
                return fault
        if not inputs.exists():
            return None
        outputs = Path(folder, "outputs.npz")
        if fault := _fault_of_runtime(column, graph, inputs, outputs):
            return fault
        actual = list(np.load(outputs).values())
    model, feed = _arguments(name, evidence)["model"], np.load(inputs)
    expected = _eager(model, feed, torch.float32)
    exact = _eager(copy.deepcopy(model).double(), feed, torch.float64)
    return next(filter(None, map(_difference, actual, expected, exact)), None)


def _arguments(name, evidence):
    arguments = build(name)
    if (weights := evidence / "weights.pt").exists():
        arguments["model"].load_state_dict(torch.load(weights))
    return arguments


def _fault_of_export(path, model, kwargs, dynamic_shapes, **_):
    try:
        program = torch.onnx.export(
            model, kwargs=kwargs, dynamic_shapes=dynamic_shapes, dynamo=True, verbose=False
        )
    except Exception as error:
        return f"the export raises {_root_cause(error)}"
    shapes = {value.name: list(value.shape) for value in program.model.graph.inputs}
    for name, axes in dynamic_shapes.items():
        if name not in shapes:
            return f"the graph has no input {name}"
        if any(isinstance(shapes[name][axis], int) for axis in axes):
            return f"the graph's {name} has the shape {shapes[name]}"
    program.save(path)
    return None


def _fault_of_runtime(*arguments):
    command = [sys.executable, "-m", "benchmarks.architectures.runtimes", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    except subprocess.TimeoutExpired:
        return "the runtime does not finish"
    return f"status {done.returncode}: {done.stderr[-2000:]}" if done.returncode else None


def _eager(model, feed, dtype):
    tensors = {name: torch.tensor(array) for name, array in feed.items()}
    tensors = {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}
    with torch.no_grad():
        return [leaf.numpy() for leaf in tree_leaves(model(**tensors)) if torch.is_tensor(leaf)]


def _difference(actual, expected, exact):
    """Only what rounding cannot explain: ten times eager torch's own error, and over 1e-4."""
    if actual.shape != expected.shape:
        return f"an output has the shape {actual.shape}, and not {expected.shape}"
    if not actual.size:
        return None
    error, eager_error = (np.abs(x.astype(float) - exact).max() for x in (actual, expected))
    if error <= max(10 * eager_error, 1e-4 * np.abs(exact).max()) or np.isnan(eager_error):
        return None
    return f"an output is off by {error:.1g} from float64, and eager torch by {eager_error:.1g}"


def _root_cause(error):
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]

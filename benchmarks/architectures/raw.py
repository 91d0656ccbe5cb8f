"""A second opinion on a failed cell, from torch and the runtime alone."""

import copy
import multiprocessing
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves


def fault_without_the_plugin(model, inputs, dynamic_shapes, failing_inputs, run):
    """What goes wrong for someone who exports and runs by hand, or None if nothing does."""
    try:
        program = torch.onnx.export(
            model, kwargs=inputs, dynamic_shapes=dynamic_shapes, dynamo=True, verbose=False
        )
    except Exception as error:
        return f"the export raises {_root_cause(error)}"
    shapes = {value.name: list(value.shape) for value in program.model.graph.inputs}
    for name, axes in dynamic_shapes.items():
        if name not in shapes:
            return f"the graph has no input {name}"
        if any(isinstance(shapes[name][axis], int) for axis in axes):
            return f"the graph's {name} has the shape {shapes[name]}"
    feed = failing_inputs or {name: tensor.numpy() for name, tensor in inputs.items()}
    try:
        expected = _eager(model, feed, torch.float32)
    except Exception:
        return None  # an input that the model rejects proves nothing
    try:
        actual = run(program, dict(feed))
    except Exception as error:
        return f"the runtime raises {_root_cause(error)}"
    exact = _eager(copy.deepcopy(model).double(), feed, torch.float64)
    return next(filter(None, map(_difference, actual, expected, exact)), None)


def on_onnxruntime(program, feed):
    return onnxruntime.InferenceSession(program.model_proto.SerializeToString()).run(None, feed)


def on_runtime(source, cell, program, feed):
    """Through the `load` that a reproducer has, in a process that may crash or hang."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := Path(folder, "model.onnx"))
        arguments = (source, path, feed, not cell.cannot_run, writer)
        (process := context.Process(target=_load_and_run, args=arguments)).start()
        writer.close()
        try:
            result = reader.recv() if reader.poll(600) else "it does not finish"
        except EOFError:
            result = "it crashes"
        process.kill()
    if isinstance(result, str):
        raise RuntimeError(result)
    return result


def _load_and_run(source, path, feed, can_run, pipe):
    exec(source, module := {})
    try:
        run = module["load"](path, feed)
        pipe.send(run(feed) if can_run else [])
    except Exception as error:
        pipe.send(" ".join(str(error).split()))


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

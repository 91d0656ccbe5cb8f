"""The limits that torch put on the sizes of a graph from the user's own pipeline."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.export import Dim

from ..core.recording import Recording
from ..core.time_limit import TimeIsUp, time_limit
from ..graph.axes import Axis, dynamic_axes
from ..graph.model import read_model
from ..model.reference import Reference
from .exporters import Wrapper
from .guards import UNKNOWN, Limits, limits_of
from .messages import quietly
from .reuse import NotReusable
from .reuse.capture import capture


@contextlib.contextmanager
def noting_programs() -> Iterator[list[Any]]:
    """Every ONNXProgram that is made meanwhile, since a function need not return its own."""
    programs: list[Any] = []
    initialise = torch.onnx.ONNXProgram.__init__

    def noting(program: Any, *args: Any, **kwargs: Any) -> None:
        initialise(program, *args, **kwargs)
        programs.append(program)

    with mock.patch.object(torch.onnx.ONNXProgram, "__init__", noting):
        yield programs


def own_limits(
    reference: Reference, recording: Recording, programs: Sequence[Any], seconds: float
) -> Limits:
    """From the program behind the graph. Of a file alone, from capturing the model once more."""
    declared = {(axis.input, axis.index): axis for axis in reference.axes}
    if not (axes := [declared.get((a.input, a.index), a) for a in dynamic_axes(recording)]):
        return Limits()
    ours, found = {theirs: name for name, theirs in recording.inputs.items()}, []
    for program in programs:
        names = [value.name for value in program.model.graph.inputs]
        if program.exported_program and ours.keys() <= set(names):
            inputs = [ours.get(name, "") for name in names]
            found.append(limits_of(program.exported_program, inputs, axes))
    if found:
        return sum(found, Limits())
    if programs or _is_from_dynamo(recording.graph.path):
        return _captured(reference, axes, seconds)
    return Limits()


def _is_from_dynamo(path: Path) -> bool:
    """Tools that rewrite a graph drop some of its metadata, and seldom all."""
    graph = read_model(path).graph
    entries = (e for part in (graph, *graph.input, *graph.node) for e in part.metadata_props)
    return any(entry.key.startswith("pkg.torch.") for entry in entries)


def _captured(reference: Reference, axes: Sequence[Axis], seconds: float) -> Limits:
    tensors = reference.for_export()
    shapes = tuple({a.index: Dim.AUTO for a in axes if a.input == name} for name in tensors)
    options = {"kwargs": {}, "dynamic_shapes": (shapes,)}
    try:
        with reference.eager.prepared(), quietly(), time_limit(seconds):
            program = capture(Wrapper(reference.eager), tuple(tensors.values()), options)
    except (NotReusable, ImportError, TimeIsUp):
        why = "torch.export cannot capture the model as it is. Give the ONNXProgram, not its file"
        return Limits(unchecked=(f"{UNKNOWN}: {why}",))
    return limits_of(program, list(tensors), axes)

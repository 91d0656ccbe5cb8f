"""A check's graph: exported by us or taken from the user, and matched with the model."""

from __future__ import annotations

import inspect
import math
from functools import partial
from pathlib import Path

import torch

from ..core.machine import gc_paused
from ..core.recording import Graph, Recording
from ..core.result import StageError
from ..graph.axes import Axis, dynamic_axes
from ..graph.binding import bind_export, bind_foreign
from ..graph.model import read_graph
from ..graph.writing import write_own_graph
from ..model.arguments.arrays import output_leaves
from ..model.arguments.axes import read_named_axes
from ..model.reference import Reference
from ..model.request import ExportSettings, OwnExporter
from .exporters import Written, export, requested_names
from .forked import export_apart
from .guards import Limits
from .own import export_with
from .own_limits import noting_programs, own_limits


def write_graph(reference: Reference, folder: Path) -> Written:
    write, seconds = partial(_write_graph, reference, folder), reference.request.trial_seconds
    written = write() if seconds is None else export_apart(write, seconds)
    # A remedy has to hold at the sizes at which the graph that it replaces was in doubt.
    first = reference.request.replaces
    return (
        written.limited(Limits(tuple(first.narrowed.items()), first.guards)) if first else written
    )


def _write_graph(reference: Reference, folder: Path) -> Written:
    source, call, seconds = reference.request.source, reference.call, math.inf
    if isinstance(source, ExportSettings):
        with gc_paused():
            return export(reference, source, folder / "model.onnx")
    if isinstance(source, OwnExporter):
        inputs, seconds = call.with_tensors(reference.for_export()), source.timeout
        with noting_programs() as programs:
            written = export_with(source, reference.eager, inputs, folder)
    else:
        written = Written(write_own_graph(source, folder))
        programs = [source] if isinstance(source, torch.onnx.ONNXProgram) else []
    if not reference.request.auto_probes:
        return written
    try:
        recording = bind(reference, read_graph(written.path))
    except StageError:  # which is for the stage `validate` to raise
        return written
    return written.limited(own_limits(reference, recording, programs, seconds))


def named_axes(reference: Reference, recording: Recording | None = None) -> list[Axis]:
    """Those of `dynamic_axes=`. For a graph of the user's own, its `recording` has the names."""
    request, outputs = reference.request, list(reference.example.outputs)
    if recording:
        inputs, theirs = recording.inputs, [info.name for info in recording.graph.outputs]
    else:
        assert request.settings is not None
        names, theirs = requested_names(reference, request.settings)
        inputs = dict(zip(reference.call.tensors, names, strict=True))
    axes = read_named_axes(request.dynamic_axes, reference.call, inputs, [*outputs, *theirs])
    # Axes that only the steps have made dynamic are no declaration that the others are fixed.
    stepped = {(axis.input, axis.index) for axis in reference.axes if axis.is_stepped}
    if recording and not (axes or request.part) and len(reference.axes) == len(stepped) > 0:
        return [a for a in dynamic_axes(recording) if (a.input, a.index) not in stepped]
    return axes


def bind(reference: Reference, graph: Graph) -> Recording:
    if settings := reference.request.settings:
        return bind_export(graph, reference.given, requested_names(reference, settings)[0])
    paths = {name: path for name, (path, _) in output_leaves(reference.structure).items()}
    paths.update({name: path for path, name in reference.call.names.items()})
    unnamed = [name for name, path in paths.items() if path and isinstance(path[-1], int)]
    part, call = reference.request.part, reference.call
    spellings = part.spellings if part else {}
    # A part of a generation is a function of ours, behind which the model takes more.
    model = inspect.signature(reference.eager.root.forward).parameters if part else ()
    unused = [name for name in (*call.signature.parameters, *model) if name not in call.tensors]
    return bind_foreign(graph, reference.given, unnamed, spellings, unused, bool(call.outputs))

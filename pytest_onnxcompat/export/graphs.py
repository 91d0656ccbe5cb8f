"""A check's graph: exported by us or taken from the user, and matched with the model."""

from __future__ import annotations

import inspect
from functools import partial
from pathlib import Path

from ..core.machine import gc_paused
from ..core.recording import Graph, Recording
from ..graph.binding import bind_export, bind_foreign
from ..model.arguments.arrays import output_leaves
from ..model.arguments.axes import Axis, read_named_axes
from ..model.reference import Reference
from ..model.request import ExportSettings, OwnExporter
from .exporters import Written, export, requested_names
from .forked import export_apart
from .own import export_with, write_own_graph


def write_graph(reference: Reference, folder: Path) -> Written:
    write, seconds = partial(_write_graph, reference, folder), reference.request.trial_seconds
    return write() if seconds is None else export_apart(write, seconds)


def _write_graph(reference: Reference, folder: Path) -> Written:
    source, call = reference.request.source, reference.call
    if isinstance(source, OwnExporter):
        return export_with(source, reference.eager, call.with_tensors(call.for_export()), folder)
    if not isinstance(source, ExportSettings):
        return Written(write_own_graph(source, folder))
    with gc_paused():
        return export(reference, source, folder / "model.onnx")


def named_axes(reference: Reference, recording: Recording | None = None) -> list[Axis]:
    """Those of `dynamic_axes=`. For a graph of the user's own, its `recording` has the names."""
    request, outputs = reference.request, list(reference.example.outputs)
    if recording:
        inputs, theirs = recording.inputs, [info.name for info in recording.graph.outputs]
    else:
        assert request.settings is not None
        names, theirs = requested_names(reference, request.settings)
        inputs = dict(zip(reference.call.tensors, names, strict=True))
    return read_named_axes(request.dynamic_axes, reference.call, inputs, [*outputs, *theirs])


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

"""A check's graph: exported by us or taken from the user, and matched with the model."""

from __future__ import annotations

import copy
import os
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch

from ..core.machine import gc_paused
from ..core.recording import Graph, Recording
from ..core.result import StageError, mistake
from ..graph.binding import bind_export, bind_foreign
from ..model.arguments.arrays import output_leaves
from ..model.reference import Reference
from ..model.request import ExportSettings
from .attention import with_attention_hint
from .exporters import Written, export, requested_names


def write_graph(reference: Reference, folder: Path) -> Written:
    source = reference.request.source
    if isinstance(source, ExportSettings):
        attempt = partial(export, reference, source, folder / "model.onnx")
        with gc_paused():
            try:
                return attempt()
            except StageError as error:
                raise with_attention_hint(error, reference.eager, attempt) from None
    return Written(write_own_graph(source, folder))


def write_own_graph(source: Any, folder: Path) -> Path:
    import onnx_ir  # slow, and not needed for an export that is reused

    path = folder / "model.onnx"
    source = source.model if isinstance(source, torch.onnx.ONNXProgram) else source
    if isinstance(source, onnx_ir.Model):
        onnx_ir.save(source, path, external_data="weights")
        return path
    if isinstance(source, onnx.ModelProto):
        # Saving with external data moves the weights out of the message, hence the copy.
        onnx.save(copy.deepcopy(source), path, save_as_external_data=True, location="weights")
        return path
    if not isinstance(source, str | os.PathLike):
        kinds = "a path, a ModelProto, an onnx_ir.Model or an ONNXProgram"
        raise mistake(f"onnx_model must be {kinds}, not {type(source).__name__}")
    if not Path(source).is_file():
        raise mistake(f"onnx_model: there is no file {Path(source).absolute()}")
    # A hub's cache links each file to a blob; the link's folder is the one with the weights.
    return Path(source).absolute()


def bind(reference: Reference, graph: Graph) -> Recording:
    if settings := reference.request.settings:
        return bind_export(graph, reference.given, requested_names(reference, settings)[0])
    paths = {name: path for name, (path, _) in output_leaves(reference.structure).items()}
    paths.update({name: path for path, name in reference.call.names.items()})
    invented = [name for name, path in paths.items() if path and isinstance(path[-1], int)]
    part = reference.request.part
    return bind_foreign(graph, reference.given, invented, part.spellings if part else {})

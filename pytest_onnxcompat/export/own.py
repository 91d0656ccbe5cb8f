"""A graph from the user's own pipeline: given as `onnx_model=`, or made by their `exporter=`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import torch

from ..core.inputs import Inputs
from ..core.result import Cause, Fault, Stage, StageError
from ..core.time_limit import TimeIsUp, time_limit
from ..graph.writing import KINDS, copy_graph, write_own_graph
from ..model.eager.runs import Eager
from ..model.request import OwnExporter
from .exporters import Written, baked_notes
from .kernels import forget_recurrent_kernels
from .messages import baked_constants, export_fault, overdue_fault, without_structured_trace
from .undoing import undoing_patches


def export_with(exporter: OwnExporter, eager: Eager, inputs: Inputs, folder: Path) -> Written:
    made, baked_at = call_exporter(exporter, eager, inputs, folder)
    return Written(kept(exporter, made, folder), baked_notes(baked_at), baked_at)


def call_exporter(
    exporter: OwnExporter, eager: Eager, inputs: Inputs, folder: Path
) -> tuple[Any, tuple[str, ...]]:
    """What the function made, and the lines at which a trace turned a tensor into a constant."""
    target, made = folder / "own" / "model.onnx", None  # apart from what `kept` writes
    target.parent.mkdir()
    forget_recurrent_kernels()
    # What it prints is left alone, since it is the user's own code.
    with (
        undoing_patches(eager),
        eager.prepared(),
        warnings.catch_warnings(record=True, action="always") as warned,
    ):
        try:
            with without_structured_trace(), time_limit(exporter.timeout):
                made = exporter.function(
                    eager.model, tuple(inputs.args), dict(inputs.kwargs), target
                )
        except TimeIsUp as interruption:
            raise StageError(overdue_fault(interruption, exporter.timeout)) from None
        except StageError:  # from a remedy's trial, which says nothing of the export
            raise
        except (Exception, SystemExit) as error:
            # The `main` of a converter's command exits even when it has succeeded.
            if not isinstance(error, SystemExit) or error.code:
                raise StageError(export_fault(error)) from None
    # A function that writes the target may happen to return something else, such as True.
    is_graph = _is_graph(made) or hasattr(made, "components")
    are_graphs = isinstance(made, Mapping) and made and all(map(_is_graph, made.values()))
    if not (is_graph or are_graphs) and target.exists():
        made = target
    return made, baked_constants(warned)


def kept(exporter: OwnExporter, made: Any, folder: Path) -> Path:
    """The graph as a file within `folder`, where the function's next call cannot overwrite it."""
    if not _is_graph(made):
        result = "nothing" if made is None else f"a {type(made).__name__}"
        problem = f"wrote nothing to its target, and returned {result}"
        raise _unusable(exporter, problem, f"write the target, or return {KINDS}")
    if isinstance(made, str | os.PathLike) and not Path(made).is_file():
        what = "a folder, and not a file" if Path(made).is_dir() else "not there"
        raise _unusable(exporter, f"gave '{made}', which is {what}")
    path = write_own_graph(made, folder)
    if path.is_relative_to(folder):
        return path
    return copy_graph(path, folder)


def _is_graph(made: Any) -> bool:
    import onnx_ir

    kinds = (str, os.PathLike, onnx.ModelProto, onnx_ir.Model, torch.onnx.ONNXProgram)
    return isinstance(made, kinds)


def _unusable(exporter: OwnExporter, problem: str, hint: str | None = None) -> StageError:
    message = f"exporter '{exporter.name}' {problem}"
    return StageError(Fault(Stage.EXPORT, Cause.ERROR, message, about="no graph", hint=hint))

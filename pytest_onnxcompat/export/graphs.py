"""A check's graph: exported by us or taken from the user, and matched with the model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..core.machine import gc_paused
from ..core.recording import Graph, Recording
from ..core.result import Cause, StageError
from ..graph.binding import bind_export, bind_foreign
from ..model.arguments.arrays import output_leaves
from ..model.reference import Reference
from ..model.request import ExportSettings, OwnExporter
from .exporters import Written, export, requested_names
from .own import export_with, write_own_graph

_EAGER_HINT = 'load the model with attn_implementation="eager": with that, it was exported'


def write_graph(reference: Reference, folder: Path) -> Written:
    source, call = reference.request.source, reference.call
    if isinstance(source, OwnExporter):
        return export_with(source, reference.eager, call.with_tensors(call.for_export()), folder)
    if not isinstance(source, ExportSettings):
        return Written(write_own_graph(source, folder))
    attempt = partial(export, reference, source, folder / "model.onnx")
    with gc_paused():
        try:
            return attempt()
        except StageError as error:
            first = error.faults[0]
            may_help = first.cause is Cause.ERROR and not first.party
            if may_help and _works_with_eager_attention(reference.eager.root, attempt):
                raise StageError(*(replace(f, hint=_EAGER_HINT) for f in error.faults)) from None
            raise error from None


def _works_with_eager_attention(root: torch.nn.Module, attempt: Callable[[], Any]) -> bool:
    """Export again with transformers' plain attention, so that we only advise what works."""
    configs = {id(c): c for module in root.modules() if (c := getattr(module, "config", None))}
    # transformers has a public way to set this, but not on an inner module, and none to read it.
    others = [
        (config, kind)
        for config in configs.values()
        if (kind := getattr(config, "_attn_implementation", None)) not in (None, "eager")
    ]
    try:
        for config, _ in others:
            config._attn_implementation = "eager"
        return bool(others and attempt())
    except StageError:
        return False
    finally:
        for config, kind in others:
            config._attn_implementation = kind


def bind(reference: Reference, graph: Graph) -> Recording:
    if settings := reference.request.settings:
        return bind_export(graph, reference.given, requested_names(reference, settings)[0])
    paths = {name: path for name, (path, _) in output_leaves(reference.structure).items()}
    paths.update({name: path for path, name in reference.call.names.items()})
    unnamed = [name for name, path in paths.items() if path and isinstance(path[-1], int)]
    part = reference.request.part
    return bind_foreign(graph, reference.given, unnamed, part.spellings if part else {})

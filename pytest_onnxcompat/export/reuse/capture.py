"""The first step of a dynamo export, taken by itself: from a model to a torch.export program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from ...model.arguments.containers import map_leaves
from ..kernels import forget_recurrent_kernels
from . import NotReusable
from .patches import noting_own_changes


def capture(
    model: torch.nn.Module, args: tuple[Any, ...], options: Mapping[str, Any]
) -> ExportedProgram:
    """What `torch.onnx.export` would capture at its first attempt.

    The public `torch.export.export` will not do. The exporter captures under settings of its own,
    and a model may ask `torch.onnx.is_in_onnx_export()`.
    """
    with noting_own_changes():
        from torch.onnx._internal.exporter._capture_strategies import CAPTURE_STRATEGIES
        from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag

    kwargs = options["kwargs"]
    if not kwargs and args and isinstance(args[-1], dict):
        args, kwargs = args[:-1], args[-1]
    # Only the ONNX exporter takes a name for an axis, which it gives to the graph afterwards.
    shapes = map_leaves(
        lambda _, axis: Dim.DYNAMIC if isinstance(axis, str) else axis, options["dynamic_shapes"]
    )
    forget_recurrent_kernels()
    attempt = set_onnx_exporting_flag(CAPTURE_STRATEGIES[0](verbose=False))
    if (program := attempt(model, args, kwargs, shapes).exported_program) is None:
        raise NotReusable("the exporter's first way of capturing the model fails")
    return program

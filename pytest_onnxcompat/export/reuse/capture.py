"""The first step of a dynamo export, taken by itself: from a model to a torch.export program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

# The torch versions whose exporter is known to capture as `capture` does, and not to use the model
# afterwards. Add a version once its `export_compat` has been read and tests/export pass on it.
_KNOWN_VERSIONS = ("2.13.",)


def can_capture() -> bool:
    return torch.__version__.startswith(_KNOWN_VERSIONS)


def capture(
    model: torch.nn.Module, args: tuple[Any, ...], options: Mapping[str, Any]
) -> ExportedProgram | None:
    """What `torch.onnx.export` would capture at its first attempt. None if that fails.

    The public `torch.export.export` will not do. The exporter captures under settings of its own,
    and a model may ask `torch.onnx.is_in_onnx_export()`.
    """
    try:
        from torch.onnx._internal.exporter._capture_strategies import CAPTURE_STRATEGIES
        from torch.onnx._internal.exporter._dynamic_shapes import convert_str_to_export_dim
        from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag

        kwargs = options["kwargs"]
        if not kwargs and args and isinstance(args[-1], dict):
            args, kwargs = args[:-1], args[-1]
        shapes, _ = convert_str_to_export_dim(options["dynamic_shapes"])
        attempt = set_onnx_exporting_flag(CAPTURE_STRATEGIES[0](verbose=False))
        return attempt(model, args, kwargs, shapes).exported_program
    except Exception:  # the exporter itself will say what is wrong, or find another way
        return None

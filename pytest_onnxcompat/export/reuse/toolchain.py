"""What turns a captured program into a graph: the libraries, and the switches of this process."""

from __future__ import annotations

import os
import sys
from functools import cache
from importlib import import_module
from typing import Any

import torch

from ...cache.sources import source_digest
from ...core.environment import installed_version
from .patches import exporters_state

_DISTRIBUTIONS = ("onnx", "onnx-ir", "onnxscript", "numpy", "ml-dtypes", "protobuf", "sympy")
_SOURCES = {
    "torch": ("onnx", "export", "_export", "_decomp", "_refs", "_prims", "_functorch", "fx"),
    "onnx": ("reference",),  # it folds constants
    "onnx_ir": (),
    "onnxscript": (),
    "pytest_onnxcompat": ("export", "model"),
}
_CONFIGS = (
    "torch._dynamo.config",
    "torch._export.config",
    "torch._functorch.config",
    "torch.fx.experimental._config",
)


def toolchain() -> object:
    """A value that is equal whenever a program translates to the same graph, barring patches."""
    variables = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(("TORCH", "ONNX")) and not name.endswith(("_DIR", "_HOME"))
    }
    settings = [_settings_in(name) for name in _CONFIGS]
    return installation(), exporters_state(), variables, _switches(), settings


@cache
def installation() -> object:
    """The versions and the source files of all that takes part in an export."""
    sources = [source_digest(package, *folders) for package, folders in _SOURCES.items()]
    versions = [installed_version(name) for name in _DISTRIBUTIONS]
    return sys.version, str(torch.__version__), torch.version.git_version, versions, sources


def _switches() -> object:
    backends: Any = torch.backends
    return (
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")],
        (backends.mkldnn.enabled, backends.cudnn.enabled, backends.opt_einsum.enabled),
        (backends.opt_einsum.strategy, backends.cuda.fp16_bf16_reduction_math_sdp_allowed()),
        (backends.cuda.flash_sdp_enabled(), backends.cuda.mem_efficient_sdp_enabled()),
        (backends.cuda.math_sdp_enabled(), backends.cuda.cudnn_sdp_enabled()),
    )


def _settings_in(config: str) -> object:
    settings = import_module(config).get_config_copy()
    return {name: value for name, value in settings.items() if isinstance(value, int | float)}

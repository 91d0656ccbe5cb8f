"""What turns a captured program into a graph: the libraries, and the switches of this process."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from ...cache.sources import location, source_digest
from ...core.environment import installed_version
from .patches import exporters_state, takes_part

_DISTRIBUTIONS = ("onnx", "onnx-ir", "onnxscript", "numpy", "ml-dtypes", "protobuf", "sympy")
_SOURCES = {
    "onnx": ("reference",),  # it folds constants
    "onnx_ir": (),
    "onnxscript": (),
    "pytest_onnxcompat": ("export", "model"),
}


def toolchain() -> object:
    """A value that is equal whenever a program translates to the same graph, barring patches."""
    variables = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(("TORCH", "ONNX")) and not name.endswith(("_DIR", "_HOME"))
    }
    return installation(), exporters_state(), variables, _switches(), sorted(_settings())


@cache
def installation() -> object:
    """The versions and the source files of all that takes part in an export."""
    code = (path for path in location("torch").iterdir() if path.suffix in ("", ".py"))
    parts = {"torch": sorted(p.name for p in code if takes_part(f"torch.{p.stem}")), **_SOURCES}
    sources = [source_digest(package, *names) for package, names in parts.items()]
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


def _settings() -> Iterator[tuple[str, object]]:
    """The numbers and flags in torch's modules of settings, which are all of one kind."""
    kind: Any = type(torch.compiler.config)
    for name in filter(takes_part, list(sys.modules)):
        module = sys.modules[name]
        if getattr(type(module), "get_config_copy", None) is kind.get_config_copy:
            settings = module.get_config_copy().items()
            yield from ((f"{name}.{key}", x) for key, x in settings if isinstance(x, int | float))

"""Regression tests for PyTorch-to-ONNX conversions.

Only the names in `__all__` are public. They are imported on first use, because pytest imports
this package for every run, including those that have nothing to do with ONNX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import check as check
    from .backends.base import Backend as Backend
    from .backends.openvino import OpenVinoBackend as OpenVinoBackend
    from .backends.ort import OrtBackend as OrtBackend
    from .backends.ort_web import OrtWebBackend as OrtWebBackend
    from .backends.tensorrt.backend import TrtBackend as TrtBackend
    from .backends.tvm import TvmBackend as TvmBackend
    from .core.inputs import Inputs as Inputs
    from .core.result import BackendUnavailable as BackendUnavailable
    from .core.result import Cell as Cell
    from .core.result import Runtime as Runtime
    from .pipeline.own_assertions import ExportedModel as ExportedModel

_MODULES = {
    "Backend": ".backends.base",
    "BackendUnavailable": ".core.result",
    "Cell": ".core.result",
    "ExportedModel": ".pipeline.own_assertions",
    "Inputs": ".core.inputs",
    "OpenVinoBackend": ".backends.openvino",
    "OrtBackend": ".backends.ort",
    "OrtWebBackend": ".backends.ort_web",
    "Runtime": ".core.result",
    "TrtBackend": ".backends.tensorrt.backend",
    "TvmBackend": ".backends.tvm",
    "check": ".api",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]

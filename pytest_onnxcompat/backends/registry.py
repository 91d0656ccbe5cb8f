"""The backends that come with the plugin."""

from __future__ import annotations

from .base import Backend
from .ort import OrtBackend
from .trt import TrtBackend
from .tvm import TvmBackend


def builtin_backends() -> dict[str, Backend]:
    return {"ort": OrtBackend(), "trt": TrtBackend(), "tvm": TvmBackend()}

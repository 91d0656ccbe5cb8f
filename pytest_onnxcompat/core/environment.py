"""Which packages are installed, found out without importing them."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from functools import cache
from importlib import metadata

from .result import Environment, Runtime

EXPORTING = ("onnx", "onnx-ir", "onnxscript", "torch", "torchvision", "transformers")
_INVOLVED = sorted(["numpy", "pytest-onnxcompat", *EXPORTING])


@cache
def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def involved_version(distribution: str, recorded: Mapping[str, str]) -> str | None:
    """In a replay, the exporter's packages have their `recorded` versions, and not those here."""
    there, here = recorded.get(distribution), installed_version(distribution)
    return (there or here) if distribution in EXPORTING else (here or there)


def current_environment(
    runtime: Runtime | None, recorded: Mapping[str, str] | None = None
) -> Environment:
    versions = {name: involved_version(name, recorded or {}) for name in _INVOLVED}
    packages = {name: version for name, version in versions.items() if version}
    gpu, is_pinned = (runtime.gpu, runtime.is_pinned) if runtime else (None, False)
    return Environment(platform.python_version(), packages, gpu, is_pinned)

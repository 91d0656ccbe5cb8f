"""Reusing what a built-in transform made in an earlier run.

That is safe because it runs in a worker, out of reach of whatever a test patches. A user's
function may depend on anything at all, and so is always run.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from ..cache.disk import EngineCache, engine_key, graph_digest, show_once
from ..cache.sources import source_digest
from ..core.environment import installed_version
from ..core.recording import Arrays
from .builtin import fp16, int8, slim
from .chain import Transform

_DISTRIBUTIONS = ("onnx", "numpy", "ml-dtypes", "protobuf", "sympy")


def reuse_or_apply(
    cache: EngineCache | None,
    transform: Transform,
    source: Path,
    feeds: Iterable[Arrays],
    folder: Path,
    apply: Callable[[], None],
) -> None:
    """`apply` fills the empty folder. A failure is never kept."""
    key = _key(transform, source, feeds) if cache else None
    if cache and key and cache.get_folder(key, folder):
        return
    apply()
    if cache and key:
        replace(cache, warn=show_once).put_folder(key, folder)


def _key(transform: Transform, source: Path, feeds: Iterable[Arrays]) -> str | None:
    function = transform.function
    if function not in (fp16, int8, slim):  # the others cost less than the cache
        return None
    try:
        # `keep` goes by the metadata, and a diagnosis needs today's line numbers in the result.
        graph = graph_digest(source, with_metadata=True)
        options = {name: _names(value) for name, value in transform.options.items()}
        calibration = _feeds_digest(feeds) if function is int8 else None
        libraries = _libraries(with_slim=function is slim)
    except Exception:  # the transform will say what is wrong or missing
        return None
    return engine_key(graph, "transform", function.__name__, options, calibration, libraries)


def _names(value: object) -> list[str]:
    if not isinstance(value, list | tuple | set) or any(type(name) is not str for name in value):
        raise TypeError(value)
    return sorted(value)


def _feeds_digest(feeds: Iterable[Arrays]) -> str:
    digest = hashlib.sha256()
    for feed in feeds:
        digest.update(ascii([(n, array.dtype, array.shape) for n, array in feed.items()]).encode())
        for array in feed.values():
            digest.update(array.ravel().view("uint8").data)
    return digest.hexdigest()


def _libraries(*, with_slim: bool) -> object:
    # onnxruntime comes under many names, but always has its version in `__init__.py`.
    runtime = ("__init__.py", "capi", "quantization", "tools", "transformers/float16.py")
    return (
        [installed_version(name) for name in _DISTRIBUTIONS],
        source_digest("pytest_onnxcompat", "transforms", "graph", "core"),
        source_digest("onnxruntime", *runtime),
        source_digest("onnxslim") if with_slim else None,
        sorted(item for item in os.environ.items() if item[0].startswith(("ORT_", "ONNX"))),
    )

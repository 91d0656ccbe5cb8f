"""Pickles that another NumPy and another Python can read, since a pinned worker may have both."""

from __future__ import annotations

import pickle
import sys
from pathlib import Path
from typing import Any

PROTOCOL = 5  # the first in which the memory of an array need not be copied
_unread: list[str] = []  # the types of the arrays that this process could not make


def require_all_read() -> None:
    """Call this after each pickle that was loaded."""
    if _unread:
        dtype, _unread[:] = _unread[0], []
        raise ModuleNotFoundError(f"{sys.executable} has no ml_dtypes, which it needs for {dtype}")


def dump(value: object, file: Any) -> None:
    Pickler(file, PROTOCOL).dump(value)


class Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Path):  # whose class moved in Python 3.13
            return _path, (str(value),)
        np = sys.modules.get("numpy")
        # NumPy 2 would name its module `numpy._core`, which NumPy 1 lacks.
        if type(value) is not getattr(np, "ndarray", None) or value.dtype.fields:
            return NotImplemented
        assert np is not None
        if value.dtype.hasobject:
            return _objects, (value.ravel().tolist(), value.shape)
        is_numpys_own = value.dtype.type.__module__ != "ml_dtypes"
        memory = pickle.PickleBuffer(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
        dtype = value.dtype.str if is_numpys_own else value.dtype.name
        return _array, (memory, dtype, is_numpys_own, value.shape)


def _path(text: str) -> Path:
    return Path(text)


def _objects(items: list[object], shape: tuple[int, ...]) -> Any:
    import numpy as np

    return np.fromiter(items, object, len(items)).reshape(shape)


def _array(memory: bytes, dtype: str, is_numpys_own: bool, shape: tuple[int, ...]) -> Any:
    import numpy as np

    if not is_numpys_own:
        try:
            import ml_dtypes  # noqa: F401 (which teaches NumPy the name)
        except ImportError:  # to raise now would leave the rest of the pickle in the pipe
            _unread.append(dtype)
            return None
    return np.ndarray(shape, dtype, memory)

"""Compiled engines and folders of files on disk, stored under a digest of all that went into them.

Nothing here can fail a check: whatever goes wrong, the work is done as if there were no cache.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from ..core.environment import installed_version
from ..core.files import sha256
from ..core.machine import hardware
from .sources import source_digest

_SUFFIX = ".engine"
_DIGEST_BYTES = 32
_ABANDONED_AFTER = 24 * 3600  # seconds, for the half-written file of a process that was killed


@dataclass(frozen=True)
class EngineCache:
    folder: Path
    most_bytes: int = 4 << 30
    warn: Callable[[str], None] = warnings.warn

    def get(self, key: str) -> bytes | None:
        path = self.folder / f"{key}{_SUFFIX}"
        try:
            with path.open("rb") as file:
                checksum, engine = file.read(_DIGEST_BYTES), file.read()
        except OSError:
            return None
        if checksum != _checksum(key, engine):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # marks it as used, so that `_trim` drops it last
        return engine

    def put(self, key: str, engine: bytes) -> None:
        self._store(key, len(engine), lambda f: f.writelines([_checksum(key, engine), engine]))

    def get_folder(self, key: str, folder: Path) -> bool:
        """Fill an empty folder. It stays empty unless the entry is there and whole."""
        import zipfile

        path = self.folder / f"{key}{_SUFFIX}"
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.comment != _listing_checksum(key, archive.namelist()):
                    return False
                archive.extractall(folder)  # which checks each file's CRC
        except Exception:  # damage shows in many ways
            for child in folder.iterdir():
                shutil.rmtree(child) if child.is_dir() else child.unlink()
            return False
        with contextlib.suppress(OSError):
            os.utime(path)
        return True

    def put_folder(self, key: str, folder: Path) -> None:
        import zipfile

        files = sorted(path for path in folder.rglob("*") if path.is_file())

        def write(file: BinaryIO) -> None:
            with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
                for path in files:
                    archive.write(path, path.relative_to(folder))
                archive.comment = _listing_checksum(key, archive.namelist())

        self._store(key, sum(path.stat().st_size for path in files), write)

    def complaint(self, reason: str) -> str:
        return f"could not write to the engine cache {self.folder}: {reason}"

    def _store(self, key: str, size: int, write: Callable[[BinaryIO], None]) -> None:
        if size > self.most_bytes:
            return
        # Nobody needs a lock, since an entry appears whole or not at all. The name is random,
        # because threads, and runs in two containers, can have the same process id.
        partial = self.folder / f"{key}.{os.urandom(8).hex()}{_SUFFIX}-partial"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                write(file)
            partial.replace(self.folder / f"{key}{_SUFFIX}")
            with contextlib.suppress(FileNotFoundError):  # another run is at work, and will trim
                self._trim()
        except OSError as error:
            self.warn(self.complaint(error.strerror or str(error)))
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def _trim(self) -> None:
        ours = "[0-9a-f]" * 2 * _DIGEST_BYTES  # the folder may hold other people's files
        entries = [(path.stat(), path) for path in self.folder.glob(f"{ours}{_SUFFIX}")]
        total = 0
        for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            total += stat.st_size
            if total > self.most_bytes:
                path.unlink()
        for path in self.folder.glob(f"{ours}.*{_SUFFIX}-partial"):
            if path.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                path.unlink()


def engine_key(graph: str, *parts: object) -> str:
    """`graph` is a digest. `parts` is all else that matters: options, versions, shapes, a GPU."""
    # A pinned worker runs our code without having it installed, and so knows no version of it.
    ours = installed_version("pytest-onnxcompat"), source_digest("pytest_onnxcompat", "backends")
    everything = (ours, hardware(), graph, *parts)
    return hashlib.sha256(ascii(everything).encode()).hexdigest()


def graph_digest(path: Path, *, with_metadata: bool = False) -> str:
    """A digest of the graph and its weights. Metadata has an export's paths and line numbers."""
    import onnx

    from ..graph.model import external_files, nested

    model = onnx.load(path, load_external_data=False)
    digest = hashlib.sha256()
    for location in external_files(model):
        digest.update(sha256(path.parent / location).encode())
    if with_metadata:
        digest.update(sha256(path).encode())
        return digest.hexdigest()
    model.producer_name = model.producer_version = ""
    kinds = onnx.GraphProto, onnx.FunctionProto, onnx.NodeProto, onnx.ValueInfoProto
    parts: list[Any] = [model, *nested(model, *kinds, onnx.TensorProto)]
    for part in parts:
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    digest.update(model.SerializeToString(deterministic=True))
    return digest.hexdigest()


def show_warning(complaint: str) -> None:
    """This bypasses the warning filters, since `-W error` would make it fail a healthy cell."""
    warnings.showwarning(RuntimeWarning(complaint), RuntimeWarning, "onnxcompat", 0)


show_once = cache(show_warning)


def _listing_checksum(key: str, names: Sequence[str]) -> bytes:
    return _checksum(key, ascii(list(names)).encode()).hex().encode()


def _checksum(key: str, engine: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(engine)
    return digest.digest()

"""Reading and writing the files that outlive a run."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_CONFLICT = re.compile(r"^(<{7}|>{7})(\s|$)", re.MULTILINE)
_LOCK_SECONDS = 30  # to wait for a lock, which is normally held for less than one


class BadFile(Exception):
    """Its message names the file, and says what is wrong with it."""


def read_json(path: Path, kind: str, newest_format: int) -> dict[str, Any]:
    """Accepts what editors make of a file: any BOM, line ending or indentation."""
    try:
        document = json.loads(
            path.read_bytes(),
            object_pairs_hook=_without_duplicates,
            parse_float=_finite,
            parse_constant=_finite,
        )
    except OSError as error:
        raise BadFile(f"cannot read the {kind} {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        problem = f"is not UTF-8 text: {error.reason} at byte {error.start}"
        raise BadFile(f"the {kind} {path} {problem}") from None
    except (ValueError, RecursionError) as error:
        problem = f"is not valid JSON: {error}"
        if conflict := _CONFLICT.search(getattr(error, "doc", "")):
            line = conflict.string.count("\n", 0, conflict.start()) + 1
            problem = f"has merge-conflict markers at line {line}: resolve them"
        raise BadFile(f"the {kind} {path} {problem}") from None
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise BadFile(f"{path} is not a {kind}: it has no format number")
    if version > newest_format:
        raise BadFile(
            f"the {kind} {path} has format {version}, newer than this pytest-onnxcompat reads "
            f"({newest_format}): upgrade it"
        )
    return dict(document)


def sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadFile(f"cannot read {path}: {error.strerror}") from None


def relative_path(path: Path, start: Path) -> str:
    """With forward slashes on every system, and with ".." where it takes that."""
    try:
        return Path(os.path.relpath(path, start)).as_posix()
    except ValueError:  # they are on two drives
        return path.as_posix()


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise BadFile(f"cannot write {path}: it is a folder")
    with _temporary_beside(path):
        pass
    if path.exists() and not os.access(path, os.W_OK):
        raise BadFile(f"cannot write {path}: it is read-only")


def write_atomically(path: Path, text: str) -> None:
    with _temporary_beside(path) as temporary:
        temporary.write_text(text, "utf-8", errors="backslashreplace", newline="\n")
        temporary.replace(path.resolve())


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold this from reading a file until it is rewritten, so that no other run's edit is lost."""
    from filelock import SoftFileLock, Timeout

    # Beside the file, since runs may share no other folder. A soft lock is deleted on release.
    target = path.resolve()
    lock = target.with_name(f".{target.name}.lock")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        held = SoftFileLock(lock).acquire(_LOCK_SECONDS)
    except Timeout:
        advice = f"if no other run is writing it, delete {lock}"
        raise BadFile(f"cannot write {path}: it is locked; {advice}") from None
    except OSError as error:
        raise BadFile(f"cannot write {path}: cannot create {lock}: {error.strerror}") from None
    with held:
        yield


@contextlib.contextmanager
def _temporary_beside(path: Path) -> Iterator[Path]:
    """An empty file in the folder of `path`. Any OSError becomes a BadFile that names `path`."""
    try:
        target = path.resolve()  # so that a link is written through, and not replaced
        target.parent.mkdir(parents=True, exist_ok=True)
        # Not named by the process's id, which runs in two containers may have in common.
        temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
        try:
            temporary.touch()
            yield temporary
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise BadFile(f"cannot write {path}: {error.strerror}") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        keys = [key for key, _ in pairs]
        repeated = next(key for key in keys if keys.count(key) > 1)
        raise ValueError(f"the key {repeated!r} appears twice")
    return found

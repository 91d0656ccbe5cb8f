"""Folders that are made once and kept, and that runs at the same time can share."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path

_MARKER = "onnxcompat-complete"  # written last, so a folder without it was interrupted


class CannotInstall(Exception):
    """Says why, in one line."""


def users_cache() -> Path:
    """Our part of the user's cache folder."""
    own = {"win32": "~/AppData/Local", "darwin": "~/Library/Caches"}.get(sys.platform, "~/.cache")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or own).expanduser().absolute()
    return cache / "pytest-onnxcompat"


def made_once(
    root: Path, contents: Sequence[str], make: Callable[[Path], None], report: Callable[[str], None]
) -> Path:
    """The folder for these contents, of which the first names it. `make` fills an empty one."""
    from filelock import FileLock, Timeout

    # A virtual environment is a link to its interpreter, and its wheels are for one platform.
    identity = (
        contents,
        str(Path(sys.executable).resolve()),
        sys.version,
        sysconfig.get_platform(),
    )
    digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:10]
    folder = root / "-".join([*re.findall(r"\w+(?:\.\w+)*", contents[0]), digest])
    if (folder / _MARKER).exists():  # which needs no lock, so the root may be read-only
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{folder}.lock")  # the system releases it if its holder is killed
        try:
            held = lock.acquire(timeout=0)
        except Timeout:
            report(f"waiting for another run to install {contents[0]}")
            held = lock.acquire()
        with held:
            if not (folder / _MARKER).exists():
                report(f"installing {contents[0]} into {folder}")
                _remake(folder, make)
    except OSError as error:
        place = error.filename or root
        raise CannotInstall(f"cannot write to {place}: {error.strerror or error}") from error
    return folder


def python_in(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def _remake(folder: Path, make: Callable[[Path], None]) -> None:
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir()
    try:
        make(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    (folder / _MARKER).touch()

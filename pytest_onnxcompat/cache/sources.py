"""A library's Python files, found without importing it."""

from __future__ import annotations

import hashlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def location(package: str) -> Path:
    """A package's folder, or a module's file."""
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(package)
    return Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)


@cache
def source_digest(package: str, *parts: str) -> str:
    """A digest of these files and folders of a package, or of all of it.

    A version says nothing of an editable install, or of a file that someone changed to try a fix.
    """
    digest = hashlib.sha256()
    for path in (location(package) / part for part in parts or [""]):
        for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
            digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()

"""Where one row is saved. A file there is ours only while it has the hash that its manifest gives.

A manifest lists a file before that arrives, and until it is gone. It says that it is current only
once all have arrived, so a process may be killed at any point.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.files import BadFile, read_json, sha256, write_atomically
from .staging import digest

FORMAT = 1
NOT_RUN = "a later run skipped it, or only built it"
# All that a manifest keeps once it is not current.
_IDENTITY = ("row", "test", "items", "project", "files")


class Place:
    def __init__(self, manifest: Path) -> None:
        self._manifest, self.folder = manifest, manifest.parent

    def read(self) -> dict[str, Any] | None:
        """Raises BadFile for a manifest that is not as we wrote it, whose hashes prove nothing."""
        if not os.path.lexists(self._manifest):
            return None
        document = read_json(self._manifest, "manifest", FORMAT)
        if document.pop("checksum", None) != digest(document) or self._manifest.is_symlink():
            raise BadFile(
                f"{self._manifest} was edited or is your own, so its files stay as they are"
            )
        return document

    def outdate(self, why: str) -> None:
        if document := self.read():
            self._write({key: document.get(key) for key in _IDENTITY}, why)

    def clear(self, why: str) -> None:
        """If one file was edited, all stay: a graph is of no use without its weights."""
        if not (document := self.read()):
            return
        self.outdate(why)
        listed = {self.folder / Path(name).name: known for name, known in document["files"].items()}
        present = list(filter(os.path.lexists, listed))
        for file in present:
            if file.is_symlink() or not file.is_file() or sha256(file) != listed[file]:
                raise BadFile(f"{file} was edited since it was saved, so it stays: move it away")
        for file in (*reversed(present), self._manifest):
            file.unlink()

    def fill(self, document: Mapping[str, Any], source: Path) -> None:
        """Moves the document's files here from `source`, a folder on the same disk."""
        self.clear("a newer graph passed, but could not be saved")
        for name in document["files"]:
            if os.path.lexists(self.folder / name):
                raise BadFile(f"{self.folder / name} is your own, so it stays: move it away")
        self._write({key: document.get(key) for key in _IDENTITY}, "saving it was cut short")
        for name in document["files"]:
            (source / name).rename(self.folder / name)
        self._write(document)

    def _write(self, facts: Mapping[str, Any], outdated: str | None = None) -> None:
        why = {"why_not": outdated} if outdated else {}
        document = {"format": FORMAT, "current": not outdated, **why, **facts}
        text = json.dumps({**document, "checksum": digest(document)}, indent=1)
        write_atomically(self._manifest, f"{text}\n")

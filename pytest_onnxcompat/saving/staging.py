"""Putting a graph aside when it passes, since its files do not outlast its test."""

from __future__ import annotations

import contextlib
import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..core.files import BadFile, sha256, write_atomically
from ..core.outcome import OWN, REDRAWN
from ..core.recording import Recording
from ..core.result import Cell, StageError
from ..core.text import describe_error
from .graphs import write_copy

STAGING = ".onnxcompat-saving"
_REFUSALS = {
    REDRAWN: "its weights were redrawn, so they are not the model's",
    None: "its recording does not say whether the weights were redrawn: record it again",
}


@dataclass(frozen=True)
class Staged:
    files: Mapping[str, str] = field(default_factory=dict)  # the SHA-256 of each, by its name
    folder: str = ""  # that has them
    refusal: str | None = None
    error: str | None = None


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def stage(root: Path, cell: Cell, recording: Recording, weights: str | None) -> None:
    """Never raises, since a failure to write changes no cell. The end of the run reports it."""
    staging = root / STAGING
    try:
        _note(staging, cell).unlink(missing_ok=True)  # of an earlier attempt at the test
        is_own = weights == OWN
        staged = _copied(staging, cell, recording) if is_own else Staged(refusal=_REFUSALS[weights])
    except (BadFile, OSError, StageError) as error:
        staged = Staged(error=describe_error(error, 1))
    with contextlib.suppress(BadFile):
        write_atomically(_note(staging, cell), json.dumps(asdict(staged)))


def staged_for(root: Path, cell: Cell) -> Staged:
    try:
        return Staged(**json.loads(_note(root / STAGING, cell).read_bytes()))
    except OSError:
        return Staged(error=f"its graph did not reach {root}: the disk is full, or is not shared")


def _copied(staging: Path, cell: Cell, recording: Recording) -> Staged:
    folder = Path(tempfile.mkdtemp(dir=staging))
    try:
        files = {
            file.name: sha256(file)
            for part in recording.parts
            for file in write_copy(
                (part.unpinned or part.graph).path, folder / f"{part.part or 'model'}.onnx"
            )
        }
        target = staging / digest([cell.model, files])
        try:
            folder.rename(target)
        except OSError:
            if not target.is_dir():  # otherwise another backend has passed the same graph
                raise
        return Staged(files, target.name)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _note(staging: Path, cell: Cell) -> Path:
    return staging / f"{digest([cell.model, cell.backend])}.json"

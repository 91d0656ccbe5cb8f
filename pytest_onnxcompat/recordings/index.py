"""The folder given to `--onnx-record`: its index, and removing the stale rows of earlier runs."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..core.files import BadFile, read_json, write_atomically
from .manifest import FORMAT, MANIFEST, SHARED, WEIGHTS, Manifest
from .plain import from_plain, to_plain

INDEX, STAGING = "INDEX", ".onnxcompat-staging"
FOLDER = re.compile(r"[\w-]+-[0-9a-f]{12}", re.ASCII)


@dataclass(frozen=True, order=True)
class Missed:
    node_id: str  # of an item, or of a file or folder that was not collected
    filters: str = ""  # those of the run that missed it, such as -k


@dataclass(frozen=True)
class Index:
    folders: tuple[str, ...] = ()
    unfinished: str | None = None  # why rows may be missing, or out of date
    whole_files: tuple[str, ...] = ()  # the test files of which every row was recorded
    missed: tuple[Missed, ...] = ()  # what has to run before the recording is whole
    rootdir: str = ".."  # pytest's, to which the rows' keys are relative, as seen from this folder


def folder_name(manifest: Manifest) -> str:
    """A name that only this item uses, so that xdist workers can write without a lock."""
    words = "-".join(re.findall(r"\w+", manifest.row.label, re.ASCII))
    identity = ascii((manifest.item.key, manifest.backend, manifest.row.key))
    return f"{words[:60] or 'model'}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


def read_index(path: Path) -> Index:
    document = read_json(path, "recording's index", FORMAT)
    del document["format"]
    try:
        index = from_plain(Index, document, {})
        if wrong := [name for name in index.folders if not FOLDER.fullmatch(name)]:
            raise ValueError(f"{wrong[0]!r} is not a row's folder")
    except ValueError as error:
        raise BadFile(f"{path} is not a valid index of recordings: {error}") from None
    return index


def write_index(root: Path, index: Index) -> None:
    text = json.dumps({"format": FORMAT, **to_plain(index, {})}, indent=1)
    write_atomically(root / INDEX, f"{text}\n")


def remove_folder(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder)


def tidy(
    root: Path,
    listed: Collection[str],
    written: Collection[str],
    is_stale: Callable[[Manifest | None], bool],
) -> list[str]:
    """Remove stale rows, and return the others. `is_stale` gets None for an unreadable manifest."""
    kept = {}
    for name, manifest in own_folders(root, {*listed, *written}):
        if name not in written and is_stale(manifest):
            remove_folder(root / name)
        else:
            kept[name] = manifest
    _share_weights(root, {name: manifest for name, manifest in kept.items() if manifest})
    remove_folder(root / STAGING)
    return sorted(kept)


def own_folders(root: Path, known: Collection[str]) -> Iterator[tuple[str, Manifest | None]]:
    for folder in root.iterdir():
        if FOLDER.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
            manifest = None
            with contextlib.suppress(BadFile, ValueError):
                document = read_json(folder / MANIFEST, "recording", FORMAT)
                outline = {k: v for k, v in document.items() if k not in ("format", "check")}
                manifest = from_plain(Manifest, {**outline, "markers": []}, {})
            if folder.name in known or (manifest and folder_name(manifest) == folder.name):
                yield folder.name, manifest


def _share_weights(root: Path, manifests: dict[str, Manifest]) -> None:
    """Move weights that only one graph uses into its folder, so that any ONNX tool can load it."""
    places: dict[str, list[Path]] = defaultdict(list)
    for name, manifest in manifests.items():
        for file in (root / name / path for path in manifest.files):
            if WEIGHTS.fullmatch(file.name) and file.resolve().is_relative_to(
                root.resolve() / name
            ):
                places[file.name].append(file)
    shared = root / SHARED
    for file in [file for file in shared.glob("*") if WEIGHTS.fullmatch(file.name)]:
        if len(places[file.name]) == 1:
            file.replace(places[file.name][0])
        else:  # the shared file takes the place of several copies, or nothing needs it
            for needless in places[file.name] or [file]:
                needless.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        shared.rmdir()  # if it is empty

"""Reading recordings, which come from another machine and are not trusted."""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import onnx

from ..core.files import BadFile, read_json, sha256
from ..core.recording import Arrays, Graph, Recording, Role
from ..core.result import StageError
from ..core.tolerance import NamedMetric
from ..graph.model import all_tensors, graph_of, nested, read_model
from ..graph.stored import StoredArrays
from .index import FOLDER, INDEX, Index, read_index
from .manifest import FORMAT, MANIFEST, SHARED, WEIGHTS, Manifest
from .plain import Special, from_plain, read_fields

_PATH = re.compile(r"(\w+/)*\w+\.\w+", re.ASCII)
_AGAIN = "copy or record it again"


@dataclass(frozen=True)
class StoredRow:
    """A row's folder, of which only the manifest has been read."""

    folder: Path
    root: Path | None  # None where the user named this folder alone
    manifest: Manifest  # without its check
    plain_check: Any


@dataclass(frozen=True)
class OpenRow:
    manifest: Manifest
    # A runtime loads weights only from beside their graph, and not through a link. So a graph with
    # shared weights is copied, with them, to a scratch folder while it is in use.
    copies: Mapping[Path, Path] = field(default_factory=dict)  # target: source

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[None]:
        try:
            for target, source in self.copies.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)
            yield
        finally:
            for target in self.copies:
                target.unlink(missing_ok=True)


def find_rows(folder: Path) -> tuple[list[StoredRow], Index]:
    """The rows in a folder that `--onnx-record` wrote, or the one row whose folder this is."""
    if not folder.is_dir():
        raise BadFile(f"there is no folder {folder}")
    if not (folder / INDEX).exists():
        if (folder / MANIFEST).exists():
            return [_stored(folder, None)], Index()
        raise BadFile(
            f"{folder} is no whole recording: there is neither {folder / INDEX} nor "
            f"{folder / MANIFEST}. Name the folder of --onnx-record, or those of its rows"
        )
    index = read_index(_inside(folder, INDEX))
    if index.unfinished:
        raise BadFile(f"{folder / INDEX} says that the recording is partial: {index.unfinished}")
    # Rows that the index does not list are from another CI job, downloaded into the same folder.
    present = (path.parent.name for path in folder.glob(f"*/{MANIFEST}"))
    names = sorted({*index.folders, *filter(FOLDER.fullmatch, present)})
    for name in names:
        _inside(folder, f"{name}/{MANIFEST}")
    return [_stored(folder / name, folder) for name in names], index


def open_row(row: StoredRow, scratch: Path) -> OpenRow:
    """Read a row's check. All its files are verified first, so that damage wastes no GPU time."""
    with _as_bad_file(row.folder / MANIFEST):
        return _Reader(row, scratch).opened()


def _stored(folder: Path, root: Path | None) -> StoredRow:
    path = _inside(folder, MANIFEST)
    document = read_json(path, "recording", FORMAT)
    del document["format"]
    plain_check = document.pop("check", None)
    special = {"metric": lambda _, plain: from_plain(NamedMetric, plain, {})}
    with _as_bad_file(path):
        manifest = from_plain(Manifest, document, special)
        for marker in manifest.markers:
            re.compile((marker.gap and marker.gap.match) or "")
        if not (plain_check or manifest.faults or manifest.skipped or manifest.has_crashed):
            raise ValueError("it has no check")
    return StoredRow(folder, root, manifest, plain_check)


class _Reader:
    def __init__(self, row: StoredRow, scratch: Path) -> None:
        self._row, self._scratch = row, scratch
        self._files = {name: self._verified(name) for name in row.manifest.files}
        self._copies: dict[Path, Path] = {}

    def opened(self) -> OpenRow:
        special: Special = {
            Arrays: self._arrays,
            Graph: self._graph,
            Recording: lambda _, plain: _consistent(from_plain(Recording, plain, special)),
            "in_float64": lambda name, plain: {
                case: self._arrays(name, files)
                for case, files in msgspec.convert(plain, dict[str, Any]).items()
            },
        }
        check = read_fields(Manifest, {"check": self._row.plain_check}, special)["check"]
        if check and not (check.recording or check.faults or check.skipped):
            raise ValueError("its check has no recording")
        if check and check.recording and len(check.answers) != len(check.recording.parts):
            raise ValueError("its check lacks answers")
        return OpenRow(replace(self._row.manifest, check=check), self._copies)

    def _verified(self, name: str) -> Path:
        row, last = self._row, PurePosixPath(name).name
        if not _PATH.fullmatch(name):
            raise ValueError(f"{name!r} is not a file of its own folder")
        if not WEIGHTS.fullmatch(last) or (row.folder / name).exists():
            file = _inside(row.folder, name)
        elif row.root and (row.root / SHARED / last).exists():
            file = _inside(row.root, f"{SHARED}/{last}")
        else:
            advice = _AGAIN if row.root else "replay the folder above, and choose the row with -k"
            raise BadFile(f"{row.folder / name} is neither there nor in {SHARED}: {advice}")
        if sha256(file) != row.manifest.files[name]:
            raise BadFile(f"{file} is damaged, for its checksum is not the recorded one: {_AGAIN}")
        return file

    def _file(self, name: object) -> Path:
        if not isinstance(name, str) or name not in self._files:
            raise ValueError(f"{name!r} is not among its files")
        return self._files[name]

    def _arrays(self, _: str, plain: object) -> Arrays:
        files = msgspec.convert(plain, dict[str, str])
        return StoredArrays({name: self._file(file) for name, file in files.items()})

    def _graph(self, _: str, plain: object) -> Graph:
        stored = read_fields(Graph, plain, {"path": lambda _, name: name})
        path = self._file(name := stored.pop("path", None))
        try:
            model = read_model(path)
        except StageError as error:
            raise BadFile(f"in {path.parent}, {error}") from None
        beside = {file.name: file for file in self._weights(model, path, PurePosixPath(name))}
        if any(file.parent != path.parent for file in beside.values()):
            beside[path.name], path = path, self._scratch / name
            self._copies |= {path.with_name(last): file for last, file in beside.items()}
        return replace(graph_of(model, path), **stored)

    def _weights(self, model: onnx.ModelProto, path: Path, name: PurePosixPath) -> Iterator[Path]:
        if any(node.op_type == "EPContext" for node in nested(model, onnx.NodeProto)):
            raise BadFile(f"{path} has an EPContext node, which holds compiled code")
        for entry in (entry for tensor in all_tensors(model) for entry in tensor.external_data):
            if entry.key == "location" and WEIGHTS.fullmatch(entry.value):
                yield self._file(name.with_name(entry.value).as_posix())
            elif entry.key not in ("offset", "length"):
                raise BadFile(f"{path} takes weights from {entry.value!r}, which is not its own")


def _consistent(recording: Recording) -> Recording:
    graph = recording.graph
    if not recording.cases:
        raise ValueError("it has no cases")
    if {*recording.inputs.values()} != {info.name for info in graph.inputs}:
        raise ValueError("its inputs are not those of the graph")
    if not {*recording.outputs.values()} <= {info.name for info in graph.outputs}:
        raise ValueError("its outputs are not those of the graph")
    if pieces := recording.pieces:
        inputs, outputs = (
            {i.name for i in side} for side in (pieces.graph.inputs, pieces.graph.outputs)
        )
        if {*pieces.inputs} != inputs or not {*pieces.expected} == {*pieces.allowed} == outputs:
            raise ValueError("its pieces lack inputs or outputs")
    passed_on = {*recording.carry.values(), *filter(None, [recording.logits])}
    for case in (*recording.cases, *recording.second_round):
        needed = passed_on if case.role is Role.STEP or case is recording.cases[0] else set()
        has_outputs = case.outputs and needed <= {*case.outputs}
        if not has_outputs or not {*recording.inputs} <= {*case.inputs}:
            raise ValueError(f"the case {case.name} lacks inputs or outputs")
    return recording


def _inside(folder: Path, name: str) -> Path:
    file = folder / name
    if any(path.is_symlink() for path in [file, *file.parents][: len(Path(name).parts)]):
        raise BadFile(
            f"{file} is a link, or inside a linked folder, which a replay does not follow"
        )
    if not file.is_file():
        raise BadFile(f"{file} is missing, so the recording is partial: {_AGAIN}")
    return file


@contextlib.contextmanager
def _as_bad_file(manifest: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, re.error, RecursionError) as error:
        raise BadFile(f"{manifest} is not a valid recording: {error}") from None

"""Writing a row's folder."""

from __future__ import annotations

import hashlib
import json
import uuid
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from ..core.files import sha256
from ..core.recording import Arrays, Case, Graph, Pieces, Recording
from ..core.result import TensorInfo
from ..core.tolerance import NamedMetric
from ..graph.model import all_tensors, read_model
from ..graph.stored import StoredArrays
from .index import STAGING, folder_name, remove_folder
from .manifest import FORMAT, MANIFEST, MODEL, SHARED, Check, Manifest
from .plain import Special, to_plain

_LARGE = 1 << 16  # bytes, from which on a tensor gets a file of its own
# Fields of `Graph` that are read from the file again, or that only the search for probes needs.
_NOT_STORED = (
    "path",
    "inputs",
    "outputs",
    "values_read",
    "precisions",
    "external_files",
    "narrowed",
    "guards",
)


class RowWriter:
    """Copies a check's files to a staging folder, and moves that into place when the test ends."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._folder = root / STAGING / uuid.uuid4().hex
        self._folder.mkdir(parents=True)
        self._files: dict[str, str] = {}
        self._check: dict[str, Any] | None = None
        self._cases: dict[int, Any] = {}  # by id, since a graph and its transform share cases
        self._counts: Counter[Path] = Counter()

    def add(self, check: Check) -> None:
        special: Special = {
            Recording: lambda _, recording: self._recording(recording, self._folder),
            Graph: lambda _, graph: self._graph(graph, self._folder),
            "in_float64": lambda _, by_case: {
                name: self._arrays(arrays, self._numbered(self._folder / "float64", ""), "output")
                for name, arrays in by_case.items()
                if arrays
            },
        }
        self._check = to_plain(check, special)

    def finish(self, manifest: Manifest) -> str:
        """Returns the folder's name."""
        special = {"metric": lambda _, function: to_plain(NamedMetric.of(function), {})}
        plain = to_plain(replace(manifest, files=self._files), special)
        document = {"format": FORMAT, **plain, "check": self._check}
        text = json.dumps(document, indent=1, allow_nan=False)
        (self._folder / MANIFEST).write_text(f"{text}\n", "ascii")
        target = self._root / folder_name(manifest)
        remove_folder(target)
        self._folder.rename(target)
        return target.name

    def _recording(self, recording: Recording, folder: Path) -> dict[str, Any]:
        return to_plain(
            recording,
            {
                Graph: lambda n, graph: self._graph(graph, folder if n == "graph" else folder / n),
                Case: lambda _, case: self._case(case, recording, folder),
                Recording: lambda name, inner: self._recording(inner, folder / name),
                Arrays: lambda name, arrays: self._arrays(arrays, folder / "sampling", name),
                Pieces: lambda _, pieces: self._pieces(pieces, folder / "pieces"),
            },
        )

    def _pieces(self, pieces: Pieces, folder: Path) -> Any:
        if id(pieces) not in self._cases:
            special: Special = {
                Graph: lambda _, graph: self._graph(graph, folder),
                Arrays: lambda name, arrays: self._arrays(arrays, folder, name),
            }
            self._cases[id(pieces)] = to_plain(pieces, special)
        return self._cases[id(pieces)]

    def _case(self, case: Case, recording: Recording, folder: Path) -> Any:
        if id(case) not in self._cases:
            data_set = self._numbered(folder, "test_data_set_")
            sides = {
                "inputs": ("input", _labels(recording.inputs, recording.graph.inputs)),
                "outputs": ("output", _labels(recording.outputs, recording.graph.outputs)),
            }

            def arrays(name: str, value: Arrays) -> dict[str, str]:
                return self._arrays(value, data_set, *sides.get(name, (name, {})))

            self._cases[id(case)] = to_plain(case, {Arrays: arrays})
        return self._cases[id(case)]

    def _arrays(
        self, arrays: Arrays, folder: Path, kind: str, labels: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        stored = StoredArrays.write(folder, kind, arrays, labels or {})
        return {name: self._listed(file) for name, file in stored.files.items()}

    def _graph(self, graph: Graph, folder: Path) -> dict[str, Any]:
        model = read_model(graph.path)
        folder.mkdir(parents=True, exist_ok=True)
        for tensor in all_tensors(model):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                self._place(tensor, _external_bytes(tensor, graph.path.parent), folder)
        for weight in model.graph.initializer:
            if len(weight.raw_data) >= _LARGE:
                self._place(weight, weight.raw_data, folder)
        (folder / MODEL).write_bytes(model.SerializeToString())
        plain = to_plain(graph, dict.fromkeys(_NOT_STORED, lambda *_: None))
        kept = {name: value for name, value in plain.items() if name not in _NOT_STORED}
        return {"path": self._listed(folder / MODEL), **kept}

    def _place(self, tensor: onnx.TensorProto, content: bytes, folder: Path) -> None:
        """Store a large tensor in the shared folder. `tidy` moves it if only one graph uses it."""
        for name in ("raw_data", "external_data", "data_location"):
            tensor.ClearField(name)  # type: ignore[arg-type,unused-ignore]
        if len(content) < _LARGE:
            tensor.raw_data = content
            return
        digest = hashlib.sha256(content).hexdigest()
        shared = self._root / SHARED / f"{digest}.weights"
        if not shared.is_file() or shared.is_symlink() or sha256(shared) != digest:
            shared.parent.mkdir(exist_ok=True)
            (partial := self._folder / shared.name).write_bytes(content)
            partial.replace(shared)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", shared.name), ("offset", 0), ("length", len(content))):
            tensor.external_data.add(key=key, value=str(value))
        self._files[(folder / shared.name).relative_to(self._folder).as_posix()] = digest

    def _numbered(self, parent: Path, stem: str) -> Path:
        self._counts[parent] += 1
        return parent / f"{stem}{self._counts[parent] - 1}"

    def _listed(self, file: Path) -> str:
        name = file.relative_to(self._folder).as_posix()
        self._files[name] = sha256(file)
        return name


def _labels(names: Mapping[str, str], declared: tuple[TensorInfo, ...]) -> dict[str, str]:
    """Sort the names into the graph's order, by which ONNX's layout numbers the files."""
    order = {info.name: position for position, info in enumerate(declared)}
    return dict(sorted(names.items(), key=lambda pair: order[pair[1]]))


def _external_bytes(tensor: onnx.TensorProto, folder: Path) -> bytes:
    where = {entry.key: entry.value for entry in tensor.external_data}
    with Path(folder, where["location"]).open("rb") as file:
        file.seek(int(where.get("offset", 0)))
        return file.read(int(where.get("length", -1)))

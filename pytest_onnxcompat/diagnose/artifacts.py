"""The folder that a failed cell leaves behind."""

from __future__ import annotations

import hashlib
import itertools
import re
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..core.recording import Arrays
from ..core.result import Cell
from ..core.row import Row
from ..graph.model import all_tensors, external_files, read_model

# Lists the files that we wrote. Nothing else is ever deleted or overwritten.
_MANIFEST = ".onnxcompat-files"


class Folder:
    def __init__(self, root: Path, cell: Cell, in_use: Sequence[Path] = ()) -> None:
        """A folder with a graph that is `in_use`, such as an earlier mended.onnx, is left alone."""
        if not root.exists():
            root.mkdir(parents=True, exist_ok=True)
            (root / ".gitignore").write_text("*\n")
        words = re.findall(r"[A-Za-z0-9_]+", Row.of(cell).label)
        # The digest tells apart ids that differ in file, case, punctuation or their far end.
        digest = hashlib.sha256(ascii((cell.model, cell.backend)).encode()).hexdigest()[:6]
        backend = "-".join(re.findall(r"[\w-]+(?:\.[\w-]+)*", cell.backend))  # no `==` or `*`
        name = f"{'-'.join(words)[:60] or 'model'}-{backend[:30]}-{digest}"
        candidates = (root / (f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
        taken = {folder for graph in in_use for folder in graph.resolve().parents}
        free = (p for p in candidates if p.resolve() not in taken)
        self.path = next(p for p in free if not p.exists() or (p / _MANIFEST).is_file())
        self.path.mkdir(exist_ok=True)
        self._manifest = self.path / _MANIFEST
        self.remove()

    def remove(self, within: str = "") -> None:
        """Delete our files whose names start so, and any folder of ours that this leaves empty."""
        listed = self._manifest.read_text("utf-8").splitlines() if self._manifest.exists() else []
        for file in (self.path / name for name in listed if name.startswith(within)):
            if file.resolve().is_relative_to(self.path.resolve()) and file.is_file():
                file.unlink()
                if not any(file.parent.iterdir()):
                    file.parent.rmdir()
        rest = (f"{name}\n" for name in listed if not name.startswith(within))
        self._manifest.write_text("".join(rest), "utf-8")

    def claim(self, name: str) -> Path:
        """The path for a new file, which is listed as ours."""
        file = self.path / name
        if file.exists() or not file.resolve().is_relative_to(self.path.resolve()):
            raise FileExistsError(f"{file} is not ours to write")
        file.parent.mkdir(parents=True, exist_ok=True)
        with self._manifest.open("a", encoding="utf-8") as manifest:
            print(name, file=manifest)
        return file

    def write_text(self, name: str, text: str) -> Path:
        file = self.claim(name)
        file.write_text(text, "utf-8", errors="backslashreplace")
        return file

    def write_arrays(self, name: str, arrays: Arrays) -> None:
        # Not `savez`, which would take an input called `file` for its own argument.
        with zipfile.ZipFile(self.claim(name), "w") as archive:
            for key, array in arrays.items():
                plain = array.view("V2") if array.dtype.name == "bfloat16" else array
                with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                    np.save(file, plain, allow_pickle=False)

    def copy_graph(self, path: Path, within: str = "") -> None:
        """The weights' files are renamed, since theirs may be names that this folder needs."""
        model, names = read_model(path), dict[str, str]()
        for number, location in enumerate(external_files(model)):
            names[location] = f"model.onnx.data{number or ''}"
            shutil.copyfile(path.parent / location, self.claim(within + names[location]))
        for entry in (entry for tensor in all_tensors(model) for entry in tensor.external_data):
            if entry.key == "location":
                entry.value = names.get(entry.value, entry.value)
        self.claim(f"{within}model.onnx").write_bytes(model.SerializeToString())

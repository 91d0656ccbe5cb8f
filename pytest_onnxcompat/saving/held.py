"""The graph behind a result of `pytest_onnxcompat.check`, which may be saved long after."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..core.files import BadFile, locked, sha256
from ..core.result import Cell, Status
from .graphs import write_copy
from .manifest import is_undecided, manifest_of, objection
from .place import NOT_RUN, Place
from .staging import STAGING, staged_for


class Held:
    """A temporary folder for `Settings.save`, which lasts as long as this object."""

    def __init__(self, given: Iterable[object] = ()) -> None:
        """Of the arguments that the check was `given`, those that are files must stay."""
        self._given = {Path(g).resolve() for g in given if isinstance(g, str | os.PathLike)}
        self.root = Path(tempfile.mkdtemp(prefix="onnxcompat-"))
        weakref.finalize(self, shutil.rmtree, self.root, ignore_errors=True)
        (self.root / STAGING).mkdir()

    def save(self, cells: Sequence[Cell], path: Path) -> None:
        """Raises BadFile if there is nothing to save, once an earlier graph there is dealt with."""
        place = Place(manifest := path.with_suffix(".manifest.json"))
        passed = next((cell for cell in cells if cell.status is Status.PASS), cells[0])
        staged = staged_for(self.root, passed)
        with locked(manifest):
            if why := objection(cells) or staged.refusal or staged.error:
                if all(map(is_undecided, cells)):
                    place.outdate(NOT_RUN)
                elif path.resolve() not in self._given:
                    place.clear(why)
                raise BadFile(f"{path} is not saved: {why}")
            with tempfile.TemporaryDirectory(prefix=STAGING, dir=path.parent) as beside:
                source = self.root / STAGING / staged.folder / "model.onnx"
                files = {f.name: sha256(f) for f in write_copy(source, Path(beside, path.name))}
                place.fill(manifest_of(passed, cells, files), Path(beside))

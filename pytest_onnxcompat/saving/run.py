"""The folder given to `--onnx-save`, over one run."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..core.files import BadFile
from ..core.result import Cell, Status
from ..core.row import Row
from ..core.text import natural_order, plural
from .manifest import is_undecided, manifest_of, objection
from .place import NOT_RUN, Place
from .staging import STAGING, digest, staged_for

_LOCK = "lock"
_UNDECIDED = "a later run selected it, and did not finish checking it"


@dataclass
class Tested:
    """One test with one exporter, opset and transform, on all of its backends."""

    rows: set[str] = field(default_factory=set)
    has_failed: bool = False
    has_ended: bool = True
    was_skipped: bool = True  # on every backend, and perhaps before some of its checks

    def add(self, cells: Sequence[Cell], has_failed: bool, has_ended: bool) -> None:
        """Its result on one backend."""
        self.was_skipped &= not has_failed and any(map(is_undecided, cells))
        self.rows.update(cell.model for cell in cells)
        self.has_failed |= has_failed or any(cell.status.is_red for cell in cells)
        self.has_ended &= has_ended


class SavingRun:
    def __init__(self, root: Path, project: Path | None = None) -> None:
        """`project` is the folder that the tests' ids start from. Raises BadFile."""
        # Projects may share the folder, and the tests of one would seem gone to the other.
        way = project and Path(os.path.relpath(project.resolve(), root.resolve())).as_posix()
        self._project = way and digest(way)[:8]
        self._root, self._staging = root, root / STAGING
        self._lock = FileLock(self._staging / _LOCK, timeout=0)
        self._unselected: Collection[str] = ()  # rows that a replay leaves out of its items
        self.lines: list[str] = []
        self.errors: list[str] = []
        try:
            self._staging.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            self._empty_staging()  # of a run that was killed
        except Timeout:
            raise BadFile(f"another run is saving to {root}") from None
        except OSError as error:
            raise BadFile(f"cannot save to {root}: {error.strerror}") from None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._empty_staging()
            (self._staging / _LOCK).unlink()
            self._staging.rmdir()
        self._lock.release()

    def begin(self, items: Set[str], unselected: Collection[str] = ()) -> None:
        """The rows of these items cease to be current now, should the run never get to its end."""
        self._unselected = unselected
        for document in self._earlier():
            if items & {*document["items"]} and document["row"] not in unselected:
                with self._reporting(document["row"]):
                    self._place(document["row"]).outdate(_UNDECIDED)

    def finish(
        self,
        cells: Sequence[Cell],
        tested: Mapping[str, Tested],
        why_gone: Callable[[Mapping[str, Any]], str | None] = lambda _: None,
    ) -> None:
        """`why_gone` gets the manifest of each earlier row that has no cell in this run."""
        rows: dict[str, list[Cell]] = {}
        for cell in sorted(cells, key=lambda cell: (natural_order(cell.model), cell.backend)):
            rows.setdefault(cell.model, []).append(cell)
        failed = {row for each in tested.values() if each.has_failed for row in each.rows}
        saved = 0
        for row, own in rows.items():
            items = [item for item, each in tested.items() if row in each.rows]
            with self._reporting(row):
                if row not in failed and all(map(is_undecided, own)):
                    self.lines.append(f"not saved: {row}: {objection(own)}")
                    self._place(row).outdate(NOT_RUN)
                elif why := objection(own) or ("its test failed" if row in failed else None):
                    self._withdraw(row, why)
                elif all(tested[item].has_ended for item in items):
                    saved += self._save(row, own, items)
                else:
                    self.lines.append(f"not saved: {row}: the run ended before its test did")
                    self._place(row).outdate(_UNDECIDED)
        ended = {item for item, each in tested.items() if each.has_ended and not each.was_skipped}
        for document in self._earlier():
            if (row := document["row"]) in rows or row in self._unselected:
                continue
            why = None
            if ended.intersection(document["items"]):
                why = "its test did not make this check"
            elif document.get("project") == self._project:
                why = why_gone(document)
            if why:
                with self._reporting(row):
                    self._withdraw(row, why)
        others = [
            document["current"] for document in self._earlier() if document["row"] not in rows
        ]
        line = f"saved {plural(saved, 'row')} in {self._root}"
        line += f", beside {len(others)} of earlier runs" if others else ""
        self.lines.append(line + ("" if all(others) else f" ({others.count(False)} not current)"))

    def _save(self, row: str, cells: Sequence[Cell], items: Collection[str]) -> bool:
        passes = {c.backend: staged_for(self._root, c) for c in cells if c.status is Status.PASS}
        passed = next(cell for cell in cells if cell.backend in passes)
        staged = passes[passed.backend]
        if error := next(filter(None, (each.error for each in passes.values())), None):
            self._place(row).clear("a newer graph passed, but could not be saved")
            raise BadFile(error)
        if staged.refusal:
            self._withdraw(row, staged.refusal)
            return False
        if others := [backend for backend in passes if passes[backend].files != staged.files]:
            which = f"{', '.join(others)} passed another graph"
            self.lines.append(f"{row} is saved as {passed.backend} checked it: {which}")
        alike = [cell for cell in cells if cell.backend not in others]
        project = self._project or (self._place(row).read() or {}).get("project")
        document = manifest_of(passed, alike, staged.files, items) | {"project": project}
        self._place(row).fill(document, self._staging / staged.folder)
        return True

    def _withdraw(self, row: str, why: str) -> None:
        place = self._place(row)
        was_there = place.read()
        place.clear(why)
        self.lines.append(
            f"not saved: {row}: {why}{'. Its earlier graph is removed' * bool(was_there)}"
        )
        if was_there:
            with contextlib.suppress(OSError):
                place.folder.rmdir()  # unless the user has put something there

    @contextlib.contextmanager
    def _reporting(self, row: str) -> Iterator[None]:
        try:
            yield
        except (BadFile, OSError) as error:
            self.errors.append(f"not saved: {row}: {error}")

    def _place(self, row: str) -> Place:
        """Its name depends on no other row, so that it stays the same as the suite grows."""
        words = "-".join(re.findall(r"\w+", Row(row).label, re.ASCII))[:60] or "model"
        return Place(self._root / f"{words}-{digest(row)[:8]}" / "manifest.json")

    def _earlier(self) -> list[dict[str, Any]]:
        found = []
        for manifest in sorted(self._root.glob("*/manifest.json")):
            with contextlib.suppress(BadFile):
                document = Place(manifest).read()
                # Under any other name, it is a copy that the user has made.
                if document and self._place(document["row"]).folder == manifest.parent:
                    found.append(document)
        return found

    def _empty_staging(self) -> None:
        for path in self._staging.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != _LOCK:
                path.unlink()

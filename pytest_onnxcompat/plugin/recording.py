"""`--onnx-record`: which items record, and the folder's upkeep at the run's start and end."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock, Timeout

from ..core.files import BadFile
from ..core.row import Row
from ..core.text import one_line, plural
from ..pipeline.plan import Plan
from ..recordings.index import INDEX, Index, read_index, tidy, write_index
from ..recordings.manifest import Manifest
from ..verdict.markers import narrowed
from .keys import RECORDED
from .scope import Scope

_UNFINISHED = "the pytest run that wrote it did not finish"


def recording_items(
    plans: Mapping[pytest.Item, Plan], installed: Collection[str], known: Collection[str]
) -> dict[pytest.Item, bool]:
    """Choose one item of each test to record it, preferably one that runs here anyway.

    The value says whether that item must run even if its own backend is skipped or missing.
    """
    chosen: dict[tuple[Row, str | None], pytest.Item] = {}

    def is_idle(item: pytest.Item) -> bool:
        return bool(plans[item].skip_reason) or plans[item].variant.backend not in installed

    def is_needed(plan: Plan) -> bool:
        backends = [plan.variant.backend] if plan.has_own_assertions else known
        skip_reasons = (narrowed(plan.markers, name)[2] for name in backends)
        return plan.makes_checks and not all(skip_reasons)

    for item in sorted(plans, key=is_idle):
        if (plan := plans[item]).has_cells:
            # A test with `onnx_backend` can act differently on each backend, so each is recorded.
            backend = plan.variant.backend if plan.has_own_assertions else None
            chosen.setdefault((plan.row, backend), item)
    return {item: is_needed(plans[item]) for item in chosen.values()}


class RecordingRun:
    def __init__(self, root: Path, scope: Scope) -> None:
        self._root, self._scope = root, scope
        self._written: dict[str, list[str]] = {}  # by node id; a later report replaces an earlier
        self._items: set[str] = set()
        self._problems: list[str] = []
        self._lock = FileLock(root / ".onnxcompat.lock", timeout=0)
        self.lines: list[str] = []
        try:
            root.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            scope.config.add_cleanup(self._lock.release)
            self._before = read_index(root / INDEX) if (root / INDEX).exists() else Index()
            write_index(root, replace(self._before, unfinished=_UNFINISHED))
        except Timeout:
            raise pytest.UsageError(f"--onnx-record: another run is writing to {root}") from None
        except (BadFile, OSError) as error:
            raise pytest.UsageError(f"--onnx-record: {one_line(str(error))}") from None

    @property
    def has_rows(self) -> bool:
        return any(self._written.values())

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if text := getattr(report, RECORDED, None):
            item, self._written[report.nodeid], problem = json.loads(text)
            self._items.add(item)
            self._problems += [problem] if problem else []

    def finish(self) -> None:
        """Remove stale rows and write the index. Raises BadFile."""
        scope, root = self._scope, self._root
        written = {name for names in self._written.values() for name in names}
        if lost := sorted(name for name in written if not (root / name).is_dir()):
            self._problems.append(f"{root / lost[0]} is not there: workers must share this disk")
        is_empty = scope.session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED
        is_cut_short = scope.was_stopped or (scope.was_interrupted and not is_empty)
        unfinished = _UNFINISHED if is_cut_short or scope.has_collection_errors else None

        def is_stale(manifest: Manifest | None) -> bool:
            if manifest is None:
                return scope.is_complete
            file = manifest.item.file
            was_run = manifest.item.key in self._items or (
                scope.is_complete and scope.includes(file)
            )
            return was_run or not scope.path_of(file).exists()

        try:
            folders = tidy(root, self._before.folders, written, is_stale)
        except OSError as error:
            raise BadFile(f"cannot tidy {root}: {error}") from None
        whole_files = sorted(filter(scope.includes, scope.files_seen)) if scope.is_complete else []
        unfinished = next(iter(self._problems), unfinished)
        write_index(root, Index(tuple(folders), unfinished, tuple(whole_files)))
        if self._problems:
            raise BadFile(self._problems[0])
        older = len(folders) - len(written)
        self.lines.append(
            f"recorded {plural(len(written), 'row')} in {root}"
            + (f", beside {older} of earlier runs that this one did not select" if older else "")
            + (". It is partial, and cannot be replayed" if unfinished else "")
        )

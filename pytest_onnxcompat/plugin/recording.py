"""`--onnx-record`: which items record, and the folder's upkeep at the run's start and end."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
from filelock import FileLock, Timeout

from ..core.files import BadFile, relative_path
from ..core.row import Row
from ..core.text import one_line, plural, some_of
from ..pipeline.plan import Plan
from ..recordings.index import INDEX, Index, Missed, own_folders, read_index, tidy, write_index
from ..recordings.manifest import Manifest
from ..verdict.markers import narrowed
from .keys import RECORDED
from .markers import skip_marks
from .missed import MissedTests
from .scope import Scope

_STOPPED = "the pytest run that wrote it was stopped"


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

    def rank(item: pytest.Item) -> tuple[int, bool, bool]:
        # A recording notes the release that passed it, and the installed one is the likeliest to.
        return skip_marks(item), is_idle(item), "==" in plans[item].variant.backend

    for item in sorted(plans, key=rank):
        if (plan := plans[item]).has_cells:
            # A test with `onnx_backend` can act differently on each backend, so each is recorded.
            backend = plan.variant.backend if plan.has_own_assertions else None
            chosen.setdefault((plan.row, backend), item)
    return {item: is_needed(plans[item]) for item in chosen.values()}


def with_all_markers(plan: Plan, others: Iterable[Plan]) -> Plan:
    """For the item that records a test. A hook may have marked only some backends' items."""
    alike = [other for other in others if other.row == plan.row]
    if all(other.markers == plan.markers for other in alike):
        return plan
    common = [marker for marker in plan.markers if all(marker in o.markers for o in alike)]
    own = (
        replace(marker, backends=(other.variant.backend,))
        for other in alike
        for marker in other.markers  # the common ones too, where their order decides
        if marker.is_for(other.variant.backend) and not (marker.gap and marker in common)
    )
    return replace(plan, markers=(*own, *common))


class RecordingRun:
    def __init__(self, root: Path, scope: Scope) -> None:
        self._root, self._scope = root, scope
        self._written: dict[str, list[str]] = {}  # by node id; a later report replaces an earlier
        self._items: set[str] = set()
        self._problems: dict[str, str] = {}  # by node id
        self._lock = FileLock(root / ".onnxcompat.lock", timeout=0)
        self.lines: list[str] = []
        try:
            root.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            scope.config.add_cleanup(self._lock.release)
            before = read_index(root / INDEX) if (root / INDEX).exists() else Index()
            self._check_rootdir(before)
        except Timeout:
            raise pytest.UsageError(f"--onnx-record: another run is writing to {root}") from None
        except (BadFile, OSError) as error:
            raise pytest.UsageError(f"--onnx-record: {one_line(str(error))}") from None
        rootdir = relative_path(scope.config.rootpath.resolve(), root.resolve())
        self._index = replace(before, rootdir=rootdir)
        # An earlier release did not list what it missed, so that may be anything.
        is_unlisted = before.unfinished not in (None, _STOPPED) and not before.missed
        earlier = map(Missed, scope.targets) if is_unlisted else before.missed
        self._missed = MissedTests(scope, earlier, self._mark_unfinished)
        scope.config.pluginmanager.register(self._missed)
        self._mark_unfinished()

    @property
    def has_rows(self) -> bool:
        return any(self._written.values())

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if text := getattr(report, RECORDED, None):
            item, self._written[report.nodeid], problem = json.loads(text)
            self._items.add(item)
            if problem:
                self._problems[report.nodeid] = problem

    def finish(self) -> None:
        """Remove stale rows and write the index. Raises BadFile."""
        scope, root = self._scope, self._root
        written = {name: node_id for node_id, names in self._written.items() for name in names}
        for name, node_id in written.items():
            if not (root / name).is_dir():
                self._problems[node_id] = (
                    f"{root / name} is not there: workers must share this disk"
                )
        # For the files outside the rootdir, which `includes` cannot place.
        has_only_folders = all(scope.path_of(target).is_dir() for target in scope.targets)
        seen_in_folders = scope.files_seen if has_only_folders else ()

        def is_stale(manifest: Manifest | None) -> bool:
            if manifest is None:
                return scope.is_complete
            file = manifest.item.file
            is_whole = scope.is_complete and (scope.includes(file) or file in seen_in_folders)
            return manifest.item.key in self._items or is_whole or scope.is_deleted(file)

        try:
            folders = tidy(root, self._index.folders, written, is_stale)
        except OSError as error:
            raise BadFile(f"cannot tidy {root}: {error}") from None
        whole_files = sorted(filter(scope.includes, scope.files_seen)) if scope.is_complete else []
        missed = self._missed.left(self._problems)
        is_empty = scope.session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED
        is_cut_short = scope.was_stopped or (scope.was_interrupted and not is_empty)
        problem = next(iter(self._problems.values()), None)
        unfinished = problem or (_reason(missed) if missed or is_cut_short else None)
        index = Index(tuple(folders), unfinished, tuple(whole_files), tuple(sorted(missed)))
        write_index(root, replace(index, rootdir=self._index.rootdir))
        if problem:
            raise BadFile(problem)
        older, removed = len(folders) - len(written), len({*self._index.folders} - {*folders})
        self.lines.append(
            f"recorded {plural(len(written), 'row')} in {root}"
            + (f", beside {older} of earlier runs that this one did not select" if older else "")
            + (
                f", and removed {plural(removed, 'row')} whose check was not made"
                if removed
                else ""
            )
            + (f". It is partial, and cannot be replayed: {unfinished}" if unfinished else "")
        )

    def _mark_unfinished(self) -> None:
        missed = tuple(sorted(self._missed.so_far))
        try:
            write_index(self._root, replace(self._index, unfinished=_reason(missed), missed=missed))
        except BadFile as error:
            raise pytest.UsageError(f"--onnx-record: {one_line(str(error))}") from None

    def _check_rootdir(self, before: Index) -> None:
        """From another rootdir the same tests have other keys, and the earlier ones seem gone."""
        recorded, here = (
            (self._root / before.rootdir).resolve(),
            self._scope.config.rootpath.resolve(),
        )
        if recorded == here:
            return
        files = {m.item.file for _, m in own_folders(self._root, before.folders) if m}
        files.update(missed.node_id.partition("::")[0] for missed in before.missed)
        # The recording may have been moved since, so only a folder that has its tests counts.
        elsewhere = filter(self._scope.is_deleted, files)
        places = [(recorded, file) for file in files] + list(product(here.parents, elsewhere))
        if other := next((folder for folder, file in places if (folder / file).is_file()), None):
            raise BadFile(
                f"{self._root} was recorded with the rootdir {other}, and this run has {here}, "
                f"which gives the rows other keys: pass --rootdir={other}, or use another folder"
            )


def _reason(missed: Collection[Missed]) -> str:
    names = sorted({each.node_id for each in missed})
    return (
        f"a pytest run did not finish, and {some_of(names)} must still run" if names else _STOPPED
    )

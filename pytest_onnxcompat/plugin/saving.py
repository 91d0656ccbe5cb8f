"""`--onnx-save`: what pytest knows of each test, and its cells do not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from ..core.files import BadFile
from ..core.result import Cell
from ..core.row import Row
from ..core.text import one_line
from ..pipeline.plan import Variant
from ..report.json_report import from_json
from ..saving.run import SavingRun, Tested
from .scope import Scope


class SavingHooks:
    def __init__(self, root: Path, scope: Scope, backends: Callable[[], Sequence[str]]) -> None:
        self._scope, self._backends = scope, backends
        self._items: dict[str, str] = {}  # each selected node id, without its backend
        self._failed: set[str] = set()
        try:
            self.run = SavingRun(root, scope.config.rootpath)
        except BadFile as error:
            raise pytest.UsageError(f"--onnx-save: {one_line(str(error))}") from None
        scope.config.add_cleanup(self.run.close)

    def pytest_runtestloop(self, session: pytest.Session) -> None:  # a usage error comes before it
        self._select(item.nodeid for item in getattr(session, "items", ()))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._select(ids)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._failed.add(report.nodeid)

    def finish(
        self, cells: Sequence[Cell], reported: Mapping[str, str], ended: Collection[str]
    ) -> None:
        """`reported` has the cells of each node id, as JSON. Those in `ended` have run."""
        scope = self._scope
        tested: dict[str, Tested] = defaultdict(Tested)
        for node_id, item in self._items.items():
            own = from_json(reported[node_id]) if node_id in reported else []
            tested[item].add(own, node_id in self._failed, node_id in ended)
        tests = {Row.of(cell).test for cell in cells}

        def why_gone(manifest: Mapping[str, Any]) -> str | None:
            test, file = manifest["test"], Row(manifest["test"]).file
            if any(test.startswith((f"{node}::", f"{node}/")) for node in scope.uncollected):
                return "pytest could not collect its test"
            is_known = file in scope.files_seen or scope.is_deleted(file)
            is_whole = scope.is_complete and is_known and scope.includes(file)
            return "its test is gone" if is_whole and test not in tests else None

        self.run.finish(cells, tested, why_gone)

    def _select(self, node_ids: Iterable[str]) -> None:
        variants = [Variant(backend) for backend in self._backends()]
        for node_id in node_ids:
            self._items[node_id] = min((v.test_of(node_id) for v in variants), key=len)
        self.run.begin(set(self._items.values()))

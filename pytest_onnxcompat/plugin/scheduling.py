"""Under a plain `-n`, a test's backends stay on one xdist worker, so that it exports only once.

This is for speed alone: the results are the same however the items are spread.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pytest
from xdist.scheduler import LoadScheduling, LoadScopeScheduling

from ..plan import Variant


class _ByTest(LoadScopeScheduling):  # type: ignore[misc]
    def __init__(self, config: pytest.Config, log: Any, backends: Sequence[str]) -> None:
        super().__init__(config, log)
        # The longest first, so that `x-ort` is not taken for `ort` with the parameter `x`.
        self._variants = [Variant(name) for name in sorted(backends, key=len, reverse=True)]

    def _split_scope(self, nodeid: str) -> str:
        tests = (variant.test_of(nodeid) for variant in self._variants)
        return next((test for test in tests if test != nodeid), nodeid)

    def remove_node(self, node: Any) -> str | None:
        # The base class would run the item that killed its worker again, until no worker is left.
        for group in self.assigned_work[node].values():
            if crashed := next((item for item, is_done in group.items() if not is_done), None):
                group[crashed] = True
                self._requeue(node)
                return str(crashed)
        result: str | None = super().remove_node(node)
        return result

    def _requeue(self, node: Any) -> None:
        workload = self.assigned_work.pop(node)
        self.workqueue.update(
            {s: group for s, group in workload.items() if not all(group.values())}
        )
        for other in self.assigned_work:
            self._reschedule(other)


class Scheduler:
    """xdist's own, unless the collection turns out to have a test on several backends."""

    def __init__(self, config: pytest.Config, log: Any, backends: Sequence[str]) -> None:
        self._grouping = _ByTest(config, log, backends)
        self._plain = LoadScheduling(config, log)
        self._chosen: Any = None

    def add_node(self, node: Any) -> None:
        for scheduler in [self._chosen] if self._chosen else [self._plain, self._grouping]:
            scheduler.add_node(node)

    def add_node_collection(self, node: Any, collection: Sequence[str]) -> None:
        if self._chosen is None:
            has_groups = len(set(map(self._grouping._split_scope, collection))) < len(collection)
            self._chosen = self._grouping if has_groups else self._plain
        self._chosen.add_node_collection(node, collection)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chosen or self._plain, name)

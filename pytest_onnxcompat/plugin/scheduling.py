"""Under a plain `-n`, a test's backends stay on one xdist worker, so that it exports only once.

This is for speed alone: the results are the same however the items are spread.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pytest
from xdist.scheduler import LoadScheduling, LoadScopeScheduling

from ..pipeline.plan import Variant
from .keys import SETTINGS

# The private parts of xdist's scheduler that `_ByTest` uses.
_RELIED_ON = "_split_scope _reschedule _pending_of assigned_work workqueue registered_collections"


class _ByTest(LoadScopeScheduling):  # type: ignore[misc]
    def __init__(self, config: pytest.Config, log: Any, backends: Sequence[str]) -> None:
        super().__init__(config, log)
        # The longest first, so that `x-ort` is not taken for `ort` with the parameter `x`.
        transforms = [*config.stash[SETTINGS].transforms, None]
        variants = (Variant(name, transform=t) for name in backends for t in transforms)
        self._variants = sorted(variants, key=lambda variant: -len(variant.id))

    def _split_scope(self, nodeid: str) -> str:
        tests = (variant.test_of(nodeid) for variant in self._variants)
        return next((test for test in tests if test != nodeid), nodeid)

    def remove_node(self, node: Any) -> str | None:
        # The base class would run the item that killed its worker again, until no worker is left.
        workload = self.assigned_work.pop(node)
        pending = [(s, item) for s, group in workload.items() for item in group if not group[item]]
        for scope, item in pending[1:]:
            self.workqueue.setdefault(scope, {})[item] = False
        if not pending:
            return None
        for other in self.assigned_work:
            self._reschedule(other)
        return str(pending[0][1])

    def _reschedule(self, node: Any) -> None:
        super()._reschedule(node)
        # A worker holds its last item back until it knows of a next one, or is told to end.
        if node in self.registered_collections and self._pending_of(self.assigned_work[node]) == 1:
            super()._reschedule(node)

    def mark_test_pending(self, item: str) -> None:
        """pytest-rerunfailures asks for this after a crash."""
        self.workqueue.setdefault(self._split_scope(item), {})[item] = False
        for node in self.assigned_work:
            self._reschedule(node)


def make_scheduler(config: pytest.Config, log: Any, backends: Sequence[str]) -> _Scheduler | None:
    plain = LoadScopeScheduling(config, log)
    if missing := [name for name in _RELIED_ON.split() if not hasattr(plain, name)]:
        message = f"this xdist's scheduler has no {missing[0]}, so each backend may export anew"
        config.issue_config_time_warning(pytest.PytestWarning(f"onnxcompat: {message}"), 2)
        return None
    return _Scheduler(config, log, backends)


class _Scheduler:
    """Delegates to `_ByTest` if some test turns out to have several items, else to xdist's own."""

    def __init__(self, config: pytest.Config, log: Any, backends: Sequence[str]) -> None:
        self._grouping = _ByTest(config, log, backends)
        self._plain = LoadScheduling(config, log)
        self._chosen: Any = None

    def add_node(self, node: Any) -> None:
        for scheduler in [self._chosen] if self._chosen else [self._plain, self._grouping]:
            scheduler.add_node(node)

    def add_node_collection(self, node: Any, collection: Sequence[str], *rest: Any) -> None:
        if self._chosen is None:
            has_groups = len(set(map(self._grouping._split_scope, collection))) < len(collection)
            self._chosen = self._grouping if has_groups else self._plain
        self._chosen.add_node_collection(node, collection, *rest)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chosen or self._plain, name)

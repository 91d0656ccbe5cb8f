"""What recording runs set out to do and did not. The recording is partial until that has run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterable

import pytest

from ..recordings.index import Missed
from .scope import Scope


class MissedTests:
    """A run owes all that it was pointed at, and once it has collected, the items that it found."""

    def __init__(self, scope: Scope, earlier: Iterable[Missed], save: Callable[[], None]) -> None:
        self._scope, self._save = scope, save
        self._targets = self._own(scope.targets)
        self._begun: set[str] = set()
        self._ended: set[str] = set()
        self.so_far = {*earlier, *self._targets}

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # so that it sees what the others have left
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        yield
        self._collected(item.nodeid for item in items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Collection[str]) -> None:
        self._collected(ids)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "setup":
            self._begun.add(report.nodeid)
        # The teardown, or the death of an xdist worker, which leaves a row only after the setup.
        elif report.when != "call" and report.nodeid in self._begun:
            self._ended.add(report.nodeid)

    def left(self, unwritten: Collection[str]) -> set[Missed]:
        """At the end of the run. The items in `unwritten` ran, but could not be recorded."""
        scope = self._scope

        def is_made_up_for(missed: Missed) -> bool:
            file = missed.node_id.partition("::")[0]
            # A run that chooses its tests in the same way would have run this one, if it existed.
            is_alike = missed.filters == scope.filters and missed.node_id not in scope.deselected
            is_covered = scope.is_complete or (scope.has_finished and is_alike)
            has_run = missed.node_id in self._ended or (is_covered and scope.includes(file))
            return has_run or scope.is_deleted(file)

        left = {missed for missed in self.so_far if not is_made_up_for(missed)}
        return left | self._own([*unwritten, *scope.uncollected])

    def _collected(self, node_ids: Iterable[str]) -> None:
        self.so_far = (self.so_far - self._targets) | self._own(
            [*node_ids, *self._scope.uncollected]
        )
        self._save()  # now, since a run that is killed does not get to its end

    def _own(self, node_ids: Iterable[str]) -> set[Missed]:
        return {Missed(node_id, self._scope.filters) for node_id in node_ids}

"""How much of the suite a run has seen. Only a run of everything can tell that a test is gone."""

from __future__ import annotations

from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pytest

from ..core.files import relative_path
from ..core.text import plural, some_of
from .keys import DESELECTED, WAS_TERMINATED

_FILTERS = ("keyword", "markexpr", "deselect", "lf", "stepwise", "ignore", "ignore_glob")


class Scope:
    def __init__(self, session: pytest.Session) -> None:
        self.session, self.config = session, session.config
        given = {name: self.config.getoption(name, None) for name in _FILTERS}
        self.filters = " ".join(f"{name}={value}" for name, value in given.items() if value)
        self.deselected: set[str] = set()
        self.uncollected: set[str] = set()  # the node ids of the collection errors
        self.files_seen: set[str] = set()
        self._has_lost_a_worker = self._was_left = False
        self.includes = cache(self._includes)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.uncollected.add(report.nodeid)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.files_seen.add(nodeid.partition("::")[0])

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self._has_lost_a_worker |= bool(error)
        self.deselected.update(getattr(node, "workeroutput", {}).get(DESELECTED, ()))

    def pytest_keyboard_interrupt(self) -> None:
        self._was_left = True  # also by `pytest.exit`, which may give any exit status

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self.deselected.update(item.nodeid for item in items)

    @property
    def was_stopped(self) -> bool:
        """Whether -x or a plugin ended the run. Under xdist that looks like an interruption."""
        most = self.config.getoption("maxfail")
        return bool(self.session.shouldfail or (most and self.session.testsfailed >= most))

    @property
    def was_interrupted(self) -> bool:
        has_ended = self.session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        is_early = self._was_left or not has_ended
        return (is_early and not self.was_stopped) or WAS_TERMINATED in self.config.stash

    @property
    def has_finished(self) -> bool:
        """Whether it ran all that its filters select."""
        is_cut_short = self.was_interrupted or self.was_stopped
        return not (is_cut_short or self._has_lost_a_worker or self.uncollected)

    @property
    def is_complete(self) -> bool:
        return self.has_finished and not (self.filters or self.deselected)

    def why_partial(self, ended: int) -> str | None:
        """Why a report lacks tests that were selected, of which `ended` have run."""
        total = self.session.testscollected
        if self.uncollected:
            return f"pytest could not collect {some_of(sorted(self.uncollected))}"
        progress = f" after {ended} of {plural(total, 'test')}" if total else ""
        if self.was_interrupted and self.session.exitstatus == pytest.ExitCode.INTERRUPTED:
            return f"the run was interrupted{progress}"
        return None if self.has_finished or ended >= total else f"the run was stopped{progress}"

    @cached_property
    def targets(self) -> list[str]:
        """What pytest was pointed at, written as node ids."""
        config = self.config
        is_by_ini = config.args_source is pytest.Config.ArgsSource.TESTPATHS
        start = config.rootpath if is_by_ini else config.invocation_params.dir
        parts = (argument.partition("::") for argument in config.args)
        return [
            relative_path(start / path, config.rootpath) + "".join(rest) for path, *rest in parts
        ]

    @property
    def leaves_rootdir(self) -> bool:
        """The node id of a test outside the rootdir does not say where its file is."""
        return any(target.startswith("..") for target in self.targets)

    def path_of(self, file: str) -> Path:
        return self.config.rootpath / file

    def is_deleted(self, file: str) -> bool:
        return not (self.leaves_rootdir or self.path_of(file).exists())

    def _includes(self, file: str) -> bool:
        """Whether pytest was pointed at this file as a whole, or at a folder with it."""
        places = (self.path_of(target).resolve() for target in self.targets if "::" not in target)
        return any(map(self.path_of(file).resolve().is_relative_to, places))

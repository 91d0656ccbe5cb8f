"""How much of the suite a run has seen. Only a run of everything can tell that a test is gone."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest

from .keys import WAS_FILTERED, WAS_TERMINATED

_FILTERS = ("keyword", "markexpr", "deselect", "lf", "stepwise", "ignore", "ignore_glob")


class Scope:
    def __init__(self, session: pytest.Session) -> None:
        self.session, self.config = session, session.config
        self._is_narrowed = any(self.config.getoption(name, None) for name in _FILTERS)
        self.has_collection_errors = False
        self.files_seen: set[str] = set()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.has_collection_errors |= report.failed

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.files_seen.add(nodeid.partition("::")[0])

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self._is_narrowed |= bool(error) or WAS_FILTERED in getattr(node, "workeroutput", {})

    def pytest_deselected(self) -> None:
        self._is_narrowed = True

    @property
    def was_stopped(self) -> bool:
        """Whether -x or --maxfail ended the run. Under xdist that looks like an interruption."""
        most = self.config.getoption("maxfail")
        return bool(most) and self.session.testsfailed >= most

    @property
    def was_interrupted(self) -> bool:
        has_ended = self.session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        return not (has_ended or self.was_stopped) or WAS_TERMINATED in self.config.stash

    @property
    def is_complete(self) -> bool:
        is_cut_short = self.was_interrupted or self.was_stopped
        return not (is_cut_short or self._is_narrowed or self.has_collection_errors)

    def path_of(self, file: str) -> Path:
        return self.config.rootpath / file

    def includes(self, file: str) -> bool:
        """Whether pytest was pointed at this file as a whole, or at a folder with it."""
        config = self.config
        is_by_ini = config.args_source is pytest.Config.ArgsSource.TESTPATHS
        start = config.rootpath if is_by_ini else config.invocation_params.dir
        places = [(start / argument).resolve() for argument in config.args if "::" not in argument]
        return any(self.path_of(file).resolve().is_relative_to(place) for place in places)

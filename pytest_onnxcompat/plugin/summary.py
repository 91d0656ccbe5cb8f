"""At the end of a run, in the process that the user started: matrix, reports and exit status."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import pytest

from ..core.files import BadFile
from ..core.result import Cell, Status
from ..core.text import one_line
from ..report.account import account
from ..report.formats import (
    append_step_summary,
    clear_report_paths,
    reports_for_bisect,
    write_report,
)
from ..report.json_report import from_json
from ..report.merge import gathered, has_no_backend
from ..report.remarks import unmet_requirements
from ..report.terminal import terminal_lines, wrapped
from ..verdict.upkeep import check_not_overwritten
from .baseline import BaselineRun
from .keys import CELLS, CELLS_IF_CRASHED, SETTINGS
from .scope import Scope

_COLOURS = {Status.PASS: "green", Status.RAN: "green", Status.FAIL: "red", Status.FIXED: "red"}
_NOT_RUNNING = (
    "collectonly",
    "setuponly",
    "setupplan",
    "showfixtures",
    "show_fixtures_per_test",
    "cacheshow",
)


class Summary:
    def __init__(self, session: pytest.Session) -> None:
        self._config = config = session.config
        self._settings = config.stash[SETTINGS]
        self._runs_tests = not any(config.getoption(name, False) for name in _NOT_RUNNING)
        # By node id. A later report of an item, from its teardown or a rerun, replaces the earlier.
        self._reported: dict[str, str] = {}
        self._if_crashed: dict[str, str] = {}
        self._cells: list[Cell] = []
        self._remarks: list[str] = []
        self._errors: list[str] = []
        self._baseline, self._recording, scope = None, None, Scope(session)
        config.pluginmanager.register(scope)
        if self._settings.baseline:
            self._baseline = BaselineRun(self._settings.baseline, scope)
            config.pluginmanager.register(self._baseline)
        if self._runs_tests:
            try:
                check_not_overwritten(self._settings.baseline, self._settings.reports)
                clear_report_paths(self._settings.reports)
            except BadFile as error:
                raise pytest.UsageError(f"--onnx-report: {error}") from None
        if self._runs_tests and self._settings.record:
            from .recording import RecordingRun

            self._recording = RecordingRun(self._settings.record, scope)
            config.pluginmanager.register(self._recording)

    def add(self, report: pytest.TestReport) -> None:
        if cells := getattr(report, CELLS, None):
            self._reported[report.nodeid] = cells
        if cells := getattr(report, CELLS_IF_CRASHED, None):
            self._if_crashed[report.nodeid] = cells
        if report.when == "teardown":
            self._if_crashed.pop(report.nodeid, None)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        if cells := self._if_crashed.pop(crashitem, None):
            setattr(report, CELLS, cells)
            [cell] = from_json(cells)
            if cell.status is Status.GAP:
                report.outcome, report.wasxfail = "skipped", one_line("; ".join(cell.reasons))
            else:
                report.longrepr = f"{account(cell)}\n{report.longrepr}"

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._runs_tests or session.exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        reported = (cell for text in self._reported.values() for cell in from_json(text))
        self._cells = cells = gathered(reported)
        was_green = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        self._errors += unmet_requirements(cells, self._settings.required)
        status = pytest.ExitCode.TESTS_FAILED
        if has_no_backend(cells) and not (self._recording and self._recording.has_rows):
            status = status if self._errors else pytest.ExitCode.USAGE_ERROR
            self._errors.append("no selected backend is available, so nothing was checked")
        reports = [*self._settings.reports, *reports_for_bisect()]
        writers: list[Callable[[], None]] = [partial(write_report, path, cells) for path in reports]
        if self._baseline:
            writers.append(partial(self._baseline.finish, cells))
        if self._recording:
            writers.append(self._recording.finish)
        for write in writers:  # if one file cannot be written, the others still are
            try:
                write()
            except BadFile as error:
                self._errors.append(str(error))
        self._remarks += append_step_summary(cells)
        if self._errors and was_green:
            session.exitstatus = status

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        remarks = [line for run in (self._baseline, self._recording) if run for line in run.lines]
        if not self._cells and not self._errors and not remarks:
            return
        writer = self._config.get_terminal_writer()
        terminalreporter.write_sep("=", "onnx compatibility")

        def paint(text: str, status: Status) -> str:
            return writer.markup(text, **{_COLOURS.get(status, "yellow"): True})

        verbose = self._config.get_verbosity() > 0
        lines = list(terminal_lines(self._cells, writer.fullwidth, verbose=verbose, paint=paint))
        for remark in [*remarks, *self._remarks]:
            lines += wrapped(remark, writer.fullwidth)
        lines += self._baseline.commands if self._baseline else []  # unwrapped, to be copied
        for line in lines:
            terminalreporter.write_line(line)
        for error in self._errors:
            for line in wrapped(f"ERROR: {error}", writer.fullwidth):
                terminalreporter.write_line(line, red=True, bold=True)

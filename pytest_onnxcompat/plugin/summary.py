"""At the end of a run, in the process that the user started: matrix, reports and exit status."""

from __future__ import annotations

import contextlib
import copy
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial

import pytest

from ..core.files import BadFile
from ..core.result import Cell, Status, worst
from ..core.text import one_line
from ..report.account import accounts
from ..report.formats import (
    append_step_summary,
    clear_report_paths,
    reports_for_bisect,
    write_report,
)
from ..report.json_report import from_json
from ..report.junit import PARTIAL, properties
from ..report.merge import gathered, has_no_backend
from ..report.remarks import unmet_requirements
from ..report.terminal import terminal_lines, wrapped
from ..verdict.upkeep import check_not_overwritten
from .baseline import BaselineRun
from .keys import CELLS, CELLS_IF_CRASHED, CELLS_SO_FAR, SETTINGS
from .scope import Scope

_COLOURS = {Status.PASS: "green", Status.RAN: "green", Status.FAIL: "red", Status.FIXED: "red"}
# The drafts of a larger matrix than this get only a twentieth of the run's time.
_FEW_CELLS, _DRAFT_PAUSE = 100, 20
_NOT_RUNNING = (
    "collectonly",
    "setuponly",
    "setupplan",
    "showfixtures",
    "show_fixtures_per_test",
    "cacheshow",
)


class Summary:
    def __init__(
        self, session: pytest.Session, ended: Collection[str], backends: Callable[[], Sequence[str]]
    ) -> None:
        self._config = config = session.config
        self._ended = ended  # the tests that have run
        self._settings = config.stash[SETTINGS]
        self._runs_tests = not any(config.getoption(name, False) for name in _NOT_RUNNING)
        # By node id. A later report of an item, from its teardown or a rerun, replaces the earlier.
        self._reported: dict[str, str] = {}
        self._if_crashed: dict[str, str] = {}
        self._sent_ahead: dict[str, pytest.TestReport] = {}  # of failures that pytest has not shown
        self._next_draft = 0.0
        self._cells: list[Cell] = []
        self._partial: str | None = None
        self._remarks: list[str] = []
        self._errors: list[str] = []
        self._baseline, self._recording, scope = None, None, Scope(session)
        self._scope = scope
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
        self._saving = None
        if self._runs_tests and self._settings.save:
            from .saving import SavingHooks

            self._saving = SavingHooks(self._settings.save, scope, backends)
            config.pluginmanager.register(self._saving)

    def add(self, report: pytest.TestReport) -> None:
        if cells := getattr(report, CELLS, None):
            self._reported[report.nodeid] = cells
            self._sent_ahead.pop(report.nodeid, None)
        if cells := getattr(report, CELLS_SO_FAR, None):
            self._reported[report.nodeid], self._sent_ahead[report.nodeid] = cells, report
            self._write_drafts()
        if cells := getattr(report, CELLS_IF_CRASHED, None):
            self._if_crashed[report.nodeid] = cells
        if report.when == "teardown":
            self._if_crashed.pop(report.nodeid, None)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        text = self._if_crashed.pop(crashitem, None)
        if text := self._reported[crashitem] if crashitem in self._sent_ahead else text:
            setattr(report, CELLS, text)
            cell = worst(cells := from_json(text))
            if cell.status is Status.GAP:
                report.outcome, report.wasxfail = "skipped", one_line("; ".join(cell.reasons))
            else:
                report.longrepr = f"{accounts(cells)}\n{report.longrepr}"

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._runs_tests or session.exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        self._cells = cells = self._gathered()
        self._partial = why = self._scope.why_partial(len(self._ended))
        was_green = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        self._errors += unmet_requirements(cells, self._settings.required)
        status = pytest.ExitCode.TESTS_FAILED
        if has_no_backend(cells) and not (self._recording and self._recording.has_rows):
            status = status if self._errors else pytest.ExitCode.USAGE_ERROR
            self._errors.append("no selected backend is available, so nothing was checked")
        reports = [*self._settings.reports, *reports_for_bisect()]
        writers: list[Callable[[], None]] = [partial(write_report, p, cells, why) for p in reports]
        if self._baseline:
            writers.append(partial(self._baseline.finish, cells))
        if self._recording:
            writers.append(self._recording.finish)
        for write in writers:  # if one file cannot be written, the others still are
            try:
                write()
            except BadFile as error:
                self._errors.append(str(error))
        if self._saving:
            self._saving.finish(cells, self._reported, self._ended)
            self._remarks += self._saving.run.lines
            self._errors += self._saving.run.errors
        self._remarks += append_step_summary(cells, why)
        if self._errors and was_green:
            session.exitstatus = status
        self._tell_pytest()

    def _gathered(self) -> list[Cell]:
        return gathered(cell for text in self._reported.values() for cell in from_json(text))

    def _write_drafts(self) -> None:
        """For a run that is killed during a diagnosis, as pytest-timeout's thread does it."""
        if self._settings.reports and (started := time.monotonic()) >= self._next_draft:
            cells = self._gathered()
            for path in self._settings.reports:
                with contextlib.suppress(BadFile):  # the end of the run says so
                    write_report(path, cells, "the run had not ended when it was written")
            spent = time.monotonic() - started
            self._next_draft = started + _DRAFT_PAUSE * spent if len(cells) > _FEW_CELLS else 0

    def _tell_pytest(self) -> None:
        """Its own summary, its JUnit report and --lf know nothing of an interrupted test."""
        for early in [*self._sent_ahead.values()]:
            cells = from_json(vars(early).pop(CELLS_SO_FAR))
            call, teardown = copy.copy(early), copy.copy(early)
            call.when, call.outcome, call.longrepr = "call", "failed", accounts(cells)
            teardown.when, teardown.user_properties = "teardown", [*properties(cells)]
            for report in (call, teardown):
                self._config.hook.pytest_runtest_logreport(report=report)
        for plugin in self._config.pluginmanager.get_plugins() if self._partial else ():
            if hasattr(plugin, "add_global_property"):  # the JUnit writer has no name to ask by
                plugin.add_global_property(PARTIAL, self._partial)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        remarks = [line for run in (self._baseline, self._recording) if run for line in run.lines]
        if not (self._cells or self._errors or remarks or self._saving):
            return
        writer = self._config.get_terminal_writer()
        terminalreporter.write_sep("=", "onnx compatibility")

        def paint(text: str, status: Status) -> str:
            return writer.markup(text, **{_COLOURS.get(status, "yellow"): True})

        verbose = self._config.get_verbosity() > 0
        cells, width = self._cells, writer.fullwidth
        lines = [*terminal_lines(cells, width, partial=self._partial, verbose=verbose, paint=paint)]
        for remark in [*remarks, *self._remarks]:
            lines += wrapped(remark, writer.fullwidth)
        lines += self._baseline.commands if self._baseline else []  # unwrapped, to be copied
        for line in lines:
            terminalreporter.write_line(line)
        for error in self._errors:
            for line in wrapped(f"ERROR: {error}", writer.fullwidth):
                terminalreporter.write_line(line, red=True, bold=True)

"""At the end of a run, in the process that the user started: matrix, reports and exit status."""

from __future__ import annotations

import pytest

from ..report.account import account
from ..report.files import BadFile
from ..report.formats import check_report_path, write_report
from ..report.json_report import from_json
from ..report.remarks import unmet_requirements
from ..report.terminal import terminal_lines, wrapped
from ..result import Cell, Status, worst
from .keys import CELLS, CELLS_IF_CRASHED, SETTINGS

_COLOURS = {
    Status.PASS: "green",
    Status.RAN: "green",
    Status.FAIL: "red",
    Status.FIXED: "red",
}
_NOT_RUNNING = (
    "collectonly",
    "setuponly",
    "setupplan",
    "showfixtures",
    "show_fixtures_per_test",
    "cacheshow",
)


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._settings = config.stash[SETTINGS]
        self._runs_tests = not any(config.getoption(name, False) for name in _NOT_RUNNING)
        # By node id. A later report of an item, from its teardown or a rerun, replaces the earlier.
        self._reported: dict[str, str] = {}
        self._if_crashed: dict[str, str] = {}
        self._cells: list[Cell] = []
        self._errors: list[str] = []
        if self._runs_tests:
            self._prepare_reports()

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
                report.outcome, report.wasxfail = "skipped", "; ".join(cell.reasons)
            else:
                report.longrepr = f"{account(cell)}\n{report.longrepr}"

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._runs_tests or session.exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        self._cells = cells = self._gather()
        was_green = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        self._errors += unmet_requirements(cells, self._settings.required)
        status = pytest.ExitCode.TESTS_FAILED
        lacking = {cell.backend for cell in cells if cell.lacks_backend}
        if cells and all(cell.backend in lacking and not cell.runtime for cell in cells):
            status = status if self._errors else pytest.ExitCode.USAGE_ERROR
            self._errors.append("no selected backend is available, so nothing was checked")
        for path in self._settings.reports:
            try:
                write_report(path, cells)
            except BadFile as error:
                self._errors.append(str(error))
        if self._errors and was_green:
            session.exitstatus = status

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._cells and not self._errors:
            return
        writer = self._config.get_terminal_writer()
        terminalreporter.write_sep("=", "onnx compatibility")
        for line in terminal_lines(
            self._cells,
            writer.fullwidth,
            verbose=self._config.get_verbosity() > 0,
            paint=lambda text, status: writer.markup(
                text, **{_COLOURS.get(status, "yellow"): True}
            ),
        ):
            terminalreporter.write_line(line)
        for error in self._errors:
            for line in wrapped(f"ERROR: {error}", writer.fullwidth):
                terminalreporter.write_line(line, red=True, bold=True)

    def _gather(self) -> list[Cell]:
        # A check that fixes its exporter or opset is made by several items, but is one cell.
        alike: dict[tuple[str, str], list[Cell]] = {}
        for cells in self._reported.values():
            for cell in from_json(cells):
                alike.setdefault((cell.model, cell.backend), []).append(cell)
        return [worst(cells) for cells in alike.values()]

    def _prepare_reports(self) -> None:
        try:
            for path in self._settings.reports:
                check_report_path(path)
        except BadFile as error:
            raise pytest.UsageError(f"--onnx-report: {error}") from None
        # Should this process crash, no earlier run's report may be taken for its own.
        for path in self._settings.reports:
            path.resolve().unlink(missing_ok=True)

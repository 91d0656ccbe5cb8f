"""The baseline's part in a run: reading it, and at the end comparing with it or rewriting it."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from ..core.files import BadFile, check_writable
from ..core.result import Cell
from ..core.row import Row
from ..core.text import one_line
from ..verdict import upkeep
from ..verdict.baseline import Baseline, Key, baseline_text, parse_baseline
from .keys import BASELINE_TEXT, ENDING, SETTINGS
from .scope import Scope

_UPDATE = "--onnx-baseline-update"


def load_baseline(config: pytest.Config) -> Baseline:
    """An xdist worker gets the baseline from the controller, whose disk it may not share."""
    settings = config.stash[SETTINGS]
    if settings.baseline and hasattr(config, "workerinput"):
        return parse_baseline(json.loads(config.workerinput[BASELINE_TEXT]), settings.baseline)
    try:
        return upkeep.load(settings.baseline, settings.updates_baseline, _UPDATE)
    except BadFile as error:
        raise pytest.UsageError(one_line(str(error))) from None


class BaselineRun:
    def __init__(self, path: Path, scope: Scope) -> None:
        self._path, self._scope = path, scope
        self._is_updating = scope.config.stash[SETTINGS].updates_baseline
        self._baseline = load_baseline(scope.config)
        self._finished: dict[str, bool] = {}  # by test: whether all its items ran to their end
        self.lines: list[str] = []
        self.commands: list[str] = []
        if self._is_updating:
            try:
                check_writable(path)
            except BadFile as error:
                raise pytest.UsageError(f"--onnx-baseline: {error}") from None

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[BASELINE_TEXT] = baseline_text(self._baseline)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if ending := getattr(report, ENDING, None):
            test, has_finished = json.loads(ending)
            self._finished[test] = has_finished and self._finished.get(test, True)

    def finish(self, cells: Sequence[Cell]) -> None:
        scope = self._scope
        gone = self._gone(cells) if scope.is_complete else []
        without_file = {key for key in gone if not scope.path_of(_file_of(key)).exists()}
        rewrite = self._path if self._is_updating and not scope.was_interrupted else None
        self.lines += upkeep.conclude(self._baseline, cells, gone, rewrite, _UPDATE, without_file)
        # `python -m pytest` also finds the modules of the current folder, which `pytest` does not.
        is_module = Path(sys.argv[0]).name == "__main__.py"
        program = ["python", "-m", "pytest"] if is_module else ["pytest"]
        command = [*program, *map(str, scope.config.invocation_params.args)]
        if not self._is_updating:
            self.commands += upkeep.bisections(self._baseline, cells, command)
        if self._is_updating and not rewrite:
            self.lines.append("the run did not finish, so the baseline is unchanged")

    def _gone(self, cells: Sequence[Cell]) -> list[Key]:
        # Node ids are relative to pytest's root folder. If the baseline lies outside it and matches
        # no cell, it may be from another root, and then all its tests would only seem to be gone.
        is_in_root = self._path.resolve().is_relative_to(self._scope.config.rootpath.resolve())
        if not is_in_root and not any(map(self._baseline.entry_for, cells)):
            return []
        finished = {test for test, has_finished in self._finished.items() if has_finished}
        absent = upkeep.absent(self._baseline, cells, finished)
        return [key for key in absent if self._was_collected(_file_of(key))]

    def _was_collected(self, file: str) -> bool:
        scope = self._scope
        # A file that exists but gave no test may have been ignored by a conftest, and is not gone.
        return scope.includes(file) and (
            file in scope.files_seen or not scope.path_of(file).exists()
        )


def _file_of(key: Key) -> str:
    return Row.from_key(key[0]).file

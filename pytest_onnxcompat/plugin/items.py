"""The hooks around each of our items: seeding, skipping, and from cells to pytest's outcomes."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from ..backends.base import Backend
from ..cache.disk import EngineCache
from ..core.attribution import fault_of
from ..core.machine import gc_frozen, gc_paused, threads_per_worker
from ..core.progress import ticking
from ..core.result import CannotGoOn, Cell, CheckFailed, StageError, Status, mistake, worst
from ..core.text import one_line, printable
from ..pipeline.plan import Plan
from ..pipeline.resources import Resources
from ..report.account import accounts
from ..report.json_report import to_json
from ..report.junit import properties
from .baseline import load_baseline
from .keys import (
    CELLS,
    CELLS_IF_CRASHED,
    CELLS_SO_FAR,
    DESELECTED,
    ENDING,
    ITEM,
    LAST_CLEANUP,
    LISTENER,
    RECORDED,
    SETTINGS,
)
from .markers import has_more, skip_marks
from .options import cache_folder

if TYPE_CHECKING:
    from ..pipeline.item import Item

_CLEANUP = pytest.StashKey[contextlib.ExitStack]()
_OUR_OUTCOME = pytest.StashKey[BaseException]()
_TOO_LATE = (
    "an onnx_ marker was added while the test ran, which is too late for it to take effect. "
    "Put it on the test, or add it in pytest_collection_modifyitems"
)
_Wrapper = Generator[None, Any, Any]


class ItemHooks:
    def __init__(
        self,
        config: pytest.Config,
        plans: Mapping[pytest.Item, Plan],
        backends: Mapping[str, Backend],
        transforms: Mapping[str, Callable[..., None]],
        exporters: Mapping[str, Callable[..., object]],
    ) -> None:
        self._config = config
        self._plans = plans
        self._resources = Resources(
            config.stash[SETTINGS],
            backends,
            load_baseline(config),
            EngineCache(folder) if (folder := cache_folder(config)) else None,
            transforms,
            exporters,
        )
        self._installed = {name for name, backend in backends.items() if backend.is_installed()}
        self._fixtures = {name for item in plans for name in getattr(item, "fixturenames", ())}
        self._left: dict[str, list[pytest.Item]] = {}  # by test, its items that have not ended
        self._to_launch: set[str] = set()
        self._has_begun = False
        self._has_torch_models = "torch" in sys.modules  # which the tests' own files have imported
        self._recorded: dict[pytest.Item, Plan] = {}  # their plans, as a replay needs them
        self._must_run: set[pytest.Item] = set()  # to be recorded, though their backend is skipped
        config.add_cleanup(self._resources.close)
        # pytest captures stderr during a test, but not now. xdist's workers have the user's too.
        self._stderr = os.fdopen(os.dup(2), "w", errors="backslashreplace")
        config.add_cleanup(self._stderr.close)
        self._progress = contextlib.ExitStack()
        config.add_cleanup(self._progress.close)  # an interrupted test has no teardown

    def pytest_deselected(self, items: Iterable[pytest.Item]) -> None:
        output = getattr(self._config, "workeroutput", {})
        output.setdefault(DESELECTED, []).extend(item.nodeid for item in items)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        selected = {item: self._plans[item] for item in session.items if item in self._plans}
        plans = selected.values()
        for item, plan in selected.items():
            self._left.setdefault(plan.test, []).append(item)
        self._resources.exports.alone = {test for test, own in self._left.items() if len(own) == 1}
        used = {plan.variant.backend for plan in plans if plan.has_cells and not plan.skip_reason}
        self._to_launch = used & self._installed
        if self._resources.settings.record and not self._config.getoption("setuponly", False):
            from .recording import recording_items, with_all_markers

            known = self._resources.pool.workers
            recording = recording_items(selected, self._installed, known)
            self._must_run = {item for item, must_run in recording.items() if must_run}
            for item in recording:
                others = (selected[other] for other in self._left[selected[item].test])
                self._recorded[item] = with_all_markers(selected[item], others)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> _Wrapper:
        __tracebackhide__ = True
        is_first, self._has_begun = not self._has_begun, True
        if item not in self._plans:
            return (yield)
        plan = self._plans[item]
        cleanup = item.stash[_CLEANUP] = contextlib.ExitStack()
        # A line begins with its break, as pytest's own cursor stands behind its last dot.
        self._progress.enter_context(ticking(item.nodeid, self._stderr, "\n{} "))
        cleanup.callback(self._progress.close)
        while self._to_launch:  # workers start up while torch is imported and the model exported
            self._resources.pool.workers[self._to_launch.pop()].launch()
        with warnings.catch_warnings(action="ignore"), gc_paused():  # torch warns on import
            from ..model.eager.runs import threads_at_most
            from ..pipeline.item import Item
            from ..pipeline.recorder import Recorder

            if self._has_torch_models:  # their first check would import these, with more delay
                import_module("torch._dynamo")
                import_module("..pipeline.requests", __package__)
            if is_first:  # no fixture exists yet, so what is alive now lasts as long as the run
                self._config.stash[LAST_CLEANUP].enter_context(gc_frozen())
        recorder = None
        if (root := self._resources.settings.record) and item in self._recorded:
            recorder = Recorder(root, self._recorded[item], self._resources)
        later = list(self._later_backends(item))
        item.stash[ITEM] = Item(plan, self._resources.for_test(plan.markers), recorder, later)
        item.stash[ITEM].cells.on_change = partial(_send_ahead, item)
        cleanup.callback(self._release, item)
        cleanup.enter_context(self._seeded(plan.test))
        cleanup.enter_context(threads_at_most(threads_per_worker()))
        with _keeping_failure(item), _concluding(item, is_last_phase=False):
            return (yield)

    # This runs after pytest's own skip marks, but before any fixture is set up.
    @pytest.hookimpl(specname="pytest_runtest_setup")
    def pytest_runtest_setup_skip(self, item: pytest.Item) -> None:
        plan = self._plans.get(item)
        if plan is None or not plan.has_cells:
            return
        cells = item.stash[ITEM].cells
        if item not in self._must_run and (skip := cells.early_skip()):
            cells.add(skip)
        _raise_outcome(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> _Wrapper:
        __tracebackhide__ = True
        # A fixture that tests share is seeded by its own name, not by the test that first asks for
        # it. Otherwise a model's weights would depend on the order of the tests.
        if fixturedef.scope == "function" or fixturedef.argname not in self._fixtures:
            return (yield)
        with self._seeded(fixturedef.argname):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> _Wrapper:
        __tracebackhide__ = True
        if item not in self._plans:
            return (yield)
        with _keeping_failure(item), _concluding(item, is_last_phase=True):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> _Wrapper:
        __tracebackhide__ = True
        with item.stash.get(_CLEANUP, contextlib.ExitStack()):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> _Wrapper:
        report: pytest.TestReport = yield
        ours = item.stash.get(ITEM, None)
        # On CI, pytest's short summary prints all the lines of an exception as they are.
        if ours and (crash := getattr(report.longrepr, "reprcrash", None)):
            crash.message = printable(crash.message)
        if ours is None or not ours.plan.has_cells:
            return report
        error = call.excinfo.value if call.excinfo else None
        if error is not None and error is item.stash.get(_OUR_OUTCOME, None):
            if isinstance(report.longrepr, tuple):  # a skip: point at the test, not at this file
                line = item.location[1] or 0
                report.longrepr = (str(item.path), line + 1, report.longrepr[2])
        elif isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
            ours.cells.add_skip(error.msg or "skipped")
            if ours.recorder:
                ours.recorder.skipped = error.msg or "skipped"
        elif error is not None and not isinstance(error, CheckFailed):
            ours.cells.add_error(error)
        if call.when == "setup" and report.passed and hasattr(item.config, "workerinput"):
            setattr(report, CELLS_IF_CRASHED, to_json([ours.cells.if_crashed()], indent=None))
            if ours.recorder:
                _attach(report, ours, ours.recorder.begin())
        if ours.cells.all:
            setattr(report, CELLS, to_json(ours.cells.all, indent=None))
        # These go on the report. On the item they would pile up over reruns.
        report.user_properties.extend(properties(ours.cells.all))
        if call.when == "teardown":
            if not any(cell.lacks_backend for cell in ours.cells.all):
                setattr(report, ENDING, json.dumps([ours.plan.test, ours.has_finished]))
            if ours.recorder:
                _attach(report, ours, ours.recorder.finish(ours.cells, ours.has_finished))
            del item.stash[ITEM]
        return report

    def _seeded(self, name: str) -> contextlib.AbstractContextManager[None]:
        with warnings.catch_warnings(action="ignore"):
            from ..core.seeds import derive_seed
            from ..pipeline.seeding import seeded_test

            return seeded_test(derive_seed(self._resources.settings.seed, name))

    def _later_backends(self, item: pytest.Item) -> Iterator[str]:
        """Those that will get the same graphs. Another plugin may have marked one to be skipped."""
        own = self._plans[item]
        for other in self._left.get(own.test, ()):
            plan = self._plans[other]
            is_alike = plan.row == own.row and skip_marks(other) == skip_marks(item)
            if other is not item and is_alike and not plan.skip_reason:
                yield plan.variant.backend

    def _release(self, item: pytest.Item) -> None:
        item.stash[ITEM].close()
        plan = self._plans[item]
        left = self._left[plan.test] = [i for i in self._left.get(plan.test, ()) if i is not item]
        if not left:
            self._resources.pool.drop_head_starts()
            self._resources.exports.release(plan.test)


def _attach(report: pytest.TestReport, ours: Item, folders: list[str]) -> None:
    problem = ours.recorder and ours.recorder.problem
    setattr(report, RECORDED, json.dumps([ours.plan.row.key, folders, problem]))


def _send_ahead(item: pytest.Item, cells: list[Cell]) -> None:
    """pytest makes no report of a test that is interrupted, or whose process dies."""
    if any(cell.status.is_red for cell in cells):
        # xdist carries nothing but reports. No reporter shows one of a setup that went well.
        report = pytest.TestReport(item.nodeid, item.location, {}, "passed", None, "setup")
        setattr(report, CELLS_SO_FAR, to_json(cells, indent=None))
        listener = item.config.pluginmanager.get_plugin(LISTENER) or item.ihook
        listener.pytest_runtest_logreport(report=report)


@contextlib.contextmanager
def _keeping_failure(item: pytest.Item) -> Iterator[None]:
    """pytest-timeout fails a test from outside. A failure that was found by then says more."""
    __tracebackhide__ = True
    try:
        yield
    except pytest.fail.Exception as error:
        cells = item.stash[ITEM].cells
        if not (cell := cells.unfinished):
            raise
        cells.own_faults.append(fault_of(error))  # a recording lacks the test's later checks
        cells.add(replace(cell, notes=(*cell.notes, str(error))))
        _raise_outcome(item, error)


@contextlib.contextmanager
def _concluding(item: pytest.Item, *, is_last_phase: bool) -> Iterator[None]:
    """Give the item the outcome of its worst cell. The test's own exceptions pass through."""
    __tracebackhide__ = True
    ours: Item = item.stash[ITEM]
    caught: BaseException | None = None
    try:
        yield
        if has_more(item, ours.plan):
            raise mistake(_TOO_LATE)
    except CheckFailed as error:
        caught = error
    except (StageError, CannotGoOn) as error:
        caught = error
        if ours.plan.has_cells:
            ours.conclude(error)
    except (pytest.skip.Exception, pytest.xfail.Exception):
        if not any(cell.status.is_red for cell in ours.cells.all):
            raise
    else:
        if not is_last_phase:
            return
        if ours.plan.has_cells:
            ours.conclude()
    if isinstance(caught, StageError) and not ours.plan.has_cells:
        fault = caught.faults[0]
        advice = f"\nguess: {fault.hint}" if fault.hint else ""
        text = printable(f"at stage {fault.stage}: {caught}{advice}")
        _raise(item, pytest.fail.Exception(text, pytrace=False), caught)
    _raise_outcome(item, caught)


def _raise_outcome(item: pytest.Item, caught: BaseException | None = None) -> None:
    __tracebackhide__ = True
    cells = item.stash[ITEM].cells.all
    status = worst(cells).status if cells else Status.PASS
    decisive = [cell for cell in cells if cell.status is status]
    if status.is_red:
        _raise(item, pytest.fail.Exception(accounts(cells), pytrace=False), caught)
    elif status is Status.GAP:
        reasons = (reason for cell in decisive for reason in cell.reasons)
        _raise(item, pytest.xfail.Exception(_joined(reasons)), caught)
    elif status in (Status.BUILT, Status.SKIP):
        _raise(item, pytest.skip.Exception(_joined(cell.message for cell in decisive)), caught)


def _raise(item: pytest.Item, outcome: BaseException, caught: BaseException | None) -> NoReturn:
    __tracebackhide__ = True
    item.stash[_OUR_OUTCOME] = outcome
    # The original traceback is kept, so that --pdb stops in the test.
    raise outcome.with_traceback(caught.__traceback__ if caught else None) from None


def _joined(texts: Iterable[str]) -> str:
    return one_line("; ".join(dict.fromkeys(texts)))

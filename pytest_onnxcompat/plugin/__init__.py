"""The pytest plugin. Every pytest run loads this module, so it imports the rest on demand."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

from . import hookspec, options
from .fixtures import (  # noqa: F401 (pytest finds fixtures by their presence here)
    _onnx_variant,
    onnx_backend,
    onnx_compat,
    onnx_export,
)
from .keys import (
    CELLS,
    CELLS_IF_CRASHED,
    CELLS_SO_FAR,
    FIXTURES,
    LAST_CLEANUP,
    LISTENER,
    SETTINGS,
    VARIANT,
    WORKER_PID,
)
from .termination import take_sigterm

if TYPE_CHECKING:
    from .collection import Collection
    from .summary import Summary

_COLLECTION: pytest.StashKey[Collection] = pytest.StashKey()


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspec)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    for marker in options.MARKERS:
        config.addinivalue_line("markers", marker)
    config.stash[SETTINGS] = options.read_settings(config)
    config.stash[LAST_CLEANUP] = cleanup = ExitStack()
    config.add_cleanup(cleanup.close)  # pytest runs cleanups in reverse order


@pytest.hookimpl(tryfirst=True)  # before xdist starts its workers
def pytest_sessionstart(session: pytest.Session) -> None:
    if not hasattr(session.config, "workerinput"):
        session.config.pluginmanager.register(_SummaryLoader(session), LISTENER)


# As a wrapper it adds the backend as the last parameter, so a test's backends run back to back.
@pytest.hookimpl(wrapper=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None, object, object]:
    result = yield
    if VARIANT in metafunc.fixturenames:
        variants = _collection(metafunc.config).variants("onnx_compat" in metafunc.fixturenames)
        metafunc.parametrize(VARIANT, variants, ids=[v.id for v in variants], indirect=True)
    return result


# This begins before -k and -m, so that a bad marker is reported even on a deselected test.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, object, object]:
    ours = [item for item in items if _is_ours(item)]
    if ours or any(map(config.getoption, ("onnx_backends", "onnx_require", "onnx_exporters"))):
        _collection(config).plan_items(ours)
    result = yield
    if ours:
        _collection(config).read_added_markers()
    return result


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(map(_is_ours, session.items)):
        take_sigterm(session)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> None:
    config = session.config
    if hasattr(config, "workerinput") or config.getoption("collectonly"):
        return
    # xdist's controller has no items to look at, and so goes by the names alone.
    may_pin = any("==" in name for name in config.stash[SETTINGS].backends)
    may_pin |= bool(config.hook.pytest_onnx_backends.get_hookimpls())  # which may pin its own
    is_controller = config.pluginmanager.has_plugin("dsession")
    if may_pin and (is_controller or any(map(_is_ours, session.items))):
        _collection(config).install_releases()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config: pytest.Config, log: object) -> object:
    backends = config.stash[SETTINGS].backends
    rows = len(backends) * max(len(config.stash[SETTINGS].transforms), 1)
    if config.getoption("dist") != "load" or (rows < 2 and "all" not in backends):
        return None
    from .scheduling import make_scheduler

    return make_scheduler(config, log, _collection(config).selected())


def _is_ours(item: pytest.Item) -> bool:
    return not FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))


def _collection(config: pytest.Config) -> Collection:
    if _COLLECTION not in config.stash:
        from .collection import Collection

        config.stash[_COLLECTION] = Collection(config)
    return config.stash[_COLLECTION]


class _SummaryLoader:
    """Imports the summary when the first cell arrives, or at once if an option needs it."""

    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._summary: Summary | None = None
        self._ended: set[str] = set()  # node ids, also those from before the summary was needed
        settings = session.config.stash[SETTINGS]
        files = settings.reports, settings.baseline, settings.record, settings.save
        if any(files) or settings.required:
            self._load()
            take_sigterm(session)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when not in ("setup", "call"):  # the teardown, or the death of an xdist worker
            self._ended.add(report.nodeid)
        if self._summary or vars(report).keys() & {CELLS, CELLS_IF_CRASHED, CELLS_SO_FAR}:
            self._load().add(report)
        if hasattr(report, WORKER_PID):  # the first sign, on xdist's controller, that we are in use
            take_sigterm(self._session, report)

    def _load(self) -> Summary:
        if self._summary is None:
            from .summary import Summary

            config = self._session.config
            self._summary = Summary(
                self._session, self._ended, lambda: _collection(config).selected()
            )
            config.pluginmanager.register(self._summary, "onnxcompat-summary")
        return self._summary

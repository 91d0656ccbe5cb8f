"""Makes SIGTERM interrupt a pytest run as Ctrl-C does, so that reports are still written."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Generator
from typing import Any

import pytest

from ..core.termination import handle_sigterm
from .keys import LAST_CLEANUP, WAS_TERMINATED, WORKER_PID

_NAME = "onnxcompat-termination"
_REASON = "terminated by SIGTERM"


def take_sigterm(session: pytest.Session, report: pytest.TestReport | None = None) -> None:
    """Handle the signal until the run ends, and pass it on to the xdist worker behind `report`."""
    plugins, cleanup = session.config.pluginmanager, session.config.stash[LAST_CLEANUP]
    termination = plugins.get_plugin(_NAME) or _Termination(session)
    assert isinstance(termination, _Termination)
    if not plugins.has_plugin(_NAME) and handle_sigterm(termination.interrupt, cleanup):
        plugins.register(termination, _NAME)
    if report:
        termination.add_worker(report)


class _Termination:
    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._is_finishing = False
        self._worker_pids: dict[Any, int] = {}  # by xdist's node

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if hasattr(item.config, "workerinput"):
            setattr(report, WORKER_PID, os.getpid())
        return report

    def add_worker(self, report: pytest.TestReport) -> None:
        node, pid = getattr(report, "node", None), getattr(report, WORKER_PID, None)
        # A remote worker's pid would name some other process on this machine.
        if node and pid and node.gateway.spec.popen and not node.gateway.spec.via:
            self._worker_pids[node] = pid

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._worker_pids.pop(node, None)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, object, object]:
        self._is_finishing = True
        return (yield)

    def interrupt(self) -> None:
        session = self._session
        session.config.stash[WAS_TERMINATED] = True
        session.exitstatus = pytest.ExitCode.INTERRUPTED
        session.shouldstop = _REASON  # in case a test swallows the exception
        # Left alone, xdist would wait for busy workers, and then kill them without any cleanup.
        for pid in self._worker_pids.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        if not self._is_finishing:
            raise KeyboardInterrupt(_REASON)

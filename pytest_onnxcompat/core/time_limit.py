"""A time limit for work that has to run in this process, such as an export."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator

_SOONEST = 1e-3  # a timer of zero would be switched off
_LATEST = 1e8  # some systems refuse more


class TimeIsUp(BaseException):
    """Not an Exception, which torch would answer by trying another way to export."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise TimeIsUp. It takes a signal, so there is no limit on Windows or in other threads."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield
        return
    seconds = min(max(seconds, _SOONEST), _LATEST)
    # There is one timer for all, and pytest-timeout uses it too. The earlier limit gets it.
    outer, interval = signal.getitimer(signal.ITIMER_REAL)
    if 0 < outer <= seconds:
        yield
        return
    started, handler = time.monotonic(), signal.signal(signal.SIGALRM, _interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds, seconds)  # repeats, in case it is caught
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        if outer:
            left = outer - (time.monotonic() - started)
            signal.setitimer(signal.ITIMER_REAL, max(left, _SOONEST), interval)


def _interrupt(*_: object) -> None:
    raise TimeIsUp

"""CI ends a job with SIGTERM, which by default kills a process before it can clean up."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial


def handle_sigterm(interrupt: Callable[[], None], until: ExitStack) -> bool:
    """Have SIGTERM call `interrupt`. Returns False if other code handles or ignores the signal."""
    is_free = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if not is_free or threading.current_thread() is not threading.main_thread():
        return False
    signal.signal(signal.SIGTERM, partial(_call_once, [interrupt]))
    until.callback(_restore_default)
    if sys.platform != "win32":  # a DataLoader ends its forked workers with this signal
        os.register_at_fork(after_in_child=_restore_default)
    return True


def _call_once(pending: list[Callable[[], None]], *_: object) -> None:
    # The signal often comes twice, to the process and to its group. The cleanup must go on.
    if pending:
        pending.pop()()


def _restore_default() -> None:
    if getattr(signal.getsignal(signal.SIGTERM), "func", None) is _call_once:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

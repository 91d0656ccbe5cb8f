"""A line now and then, for work that takes long.

A thread writes the lines, since an export or a build is one call that may take minutes. The work
only says what it is doing, which costs nothing.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TextIO

from .text import one_line

EVERY_ON_A_TERMINAL, EVERY_IN_A_LOG = 8.0, 30.0  # seconds


@dataclass
class _Work:
    about: str
    started: float = field(default_factory=time.monotonic)
    doing: list[str] = field(default_factory=lambda: [""])  # from the general to the particular

    def __str__(self) -> str:
        parts = (*filter(None, self.doing), f"{time.monotonic() - self.started:.0f} s so far")
        return one_line(f"{self.about}: {', '.join(parts)}")


_WORK = ContextVar[_Work | None]("work", default=None)  # each thread has its own


def show_progress(line: str) -> None:
    """One line at once, for something that is known to be slow."""
    print(one_line(line), file=sys.stderr)


@contextlib.contextmanager
def ticking(about: str, stream: TextIO | None = None, form: str = "{}\n") -> Iterator[None]:
    """Write lines about this work. Within other work, it takes over the lines of that."""
    __tracebackhide__ = True
    if work := _WORK.get():
        before, work.about, work.started = (work.about, work.started), about, time.monotonic()
        try:
            with doing(""):
                yield
        finally:
            work.about, work.started = before
        return
    token, ended = _WORK.set(work := _Work(about)), threading.Event()
    arguments = (work, stream or sys.stderr, form, ended, threading.get_ident())
    ticker = threading.Thread(target=_tick, args=arguments, name="onnxcompat-progress", daemon=True)
    try:
        ticker.start()
        yield
    finally:
        ended.set()
        _WORK.reset(token)
        ticker.join()


@contextlib.contextmanager
def doing(what: str) -> Iterator[None]:
    __tracebackhide__ = True
    activities = (_WORK.get() or _Work("")).doing
    activities.extend([what, ""])
    try:
        yield
    finally:
        del activities[-2:]


def got_to(point: str) -> None:
    """How far the present activity is. This holds until the next point, or until that ends."""
    if work := _WORK.get():
        work.doing[-1] = point


def _tick(work: _Work, stream: TextIO, form: str, ended: threading.Event, worker: int) -> None:
    with contextlib.suppress(OSError, ValueError):  # a stream that was closed takes no more
        while not ended.wait(EVERY_ON_A_TERMINAL if stream.isatty() else EVERY_IN_A_LOG):
            if not _is_in_debugger(worker):
                stream.write(form.format(work))
                stream.flush()


def _is_in_debugger(thread: int) -> bool:
    frames = traceback.walk_stack(sys._current_frames()[thread])
    return any(frame.f_globals.get("__name__") in ("bdb", "pdb") for frame, _ in frames)

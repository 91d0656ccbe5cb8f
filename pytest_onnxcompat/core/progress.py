"""A line now and then, for work that takes long."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

from .text import one_line

_EVERY = 5  # seconds


def show_progress(line: str) -> None:
    """For the command and the function `check`. Under pytest, the terminal reporter shows it."""
    print(one_line(line), file=sys.stderr)


class Progress:
    def __init__(self, report: Callable[[str], None] = lambda _: None, about: str = "") -> None:
        self._report, self._about = report, about
        self._next = time.monotonic() + _EVERY

    def show(self, doing: str) -> None:
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + _EVERY
            self._report(f"{self._about}: {doing}")

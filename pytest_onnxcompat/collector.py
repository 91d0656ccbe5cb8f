"""Keeping Python's cycle collector out of the way."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For importing torch and for exporting, which make objects by the million.

    Left on, the collector walks all of torch again and again, for a quarter of the time. And what
    an export leaves behind is still young afterwards, so its hold on the weights ends at once.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

"""Running other programs, such as pip or the command of `bisect`, so that nothing outlives them."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

_GRACE_SECONDS = 5  # between SIGTERM and SIGKILL, in which to clean up


@contextlib.contextmanager
def running(
    command: Sequence[str], environment: Mapping[str, str], output: IO[str] | int
) -> Iterator[subprocess.Popen[str]]:
    """However the block ends, the command ends with it, and so does all that it has started."""
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            _end_group(process)


def _end_group(process: subprocess.Popen[str]) -> None:
    if sys.platform == "win32":
        process.kill()
        return
    deadline = time.monotonic() + _GRACE_SECONDS
    with contextlib.suppress(ProcessLookupError, PermissionError):  # the group is empty
        os.killpg(process.pid, signal.SIGTERM)
        try:
            while time.monotonic() < deadline:
                time.sleep(0.02)
                process.poll()  # or it would stay in the group as a zombie
                os.killpg(process.pid, 0)
        finally:  # also on a second Ctrl-C
            os.killpg(process.pid, signal.SIGKILL)

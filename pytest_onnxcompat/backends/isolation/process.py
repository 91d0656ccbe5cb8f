"""One worker process, seen from its parent."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ...core.exhaustion import FILE_TOO_LARGE, NO_MEMORY, exhaustion
from . import wire
from .child import GREETING, Reply

# The worker takes this package from where the parent has it, and none of the packages beside it:
# a pinned worker must find only those of its own environment.
_BOOT = """
import sys
if sys.version_info < (3, 11):
    sys.exit("a worker needs Python 3.11 or newer, and this is " + sys.version.split()[0])
sys.path[:] = filter(None, sys.path)
from importlib.util import module_from_spec, spec_from_file_location
spec = spec_from_file_location("pytest_onnxcompat", sys.argv[1])
sys.modules[spec.name] = module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
from pytest_onnxcompat.backends.isolation.child import main
main(int(sys.argv[2]))
"""
# Signals that come from the system, and never from a runtime's own bug.
_SHORTAGES: dict[int, str] = {}
if sys.platform != "win32":
    _SHORTAGES[signal.SIGXFSZ] = FILE_TOO_LARGE
    _SHORTAGES[signal.SIGKILL] = f"probably {NO_MEMORY}"


class ProcessDied(Exception):
    def __init__(self, code: int) -> None:
        super().__init__(_describe_exit(code))
        self.shortage = _SHORTAGES.get(-code)


class Process:
    def __init__(self, python: Sequence[str], environment: Mapping[str, str]) -> None:
        self._python = python
        # Talking happens on a thread, so that the caller can give up on it. That thread also
        # spawns the child: Linux kills the child when the spawning thread ends, not the process.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="onnxcompat")
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        # A runtime that is killed cannot remove its own temporary files.
        self._scratch = tempfile.mkdtemp(prefix="onnxcompat-")
        try:
            spawning = self._thread.submit(self._spawn, {**environment, "TMPDIR": self._scratch})
            self._child = spawning.result()
        except BaseException:
            self._log.close()
            shutil.rmtree(self._scratch, ignore_errors=True)
            raise
        self._thread.submit(self._await_greeting)

    def request(self, method: str, *arguments: Any) -> Future[Reply]:
        return self._thread.submit(self._exchange, method, arguments)

    @property
    def has_ended(self) -> bool:
        return self._child.poll() is not None

    def log_size(self) -> int:
        return os.fstat(self._log.fileno()).st_size

    def log_since(self, offset: int, most: int = 1 << 20) -> str:
        self._log.seek(max(offset, self.log_size() - most))
        return self._log.read(most).decode(errors="replace")

    def log_shortage(self) -> str | None:
        """A shortage, such as a full disk, that kept a dying runtime from writing to its log."""
        try:
            self._log.write(b"\n" * 4096)  # a whole block; the first write may still fit in part
            self._log.write(b"\n")
        except OSError as error:
            return exhaustion(error)
        return None

    def interrupt(self) -> None:
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)  # with any compiler that it started
        self._child.kill()

    def kill(self) -> None:
        self.interrupt()
        self._child.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._thread.shutdown(cancel_futures=True)
        for stream in (self._child.stdin, self._child.stdout, self._log):
            with contextlib.suppress(OSError):
                assert stream is not None
                stream.close()

    def _spawn(self, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        package = str(Path(__file__).parents[2] / "__init__.py")
        return subprocess.Popen(
            [*self._python, "-u", "-c", _BOOT, package, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            start_new_session=True,  # Ctrl-C is for pytest, which then stops its workers
        )

    def _await_greeting(self) -> None:
        assert self._child.stdout is not None
        while self._child.stdout.readline() not in (GREETING, b""):
            pass

    def _exchange(self, method: str, arguments: tuple[Any, ...]) -> Any:
        assert self._child.stdin is not None
        assert self._child.stdout is not None
        try:
            wire.dump((method, arguments), self._child.stdin)
            self._child.stdin.flush()
            return pickle.load(self._child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise ProcessDied(self._child.wait()) from None


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    try:
        return f"was killed by {signal.Signals(-code).name} ({signal.strsignal(-code)})"
    except ValueError:
        return f"was killed by signal {-code}"

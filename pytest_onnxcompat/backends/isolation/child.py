"""The inside of a worker process: takes requests from its parent, and calls the backend."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import importlib.util
import io
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...cache.disk import EngineCache
from ...core.exhaustion import machine_fault
from ...core.machine import gc_paused, own_share
from ...core.result import BackendUnavailable, Cause, Fault, Latency, Runtime, Stage, TensorInfo
from ...core.stopwatch import latency_of, sample
from ...core.text import describe_error, excerpt, gist_of
from ..base import Backend, BrokenInstallation, Feed, Placement, Refusal
from ..builtin import BuiltinBackend, is_pinned
from ..gpu import NoGpu, claim_gpu
from ..trial import square, square_model
from . import wire

GREETING = b"onnxcompat worker ready\n"  # whatever came before it was printed by Python's start-up
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Reply:
    value: Any  # or a Trouble
    warnings: Sequence[str]


@dataclass(frozen=True)
class Trouble:
    """An exception as plain data, since a runtime's own would not unpickle in the parent."""

    fault: Fault  # with a placeholder for its stage, which the parent fills in
    is_unavailable: bool = False
    spoils_process: bool = False

    @staticmethod
    def of(error: BaseException) -> Trouble:
        is_in_words = isinstance(error, BackendUnavailable | BrokenInstallation | Refusal)
        message = excerpt(str(error)) if is_in_words else describe_error(error)
        if not isinstance(error, BackendUnavailable) and (lack := machine_fault(error, Stage.LOAD)):
            return Trouble(lack, spoils_process=True)
        is_about_model = not isinstance(error, BrokenInstallation | ImportError)
        fault = Fault(Stage.LOAD, Cause.ERROR, message, is_about_model=is_about_model)
        if isinstance(error, Refusal):
            fault = replace(fault, operator=error.operator, node=error.node, about=error.about)
            fault = replace(fault, hint=error.hint, gist=gist_of(message, fault.operators))
            return Trouble(fault, spoils_process=error.spoils_process)
        fault = replace(fault, gist=gist_of(message))
        return Trouble(fault, isinstance(error, BackendUnavailable))


class _Server:
    """Each public method is a request."""

    backend: Backend
    runtime: Runtime

    def __init__(self) -> None:
        self.models: dict[int, Any] = {}
        self.warnings: list[str] = []  # for the next reply, since nobody reads a healthy run's log

    def start(self, pickled: bytes, module_files: Mapping[str, str], path: list[str]) -> Runtime:
        with gc_paused():
            self.backend = _as_installed(restore_backend(pickled, module_files, path))
            index, workers = own_share()
            if workers > 1 and self.backend._takes_any_gpu:
                with contextlib.suppress(NoGpu):
                    claim_gpu(index)
            self.runtime = self.backend.start()
            if isinstance(self.backend, BuiltinBackend):  # a user's own may lack even this operator
                self._prove()
        gc.freeze()  # what has been imported stays for good, and need never be walked
        return self.runtime

    def trial(self, model: bytes) -> None:
        square(self.backend, model, not self.runtime.cannot_run)

    def load(self, handle: int, path: Path, cache: EngineCache | None) -> Sequence[TensorInfo]:
        backend = self.backend
        cache = cache and replace(cache, warn=self.warnings.append)
        self.models[handle] = backend._load_with_cache(path, cache) if cache else backend.load(path)
        return self.backend._parsed_types(self.models[handle])

    def compile(self, handle: int, feeds: Sequence[Feed]) -> None:
        self.models[handle] = self.backend.compile(self.models[handle], feeds)

    def run(self, handle: int, feed: Feed) -> list[Any]:
        import numpy as np

        outputs = self.backend.run(self.models[handle], feed)
        if isinstance(outputs, Mapping | np.ndarray) or outputs is None:
            raise BrokenInstallation(
                f"{type(self.backend).__name__}.run() must return a list of arrays in the order "
                f"of the graph's outputs, not {type(outputs).__name__}"
            )
        return [np.asarray(output) for output in outputs]

    def placement(self, handle: int) -> Placement:
        return self.backend._placement(self.models[handle])

    def transform(self, job: bytes) -> Any:
        """Work on a graph that needs no backend, only a process that may be lost."""
        return pickle.loads(job)()

    def time(self, handle: int, feed: Feed) -> Latency:
        """From arrays to arrays, so the device has finished whenever the clock is read."""
        return latency_of(sample(lambda: self.run(handle, feed)))

    def release(self, handle: int) -> None:
        self.models.pop(handle, None)

    def _prove(self) -> None:
        """A missing library or an unsupported GPU may only show once there is a graph."""
        try:
            self.trial(square_model())
        except (BackendUnavailable, BrokenInstallation):
            raise
        except Exception as error:
            is_refusal = isinstance(error, Refusal)
            if getattr(error, "about", None) != "provider":  # which may well take other nodes
                reason = str(error) if is_refusal else describe_error(error)
                raise BrokenInstallation(f"even a graph of one node fails: {reason}") from error


def _as_installed(backend: Backend) -> Backend:
    """In a pinned worker, the release that was asked for is the installed one."""
    if isinstance(backend, BuiltinBackend) and is_pinned(backend):
        backend = backend._unpinned()
        if not backend.is_installed():
            raise BrokenInstallation(f"{sys.executable} has no {backend._modules[0]}")
    return backend


def restore_backend(pickled: bytes, module_files: Mapping[str, str], path: list[str]) -> Backend:
    sys.path[:] = path or sys.path
    backend: Backend = _BackendUnpickler(pickled, module_files).load()
    return backend


class _BackendUnpickler(pickle.Unpickler):
    """Finds classes in files that pytest imported under a name of its own, such as conftest.py."""

    def __init__(self, pickled: bytes, module_files: Mapping[str, str]) -> None:
        super().__init__(io.BytesIO(pickled))
        self.module_files = module_files

    def find_class(self, module: str, name: str) -> Any:
        file = self.module_files.get(module)
        if file and module not in sys.modules and _file_of(module) != file:
            spec = importlib.util.spec_from_file_location(module, file)
            assert spec is not None
            assert spec.loader is not None
            sys.modules[module] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[module])
        if module in sys.modules and "." not in name:
            return getattr(sys.modules[module], name)
        return super().find_class(module, name)


def _file_of(module: str) -> str | None:
    try:
        spec = importlib.util.find_spec(module)
    except ImportError:
        return None
    return spec.origin if spec else None


def _die_with(parent: int) -> None:
    """End when the parent does. On Linux the kernel sees to it, even if a runtime holds the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        return

    def watch() -> None:
        if sys.platform == "win32":  # where a process keeps its dead parent's id
            kernel = ctypes.windll.kernel32
            kernel.WaitForSingleObject(kernel.OpenProcess(0x100000, False, parent), -1)
        else:
            while os.getppid() == parent:
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _pickled(reply: Reply) -> list[bytes]:
    """The pickle in pieces, so that the memory of large arrays is sent without being copied."""
    pieces: list[bytes] = []
    wire.dump(reply, SimpleNamespace(write=pieces.append))
    return pieces


def main(parent: int) -> None:
    _die_with(parent)
    # The pipes move to descriptors of their own, so that what a runtime prints goes to the log.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable(all_threads=False)
    replies.write(b"\n" + GREETING)
    replies.flush()
    server = _Server()
    while requests.peek(1):
        method, arguments = pickle.load(requests)
        try:
            wire.require_all_read()
            reply = _pickled(Reply(getattr(server, method)(*arguments), server.warnings))
        except BaseException as error:
            with contextlib.suppress(OSError):  # the log's disk may be what is full
                traceback.print_exc()
            reply = _pickled(Reply(Trouble.of(error), server.warnings))
        server.warnings.clear()
        del arguments  # before the parent makes room for the outputs
        replies.writelines(reply)
        replies.flush()
        del reply

"""A backend kept in a process of its own, which is replaced after a crash or a time-out."""

from __future__ import annotations

import contextlib
import io
import itertools
import re
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from ...cache.disk import EngineCache, show_warning
from ...core.exhaustion import NO_GPU_MEMORY, NO_MEMORY, exhausted, exhaustion_in, machine_fault
from ...core.machine import worker_environment
from ...core.result import (
    BackendUnavailable,
    Cause,
    Fault,
    Latency,
    Party,
    Runtime,
    Stage,
    StageError,
    TensorInfo,
)
from ...core.stopwatch import longest_sampling
from ...core.text import describe_error, excerpt, gist_of, one_line
from ...releases.folders import CannotInstall
from ..base import Array, Backend, Feed, Placement
from ..builtin import interpreter_for, is_our_own, is_pinned
from . import wire
from .child import Reply, Trouble
from .process import Process, ProcessDied

_START_TIMEOUT = 300  # importing a runtime is not one of the stages that the user's limit is for
_PYTHON_STACK = re.compile(r"^(Fatal Python error|Stack \(most recent).*", re.DOTALL | re.MULTILINE)


class Worker:
    def __init__(
        self,
        backend: Backend,
        timeout: float,
        cache: EngineCache | None = None,
        name: str = "",
        dashes: str = "--onnx-",
    ) -> None:
        self.name = name
        self.cache = cache
        self.backend = backend
        self.options: Mapping[str, Any] = {}  # those of its backend that a test has set
        self.timeout = timeout
        self._dashes = dashes  # as in `Settings`
        self.log = ""  # what the runtime printed during the last request
        self.warnings: list[str] = []  # that nobody has been shown yet
        self._environment = worker_environment()  # as it is now, before any test changes it
        self._process: Process | None = None
        self._starting: Future[Reply] | None = None
        self._runtime: Runtime | None = None
        self._start_error: Exception | None = None
        self.ahead: Session | None = None  # one that was begun before its turn
        self._borrower: threading.Thread | None = None

    def variant(self, name: str, backend: Backend, options: Mapping[str, Any]) -> Worker:
        worker = Worker(backend, self.timeout, self.cache, name, self._dashes)
        worker.options, worker._environment = options, self._environment
        return worker

    def launch(self, report: Callable[[str], None] = lambda _: None) -> None:
        """Start the process in the background, if need be after installing its release."""
        if self._process is None and not self.backend.is_installed():
            self._start_error = BackendUnavailable(f"not installed; {self.backend.install_hint}")
        if self._process is None and self._start_error is None:
            pickled, module_files = pickle_backend(self.backend)
            # The user's own packages must not reach a pinned worker, not even by PYTHONPATH.
            options, path = (["-E"], []) if is_pinned(self.backend) else ([], list(sys.path))
            try:
                self._process = Process(
                    [interpreter_for(self.backend, report), *options], self._environment
                )
            except Exception as error:
                fault = machine_fault(error, Stage.LOAD)
                if not fault and not isinstance(error, CannotInstall | OSError):
                    raise
                unstarted = Fault(Stage.LOAD, Cause.ERROR, str(error), is_about_model=False)
                self._start_error = StageError(fault or unstarted)
                return
            self._starting = self._process.request("start", pickled, module_files, path)

    def runtime(self) -> Runtime:
        """Raises BackendUnavailable or StageError if the backend cannot start."""
        if self._runtime is None:
            self.ready_process()
        assert self._runtime is not None
        return self._runtime

    def ready_process(self) -> Process:
        self.take_back()
        if self._process and not self._starting and self._process.has_ended:
            self.stop()  # it died while idle, which is no fault of the next model
        self.launch()
        if self._starting:
            starting, self._starting = self._starting, None
            try:
                runtime = self._await(Stage.LOAD, starting, _START_TIMEOUT, 0)
                self._runtime = (
                    replace(runtime, is_pinned=True) if is_pinned(self.backend) else runtime
                )
            except BackendUnavailable as reason:
                self._start_error = reason
            except StageError as error:
                cause, about = error.faults[0].cause, error.faults[0].about
                preface = "" if about == Party.MACHINE else "the backend could not start: "
                message = f"{preface}{error}"
                self._start_error = StageError(
                    Fault(Stage.LOAD, cause, message, about=about, is_about_model=False)
                )
        if self._start_error:
            self.stop()
            raise self._start_error.with_traceback(None)
        assert self._process is not None
        return self._process

    def call(self, stage: Stage, timeout: float, *arguments: Any, method: str = "") -> Any:
        process = self.ready_process()
        offset = process.log_size()
        pending = process.request(method or stage.value, *arguments)
        return self._await(stage, pending, timeout, offset)

    def release(self, process: Process | None, handle: int) -> None:
        if process is not None and process is self._process:
            process.request("release", handle)

    def lend(self, session: Session, work: Callable[[], None]) -> None:
        """A thread has the worker for this work. Any other request waits until that is done."""
        self.ahead = session
        self._borrower = threading.Thread(target=work, name="onnxcompat-ahead", daemon=True)
        self._borrower.start()

    def take_back(self) -> None:
        if self.is_lent:
            assert self._borrower is not None
            self._borrower.join()

    def drop_ahead(self) -> None:
        """Its turn has not come, and will not."""
        if self.is_lent:
            self.stop()
        session, self.ahead = self.ahead, None
        if session:
            session.close()

    @property
    def is_lent(self) -> bool:
        thread = self._borrower
        return bool(thread and thread.is_alive() and thread is not threading.current_thread())

    def stop(self) -> None:
        if self.is_lent:
            before = self._start_error
            self.retire()  # so that the thread starts no other process
            self.take_back()
            self._start_error = before
        process, self._process, self._starting = self._process, None, None
        if process:
            process.kill()

    def retire(self) -> None:
        """Stop the worker for good. Safe to call while another thread is waiting for it."""
        self._start_error = BackendUnavailable("the run was interrupted")
        if process := self._process:
            process.interrupt()

    def _await(self, stage: Stage, pending: Future[Reply], timeout: float, log_offset: int) -> Any:
        assert self._process is not None
        try:
            try:
                reply = pending.result(timeout)
            finally:
                self.log = self._process.log_since(log_offset)
        except TimeoutError:
            hint = f"if it is merely slow, raise {self._dashes}timeout"
            message = f"the runtime gave no answer within {timeout:g} s, and was stopped"
            raise self._lost(stage, Cause.TIMEOUT, message, hint) from None
        except ProcessDied as death:
            last_words = excerpt(_PYTHON_STACK.sub("", self.log), lines=3, from_end=True)
            shortage = death.shortage or exhaustion_in(last_words) or self._process.log_shortage()
            crash = self._lost(stage, Cause.CRASH, f"the runtime's process {death}")
            if shortage:
                raise StageError(exhausted(stage, shortage, str(crash))) from None
            raise crash from None
        except MemoryError as error:  # in this process, while it pickled or unpickled
            self.stop()
            raise StageError(exhausted(stage, NO_MEMORY, describe_error(error))) from None
        except BaseException:  # an interruption: the reply would be taken for the next request's
            self.stop()
            raise
        self.warnings += reply.warnings
        if not isinstance(trouble := reply.value, Trouble):
            return reply.value
        if trouble.spoils_process:
            self.stop()
        if trouble.is_unavailable:
            raise BackendUnavailable(trouble.fault.message)
        # TensorRT's bindings only print the error of a callback, such as one that allocates.
        is_unexplained = stage is Stage.RUN and not trouble.fault.party
        if is_unexplained and exhaustion_in(self.log) == NO_GPU_MEMORY:
            raise StageError(exhausted(stage, NO_GPU_MEMORY, trouble.fault.message))
        raise StageError(replace(trouble.fault, stage=stage))

    def _lost(self, stage: Stage, cause: Cause, what: str, hint: str | None = None) -> StageError:
        self.stop()
        own_words = excerpt(_PYTHON_STACK.sub("", self.log), lines=8, width=200, from_end=True)
        message = f"{what}; its log ends:\n{own_words}" if own_words else what
        return StageError(Fault(stage, cause, message, hint=hint, gist=gist_of(what)))


class Session:
    """One graph on one worker. After the worker was replaced, the graph is loaded again."""

    _handles = itertools.count()

    def __init__(
        self,
        worker: Worker,
        path: Path,
        timeout: Callable[[], float] | None = None,
        *,
        cached: bool = True,
    ) -> None:
        self._cache = worker.cache if cached else None
        self._timeout = timeout or (lambda: worker.timeout)
        self.worker = worker
        self.log = ""  # what the runtime printed about this graph
        self.seconds_ahead: Mapping[str, float] = {}  # by stage, of work before its turn
        self.path = path.absolute()
        self._handle = next(self._handles)
        self._process: Process | None = None
        self._feeds: Sequence[Feed] = ()
        self._copies = contextlib.ExitStack()

    def load(self) -> Sequence[TensorInfo]:
        self._process = self.worker.ready_process()
        path = self.path
        # Our own backends only read the file, which other rows share, or which is the user's.
        if not is_our_own(self.worker.backend):
            from ...graph.writing import private_copy  # which imports onnx

            self._copies.close()
            path = self._copies.enter_context(private_copy(path))
        parsed: Sequence[TensorInfo] = self._call(Stage.LOAD, path, self._cache)
        return parsed

    def compile(self, feeds: Sequence[Feed]) -> None:
        if type(self.worker.backend).compile is Backend.compile:
            feeds = ()  # the default `compile` ignores them, and they may be large to send
        self._feeds = feeds
        try:
            self._call(Stage.COMPILE, feeds)
        except StageError as error:
            if self._cache is None or error.faults[0].party is not Party.MACHINE:
                raise
            # The cache may be all that needs the disk, so try without it. The child cannot just
            # warn, because LLVM ends its process when it cannot write.
            cache, self._cache = self._cache, None
            self.load()
            self._call(Stage.COMPILE, feeds)
            self.worker.cache = None
            self.worker.warnings.append(cache.complaint(str(error).partition("\n")[0]))

    def run(self, feed: Feed) -> list[Array]:
        self._revive()
        outputs: list[Array] = self._call(Stage.RUN, feed)
        return outputs

    def placement(self) -> Placement:
        found: Placement = self.worker.call(
            Stage.LOAD, self._timeout(), self._handle, method="placement"
        )
        return found

    def time(self, feed: Feed) -> Latency:
        self._revive()
        timeout = longest_sampling(self._timeout())
        latency: Latency = self.worker.call(Stage.RUN, timeout, self._handle, feed, method="time")
        return latency

    def close(self) -> None:
        self.worker.release(self._process, self._handle)
        self._process = None
        self._copies.close()
        for text in map(one_line, dict.fromkeys(self.worker.warnings)):
            show_warning(text)
        self.worker.warnings.clear()

    def _revive(self) -> None:
        if self._process is not self.worker.ready_process():
            self.load()
            self.compile(self._feeds)

    def _call(self, stage: Stage, *arguments: Any) -> Any:
        try:
            return self.worker.call(stage, self._timeout(), self._handle, *arguments)
        finally:
            self.log += self.worker.log

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def pickle_backend(backend: Backend) -> tuple[bytes, dict[str, str]]:
    """The pickle, and the file of each module that it refers to."""
    module_files = {}

    class Pickler(wire.Pickler):
        def reducer_override(self, value: Any) -> Any:
            with contextlib.suppress(AttributeError, KeyError):
                module_files[value.__module__] = sys.modules[value.__module__].__file__
            return super().reducer_override(value)

    pickled = io.BytesIO()
    Pickler(pickled, wire.PROTOCOL).dump(backend)
    return pickled.getvalue(), {name: file for name, file in module_files.items() if file}

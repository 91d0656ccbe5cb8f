"""Running a transform or an audit in a worker process, where a crash or a hang costs one row."""

from __future__ import annotations

import contextlib
import pickle
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from ..backends.isolation.worker import Worker
from ..core.recording import Arrays, Case, Recording
from ..core.result import BackendUnavailable, Cause, Fault, Stage, StageError, mistake
from ..core.text import describe_error
from ..graph.writing import private_copy
from .builtin import BUILT_IN, OUR_OWN
from .chain import Function, Transform

T = TypeVar("T")


@dataclass(frozen=True)
class Feeds:
    """The inputs that a transform calibrates on. Unlike a generator, it can be read again."""

    recording: Recording
    cases: tuple[Case, ...]

    def __iter__(self) -> Iterator[Arrays]:
        return map(self.recording.feed, self.cases)

    def __len__(self) -> int:
        return len(self.cases)


def run_isolated(worker: Worker, job: Callable[[], T], timeout: float | None = None) -> T:
    import cloudpickle

    limit = worker.timeout if timeout is None else min(timeout, worker.timeout)
    result: T = worker.call(Stage.TRANSFORM, limit, cloudpickle.dumps(job))
    return result


def apply(
    transform: Transform, source: Path, target: Path, feeds: Feeds, worker: Worker, timeout: float
) -> None:
    if transform.function in OUR_OWN:
        _apply(transform, source, target, feeds, worker, timeout)
        return
    with private_copy(source) as copy:
        try:
            _apply(transform, copy, target, feeds, worker, timeout)
        finally:
            worker.stop()  # a user's function may have left state behind in the process
        if target.is_symlink():  # perhaps to the copy, which is about to go
            linked = target.resolve()
            target.unlink()
            shutil.copyfile(linked, target)


def _apply(
    transform: Transform, source: Path, target: Path, feeds: Feeds, worker: Worker, timeout: float
) -> None:
    name = f"the transform '{transform.name}'"
    function = partial(transform.function, source, target, feeds, **transform.options)
    try:
        with _by_value(transform.function):
            run_isolated(worker, partial(_call, transform.name, function), timeout)
    except StageError as error:
        fault = error.faults[0]
        raise StageError(replace(fault, message=f"{name} failed: {fault.message}")) from None
    except (TypeError, AttributeError, RecursionError, pickle.PickleError) as error:
        raise mistake(f"{name} cannot be sent to its process: {describe_error(error)}") from None
    if not target.is_file():
        raise StageError(Fault(Stage.TRANSFORM, Cause.ERROR, f"{name} wrote no file at `target`"))


def _call(name: str, function: Callable[[], None]) -> None:
    try:
        function()
    except ModuleNotFoundError as error:
        library = (error.name or "").partition(".")[0]
        remedy = f"pip install {library}" if name in BUILT_IN else str(error)
        raise BackendUnavailable(f"the transform '{name}' needs {library}; {remedy}") from None


@contextlib.contextmanager
def _by_value(function: Function) -> Iterator[None]:
    """Pickle a user's function with its code, lest the worker import the test module and torch."""
    import cloudpickle

    module = sys.modules.get(getattr(getattr(function, "func", function), "__module__", ""))
    is_users = module and function not in OUR_OWN and "-packages" not in str(module)
    if is_users:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        if is_users:
            cloudpickle.unregister_pickle_by_value(module)

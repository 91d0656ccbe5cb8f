"""Whose an exception is: the test's, its model's, the machine's or this plugin's."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from .exhaustion import exhaustion, machine_fault
from .result import Cause, Fault, Party, Stage
from .text import describe_error

_PACKAGE = __name__.partition(".")[0]
# All that we do for a test goes through these. The hooks are left out, since they wrap the test.
_OUR_WORK = tuple(f"{_PACKAGE}.{room}." for room in ("pipeline", "execute", "replay", "report"))
_own_errors: ContextVar[list[Exception]] = ContextVar("own_errors")  # of the running call


class WatcherError(BaseException):
    """Code of ours has failed inside a call of the model, such as a hook or a dispatch mode.

    It is no Exception, so that nothing takes it for the model's refusal of an input.
    """


class Abandoned(Exception):
    """A watcher ends the model's call on purpose."""


def note_own_error(error: Exception, unwatched: Callable[[], object] = lambda: None) -> None:
    """For a watcher that has caught an error, and is about to let it go on into the model.

    `unwatched` does just what the model asked for. If that fails too, the error is the model's.
    """
    if not isinstance(error, Abandoned) and not exhaustion(error):
        unwatched()
        _own_errors.get([]).append(error)


@contextlib.contextmanager
def own_code() -> Iterator[None]:
    """For a watcher that runs nothing of the model's, so that every error is its own."""
    try:
        yield
    except Exception as error:
        note_own_error(error)
        raise


@contextlib.contextmanager
def raising_own_errors(log: list[str]) -> Iterator[None]:
    """Around a call of the model. Raises WatcherError even if the model has caught the error."""
    token = _own_errors.set(errors := list[Exception]())
    try:
        yield
    except Exception:
        if not errors:
            raise
    finally:
        _own_errors.reset(token)
    if errors:
        log.append(describe_error(errors[0], lines=1))
        raise WatcherError(log[-1]) from errors[0]


def call_users(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a model or a `postprocess`: this frame shows that what they raise is not ours."""
    __tracebackhide__ = True
    return function(*args, **kwargs)


def fault_of(error: BaseException, stage: Stage = Stage.REFERENCE) -> Fault:
    """For an exception that no stage expected. No gap or baseline covers it."""
    if isinstance(error, WatcherError):
        return Fault(stage, Cause.ERROR, str(error), about=Party.PLUGIN, is_about_model=False)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_inside = any(frame.f_globals.get("__name__", "").startswith(_OUR_WORK) for frame in frames)
    message = describe_error(error)
    # What is no Exception comes from outside, as when pytest-timeout fails a test.
    if not is_inside or not isinstance(error, Exception):
        return Fault(Stage.REFERENCE, Cause.ERROR, message, about=Party.TEST)
    if fault := machine_fault(error, stage):
        return fault
    if any(frame.f_code is call_users.__code__ for frame in frames):
        return Fault(Stage.REFERENCE, Cause.ERROR, message)
    return Fault(stage, Cause.ERROR, message, about=Party.PLUGIN, is_about_model=False)

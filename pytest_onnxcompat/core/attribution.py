"""Whose an exception is: the test's, its model's, the machine's or this plugin's."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

from .exhaustion import machine_fault
from .result import Cause, Fault, Party, Stage
from .text import describe_error

_PACKAGE = __name__.partition(".")[0]
# All that we do for a test goes through these. The hooks are left out, since they wrap the test.
_OUR_WORK = tuple(f"{_PACKAGE}.{room}." for room in ("pipeline", "execute", "replay", "report"))


def call_users(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a model or a `postprocess`: this frame shows that what they raise is not ours."""
    __tracebackhide__ = True
    return function(*args, **kwargs)


def fault_of(error: BaseException, stage: Stage = Stage.REFERENCE) -> Fault:
    """For an exception that no stage expected. No gap or baseline covers it."""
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

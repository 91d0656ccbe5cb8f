"""Reading the model's own code from a frame: where a decision is, and what it compares with."""

from __future__ import annotations

import dis
import inspect
import itertools
import traceback
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch

from ...graph.nodes import users_line
from ...model.eager import runs
from ...model.eager.limits import TooCostly

_NEARBY = 2  # lines after the one that took a number, in which its comparison is looked for
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_TURNS = ("JUMP", "FOR_ITER", "RETURN", "SEND", "YIELD", "RERAISE")


def line_of(frame: FrameType) -> str | None:
    """The frame's "file:line", or None if it is torch's or ours."""
    return users_line([(frame.f_code.co_filename, frame.f_lineno)])


def column_of(frame: FrameType) -> int | None:
    """Where the condition that the frame is testing ends."""
    code, step = frame.f_code, frame.f_lasti // 2
    # A jump has the position of its whole `if` statement, so take the instruction before it.
    step -= "JUMP" in dis.opname[code.co_code[frame.f_lasti]]
    return _end_columns(code)[step]


@lru_cache(maxsize=256)
def _end_columns(code: CodeType) -> list[int | None]:
    return [position[3] for position in code.co_positions()]


def is_deliberate(error: Exception) -> bool:
    """Whether a `raise` or an `assert` failed. An operator may fail just because of the forcing."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if isinstance(error, torch.jit.Error):  # a `raise` in TorchScript
        return True
    if last is None or isinstance(error, TooCostly):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def other_side_raises(frame: FrameType, outcome: bool) -> bool:
    """Whether the branch that the frame is at is plainly an assertion, which nobody catches.

    Forcing the model there tells as much, but takes one more run for each assertion.
    """
    if (frame.f_lasti, not outcome) not in _ways_to_raise(frame.f_code):
        return False
    callers = (caller for caller, _ in traceback.walk_stack(frame))
    of_model = itertools.takewhile(lambda f: f.f_globals.get("__name__") != runs.__name__, callers)
    return not any(_may_catch(caller.f_code) and line_of(caller) for caller in of_model)


def _may_catch(code: CodeType) -> bool:
    """Python itself catches what some methods raise, such as the end of an iteration."""
    return bool(code.co_exceptiontable) or code.co_name in (
        "__next__",
        "__getitem__",
        "__getattr__",
    )


@lru_cache(maxsize=256)
def _ways_to_raise(code: CodeType) -> set[tuple[int, bool]]:
    """The offset of each test, with the truth value for which straight code leads to a `raise`."""
    steps, raising, found = list(dis.get_instructions(code)), set(), set()
    for step, following in reversed(list(itertools.pairwise([*steps, steps[-1]]))):
        is_straight = not any(word in step.opname for word in _TURNS)
        if step.opname == "RAISE_VARARGS" or (is_straight and following.offset in raising):
            raising.add(step.offset)
    tests = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for before, step, following in zip(tests, tests[1:], tests[2:], strict=False):
        if step.opname.startswith("POP_JUMP") and step.opname.endswith(("TRUE", "FALSE")):
            at = before.offset if before.opname == "TO_BOOL" else step.offset  # since Python 3.13
            jumps_on = step.opname.endswith("TRUE")
            ways = ((jumps_on, step.argval), (not jumps_on, following.offset))
            found |= {(at, truth) for truth, target in ways if target in raising}
    return found


def comparands(frame: FrameType) -> Iterator[tuple[float, bool]]:
    """The numbers on the right of nearby comparisons, such as 512 in `if len(x) > 512`.

    With each comes whether it is tested for equality.
    """
    for load, attributes, test in _right_sides(frame.f_code, frame.f_lineno):
        value: Any = load.argval
        if load.opname not in _CONSTANTS:
            name = value[-1] if isinstance(value, tuple) else value  # it may load two variables
            value = frame.f_locals.get(name, frame.f_globals.get(name))
        for attribute in attributes:
            value = inspect.getattr_static(value, attribute, None)  # runs no property
        if type(value) in (int, float):
            yield value, test in ("==", "!=")


@lru_cache(maxsize=1024)
def _right_sides(code: CodeType, line: int) -> list[tuple[dis.Instruction, list[str], str]]:
    found, load, attributes = [], None, list[str]()
    for step in dis.get_instructions(code):
        is_near = 0 <= (getattr(step.positions, "lineno", None) or 0) - line <= _NEARBY
        if step.opname == "COMPARE_OP" and is_near and load:
            found.append((load, attributes, step.argval))
        if step.opname == "LOAD_ATTR":
            attributes = [*attributes, step.argval]
        elif step.opname != "EXTENDED_ARG":
            load = step if step.opname.startswith(_CONSTANTS + _VARIABLES) else None
            attributes = []
    return found

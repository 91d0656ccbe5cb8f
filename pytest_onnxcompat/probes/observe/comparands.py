"""What a number may be compared with, read from the code where `int()` or `len()` hides that."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

_NEARBY = 2  # lines after the one that took the number
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")


def comparands(frame: FrameType) -> Iterator[float]:
    """Literals, variables and attributes on the right of a comparison."""
    for load, attributes in _right_sides(frame.f_code, frame.f_lineno):
        value: Any = load.argval
        if load.opname not in _CONSTANTS:
            name = value[-1] if isinstance(value, tuple) else value  # one step may load two
            value = frame.f_locals.get(name, frame.f_globals.get(name))
        for attribute in attributes:
            value = inspect.getattr_static(value, attribute, None)  # a property could do anything
        if type(value) in (int, float):
            yield value


@lru_cache(maxsize=1024)
def _right_sides(code: CodeType, line: int) -> list[tuple[dis.Instruction, list[str]]]:
    found, load, attributes = [], None, list[str]()
    for step in dis.get_instructions(code):
        is_near = 0 <= (getattr(step.positions, "lineno", None) or 0) - line <= _NEARBY
        if step.opname == "COMPARE_OP" and is_near and load:
            found.append((load, attributes))
        if step.opname == "LOAD_ATTR":
            attributes = [*attributes, step.argval]
        elif step.opname != "EXTENDED_ARG":
            load = step if step.opname.startswith(_CONSTANTS + _VARIABLES) else None
            attributes = []
    return found

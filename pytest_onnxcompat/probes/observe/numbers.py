"""Python numbers that report what the model does with them.

The model gets one in place of `x.item()` or `x.shape[1]`, so that we see the 8 in `if n > 8`.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from ...core.attribution import note_own_error, own_code
from .observation import Decision, Kind
from .recorder import Recorder
from .source import column_of, comparands, line_of

_Operator = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Reporter:
    """Notes the decisions made from one number that was read, and from those computed from it."""

    recorder: Recorder
    kind: Kind  # SIZE for a size, BRANCH for a number that depends on the inputs' values
    origin: Decision

    def wrap(self, number: Any) -> Any:
        if type(number) not in (int, float):
            return number
        result = _Int(number) if isinstance(number, int) else _Float(number)
        result.reporter = self
        return result

    def compare(self, frame: FrameType, test: _Operator, own: float, other: float) -> bool:
        """Returns the outcome that the model gets."""
        outcome: bool = test(own, other)
        if self.recorder.is_paused or (source := line_of(frame)) is None:
            return outcome
        decision = replace(self.origin, outcome=outcome, margin=own - other, against=other)
        decision = replace(decision, is_equality=test in (operator.eq, operator.ne))
        return bool(self.recorder.note(self.kind, source, decision, column_of(frame)))

    def compute(self, frame: FrameType, function: _Operator, left: float, right: float) -> Any:
        result, of_size = function(left, right), self.kind is Kind.SIZE
        if function is operator.and_ and not int(right) & int(right + 1):  # `n & 7` is `n % 8`
            function, right = operator.mod, right + 1
        if of_size and function is operator.mod and type(right) is int and right > 1:
            self.recorder.seen.divisors.add(right)
            remainder = Decision(not result, margin=left, against=right)
            self.recorder.note(Kind.REMAINDER, line_of(frame), remainder, column_of(frame))
        is_count = of_size and function in (operator.floordiv, operator.truediv) and right > 1
        if is_count and math.isfinite(left + right) and (source := line_of(frame)):
            # A count of chunks, such as `length // 64`, changes at the next multiple of 64.
            step = (left // right + 1) * right
            self.recorder.note(Kind.LIMIT, source, Decision(step, margin=left - step, against=step))
        return self.wrap(result)

    def guess_limits(self, frame: FrameType, own: float) -> bool:
        """`int()` and `len()` give plain numbers, so read their comparisons from the code."""
        tests = list(comparands(frame)) if (source := line_of(frame)) else []
        for other, is_equality in tests:
            guess = replace(self.origin, outcome=own > other, margin=own - other, against=other)
            if is_equality and self.kind is Kind.BRANCH:
                guess = replace(guess, outcome=own == other, is_equality=True, can_be_forced=False)
            self.recorder.note(Kind.BRANCH if guess.is_equality else Kind.LIMIT, source, guess)
        return bool(tests)


def is_size(number: Any) -> bool:
    return isinstance(number, _Int) and number.reporter.kind is Kind.SIZE


class _Int(int):
    reporter: Reporter
    __hash__ = int.__hash__

    def __int__(self) -> int:
        with own_code():
            self.reporter.guess_limits(sys._getframe(1), self.real)
        return self.real


class _Float(float):
    reporter: Reporter
    __hash__ = float.__hash__


def _method(report: Callable[..., Any], name: str, is_reflected: bool = False) -> _Operator:
    def method(self: _Int | _Float, other: Any = 0) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        plain = other.real if isinstance(other, _Int | _Float) else other
        operands = (plain, self.real) if is_reflected else (self.real, plain)
        try:
            return report(self.reporter, sys._getframe(1), getattr(operator, name), *operands)
        except Exception as error:
            note_own_error(error, lambda: getattr(operator, name)(*operands))
            raise

    return method


for _kind in (_Int, _Float):
    for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
        setattr(_kind, f"__{_name}__", _method(Reporter.compare, _name))
    for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        setattr(_kind, f"__{_name}__", _method(Reporter.compute, _name))
        setattr(_kind, f"__r{_name}__", _method(Reporter.compute, _name, is_reflected=True))
    # `if n % 2:` is a comparison too, with the 0 that `method` takes by default.
    setattr(_kind, "__bool__", _method(Reporter.compare, "ne"))  # noqa: B010
for _name in ("and_", "rshift"):
    setattr(_Int, f"__{_name.strip('_')}__", _method(Reporter.compute, _name))

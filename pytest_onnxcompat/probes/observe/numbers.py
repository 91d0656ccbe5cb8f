"""Python numbers that tell us what they are compared with."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

Test = Callable[[Any, Any], bool]


class Listener(Protocol):
    def compared(self, frame: FrameType, test: Test, own: float, other: float) -> bool:
        """Returns the outcome that the model gets."""

    def stripped(self, frame: FrameType, own: float) -> None:
        """The model has made a plain number of it, whose comparisons are out of sight."""

    def divided(self, divisor: int) -> None: ...

    def counted(self, frame: FrameType, own: float, unit: float) -> None:
        """The model asks how many of these units fit in."""


class _Int(int):
    listener: Listener
    __hash__ = int.__hash__

    def __int__(self) -> int:
        self.listener.stripped(sys._getframe(1), self.real)
        return self.real


class _Float(float):
    listener: Listener
    __hash__ = float.__hash__


def watched(number: Any, listener: Listener) -> Any:
    if type(number) not in (int, float):
        return number
    result = _Int(number) if isinstance(number, int) else _Float(number)
    result.listener = listener
    return result


def _plain(number: Any) -> Any:
    return number.real if isinstance(number, _Int | _Float) else number


def _comparing(function: Test) -> Callable[[Any, Any], Any]:
    def method(self: _Int | _Float, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return self.listener.compared(sys._getframe(1), function, _plain(self), _plain(other))

    return method


def _computing(function: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[..., Any]:
    def method(self: _Int | _Float, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        operands = [_plain(self), _plain(other)][:: -1 if is_reflected else 1]
        if function is operator.mod and type(operands[1]) is int:
            self.listener.divided(operands[1])
        result = function(*operands)
        if function in (operator.floordiv, operator.truediv) and operands[1] > 1:
            self.listener.counted(sys._getframe(1), *operands)
        return watched(result, self.listener)

    return method


for _kind in (_Int, _Float):
    for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
        setattr(_kind, f"__{_name}__", _comparing(getattr(operator, _name)))
    for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
        setattr(_kind, f"__{_name}__", _computing(getattr(operator, _name), False))
        setattr(_kind, f"__r{_name}__", _computing(getattr(operator, _name), True))
    # `if n % 2:` is a comparison too.
    _kind.__bool__ = lambda self: self.listener.compared(  # type: ignore[method-assign]
        sys._getframe(1), operator.ne, _plain(self), 0
    )

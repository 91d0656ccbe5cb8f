"""Where Python reads a tensor's values or sizes, which a trace then takes for constants."""

from __future__ import annotations

import dis
import itertools
import math
import operator
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ...graph.nodes import users_line
from ...model.eager.runs import Eager
from .comparands import comparands
from .numbers import Test, watched
from .observation import Kind, Reading
from .taint import is_dense

if TYPE_CHECKING:
    from .observer import Watcher

_BRANCHES = ("__bool__", "is_nonzero", "equal", "allclose", "__contains__")
_NUMBERS = ("item", "tolist", "numpy", "__array__", "__int__", "__float__", "__index__")
_SIZES = ("size", "numel", "shape", "__len__")


class PythonReads(TorchFunctionMode):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher
        self.is_inside = False  # whether Python called what is running, and not TorchScript

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        watcher = self._watcher
        if watcher.is_paused:
            return func(*args, **(kwargs or {}))
        self.is_inside = True
        try:
            result = func(*args, **(kwargs or {}))
        finally:
            self.is_inside = False
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(getattr(func, "__self__", None), "__name__", "")
        with watcher.paused():
            if name in _BRANCHES:
                frame, reading = _caller(), watcher.reading(result, *args)
                return watcher.note(Kind.BRANCH, _line(frame), reading, _column(frame))
            if name in _NUMBERS:
                return self._number(_caller(), name, args[0], result)
            if name in _SIZES:
                return self._sizes(_caller(), name, result)
            if name in ("__getitem__", "split") and len(args) > 1 and is_dense(args[0]):
                self._cuts(_caller(), args[0], _bounds(name, args, kwargs or {}))
            if name == "one_hot":
                watcher.look_up(args[0], result.shape[-1])
        return result

    def _number(self, frame: FrameType, name: str, tensor: torch.Tensor, result: Any) -> Any:
        watcher, source = self._watcher, _line(frame)
        reading = watcher.reading(result, tensor)
        if isinstance(result, bool):
            return watcher.note(Kind.BRANCH, source, reading, _column(frame))
        if not reading.inputs:
            listener = _Comparisons(watcher, Kind.SIZE, reading)
            return watched(result, listener) if name == "item" else result
        watcher.note(Kind.NUMBER, source, replace(reading, outcome=np.asarray(result).tobytes()))
        listener = _Comparisons(watcher, Kind.BRANCH, reading)
        if name in ("__int__", "__float__"):
            listener.stripped(frame, result)
        if isinstance(result, list):
            return [watched(number, listener) for number in result]
        return watched(result, listener) if name == "item" else result

    def _cuts(self, frame: FrameType, tensor: torch.Tensor, bounds: Mapping[int, int]) -> None:
        """A crop or a chunk that is longer than its axis shows only on a longer one."""
        for axis, bound in bounds.items():
            if (margin := tensor.shape[axis] - bound) < 0 and (source := _line(frame)):
                self._watcher.note(Kind.LIMIT, source, Reading(False, margin=margin, against=bound))

    def _sizes(self, frame: FrameType, name: str, result: Any) -> Any:
        source, listener = _line(frame), _Comparisons(self._watcher, Kind.SIZE, Reading(None))
        if source is None:
            return result
        if name == "__len__":
            listener.stripped(frame, result)
            return result
        if isinstance(result, torch.Size):
            return torch.Size([watched(size, listener) for size in result])
        return watched(result, listener)


@dataclass(frozen=True)
class _Comparisons:
    watcher: Watcher
    kind: Kind
    reading: Reading

    def compared(self, frame: FrameType, test: Test, own: float, other: float) -> bool:
        outcome = test(own, other)
        if self.watcher.is_paused or (source := _line(frame)) is None:
            return outcome
        reading = replace(self.reading, outcome=outcome, margin=own - other, against=other)
        reading = replace(reading, is_equality=test in (operator.eq, operator.ne))
        return bool(self.watcher.note(self.kind, source, reading, _column(frame)))

    def stripped(self, frame: FrameType, own: float) -> None:
        for other in comparands(frame) if (source := _line(frame)) else ():
            guess = replace(self.reading, outcome=own > other, margin=own - other, against=other)
            self.watcher.note(Kind.LIMIT, source, guess)

    def divided(self, divisor: int) -> None:
        if self.kind is Kind.SIZE and divisor > 1:
            self.watcher.seen.divisors.add(divisor)

    def counted(self, frame: FrameType, own: float, unit: float) -> None:
        if self.kind is Kind.SIZE and math.isfinite(own + unit) and (source := _line(frame)):
            step = (own // unit + 1) * unit
            self.watcher.note(Kind.LIMIT, source, Reading(step, margin=own - step, against=step))


def calling_line() -> str | None:
    """The model's line that is being run, however deep inside torch we are."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is Eager.run.__code__:
            break
        if source := _line(frame):
            return source
    return None


def _bounds(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, int]:
    """By axis, the length at which a split or a slice starts to cut."""
    if name == "split":
        axis = args[2] if len(args) > 2 else kwargs.get("dim", 0)
        return {axis: args[1]} if type(args[1]) is int else {}
    index = args[1] if isinstance(args[1], tuple) else (args[1],)
    items = [item for item in index if item is not None and not isinstance(item, bool)]
    # After an ellipsis, axes are counted from the end.
    gap = next((place for place, item in enumerate(items) if item is ...), len(items))
    return {
        place if place < gap else place - len(items): abs(end)
        for place, item in enumerate(items)
        if isinstance(item, slice)
        for end in (item.start, item.stop)
        if type(end) is int
    }


def _caller() -> FrameType:
    """Some of a tensor's methods are written in Python, and come between."""
    frame = sys._getframe(2)
    while frame.f_globals.get("__name__") in ("torch._tensor", "torch.overrides") and frame.f_back:
        frame = frame.f_back
    return frame


def _column(frame: FrameType) -> int | None:
    """Where the condition ends. A jump has its whole statement's place, so look before that."""
    code, step = frame.f_code, frame.f_lasti // 2
    step -= "JUMP" in dis.opname[code.co_code[frame.f_lasti]]
    return next(itertools.islice(code.co_positions(), step, None))[3]


def _line(frame: FrameType) -> str | None:
    return users_line([(frame.f_code.co_filename, frame.f_lineno)])

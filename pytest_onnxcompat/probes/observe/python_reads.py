"""Observing where Python reads a tensor's values or sizes, which a trace takes for constants."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch

from ...model.eager.hooks import Args, Kwargs
from ...model.eager.tensors import is_dense
from .numbers import Reporter, is_size
from .observation import Decision, Kind
from .recorder import Recorder
from .source import column_of, line_of, other_side_raises

_BRANCHES = ("__bool__", "is_nonzero", "equal", "allclose", "__contains__")
_NUMBERS = ("item", "tolist", "numpy", "__array__", "__int__", "__float__", "__index__")
_SIZES = ("size", "numel", "shape", "__len__")
_READS = frozenset({*_BRANCHES, *_NUMBERS, *_SIZES, "__getitem__", "narrow", "one_hot"})
_Slices = list[tuple[int, slice]]


@dataclass
class PythonReads:
    recorder: Recorder
    is_calling: bool = False  # whether Python, and not TorchScript, called the running operator
    is_indexing: bool = False

    def call(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
        recorder = self.recorder
        if recorder.is_paused:
            return func(*args, **kwargs)
        self.is_calling, self.is_indexing = True, name == "__getitem__"
        try:
            result = func(*args, **kwargs)
        finally:
            self.is_calling = self.is_indexing = False
        if name == "__get__":  # a property, such as `x.shape`
            name = getattr(getattr(func, "__self__", None), "__name__", "")
        if name not in _READS:
            return result
        with recorder.paused():
            if name in _BRANCHES or (name in _NUMBERS and isinstance(result, bool)):
                frame, decision = _caller(), recorder.decision(result, *args)
                decision = replace(decision, is_assertion=other_side_raises(frame, bool(result)))
                return recorder.note(Kind.BRANCH, line_of(frame), decision, column_of(frame))
            if name in _NUMBERS:
                return self._number(_caller(), name, args[0], result)
            if name in _SIZES:
                return self._size(_caller(), name, result)
            if name == "__getitem__" and is_dense(args[0]):
                # No operator shows these ends, since torch skips a slice that would cut nothing.
                frame, slices = _caller(), _slices(args[1])
                for axis, piece in slices:
                    for end in (piece.start, piece.stop):
                        recorder.note_cut(args[0], axis, end, partial(line_of, frame))
                self._sliced_table(frame, args[0], slices)
            if name == "narrow" and len(args) == 4 and is_dense(args[0]):
                self._sliced_table(_caller(), args[0], [(args[1], slice(args[2] + args[3]))])
            if name == "one_hot":
                recorder.note_lookup(args[0], result.shape[-1])
        return result

    def _sliced_table(self, frame: FrameType, table: torch.Tensor, slices: _Slices) -> None:
        """Note `table[:length]`, which ends where the table does. Sliced inputs are not tables."""
        taint = self.recorder.taint_of(table)
        for axis, piece in slices if not (taint and taint.inputs) else ():
            if is_size(piece.stop) and piece.stop.real < (rows := table.shape[axis]):
                end = Decision(False, margin=piece.stop.real - rows, against=rows)
                self.recorder.note(Kind.TABLE, line_of(frame), end)

    def _number(self, frame: FrameType, name: str, tensor: torch.Tensor, result: Any) -> Any:
        decision = self.recorder.decision(result, tensor)
        # A number that depends on no input's values, like the last of some positions, is a size.
        reporter = Reporter(self.recorder, Kind.BRANCH if decision.inputs else Kind.SIZE, decision)
        if decision.inputs:
            is_followed = name not in ("numpy", "__array__")
            if name in ("__int__", "__float__"):
                is_followed = reporter.guess_limits(frame, result)
            read = replace(decision, outcome=np.asarray(result).tobytes(), is_followed=is_followed)
            self.recorder.note(Kind.NUMBER, line_of(frame), replace(read, operator=name))
            if isinstance(result, list):
                return [reporter.wrap(number) for number in result]
        return reporter.wrap(result) if name == "item" else result

    def _size(self, frame: FrameType, name: str, result: Any) -> Any:
        reporter = Reporter(self.recorder, Kind.SIZE, Decision(None))
        if line_of(frame) is None:
            return result
        if name == "__len__":
            reporter.guess_limits(frame, result)
            return result
        if isinstance(result, torch.Size):
            return torch.Size([reporter.wrap(size) for size in result])
        return reporter.wrap(result)


def _slices(index: Any) -> _Slices:
    """The slices in an index, each with its axis."""
    index = index if isinstance(index, tuple) else (index,)
    items = [item for item in index if item is not None and not isinstance(item, bool)]
    # After an ellipsis, axes are counted from the end.
    gap = next((place for place, item in enumerate(items) if item is ...), len(items))
    return [
        (place if place < gap else place - len(items), item)
        for place, item in enumerate(items)
        if isinstance(item, slice)
    ]


def _caller() -> FrameType:
    """The frame that called the torch function, skipping tensor methods written in Python."""
    frame = sys._getframe(3)  # above this function, `PythonReads.call` and `FunctionHook`
    while frame.f_globals.get("__name__") in ("torch._tensor", "torch.overrides") and frame.f_back:
        frame = frame.f_back
    return frame

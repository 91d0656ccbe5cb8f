"""Stopping a call that costs far more than the user's own.

Costs are counted and never timed, so that a call is stopped on every machine or on none.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...core.attribution import note_own_error, own_code
from .allocation import elements_to_make
from .hooks import Args, Kwargs
from .tensors import dense_tensors

T = TypeVar("T")
#: Runs an operator in place of torch. It gets the name, which is "add" for `add` and `add_` alike,
#: the operator, and its arguments.
Handler = Callable[[str, Any, Args, Kwargs], Any]
# An exception in the midst of their code could leave it in disorder, so its lines do not count.
_LIBRARIES = frozenset({__name__.partition(".")[0], "torch", *sys.stdlib_module_names})
_JUMP_TO_ITSELF = bytes([dis.opmap["JUMP_BACKWARD"], 1])
_THREAD_STATE = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_SUSPEND_TRACING, _RESUME_TRACING = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"PyThreadState_{verb}Tracing", ctypes.pythonapi))
    for verb in ("Enter", "Leave")
)


@dataclass(frozen=True)
class Cost:
    """What one call has cost, or the most that it may."""

    operators: float = 0
    elements: float = 0  # that all the operators made
    largest: float = 0  # the elements of the largest tensor that was made
    lines: float = 0  # of the model's own Python code

    def allowance(self, growth: float = 1, effort: float = 1, *, runaways: int = 0) -> Cost:
        """The limit for a call like this one, whose inputs are `growth` times as large.

        Each endless loop takes seconds to stop, so after two `runaways` the next is stopped sooner.
        """
        factor, patience = max(20, 2 * growth), 1 if runaways < 2 else min(1, max(1, growth) / 20)
        return Cost(
            effort * max(patience * ALWAYS_ALLOWED.operators, 10 * self.operators),
            effort * max(ALWAYS_ALLOWED.elements, factor * self.elements),
            effort * max(ALWAYS_ALLOWED.largest, factor * self.largest),
            effort * max(patience * ALWAYS_ALLOWED.lines, 20 * self.lines),
        )


ALWAYS_ALLOWED = Cost(operators=20_000, elements=2e8, largest=2**25, lines=500_000)
UNCOUNTED = -1  # as the limit for lines, where they are known to be few: counting them takes time
NO_LIMIT = Cost(math.inf, math.inf, math.inf, math.inf)


class TooCostly(Exception):
    """A call was stopped for its cost. Eager torch may well accept its inputs."""

    def __init__(self, reason: str, excess: float | None = None) -> None:
        super().__init__(reason)
        #: How many times the limit an operator asked for. None where the cost is not known.
        self.excess = excess


class _Stop(BaseException):
    """Not an Exception, which the model might catch before it tries again."""


class Meter(TorchDispatchMode):
    """Counts the cost of one call, and stops it at the limit.

    It counts Python's lines within `call`, and operators while it is entered as a context.
    """

    supports_higher_order_operators = True

    def __init__(self, limit: Cost, handler: Handler | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._limit, self._handler = limit, handler or run_operator
        self._operators = self._elements = self._largest = self._lines = 0.0
        self._stopped: TooCostly | None = None
        self._thread = _THREAD_STATE()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled in a metered call, so spare each operator torch's guard for that."""
        return False

    @property
    def cost(self) -> Cost:
        return Cost(self._operators, self._elements, self._largest, self._lines)

    @property
    def has_run_away(self) -> bool:
        """Whether the call was stopped in what looks like an endless loop."""
        is_long = self._operators > ALWAYS_ALLOWED.operators or self._lines > ALWAYS_ALLOWED.lines
        return is_long and self._stopped is not None

    def call(self, function: Callable[[], T]) -> T:
        """Raises TooCostly if the call was stopped, whatever the model has made of that."""
        __tracebackhide__ = True
        tracer = sys.gettrace()  # that of a debugger, or of coverage
        if self._limit.lines != UNCOUNTED:
            sys.settrace(self._on_call)
        try:
            return function()
        finally:
            sys.settrace(tracer)
            if self._stopped:
                raise self._stopped from None

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        is_native = False
        try:
            name, is_view, is_native = described(func)
            # Tracing would slow our own code down. `settrace(None)` is slow from Python 3.12 on.
            if is_native:  # unlike `while_loop`, for one, which calls Python
                _SUSPEND_TRACING(self._thread)
            return self._operator(name, is_view, func, args, kwargs or {})
        except Exception as error:
            note_own_error(error, lambda: func(*args, **(kwargs or {})))
            raise
        finally:
            if is_native:
                _RESUME_TRACING(self._thread)

    def _operator(self, name: str, is_view: bool, func: Any, args: Args, kwargs: Kwargs) -> Any:
        limit = self._limit
        if is_view:
            result = self._handler(name, func, args, kwargs)
            # A view costs nothing, but whatever reads one of these has to go through all of it.
            if name in ("expand", "broadcast_to", "unfold", "as_strided"):
                self._admit(name, result.numel())
            return result
        self._operators += 1
        if self._operators > limit.operators:
            self._stop(f"it runs more than {limit.operators:,.0f} operators")
        self._elements += attention_scores(name, args)
        if self._elements > limit.elements:
            self._stop(f"its operators make more than {limit.elements:.2g} elements")
        self._admit(name, elements_to_make(name, func, args, kwargs, limit.largest))
        result = self._handler(name, func, args, kwargs)
        for tensor in dense_tensors(result):
            self._admit(name, elements := tensor.numel())
            self._elements += elements
        return result

    def _admit(self, name: str, elements: float) -> None:
        self._largest = max(self._largest, elements)
        if elements > self._limit.largest:
            reason = f"{name} would make a tensor of {elements:.2g} elements"
            self._stop(reason, elements / self._limit.largest)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        try:  # as in `own_code`, which is too slow to enter for each call and each line
            if not _is_counted(frame.f_globals.get("__name__")):
                return None
            # Python 3.11 reports no line for `while True: pass`, which is one jump to itself.
            if sys.version_info < (3, 12) and _JUMP_TO_ITSELF in frame.f_code.co_code:
                frame.f_trace_opcodes = True
        except Exception as error:
            note_own_error(error)
            raise
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        self._lines += 1
        if self._lines > self._limit.lines:
            with own_code():
                self._stop(f"it runs more than {self._limit.lines:,.0f} lines of Python")
        return self._on_line

    def _stop(self, reason: str, excess: float | None = None) -> NoReturn:
        self._stopped = self._stopped or TooCostly(reason, excess)
        raise _Stop


@functools.cache
def described(func: Any) -> tuple[str, bool, bool]:
    """An operator's name, whether it only makes a view, and whether it is one of torch's own."""
    name = func.__name__.partition(".")[0].strip("_")
    return name, getattr(func, "is_view", False), getattr(func, "namespace", None) == "aten"


@functools.cache
def _is_counted(module: str | None) -> bool:
    is_loop = module == "torch._higher_order_ops.while_loop"
    return is_loop or str(module).partition(".")[0] not in _LIBRARIES


def run_operator(name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
    return func(*args, **kwargs)


def attention_scores(name: str, args: Args) -> int:
    """The size of an attention's matrix of scores, which is computed although it is no result."""
    if not name.startswith("scaled_dot_product"):
        return 0
    query: torch.Tensor = args[0]
    return 0 if query.is_nested else math.prod(query.shape[:-1]) * int(args[1].shape[-2])

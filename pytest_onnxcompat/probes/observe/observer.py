"""Watching an eager run for its forks, its lookups, and the modules that weigh in its result."""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from ...model.arguments.arrays import output_arrays
from ...model.arguments.call import Tensors
from ...model.arguments.containers import leaves
from ...model.eager.runs import Eager
from .hazards import hazard_of, indices_of, shut_rows
from .limits import CLAMPS, limits_of
from .negligible import drowned_operands, is_matrix, is_within
from .observation import Column, Fork, Kind, Lookup, Observation, Reading
from .python_reads import PythonReads, calling_line
from .taint import Follower, is_dense, is_integer, tensors_in

_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1, "eq": 0, "ne": 0}
_LOGIC = ("and", "or", "to_copy", "clone", "bitwise_and", "bitwise_or", "logical_and", "logical_or")
_COPIES = frozenset(
    {"cat", "clone", "constant_pad_nd", "copy", "flip", "masked_fill", "repeat", "roll", "stack"}
    | {"to_copy", "unsafe_view", "where", *CLAMPS}
)
_MOST_SOUGHT = 16  # more constants than this are a range of positions or classes
MOST_STEPS, _MOST_WORK = 20_000, 2e8  # operators, and the elements that they make


class Guide(NamedTuple):
    """The extremes of `left - right` in the comparison behind a boolean tensor."""

    for_any: float
    for_all: float
    against: float


@dataclass(frozen=True)
class Mark:
    inputs: frozenset[str] = frozenset()
    is_learned: bool = False
    reached: int = 0  # a bit for each module or parameter that had a part in the value
    visible: int = 0  # and for each whose part was not drowned
    gains: int = 0  # and for each vector of weights, which counts once it scales something
    guide: Guide | None = None
    copied: frozenset[str] = frozenset()  # the inputs whose own integers it holds, among others


def observe(eager: Eager, tensors: Tensors, usual: Observation | None = None) -> Observation | None:
    """None if the model raises, or does far more than is `usual`, as a loop without end would."""
    watcher = Watcher(eager, usual)
    outputs = watcher.run(eager, tensors)
    watcher.inputs = {}  # now, since the watcher is in a reference cycle
    return None if outputs is None else watcher.finish(outputs)


class Watcher(Follower[Mark]):
    """The branch at `forced` is made to go the other way."""

    def __init__(
        self, eager: Eager, usual: Observation | None = None, forced: Fork | None = None
    ) -> None:
        super().__init__()
        self.seen = Observation()
        self.inputs: Tensors = {}  # the model's own copies, which it may write to
        self._eager, self._forced = eager, forced
        self._steps_left = max(MOST_STEPS, 10 * len(usual.work)) if usual else math.inf
        self._work_left = max(_MOST_WORK, 20 * sum(usual.work)) if usual else math.inf
        self._turns: Counter[tuple[Kind, str | None, int | None]] = Counter()
        self._integers: dict[str, torch.Tensor] = {}
        self._modules = dict(eager.root.named_modules())
        self._weights = {n: w for n, w in eager.root.named_parameters() if is_dense(w)}
        self._running = [0]  # the bit of each module that is being called
        self._reads = PythonReads(self)

    @contextlib.contextmanager
    def start(self, tensors: Tensors) -> Iterator[None]:
        for bit, weight in enumerate(self._weights.values(), len(self._modules)):
            mark = Mark(is_learned=True, gains=1 << bit)
            if is_matrix(weight):
                visible = 0 if is_within(weight.detach(), 0) else 1 << bit
                mark = Mark(is_learned=True, reached=1 << bit, visible=visible)
            self.set_mark(weight, mark)
        for name, tensor in tensors.items():
            self.set_mark(tensor, Mark(frozenset([name]), copied=frozenset([name])))
        self.inputs = tensors
        self._integers = {n: t.long().clone() for n, t in tensors.items() if is_integer(t)}
        with contextlib.ExitStack() as hooks, self._reads:
            for bit, (name, module) in enumerate(self._modules.items()):
                if not isinstance(module, torch.jit.ScriptModule):
                    enter = partial(self._enter, name, bit)
                    hooks.enter_context(module.register_forward_pre_hook(enter))
                    hooks.enter_context(module.register_forward_hook(self._leave))
            yield

    def finish(self, outputs: Any) -> Observation:
        mark = _joined([m for _, leaf in leaves(outputs) if (m := self.mark_of(leaf))])
        for bit, name in enumerate([*self._modules, *self._weights]):
            if mark.reached >> bit & 1:
                (self.seen.visible if mark.visible >> bit & 1 else self.seen.drowned).add(name)
        digest = hashlib.sha1()
        for array in output_arrays(outputs, copy=False).values():
            digest.update(array.reshape(-1).view("uint8").data)
        self.seen.result = digest.digest()
        return self.seen

    def note(
        self, kind: Kind, source: str | None, reading: Reading, column: int | None = None
    ) -> Any:
        """Returns the outcome that the model gets."""
        fork = Fork(kind, source, column, self._turns[kind, source, column])
        self._turns[kind, source, column] += 1
        self.seen.readings[fork] = reading
        return not reading.outcome if fork == self._forced else reading.outcome

    def reading(self, outcome: Any, *tensors: Any) -> Reading:
        mark = _joined([m for tensor in tensors if (m := self.mark_of(tensor))])
        guide = next((m.guide for t in tensors if (m := self.mark_of(t))), None)
        margin, against = (guide.for_any, guide.against) if guide else (None, None)
        return Reading(outcome, mark.inputs, margin, against, mark.is_learned)

    def look_up(self, indices: torch.Tensor, size: int) -> None:
        mark = self.mark_of(indices)
        if not mark or not indices.numel():
            return
        for name in self._integers.keys() & mark.inputs:
            own, used = self._integers[name].flatten(), indices.flatten().long()
            shifts = (used - own).unique() if len(used) == len(own) else used[:0]
            # A lookup by something that was computed from the input does not bound it.
            if len(shifts) == 1 or name in mark.copied or torch.isin(used, own).all():
                shift = int(shifts[0]) if len(shifts) == 1 else 0
                lookup = Lookup(size, shift, _column_of(self.inputs[name], indices))
                self.seen.lookups.setdefault(name, set()).add(lookup)

    def pass_over(self, name: str) -> None:
        self.seen.operators.append(name)

    def follow(self, name: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        operands = tensors_in([args, list(kwargs.values())])
        marks = [self.mark_of(tensor) or Mark() for tensor in operands]
        mark = _joined(marks)
        if mark.inputs:
            # Before the call, which may overwrite its operand.
            self._examine(name, args, kwargs)
            mark = replace(mark, guide=self._guide(name, args))
            if name in _COPIES:
                copied = (m.copied for m, t in zip(marks, operands, strict=True) if is_integer(t))
                mark = replace(mark, copied=frozenset().union(*copied))
            gains = mark.gains if name in ("mul", "addcmul", "lerp") else 0
            mark = replace(
                mark, reached=mark.reached | gains, visible=mark.visible | gains, gains=0
            )
            if any(m.visible != mark.visible for m in marks) and (
                drowned := drowned_operands(name, args)
            ):
                pairs = zip(marks, operands, strict=True)
                rest = [m for m, t in pairs if not any(t is other for other in drowned)]
                mark = replace(mark, visible=_joined(rest).visible)
        self._note_limits(name, args)
        self._steps_left -= 1
        if self._steps_left < 0 or self._work_left < 0:
            raise TimeoutError("the model does far more on this input than on the example")
        result = func(*args, **kwargs)
        if name in ("local_scalar_dense", "equal", "allclose"):
            if isinstance(result, bool) and not self._reads.is_inside:  # in TorchScript
                return self.note(Kind.BRANCH, calling_line(), self.reading(result, *operands))
            return result
        results = tensors_in(result)
        self.seen.operators.append(name)
        self.seen.work.append(_work(name, operands, results))
        self._work_left -= self.seen.work[-1]
        if mark.inputs and results and (chooser := _chooser(name, args)) is not None:
            self.note(Kind.EMPTY, None, self.reading(not results[0].numel(), chooser))
        own = self._running[-1]
        for tensor in results:
            visible = 0 if is_within(tensor, 0) else mark.visible | own
            self.set_mark(tensor, replace(mark, reached=mark.reached | own, visible=visible))
        return result

    def _enter(self, name: str, bit: int, *_: Any) -> None:
        self.seen.called.add(name)
        self._running.append(1 << bit)

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    def _examine(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        for indices, size in indices_of(name, args):
            self.look_up(indices, size)
        if name in ("eq", "ne", "isin"):
            self._look_for(args[0], args[1])
            self._look_for(args[1], args[0])
        if hazard := hazard_of(name, args, kwargs):
            self.seen.hazards.add(hazard)
        if (shut := shut_rows(name, args, kwargs)) is not None:
            self.seen.has_shut_rows |= bool(shut.any())
        if name == "cond":
            reading = replace(self.reading(bool(args[0]), args[0]), can_be_forced=False)
            self.note(Kind.BRANCH, calling_line(), reading)

    def _note_limits(self, name: str, args: Sequence[Any]) -> None:
        for limit in limits_of(name, args, lambda value: bool(self.reading(None, value).inputs)):
            reading = self.reading(None, limit.values, limit.bounds)
            # Integers that come from no input are positions, which cross a limit as sizes grow.
            if not reading.inputs and (reading.is_learned or not is_integer(limit.values)):
                continue
            # Behind weights and norms, no input may get that far, and the search would be long.
            if limit.kind is Kind.OVERFLOW and reading.is_learned:
                continue
            is_crossed = limit.is_crossed_by(margin := limit.margin())
            reading = replace(reading, outcome=is_crossed, is_settled=is_crossed, margin=margin)
            self.note(limit.kind, calling_line(), replace(reading, against=limit.against))

    def _look_for(self, values: Any, wanted: Any) -> None:
        """Note the constants that an input's own integers are matched against."""
        mark, other = self.mark_of(values), self.mark_of(wanted)
        if not mark or not is_integer(values) or (other and other.inputs):
            return
        constants = torch.as_tensor(wanted).flatten()
        if is_integer(constants) and len(constants) <= _MOST_SOUGHT:
            for name in self._integers.keys() & mark.copied:
                self.seen.sought.setdefault(name, set()).update(constants.tolist())

    def _guide(self, name: str, args: Sequence[Any]) -> Guide | None:
        if name in _COMPARISONS and args[0].numel() and not args[0].is_complex():
            right = torch.as_tensor(args[1]).double()
            margins, sign = args[0].double() - right, _COMPARISONS[name]
            if not margins.numel():
                return None
            low, high = map(float, margins.aminmax())
            if not sign:
                low = high = float(margins.flatten()[margins.abs().argmin()])
            return Guide(*((high, low) if sign > 0 else (low, high)), float(right.mean()))
        guide = next((m.guide for arg in args[:2] if (m := self.mark_of(arg)) and m.guide), None)
        if guide is None or name in _LOGIC:
            return guide
        if name in ("bitwise_not", "logical_not"):
            return Guide(guide.for_all, guide.for_any, guide.against)
        if name in ("any", "all"):
            margin = guide.for_any if name == "any" else guide.for_all
            return Guide(margin, margin, guide.against)
        return None


def _joined(marks: Sequence[Mark]) -> Mark:
    inputs: frozenset[str] = frozenset()
    reached = visible = gains = 0
    for mark in marks:
        inputs |= mark.inputs
        reached |= mark.reached
        visible |= mark.visible
        gains |= mark.gains
    return Mark(inputs, any(mark.is_learned for mark in marks), reached, visible, gains)


def _column_of(whole: torch.Tensor, view: torch.Tensor) -> Column | None:
    """Told by the memory that it covers, since a dummy's columns may all be equal."""

    def footprint(tensor: torch.Tensor) -> tuple[int, set[tuple[int, int]]]:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        return int(tensor.storage_offset()), {(n, step) for n, step in steps if n > 1 and step}

    if view.untyped_storage() is not whole.untyped_storage():
        return None
    offset = int(view.storage_offset() - whole.storage_offset())
    for axis, (size, step) in enumerate(zip(whole.shape, whole.stride(), strict=True)):
        position = offset // step if step and size > 1 else -1
        if 0 <= position < size and footprint(whole.select(axis, position)) == footprint(view):
            return Column(axis, position)
    return None


def _chooser(name: str, args: Sequence[Any]) -> torch.Tensor | None:
    """The boolean tensor that decides how long an operator's result is."""
    if name in ("nonzero", "masked_select"):
        chooser: torch.Tensor = args[name == "masked_select"]
        return chooser
    masks = tensors_in(args[1]) if name == "index" else []
    return next((mask for mask in masks if mask.dtype == torch.bool), None)


def _work(name: str, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> int:
    made = sum(tensor.numel() for tensor in results)
    if name.startswith("scaled_dot_product"):  # a graph spells out the scores
        return made + 2 * math.prod(operands[0].shape[:-1]) * int(operands[1].shape[-2])
    return made

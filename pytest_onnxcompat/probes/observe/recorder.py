"""Writing down an `Observation`. Both the operators and Python's reads are reported to this."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ...core.attribution import Abandoned
from ...model.arguments.call import Tensors
from ...model.eager.taint import TaintTracker
from .observation import Choice, Column, Decision, DecisionPoint, Kind, Lookup, Observation


class Margins(NamedTuple):
    """For a boolean tensor such as `x > 5`: how far `x - 5` is from changing its any() or all()."""

    for_any: float
    for_all: float
    against: float


class Taint(NamedTuple):
    """Where a tensor's values come from."""

    inputs: frozenset[str] = frozenset()
    has_weights: bool = False
    # Sets of modules and parameters, with a bit for each.
    reached: int = 0  # those that the values depend on
    visible: int = 0  # those of them whose share is not negligible
    gains: int = 0  # vectors of weights, which join the two above once they multiply an input
    margins: Margins | None = None
    copied: frozenset[str] = frozenset()  # the inputs whose integers it holds unchanged


UNTAINTED = Taint()


def joined(taints: Iterable[Taint]) -> Taint:
    inputs: frozenset[str] = frozenset()
    has_weights, reached, visible, gains = False, 0, 0, 0
    for taint in taints:
        inputs |= taint.inputs
        has_weights |= taint.has_weights
        reached |= taint.reached
        visible |= taint.visible
        gains |= taint.gains
    return Taint(inputs, has_weights, reached, visible, gains)


class Recorder(TaintTracker[Taint]):
    def __init__(self, forced: DecisionPoint | None) -> None:
        super().__init__()
        self.seen = Observation()
        self.inputs: Tensors = {}  # the model's own copies, which it may write to
        self.integers: Tensors = {}  # the integer inputs as they were before the call
        #: The run is abandoned once the model decides like this, since the rest is of no use.
        self.until: Choice | None = None
        self.has_ended_early = False
        self._forced = forced
        self._turns: Counter[tuple[Kind, str | None, int | None]] = Counter()

    def decision(self, outcome: Any, *values: Any) -> Decision:
        """A decision that was made from these values."""
        taints = list(filter(None, map(self.taint_of, values)))
        taint, margins = joined(taints), taints[0].margins if taints else None
        margin, against = (margins.for_any, margins.against) if margins else (None, None)
        return Decision(outcome, taint.inputs, margin, against, taint.has_weights)

    def note(
        self, kind: Kind, source: str | None, decision: Decision, column: int | None = None
    ) -> Any:
        """Returns the outcome that the model gets, which is reversed at the forced point."""
        point = DecisionPoint(kind, source, column, self._turns[kind, source, column])
        self._turns[kind, source, column] += 1
        self.seen.decisions[point] = decision
        if (point, decision.outcome) == self.until:
            self.has_ended_early = True
            raise Abandoned
        return not decision.outcome if point == self._forced else decision.outcome

    def note_cut(
        self, tensor: torch.Tensor, axis: int, end: object, line: Callable[[], str | None]
    ) -> None:
        """`x[:, :512]` cuts nothing from a shorter example, so 512 is a limit to cross."""
        if type(end) is int and tensor.shape[axis] < abs(end) < sys.maxsize and (at := line()):
            margin = tensor.shape[axis] - abs(end)
            self.note(Kind.LIMIT, at, Decision(False, margin=margin, against=abs(end)))

    def note_lookup(self, indices: torch.Tensor, size: int) -> None:
        taint = self.taint_of(indices)
        if not taint or not indices.numel():
            return
        for name in self.integers.keys() & taint.inputs:
            own, used = self.integers[name].flatten(), indices.flatten().long()
            shifts = (used - own).unique() if len(used) == len(own) else used[:0]
            # `table[ids + 2]` bounds the ids, but `table[hashed(ids)]` does not.
            if len(shifts) == 1 or name in taint.copied or torch.isin(used, own).all():
                shift = int(shifts[0]) if len(shifts) == 1 else 0
                lookup = Lookup(size, shift, _column_of(self.inputs[name], indices))
                self.seen.lookups.setdefault(name, set()).add(lookup)


def _column_of(whole: torch.Tensor, view: torch.Tensor) -> Column | None:
    """Which column `view` is, going by its storage, since a dummy's columns may all be equal."""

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

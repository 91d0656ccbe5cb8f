"""Whether a probe of the second round shows a known fault again, or one of its own.

A fault at a length of 512 shows at 513 too, and its marker should not have to list both. But it
says nothing about a batch of 7, or about a length of 23 if a length of 40 is right.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..core.recording import Case
from ..core.result import Fault
from ..verdict.baseline import Failure

NAMES_OF_REACHING = [
    f"{label} {number}" if number > 1 else label
    for number in range(1, 21)
    for label in ("past a limit", "near overflow", "on an edge")
]


class _Direction(NamedTuple):
    """One way in which an input can differ from the example's."""

    input: str
    axis: int | None  # None for its values
    sign: int

    def extent(self, case: Case) -> float:
        array = case.inputs[self.input]
        if self.axis is not None:
            return float(self.sign * array.shape[self.axis])
        return float((self.sign * array.astype(float)).max(initial=-float("inf")))


def is_alike(fault: Fault, known: Fault) -> bool:
    return Failure.of(fault).is_like(Failure.of(known))


def goes_the_same_way(case: Case, known: Case, example: Case, right: Sequence[Case]) -> bool:
    """Whether `case` has what made `known` fail. The `right` cases have shown no fault."""
    origin = known.origin
    if known is example or (origin and not (origin.is_wide or origin.resizes)):
        return True  # the fault needs nothing special
    if case.origin and case.origin.reaches_piece:
        return False
    for way in _directions(known, example):
        usual, far, own = (way.extent(each) for each in (example, known, case))
        # A fault at an ordinary size is one of a stride or a padding, which comes and goes.
        if origin and origin.resizes and own != usual:
            is_near = not origin.is_wide and way.sign > 0 and own > usual
            if origin.is_routine or is_near:
                return True
        if own > usual and not any(own <= way.extent(other) < far for other in right):
            return True
    return False


def _directions(case: Case, example: Case) -> list[_Direction]:
    """Those in which the case leaves the example: by its sizes, or else by its values."""
    resized = [
        _Direction(name, axis, sign)
        for name, array in case.inputs.items()
        if array.ndim == example.inputs[name].ndim
        for axis in range(array.ndim)
        for sign in (1, -1)
    ]
    changed = [_Direction(name, None, sign) for name in case.inputs for sign in (1, -1)]
    is_by_values = case.origin and case.origin.leaves_range
    for ways in (changed,) if is_by_values else (resized, changed):
        if found := [way for way in ways if way.extent(case) > way.extent(example)]:
            return found
    return []

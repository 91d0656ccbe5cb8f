"""A trace: what the reference computed from its inputs, step by step, in a form without torch."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
INPUT = "input"  # the `operator` of a step that is one of the model's inputs
LOOKUPS = ("embedding", "gather", "index", "Gather")  # how the operators that read a table begin
SAMPLE = 64  # elements of a tensor, by which its equal is looked for


class Sample(NamedTuple):
    """Enough of a tensor to recognise it, even in another shape."""

    dtype: str
    shape: tuple[int, ...]
    values: Array  # flat, from the `positions`. So a small tensor is there whole
    ends: tuple[float, float] | None = None  # its least and its greatest element

    @staticmethod
    def of(array: Array, *, with_ends: bool = False) -> Sample:
        ends = (float(array.min()), float(array.max())) if with_ends and array.size else None
        return Sample(array.dtype.name, array.shape, array.take(positions(array.size)), ends)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@lru_cache(maxsize=256)
def positions(size: int) -> Array:
    """Spread by the golden ratio, since a fixed stride could keep to one column."""
    if size <= SAMPLE:
        return np.arange(size)
    return np.sort((np.arange(SAMPLE) * (math.sqrt(5) - 1) / 2 % 1 * size).astype(np.int64))


class Place(NamedTuple):
    module: str = ""
    module_class: str | None = None
    source: str | None = None  # "file:line"
    function: str = ""  # torch's, as the model called it. It may take many operators


@dataclass(frozen=True, eq=False)
class Step:
    """One value that depends on the inputs' values. Weights and other constants are no steps."""

    operator: str
    parents: tuple[int, ...]  # the earlier steps that it was computed from
    sample: Sample
    place: Place = Place()  # noqa: RUF009 (it is a tuple)
    numbers: tuple[float, ...] = ()  # among its operands, such as the bounds of a clamp
    weights: int = 0  # the elements of its constant operands
    settings: Hashable = None  # equal for steps that do the same, whatever their sizes and weights
    is_view: bool = False  # it only picks or reorders its parent's elements
    is_linear: bool = False  # it is a sum of products, so that any random input shows its faults
    is_elementwise: bool = False
    # Python has read this value, or its shape depends on values. Later steps may have that built
    # in, and so hold only while it stays the same.
    is_assumed: bool = False


class Trace(Protocol):
    @property
    def steps(self) -> Sequence[Step]: ...

    @property
    def inputs(self) -> Mapping[str, int]:
        """The step of each of the model's inputs."""

    @property
    def outputs(self) -> Mapping[str, int]: ...

    def needed(self, steps: Collection[int], given: Collection[int]) -> list[int]:
        """These steps and those before them, back to the given ones, in order."""

    def values(self, steps: Collection[int]) -> dict[int, Array]:
        """What these steps were in the traced call."""

    def constants(self, step: int) -> list[Array]:
        """Its operands that do not depend on the inputs' values."""

    def compute(
        self, steps: Sequence[int], given: Mapping[int, Array], *, is_checked: bool = False
    ) -> Array | None:
        """The last of these steps, from other values. None if the reference rejects those.

        With `is_checked`, also None where their result is undefined, as for ties in a sort.
        """

"""One set of inputs for a graph, with what should come out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from .compare import Array, Arrays, Comparison
from .result import TensorInfo


@dataclass(frozen=True)
class Case:
    name: str
    feed: Arrays  # by graph input
    expected: Arrays  # by graph output
    compared: Arrays  # the same after any postprocessing, under the names that the user knows
    output_names: Mapping[str, str]  # the user's name for each graph output compared as it is
    compare: Callable[[Sequence[Array]], Comparison]  # takes the outputs in the graph's order

    @property
    def description(self) -> str:
        inputs = ", ".join(f"{name} {type_of(name, array)}" for name, array in self.feed.items())
        return f"{self.name} ({inputs or 'no inputs'})"


def type_of(name: str, array: Array) -> TensorInfo:
    return TensorInfo(name, array.dtype.name, array.shape)


@dataclass(frozen=True, eq=False)
class Step:
    """One value that eager torch computed on the way."""

    function: str
    value: Array
    parents: tuple[int, ...]  # the earlier steps that it was computed from
    module: str
    module_class: str | None
    source: str | None
    callers: frozenset[str | None]  # every line that was being run, `source` among them


@dataclass(frozen=True)
class Trace:
    steps: Sequence[Step]
    outputs: Mapping[str, int]  # the step behind each of the model's outputs

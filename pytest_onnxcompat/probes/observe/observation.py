"""What was seen in one eager run."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    BRANCH = auto()  # Python chose by a tensor's values
    NUMBER = auto()  # Python took numbers from a tensor
    EMPTY = auto()  # a selection, which might select nothing
    LIMIT = auto()  # a threshold, a slice's end, or a constant near the line that took a number
    OVERFLOW = auto()  # an exponential, which a graph may compute with less care
    SIZE = auto()  # Python compared a size


class Fork(NamedTuple):
    """A point at which another input could make the model do something else."""

    kind: Kind
    source: str | None  # "file:line", or None inside torch
    column: int | None  # tells the conditions of one line apart
    turn: int  # a line in a loop is a new fork each time


@dataclass(frozen=True)
class Reading:
    """How one run passed a fork."""

    outcome: Hashable
    inputs: frozenset[str] = frozenset()  # those whose values had a say
    margin: float | None = None  # changes its sign with the outcome
    against: float | None = None  # what the comparison was with
    is_learned: bool = False  # whether weights had a say
    is_equality: bool = False
    can_be_forced: bool = True
    is_settled: bool = False  # whether the other way has nothing more to show


class Column(NamedTuple):
    """The part of an input that `select` gives."""

    axis: int
    position: int


class Lookup(NamedTuple):
    """An input's values, plus `shift`, index an axis of this size."""

    size: int
    shift: int
    column: Column | None = None  # where it is not the whole input


@dataclass
class Observation:
    readings: dict[Fork, Reading] = field(default_factory=dict)
    lookups: dict[str, set[Lookup]] = field(default_factory=dict)
    sought: dict[str, set[int]] = field(default_factory=dict)  # as in `ids == image_token`
    hazards: set[str] = field(default_factory=set)  # uses whose result torch leaves undefined
    has_shut_rows: bool = False  # whether any query of an attention saw no key
    operators: list[str] = field(default_factory=list)
    work: list[int] = field(default_factory=list)  # the elements that each operator made
    divisors: set[int] = field(default_factory=set)  # that sizes were divided by
    # Modules that ran, and modules and parameters that weigh in the outputs or are drowned.
    called: set[str] = field(default_factory=set)
    visible: set[str] = field(default_factory=set)
    drowned: set[str] = field(default_factory=set)
    result: bytes = b""  # a digest of the outputs

    @property
    def path(self) -> tuple[list[str], bytes]:
        """Equal for two runs that did the same."""
        return self.operators, self.result

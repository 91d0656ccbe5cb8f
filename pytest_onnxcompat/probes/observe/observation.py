"""What was seen in one run of the model."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    BRANCH = auto()  # Python chose by a tensor's values: `if x.max() > 1`
    NUMBER = auto()  # Python took numbers from a tensor: `x.item()`
    EMPTY = auto()  # a selection, which might select nothing: `x[mask]`
    LIMIT = auto()  # a threshold or the end of a slice: `x.clamp(max=6)`, `x[:, :512]`
    SIZE = auto()  # Python compared a size: `if x.shape[1] > 8`
    REMAINDER = auto()  # Python divided a size: `x.shape[1] % 7`
    TABLE = auto()  # positions, which end with their table: `table[: x.shape[1]]`


class OtherSide(Enum):
    """What lies on the side of a branch that an input did not take."""

    RAISES = auto()  # the branch is an assertion, so no legal input goes there
    # It only warns, perhaps. This is no proof: a crop does nothing to a short input either.
    SAME = auto()
    DIFFERS = auto()  # or may do so, since it could not be forced


class Use(Enum):
    """What a model does with an input of all ones or all zeros."""

    SWITCH = auto()  # it is tested, or added to the scores of a softmax
    FACTOR = auto()  # it multiplies what comes from other inputs
    DATA = auto()  # it meets weights, or a function that no mask goes through


class DecisionPoint(NamedTuple):
    """A place at which another input could make the model do something else."""

    kind: Kind
    source: str | None  # "file:line", or None inside torch
    column: int | None  # tells the conditions of one line apart
    turn: int  # a line in a loop is a new point each time


Choice = tuple[DecisionPoint, Hashable]  # a point with its outcome


@dataclass(frozen=True)
class Decision:
    """What happened at a decision point in one run.

    For `if x.max() > 5` and a maximum of 2, `outcome` is False, `against` is 5 and `margin` is -3.
    """

    outcome: Hashable
    inputs: frozenset[str] = frozenset()  # those whose values it depends on
    margin: float | None = None
    against: float | None = None
    depends_on_weights: bool = False
    is_equality: bool = False
    operator: str | None = None  # that has this limit, or the method that gave this number
    is_upper: bool | None = None  # whether the other side of an operator's limit is above it
    is_followed: bool = True  # False for a number whose further use we cannot see
    can_be_forced: bool = True
    is_assertion: bool = False  # its other side is known to raise, without being forced
    is_settled: bool = False  # a limit that this run has crossed needs no run that stays within it


class Column(NamedTuple):
    """The part `x.select(axis, position)` of an input."""

    axis: int
    position: int


class Lookup(NamedTuple):
    """An input's values, plus `shift`, are indices into an axis of this size."""

    size: int
    shift: int
    column: Column | None = None  # where only one column of the input is used so


@dataclass
class Observation:
    decisions: dict[DecisionPoint, Decision] = field(default_factory=dict)
    lookups: dict[str, set[Lookup]] = field(default_factory=dict)  # by input
    sought: dict[str, set[int]] = field(default_factory=dict)  # as in `ids == image_token`
    uses: dict[str, set[Use]] = field(default_factory=dict)  # by input
    hazards: set[str] = field(default_factory=set)  # uses whose result torch leaves undefined
    has_masked_rows: bool = False  # whether an attention's mask hid every key from some query
    operators: list[str] = field(default_factory=list)
    work: list[int] = field(default_factory=list)  # the number of elements that each operator made
    divisors: set[int] = field(default_factory=set)  # as the 8 of `x.shape[1] % 8`
    called: set[str] = field(default_factory=set)  # the modules that ran
    # The modules and parameters that the outputs depend on, by whether their share is noticeable.
    visible: set[str] = field(default_factory=set)
    negligible: set[str] = field(default_factory=set)
    result: bytes = b""  # a digest of the outputs

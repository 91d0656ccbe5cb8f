"""A recording: all that a check needs, as plain data. And what only a live model can add to it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .result import Fault, Goal, Metric, TensorInfo
from .trace import Trace

Array = NDArray[Any]
Arrays = Mapping[str, Array]
EVALUATOR = "the ONNX reference"  # its name as a witness, and so as a `Recording.reference`
_INPUTS_SHOWN = 3
_HALVES = frozenset({"float16", "bfloat16"})


class Precision(StrEnum):
    """Of a graph that computes in less than float32. Listed from the coarsest."""

    QUANTISED = "quantised"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


def coarsest(precisions: Collection[Precision | None]) -> Precision | None:
    return next((precision for precision in Precision if precision in precisions), None)


class Guard(NamedTuple):
    """A condition that the exporter assumed for an axis of a model's input."""

    input: str
    axis: int
    size: int  # one that breaks it
    condition: str


@dataclass(frozen=True)
class Graph:
    path: Path
    inputs: tuple[TensorInfo, ...]  # without the weights that old files list among them
    outputs: tuple[TensorInfo, ...]
    opset: int | None
    ir_version: int
    values_read: frozenset[str]  # the inputs whose values, not just shapes, reach an output
    precisions: Mapping[str, Precision] = field(default_factory=dict)  # of the outputs with one
    has_float16: bool = False
    external_files: Mapping[str, int] = field(default_factory=dict)  # each with its least size
    modules: Mapping[str, str] = field(default_factory=dict)  # the class of each torch module
    baked_at: tuple[str, ...] = ()  # the lines at which a trace turned a tensor into a constant
    # The most that the exporter allowed an axis of a model's input, where nobody asked it to.
    narrowed: Mapping[tuple[str, int], int] = field(default_factory=dict)
    guards: tuple[Guard, ...] = ()

    @property
    def precision(self) -> Precision | None:
        return coarsest(self.precisions.values())

    def input(self, name: str | None) -> TensorInfo | None:
        return next((info for info in self.inputs if info.name == name), None)

    def named(self, outputs: Sequence[Array]) -> dict[str, Array]:
        return {info.name: array for info, array in zip(self.outputs, outputs, strict=True)}


@dataclass(frozen=True)
class Origin:
    """How an automatic probe differs from the example."""

    special: str
    is_wide: bool = True  # False for those that stay near the example
    leaves_range: bool = False  # whether its values may be outside the example's range
    resizes: bool = False
    changed: tuple[str, ...] = ()  # the inputs
    has_new_integers: bool = False
    leeway: float = 0  # the scaled error that rounding might explain, if eager torch is sensitive
    # The rest is for the probes of the second round.
    goal: str | None = None
    other_goals: tuple[str, ...] = ()  # that are met only if a backend gets this probe
    is_routine: bool = False  # one size of many, with nothing special about it
    doubt: str | None = None  # where the input may be illegal, how the user can say whether it is
    needs_only_numbers: bool = False  # any finite result is right for it
    reaches_piece: bool = False  # one that differs, and that no earlier probe gets to
    is_corner: bool = False  # of a profile, and so only for a backend that has it

    def may_repeat(self, known: Origin | None) -> bool:
        """Whether a fault on another case, if it shows here alike, is taken to be the same one."""
        if self.goal:  # see `execute/repeats.py`
            return False
        if known is None or not known.resizes:
            return (self.is_wide or self.has_new_integers) and not (known and known.is_wide)
        return self.is_wide and not known.is_wide and (self.resizes or self.has_new_integers)


class Role(StrEnum):
    PROBE = "probe"  # or the example
    DATA = "data"
    STEP = "step"


@dataclass(frozen=True)
class Case:
    """The example or a probe, with what should come out. The names are the model's own."""

    name: str
    inputs: Arrays
    outputs: Arrays = field(default_factory=dict)  # none where there is nothing to compare with
    postprocessed: Arrays | None = None
    origin: Origin | None = None  # None for the user's own
    # By output, the elements that are left out: near ties, and the padding of a causal attention.
    undecided: Arrays = field(default_factory=dict)
    role: Role = Role.PROBE
    is_sensitive: bool = False  # a step by which eager torch itself has magnified rounding
    is_certain: bool = False  # whether the user has given its outputs, and no runtime

    @property
    def compared(self) -> Arrays:
        return self.outputs if self.postprocessed is None else self.postprocessed


@dataclass(frozen=True)
class EagerTime:
    """Eager torch's median for the example, which means nothing beside another machine's times."""

    seconds: float
    machine: str


@dataclass(frozen=True)
class Sampling:
    """What is known of the random outputs of a model that samples."""

    draws: Arrays  # by output, a summary of eager torch's draws on the example
    frozen: tuple[str, ...] = ()  # those of them that no random operator of the graph leads to
    can_pin: bool = False  # whether the cases' outputs are those for the graph's pinned noise
    quiet: Arrays = field(default_factory=dict)  # the example's outputs with no normal noise


@dataclass(frozen=True)
class PieceGoal:
    """One kind of piece, such as all the GELUs of a model."""

    output: str  # in the graph of the pieces
    goal: str
    nodes: int  # of the whole graph, that it stands for
    limits: tuple[str, ...] = ()  # the goals that no probe has met, and this piece does
    # The draws on which it differs on onnxruntime, and what the search has made of that.
    known_draws: tuple[int, ...] = ()
    outcome: Goal | None = None


@dataclass(frozen=True)
class Pieces:
    """The distinct pieces of a graph, side by side. Each array has the draws as its first axis."""

    graph: Graph
    inputs: Arrays
    expected: Arrays
    allowed: Arrays  # each element's error. Infinite for those that are not compared
    goals: tuple[PieceGoal, ...] = ()
    nodes: int = 0  # of the whole graph, without those that compute constants or sizes
    linear: int = 0  # those of them whose faults any input shows


@dataclass(frozen=True)
class Recording:
    graph: Graph
    # The graph's name for each of the model's inputs and outputs that it has.
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    cases: tuple[Case, ...]  # the example first
    notes: tuple[str, ...] = ()
    reference: str | None = None  # the runtime that the expected outputs are from, if any
    is_reference_chosen: bool = False  # by the user, who then needs no second opinion on it
    model_file: str | None = None  # where the model is another file than the graph's
    # By output, where that file has 16-bit floats, and so gives no exact result to compare with.
    model_precisions: Mapping[str, Precision] = field(default_factory=dict)
    unchecked: tuple[str, ...] = ()
    casts: bool = False  # whether the graph may have another float type than the model at its ends
    transform: str | None = None
    untransformed: Recording | None = None
    # What was found before any backend: faults that fail them all, and float16's headroom.
    faults: tuple[Fault, ...] = ()
    metrics: tuple[Metric, ...] = ()
    eager_time: EagerTime | None = None
    sampling: Sampling | None = None
    left_out: tuple[str, ...] = ()  # the random outputs, which are not compared call by call
    carry: Mapping[str, str] = field(default_factory=dict)  # input: an output of the step before
    # Where a model is several graphs: the one that runs first, and by input, which of the outputs
    # so far this one starts from.
    before: Recording | None = None
    handed: Mapping[str, str] = field(default_factory=dict)
    part: str | None = None  # such as "encoder"
    unpinned: Graph | None = None  # the user's own, where `graph` is a copy with pinned noise
    logits: str | None = None  # the output from which greedy tokens are chosen
    goals: tuple[Goal, ...] = ()
    # Probes that a backend gets only if it passes the cases, so that a known fault does not show
    # again under dozens of names. They calibrate no transform and count towards no metric.
    second_round: tuple[Case, ...] = ()
    pieces: Pieces | None = None

    @property
    def parts(self) -> tuple[Recording, ...]:
        """In the order that they run."""
        return (*self.before.parts, self) if self.before else (self,)

    def is_beside_logits(self, output: str) -> bool:
        """Whether it is a cache or an encoder's result, in a generation."""
        return bool(self.logits or self.part) and output != self.logits

    @property
    def legal_second_round(self) -> list[Case]:
        return [case for case in self.second_round if not (case.origin and case.origin.doubt)]

    @cached_property
    def has_data(self) -> bool:
        return any(case.role is Role.DATA for case in self.cases)

    @property
    def precision(self) -> Precision | None:
        return coarsest([self.graph.precision, *self.model_precisions.values()])

    def precision_of(self, output: str) -> Precision | None:
        """What `postprocess` gives may come from any of the graph's outputs."""
        if self.cases[0].postprocessed is not None:
            return self.precision
        own = self.graph.precisions.get(self.outputs.get(output, ""))
        return coarsest([own, self.model_precisions.get(output)])

    def input_info(self, name: str) -> TensorInfo | None:
        return self.graph.input(self.inputs.get(name))

    def feed(self, case: Case) -> Arrays:
        feed = {theirs: case.inputs[ours] for ours, theirs in self.inputs.items()}
        for info in self.graph.inputs if self.casts else ():
            if is_cast(feed[info.name].dtype.name, info.dtype):
                with np.errstate(over="ignore"):  # the audit says so
                    feed[info.name] = feed[info.name].astype(info.dtype)
        return feed

    def feeds(self) -> Iterator[Arrays]:
        """For building an engine: the probes, and the other cases that stretch a range of sizes."""
        ranges: dict[tuple[str, int], tuple[int, int]] = {}
        last: dict[tuple[str, int, int], Case] = {}
        given = {id(case) for case in self.cases if case.role is Role.PROBE}
        for case in (*self.cases, *self.legal_second_round):
            feed = self.feed(case)
            if id(case) in given:
                yield feed
            for name, array in feed.items():
                # A small integer may be a size itself, whose range an engine needs as well.
                values = (
                    array.ravel().tolist() if array.dtype.kind == "i" and array.size <= 8 else []
                )
                for axis, size in enumerate([*array.shape, *values]):
                    low, high = ranges.get((name, axis), (size, size))
                    ranges[name, axis] = min(low, size), max(high, size)
                    if not low <= size <= high:
                        last[name, axis, size > high] = case
        stretching = {id(case): case for case in last.values() if id(case) not in given}
        yield from map(self.feed, stretching.values())

    def expected(self, case: Case) -> Arrays:
        """By graph output."""
        return {self.outputs[n]: array for n, array in case.outputs.items() if n in self.outputs}

    def named(self, outputs: Sequence[Array]) -> dict[str, Array]:
        """A backend's outputs under the model's names."""
        by_name = self.graph.named(outputs)
        named = {ours: by_name[theirs] for ours, theirs in self.outputs.items()}
        for ours, wanted in self.output_casts.items():
            if named[ours].dtype.name == wanted[0]:
                named[ours] = named[ours].astype(wanted[1])
        return named

    @cached_property
    def output_casts(self) -> dict[str, tuple[str, str]]:
        """By the model's output: the graph's type, and the model's."""
        declared, example = {i.name: i.dtype or "" for i in self.graph.outputs}, self.cases[0]
        types = {
            ours: (declared[theirs], example.outputs[ours].dtype.name)
            for ours, theirs in self.outputs.items()
            if self.casts and ours in example.outputs
        }
        return {ours: pair for ours, pair in types.items() if is_cast(*pair)}

    def describe(self, case: Case) -> str:
        """Of many inputs, only the first few that a probe changed."""
        names = list(self.inputs)
        if len(names) > _INPUTS_SHOWN and case.origin:
            names = [name for name in names if name in case.origin.changed] or names
        shown = [f"{self.inputs[n]} {type_of(n, case.inputs[n])}" for n in names[:_INPUTS_SHOWN]]
        more = ", ..." if len(shown) < len(self.inputs) else ""
        return f"{case.name} ({', '.join(shown) or 'no inputs'}{more})"


def is_cast(one: str | None, other: str | None) -> bool:
    """Whether a graph and its model may differ by these types: floats, of which one is a half."""
    types = {one, other}
    return len(types) == 2 and bool(types & _HALVES) and types <= {*_HALVES, "float32", "float64"}


def type_of(name: str, array: Array) -> TensorInfo:
    return TensorInfo(name, array.dtype.name, array.shape)


class LiveModel(Protocol):
    """The model behind a recording, where it is at hand."""

    @property
    def is_random(self) -> bool: ...

    @property
    def before(self) -> LiveModel | None:
        """The one behind the recording's `before`."""

    def postprocessed(self, case: Case, outputs: Arrays) -> Arrays: ...

    def in_float64(self, case: Case) -> Arrays: ...

    def scatters(self, case: Case, output: str) -> Iterator[Array]:
        """By element, how far other roundings have moved it so far. Each costs further runs."""

    def explained(self, fault: Fault, case: Case, actual: Arrays) -> Fault: ...

    def median_seconds(self, case: Case) -> float | None: ...

    def trace(self, case: Case) -> Trace | None: ...

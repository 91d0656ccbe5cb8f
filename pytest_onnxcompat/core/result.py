"""Stages, statuses and the frozen records that the rest of the package shares."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

EXAMPLE = "example"  # the probe name of the inputs that a model is exported with
UNCHECKED = "unchecked"  # what the fault of a starred cell is about, in a strict run
NO_TRANSFORM, TRANSFORMS = "none", ("fp16", "int8", "slim", "ir9")
EXPORTERS = ("dynamo", "torchscript")


class Stage(StrEnum):
    REFERENCE = "reference"
    EXPORT = "export"
    VALIDATE = "validate"
    TRANSFORM = "transform"
    LOAD = "load"
    COMPILE = "compile"
    RUN = "run"
    COMPARE = "compare"

    @property
    def order(self) -> int:
        return list(Stage).index(self)


class Cause(StrEnum):
    ERROR = "error"
    MISMATCH = "mismatch"
    CRASH = "crash"
    TIMEOUT = "timeout"

    @property
    def is_fatal(self) -> bool:
        """Whether the failure cost a process."""
        return self in (Cause.CRASH, Cause.TIMEOUT)


class Symptom(StrEnum):
    NON_FINITE = "non-finite"  # a NaN or infinity that the other side does not have
    INVALID = "invalid"  # the ONNX checker rejects the graph
    UNMATCHED = "unmatched"  # its inputs or outputs cannot be paired with the model's
    OVERFLOW = "overflow"  # float16 cannot hold one of its values
    TIES = "ties"  # eager torch differs as much if it orders equal scores otherwise


class Party(StrEnum):
    """The `about` of a fault that says nothing of the conversion."""

    TEST = "test"
    PLUGIN = "plugin"
    MACHINE = "machine"


class Status(StrEnum):
    """Listed from worst to best."""

    FAIL = "fail"
    FIXED = "fixed"
    GAP = "gap"
    BUILT = "built"
    SKIP = "skip"
    RAN = "ran"
    PASS = "pass"

    @property
    def order(self) -> int:
        return list(Status).index(self)

    @property
    def is_red(self) -> bool:
        return self in (Status.FAIL, Status.FIXED)


class GoalState(StrEnum):
    MET = "met"
    RULED_OUT = "ruled out"  # by the model or by the user
    UNMET = "unmet"


@dataclass(frozen=True)
class Goal:
    """Something that the probes were to reach, such as one end of an axis."""

    goal: str
    state: GoalState = GoalState.MET
    reason: str | None = None  # of an unmet goal, the sentence of its star


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's type. A size is a number, the name of a symbolic size, or None if unknown."""

    name: str
    dtype: str | None
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype or '?'}[...]"
        sizes = ",".join("?" if size is None else _brief(str(size)) for size in self.shape)
        return f"{self.dtype or '?'}[{sizes}]"


def _brief(size: str) -> str:
    """Shape inference may name a size by a formula of hundreds of characters."""
    return size if len(size) <= 60 else f"{size[:20]}..."


@dataclass(frozen=True)
class Interface:
    """What the callers of a graph rely on."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    opsets: Mapping[str, int]  # by domain, of which the standard one is "ai.onnx"
    ir_version: int
    # Where a model is several graphs, this is the last. These run before it, such as "encoder".
    earlier: Mapping[str, Interface] = field(default_factory=dict)
    only_for: str | None = None  # a backend, where the test can make another graph for each


@dataclass(frozen=True)
class Runtime:
    """What a backend turned out to be, once it was started."""

    distribution: str
    version: str
    edition: str | None = None  # shown before the version, where one backend has several runtimes
    cannot_run: str | None = None  # why engines can only be built here
    gpu: str | None = None
    is_pinned: bool = False  # whether it is another release than the one installed beside us


@dataclass(frozen=True)
class Fault:
    """One thing that went wrong. A cell has several where several probes or outputs fail."""

    stage: Stage
    cause: Cause
    message: str
    probe: str | None = None
    output: str | None = None
    operator: str | None = None
    about: str | None = None  # the kind of fault, where a stage has several
    hint: str | None = None
    has_marker: bool = False  # whether an `onnx_gap` covers it
    # False for a broken installation, which says nothing about the model.
    is_about_model: bool = True
    is_change: bool = False  # from the baseline, so that only an update of that accepts it
    # Clues for a diagnosis. Unlike `about`, they do not tell one recorded failure from another.
    node: str | None = None
    source: str | None = None
    symptom: Symptom | None = None
    rule_out: str | None = None  # how to say that the automatic probe behind it is illegal input
    size: float | None = None  # of a mismatch of values, as its largest scaled error
    is_drift: bool = False  # whether its step is right from eager torch's state
    repeats: int = 0  # the later calls, over data or steps, that show the same fault
    part: str | None = None  # the graph that has it, where a model is several
    gist: tuple[str, ...] = ()  # what tells a runtime's error from its others, on any graph
    # The dynamic axes that torch found to be static: the name of a `Dim`, or an index and a size.
    static_axes: tuple[str | tuple[int, int], ...] = ()

    def with_line(self, line: str, **changes: Any) -> Fault:
        """With one more line in its message."""
        return replace(self, message=f"{self.message}\n{line}", **changes)

    def in_part(self, part: str | None) -> Fault:
        return self.with_line(f"in the {part} graph", part=part) if part else self

    @property
    def operators(self) -> list[str]:
        return self.operator.split(", ") if self.operator else []

    @property
    def party(self) -> Party | None:
        return next((party for party in Party if party == self.about), None)

    @property
    def is_of_values(self) -> bool:
        """Whether an output has the right shape and type, and merely other numbers."""
        is_mismatch = (self.stage, self.cause) == (Stage.COMPARE, Cause.MISMATCH)
        is_finite = self.symptom is not Symptom.NON_FINITE
        return is_mismatch and is_finite and self.output is not None and not self.about

    @property
    def is_excusable(self) -> bool:
        return self.is_about_model and self.stage is not Stage.REFERENCE and not self.is_change


class StageError(Exception):
    """Ends a cell at the stage of its faults."""

    def __init__(self, *faults: Fault) -> None:
        super().__init__(*faults)
        self.faults = faults

    def __str__(self) -> str:
        return "\n".join(fault.message for fault in self.faults)


class BackendUnavailable(Exception):
    """This machine lacks something that the runtime needs. The cell is skipped, not failed."""


class CheckFailed(AssertionError):
    """Raised by `check` for a cell that is a `fail`."""


class CannotGoOn(BaseException):
    """This machine cannot run the model. Not an Exception, so that a test does not swallow it."""


def mistake(message: str) -> StageError:
    """An error in how the test calls us."""
    return StageError(Fault(Stage.REFERENCE, Cause.ERROR, message, about=Party.TEST))


@dataclass(frozen=True)
class OutputResult:
    """How one output compared on one probe. Errors are None where they have no finite value."""

    name: str
    probe: str
    max_abs_error: float | None = None
    max_scaled_error: float | None = None
    share_of_limit: float | None = None  # above 1 where the limit was exceeded
    differing: int = 0
    elements: int = 0
    # For a mismatch: rows of digits, from 0 (within the limit) to 9 (far beyond it).
    error_map: tuple[str, ...] = ()
    is_wide: bool = False  # whether the probe is an automatic one that is far from the example
    is_uncounted: bool = False  # whether the output's metrics leave this call out


@dataclass(frozen=True)
class OnlyRounding:
    """An output that is over the default tolerance, and passes because of its float64 result."""

    output: str
    probe: str
    backend_error: float  # both are scaled errors against float64
    eager_error: float


@dataclass(frozen=True)
class Metric:
    """A figure over all the calls of a check, and the least that it may be."""

    name: str
    output: str | None
    value: float
    limit: float | None = None


@dataclass(frozen=True)
class Latency:
    """Seconds for the example, on a warmed engine."""

    median: float
    p95: float
    eager: float | None = None
    noise: float | None = None  # the width of the middle half of the runs
    machine: str | None = None  # times are comparable only where this and the GPU are alike


@dataclass(frozen=True)
class LayerError:
    """The error that one node adds in reduced precision, relative to its result."""

    node: str
    op_type: str
    module: str | None
    error: float


@dataclass(frozen=True)
class Diagnosis:
    blame: str = "unknown"
    evidence: str = ""
    op_type: str | None = None
    node: str | None = None
    node_details: str | None = None
    module: str | None = None
    module_class: str | None = None
    source: str | None = None
    unsupported: tuple[str, ...] = ()  # every operator that does not load, if there are several
    reproducer: str | None = None
    reduced_nodes: int | None = None
    total_nodes: int | None = None
    artifacts: str | None = None
    notes: tuple[str, ...] = ()
    layers: tuple[LayerError, ...] = ()  # in the graph's order
    keep: tuple[str, ...] = ()  # nodes that mend the cell if they stay in float32
    is_redrawn: bool = False  # whether the reproducer has random weights and inputs, or real ones


@dataclass(frozen=True)
class Remedy:
    """A change that was tried. One that works has passed the whole check."""

    change: str  # what to paste
    works: bool
    price: str | None = None
    what: str = ""  # the change in words
    has_code: bool = False  # whether `change` refers to functions of remedy.py
    is_best: bool = False  # of those that work. The artifacts hold its graph and its code
    is_only_built: bool = False  # the backend cannot run here
    error: float | None = None  # the largest scaled one; onnxruntime's, if it was only built
    fails_later_at: Stage | None = None  # if it got past the failure, and then met another
    leads_to_best: bool = False  # if it failed alone, and is the first part of the best one
    tried_only_on: str | None = None  # in old reports: a part of the model, on which it failed
    kinds: tuple[str, ...] = ()  # of each of its steps, such as "decomposition"
    code: str | None = None  # if it works: a remedy.py that makes the change without this package
    metric: Metric | None = None  # the one closest to its limit, if metrics judged the outputs


@dataclass(frozen=True)
class Environment:
    python: str
    packages: Mapping[str, str]
    gpu: str | None = None
    is_pinned: bool = False  # whether the runtime came from an environment of its own


@dataclass(frozen=True)
class Cell:
    """One model on one backend."""

    model: str
    backend: str
    status: Status
    environment: Environment
    runtime: str | None = None
    runtime_version: str | None = None
    runtime_edition: str | None = None
    cannot_run: str | None = None  # why the backend could not run anything on this machine
    exporter: str | None = None
    opset: int | None = None
    seed: int = 0
    name: str | None = None  # the check's, where it has one
    stage: Stage | None = None
    cause: Cause | None = None
    message: str = ""
    faults: tuple[Fault, ...] = ()
    reasons: tuple[str, ...] = ()  # those of the gaps that decided the status
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # changes against the baseline that are not failures
    outputs: tuple[OutputResult, ...] = ()
    seconds: Mapping[str, float] = field(default_factory=dict)
    diagnosis: Diagnosis | None = None
    unchecked: tuple[str, ...] = ()  # what a reader would take for checked, and was not
    transform: str | None = None
    metrics: tuple[Metric, ...] = ()
    latency: Latency | None = None
    export_reused: bool = False  # whether the graph came from the cache
    why_not_reusable: str | None = None  # what keeps a dynamo export out of the cache
    remedies: tuple[Remedy, ...] = ()  # in the order tried
    goals: tuple[Goal, ...] = ()  # of the search for probes
    interface: Interface | None = None
    placement: Mapping[str, int] = field(default_factory=dict)  # the nodes for each provider
    options: Mapping[str, Any] = field(default_factory=dict)  # the backend's, from `onnx_options`

    @property
    def is_starred(self) -> bool:
        return self.status is Status.PASS and bool(self.unchecked)

    @property
    def operator(self) -> str | None:
        """The operator that the failing stage itself named."""
        return next((fault.operator for fault in self.faults if fault.operator), None)

    @property
    def lacks_backend(self) -> bool:
        return self.runtime is None and self.cannot_run is not None


def worst(cells: Iterable[Cell]) -> Cell:
    return min(cells, key=lambda cell: cell.status.order)


def largest_error(cell: Cell, *, near_example: bool = False) -> float | None:
    """Runs are held against each other near the example, where the probes seldom change."""
    errors = [o.max_scaled_error for o in cell.outputs if not (near_example and o.is_wide)]
    return max((error for error in errors if error is not None), default=None)

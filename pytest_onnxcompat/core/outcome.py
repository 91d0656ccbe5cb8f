"""What the stages of a check found, before the judge turns it into a cell."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

from .attribution import WatcherError, fault_of
from .progress import doing
from .result import (
    BackendUnavailable,
    Fault,
    Goal,
    GoalState,
    Interface,
    Latency,
    Metric,
    OutputResult,
    Runtime,
    Stage,
    StageError,
)

if TYPE_CHECKING:
    from .recording import Origin

OWN, REDRAWN = "own", "redrawn"


@dataclass(frozen=True)
class Outcome:
    exporter: str | None = None
    opset: int | None = None
    transform: str | None = None
    weights: str | None = None  # OWN or REDRAWN. An early recording does not say
    rounding: float = 0  # the scaled error of one rounding, in a graph with 16-bit floats
    export_reused: bool = False
    why_not_reusable: str | None = None
    runtime: Runtime | None = None
    reached: Stage = Stage.REFERENCE  # the last stage that was entered
    skipped: str | None = None  # why there can be no verdict on this machine
    faults: tuple[Fault, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # changes that are not failures
    unchecked: tuple[str, ...] = ()
    noise_star: str | None = None  # of those, the one that any graph of a model that samples gets
    goals: tuple[Goal, ...] = ()  # a backend's word on a goal follows the search's
    origins: Mapping[str | None, Origin] = field(default_factory=dict)  # of the automatic probes
    outputs: tuple[OutputResult, ...] = ()
    metrics: tuple[Metric, ...] = ()
    seconds: Mapping[str, float] = field(default_factory=dict)  # by stage
    latency: Latency | None = None
    interface: Interface | None = None
    placement: Mapping[str, int] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    # An exception that no stage expected. It is among the faults too, but pytest can only show
    # its traceback if it is raised again.
    error: Exception | None = None

    @property
    def settled_goals(self) -> tuple[Goal, ...]:
        """The last word on each. None is met by a backend that compared nothing."""
        last = {goal.goal: goal for goal in self.goals}.values()
        return tuple(goal for goal in last if self.outputs or goal.state is not GoalState.MET)

    @property
    def stars(self) -> tuple[str, ...]:
        """All that was left unchecked, the unmet goals included."""
        unmet = (g.reason or g.goal for g in self.settled_goals if g.state is GoalState.UNMET)
        return tuple(dict.fromkeys((*self.unchecked, *unmet)))

    def __add__(self, later: Outcome) -> Outcome:
        """Lists are joined and times added. Of any other fact, the later one counts."""
        facts: dict[str, Any] = {
            name: (*own, *new) if isinstance(own := getattr(self, name), tuple) else new or own
            for name, new in vars(later).items()
        }
        facts["reached"] = max(self.reached, later.reached, key=lambda stage: stage.order)
        summed = {stage: self.seconds.get(stage, 0) + s for stage, s in later.seconds.items()}
        facts["seconds"] = {**self.seconds, **summed}
        return Outcome(**facts)


class Tracker:
    """Builds the outcome of one piece of work. `with Tracker()` records whatever ends it early."""

    def __init__(self, so_far: Outcome | None = None) -> None:
        self.outcome = so_far or Outcome()

    def add(self, **facts: Any) -> None:
        self.outcome += Outcome(**facts)

    @contextlib.contextmanager
    def stage(self, stage: Stage) -> Iterator[None]:
        __tracebackhide__ = True
        started = time.perf_counter()
        try:
            # Only the model's own warnings are for the project's filters to judge.
            action: Literal["ignore"] | None = None if stage is Stage.REFERENCE else "ignore"
            with doing(stage.value), warnings.catch_warnings(action=action):
                yield
        finally:
            self.add(reached=stage, seconds={stage.value: time.perf_counter() - started})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, StageError):
            self.add(faults=error.faults)
        elif isinstance(error, BackendUnavailable):
            self.add(skipped=str(error))
        elif isinstance(error, WatcherError):
            self.add(faults=(fault_of(error, self.outcome.reached),), error=error.__cause__)
        elif isinstance(error, Exception):
            self.add(faults=(fault_of(error, self.outcome.reached),), error=error)
        return isinstance(error, Exception | WatcherError)

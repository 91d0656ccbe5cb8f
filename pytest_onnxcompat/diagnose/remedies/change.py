"""A kind of remedy, and a change to a check. That is kept as source code, which is what is run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Flag, IntEnum, auto
from typing import Any, Generic, TypeVar

from ...core.recording import Graph, Recording
from ...core.result import Cause, Cell, Fault, Stage, Status, Symptom
from ...execute.backend import Prepared
from ..failed_check import Clues

T = TypeVar("T")
WITHOUT_GRADIENTS = "@torch.no_grad()"


class Failure(Flag):
    NOT_EXPORTED = auto()
    BRANCHES_ON_DATA = auto()
    EXPORT_DIED = auto()
    INVALID = auto()
    TOO_NEW = auto()
    REFUSED = auto()
    WRONG_GRAPH = auto()
    WRONG_ON_BACKEND = auto()
    TOO_COARSE = auto()


class Odds(IntEnum):
    """That a change mends the failure. Changes are tried in this order."""

    KNOWN = 1  # the diagnosis has found this cure
    GOOD = 2  # the failure points at it
    FAIR = 3
    POOR = 4
    SLIGHT = 5


class Cost(IntEnum):
    """How much a change gives up, by which one remedy is preferred to another."""

    NOTHING = 0
    SOME = 1  # speed or memory. The search is content with this
    NARROWER = 2  # some sizes, or a part of the check
    FIXED = 3  # all sizes but one, or another backend
    PRETENCE = 4  # an axis stays dynamic in the graph, though the model takes only one size


@dataclass(frozen=True)
class Step:
    """One thing that is changed, in words."""

    what: str
    price: str | None
    cost: Cost
    kind: str = field(default="", compare=False)


@dataclass(frozen=True)
class Change:
    steps: tuple[Step, ...] = ()
    odds: Odds | None = field(default=None, compare=False)  # if not the usual ones for its kind
    # These need a new export.
    statements: tuple[str, ...] = ()  # about `model`, for the line before the check
    cast: Any = None  # the type of torch's that the float inputs get
    keywords: Mapping[str, str] = field(default_factory=dict)  # of the check, as source code
    decomposed: tuple[str, ...] = ()  # the names of aten operators
    infers_axes: bool | None = None  # as an export with a decomposition always does
    axes: Sequence[Any] | None = None  # the dynamic axes, if they are other than the check's
    repeats: Graph | None = None  # the graph that remedy.py is to export, in place of the check
    # These start from the exported graph.
    keep: Sequence[str] | None = None  # in float32. Empty until the nodes have been found
    transforms: tuple[str, ...] = ()  # to follow those of the check
    inlined: tuple[str, ...] = ()  # the ONNX operators that the transform `inline` replaces
    options: Mapping[str, Any] = field(default_factory=dict)  # of the backend

    def __add__(self, later: Change) -> Change:
        """Tuples and dicts are joined. Of anything else, the later one counts."""
        joined: dict[str, Any] = {}
        for name in (item.name for item in fields(self)):
            own, new = getattr(self, name), getattr(later, name)
            joined[name] = own + new if isinstance(own, tuple) else own if new is None else new
            if isinstance(own, dict):
                joined[name] = own | new
        if self.axes is not None and later.axes is not None:  # the later step says it all
            outdated = ("narrower_axes", "fixed_sizes", *(() if later.axes else ("no_limits",)))
            joined["steps"] = (*(s for s in self.steps if s.kind not in outdated), *later.steps)
            joined["infers_axes"] = joined["infers_axes"] and bool(later.axes)
        return Change(**joined)

    def goes_with(self, later: Change) -> bool:
        """Whether that adds something, and undoes nothing."""
        agree = all(self.keywords.get(key, new) == new for key, new in later.keywords.items())
        return agree and later.steps[0] not in self.steps

    def extends(self, first: Change) -> bool:
        return self.steps[: len(first.steps)] == first.steps != self.steps

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(step.kind for step in self.steps)

    @property
    def what(self) -> str:
        return " and ".join(step.what for step in self.steps)

    @property
    def cost(self) -> Cost:
        return max(step.cost for step in self.steps)

    @property
    def alters_model(self) -> bool:
        return any(line.startswith("model.") for line in self.statements)

    @property
    def needs_export(self) -> bool:
        return bool(self.statements or self.keywords) or self.axes is not None

    @property
    def captures(self) -> bool:
        """Whether it goes by way of torch.export, which no keyword of a check can ask for."""
        return bool(self.decomposed or self.infers_axes)


@dataclass(frozen=True)
class Trial:
    """A check with a change. The failed check itself is the trial of an empty one."""

    change: Change
    cell: Cell  # as if the test had no gaps and no baseline
    prepared: Prepared
    witnessed: Cell | None = None  # onnxruntime's, where the backend could only build
    clues: Clues = field(default_factory=Clues)

    @property
    def works(self) -> bool:
        cells = filter(None, [self.cell, self.witnessed])
        return all(cell.status in (Status.PASS, Status.BUILT) for cell in cells)

    @property
    def compared(self) -> Cell:
        return self.witnessed or self.cell

    @property
    def fault(self) -> Fault:
        return self.compared.faults[0]

    @property
    def parts(self) -> tuple[Recording, ...]:
        return self.prepared.comparer.recording.parts if self.prepared.comparer else ()

    @property
    def failure(self) -> Failure:
        """Empty where no change could help."""
        fault, blame = self.fault, self.clues.found.blame
        live = self.prepared.comparer and self.prepared.comparer.live
        is_chance = live and live.is_random and fault.cause is Cause.MISMATCH
        if is_chance or fault.symptom is Symptom.TIES:  # another graph would agree only by luck
            return Failure(0)
        if fault.about == "GuardOnDataDependentSymNode":  # the class of torch's error
            return Failure.BRANCHES_ON_DATA
        if fault.stage is Stage.EXPORT:
            return Failure.NOT_EXPORTED if fault.cause is Cause.ERROR else Failure.EXPORT_DIED
        if fault.symptom is Symptom.OVERFLOW or blame == "transform":
            return Failure.TOO_COARSE
        if fault.stage.order < Stage.LOAD.order:
            is_invalid = fault.stage is Stage.VALIDATE and fault.about != "lost state"
            return Failure.INVALID if is_invalid else Failure(0)
        if fault.stage.order < Stage.RUN.order:
            return Failure.TOO_NEW if fault.about == "version" else Failure.REFUSED
        blamed = {"exporter": Failure.WRONG_GRAPH, "backend": Failure.WRONG_ON_BACKEND}
        return blamed.get(blame, Failure.WRONG_GRAPH | Failure.WRONG_ON_BACKEND)


Offer = Callable[[T, Trial], Iterable[Change]]


class Catalogue(Generic[T]):
    """The kinds of remedy that work on a `T`.

    Each is one function, which yields its changes with their words and price wherever it applies.
    """

    def __init__(self) -> None:
        self.kinds: list[tuple[Offer[T], Failure, Odds]] = []

    def remedy(self, failures: Failure, odds: Odds) -> Callable[[Offer[T]], None]:
        return lambda offer: self.kinds.append((offer, failures, odds))

    def changes(self, subject: T, trial: Trial) -> Iterator[Change]:
        for offer, failures, odds in self.kinds:
            for change in offer(subject, trial) if failures & trial.failure else ():
                steps = tuple(replace(s, kind=s.kind or offer.__name__) for s in change.steps)
                yield replace(change, steps=steps, odds=change.odds or odds)


def one(what: str, price: str | None = None, cost: Cost | None = None, **changed: Any) -> Change:
    """A change of one step."""
    return Change((Step(what, price, cost or (Cost.SOME if price else Cost.NOTHING)),), **changed)


def source_of(value: object) -> str:
    """As Python code, with the double quotes that a formatter would give it where that is safe."""
    text = repr(value)
    return text if '"' in text or "\\" in text else text.replace("'", '"')


def keywords_of(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={source_of(value)}" for name, value in values.items())

"""What a diagnosis starts from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeVar

from ..backends.base import Backend
from ..backends.isolation.worker import Worker
from ..backends.pool import WorkerPool
from ..compare.cases import Comparer
from ..core.recording import Array, Arrays, Case, LiveModel, Recording
from ..core.result import Cell, Diagnosis, Fault
from ..core.tolerance import Tolerance
from ..execute.backend import Executed, Prepared
from ..graph.nodes import torch_operators

if TYPE_CHECKING:  # a green run never needs it
    from .remedies.trials import Retry

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Repeatable(Prepared):
    """A check of a torch model, which a remedy can have prepared once more."""

    retry: Retry


@dataclass(frozen=True)
class Clues:
    """What locating a fault has found out for its remedies."""

    found: Diagnosis = field(default_factory=Diagnosis)
    suspects: Sequence[str] = ()  # the names of the torch operators behind it
    needs_fixed_sizes: bool = False  # whether the reduced graph works with those
    right_backends: Sequence[Backend] = ()  # on which the failing case is right


@dataclass(frozen=True)
class FailedCheck:
    cell: Cell
    prepared: Prepared
    executed: Executed
    pool: WorkerPool
    # The project's own, by name. They may have replaced a built-in one.
    transforms: Mapping[str, Callable[..., None]] = field(default_factory=dict)
    exporters: Mapping[str, Callable[..., object]] = field(default_factory=dict)
    # The whole run's: for each kind of failure, the words of the remedy that last mended one.
    mended: dict[object, list[str]] = field(default_factory=dict)

    def at_fault(self) -> FailedCheck:
        """Of a model that is several graphs, only the one that has the fault."""
        for part in self.comparer.parts[:-1] if self.comparer else ():
            recording, fault = part.recording, self.fault
            if fault.part == recording.part or any(c.name == fault.probe for c in recording.cases):
                prepared = replace(self.prepared, comparer=part, graph=recording.graph)
                return replace(self, prepared=prepared)
        return self

    @property
    def worker(self) -> Worker:
        return self.pool.workers[self.cell.backend]

    @property
    def retry(self) -> Retry | None:
        return self.prepared.retry if isinstance(self.prepared, Repeatable) else None

    @property
    def comparer(self) -> Comparer | None:
        """None if the check failed before there was a recording."""
        return self.prepared.comparer

    @property
    def tolerances(self) -> Sequence[Tolerance]:
        return self.comparer.tolerances if self.comparer else ()

    @property
    def fault(self) -> Fault:
        return self.cell.faults[0]

    @property
    def recording(self) -> Recording:
        assert self.comparer is not None
        return self.comparer.recording

    @property
    def is_of_a_file(self) -> bool:
        """Whether the model is a file, so that no exporter had a part in the check."""
        if not self.comparer:
            return not (self.retry or self.cell.exporter)
        return bool(self.recording.model_file or self.recording.reference)

    @property
    def live(self) -> LiveModel | None:
        return self.comparer.live if self.comparer else None

    @property
    def case(self) -> Case:
        """The failing one; the example where the failure came before any was run."""
        cases = self.recording.cases
        return next((case for case in cases if case.name == self.fault.probe), cases[0])

    @property
    def feed(self) -> Arrays:
        return self.recording.feed(self.case)

    @property
    def feeds(self) -> list[Arrays]:
        return list(self.recording.feeds()) if self.comparer else []

    @property
    def expected(self) -> Arrays:
        return self.recording.expected(self.case)

    @property
    def outputs(self) -> Sequence[Array] | None:
        """The backend's on the failing case, if it gave any."""
        return self.executed.wrong_outputs.get(self.fault.probe)

    @property
    def wrong_outputs(self) -> list[str]:
        """The graph outputs that the fault is about: all of them, unless it names one."""
        named = self.recording.outputs.get(self.fault.output or "")
        if named and self.case.postprocessed is None:
            return [named]
        return [info.name for info in self.recording.graph.outputs]

    def remember(self, question: str, answer: Callable[[], T]) -> T:
        """For what the diagnoses of the other backends of this export need not repeat."""
        shared = self.prepared.shared
        return shared.within(self.cell.transform).remember(question, answer) if shared else answer()

    def faults_of(self, outputs: Sequence[Array], case: Case | None = None) -> Sequence[Fault]:
        """What is wrong with another runtime's outputs."""
        plain = Comparer(self.recording, self.live, self.tolerances)  # which sets nothing aside
        return plain.compare(case or self.case, outputs).faults


def torch_operators_behind(prepared: Prepared, node: str | None, types: Sequence[str]) -> list[str]:
    """What became this node, or else the nodes of these types. A transform may erase that."""
    if node and not prepared.graph:  # an export that raised names torch's own operator
        return [node]
    source = prepared.comparer and prepared.comparer.recording.untransformed
    return torch_operators(source.graph if source else prepared.graph, node, types)

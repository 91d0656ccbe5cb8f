"""The search for probes and pieces, for a model that is a file."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ..core.recording import Array, Arrays, Case, Graph, Origin
from ..core.result import BackendUnavailable, Cause, StageError
from ..core.seeds import derive_seed
from ..core.text import some_of
from ..graph.axes import Axis
from ..graph.cutting import Cutter
from ..pieces.bounds import ANY, Range
from ..pieces.cutting import Piece, Sides
from ..pieces.steering import Conformed, Steering
from ..probes.automatic import Task
from ..probes.domains.integers import Integers
from ..probes.goals import NOT_COMPARED, Refusal, Why, rejected, stopped
from ..probes.observe.observation import Choice, Observation
from ..probes.piecewise import Piecewise
from ..probes.search import Admitted, Scope, Search, Trial
from ..probes.steadiness import Differences, if_steady, not_finite, usual_differences
from .example import is_unknown_integer
from .reference import FileReference
from .roles import Roles
from .trace import GraphTrace
from .watching import Watcher

# An input of the example's size may take this many times as long, or this many seconds.
_SLOWER, _PATIENCE = 1000, 10
_ROWS = 4


class FileSearch(Search):
    def __init__(self, task: FileTask, scope: Scope) -> None:
        reference, recording, self._on_probe = task.reference, task.recording, task.on_probe
        self.reference, self._count, self._watcher = reference, 0, Watcher(reference)
        self._last: tuple[Arrays, Sequence[Array]] = ({}, ())  # the inputs and outputs of a run
        started = time.perf_counter()
        given = [Trial(c, c.inputs, self._watcher.run(c.inputs)[1]) for c in reference.given]
        self._seconds = scope.effort * max(_PATIENCE, _SLOWER * (time.perf_counter() - started))
        super().__init__(recording, scope, given, reference.weights)

    @property
    def calls(self) -> int:
        return self._count

    def count_calls(self, number: int) -> None:
        self._count += number

    def generator(self, *label: object) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.reference.seed, *label))

    def inputs_of(self, case: Case) -> Arrays:
        return case.inputs

    def may_leave_range(self, name: str) -> bool:
        """Larger values of an input that decides sizes could take all of the machine's memory."""
        return super().may_leave_range(name) and name not in self._held_back

    def case_for(self, tensors: Arrays) -> Case | None:
        if isinstance(self._observed(tensors), Refusal):
            return None
        return self.reference.case_if_any("", *self._last)

    def _observed(self, tensors: Arrays, until: Choice | None = None) -> Observation | Refusal:
        self._count += 1
        # ONNX counts these from the table's end, but no tokenizer gives them.
        ids = (name for name in self.usual.lookups if (self.example[name] >= 0).all())
        if any((tensors[name] < 0).any() for name in ids):
            return Refusal(Why.REJECTED, "ids are not negative")
        try:
            outputs, seen = self._watcher.run(tensors, self._seconds)
        except (StageError, BackendUnavailable) as error:
            fault = error.faults[0] if isinstance(error, StageError) else None
            if fault and fault.party:  # such as a full disk, which says nothing about the input
                raise
            if fault and fault.cause is Cause.TIMEOUT:
                return stopped("it took far longer than on the example")
            return rejected(str(error).rpartition("Status Message: ")[2].partition("\n")[0])
        self._last = tensors, outputs
        return seen

    def _admitted(
        self, name: str, origin: Origin, tensors: Arrays, seen: Observation
    ) -> Admitted | Refusal:
        example = self.given[0]
        if self._last[0] is not tensors and isinstance(again := self._observed(tensors), Refusal):
            return again
        if (case := self.reference.case_if_any(name, *self._last)) is None:
            return NOT_COMPARED
        case = replace(case, origin=origin)
        if refusal := not_finite(case, example):
            return refusal
        self._on_probe(case.inputs)  # though a few turn out to be unsteady
        if origin.needs_only_numbers:
            return Admitted(case)
        is_coarse = self.is_in_second_round and not self.leaves_range
        return if_steady(case, example, self._perturbed(case), lambda: self._usual, is_coarse)

    def probe_own(self) -> None:
        self._probe_flags()
        self._probe_changed_rows()

    def _probe_flags(self) -> None:
        """Those that no branch depends on, as when a Where chooses."""
        deciding = {name for decision in self.usual.decisions.values() for name in decision.inputs}
        for name, flag in self.example.items():
            is_flag = flag.dtype == bool or (self.reference.roles.is_mask(name) and flag.ndim < 2)
            if is_flag and flag.size == 1 and name not in deciding:
                turned = {**self.example, name: self.domains[name].cast(flag == 0)}
                self.first_of(f"other {name}", Origin(f"'{name}' the other way"), [turned])

    def _probe_changed_rows(self) -> None:
        """A few changed rows of a large table are found only by looking at the table."""
        if (graph := self.recording.graph).path == self.reference.graph.path:
            return
        new = Roles(Cutter(graph)).tables
        for name, tables in self.reference.roles.tables.items():
            pairs = itertools.product(tables, new.get(self.recording.inputs.get(name, ""), ()))
            ids = [row - shift for (a, shift), (b, _) in pairs for row in _changed_rows(a, b)]
            if ids and isinstance(domain := self.domains[name], Integers):
                origin = Origin(f"'{name}' picks the rows that differ most between the files")
                planted = (domain.planted(some) for some in (ids, ids[:1]))
                attempts = ({**self.example, name: x} for x in planted if x is not None)
                self.first_of(self.free_name("changed rows"), origin, attempts)

    def settle_own(self) -> None:
        reference = self.reference
        for goal, star in self._watcher.unfollowed(trial.seen for trial in self.trials):
            self.goals.miss(goal, star)
        made_up = [i for i in reference.graph.inputs if i.name in reference.generated]
        unknown = [i.name for i in made_up if is_unknown_integer(i, reference.roles)]
        if names := [name for name in unknown if name not in self.ranges]:
            goal = f"the range of {some_of(names)}"
            star = f"the graph does not show {goal}, so only a few small integers were tried"
            self.goals.miss(goal, f"{star}. Give real inputs, or ranges=")
        floats = [n for n in self._held_back if "float" in self.example[n].dtype.name]
        if floats and self.leaves_range:
            goal = f"values of {some_of(floats)} beyond the example's"
            star = f"no probe had {goal}, since they decide how large the graph's tensors get"
            self.goals.miss(goal, f"{star}. To try others, give ranges=")

    @cached_property
    def _held_back(self) -> list[str]:
        roles = self.reference.roles
        return sorted(roles.sizing - self.ranges.keys() - roles.lookups.keys())

    @cached_property
    def _usual(self) -> Differences:
        return usual_differences(self.given[0], self._perturbed(self.given[0]))

    def _perturbed(self, case: Case) -> Iterator[Arrays]:
        self._count += 2  # as many as a torch model takes for a probe
        reference = self.reference
        try:
            outputs = reference.run(case.inputs, reference.perturbed_copy, self._seconds)
        except (StageError, BackendUnavailable):
            yield {}
        else:
            other = reference.case_if_any(case.name, case.inputs, outputs)
            yield other.compared if other else {}


def _changed_rows(old: ir.TensorProtocol, new: ir.TensorProtocol) -> list[int]:
    """The few that changed most. Quantised rows have other units, so their direction counts."""
    if old.shape[1:] != new.shape[1:] or ir.DataType.STRING in (old.dtype, new.dtype):
        return []
    tables = [old.numpy(), new.numpy()]
    common = min(map(len, tables))  # it may have grown
    tables = [table[:common] for table in tables]
    a, b = (table.reshape(len(table), -1).astype(np.float32, copy=False) for table in tables)
    if old.dtype.is_floating_point() != new.dtype.is_floating_point():
        a, b = ((x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 1e-12) for x in (a, b))
    distances = np.nan_to_num(np.abs(a - b).max(1, initial=0), nan=np.inf)
    return [int(row) for row in np.argsort(-distances)[:_ROWS] if distances[row]]


@dataclass(frozen=True)
class _InputBounds:
    """Only the inputs' own ranges are known, wherever their elements are just moved."""

    trace: GraphTrace
    ranges: dict[str, Range]

    def of(self, step: int) -> Range:
        while (own := self.trace.steps[step]).is_view and own.operator not in ("Concat", "Pad"):
            step = own.parents[0]
        return next((self.ranges[n] for n, at in self.trace.inputs.items() if at == step), ANY)

    def may_be_nan(self, steps: Collection[int]) -> bool:
        return any(self.of(step) == ANY for step in steps)

    def grows_with_a_size(self, step: int) -> bool:
        return False


@dataclass
class FilePiecewise(Piecewise):
    search: FileSearch

    @cached_property
    def trace(self) -> GraphTrace:
        return self.search.reference.traced(self.case)

    @cached_property
    def sides(self) -> Sides | None:
        reference = self.search.reference
        if any(x.dtype == object for x in self.case.inputs.values()):
            self.obstacle = "an input holds strings"
        elif reference.worker is not self.witness and reference.needs_pieces:
            self.obstacle = f"the reference is {reference.worker.name}"
        return super().sides if reference.needs_pieces and not self.obstacle else None

    @cached_property
    def bounds(self) -> _InputBounds:
        return _InputBounds(self.trace, self.ranges)

    def cutter_of(self, graph: Graph) -> Cutter:
        reference = self.search.reference
        is_the_model = graph.path == reference.graph.path and not reference.is_pinned
        return reference.cutter if is_the_model else Cutter(graph)

    def steering(self, piece: Piece, conformed: Conformed) -> Steering:
        return Steering(self.trace, piece, self.case.inputs, conformed)

    def tests_for_nan(self, step: int) -> bool:
        return self.trace.steps[step].operator == "IsNaN"


@dataclass(frozen=True)
class FileTask(Task):
    reference: FileReference
    on_probe: Callable[[Arrays], None]  # gets the inputs of each as soon as it is found

    @property
    def axes(self) -> list[Axis]:
        return self.reference.axes(self.recording)

    def pieces(self, folder: Path, probes: Sequence[Case] | None = None) -> FilePiecewise:
        reference, request = self.reference, self.reference.request
        scope = Scope(
            self.varying, reference.ranges, self.stays_in_range, request.effort, request.auto_probes
        )
        search = FileSearch(self, scope)
        return FilePiecewise(search, self.to_cut, self.witness, folder, probes, bool(self.axes))

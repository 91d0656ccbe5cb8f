"""The cells that one test leaves on one backend."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace

from ..core.attribution import fault_of
from ..core.outcome import Outcome
from ..core.result import Cause, Cell, Fault, Stage, Status, mistake
from ..core.row import Row
from ..core.text import unknown_name
from ..core.tolerance import Tolerance
from ..execute.witnesses import runtime_if_any
from ..recordings.manifest import Manifest
from ..verdict.judge import Judge
from .plan import Plan
from .resources import Resources


class Cells:
    def __init__(self, plan: Plan, resources: Resources, recorded: Manifest | None = None) -> None:
        self._recorded = recorded  # in a replay
        self._plan = plan
        self._resources = resources
        self._worker = resources.pool.workers[plan.variant.backend]
        self._by_key: dict[str, Cell] = {}
        self._errors: list[BaseException | None] = []  # those that have a cell already
        self._tolerances: list[Tolerance] = []  # that applied to any check
        self._output_names: set[str] = set()
        self.names: set[str | None] = set()  # of the checks so far
        self.own_faults: list[Fault] = []  # those outside any check, which a recording keeps
        self.of_own_assertions: Cell | None = None
        self.unfinished: Cell | None = None  # a failure whose check has not returned
        # For a front that must have the cells even if the test never ends.
        self.on_change: Callable[[list[Cell]], None] = lambda _: None

    @property
    def all(self) -> list[Cell]:
        return list(self._by_key.values())

    def free_name(self, name: str | None) -> str | None:
        """A name that no other check of this test has. Unnamed ones are numbered."""
        if name is None:
            numbered = itertools.chain([None], (f"#{n}" for n in itertools.count(2)))
            return next(candidate for candidate in numbered if candidate not in self.names)
        if not isinstance(name, str) or not name:
            raise mistake(f"name must be a string that is not empty, not {name!r}")
        if name in self.names:
            raise mistake(f"two checks in this test are named {name!r}")
        return name

    def judge(self, row: Row | None = None) -> Judge:
        return Judge(
            row or self._plan.row,
            self._plan.variant.backend,
            (self._recorded or self._resources.settings).seed,
            self._plan.gaps,
            self._worker.backend.distributions,
            self._resources.expectations,
            self._resources.settings.is_strict,
            self._recorded.packages if self._recorded else {},
            self._resources.settings.dashes,
            bool(self._recorded.backend) if self._recorded else self._plan.has_own_assertions,
        )

    def add(self, cell: Cell) -> Cell:
        cell = replace(cell, options=self._worker.options)
        self._by_key[cell.model], self.unfinished = cell, None
        self.on_change(self.all)
        return cell

    def keep(self, cell: Cell) -> None:
        """It stands until its check returns with the finished one."""
        self.unfinished = self.add(cell)

    def add_check(
        self, cell: Cell, output_names: Iterable[str], error: Exception | None = None
    ) -> None:
        self.add(cell)
        self._errors.append(error)
        self._tolerances += self._plan.tolerances_for(cell.transform)
        self._output_names.update(output_names)

    def add_unknown_outputs(self) -> None:
        """After the last check: a tolerance for an output that none of them had is a mistake."""
        names = sorted(self._output_names)
        for tolerance in self._tolerances:
            if tolerance.output and names and not any(map(tolerance.applies_to, names)):
                problem = f"onnx_tolerance: {unknown_name('output', tolerance.output, names)}"
                self._fail(mistake(problem).faults[0])  # a replay finds these for itself

    def add_error(self, error: BaseException) -> None:
        """Record an exception that ended the test, unless a check already has."""
        if not any(error is known for known in self._errors):
            self.add_fault(fault_of(error))

    def add_fault(self, fault: Fault) -> None:
        self.own_faults.append(fault)
        self._fail(fault)

    def _fail(self, fault: Fault) -> None:
        cell = self.judge().cell(Outcome(runtime=runtime_if_any(self._worker), faults=(fault,)))
        if (before := self._by_key.get(cell.model)) is None:
            self.add(cell)
        elif before.status is not Status.FAIL:
            cell = replace(cell, exporter=before.exporter, opset=before.opset)
            cell = replace(cell, interface=before.interface)
            self.add(replace(cell, outputs=before.outputs))

    def add_skip(self, reason: str) -> None:
        cell = self._skip(reason)
        self._by_key.setdefault(cell.model, cell)

    def early_skip(self, row: Row | None = None) -> Cell | None:
        """The cell to show if this backend is not to be asked at all."""
        backend, reason = self._worker.backend, self._plan.skip_reason
        if not backend.is_installed():
            reason = f"{self._plan.variant.backend} is not installed; {backend.install_hint}"
            return replace(self._skip(reason, row), cannot_run=reason)
        return self._skip(reason, row) if reason else None

    def _skip(self, reason: str, row: Row | None = None) -> Cell:
        return replace(self.judge(row).cell(Outcome(skipped=reason)), cannot_run=None)

    def if_crashed(self) -> Cell:
        """The cell to show should this very process die, which an exporter can cause."""
        message = "the pytest process died, in the export or in the test's own code"
        hint = "run this test alone and without xdist, to see Python's stack at the crash"
        outcome = Outcome(faults=(Fault(Stage.EXPORT, Cause.CRASH, message, hint=hint),))
        # What the check would have said about its name, exporter and opset is lost with it.
        gaps = [
            replace(gap, name=None, exporter=None, opset=None, transform=None)
            for gap in self._plan.gaps
            if gap.cause is Cause.CRASH
        ]
        needs_runtime = gaps or self._resources.settings.baseline  # and so has to wait for it
        runtime = runtime_if_any(self._worker) if needs_runtime else None
        return replace(self.judge(), gaps=gaps).cell(replace(outcome, runtime=runtime))

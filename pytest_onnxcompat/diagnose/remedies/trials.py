"""Running a whole check again with a change, through the same stages as the first time."""

from __future__ import annotations

import contextlib
import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from ...backends.isolation.worker import Worker
from ...cache.disk import graph_digest
from ...compare.outputs import are_identical
from ...core.outcome import Outcome, Tracker
from ...core.result import EXPORTERS, Cause, Cell, Stage, Status
from ...core.row import Row
from ...core.settings import Settings
from ...execute.backend import Prepared
from ...execute.stage import execute
from ...transforms.applying import audited, run_audit, transformed
from ...transforms.builtin import BUILT_IN, LOWERING, OUR_OWN, MayMiss, fold, inlined
from ...transforms.chain import Transform, chain_name
from ...verdict.judge import Judge
from ..failed_check import FailedCheck
from ..runner import OutOfTime, Runner, automatic_budget
from .change import Change, Trial


class Retry(Protocol):
    """The part of a remedy that needs torch. A replay and a file have none."""

    seconds: float  # that it took to prepare the check
    has_own_assertions: bool

    def changes(self, trial: Trial) -> Iterable[Change]: ...

    def keywords(self, change: Change) -> dict[str, str]: ...

    def can_write(self, change: Change) -> bool: ...

    def source(self, change: Change) -> str: ...

    def prepare(self, change: Change, chain: Sequence[Transform], seconds: float) -> Prepared: ...


class Trials:
    def __init__(self, failed: FailedCheck, runner: Runner, settings: Settings, budget: float):
        self.failed, self.runner, self.retry = failed, runner, failed.retry
        self.original = Trial(Change(), failed.cell, failed.prepared)
        cell, is_strict = failed.cell, settings.is_strict
        self._judge = Judge(Row.of(cell), cell.backend, 0, is_strict=is_strict)
        self.noise_stars = set[str | None]()  # which the trials so far have got
        self._budget, self._is_automatic = budget, settings.diagnose_seconds is None
        # After a time-out, the backend's own limit would be a long wait for another.
        self._has_a_free_change = self._is_automatic and cell.cause is not Cause.TIMEOUT
        # A recording has only the name of its transform, and not the options.
        lowering = [Transform(n, BUILT_IN[n]) for n in LOWERING if n == cell.transform]
        self.chain = tuple(failed.prepared.chain or lowering)
        is_chain_known = bool(failed.prepared.chain) or not cell.transform
        self.takes_transforms = is_chain_known and not (
            self.retry and self.retry.has_own_assertions
        )

    def is_built_in(self, name: str) -> bool:
        """Pasted, a name that the project has replaced would mean something else."""
        is_replaced = name in self.failed.transforms or name in self.failed.exporters
        return not (is_replaced and name in (*BUILT_IN, *EXPORTERS))

    @contextlib.contextmanager
    def time_for_a_change(self) -> Iterator[None]:
        """Nobody knows how long a backend takes once it accepts the graph. So unless the user has
        set a limit, the likeliest change has only those of the check itself.
        """
        is_free, self._has_a_free_change = self._has_a_free_change, False
        with self.runner.untimed() if is_free else contextlib.nullcontext():
            yield

    def run(self, change: Change, like: Trial | None = None) -> Trial:
        """Raises OutOfTime, since a trial that was cut short says nothing about the change.

        If it comes to the very graphs of the trial `like`, they are not run again.
        """
        self.runner.step(f"trying to {change.what}")
        own = self.failed.worker
        worker = own.variant(own.name, self.backend_with(change), {}) if change.options else own
        try:
            worker.launch()
            trial = Trial(change, self.failed.cell, self.prepared(change)[0])
            if like and _digests(trial) == _digests(like):
                return like
            trial = replace(trial, cell=self.cell_on(worker, trial.prepared))
        finally:
            if change.options:
                worker.stop()
        if trial.cell.status is Status.BUILT:  # a graph that builds may still be wrong
            witnessed = self.cell_on(self.failed.pool.others(own)[0][0], trial.prepared)
            if witnessed.status is Status.PASS or witnessed.stage in (Stage.RUN, Stage.COMPARE):
                return replace(trial, witnessed=witnessed)
        return trial

    def cell_on(self, worker: Worker, prepared: Prepared) -> Cell:
        executed = execute(prepared, worker, timeout=self.runner.timeout_for(worker))
        cell = self._judge.cell(executed.outcome)
        self.noise_stars.add(executed.outcome.noise_star)
        if (cell.stage, cell.cause) == (Stage.EXPORT, Cause.TIMEOUT):
            raise OutOfTime
        if cell.cause is Cause.TIMEOUT:
            self.runner.step("trying again")  # raises if it was the budget that ended it
        return cell

    def prepared(self, change: Change) -> tuple[Prepared, list[str]]:
        """The check with the change, and the nodes that overflow in it if it was transformed."""
        if change.needs_export:
            return self._exported(change), []
        prepared = replace(self.failed.prepared, outcome=Outcome(self.failed.cell.exporter))
        keeps = change.keep is not None
        if not (comparer := prepared.comparer) or not (keeps or change.transforms):
            return prepared, []
        worker, recording, overflowing = self.failed.pool.for_transforms, None, list[str]()
        chain = self.chain_with(change)
        with Tracker(prepared.outcome) as tracker, tracker.stage(Stage.TRANSFORM):
            for part in comparer.recording.parts:
                source = (part.untransformed or part) if keeps else part
                rest = chain if keeps else chain[len(self.chain) :]
                folder = Path(tempfile.mkdtemp(prefix="trial-", dir=self.runner.folder))
                shipped = transformed(source, rest, folder, worker, self.runner.seconds_left)
                found = run_audit(shipped, worker, self.runner.seconds_left)
                recording = replace(audited(shipped, found), before=recording)
                overflowing += found.keep
        if recording is None or tracker.outcome.faults or tracker.outcome.skipped:
            return Prepared(tracker.outcome), []
        tolerances = [t for t in comparer.tolerances if t.is_for(chain_name(chain))]
        comparer = replace(comparer, recording=recording, tolerances=tolerances)
        return Prepared(tracker.outcome, comparer, recording.graph), overflowing

    def clear_out(self, but: Trial | None) -> None:
        """Delete the transformed graphs that are no longer needed, since each may be large."""
        needed = [part.graph.path for part in but.parts] if but else []
        for folder in self.runner.folder.glob("trial-*"):
            if not any(path.is_relative_to(folder) for path in needed):
                shutil.rmtree(folder, ignore_errors=True)

    def backend_with(self, change: Change) -> Any:
        backend: Any = self.failed.worker.backend
        return replace(backend, **change.options) if change.options else backend

    def chain_with(self, change: Change) -> list[Transform]:
        chain = list(self.chain)
        for index, transform in enumerate(chain):
            if change.keep and transform.name in LOWERING and transform.function in OUR_OWN:
                keep = map(MayMiss, [*transform.options.get("keep", ()), *change.keep])
                chain[index] = replace(transform, options={"keep": list(keep)})
        known = {name: Transform(name, f) for name, f in {**BUILT_IN, "fold": fold}.items()}
        known["inline"] = Transform("inline", inlined, {"operators": change.inlined})
        return chain + [known[name] for name in dict.fromkeys(change.transforms)]

    def _exported(self, change: Change) -> Prepared:
        assert self.retry is not None
        left = self.runner.seconds_left  # an export that hangs must leave time for the others
        seconds = self._budget if math.isinf(left) else min(self._budget / 2, left)
        prepared = self.retry.prepare(change, self.chain_with(change), seconds)
        # The check's own export says little of how long one takes, if it failed or was reused.
        needed = automatic_budget(sum(prepared.outcome.seconds.values()))
        if self._is_automatic and prepared.graph and needed > self._budget:
            self.runner.extend(needed - self._budget)
            self._budget = needed
        return self._with_failing_probes(prepared, change)

    def _with_failing_probes(self, prepared: Prepared, change: Change) -> Prepared:
        """Another graph gets other probes, which must include those that showed the fault."""
        before, comparer = self.failed.comparer, prepared.comparer
        if not before or not comparer or before.recording.before or change.cast:
            return prepared
        failing = {fault.probe for fault in self.failed.cell.faults}
        lost = [
            case
            for case in before.recording.cases
            if case.origin and case.name in failing
            if change.axes is None or not case.origin.resizes
            if not any(are_identical(case.inputs, new.inputs) for new in comparer.recording.cases)
        ]
        cases = (*comparer.recording.cases, *(replace(c, name=f"{c.name}, again") for c in lost))
        recording = replace(comparer.recording, cases=cases)
        return replace(prepared, comparer=replace(comparer, recording=recording))


def _digests(trial: Trial) -> list[str]:
    return [graph_digest(part.graph.path) for part in trial.parts]

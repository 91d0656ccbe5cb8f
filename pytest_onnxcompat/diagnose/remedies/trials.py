"""Running a whole check again with a change, through the same stages as the first time."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Protocol

from ...backends.isolation.worker import Worker
from ...compare.outputs import are_identical
from ...core.outcome import Outcome, Tracker
from ...core.recording import Recording
from ...core.result import Cause, Cell, Stage, Status
from ...core.row import Row
from ...execute.backend import Prepared, execute
from ...transforms.applying import audited, run_audit, transformed
from ...transforms.builtin import BUILT_IN, MayMiss
from ...transforms.chain import Function, Transform, chain_name
from ...verdict.judge import Judge
from ..failed_check import FailedCheck
from ..runner import OutOfTime, Runner
from .change import WITHOUT_GRADIENTS, Change, Kind, source_of

LOWERING = ("fp16", "int8")  # the transforms that take keep=


@dataclass(frozen=True)
class Trial:
    """A check with a change. The failed check itself is the trial of an empty one."""

    change: Change
    cell: Cell  # as if the test had no gaps and no baseline
    prepared: Prepared
    witnessed: Cell | None = None  # onnxruntime's, where the backend could only build
    only_on: str | None = None  # the part of the model that was checked, if it was not all of it

    @property
    def works(self) -> bool:
        cells = filter(None, [self.cell, self.witnessed])
        return all(cell.status in (Status.PASS, Status.BUILT) for cell in cells)

    @property
    def compared(self) -> Cell:
        return self.witnessed or self.cell

    @property
    def obstacle(self) -> str | None:
        """Why it says nothing about the change, such as a library that is missing."""
        cell = self.compared
        is_void = not cell.faults or not cell.faults[0].is_excusable
        return cell.message.partition("\n")[0] if is_void else None

    @property
    def parts(self) -> tuple[Recording, ...]:
        return self.prepared.comparer.recording.parts if self.prepared.comparer else ()


class Retry(Protocol):
    """The part of a remedy that needs torch. A replay and a bare file have none."""

    seconds: float  # that it took to prepare the check
    has_own_assertions: bool
    transforms: Mapping[str, Function]  # the user's own that have a name
    replaced: set[str]  # the built-in exporters and transforms that the project has replaced

    def changes(self, trial: Trial, suspects: Sequence[str]) -> Iterable[Change]: ...

    def completed(self, change: Change) -> Change: ...

    def prepare(self, change: Change, export_seconds: float) -> Prepared: ...

    def prepare_module(self, name: str, failed: FailedCheck, seconds: float) -> Prepared | None: ...


class Trials:
    def __init__(self, failed: FailedCheck, runner: Runner, is_strict: bool) -> None:
        self.failed, self.runner = failed, runner
        self._only_on: str | None = None
        self.retry: Retry | None = failed.prepared.retry
        self.original = Trial(Change(), failed.cell, failed.prepared)
        self._judge = Judge(Row.of(failed.cell), failed.cell.backend, 0, is_strict=is_strict)
        self._half_of_the_time = runner.seconds_left / 2
        # A recording has only the name of its transform.
        lowering = [Transform(n, BUILT_IN[n]) for n in LOWERING if n == failed.cell.transform]
        self.chain = tuple(failed.prepared.chain or lowering)

    @property
    def export_seconds(self) -> float:
        """The limit for one export. One that hangs must leave time for the others."""
        return min(self._half_of_the_time, self.runner.seconds_left)

    def on_part(self, prepared: Prepared, name: str) -> Trials:
        """The same for a check of a part of the model, which is run here without any change."""
        cell = replace(self.cell_on(self.failed.worker, prepared), transform=None)
        part = Trials(replace(self.failed, cell=cell, prepared=prepared), self.runner, False)
        part._only_on = name
        return part

    def completed(self, change: Change) -> Change:
        return self.retry.completed(change) if self.retry else change

    def run(self, change: Change) -> Trial:
        """Raises OutOfTime, since a trial that was cut short says nothing about the change."""
        self.runner.step(f"trying to {change.what}")
        own, change = self.failed.worker, self.completed(change)
        worker = Worker(change.backend, own.timeout) if change.backend else own
        try:
            worker.launch()
            prepared = self.prepared(change)[0]
            trial = Trial(change, self.cell_on(worker, prepared), prepared, only_on=self._only_on)
        finally:
            if change.backend:
                worker.stop()
        if trial.cell.status is Status.BUILT:  # a graph that builds may still be wrong
            witnessed = self.cell_on(self.failed.pool.others(own)[0][0], prepared)
            if witnessed.status is Status.PASS or witnessed.stage in (Stage.RUN, Stage.COMPARE):
                return replace(trial, witnessed=witnessed)
        return trial

    def cell_on(self, worker: Worker, prepared: Prepared) -> Cell:
        executed = execute(prepared, worker, timeout=self.runner.timeout_for(worker))
        cell = self._judge.cell(executed.outcome)
        if (cell.stage, cell.cause) == (Stage.EXPORT, Cause.TIMEOUT):
            raise OutOfTime
        if cell.cause is Cause.TIMEOUT:
            self.runner.step("trying again")  # raises if it was the budget that ended it
        return cell

    def prepared(self, change: Change) -> tuple[Prepared, list[str]]:
        """The check with the change, and the nodes that overflow in it if it was transformed."""
        prepared = replace(self.failed.prepared, outcome=Outcome(self.failed.cell.exporter))
        if self.retry and (change.statements or change.arguments):
            prepared = self.retry.prepare(change, self.export_seconds)
            prepared = self._with_failing_probes(prepared, change)
        keeps = Kind.KEEP in change.kinds
        if not (comparer := prepared.comparer) or not (keeps or change.transforms):
            return prepared, []
        worker, recording, overflowing = self.failed.pool.for_transforms, None, list[str]()
        chain = self._chain(change)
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

    def text(self, change: Change) -> str:
        """What to paste: lines for the test, then keywords for the check, then a backend."""
        keywords = dict(change.arguments)
        if change.keep or change.transforms:
            steps = list(map(self._spelled, self._chain(change)))
            keywords["transform"] = f"[{', '.join(steps)}]" if steps[1:] else steps[0]
        lines = sorted(change.statements, key=lambda line: line != WITHOUT_GRADIENTS)
        lines.append(", ".join(f"{name}={value}" for name, value in keywords.items()))
        if backend := change.backend:
            given = {
                option.name: getattr(backend, option.name)
                for option in fields(backend)  # type: ignore[arg-type]
                if getattr(backend, option.name) != option.default and option.name[0] != "_"
            }
            options = ", ".join(f"{k}={source_of(value)}" for k, value in given.items())
            lines.append(f"{type(backend).__name__}({options})")
        return "\n".join(filter(None, lines))

    def _chain(self, change: Change) -> list[Transform]:
        chain = list(self.chain)
        for index, transform in enumerate(chain):
            if change.keep and transform.name in LOWERING:
                keep = map(MayMiss, [*transform.options.get("keep", ()), *change.keep])
                chain[index] = replace(transform, options={"keep": list(keep)})
        known = {**BUILT_IN, **(change.functions() if change.transforms else {})}
        return chain + [Transform(name, known[name]) for name in dict.fromkeys(change.transforms)]

    def _spelled(self, transform: Transform) -> str:
        name, options = transform.name, transform.options
        named = {**BUILT_IN, **(self.retry.transforms if self.retry else {})}
        if named.get(name) is not transform.function:
            return name  # it is a function in the test
        return source_of({name: options} if options else name)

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

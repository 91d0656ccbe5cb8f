"""The one pipeline, for pytest and the command alike. Start reading here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from ..backends.isolation.worker import Session, Worker
from ..cache.shared import Shared
from ..compare.cases import Comparer
from ..core.outcome import Outcome
from ..core.progress import Progress
from ..core.recording import LiveModel, Recording
from ..core.result import Cause, Cell, Fault, Stage, StageError, Status
from ..core.tolerance import Tolerance
from ..execute.calls import build, run_cases
from ..execute.carried import Carried
from ..execute.timing import time_example
from ..transforms.applying import Shipper
from ..verdict.judge import Judge
from .resources import Resources

Source = Callable[[], tuple[Recording, LiveModel | None]]


def check(
    source: Source,
    tolerances: Sequence[Tolerance],
    judge: Judge,
    resources: Resources,
    outcome: Outcome,
    shared: Shared | None = None,
    shipper: Shipper | None = None,
    review: Callable[[Worker, Comparer, Outcome], None] | None = None,  # before the verdict
) -> Cell:
    """One row on one backend. Only the test's own exceptions come out."""
    __tracebackhide__ = True
    worker, comparer, entered = resources.pool.workers[judge.backend], None, None
    with outcome.catching():
        recording, live = source()  # reference, export, validate, transform
        outcome.take(recording)
        comparer = Comparer(recording, live, tolerances)
    with outcome.catching():
        outcome.runtime = worker.runtime()  # it has been starting meanwhile
        if comparer and not outcome.faults:
            carried = Carried()
            for part in comparer.parts:  # one, unless the model is several graphs
                entered = part
                _execute(part, carried, judge, resources, outcome, shared)
            carried.conclude(recording, outcome)
            if review:
                review(worker, comparer, outcome)
    cell = judge.cell(outcome)
    if comparer and comparer.recording.before and cell.faults:
        comparer = _part_behind(cell.faults[0], comparer.parts) or entered or comparer
        outcome.graph = comparer.recording.graph
    return diagnosed(cell, comparer, resources, outcome, shared, shipper)


def _execute(
    comparer: Comparer,
    carried: Carried,
    judge: Judge,
    resources: Resources,
    outcome: Outcome,
    shared: Shared | None,
) -> None:
    worker, recording = resources.pool.workers[judge.backend], comparer.recording
    with Session(worker, recording.graph.path) as session:
        parsed = build(session, recording, outcome)  # load, compile
        if worker.runtime().cannot_run:
            outcome.faults += comparer.compare_types(parsed)
            return
        expects = partial(judge.expects, outcome=outcome)
        progress = Progress(resources.report, f"{judge.row.label} on {judge.backend}")
        run_cases(
            session, comparer, outcome, expects, progress, judge.gaps, carried
        )  # run, compare
        if resources.settings.measures_latency:
            time_example(session, recording, comparer.live, outcome, shared)


def _part_behind(fault: Fault, parts: Sequence[Comparer]) -> Comparer | None:
    for part in parts:
        audited = [found.in_part(part.recording.part).message for found in part.recording.faults]
        if fault.message in audited or any(c.name == fault.probe for c in part.recording.cases):
            return part
    return None


def given(made: tuple[Recording, LiveModel | None] | None) -> tuple[Recording, LiveModel | None]:
    """A source that has had its turn already. If it made nothing, the outcome says why."""
    if made is None:
        raise StageError
    return made


def diagnosed(
    cell: Cell,
    comparer: Comparer | None,
    resources: Resources,
    outcome: Outcome,
    shared: Shared | None = None,
    shipper: Shipper | None = None,
) -> Cell:
    if cell.status is not Status.FAIL or not cell.faults[0].is_excusable:
        return cell
    if (cell.stage, cell.cause, cell.faults[0].probe) == (Stage.COMPARE, Cause.ERROR, None):
        return cell  # it is about what was not compared, so there is nothing to locate
    from ..diagnose.diagnosis import diagnose  # a green run never needs it
    from ..diagnose.failed_check import FailedCheck
    from .rechecks import Rechecks

    worker, rechecks = resources.pool.workers[cell.backend], Rechecks(comparer, shipper)
    failed = FailedCheck(cell, worker, outcome, comparer, rechecks)
    remember = shared.within(cell.transform).remember if shared else lambda _, answer: answer()
    return diagnose(failed, resources.pool, resources.settings, resources.report, remember)

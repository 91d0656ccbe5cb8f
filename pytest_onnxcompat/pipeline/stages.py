"""The one pipeline, for pytest and the command alike. Start reading here.

A check has four stages, and each is a function that returns a frozen record:

1. prepare gives `Prepared`: from a model in `prepare.py`, from a file in `of_file.py`, or from a
   recording in `replay/`.
2. execute gives `Executed`.
3. judge gives the `Cell`.
4. diagnose gives that cell with an explanation, if it has failed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

from ..core.outcome import Outcome, Tracker
from ..core.progress import doing, ticking
from ..core.recording import Precision, Recording
from ..core.result import Cause, Cell, Stage, StageError, Status, Symptom
from ..execute.backend import Executed, Prepared
from ..execute.stage import execute
from ..graph.interface import interface_of
from ..saving.staging import stage
from ..verdict.judge import Judge
from .resources import Resources
from .vote import for_backend

Keep = Callable[[Cell], None]
_CUT_SHORT = "the check was cut short after this failure, so its diagnosis is unfinished"
_ROUNDING: dict[Precision | None, float] = {Precision.FLOAT16: 2**-10, Precision.BFLOAT16: 2**-7}


def check(
    prepared: Prepared, judge: Judge, resources: Resources, keep: Keep
) -> tuple[Cell, Executed]:
    """One row on one backend. `keep` gets a failure early, in case this call never returns."""
    __tracebackhide__ = True
    with ticking(f"{judge.row.label} on {judge.backend}"):
        return _check(prepared, judge, resources, keep)


def _check(
    prepared: Prepared, judge: Judge, resources: Resources, keep: Keep
) -> tuple[Cell, Executed]:
    __tracebackhide__ = True
    worker, is_timed = resources.pool.workers[judge.backend], resources.settings.measures_latency
    prepared = for_backend(prepared, worker, resources.pool)
    prepared, tracker = replace(prepared, outcome=prepared.outcome + described(prepared)), Tracker()
    try:
        executed = execute(prepared, worker, judge, is_timed=is_timed, tracker=tracker)
    except BaseException:  # an interruption, perhaps in a slow probe after the example has failed
        so_far = tracker.outcome
        if so_far.runtime and so_far.faults and (cell := judge.cell(so_far)).status is Status.FAIL:
            keep(_unfinished(cell))
        raise
    cell = judge.cell(executed.outcome)
    if (root := resources.settings.save) and cell.status is Status.PASS and prepared.comparer:
        stage(root, cell, prepared.comparer.recording, prepared.outcome.weights)
    return diagnosed(cell, prepared, executed, resources, keep), executed


def described(prepared: Prepared) -> Outcome:
    """What the baseline has to know of the row's graph, however that was prepared."""
    outcome, graph, before = prepared.outcome, prepared.graph, list[Recording]()
    if prepared.comparer:
        *before, last = prepared.comparer.recording.parts
        graph = last.graph
    # The check ended at a graph that may not be the row's: one of several, or not yet transformed.
    elif outcome.transform or any(fault.part for fault in outcome.faults):
        graph = None
    with contextlib.suppress(StageError, OSError):  # the backend says what has become of the file
        if graph:
            earlier = {part.part or "": interface_of(part.graph.path) for part in before}
            interface = replace(interface_of(graph.path), earlier=earlier)
            return Outcome(interface=interface, rounding=_ROUNDING.get(graph.precision, 0))
    return Outcome()


def diagnosed(
    cell: Cell, prepared: Prepared, executed: Executed, resources: Resources, keep: Keep
) -> Cell:
    if cell.status is not Status.FAIL or not cell.faults[0].is_excusable:
        return cell
    fault = cell.faults[0]
    if (fault.stage, fault.cause, fault.probe) == (Stage.COMPARE, Cause.ERROR, None):
        return cell  # it is about what was not compared, so there is nothing to locate
    is_users_graph = fault.stage is Stage.VALIDATE and not resources.is_torchs(cell.exporter)
    if is_users_graph and fault.symptom is Symptom.UNMATCHED:
        return cell  # the user's graph may well be sound, and the message says what differs
    keep(_unfinished(cell))
    from ..diagnose.diagnosis import diagnose  # a green run never needs it
    from ..diagnose.failed_check import FailedCheck

    if comparer := prepared.comparer:  # a diagnosis looks for the failing probe among the cases
        recording = comparer.recording
        later = (*recording.second_round, *executed.further)
        failing = [case for case in later if case.name == fault.probe]
        others = tuple(case for case in recording.second_round if case.name != fault.probe)
        recording = replace(recording, cases=(*recording.cases, *failing), second_round=others)
        prepared = replace(prepared, comparer=replace(comparer, recording=recording))
    of_run = resources.pool, resources.transforms, resources.exporters, resources.mended
    failed = FailedCheck(cell, prepared, executed, *of_run)
    with doing("diagnose"):
        resources.pool.await_head_starts()  # or they would take from the diagnosis's time
        return diagnose(failed, resources.settings, lambda found: keep(_unfinished(found)))


def _unfinished(cell: Cell) -> Cell:
    return replace(cell, notes=(*cell.notes, _CUT_SHORT))

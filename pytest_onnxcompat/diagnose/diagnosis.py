"""Diagnosing a run's failed cells, and leaving their artifacts."""

from __future__ import annotations

import math
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from ..compare.outputs import default_factor, is_float, least_atol
from ..core.attribution import WatcherError
from ..core.recording import Arrays
from ..core.result import Cause, Cell, Stage, Symptom
from ..core.settings import Settings
from ..core.text import describe_error
from ..graph.writing import save_model
from ..report.account import account
from . import reproducer
from .artifacts import Folder
from .blame import patience_for
from .failed_check import FailedCheck
from .investigate import Investigation
from .redrawn import Specimen, redrawn
from .remedies.change import Trial
from .remedies.search import Search
from .remedies.trials import Trials
from .runner import OutOfTime, Runner, automatic_budget

_REPRODUCER_SECONDS = 20  # granted even where the search used up the budget
_REDRAWN = "redrawn/"
_SHARE_FOR_LOCATING = 2 / 3  # at most; the rest is for remedies


def diagnose(failed: FailedCheck, settings: Settings, keep: Callable[[Cell], None]) -> Cell:
    """The cell with a diagnosis and remedies. Whatever happens on the way, its verdict stays.

    `keep` gets the cell with what has been found, before each further piece of work.
    """
    cell, started, budget = failed.cell, time.perf_counter(), settings.diagnose_seconds
    if budget is None:
        budget = automatic_budget(failed.retry.seconds if failed.retry else 0)
    if not budget and not settings.wants_artifacts:
        return cell

    flag = f"{settings.dashes}diagnose"
    with (
        tempfile.TemporaryDirectory(prefix="onnxcompat-", ignore_cleanup_errors=True) as scratch,
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
    ):
        runner = Runner(Path(scratch), budget * _SHARE_FOR_LOCATING)
        investigation = Investigation(failed.at_fault(), runner)
        guarded = partial(_guarded, investigation, flag)
        if budget:
            guarded("the diagnosis", investigation.run)
        else:
            investigation.update(evidence=f"{flag} is off")
        # With more time, locating would take as long again, unless it was cut short.
        locating = time.perf_counter() - started if runner.seconds_left > 0 else math.inf
        runner.extend(budget * (1 - _SHARE_FOR_LOCATING))
        search = Search(Trials(failed, runner, settings, budget))
        if budget:
            keep(replace(cell, diagnosis=investigation.diagnosis))
            guarded("trying remedies", lambda: _remedy(investigation, search, flag, locating))
        if failed.is_of_a_file and investigation.diagnosis.blame == "exporter":
            investigation.update(blame="file")
        cell = replace(cell, remedies=tuple(search.remedies))
        guarded(
            "writing artifacts",
            lambda: _leave(investigation, runner, settings.artifacts, cell, search.best),
        )
    seconds = {**cell.seconds, "diagnose": round(time.perf_counter() - started, 4)}
    return replace(cell, diagnosis=investigation.diagnosis, seconds=seconds)


def _remedy(investigation: Investigation, search: Search, flag: str, locating: float) -> None:
    """Look for remedies, and add what they show to the diagnosis."""
    search.run(investigation.clues())
    for note in search.notes:
        investigation.note(note)
    if search.untried and not search.best:
        untried = ", or to ".join(dict.fromkeys(change.what for change in search.untried))
        each, in_all = search.seconds_needed()
        budget = round(min(in_all + 2 * locating, in_all / (1 - _SHARE_FOR_LOCATING)))
        enough = f"{flag}={budget} is enough, if no change takes over {each} s to try"
        investigation.note(f"there was no time to {untried}: {enough}")
    if search.best and (change := search.best.change).keep:
        investigation.name_kept(change.keep)
    if search.best and change.kinds == ("no_optimiser",):
        options = change.keywords["export_options"].replace('"', "'")
        evidence = f"its optimiser: the graph is right with export_options={options}"
        investigation.update(blame="exporter", evidence=evidence)


def _guarded(investigation: Investigation, flag: str, what: str, work: Callable[[], None]) -> None:
    try:
        work()
    except OutOfTime:
        investigation.note(f"the diagnosis ran out of time: {flag}=SECONDS gives it more")
    except (Exception, WatcherError) as error:
        investigation.note(f"{what} broke off: {describe_error(error, lines=2)}")


def _leave(
    investigation: Investigation, runner: Runner, root: Path, cell: Cell, remedy: Trial | None
) -> None:
    failed = investigation.failed
    source = failed.comparer and failed.comparer.recording.untransformed
    in_use = [graph.path for graph in (failed.prepared.graph, source and source.graph) if graph]
    folder = Folder(root, cell, in_use)
    investigation.update(artifacts=_shown(folder.path))
    folder.write_text(
        "failure.txt", account(replace(cell, diagnosis=investigation.diagnosis)) + "\n"
    )
    if code := next((each.code for each in cell.remedies if each.is_best), None):
        folder.write_text("remedy.py", code)
    for part in remedy.parts if remedy else ():  # the last takes the steps of a generation
        name = "mended.onnx" if remedy and part is remedy.parts[-1] else f"mended_{part.part}.onnx"
        folder.claim(f"{name}.data")
        save_model(onnx.load(part.graph.path), folder.claim(name))
    if (graph := failed.prepared.graph) is None:
        return
    folder.copy_graph(graph.path)
    stem = ""
    expected: Arrays = {}
    if failed.comparer:
        folder.write_text("runtime.log", failed.executed.log)
        folder.write_arrays("inputs.npz", failed.feed)
        folder.write_arrays("expected.npz", failed.expected)
        expected = {n: v for n, v in failed.expected.items() if n in failed.wrong_outputs}
    if failed.outputs is not None:
        folder.write_arrays("actual.npz", graph.named(failed.outputs))
    reducer = investigation.reducer
    if reducer and reducer.piece:
        stem, piece, expected = "reduced_", reducer.piece, reducer.expected
        folder.claim("reduced.onnx.data")
        piece.save(folder.claim("reduced.onnx"))
        folder.write_arrays("reduced_inputs.npz", piece.feed)
        folder.write_arrays("reduced_expected.npz", expected)
    # A script can hold one call to the default tolerance, which says nothing of these.
    is_blurred = cell.cause is Cause.MISMATCH and (failed.outputs is None or graph.precision)
    is_blurred = (
        is_blurred and bool(failed.comparer) and not reducer and cell.stage is Stage.COMPARE
    )
    is_blurred = is_blurred or failed.fault.is_drift
    is_invalid = cell.stage is Stage.VALIDATE and failed.fault.symptom is Symptom.INVALID
    if is_invalid or (failed.fault.stage.order >= Stage.LOAD.order and not is_blurred):
        _leave_reproducer(investigation, runner, folder, stem, expected)


def _leave_reproducer(
    investigation: Investigation, runner: Runner, folder: Folder, stem: str, expected: Arrays
) -> None:
    """With redrawn weights and inputs in a folder of its own, or else beside the real ones."""
    failed, found, reducer = investigation.failed, investigation.diagnosis, investigation.reducer
    cell, share, piece = failed.cell, investigation.threshold, reducer and reducer.piece
    timeout = patience_for(failed, runner) if cell.cause is Cause.TIMEOUT else failed.worker.timeout

    def is_left(within: str, stem: str, expected: Arrays) -> bool:
        limits = {
            name: (share * default_factor(value), share * least_atol(value))
            if is_float(value)
            else (0.0, 0.0)
            for name, value in expected.items()
            if cell.cause is Cause.MISMATCH
        }
        node = f"{found.op_type} '{found.node}'"
        text = reproducer.script(
            cell,
            failed.worker.backend,
            stem=stem,
            operator=node if found.node else cell.operator or "the graph",
            limits=limits,
            feeds=reducer.feeds(piece) if reducer and piece else failed.feeds,
            timeout=timeout,
        )
        script = folder.write_text(f"{within}reproduce.py", text)
        seconds = max(runner.seconds_left, _REPRODUCER_SECONDS)
        if shows := reproducer.reproduces(script.absolute(), cell, seconds):
            investigation.update(reproducer=_shown(script), is_redrawn=bool(within))
        else:
            folder.remove(within or script.name)
        return shows

    def leave_redrawn() -> None:
        feed = piece.feed if piece else failed.feed if failed.comparer else {}
        real = Specimen(
            folder.path.absolute() / ("reduced.onnx" if stem else "model.onnx"), feed, expected
        )
        runner.extend(max(0, _REPRODUCER_SECONDS - runner.seconds_left))
        if twin := redrawn(real, failed, runner, share, timeout):
            folder.copy_graph(twin.path, _REDRAWN)
            folder.write_arrays(f"{_REDRAWN}inputs.npz", twin.feed)
            folder.write_arrays(f"{_REDRAWN}expected.npz", twin.expected)
            is_left(_REDRAWN, "", twin.expected)

    try:
        leave_redrawn()
    except Exception as error:  # as for a graph whose weights do not load. The real one may do
        investigation.note(f"the weights could not be redrawn: {describe_error(error, lines=1)}")
    if not (investigation.diagnosis.reproducer or is_left("", stem, expected)):
        investigation.note(
            "there is no reproducer: the script did not show the same fault in the time that it had"
        )


def _shown(path: Path) -> str:
    path = path.absolute()
    return (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()

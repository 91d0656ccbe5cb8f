"""Diagnosing a run's failed cells, and leaving their artifacts."""

from __future__ import annotations

import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..compare.outputs import default_factor, is_float, least_atol
from ..core.recording import Arrays
from ..core.result import Cause, Cell, Stage, Symptom
from ..core.row import Row
from ..core.settings import Settings
from ..core.text import describe_error
from ..report.account import account
from . import reproducer
from .artifacts import Folder
from .blame import patience_for
from .failed_check import FailedCheck
from .investigate import Investigation
from .runner import OutOfTime, Runner

_REPRODUCER_SECONDS = 20  # granted even where the search used up the budget


def diagnose(failed: FailedCheck, settings: Settings, show: Callable[[str], None]) -> Cell:
    """The cell with a diagnosis. Whatever happens on the way, its verdict stays."""
    cell, started = failed.cell, time.perf_counter()
    if not settings.diagnose_seconds and not settings.wants_artifacts:
        return cell

    def report(doing: str) -> None:
        show(f"diagnosing {Row.of(cell).label} on {cell.backend}: {doing}")

    with (
        tempfile.TemporaryDirectory(prefix="onnxcompat-", ignore_cleanup_errors=True) as scratch,
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
    ):
        runner = Runner(Path(scratch), settings.diagnose_seconds, report)
        investigation = Investigation(failed, runner)
        if settings.diagnose_seconds:
            _guarded(investigation, "the diagnosis", investigation.run)
        else:
            investigation.update(evidence="--onnx-diagnose is off")
        _guarded(
            investigation,
            "writing artifacts",
            lambda: _leave(investigation, runner, settings.artifacts),
        )
    seconds = {**cell.seconds, "diagnose": round(time.perf_counter() - started, 4)}
    return replace(cell, diagnosis=investigation.diagnosis, seconds=seconds)


def _guarded(investigation: Investigation, what: str, work: Callable[[], None]) -> None:
    try:
        work()
    except OutOfTime:
        investigation.note("the diagnosis ran out of time: --onnx-diagnose=SECONDS gives it more")
    except Exception as error:
        investigation.note(f"{what} broke off: {describe_error(error, lines=2)}")


def _leave(investigation: Investigation, runner: Runner, root: Path) -> None:
    failed, cell = investigation.failed, investigation.failed.cell
    folder = Folder(root, cell)
    investigation.update(artifacts=_shown(folder.path))
    folder.write_text(
        "failure.txt", account(replace(cell, diagnosis=investigation.diagnosis)) + "\n"
    )
    if (graph := failed.prepared.graph) is None:
        return
    folder.copy_graph(graph.path)
    stem, expected = "", {}
    if failed.comparer:
        folder.write_text("runtime.log", failed.executed.log)
        folder.write_arrays("inputs.npz", failed.feed)
        folder.write_arrays("expected.npz", failed.expected)
        expected = {n: v for n, v in failed.expected.items() if n in failed.wrong_outputs}
    if failed.outputs is not None:
        folder.write_arrays("actual.npz", graph.named(failed.outputs))
    reducer = investigation.reducer
    if reducer and reducer.piece:
        stem, piece = "reduced_", reducer.piece
        expected = {name: reducer.truth[name] for name in piece.outputs if name in reducer.truth}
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
    failed, found = investigation.failed, investigation.diagnosis
    cell = failed.cell
    share, reducer = investigation.threshold, investigation.reducer
    limits = {
        name: (share * default_factor(value), share * least_atol(value))
        if is_float(value)
        else (0.0, 0.0)
        for name, value in expected.items()
        if cell.cause is Cause.MISMATCH
    }
    timeout = patience_for(failed, runner) if cell.cause is Cause.TIMEOUT else failed.worker.timeout
    text = reproducer.script(
        cell,
        failed.worker.backend,
        stem=stem,
        operator=f"{found.op_type} '{found.node}'" if found.node else cell.operator or "the graph",
        limits=limits,
        feeds=reducer.feeds(reducer.piece) if reducer and reducer.piece else failed.feeds,
        timeout=timeout,
    )
    script = folder.write_text("reproduce.py", text)
    if reproducer.reproduces(
        script.absolute(), cell, max(runner.seconds_left, _REPRODUCER_SECONDS)
    ):
        investigation.update(reproducer=_shown(script))
    else:
        script.unlink()
        investigation.note(
            "there is no reproducer: run on its own, the graph did not fail alike in time"
        )


def _shown(path: Path) -> str:
    path = path.absolute()
    return (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()

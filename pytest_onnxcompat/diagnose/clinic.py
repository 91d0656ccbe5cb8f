"""Diagnosing a run's failed cells, and leaving their artifacts."""

from __future__ import annotations

import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..backends.worker import Worker
from ..compare import Arrays, default_factor, is_float, least_atol
from ..report.account import account, short_name
from ..result import Cause, Cell, Stage
from ..text import describe_error
from ..workshop import Workshop
from . import reproducer
from .artifacts import Folder
from .blame import Voter, patience_for
from .investigate import Investigation, Remember
from .lab import Lab, OutOfTime
from .subject import Subject

_REPRODUCER_SECONDS = 20  # granted even where the search used up the budget


def diagnosed(subject: Subject, workshop: Workshop, remember: Remember) -> Cell:
    """The cell with a diagnosis. Whatever happens on the way, its verdict stays."""
    cell, settings, started = subject.cell, workshop.settings, time.perf_counter()
    if not settings.diagnose_seconds and not settings.wants_artifacts:
        return cell

    def report(doing: str) -> None:
        workshop.report(f"diagnosing {short_name(cell.model)} on {cell.backend}: {doing}")

    with (
        tempfile.TemporaryDirectory(prefix="onnxcompat-", ignore_cleanup_errors=True) as scratch,
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
    ):
        lab = Lab(Path(scratch), settings.diagnose_seconds, report)
        investigation = Investigation(subject, lab, _voters(subject, workshop), remember)
        if settings.diagnose_seconds:
            _guarded(investigation, "the diagnosis", investigation.run)
        else:
            investigation.update(evidence="--onnx-diagnose is off")
        _guarded(
            investigation,
            "writing artifacts",
            lambda: _leave(investigation, lab, settings.artifacts),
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


def _voters(subject: Subject, workshop: Workshop) -> tuple[list[Voter], list[Voter]]:
    def others(workers: Mapping[str, Worker]) -> list[Voter]:
        own = subject.worker.backend
        return [Voter(name, worker) for name, worker in workers.items() if worker.backend != own]

    witnesses = others(workshop.witnesses)
    known = [voter.worker.backend for voter in witnesses]
    return witnesses, [v for v in others(workshop.selected) if v.worker.backend not in known]


def _leave(investigation: Investigation, lab: Lab, root: Path) -> None:
    subject, cell = investigation.subject, investigation.subject.cell
    folder = Folder(root, cell)
    investigation.update(artifacts=_shown(folder.path))
    folder.write_text(
        "failure.txt", account(replace(cell, diagnosis=investigation.diagnosis)) + "\n"
    )
    if subject.graph is None:
        return
    folder.copy_graph(subject.graph.path)
    stem, expected = "", {}
    if subject.cases:
        folder.write_text("runtime.log", subject.log)
        folder.write_arrays("inputs.npz", subject.case.feed)
        folder.write_arrays("expected.npz", subject.case.expected)
        expected = {n: v for n, v in subject.case.expected.items() if n in subject.wrong_outputs}
    if subject.outputs is not None:
        names = [info.name for info in subject.graph.outputs]
        folder.write_arrays("actual.npz", dict(zip(names, subject.outputs, strict=True)))
    reducer = investigation.reducer
    if reducer and reducer.piece:
        stem, piece = "reduced_", reducer.piece
        expected = {name: reducer.truth[name] for name in piece.outputs if name in reducer.truth}
        folder.claim("reduced.onnx.data")
        piece.save(folder.claim("reduced.onnx"))
        folder.write_arrays("reduced_inputs.npz", piece.feed)
        folder.write_arrays("reduced_expected.npz", expected)
    if cell.stage is not Stage.VALIDATE or "ONNX checker rejects" in cell.message:
        _leave_reproducer(investigation, lab, folder, stem, expected)


def _leave_reproducer(
    investigation: Investigation, lab: Lab, folder: Folder, stem: str, expected: Arrays
) -> None:
    subject, cell, found = (
        investigation.subject,
        investigation.subject.cell,
        investigation.diagnosis,
    )
    share, reducer = investigation.threshold, investigation.reducer
    limits = {
        name: (share * default_factor(value), share * least_atol(value))
        if is_float(value)
        else (0.0, 0.0)
        for name, value in expected.items()
        if cell.cause is Cause.MISMATCH
    }
    timeout = patience_for(subject, lab) if cell.cause is Cause.TIMEOUT else subject.worker.timeout
    text = reproducer.script(
        cell,
        subject.worker.backend,
        stem=stem,
        operator=f"{found.op_type} '{found.node}'" if found.node else cell.operator or "the graph",
        limits=limits,
        feeds=reducer.feeds(reducer.piece)
        if reducer and reducer.piece
        else [case.feed for case in subject.cases],
        timeout=timeout,
    )
    script = folder.write_text("reproduce.py", text)
    if reproducer.reproduces(script.absolute(), cell, max(lab.seconds_left, _REPRODUCER_SECONDS)):
        investigation.update(reproducer=_shown(script))
    else:
        script.unlink()
        investigation.note(
            "there is no reproducer: run on its own, the graph did not fail alike in time"
        )


def _shown(path: Path) -> str:
    path = path.absolute()
    return (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()

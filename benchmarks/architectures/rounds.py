"""The rounds of the benchmark. Each takes one architecture at a time, through all its columns."""

import contextlib
import re
import shutil
import time
import warnings
from unittest import mock

import numpy as np
import torch
import transformers

from benchmarks.architectures.raw import fault_without_the_plugin
from benchmarks.architectures.results import Results, is_exported
from benchmarks.architectures.sample import COUNTS, LeftOut, build, by_hash, candidates
from pytest_onnxcompat.cache.disk import EngineCache
from pytest_onnxcompat.diagnose import diagnosis
from pytest_onnxcompat.execute import backend
from pytest_onnxcompat.probes.piecewise import Piecewise
from pytest_onnxcompat.report.account import account
from tests.diagnose.pasting import paste
from tests.harness import open_resources, run_check


def verdicts(results: Results, names, columns):
    """Without any names, the sample is drawn. What is left out or does not export has one cell."""
    lists = [(candidates(library), count) for library, count in COUNTS.items()]
    with _resources(results, columns, diagnose_seconds=0) as resources:
        for listed, wanted in [(names, len(names))] if names else lists:
            for name in listed:
                wanted -= _verdicts_of(name, results, resources, columns)
                if not wanted:
                    break


def _verdicts_of(name, results, resources, columns):
    """Whether the architecture counts towards the sample."""
    arguments = None
    for column in columns:
        if not (row := results.get(column, name)):
            try:
                arguments = arguments or build(name)
            except LeftOut as reason:
                row = {"result": "left out", "text": str(reason)}
            else:
                with _keeping_evidence(results.evidence(name), arguments["model"]):
                    row = _timed(resources, name, column, arguments)
            results.put(column, name, row)
        if not is_exported(row):
            break
    resources.exports.release(f"::{name}")  # so far, the columns have shared export and probes
    return row["result"] != "left out"


def raw(results: Results, names, columns):
    """What torch and the runtime alone say of each failure."""
    transformers.logging.set_verbosity_error()
    on_ort = Results(results.folder).column("ort")
    for name, failed in _failures(results, names, columns):
        is_in_doubt = name not in on_ort or on_ort[name]["result"] == "fail"
        for column in failed:
            with warnings.catch_warnings(action="ignore"):
                fault = fault_without_the_plugin(name, column, results.evidence(name), is_in_doubt)
            results.put(column, name, {"result": "fail" if fault else "pass", "text": fault})


def remedies(results: Results, names, columns):
    """Each failure's remedy under the default settings, and the check with that pasted."""
    with _resources(results, columns) as resources:
        for name, failed in _failures(results, names, columns):
            arguments = build(name)
            cells = [run_check(resources, f"::{name}", column, **arguments) for column in failed]
            for cell in cells:
                row = _row(cell) | {"result": "no remedy" if cell.faults else "no failure"}
                if best := next((remedy for remedy in cell.remedies if remedy.is_best), None):
                    pasted = _row(paste(cell, resources, **build(name)))  # it may change the model
                    row |= {"result": pasted["result"], "pasted": pasted, "remedy": best.what}
                results.put(cell.backend, name, row)
            resources.exports.release(f"::{name}")


def _failures(results, names, columns):
    """Those that the round has yet to do. By hash, so that a part of them is a fair sample."""
    first = {column: Results(results.folder).column(column) for column in columns}
    for name in by_hash(names or {name for rows in first.values() for name in rows}):
        failed = [c for c in columns if first[c].get(name, {}).get("result") == "fail"]
        if due := [column for column in failed if not results.get(column, name)]:
            yield name, due


@contextlib.contextmanager
def _resources(results, columns, **settings):
    transformers.logging.set_verbosity_error()
    cache = EngineCache(results.folder / "cache")
    with (
        open_resources(selected=tuple(columns), cache=cache, **settings) as resources,
        warnings.catch_warnings(action="ignore"),
    ):
        # Imports and a worker's start would otherwise count against the first architecture.
        run_check(resources, "::start", columns[0], torch.nn.ReLU(), torch.ones(2))
        yield resources


def _keeping_evidence(folder, model):
    """Leaves a failure's graph, weights and input for `raw.py`."""
    diagnose = diagnosis.diagnose

    def keeping(failed, *rest):
        if failed.comparer:
            if not folder.exists():
                shutil.copytree(failed.recording.graph.path.parent, folder)
                (folder / failed.recording.graph.path.name).rename(folder / "model.onnx")
                # Only here does the model still have the redrawn weights that it failed with.
                torch.save(model.state_dict(), folder / "weights.pt")
            np.savez(folder / f"{failed.cell.backend}.npz", **failed.feed)
        return diagnose(failed, *rest)

    return mock.patch.object(diagnosis, "diagnose", keeping)


def _timed(resources, name, column, arguments):
    with _time_of_pieces() as spent:
        started = time.perf_counter()
        cell = run_check(resources, f"::{name}", column, **arguments)
    pieces = [goal.goal for goal in cell.goals if goal.goal.startswith("pieces that cover")]
    covered, nodes = map(int, re.findall(r"\d+", pieces[0])) if pieces else (0, 0)
    total = time.perf_counter() - started
    return _row(cell) | {"total": total, "pieces": sum(spent), "covered": covered, "nodes": nodes}


@contextlib.contextmanager
def _time_of_pieces():
    """Cutting, comparing and reaching, in the search and on the backend."""
    spent, running = [], []

    def timed(function):
        def wrapper(*arguments):
            running.append(time.perf_counter())
            try:
                return function(*arguments)
            finally:
                seconds = time.perf_counter() - running.pop()
                spent.append(0 if running else seconds)

        return wrapper

    methods = ("compare", "piece_across", "thresholds", "why_uncrossed")
    with (
        mock.patch.multiple(
            Piecewise, **{name: timed(getattr(Piecewise, name)) for name in methods}
        ),
        mock.patch.object(backend, "check_pieces", timed(backend.check_pieces)),
    ):
        yield spent


def _row(cell):
    return {
        "result": "pass*" if cell.is_starred else cell.status,
        "stage": cell.stage,
        "cause": cell.cause,
        "operator": cell.operator,
        "text": account(cell) if cell.faults else "\n".join(cell.unchecked),
        "seconds": dict(cell.seconds),
        "reused": cell.export_reused,
        "why not reusable": cell.why_not_reusable,
    }

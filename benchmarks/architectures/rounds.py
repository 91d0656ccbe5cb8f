"""The rounds of the benchmark. Each writes one JSON file for each architecture."""

import contextlib
import json
import re
import time
import warnings
from functools import partial
from unittest import mock

import torch
import transformers

from benchmarks.architectures.raw import fault_without_the_plugin, on_onnxruntime, on_runtime
from benchmarks.architectures.sample import COUNTS, LeftOut, build, candidates
from benchmarks.remedies import TimedSearch
from pytest_onnxcompat.backends.standalone import load_source
from pytest_onnxcompat.cache.disk import EngineCache
from pytest_onnxcompat.diagnose import diagnosis
from pytest_onnxcompat.execute import backend
from pytest_onnxcompat.probes.piecewise import Piecewise
from pytest_onnxcompat.report.account import account
from tests.diagnose.pasting import paste
from tests.harness import open_resources, run_check


def run(round_name, names, folder, column):
    """`names` are all to be tried. Without any, the sample is drawn."""
    transformers.logging.set_verbosity_error()
    (folder / round_name).mkdir(parents=True, exist_ok=True)
    is_timed = round_name != "failures"
    options = {"cache": EngineCache(folder / "cache"), "diagnose_seconds": 0} if is_timed else {}
    options["selected"] = (column,)
    with open_resources(**options) as resources, warnings.catch_warnings(action="ignore"):
        # Imports and the worker's start would otherwise count against the first architecture.
        run_check(resources, "::start", column, torch.nn.ReLU(), torch.ones(2))
        for name, arguments in _built(names):
            if isinstance(arguments, LeftOut):
                row = {"result": "left out", "text": str(arguments)}
            else:
                row = (_timed if is_timed else _examined)(resources, name, column, arguments)
            path = folder / round_name / f"{name.replace('/', '-')}.json"
            path.write_text(json.dumps({"name": name, **row}, indent=1))
            print(f"{round_name}: {name}: {row['result']}", flush=True)


def _built(names):
    """Each name with the arguments of its check, or with the reason why it is left out."""
    lists = [(candidates(library), count) for library, count in COUNTS.items()]
    for listed, wanted in [(names, len(names))] if names else lists:
        for name in listed:
            try:
                arguments = build(name)
            except LeftOut as reason:
                yield name, reason
                continue
            yield name, arguments
            if not (wanted := wanted - 1):
                break


def _timed(resources, name, column, arguments):
    with _time_of_pieces() as spent:
        started = time.perf_counter()
        cell = run_check(resources, f"::{name}", column, **arguments)
        resources.exports.release(cell.model)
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


def _examined(resources, name, column, arguments):
    """A failure with the raw libraries' word on it, and the result of pasting its remedy."""
    diagnose, found = diagnosis.diagnose, {"raw": None}

    def with_second_opinion(failed, *rest):
        # Only here does the model still have the redrawn weights that it failed with.
        call = [arguments[key] for key in ("model", "kwargs", "dynamic_shapes")]
        run = partial(on_runtime, load_source(failed.worker.backend, failed.cell), failed.cell)
        run = on_onnxruntime if column == "ort" else run
        found["raw"] = fault_without_the_plugin(*call, failed.comparer and failed.feed, run)
        return diagnose(failed, *rest)

    with mock.patch.multiple(diagnosis, diagnose=with_second_opinion, Search=TimedSearch):
        cell = run_check(resources, f"::{name}", column, **arguments)
    resources.exports.release(cell.model)
    if best := next((remedy for remedy in cell.remedies if remedy.is_best), None):
        seconds, pasted = TimedSearch.seconds_to_first, paste(cell, resources, **arguments)
        found |= {"remedy": best.what, "price": best.price, "pasted": pasted.status}
        # An export that raises may do so at once, so the longer of the two counts.
        export = max(cell.seconds["export"], pasted.seconds["export"])
        found["exports to the first"] = seconds / export
    return _row(cell) | found


def _row(cell):
    return {
        "result": "pass*" if cell.is_starred else cell.status,
        "stage": cell.stage,
        "text": account(cell) if cell.faults else "\n".join(cell.unchecked),
        "seconds": dict(cell.seconds),
        "reused": cell.export_reused,
        "why not reusable": cell.why_not_reusable,
    }

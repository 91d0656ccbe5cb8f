"""The rounds of the benchmark. Each writes one JSON file for each architecture."""

import json
import time
import warnings

import torch
import transformers

from benchmarks.architectures.sample import COUNTS, LeftOut, build, candidates
from pytest_onnxcompat.cache.disk import EngineCache
from pytest_onnxcompat.report.account import account
from tests.harness import open_resources, run_check


def run(round_name, names, folder):
    transformers.logging.set_verbosity_error()
    (folder / round_name).mkdir(parents=True, exist_ok=True)
    opened = open_resources(cache=EngineCache(folder / "cache"), diagnose_seconds=0)
    with opened as resources, warnings.catch_warnings(action="ignore"):
        # Imports and the worker's start would otherwise count against the first architecture.
        run_check(resources, "::start", "ort", torch.nn.ReLU(), torch.ones(2))
        for name, arguments in _built(names):
            row = {"left out": arguments} if isinstance(arguments, str) else None
            row = {"name": name} | (row or _timed(resources, name, arguments))
            path = folder / round_name / f"{name.replace('/', '-')}.json"
            path.write_text(json.dumps(row, indent=1))
            print(round_name, name, row.get("result", "left out"), flush=True)


def _built(names):
    """Each name with the arguments of its check, or with the reason why it is left out."""
    lists = [(candidates(library), count) for library, count in COUNTS.items()]
    for listed, wanted in [(names, len(names))] if names else lists:
        for name in listed:
            try:
                yield name, build(name)
            except LeftOut as reason:
                yield name, str(reason)
            else:
                if not (wanted := wanted - 1):
                    break


def _timed(resources, name, arguments):
    started = time.perf_counter()
    cell = run_check(resources, f"::{name}", "ort", **arguments)
    resources.exports.release(cell.model)
    return {
        "total": time.perf_counter() - started,
        "seconds": dict(cell.seconds),
        "result": "pass*" if cell.is_starred else cell.status,
        "stage": cell.stage,
        "text": account(cell) if cell.faults else "\n".join(cell.unchecked),
        "reused": cell.export_reused,
        "why not reusable": cell.why_not_reusable,
    }

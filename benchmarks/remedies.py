"""The share of failures that get a remedy, how soon, and whether it passes when it is pasted.

Give `faults` or `zoo` to run only that. `benchmarks.architectures` has the
share of export failures.
"""

import statistics
import sys
import time
import warnings
from collections import defaultdict
from unittest import mock

import pytest
import torch

from pytest_onnxcompat.diagnose.remedies.search import Search
from pytest_onnxcompat.pipeline.compat import Compat
from tests.diagnose.pasting import paste
from tests.harness import open_resources, run_check
from tests.known_faults import known_faults

BUDGET = 240  # seconds, so that the counts do not depend on the machine's speed


class TimedSearch(Search):
    seconds_to_first = None

    def run(self, *arguments):
        self.started, TimedSearch.seconds_to_first = time.perf_counter(), None
        super().run(*arguments)

    def _accept(self, trial):
        if not self.best:
            TimedSearch.seconds_to_first = time.perf_counter() - self.started
        super()._accept(trial)


class Survey:
    def __init__(self, resources):
        self.resources = resources
        self.mended = defaultdict(list)  # by source and kind of failure
        self.exports_to_first, self.bad_pastes = [], []

    def measure(self, source, name, backend, **arguments):
        cell = run_check(self.resources, f"::{name}", backend, **arguments)
        self.resources.exports.release(f"::{name}")
        if cell.status != "fail" or not cell.faults[0].is_excusable:
            print(f"\n{name} on {backend}: not counted: {cell.status} {cell.message[:80]}")
            return
        kind = "backend" if cell.diagnosis.blame == "backend" else "other"
        kind = "no graph" if cell.stage == "export" else kind
        kind = "wrong graph" if kind == "other" and cell.diagnosis.blame == "exporter" else kind
        best = next((remedy for remedy in cell.remedies if remedy.is_best), None)
        self.mended[source, kind].append(bool(best))
        result = f"none of {[remedy.what for remedy in cell.remedies]}"
        if best:
            seconds = TimedSearch.seconds_to_first
            pasted = paste(cell, self.resources, **arguments)
            if pasted.status not in ("pass", "built"):
                self.bad_pastes.append(name)
            # An export that raises may do so at once, so the longer of the two counts.
            export = max(cell.seconds["export"], pasted.seconds["export"])
            self.exports_to_first.append(seconds / export)
            result = (
                f"{best.what} ({best.price}), in {seconds / export:.1f} exports: {pasted.status}"
            )
        late = [note for note in cell.diagnosis.notes if "time" in note or "broke off" in note]
        print(f"\n{name} on {backend}, {kind} at {cell.stage}: {result}", *late, flush=True)

    def report(self):
        for (source, kind), mended in self.mended.items():
            print(f"{source}, {kind}: {sum(mended)} of {len(mended)} mended")
        median = statistics.median(self.exports_to_first)
        print(f"the first remedy takes a median of {median:.1f} exports")
        print(f"{len(self.exports_to_first)} were pasted, and these failed: {self.bad_pastes}")


def zoo(survey):
    """Each of its gaps, as if it were not known. One that is the graph's counts once."""

    class OnlyGaps:
        def pytest_collection_modifyitems(self, items):
            def is_gap(item):
                variant = item.callspec.params.values()
                backend = next(value.backend for value in variant if hasattr(value, "backend"))
                marks = item.iter_markers("onnx_gap")
                return any(backend in (mark.args or ["ort"]) for mark in marks)

            items[:] = filter(is_gap, items)

    def measured(generates):
        def check(compat, model, args=(), **options):
            plan, key = compat._item.plan, "inputs" if generates else "args"
            options |= {key: args, "generates": generates, "tolerances": plan.tolerances}
            with mock.patch.multiple(Compat, **checks):
                name = plan.test.partition("::")[2]
                survey.measure("zoo", name, plan.variant.backend, model=model, **options)
            pytest.skip()

        return check

    checks = {"check": Compat.check, "check_generation": Compat.check_generation}
    with mock.patch.multiple(Compat, check=measured(False), check_generation=measured(True)):
        options = ["--onnx-backends=ort,trt,tvm", "--onnx-cache=off", "-qs", "--no-summary"]
        pytest.main(["models", *options], plugins=[OnlyGaps()])


def faults(survey):
    """Those of the diagnosis benchmark. A wrong graph counts once, and not for each backend."""
    for name, fault in known_faults().items():
        for backend in ["ort"] if "exporter" in fault.blame.values() else fault.blame:
            survey.measure("faults", name, backend, **fault.arguments())


if __name__ == "__main__":
    # The reproducer says nothing about a remedy, and takes seconds to run.
    changes = {"Search": TimedSearch, "_leave_reproducer": mock.Mock()}
    timed = mock.patch.multiple("pytest_onnxcompat.diagnose.diagnosis", **changes)
    opened = open_resources(diagnose_seconds=BUDGET)
    with opened as resources, timed, warnings.catch_warnings(action="ignore"):
        survey = Survey(resources)
        # The first export is the slowest, and would flatter the remedy that is measured by it.
        run_check(resources, "::first", "ort", torch.nn.ReLU(), torch.ones(2))
        for source in (faults, zoo):
            if source.__name__ in sys.argv or not sys.argv[1:]:
                source(survey)
        if survey.mended:
            survey.report()

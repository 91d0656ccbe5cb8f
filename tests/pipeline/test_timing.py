"""Which cells get a latency, and from where. How long anything takes is never asserted."""

from unittest import mock

import pytest
import torch

from pytest_onnxcompat.compare.cases import Comparer
from pytest_onnxcompat.core.machine import describe_machine
from pytest_onnxcompat.core.outcome import Outcome
from pytest_onnxcompat.core.recording import Case, EagerTime, Recording
from pytest_onnxcompat.core.result import Latency
from pytest_onnxcompat.execute.timing import time_example
from tests.fakes import Fake, Tiring
from tests.harness import open_resources
from tests.helpers import TS, module, verdict


def test_cells_that_ran_are_timed_and_the_baseline_is_not(project):
    project.backends(
        wrong="Fake(offsets=(1,))", built="Fake(cannot_run='no GPU')", broken="Fake('run')"
    )
    project.tests("""
        def test_a(onnx_compat): quick(onnx_compat)

        def test_own(onnx_export, onnx_backend):
            onnx_backend.load(onnx_export(torch.neg, (X,), exporter="torchscript"))(X)
    """)
    options = ["--onnx-baseline=b.json", "--onnx-baseline-update"]
    result = project.run("--onnx-backends=ort,wrong,built,broken", "--onnx-benchmark", *options)
    timed = {key: cell["latency"] for key, cell in result.cells.items() if cell["latency"]}
    assert set(timed) == {(row, on) for row in ("test_a", "test_own") for on in ("ort", "wrong")}
    assert all(0 < t["median"] <= t["p95"] and t["eager"] > 0 for t in timed.values())
    assert timed["test_a", "ort"]["eager"] == timed["test_a", "wrong"]["eager"]
    assert "median" not in (project.path / "b.json").read_text()


def test_nothing_is_timed_unless_asked(check):
    assert check(torch.neg, torch.ones(2), exporter=TS).latency is None


@pytest.mark.parametrize("how", ["error", "crash"])
def test_failure_while_timing_is_a_note(check, how):
    with open_resources({"tiring": Tiring(how=how)}, measures_latency=True) as resources:
        options = {"backend": "tiring", "resources": resources, "auto_probes": False}
        cell = check(torch.neg, torch.ones(2), exporter=TS, **options)
    assert (verdict(cell), cell.latency) == ("pass", None)
    assert cell.notes[-1].startswith("not timed")


def test_timing_leaves_the_model_and_its_inputs_as_they_were(check):
    def forward(self, x):
        self.calls += 1
        return x.add_(1)

    model, x = module(forward, calls=0), torch.ones(2)
    with open_resources({"fake": Fake()}, measures_latency=True) as resources:
        cell = check(model, x, exporter=TS, backend="fake", resources=resources)
    assert cell.latency.eager
    assert (model.calls, model.training, x.tolist()) == (0, True, [1, 1])


@pytest.mark.parametrize(("is_from_here", "shown"), [(True, 7), (False, None)])
def test_recorded_eager_time_is_shown_only_on_a_like_machine(is_from_here, shown):
    eager = EagerTime(7, describe_machine() if is_from_here else "another")
    recording = Recording(None, {}, {}, (Case("example", {}),), eager_time=eager)
    session = mock.Mock(time=lambda feed: Latency(1, 2))
    outcome = time_example(session, Comparer(recording), Outcome())
    assert outcome.latency == Latency(1, 2, shown, machine=describe_machine())

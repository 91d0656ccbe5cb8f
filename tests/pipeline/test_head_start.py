"""Backends build during the search, and nothing but the time shows it."""

import shutil
import time

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from pytest_onnxcompat.execute import head_start
from pytest_onnxcompat.graph.model import read_graph
from tests.fakes import Fake
from tests.harness import open_resources, run_check
from tests.helpers import graph, verdict

SUITE = """
    def test_both(onnx_compat): quick(onnx_compat, nn.Linear(3, 2))

    @pytest.mark.onnx_skip("other", reason="not there")
    def test_skipped(onnx_compat): quick(onnx_compat, nn.Linear(3, 2))
"""


@pytest.fixture
def begun(monkeypatch):
    """The backends that got a head start. Fakes get one too."""
    names, begin = [], head_start.HeadStart.__init__

    def spy(self, worker, *arguments):
        names.append(worker.name)
        begin(self, worker, *arguments)

    monkeypatch.setattr(head_start.HeadStart, "__init__", spy)
    monkeypatch.setattr(head_start, "has_idle_core", lambda: True)
    monkeypatch.setattr(head_start, "is_our_own", lambda backend: True)
    monkeypatch.setattr(Fake, "_needs_feeds", False)
    return names


def check(resources):
    options = {"exporter": "torchscript", "auto_probes": False}
    return run_check(resources, "::t", "fake", nn.Tanh(), torch.rand(3), **options)


def test_later_backends_build_once_unless_skipped_or_timed(project, begun):
    project.backends(other="OrtBackend(optimization='basic')")
    project.tests(SUITE)
    project.run("--onnx-backends=ort,other").assert_outcomes(passed=3, skipped=1)
    assert begun == ["ort", "other", "ort"]
    begun.clear()
    project.run("--onnx-backends=ort,other", "--onnx-benchmark", "-k both and ort")
    assert not begun


@pytest.mark.parametrize(
    ("stage", "how", "cause"),
    [("load", "error", "error"), ("compile", "crash", "crash"), ("compile", "hang", "timeout")],
)
def test_fault_is_the_one_of_an_ordinary_turn(begun, stage, how, cause):
    backends = {"fake": Fake(stage, how)}
    with open_resources(backends, ("fake",), diagnose_seconds=0, timeout=2) as resources:
        cell = check(resources)
    assert (begun, cell.stage, cell.faults[0].cause) == (["fake"], stage, cause)


def test_build_whose_turn_never_comes_is_ended(begun, tmp_path):
    backends = {"fake": Fake("compile", "hang", pid_file=str(tmp_path / "pid"))}
    with open_resources(backends, ("fake",)) as resources:
        worker, path = resources.pool.workers["fake"], tmp_path / "m.onnx"
        onnx.save(graph("g (float[3] x) => (float[3] y) {y = Tanh(x)}"), path)
        head_start.HeadStart(worker, read_graph(path), {})
        while not (tmp_path / "pid").exists():
            time.sleep(0.01)
        resources.pool.drop_head_starts()
        worker.backend = Fake()
        assert verdict(check(resources)) == "pass"


@pytest.mark.parametrize("rewritten", ["m.onnx", "weights"])
def test_engine_of_a_file_that_was_rewritten_is_not_used(begun, tmp_path, rewritten):
    def write(folder, operator, number):
        model = graph(f"g (float[3] x) => (float[3] y) {{y = {operator}(x, w)}}")
        weight = onnx.numpy_helper.from_array(np.full(3, number, np.float32), "w")
        model.graph.initializer.append(weight)
        folder.mkdir()
        apart = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        onnx.save(model, folder / "m.onnx", **apart)
        return folder / "m.onnx"

    path, wrong = write(tmp_path / "used", "Add", 1), write(tmp_path / "wrong", "Sub", 2)
    with open_resources({"fake": Fake()}, ("fake",), diagnose_seconds=0) as resources:
        worker = resources.pool.workers["fake"]
        head_start.HeadStart(worker, read_graph(path), {})
        worker.take_back()
        shutil.copy2(wrong.with_name(rewritten), path.parent)
        options = {"onnx_model": path, "auto_probes": False}
        cell = run_check(resources, "::t", "fake", lambda x: x + 1, torch.rand(3), **options)
    assert verdict(cell) == "fail compare mismatch"

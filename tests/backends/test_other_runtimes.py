"""`openvino`, `ort-web` and `ort-cuda`."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
import torch
from torch import nn

from pytest_onnxcompat import BackendUnavailable, OpenVinoBackend, OrtBackend, OrtWebBackend
from pytest_onnxcompat.backends import BACKENDS_HELP, ort
from pytest_onnxcompat.backends.base import Refusal
from pytest_onnxcompat.backends.gpu import NoGpu
from pytest_onnxcompat.backends.isolation.worker import Session, Worker
from pytest_onnxcompat.backends.pool import backend_named, builtin_backends, expand_all
from pytest_onnxcompat.backends.standalone import load_source
from tests.harness import open_resources
from tests.helpers import TS, graph, make_cell, verdict

needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="needs openvino")
needs_web = pytest.mark.skipif(not OrtWebBackend().is_installed(), reason="needs onnxruntime-web")
both = pytest.mark.parametrize(
    "backend",
    [pytest.param("openvino", marks=needs_openvino), pytest.param("ort-web", marks=needs_web)],
)
ENDLESS = """g (float[1] x) => (float[1] y) <bool yes = {1}> {
    y = Loop("", yes, x) <body = b (int64 i, bool c, float[1] a) => (bool d, float[1] z) {
        d = Identity(c)
        z = Neg(a)
    }>
}"""


@both
def test_model_with_dynamic_axes_passes_in_float32(check, backend):
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.Tanh(), nn.Conv1d(8, 2, 1))
    axes = ({0: "batch", 2: "length"},)
    cell = check(model, torch.randn(2, 3, 8), dynamic_shapes=axes, exporter=TS, backend=backend)
    assert (verdict(cell), cell.unchecked) == ("pass", ())
    assert cell.runtime == {"ort-web": "onnxruntime-web"}.get(backend, backend)


@both
@pytest.mark.parametrize("dtype", ["float16", "int64", "uint8", "bool"])
def test_types_with_scalars_and_empty_tensors(check, backend, dtype):
    args = [(torch.rand(shape) * 9).to(getattr(torch, dtype)) for shape in [(2, 3), (), (0, 3)]]
    cell = check(
        lambda x, scalar, empty: (x.t(), scalar[None].squeeze(0), empty.t()),
        (args[0].t(), *args[1:]),
        exporter=TS,
        auto_probes=False,
        backend=backend,
    )
    assert verdict(cell) == "pass"


@needs_openvino
def test_openvino_takes_bfloat16(check):
    cell = check(torch.neg, torch.randn(3).bfloat16(), exporter=TS, backend="openvino")
    assert verdict(cell) == "pass"


@both
def test_inputs_that_are_unused_or_passed_through(check, backend):
    text = """g (float[2] a, float[2] unused, float[2] b) => (float[2] y, float[2] z) {
        y = Identity(b)
        z = Dropout(a)
    }"""
    args = tuple(torch.randn(3, 2))
    cell = check(lambda a, unused, b: (b, a), args, onnx_model=graph(text), backend=backend)
    assert verdict(cell) == "pass"


@both
def test_external_weights_on_the_backend_and_in_its_source(check, backend, tmp_path):
    model, weights = graph("g (float[999] x) => (float[999] y) {y = Add(x, w)}"), torch.randn(999)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights.numpy(), "w"))
    (tmp_path / "in a/földer").mkdir(parents=True)
    path = tmp_path / "in a/m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="földer/w.bin")
    cell = check(lambda x: x + weights, torch.randn(999), onnx_model=path, backend=backend)
    assert verdict(cell) == "pass"
    exec(load_source(builtin_backends()[backend], make_cell()), module := {})
    feed = {"x": np.zeros(999, "f4")}
    assert module["load"](path, feed)(feed)[0].tolist() == weights.tolist()


@pytest.mark.parametrize(
    ("backend", "function", "x", "operator"),
    [
        pytest.param("openvino", torch.det, torch.eye(2), "Det", marks=needs_openvino),
        pytest.param("ort-web", torch.tan, torch.ones(2).double(), "Tan", marks=needs_web),
    ],
)
def test_refusal_names_the_operator_and_spares_the_next_model(
    check, backend, function, x, operator
):
    cell = check(function, x, exporter=TS, auto_probes=False, backend=backend)
    assert (verdict(cell), cell.operator) == ("fail load error", operator)
    assert verdict(check(torch.neg, x.float(), exporter=TS, backend=backend)) == "pass"


@needs_openvino
def test_openvino_on_one_thread_raises_and_does_not_repeat_its_last_outputs(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    text = "g (float[n] a, float[m] b) => (float[n] y) {y = Add(a, b)}"
    onnx.save(graph(text), tmp_path / "m.onnx")
    backend, two = OpenVinoBackend(), np.ones(2, "f4")
    engine = backend.compile(backend.load(tmp_path / "m.onnx"), [])
    [first] = backend.run(engine, {"a": two, "b": two})
    with pytest.raises(Refusal):
        backend.run(engine, {"a": two, "b": np.ones(3, "f4")})
    [last] = backend.run(engine, {"a": two, "b": 2 * two})
    assert (first.tolist(), last.tolist()) == ([2, 2], [3, 3])


@pytest.mark.slow
@both
def test_failure_has_a_second_opinion_and_a_reproducer(check, backend):
    args = (lambda a, b: a // b, (torch.tensor([-7]), torch.tensor([2])))
    with open_resources(selected=(backend,)) as resources:
        cell = check(*args, exporter=TS, backend=backend, resources=resources)
        done = subprocess.run([sys.executable, cell.diagnosis.reproducer], capture_output=True)
    assert (cell.diagnosis.blame, done.returncode) == ("exporter", 1)
    assert done.stdout.startswith(b"mismatch at stage compare")


@needs_openvino
def test_device_that_is_missing_fails(check):
    with open_resources({"npu": OpenVinoBackend(device="NOSUCH")}) as resources:
        cell = check(torch.neg, torch.ones(1), exporter=TS, backend="npu", resources=resources)
    assert (cell.status, cell.faults[0].is_excusable) == ("fail", False)


@pytest.mark.slow
@needs_web
def test_busy_node_dies_with_its_worker(tmp_path):
    onnx.save(graph(ENDLESS), tmp_path / "m.onnx")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback((worker := Worker(OrtWebBackend(), 60)).stop)
        (session := Session(worker, tmp_path / "m.onnx")).load()
        process = worker.ready_process()
        [node] = psutil.Process(process._child.pid).children()
        process.request("run", session._handle, {"x": np.ones(1, "f4")})
        before = node.cpu_times().user
        while node.cpu_times().user < before + 0.3:
            time.sleep(0.05)
        os.kill(process._child.pid, signal.SIGKILL)
        with contextlib.suppress(psutil.NoSuchProcess):
            while node.status() != psutil.STATUS_ZOMBIE:
                assert node.cpu_times().user < before + 20
                time.sleep(0.05)


def test_web_is_looked_for_in_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NODE_PATH", raising=False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    project = tmp_path / "project"
    assert not builtin_backends(project)["ort-web"].is_installed()
    (package := project / "node_modules/onnxruntime-web").mkdir(parents=True)
    (package / "package.json").write_text("{}")
    assert builtin_backends(project / "tests")["ort-web"].is_installed()
    with pytest.raises(ValueError, match="npm install"):
        backend_named("ort-web==1.20.0", builtin_backends())


@pytest.mark.skipif(ort.CUDA in onnxruntime.get_available_providers(), reason="has CUDA")
def test_built_in_cuda_skips_where_a_users_own_fails(project):
    project.backends(own="OrtBackend(providers=['CUDAExecutionProvider'])")
    project.tests("def test_a(onnx_compat): quick(onnx_compat, auto_probes=False)")
    result = project.run("--onnx-backends=ort-cuda,own")
    assert result.statuses == {("test_a", "ort-cuda"): "skip", ("test_a", "own"): "fail load"}
    assert "onnxruntime-gpu" in result.cells["test_a", "ort-cuda"]["message"]
    assert "onnxruntime-gpu" in OrtBackend(providers=[ort.CUDA]).install_hint


def test_help_names_every_builtin_backend():
    assert set(builtin_backends()) <= set(BACKENDS_HELP.replace(",", " ").split())


def test_cuda_build_without_a_gpu_is_left_out_of_all(monkeypatch):
    def no_gpu():
        raise NoGpu("no driver")

    backends = {name: builtin_backends()[name] for name in ("ort", "ort-cuda")}
    monkeypatch.setattr(ort, "_has_cuda_library", lambda: True)
    monkeypatch.setattr(ort, "visible_gpus", lambda: ["a GPU"])
    assert expand_all(["all"], backends) == ("ort", "ort-cuda")
    monkeypatch.setattr(ort, "visible_gpus", no_gpu)
    assert expand_all(["all"], backends) == ("ort",)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [ort.CUDA])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    with pytest.raises(BackendUnavailable, match="no driver"):
        backends["ort-cuda"].start()

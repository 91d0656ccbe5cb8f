"""`pytest_onnxcompat.check`, which answers without a pytest run."""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import pytest_onnxcompat
from pytest_onnxcompat import TvmBackend
from tests.helpers import TS, module, needs_tvm

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-1, 1, 8).reshape(2, 4)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def seed_all():
    random.seed(7), np.random.seed(7), torch.manual_seed(7)


def test_pass_leaves_no_trace(tmp_path):
    model, children = nn.Linear(4, 2), set(psutil.Process().children(recursive=True))
    seed_all()
    expected = draws()
    seed_all()
    matrix = pytest_onnxcompat.check(model, (X,), exporter=TS)
    assert draws() == expected
    assert set(psutil.Process().children(recursive=True)) <= children
    assert (matrix.ok, bool(matrix), model.training) == (True, True, True)
    assert list(tmp_path.iterdir()) == []
    assert "Linear" in str(matrix)
    matrix.save("out/matrix.json")
    [cell] = json.loads((tmp_path / "out/matrix.json").read_text())["cells"]
    assert (cell["backend"], cell["status"]) == ("ort", "pass")


def test_failure_is_returned_and_explained():
    model = module(lambda self, x: x * float(x.sum() + 2))
    matrix = pytest_onnxcompat.check(model, (X,), exporter=TS, name="<script>")
    assert (matrix.ok, bool(matrix), matrix.cells[0].stage) == (False, False, "compare")
    assert "Model::<script> on ort" in str(matrix)
    assert "onnx_gap" not in str(matrix)
    assert "--onnx-seed" not in str(matrix)
    page = matrix._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_model_that_raises_has_a_cell():
    matrix = pytest_onnxcompat.check(nn.Linear(3, 2), (X,))
    assert not matrix.ok
    assert "cannot be multiplied" in str(matrix)


@needs_tvm
def test_each_backend_gets_all_of_an_iterator():
    model = nn.ReLU()
    torch.onnx.export(model, (X,), "own.onnx", dynamo=False)
    options = {"onnx_model": "own.onnx", "data": ((X * n,) for n in range(3)), "auto_probes": False}
    matrix = pytest_onnxcompat.check(model, (X,), backends=["ort", "tvm"], **options)
    assert [(c.backend, c.status) for c in matrix.cells] == [("ort", "pass"), ("tvm", "pass")]
    assert len(matrix.cells[0].outputs) == len(matrix.cells[1].outputs) > 1


def test_nothing_checked_is_not_ok(monkeypatch):
    monkeypatch.setattr(TvmBackend, "is_installed", lambda self: False)
    matrix = pytest_onnxcompat.check(nn.ReLU(), (X,), backends="tvm")
    assert (matrix.ok, matrix.cells[0].status) == (False, "skip")


def test_wrong_backend_or_keyword_raises():
    with pytest.raises(ValueError, match="did you mean 'tvm'"):
        pytest_onnxcompat.check(nn.ReLU(), (X,), backends=["tvn"])
    with pytest.raises(TypeError, match="dynamic_shape"):
        pytest_onnxcompat.check(nn.ReLU(), (X,), dynamic_shape=None)


def test_script_needs_no_guard_and_no_pytest(tmp_path, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    (tmp_path / "script.py").write_text("""
import shutil, sys, torch, pytest_onnxcompat
print("started")
def copied(source, target, feeds):
    shutil.copy(source, target)
model, args = torch.nn.Tanh(), (torch.ones(2),)
matrix = pytest_onnxcompat.check(model, args, exporter="torchscript", transform=copied)
print(matrix.ok, "pytest" in sys.modules)
""")
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (result.stdout.split(), result.stderr) == (["started", "True", "False"], "")


def test_dir_lists_the_public_names():
    public = [name for name in dir(pytest_onnxcompat) if not name.startswith("_")]
    assert public == sorted(pytest_onnxcompat.__all__)


def test_remedy_is_given_as_the_keyword_to_paste():
    model = module(lambda self, x: (x * x).sum().sqrt() + x.tanh())
    matrix = pytest_onnxcompat.check(model, X * 500, exporter=TS, transform="fp16")
    assert 'transform={"fp16": {"keep": [' in str(matrix)


@pytest.mark.parametrize("backends", [None, TvmBackend(), [TvmBackend()]])
def test_backends_are_given_by_name(backends):
    with pytest.raises(TypeError, match="backends takes names"):
        pytest_onnxcompat.check(torch.neg, X, backends=backends)


def test_threads_take_turns():
    def checked(width):
        return pytest_onnxcompat.check(nn.Linear(4, width), X, auto_probes=False).ok

    streams = sys.stdout, sys.stderr
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(checked, (1, 2, 3))) == [True] * 3
    assert (sys.stdout, sys.stderr) == streams


def test_threads_of_one_test_take_turns(project):
    project.tests("""
        from concurrent.futures import ThreadPoolExecutor

        def test_a(onnx_compat):
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda name: quick(onnx_compat, nn.Tanh(), name=name), "abcd"))
    """)
    assert list(project.run().statuses.values()) == ["pass"] * 4

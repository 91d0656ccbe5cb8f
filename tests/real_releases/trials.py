"""Pinned columns and `bisect` on real releases, from pip's index: `tox -e releases`.

The file is not named as a test, so that only a run that names it downloads anything.
"""

import sys
from pathlib import Path

import pytest

from pytest_onnxcompat.cli import main

POOL = """
    def test_pool(onnx_compat):
        pool = nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=True)
        onnx_compat.check(pool, torch.rand(1, 1, 8, 8))
"""


@pytest.fixture(autouse=True)
def _users_own_home(monkeypatch, project, home):
    """pytester moves it, and so would hide pip's configuration and the kept environments."""
    monkeypatch.setenv("HOME", home)


@pytest.fixture(scope="session")
def home():
    return str(Path.home())


def test_pooling_bug_has_its_columns_and_is_bisected(project, capfd):
    project.tests(POOL)
    backends = "--onnx-backends=ort==1.17.3,ort==1.20.*,ort"
    result = project.run(backends, "--onnx-diagnose=auto", "--onnx-record=rec")
    assert {backend: status for (_, backend), status in result.statuses.items()} == {
        "ort==1.17.3": "fail load",
        "ort==1.20.*": "fail compare",
        "ort": "pass",
    }
    found = result.cells["test_pool", "ort==1.20.*"]["diagnosis"]
    assert (found["blame"], found["op_type"]) == ("backend", "AveragePool")
    assert "installing" not in project.run(backends).text
    replay = [sys.executable, "-m", "pytest_onnxcompat", "replay", "rec", "--diagnose=off"]
    assert main(["bisect", "onnxruntime", "1.18.1", "1.23.2", "--", *replay]) == 0
    assert capfd.readouterr().out.splitlines()[-1] == "onnxruntime 1.20.1 fails, and 1.21.0 passes"


def test_earlier_tvm_and_tensorrt(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.tests("""
        def test_net(onnx_compat):
            net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.GELU(), nn.Flatten(), nn.Linear(72, 3))
            onnx_compat.check(net, torch.rand(2, 1, 8, 8), dynamic_shapes=({0: "batch"},))

        def test_refused(onnx_compat):
            quick(onnx_compat, torch.linalg.det, (torch.rand(2, 2),))
    """)
    result = project.run("--onnx-backends=tvm==0.26.0,trt==1.6.1", "--onnx-diagnose=auto")
    assert result.statuses == {
        ("test_net", "tvm==0.26.0"): "pass",
        ("test_net", "trt==1.6.1"): "built",
        ("test_refused", "tvm==0.26.0"): "fail load",
        ("test_refused", "trt==1.6.1"): "fail load",
    }
    for backend, version in {"tvm==0.26.0": "0.26.0", "trt==1.6.1": "1.6.1.120"}.items():
        cell = result.cells["test_refused", backend]
        assert cell["runtime_version"] == version
        assert cell["diagnosis"]["reproducer"]

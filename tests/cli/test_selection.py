"""`--require` and `--backends-from`."""

import json
from pathlib import Path

import onnx
import pytest

from tests.helpers import graph

OWN = """
from dataclasses import dataclass
from onnxcompat_neighbour import FACTOR
from pytest_onnxcompat import Backend

@dataclass(frozen=True)
class Scale(Backend):
    factor: float

    def load(self, path):
        return None

    def run(self, engine, feed):
        return [feed["x"] * self.factor]

def pytest_onnx_backends(config):
    return {"right": Scale(FACTOR), "wrong": Scale(3.0)}
"""


@pytest.fixture(autouse=True)
def _model(cli, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])  # and undoes what the command adds
    onnx.save(graph("g (float[3] x) => (float[3] y) {y = Neg(x)}"), "m.onnx")


def offer(expression):
    Path("b.py").write_text(
        "from pytest_onnxcompat import *\nfrom tests.fakes import *\n"
        f"def pytest_onnx_backends():\n    return {expression}"
    )


def test_own_class_is_judged_in_its_worker(cli):
    Path("ci").mkdir()
    Path("ci/onnx.py").write_text(OWN)  # whose name must not hide the package
    Path("ci/onnxcompat_neighbour.py").write_text("FACTOR = -1.0")
    status, _ = cli(
        "check m.onnx --backends-from=ci/onnx.py --backends=right,wrong --diagnose=off "
        "--report=r.json"
    )
    cells = json.loads(Path("r.json").read_text())["cells"]
    assert {cell["backend"]: cell["status"] for cell in cells} == {"right": "pass", "wrong": "fail"}
    assert status == 1


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        ("Fake(cannot_run='no driver')", "no driver"),
        ("Fake(installed=False)", "gpu is not installed"),
        ("Fake('start', 'unavailable')", "no accelerator here"),
    ],
)
def test_required_backend_must_compare_something(cli, backend, cause):
    offer(f"{{'gpu': {backend}}}")
    status, text = cli("check m.onnx --backends-from=b.py --require=gpu")
    assert status == 1
    assert f"ERROR: gpu is required, but ran and compared nothing: {cause}" in text


def test_requirement_that_is_met(cli):
    offer("{'gpu': Fake()}")
    status, text = cli("check m.onnx --backends-from=b.py --backends-from=./b.py --require=gpu")
    assert (status, text.count("pass exact")) == (0, 2)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("", "--backends-from=none.py", "none.py is not a Python file"),
        ("", "--backends-from=m.onnx", "m.onnx is not a Python file"),
        ("", "--backends-from=b.py", "b.py defines no function pytest_onnx_backends"),
        ("def (", "--backends-from=b.py", "b.py cannot be imported: SyntaxError"),
        ("raise SystemExit(0)", "--backends-from=b.py", "b.py cannot be imported: SystemExit"),
        ("def pytest_onnx_backends(): 1 / 0", "--backends-from=b.py", "b.py: ZeroDivisionError"),
        (
            "def pytest_onnx_backends(): return {'ort': 1}",
            "--backends-from=b.py",
            "instance of Backend",
        ),
        ("", "--require=tr", "did you mean 'trt'?"),
        ("", "--require=", "unknown backend ''"),
    ],
)
def test_bad_input(cli, source, options, message):
    Path("b.py").write_text(source)
    status, text = cli(f"check m.onnx {options}")
    assert status == 2
    assert message in text

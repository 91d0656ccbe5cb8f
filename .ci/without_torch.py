"""Uses the command as a runner would that has no torch. tox runs this in a temporary folder."""

import json
import shutil
import subprocess
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import onnx.parser

import pytest_onnxcompat

GRAPH = """<ir_version: 8, opset_import: ["": 18]>
    g (float[n,3] x) => (float[n,3] y) {s = Mul(x, x) y = Softmax(s)}"""
BACKENDS = """
from pytest_onnxcompat import OrtBackend

def pytest_onnx_backends():
    return {"plain": OrtBackend(optimization="none")}
"""


def onnxcompat(arguments: str) -> None:
    subprocess.run(["onnxcompat", *arguments.split()], check=True)


present = [name for name in ("torch", "onnxscript", "pytest") if find_spec(name)]
assert not present, f"{present} should not be installed"

onnx.save(onnx.parser.parse_model(GRAPH), "model.onnx")
Path("backends.py").write_text(BACKENDS)
onnxcompat("doctor")
onnxcompat(
    "check model.onnx --backends-from=backends.py --require=plain --benchmark "
    "--report=check.json --report=check.html"
)
cells = json.loads(Path("check.json").read_text())["cells"]
assert {cell["backend"]: cell["status"] for cell in cells} == {"ort": "pass", "plain": "pass"}
assert all(cell["latency"] for cell in cells)

# The function, with a new graph against the deployed one.
onnx.save(onnx.parser.parse_model(GRAPH.replace("Mul", "Add")), "new.onnx")
assert pytest_onnxcompat.check("model.onnx", onnx_model="model.onnx").ok
[cell] = pytest_onnxcompat.check("model.onnx", onnx_model="new.onnx").cells
assert (cell.status, cell.stage) == ("fail", "compare")

shutil.copytree(Path(__file__).parents[1] / "tests/released/recording-1", "recordings")
onnxcompat(
    "replay recordings --require=ort --workers=2 --baseline=baseline.json --baseline-update "
    "--report=replay.json --report=replay.html --junitxml=replay.xml"
)
cells = json.loads(Path("replay.json").read_text())["cells"]
assert Counter(cell["status"] for cell in cells) == {"pass": 5, "gap": 2, "skip": 2}

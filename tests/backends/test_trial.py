"""A built-in backend proves itself on one node, so that no model is blamed for the machine."""

import onnx
import onnx.parser
import torch

from pytest_onnxcompat.backends.trial import square_model
from tests.backends.misbehaving import ZeroOrt
from tests.harness import open_resources
from tests.helpers import TS

# onnxruntime-gpu lists the provider whether or not TensorRT is there, and fails with each session.
GPU_BUILD = """
import sys
import onnxruntime
from pytest_onnxcompat import OrtBackend

TENSORRT = "TensorrtExecutionProvider"

class Session(onnxruntime.InferenceSession):
    def __init__(self, path, options, providers, **keywords):
        if "tensorrt_libs" not in sys.modules:
            raise RuntimeError("libnvinfer.so.10: cannot open shared object file")
        super().__init__(path)

    def get_providers(self):
        return [TENSORRT]

    def get_provider_graph_assignment_info(self):
        return []

class GpuBuild(OrtBackend):
    def start(self):
        onnxruntime.get_available_providers = lambda: [TENSORRT]
        onnxruntime.InferenceSession = Session
        return super().start()

def pytest_onnx_backends():
    return {"gpu": GpuBuild(providers=[TENSORRT])}
"""


def test_graph_is_what_its_comment_says():
    header = '<ir_version: 9, opset_import: ["": 21]>'
    text = "square (float[2] x) => (float[2] y) {y = Mul(x, x)}"
    model = onnx.load_from_string(square_model(21, 9))
    onnx.checker.check_model(model, full_check=True)
    parsed = onnx.parser.parse_model(f"{header} {text}")
    assert onnx.printer.to_text(model) == onnx.printer.to_text(parsed)


def test_tensorrt_provider_gets_pips_libraries_and_no_gap_covers_their_lack(project):
    project.pytester.makeconftest(GPU_BUILD)
    project.tests("""
        @pytest.mark.onnx_gap(stage="load", strict=False, reason="known")
        def test_a(onnx_compat): quick(onnx_compat, auto_probes=False)
    """)
    result = project.run("--onnx-backends=gpu")
    assert result.statuses == {("test_a", "gpu"): "fail load"}
    assert "even a graph of one node fails: libnvinfer.so.10" in result.text
    assert "in other terms" not in result.text
    project.pytester.makepyfile(tensorrt_libs="")
    assert project.run("--onnx-backends=gpu").statuses == {("test_a", "gpu"): "pass"}


def test_wrong_result_at_start_up_is_no_fault_of_the_model(check):
    with open_resources({"wrong": ZeroOrt()}) as resources:
        cell = check(torch.neg, torch.ones(1), exporter=TS, backend="wrong", resources=resources)
    assert "could not start" in cell.message
    assert "[0.0, 0.0]" in cell.message
    assert not cell.faults[0].is_excusable

"""Made-up cells with all that a report can show, at the size of a real suite."""

import math
from dataclasses import replace

from pytest_onnxcompat.core.result import (
    Diagnosis,
    Latency,
    LayerError,
    Metric,
    OutputResult,
    Remedy,
)
from tests.helpers import failed_cell, make_cell

LONG_OPERATOR = "com.microsoft::DecoderMaskedMultiHeadAttentionWithRotaryEmbedding"
LONG_PATH = "/srv/builds/perception/nightly/exports/2026-12-01/release-candidate/detector.onnx"
FAMILIES = ("bert", "resnet", "streaming_conformer", "yolo", "whisper_decoder", "unet", "vit")
COLUMNS = (
    ("openvino", {"runtime_version": "2026.1.0"}),
    ("ort", {"runtime_version": "1.20.1"}),
    ("ort", {"runtime_version": "1.32.0"}),
    ("ort-cuda", {"runtime_version": "1.32.0"}),
    ("trt", {"runtime_version": "1.7.1", "runtime_edition": "RTX", "cannot_run": "no driver"}),
    ("tvm", {"runtime_version": "0.27.0"}),
)


def result(error, probe="example", name="y"):
    """With a limit of 1e-3."""
    if error is None:
        return OutputResult(name, probe, differing=64, elements=64)
    return OutputResult(name, probe, error, error, error / 1e-3, 9 * (error > 1e-3), 64)


def drifting(steps=300, outputs=6):
    """The results of a model whose first output is over the limit from step 201 on."""
    return tuple(
        result(
            10 ** (-7 + (step - 0.5) / 50 / (1 + n) + n * math.sin(step / 9) / 20),
            f"step={step}" if step else "example",
            f"state_{n}",
        )
        for step in range(steps + 1)
        for n in range(outputs)
    )


def overflowing(nodes=450):
    """A diagnosis in which two nodes add nearly all of the error."""
    errors = {130: 0.4, 301: math.inf}
    layers = tuple(
        LayerError(f"node_{n}", "Pow", f"blocks.{n // 30}.norm", errors.get(n, 1e-4 * (1 + n % 13)))
        for n in range(nodes)
    )
    return Diagnosis("transform", layers=layers, keep=("node_130", "node_131", "node_301"))


def large_suite():
    """182 rows and 6 columns."""
    models = [f"tests/test_zoo.py::test_{FAMILIES[n % 7]}[size{n}-dynamo]" for n in range(181)]
    return [
        replace(_cell(n, model, backend), exporter="dynamo", opset=20, **runtime)
        for n, model in enumerate([*models, LONG_PATH])
        for backend, runtime in COLUMNS
    ]


def merged(rows):
    """Five columns, of which no row has all. Every other row fails in one of the last two."""
    groups = (("openvino", "ort", "trt"), ("ort-cuda",), ("ort", "tvm"), ("openvino",))
    return [
        (failed_cell if backend in ("trt", "tvm") else make_cell)(f"t.py::m{row}", backend)
        for row in range(rows)
        for backend in groups[row % 4]
    ]


def _cell(n, model, backend):
    if backend == "tvm" and n % 12 == 1:
        operator = LONG_OPERATOR if n % 24 == 1 else "Resize"
        return failed_cell(model, backend, operator=operator, message=f"no {operator} {LONG_PATH}")
    if backend in ("trt", "tvm") and n % 9 == 0:
        gap = failed_cell(model, backend, "gap", operator="ScatterElements")
        return replace(gap, reasons=("no scatter with a reduction",))
    if backend == "trt":
        return make_cell(model, backend, "built")
    if backend == "ort-cuda" and n == 2:
        wrong = failed_cell(model, backend, stage="compare", message="wrong values in 'state_0'")
        return replace(wrong, outputs=drifting(), diagnosis=overflowing(), transform="fp16")
    cell = make_cell(model, backend, outputs=(result(1e-7 * (1 + n % 9)),))
    if n % 60 == 3:
        return replace(cell, unchecked=("the branch at model.py:41 was never taken",))
    if n % 60 == 13:
        metrics = (Metric("top-1", "y", 0.962, 0.95), Metric("cosine", "y", 0.9991, 0.9))
        return replace(cell, transform="int8", metrics=metrics, latency=Latency(2e-3, 3e-3, 7e-3))
    if n % 60 == 25:
        return replace(cell, metrics=(Metric("tokens", None, 1.0), Metric("headroom", None, 12.5)))
    return cell


CODE = '''"""Call export() in place of torch.onnx.export."""

import torch


def export(model, args, kwargs, target):
    torch.onnx.export(model, args, target, kwargs=kwargs, dynamo=True, optimize=False)
'''
RELEASES = (
    ("openvino", None),
    ("ort", "1.32.0"),
    ("ort", "1.20.1"),
    ("ort==1.17.3", "1.17.3"),
    ("ort==1.9.0", "1.9.0"),
    ("ort-cuda", None),
    ("ort-web", "1.24.1"),
    ("trt", "10.16.1"),
    ("tvm", "0.27.0"),
    ("tvm==0.26.0", "0.26.0"),
    ("tvm-static", "0.27.0"),
)


def many_releases():
    """160 rows and 11 columns, of which two are skipped and two have only every eighth row."""
    return [
        _release_cell(n, f"tests/test_zoo.py::test_{FAMILIES[n % 7]}[size{n}]", backend, version)
        for n in range(160)
        for backend, version in RELEASES
        if n % 8 == 0 or backend not in ("ort==1.9.0", "ort-web")
    ]


def _release_cell(n, model, backend, version):
    if version is None:
        lacking = {"runtime": None, "runtime_version": None, "cannot_run": "not installed"}
        return make_cell(model, backend, "skip", **lacking)
    cell = make_cell(model, backend, outputs=(result(5e-6),))
    if backend in ("tvm", "tvm==0.26.0") and n % 10 == 1:
        marker = '@pytest.mark.onnx_options("tvm", static_shapes=True)'
        remedy = Remedy(marker, True, "it compiles often", "give the backend static_shapes=True")
        cell = replace(failed_cell(model, backend, operator="Expand"), remedies=(remedy,))
    elif backend.startswith(("tvm", "trt")) and n % 40 == 2:
        cell = failed_cell(model, backend, "gap", operator="ScatterElements")
    elif backend.startswith("ort==") and n % 32 == 0:
        remedy = Remedy("exporter=export", True, None, "do not optimise", True, True, code=CODE)
        found = Diagnosis("exporter", op_type="Pow", module="norm", module_class="RmsNorm")
        cell = failed_cell(model, backend, stage="compare", message="wrong values in 'y'")
        cell = replace(cell, remedies=(remedy,), diagnosis=found)
    elif n % 20 == 1:
        cell = replace(cell, transform="fp16", metrics=(Metric("headroom", None, 37098.2),))
    return replace(cell, runtime_version=version, exporter="dynamo", opset=20)

"""Transforms as a user meets them: rows, markers, their own functions, and what can go wrong."""

import json
import os
import re
import time

import onnx
import pytest
import torch
from torch import nn

from pytest_onnxcompat.core.tolerance import Tolerance
from pytest_onnxcompat.report.account import account
from tests.blind_spots import differs
from tests.harness import open_resources
from tests.helpers import TS, needs_rtx, verdict

NET = "nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 4))"


def net():
    return eval(NET), torch.randn(8, 3)


def test_rows_share_one_export_and_take_their_own_markers(project):
    project.pytester.makeconftest("""
        def dynamic(source, target, feeds):
            from onnxruntime.quantization import quantize_dynamic
            quantize_dynamic(source, target, reduce_range=True)
        def pytest_onnx_transforms(): return {"dynamic-int8": dynamic}
    """)
    project.tests(f"""
        exports = []
        @pytest.mark.onnx_tolerance(transform="dynamic*", min_cosine=0.99)
        @pytest.mark.onnx_gap(transform="int8", stage="compare", reason="no tolerance yet")
        def test_net(onnx_compat):
            model = {NET}
            model.register_forward_hook(lambda *_: exports.extend([1] * torch.jit.is_tracing()))
            quick(onnx_compat, model)
            assert len(exports) == 1
        def test_fixed(onnx_compat): quick(onnx_compat, transform=["slim", "fp16"])
        def test_half(onnx_compat): quick(onnx_compat, args=X.half())
    """)
    baseline = ("--onnx-baseline=b.json", "--onnx-baseline-update")
    result = project.run("--onnx-transforms=none,fp16,int8,dynamic-int8", *baseline)
    assert {row: (c["status"], c["transform"]) for (row, _), c in result.cells.items()} == {
        "test_net": ("pass", None),
        "test_net[fp16]": ("pass", "fp16"),
        "test_net[int8]": ("gap", "int8"),
        "test_net[dynamic-int8]": ("pass", "dynamic-int8"),
        "test_fixed": ("pass", "slim+fp16"),
        "test_half": ("pass", None),
        **{f"test_half[{name}]": ("skip", name) for name in ("fp16", "int8", "dynamic-int8")},
    }
    assert re.search(r"test_net\[fp16\] pass \S+ headroom", result.text)
    before = (project.path / "b.json").read_text()
    assert '"metrics": {"cosine of output": ' in before
    project.run(*baseline)
    assert (project.path / "b.json").read_text() == before


def test_unknown_names_are_usage_errors(project):
    project.tests("def test_a(onnx_compat): quick(onnx_compat)")
    result = project.run("--onnx-transforms=fp61")
    assert (result.ret, "did you mean 'fp16'" in result.text) == (4, True)
    project.pytester.makeconftest("def pytest_onnx_transforms(): return {'dynamo': print}")
    assert "the name 'dynamo' is taken" in project.run().text


def test_quantised_graph_fails_with_a_marker_that_mends_it(project):
    source = f"def test_net(onnx_compat): quick(onnx_compat, {NET}, transform='int8')"
    project.tests(source)
    result = project.run("--onnx-diagnose=auto")
    [cell] = result.cells.values()
    assert (cell["status"], cell["diagnosis"]["blame"]) == ("fail", "transform")
    assert {"top-1", "cosine"} < {metric["name"] for metric in cell["metrics"]}
    project.tests(re.search(r"@pytest.mark.onnx_tolerance\(.*?\)", result.text)[0] + f"\n{source}")
    assert "pass cosine 0.9" in project.run().text


def crash(source, target, feeds):
    os.abort()


def hang(source, target, feeds):
    time.sleep(1000)


def lacking(source, target, feeds):
    import no_such_library  # noqa: F401


def rewriting(change):
    def rewrite(source, target, feeds):
        model = onnx.load(source)
        change(model.graph)
        onnx.save(model, target)

    return rewrite


def to_identity(graph):
    graph.node[1].op_type = "Identity"


def to_constant(graph):
    graph.initializer.append(onnx.numpy_helper.from_array(torch.ones(8, 3).numpy(), "input"))
    del graph.input[:]


@pytest.mark.parametrize(
    ("transform", "expected", "words"),
    [
        (crash, "fail transform crash", "the transform 'crash' failed"),
        (lacking, "skip", "needs no_such_library"),
        (lambda source, target, feeds: 1 / 0, "fail transform error", "ZeroDivisionError"),
        (lambda source, target, feeds: None, "fail transform error", "wrote no file"),
        (lambda s, target, f: target.write_text("x"), "fail transform error", "is truncated"),
        (rewriting(to_constant), "fail transform error", "no longer reads its input 'input'"),
        (lambda source: None, "fail reference error", "cannot take (source, target, feeds)"),
        ("fp61", "fail reference error", "did you mean 'fp16'"),
        ({"fp16": {"kepe": []}}, "fail reference error", "kepe"),
        ({"fp16": {"keep": ["nowhere"]}}, "fail transform error", "no node, operator or module"),
    ],
)
def test_trouble_costs_its_row(check, transform, expected, words):
    cell = check(*net(), exporter=TS, transform=transform)
    assert (verdict(cell), words in cell.message) == (expected, True), cell.message


def test_transform_that_hangs_is_stopped(check):
    with open_resources(diagnose_seconds=0, timeout=2) as resources:
        cell = check(*net(), exporter=TS, transform=hang, resources=resources)
    assert verdict(cell) == "fail transform timeout"


def test_blame_has_three_sides(check):
    wrong = differs(torch.relu, torch.abs)
    with open_resources() as resources:
        options = {"exporter": TS, "resources": resources, "auto_probes": False}
        by_transform = check(*net(), transform=rewriting(to_identity), **options)
        by_exporter = check(lambda x: wrong(x), torch.randn(9), transform="fp16", **options)
    assert by_transform.diagnosis.blame == "transform"
    assert by_exporter.diagnosis.blame == "exporter"
    assert "fails without its transform too" in account(by_exporter)


def test_transform_that_keeps_the_precision_keeps_the_wide_probes(check):
    def probes(transform):
        return {output.probe for output in check(*net(), exporter=TS, transform=transform).outputs}

    assert "larger values" in probes("slim") - probes("fp16")


def test_int8_row_with_nothing_to_quantise_is_starred(check):
    cell = check(torch.tanh, torch.randn(4), exporter=TS, transform="int8")
    assert "found nothing to convert" in cell.unchecked[0]


@needs_rtx
@pytest.mark.parametrize("transform", ["fp16", "int8"])
def test_tensorrt_builds_it(check, transform):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 4))
    cell = check(model, torch.randn(2, 3, 8, 8), transform=transform, backend="trt")
    assert cell.stage in (None, "compare"), cell.message


def test_worst_layer_is_found_and_keeping_it_mends_the_cell(check):
    layers = [nn.Linear(16, 16, bias=False) for _ in range(5)]
    # One channel is so large that int8 has no steps left for the others.
    layers[1].weight.data[0] *= 3000
    layers[2].weight.data[:, 0] = 0
    model, x = nn.Sequential(*layers), torch.randn(32, 16)
    options = {"exporter": TS, "tolerances": [Tolerance(min_cosine=0.99, axis=-1)]}
    with open_resources() as resources:
        cell = check(model, x, transform="int8", resources=resources, **options)
    assert (cell.diagnosis.module, cell.diagnosis.keep) == ("2", ("/2/MatMul",))
    printed = json.loads(re.search(r"transform=(\{.*)", account(cell))[1])
    assert verdict(check(model, x, transform=printed, **options)) == "pass"

"""`exporter=` with a function, or with a name from `pytest_onnx_exporters`."""

import json
import sys
import time

import onnx
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from tests.harness import open_resources
from tests.helpers import module, verdict

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-1, 1, 8).reshape(2, 4)


def ours(model, args, kwargs, target):
    torch.onnx.export(model, args, target, kwargs=kwargs, dynamo=False)


def returns_proto(model, args, kwargs, target):
    ours(model, args, kwargs, target)
    proto = onnx.load(target)
    target.write_bytes(b"an intermediate result")
    return proto


def returns_true(*arguments):
    ours(*arguments)
    return True


def exits_with_success(*arguments):
    ours(*arguments)
    sys.exit(0)


@pytest.mark.parametrize("exporter", [ours, returns_proto, returns_true, exits_with_success])
def test_function_writes_or_returns_the_graph(check, exporter):
    cell = check(nn.Sequential(nn.Linear(4, 3), nn.Dropout()), (X,), exporter=exporter)
    assert (verdict(cell), cell.exporter) == ("pass", exporter.__name__)


def test_what_it_does_to_the_model_is_compared_and_undone(check):
    def careless(model, args, kwargs, target):
        model[0].weight.data.mul_(2)
        model[1] = nn.Identity()
        args[0].zero_()
        ours(model, args, kwargs, target)

    model, x = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), X.clone()
    before = model(x)
    assert verdict(check(model, (x,), exporter=careless)) == "fail compare mismatch"
    assert torch.equal(model(x), before)


@pytest.mark.parametrize(
    ("exporter", "words"),
    [
        (lambda *_: None, "exporter 'lambda' wrote nothing to its target, and returned nothing"),
        (lambda *_: [], "and returned a list"),
        (lambda *_: "missing.onnx", "gave 'missing.onnx', which is not there"),
        (lambda *a: a[3].mkdir(), "which is a folder"),
        (lambda *_: 1 / 0, "ZeroDivisionError: division by zero"),
        (lambda *_: sys.exit(2), "SystemExit: 2"),
    ],
)
def test_its_failures_belong_to_the_export(check, exporter, words):
    cell = check(nn.ReLU(), (X,), exporter=exporter)
    assert verdict(cell) == "fail export error"
    assert words in cell.message
    assert cell.faults[0].is_excusable


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"exporter": lambda model: None}, "must take (model, args, kwargs, target)"),
        ({"exporter": ours, "opset": 17}, "are for torch's exporters, not for 'ours'"),
        ({"exporter": ["dynamo"]}, "unknown exporter ['dynamo']"),
    ],
)
def test_mistakes(check, options, words):
    cell = check(nn.ReLU(), (X,), **options)
    assert verdict(cell) == "fail reference error"
    assert words in cell.message


def test_export_timeout_applies(check):
    with open_resources(export_timeout=0.05, diagnose_seconds=0) as resources:
        cell = check(nn.ReLU(), (X,), exporter=lambda *_: time.sleep(30), resources=resources)
    assert (cell.stage, cell.cause) == ("export", "timeout")


def test_with_redrawn_weights_a_transform_and_state(check):
    model = module(lambda self, x, h: torch.tanh(self.linear(x) + h / 2), linear=nn.Linear(4, 4))
    options = {"redraw_weights": True, "transform": "slim", "carry": {"h": "output"}, "steps": 3}
    cell = check(model, (X, torch.zeros(2, 4)), exporter=ours, **options)
    assert verdict(cell) == "pass"
    assert "step=3" in {output.probe for output in cell.outputs}


def test_state_that_starts_empty_is_exported_from_a_later_step(check):
    def growing(model, args, kwargs, target):
        return torch.onnx.export(model, args, dynamic_shapes=(None, {0: "past"}))

    model = module(lambda self, x, past: torch.cat([past, x + past.sum(0)]))
    cell = check(model, (X, X[:0]), exporter=growing, carry={"past": "output"}, steps=3)
    assert verdict(cell) == "pass", cell.message


CONFTEST = """
import pathlib, torch
from pytest_onnxcompat import OrtBackend

def export(model, args, kwargs, target):
    with open("calls", "a") as calls:
        calls.write("x")
    if isinstance(model, torch.nn.Tanh):
        raise NotImplementedError("no tanh here")
    torch.onnx.export(model, args, "always-here.onnx", dynamo=False)
    return "always-here.onnx"

def pytest_onnx_exporters():
    return {"in-house": export}

def pytest_onnx_backends():
    return {"other": OrtBackend()}
"""
TESTS = """
    def test_two(onnx_compat):
        onnx_compat.check(nn.ReLU(), (X - 2,), name="relu")
        onnx_compat.check(nn.Sigmoid(), (X,), name="sigmoid")

    def test_tanh(onnx_compat):
        onnx_compat.check(nn.Tanh(), (X,))
"""


def test_registered_exporter_has_rows_and_a_baseline(project):
    project.pytester.makeconftest(CONFTEST)
    project.tests(TESTS)
    options = ["--onnx-baseline=baseline.json", "--onnx-backends=ort,other"]
    both = "--onnx-exporters=torchscript,in-house"
    result = project.run(*options, both, "--onnx-baseline-update")
    assert result.statuses["test_two[in-house]::relu", "other"] == "pass"
    assert result.statuses["test_tanh[in-house]", "ort"] == "gap export"
    assert result.statuses["test_tanh[torchscript]", "ort"] == "pass"
    assert (project.path / "calls").read_text() == "xxx"

    # A run that lists other exporters does not take these rows for those of deleted tests.
    project.run(*options, "--onnx-exporters=torchscript", "--onnx-baseline-update")
    entries = json.loads((project.path / "baseline.json").read_text())["entries"]
    assert sum("[in-house]" in entry["model"] for entry in entries) == 6
    assert project.run(*options, "--onnx-exporters=in-house").ret == 0


def test_markers_name_an_exporter(project):
    project.pytester.makeconftest(CONFTEST)
    project.tests("""
        @pytest.mark.onnx_gap(exporter="in-house", stage="export", reason="known")
        def test_registered(onnx_compat):
            onnx_compat.check(nn.Tanh(), (X,), exporter="in-house")

        @pytest.mark.onnx_gap(exporter="my_dynamo", stage="export", reason="known")
        def test_function(onnx_compat):
            def my_dynamo(model, args, kwargs, target):
                raise ValueError
            onnx_compat.check(nn.Tanh(), (X,), exporter=my_dynamo)
    """)
    assert set(project.run().statuses.values()) == {"gap export"}
    project.tests("""
        @pytest.mark.onnx_gap(exporter="inhouse", reason="known")
        def test_typo(onnx_compat): ...
    """)
    assert "did you mean 'in-house'?" in project.run().text


def test_class_that_the_function_swaps_is_put_back(check):
    def without_relu(model, *arguments):
        model[0].__class__ = nn.Identity
        ours(model, *arguments)

    cell = check(nn.Sequential(nn.ReLU()), X.abs(), exporter=without_relu)
    assert verdict(cell) == "fail compare mismatch"


@pytest.mark.parametrize("norm", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_parametrisation_that_the_function_removes_is_put_back(check, norm):
    def for_inference(model, *arguments):
        ours(parametrize.remove_parametrizations(model, "weight"), *arguments)

    model = norm(nn.Linear(4, 2)).eval()
    expected = model(X)
    cell = check(model, X, exporter=for_inference)
    assert (verdict(cell), cell.unchecked) == ("pass", ())
    assert parametrize.is_parametrized(model)
    assert torch.equal(model(X), expected)


def test_what_the_function_does_to_gradients_is_undone(check):
    def frozen(model, args, *rest):
        model.requires_grad_(True)(*args).sum().backward()
        ours(model.requires_grad_(False), args, *rest)

    model = nn.Linear(4, 2)
    model.bias.requires_grad_(False)
    assert verdict(check(model, X, exporter=frozen)) == "pass"
    assert [(w.requires_grad, w.grad) for w in model.parameters()] == [(True, None), (False, None)]

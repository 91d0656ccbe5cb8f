"""The options of the built-in backends."""

import contextlib

import onnx
import pytest
import torch

from pytest_onnxcompat import OrtBackend, TvmBackend
from tests.harness import open_resources
from tests.helpers import TS, graph, needs_tvm, verdict


@pytest.fixture
def check_on(check):
    def check_on(backend, *args, **options):
        with open_resources({"variant": backend}, diagnose_seconds=0) as resources:
            return check(*args, backend="variant", resources=resources, exporter=TS, **options)

    return check_on


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (
            OrtBackend(providers=["NoSuchProvider", "CPUExecutionProvider"]),
            "'NoSuchProvider' is missing",
        ),
        (OrtBackend(custom_op_libraries=["no_such.so"]), "no_such.so"),
        pytest.param(TvmBackend(pipeline="no_such"), "no_such", marks=needs_tvm),
    ],
)
def test_what_is_asked_for_is_never_silently_replaced(check_on, backend, message):
    cell = check_on(backend, torch.neg, torch.ones(2))
    assert cell.status == "fail"
    assert message in cell.message
    assert not cell.faults[0].is_excusable


def test_optimization_level_reaches_the_session(tmp_path):
    onnx.save(graph("g (float x) => (float y) {y = Neg(x)}"), tmp_path / "m.onnx")
    session = OrtBackend(optimization="basic").load(tmp_path / "m.onnx")
    assert session.get_session_options().graph_optimization_level.name == "ORT_ENABLE_BASIC"


@needs_tvm
def test_tvms_zero_pipeline_compiles(check_on):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh())
    assert verdict(check_on(TvmBackend(pipeline="zero"), model, torch.randn(2, 3))) == "pass"


@needs_tvm
def test_tvm_with_static_shapes_takes_what_it_refuses_with_symbolic_ones(check, check_on):
    args = (
        lambda x: torch.nn.functional.interpolate(x[..., ::2], x.shape[2:]),
        torch.randn(1, 1, 4, 4),
    )
    shapes = ({3: "width"},)
    assert check(*args, dynamic_shapes=shapes, exporter=TS, backend="tvm").status == "fail"
    assert verdict(check_on(TvmBackend(static_shapes=True), *args, dynamic_shapes=shapes)) == "pass"


@needs_tvm
def test_tvm_with_static_shapes_folds_the_sizes_that_a_graph_computes(check_on, tmp_path):
    # Even with fixed inputs, Relax invents a length for this Range, and cannot compile the Add.
    args = (lambda x: x + torch.arange(x.shape[1]), torch.randn(2, 6))
    options = {"dynamic_shapes": ({1: "n"},), "probes": [(torch.randn(2, 3),)]}
    (tmp_path / "weights").mkdir()  # onnx refuses to save weights under a name that is taken here
    with contextlib.chdir(tmp_path):
        cell = check_on(TvmBackend(static_shapes=True), *args, **options, auto_probes=False)
    assert verdict(cell) == "pass"


@needs_tvm
def test_tvm_with_static_shapes_drops_the_branch_that_they_rule_out(check_on):
    # torchscript writes an If, whose Squeeze is invalid for a batch of 4.
    args, probes = (lambda x: x.sin().squeeze(0), torch.randn(1, 3)), [(torch.randn(4, 3),)]
    options = {"dynamic_shapes": ({0: "n"},), "probes": probes}
    cell = check_on(TvmBackend(static_shapes=True), *args, **options, auto_probes=False)
    assert verdict(cell) == "pass"

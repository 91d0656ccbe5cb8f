"""Real faults in the middle of a larger model: whose they are, and where."""

from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

from pytest_onnxcompat.report.account import account
from tests.harness import open_resources
from tests.helpers import TS, graph, module, needs_rtx, needs_tvm, verdict
from tests.known_faults import CULPRIT, Host, known_faults

pytestmark = pytest.mark.usefixtures("no_remedies")


@pytest.mark.parametrize(
    ("name", "backend", "operator", "remark"),
    [
        ("deleted epsilon", "ort", "Log", "the same wrong result on the ONNX reference"),
        ("write through a view", "ort", None, "at its call of mul_"),
        ("narrow cumsum", "ort", "CumSum", "the same wrong result on the ONNX reference"),
        ("baked length", "ort", "Reshape", "right on the example, but not on this probe"),
        ("sigmoid's tail", "ort", "Sigmoid", "grows through Sigmoid + Log"),
        pytest.param(
            "antialiasing",
            "tvm",
            "Resize",
            ", antialias=1, exclude_outside=1, mode=linear",
            marks=needs_tvm,
        ),
        pytest.param("squeeze of a dynamic axis", "trt", "If", "symbolic sizes", marks=needs_rtx),
    ],
)
def test_known_fault(check, name, backend, operator, remark):
    fault = known_faults()[name]
    cell = check(**fault.arguments(), backend=backend)
    found = cell.diagnosis
    assert (found.blame, found.module, found.op_type) == (fault.blame[backend], CULPRIT, operator)
    assert remark in account(cell).partition("\n")[2]  # the heading has it in this test's id
    assert Path(found.reproducer).is_file()
    assert found.source is None or found.source.startswith("tests/known_faults.py:")


@pytest.mark.filterwarnings("ignore")
def test_constant_that_became_a_weight_is_not_blamed(check):
    model = module(lambda self, x: self.gru(x)[1], gru=nn.GRU(4, 4)).eval()
    x = torch.randn(5, 2, 4)
    damaged = torch.onnx.export(model, (x,), verbose=False).model_proto
    [gru] = [node for node in damaged.graph.node if node.op_type == "GRU"]
    gru.attribute.remove(next(a for a in gru.attribute if a.name == "linear_before_reset"))
    found = check(model, x, onnx_model=damaged).diagnosis
    assert (found.blame, found.op_type, found.module) == ("exporter", "GRU", "gru")
    assert found.notes == ("the graph first differs from eager torch at its call of gru",)


def test_fault_that_needs_two_nodes(check):
    def step(x):
        return -x.tanh()

    cell = check(Host(step), (torch.randn(2, 4), [torch.randn(3)]), exporter=TS, backend="fusing")
    found = cell.diagnosis
    assert (found.blame, found.module, found.reduced_nodes) == ("backend", CULPRIT, 2)
    assert "fusion of Tanh + Neg" in found.notes[0]
    assert found.source.endswith(f"test_locating.py:{step.__code__.co_firstlineno + 1}")
    assert found.reproducer


def test_all_unsupported_operators_are_listed(check):
    model = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Tanh(), nn.ConvTranspose1d(1, 1, 1)).double()
    cell = check(model, torch.randn(1, 1, 3).double(), exporter=TS)
    assert cell.diagnosis.unsupported == ("Conv", "ConvTranspose")


def test_overflow_is_traced_to_where_it_begins(check):
    naive = graph("""g (float[2] x) => (float[2] y) {
        n = Neg(x) [square] s = Mul(n, n) r = Sqrt(s) y = Neg(r)
    }""")
    cell = check(lambda x: -x.abs(), torch.tensor([1.0, 1e30]), onnx_model=naive)
    assert verdict(cell) == "fail compare mismatch"
    assert "NaN or infinity begins at Mul 'square'" in cell.diagnosis.notes


def test_invalid_graph_names_its_node_and_shapes(check):
    model = module(lambda self, x: self.pool(x * 2), pool=nn.MaxPool3d(2))
    cell = check(model, torch.randn(2, 4, 4, 4), exporter=TS)
    assert "has rank 4, but with a 3-D kernel ONNX needs rank 5" in cell.message
    assert "MaxPool '/pool/MaxPool' is given float32[2,4,4,4]" in cell.message
    assert (cell.diagnosis.blame, cell.diagnosis.module) == ("exporter", "pool")


def test_crash_under_examination_leaves_the_verdict(check):
    cell = check(nn.Sequential(nn.Tanh(), nn.ReLU()), torch.randn(2), exporter=TS, backend="segv")
    assert verdict(cell) == "fail run crash"
    assert (cell.diagnosis.blame, cell.diagnosis.reduced_nodes) == ("backend", 1)
    assert cell.diagnosis.reproducer


def test_spent_budget_or_a_bug_of_ours_leaves_the_verdict(check, monkeypatch):
    arguments = known_faults()["truncating division"].arguments()
    with open_resources(diagnose_seconds=1e-9) as hurried:
        cell = check(**arguments, resources=hurried)
    assert (verdict(cell), cell.diagnosis.blame) == ("fail compare mismatch", "unknown")
    assert "ran out of time" in cell.diagnosis.notes[0]
    monkeypatch.setattr("pytest_onnxcompat.diagnose.investigate.Cutter", None)
    cell = check(**arguments)
    assert (verdict(cell), cell.diagnosis.blame) == ("fail compare mismatch", "exporter")
    assert "broke off: TypeError" in cell.diagnosis.notes[0]


def test_no_operator_is_blamed_for_an_opset_that_is_too_new(check):
    proto = graph("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    proto.opset_import[0].version = newest = onnx.defs.onnx_opset_version()
    cell = check(torch.relu, torch.randn(2), onnx_model=proto)
    if cell.status == "pass":
        pytest.skip("this onnxruntime takes the newest opset")
    assert (verdict(cell), cell.diagnosis.op_type) == ("fail load error", None)
    assert f"the model has opset {newest}; this onnxruntime takes up to" in account(cell)
    assert "or a newer runtime" in account(cell)


def test_reproducer_that_does_not_show_the_fault_is_not_offered(check, monkeypatch):
    monkeypatch.setattr("pytest_onnxcompat.diagnose.reproducer.script", lambda *_, **__: "exit(1)")
    found = check(torch.sin, torch.randn(2), exporter=TS, backend="segv").diagnosis
    assert found.reproducer is None
    assert not Path(found.artifacts, "reproduce.py").exists()
    assert "there is no reproducer" in found.notes[-1]

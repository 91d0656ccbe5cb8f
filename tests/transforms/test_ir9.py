"""`ir9` lowers the IR version of a graph that does not need it, and of no other."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from pytest_onnxcompat.backends.base import Refusal
from pytest_onnxcompat.transforms.ir_version import ir9
from tests.helpers import graph, verdict

RELU = "g (float[2] x) => (float[2] y) { y = Relu(x) }"
CALL = "g (float[2] x) => (float[2] y) { y = own.f(x) }"
FUNCTION = '<domain: "own", opset_import: ["": 20, "ai.onnx.ml": 5]> f (x) => (y) { %s }'
BRANCH = """g (bool c, float[2] x) => (float[2] y) { y = If(c) <
    then_branch = a () => (float[2] p) <int4[2] w = {1}> { p = own.Unpack(x, w) },
    else_branch = b () => (float[2] q) { q = Relu(x) }> }"""


@pytest.fixture
def lowered(tmp_path):
    def lowered(model, **saving):
        onnx.save(model, tmp_path / "source.onnx", **saving)
        (tmp_path / "out").mkdir()
        ir9(tmp_path / "source.onnx", tmp_path / "out/model.onnx", [])
        return onnx.load(tmp_path / "out/model.onnx", load_external_data=False)

    return lowered


def overloaded():
    model = graph(CALL + FUNCTION % "y = Relu(x)")
    model.functions[0].overload = model.graph.node[0].overload = "fast"
    return model


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (graph(RELU, opset=21), "opset 21 of ai.onnx, and the limit is 20"),
        (graph(CALL + FUNCTION % "y = ai.onnx.ml.Binarizer(x)"), "opset 5 of ai.onnx.ml"),
        (graph(BRANCH), "'w' has the data type INT4"),
        (graph(CALL + FUNCTION % "y = own.Fill<value = uint4[2] {1}>(x)"), "data type UINT4"),
        (graph("g (seq(int4[2]) x) => (float y) { y = own.Sum(x) }"), "'x' has the data type"),
        (overloaded(), "its function 'f' has overloads"),
    ],
)
def test_graph_that_needs_more_is_refused_for_that_reason_alone(lowered, model, reason):
    with pytest.raises(Refusal) as refusal:
        lowered(model)
    [given] = str(refusal.value).splitlines()[1:]
    assert reason in given


def test_unused_import_is_dropped(lowered):
    model = graph(CALL + FUNCTION % "y = Relu(x)")
    model.opset_import.add(domain="ai.onnx.ml", version=5)
    model.opset_import.add(domain="own", version=99)
    result = lowered(model)
    assert result.ir_version == 9
    assert [opset.domain for opset in result.opset_import] == ["", "own"]
    assert [opset.domain for opset in result.functions[0].opset_import] == [""]


def test_older_version_is_not_raised(lowered):
    model = graph(RELU, opset=13)
    model.ir_version = 7
    assert lowered(model) == model


def test_external_weights_come_along(lowered, tmp_path):
    model = graph("g (float[2] x) => (float[2] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([1, 2]), "w"))
    (tmp_path / "parts").mkdir()
    lowered(model, save_as_external_data=True, location="parts/w", size_threshold=0)
    (tmp_path / "parts/w").unlink()
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    assert session.run(None, {"x": np.float32([1, 1])})[0].tolist() == [2, 3]


def test_advice_for_a_later_opset_works(check):
    model, x = nn.Linear(3, 4), torch.randn(2, 3)
    cell = check(model, x, opset=21, transform="ir9", auto_probes=False)
    assert (verdict(cell), "opset=20" in cell.message) == ("fail transform error", True)
    assert verdict(check(model, x, opset=20, transform="ir9", auto_probes=False)) == "pass"


def test_a_run_applies_it_to_reduced_precision_too(project):
    project.tests("def test_half(onnx_compat): quick(onnx_compat, args=X.half())")
    assert list(project.run("--onnx-transforms=ir9").statuses.values()) == ["pass"]

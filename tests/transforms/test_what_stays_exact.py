"""The built-in transforms may round values, but must leave a graph that means the same."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_onnxcompat.core.tolerance import Tolerance
from pytest_onnxcompat.transforms.builtin import fp16, int8
from tests.helpers import TS, graph, jit, module, verdict

QUICK = {"exporter": TS, "auto_probes": False}


@pytest.mark.parametrize(
    ("forward", "weight", "x"),
    [
        (lambda self, x: x @ self.w, (3, 8, 5), (3, 4, 8)),
        (lambda self, x: x @ self.w, (2, 3, 8, 8), (2, 3, 4, 8)),
        (lambda self, x: F.linear(x, self.w, self.b) @ self.w, (5, 8), (4, 8)),
        (lambda s, x: F.conv_transpose2d(F.conv2d(x, s.w), s.w), (6, 4, 3, 3), (2, 4, 5, 5)),
    ],
)
def test_int8_of_batched_and_tied_weights_runs(check, forward, weight, x):
    model = module(forward, w=nn.Parameter(torch.randn(weight)), b=nn.Parameter(torch.randn(5)))
    tolerances = [Tolerance(min_cosine=0.99)]
    cell = check(model, torch.randn(x), transform="int8", tolerances=tolerances, **QUICK)
    assert verdict(cell) == "pass", cell.message


@pytest.mark.parametrize(("operands", "scales"), [("x, w", 3), ("w, x", 1)])
def test_int8_has_no_scales_along_the_axis_that_is_summed_over(tmp_path, operands, scales):
    model = graph(f"g (float[3, 3] x) => (float[3, 3] y) {{ y = MatMul({operands}) }}")
    values = np.arange(9, dtype="float32").reshape(3, 3)
    model.graph.initializer.append(onnx.numpy_helper.from_array(values, "w"))
    onnx.save(model, tmp_path / "source.onnx")
    int8(tmp_path / "source.onnx", tmp_path / "target.onnx", [{"x": values}])
    weights = {w.name: w for w in onnx.load(tmp_path / "target.onnx").graph.initializer}
    assert np.prod(weights["w_scale"].dims) == scales


class Branching(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return F.interpolate(x, scale_factor=1.6)
        return F.interpolate(-x, scale_factor=1.6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: F.interpolate(x, scale_factor=1.6),
        lambda: lambda x: F.interpolate(x, scale_factor=1.6) * torch.tensor([1, 1, 1.6, 1.6]).sum(),
        lambda: lambda x: F.interpolate(x, scale_factor=1.6, recompute_scale_factor=True) * 2,
        lambda: lambda x: x[..., : (x.shape[2] * torch.tensor(0.29999)).long()] * 2,
        lambda: jit("script")(Branching()),
    ],
    ids=["constant", "shared", "recomputed", "slice", "in a branch"],
)
def test_fp16_keeps_sizes(check, make):
    x, shapes = torch.randn(1, 2, 10, 10), ({2: "height"},)
    cell = check(make(), x, transform="fp16", dynamic_shapes=shapes, **QUICK)
    assert verdict(cell) == "pass", cell.message


def test_fp16_still_converts_the_data_before_an_index(tmp_path):
    model = graph("""g (float[4] x) => (int64[4] y) <float w = {0.1}> {
        product = Mul(x, w)
        y = Cast<to = 7>(product) }""")
    onnx.save(model, tmp_path / "source.onnx")
    fp16(tmp_path / "source.onnx", tmp_path / "target.onnx", [])
    [weight] = onnx.load(tmp_path / "target.onnx").graph.initializer
    assert weight.data_type == onnx.TensorProto.FLOAT16

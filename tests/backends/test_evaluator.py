"""ONNX's reference evaluator, where it needs correcting."""

import math

import numpy as np
import onnx
import pytest

from pytest_onnxcompat import BackendUnavailable, OrtBackend
from pytest_onnxcompat.backends.evaluator import EvaluatorBackend
from pytest_onnxcompat.backends.evaluator_operators import Erf
from tests.helpers import graph

X = np.random.default_rng(0).normal(size=(2, 2, 4, 6)).astype(np.float32)
STATISTICS = "w = Constant<value=float[2] {0.5, 2}>()"
BOX = "box = Constant<value=float[1,4] {0.5, 0.5, 3, 3}>() i = Constant<value=int64[1] {0}>()"
BRANCH = "then_branch=a () => (p) {p = Softmax(x)}, else_branch=b () => (q) {q = Neg(x)}"


@pytest.fixture
def run(tmp_path):
    def run(backend, model):
        onnx.save(model, tmp_path / "m.onnx")
        return backend.run(backend.load(tmp_path / "m.onnx"), {"x": X})[0]

    return run


def of_x(nodes, opset):
    return graph(f"g (float[2,2,4,6] x) => (y) {{{nodes}}}", opset)


@pytest.mark.parametrize(
    ("nodes", "opsets"),
    [
        *(
            (f"y = {name}{axis}(x)", (9, 12, 13))
            for name in ("Softmax", "LogSoftmax", "Hardmax")
            for axis in ("", "<axis=0>", "<axis=-2>")
        ),
        (f"c = Constant<value=bool {{1}}>() y = If<{BRANCH}>(c)", (12, 13)),
        (f"{STATISTICS} y = BatchNormalization<epsilon=0.1>(x, w, w, w, w)", (7, 9, 13, 14)),
        ("y = Unsqueeze<axes=[3, 0]>(x)", (9, 12)),
        (f"{BOX} y = RoiAlign<output_height=2, output_width=2>(x, box, i)", (10, 15, 16)),
        (
            "s = Constant<value=float {0.1}>() z = Constant<value=uint8 {9}>()"
            "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)",
            (10, 13, 19),
        ),
    ],
)
def test_each_opset_has_its_own_meaning(run, nodes, opsets):
    for opset in opsets:
        ours, theirs = (run(b, of_x(nodes, opset)) for b in (EvaluatorBackend(), OrtBackend()))
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True, err_msg=f"opset {opset}")


def test_old_meaning_holds_inside_a_function(run):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 11, "mine": 1]>
        g (float[2,2,4,6] x) => (y) {y = mine.F(x)}
        <domain: "mine", opset_import: ["": 11]>
        F (a) => (b) {b = Softmax(a)}""")
    np.testing.assert_allclose(run(EvaluatorBackend(), model).sum((1, 2, 3)), 1, rtol=1e-5)


def test_old_training_mode_gets_no_opinion(run):
    nodes = f"{STATISTICS} y, a, b, c, d = BatchNormalization(x, w, w, w, w)"
    with pytest.raises(BackendUnavailable, match="training mode"):
        run(EvaluatorBackend(), of_x(nodes, 9))


def test_convolution_is_rounded_once(run):
    nodes = "w = Constant<value=float[1,2,1,2] {0.3, -0.7, 0.9, 0.1}>() y = Conv(x, w)"
    windows = np.lib.stride_tricks.sliding_window_view(X.astype(np.float64), 2, axis=3)
    exact = np.einsum("nchwk,ck->nhw", windows, np.float32([[0.3, -0.7], [0.9, 0.1]]))
    found = run(EvaluatorBackend(), of_x(nodes, 20))
    np.testing.assert_array_equal(found[:, 0], exact.astype(np.float32), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_erf_is_rounded_once(dtype):
    sizes = np.concatenate([np.geomspace(1e-30, 1e4, 2000), np.linspace(0, 7, 20001)])
    x, erf = np.concatenate([sizes, -sizes]).astype(dtype), object.__new__(Erf)
    exact = np.array([math.erf(value) for value in x.tolist()])
    np.testing.assert_array_max_ulp(erf._run(x)[0], exact.astype(dtype), 1)
    np.testing.assert_array_equal(erf._run(np.array([np.nan, -np.inf], dtype))[0], [np.nan, -1])

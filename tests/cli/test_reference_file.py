"""`check shipped.onnx --reference float32.onnx`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.helpers import graph

QUICK = "--diagnose=off --inputs=in.npz --reference=float32.onnx"


@pytest.fixture(autouse=True)
def _files(cli):
    head = "g (float[50,4] x) => (float[50,4] y)"
    onnx.save(graph(f"{head} {{y = Abs(x)}}"), "float32.onnx")
    constants = "<float s = {0.05}, int8 z = {0}>"
    body = "{q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = Abs(d)}"
    onnx.save(graph(f"{head} {constants} {body}"), "int8.onnx")
    body = "{h = Cast<to=10>(x) m = Mul(h, h) r = Sqrt(m) y = Cast<to=1>(r)}"
    onnx.save(graph(f"{head} {body}"), "fp16.onnx")
    x = np.random.default_rng(0).normal(size=(50, 4)).astype("float32")
    x[:2] = [0.99, 1.01, 0, 0]  # two rows whose best scores int8 cannot tell apart
    np.savez("in.npz", x=x)
    np.savez("large.npz", x=x * 300)


def test_quantised_graph_needs_a_limit_and_is_held_to_it(cli):
    status, text = cli(f"check int8.onnx {QUICK}")
    assert (status, "it reached: top-1" in text) == (1, True)
    assert cli(f"check int8.onnx {QUICK} --min-agreement=0.99")[0] == 1
    assert cli(f"check int8.onnx {QUICK} --min-agreement=0.8 --report=r.json")[0] == 0
    [metric] = json.loads(Path("r.json").read_text())["cells"][0]["metrics"]
    assert (metric["name"], 0.8 < metric["value"] <= 0.96) == ("top-1", True)


def test_float16_graph_is_audited(cli):
    assert cli(f"check fp16.onnx {QUICK}")[0] == 0
    status, text = cli(f"check fp16.onnx {QUICK} --inputs=large.npz")
    assert (status, "float16 overflow: Mul" in text) == (1, True)


def test_own_metric(cli):
    Path("closeness.py").write_text("def of(a, e):\n    return 1 - abs(a[0] - e[0]).max()")
    assert cli(f"check int8.onnx {QUICK} --metric=closeness.py:of --at-least=0.97")[0] == 0
    assert cli(f"check int8.onnx {QUICK} --metric=closeness.py:of --at-least=0.99")[0] == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--reference=gone.onnx", "there is no gone.onnx"),
        ("--axis=-1", "goes with --min-cosine"),
        ("--metric=nowhere:f --at-least=1", "nowhere"),
    ],
)
def test_bad_input(cli, options, words):
    status, text = cli(f"check int8.onnx {QUICK} {options}")
    assert (status, words in text) == (2, True), text

"""The command's advice names its own options, and its passes say what they left out."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.helpers import graph

BACKENDS = """
from tests.fakes import Fake
def pytest_onnx_backends(): return {"wrong": Fake(offsets=(1,)), "slow": Fake("run", "hang")}
"""
BRANCH = """g (bool x) => (float y) {y = If(x) <
    then_branch = a () => (float p) {p = Constant<value = float {1}>()},
    else_branch = b () => (float q) {q = Constant<value = float {2}>()}>}"""


@pytest.mark.parametrize(
    ("options", "advised"),
    [
        ("--backends=wrong --diagnose=0.0001", "--diagnose"),
        ("--backends=wrong --diagnose=off --artifacts=left", "--diagnose"),
        ("--backends=slow --timeout=1 --diagnose=off", "--timeout"),
        ("--strict", "--strict"),
        ("--min-cosine=2", "--min-cosine"),
    ],
)
def test_advice_names_an_option_that_the_command_takes(cli, options, advised):
    onnx.save(graph("g (int64[n] x) => (int64[n] y) {y = Neg(x)}"), "m.onnx")
    Path("own.py").write_text(BACKENDS)
    _, text = cli(f"check m.onnx --backends-from=own.py {options}")
    assert set(re.findall(r"--[a-z-]+", text)) - {"--inputs", "--ranges"} == {advised}


@pytest.mark.parametrize(
    ("text", "x", "stars"),
    [
        ("g (float[3] x) => (float[3] y) {y = Neg(x)}", np.float32([1, 2, 3]), 0),
        ("g (float[n] x) => (float[n] y) {y = Neg(x)}", np.float32([1, 2, 3]), 0),
        ("g (int64[30] x) => (int64[30] y) {y = Neg(x)}", np.arange(30), 1),
        (BRANCH, np.array(True), 0),
    ],
)
def test_pass_on_a_generated_input_says_what_that_left_out(cli, text, x, stars):
    onnx.save(graph(text), "m.onnx")
    np.savez("in.npz", x=x)
    for options, count in (("", stars), ("--inputs=in.npz", 0)):
        assert cli(f"check m.onnx --report=r.json {options}")[0] == 0
        assert len(json.loads(Path("r.json").read_text())["cells"][0]["unchecked"]) == count

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from pytest_onnxcompat.cli import doctor
from tests.helpers import graph, needs_tvm

X = np.float32([[1, 2, 3]])


@pytest.fixture(autouse=True)
def _model(cli):
    # As old files do, it lists its weight among the inputs.
    text = """g (float[n,3] x, float[3] w) => (float[n,3] y) <float[3] w = {1, 0, -1}> {
        [scale] s = Mul(x, w) [clip] y = Relu(s)
    }"""
    onnx.save(graph(text), "m.onnx")


def test_generated_inputs_against_an_independent_reference(cli):
    status, text = cli("check m.onnx --shape n=5 --report r.json")
    assert status == 0
    assert "on generated (x float32[5,3])" in text
    assert "the expected outputs are those of the ONNX reference" in text
    assert json.loads(Path("r.json").read_text())["cells"][0]["status"] == "pass"


def test_runtime_is_never_its_own_reference(cli):
    status, text = cli("check m.onnx --reference ort")
    assert status == 2
    assert "m.onnx skip" in text
    assert "nothing was checked" in text


def test_given_inputs_and_outputs(cli):
    for number, y in enumerate(([[1, 0, 0]], [[1, 0, 3]])):
        folder = Path(f"data/test_data_set_{number}")
        folder.mkdir(parents=True)
        onnx.save_tensor(onnx.numpy_helper.from_array(X), folder / "input_0.pb")
        onnx.save_tensor(onnx.numpy_helper.from_array(np.float32(y)), folder / "output_0.pb")
    status, text = cli("check m.onnx --inputs data --diagnose off")
    assert status == 1
    assert "got 0.0, expected 3.0" in text
    assert "on test_data_set_1" in text
    np.savez("in.npz", X)
    np.savez("out.npz", y=np.float32([[1, 0, 0.01]]))
    assert cli("check m.onnx --inputs in.npz --outputs out.npz --rtol 0 --atol 0.1")[0] == 0


@needs_tvm
def test_failure_is_diagnosed(cli):
    np.savez("in.npz", x=X * np.nan)
    status, text = cli("check m.onnx --backends tvm --inputs in.npz")
    assert status == 1
    assert "fault: the backend (the ONNX reference agrees with the expected outputs)" in text
    assert "operator: Relu 'clip'" in text
    assert "reproduce: python onnx-artifacts/" in text


def test_inspect(cli):
    status, text = cli("inspect m.onnx")
    assert status == 0
    assert "opset 20, IR version 10" in text
    assert "inputs: x float32[n,3] outputs: y float32[n,3]" in text
    assert "Mul scale float32[n,3]" in text
    onnx.save(graph("g () => (float y) {y = Constant<value_float=1.0>()}"), "none.onnx")
    assert "the graph has no inputs" in cli("inspect none.onnx")[1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect no.onnx", "cannot read no.onnx"),
        ("inspect wide.npz", "is not an ONNX model"),
        ("check .", "cannot read ."),
        ("check m.onnx --backends tmv", "did you mean 'tvm'?"),
        ("check m.onnx --shape x=1,4", "cannot take float32[1,4]"),
        ("check m.onnx --shape xx=1,3", "did you mean 'x'?"),
        ("check m.onnx --shape x=big", "takes NAME=SIZES"),
        ("check m.onnx --inputs wide.npz", "cannot take float64[1,3]"),
        ("check m.onnx --inputs other.npz", "holds 'z', but the graph has 'x'"),
        ("check m.onnx --inputs m.onnx", "is not an .npz file"),
        ("check m.onnx --rtol 1", "come together"),
        ("check m.onnx --report r.txt", "must end in"),
        ("frobnicate", "invalid choice"),
    ],
)
def test_bad_input_is_one_line_and_status_2(cli, command, message):
    np.savez("wide.npz", x=X.astype(float))
    np.savez("other.npz", z=X)
    status, text = cli(command)
    assert status == 2
    assert message in text


def test_bad_report_path_leaves_the_other_reports(cli):
    Path("r.json").write_text("earlier")
    assert cli("check m.onnx --report r.json --report r.txt")[0] == 2
    assert Path("r.json").read_text() == "earlier"


def test_doctor(cli, monkeypatch):
    real = doctor.installed_version
    monkeypatch.setattr(doctor, "installed_version", lambda n: n == "onnxruntime-gpu" or real(n))
    status, text = cli("doctor")
    assert status == 1
    assert "runs a tiny model correctly takes opsets up to" in text
    assert "takes IR versions up to" in text
    assert text.count("PROBLEM") == 1
    assert "onnxruntime-gpu and onnxruntime are installed over each other" in text


def test_largest_size_is_probed_and_not_exceeded(cli):
    assert cli("check m.onnx --max n=23 --report r.json")[0] == 0
    [cell] = json.loads(Path("r.json").read_text())["cells"]
    goals = {goal["goal"]: goal["state"] for goal in cell["goals"]}
    assert goals["n at 23, its declared maximum"] == "met"
    assert cli("check m.onnx --max x:0=23")[0] == 0
    for wrong in ("m=3", "n=1", "n"):
        assert cli(f"check m.onnx --max {wrong}")[0] == 2


def test_smallest_size_rules_out_a_failure_below_it(cli):
    text = """g (float[n,3] x) => (float[n,3] y) {
        rows = Shape<end=1>(x)
        few = Constant<value=int64[1] {3}>()
        is_short = Less(rows, few)
        turned = Neg(x)
        y = Where(is_short, %s, x)
    }"""
    for name, short in (("old", "x"), ("new", "turned")):
        onnx.save(graph(text % short), f"{name}.onnx")
    command = "check new.onnx --reference old.onnx --shape n=5 --diagnose off"
    assert cli(command)[0] == cli(f"{command} --min n=2")[0] == 1
    assert cli(f"{command} --min n=3")[0] == 0
    assert cli(f"{command} --min n=6")[0] == 2


def test_open_sizes_are_some_that_the_graph_can_run(cli):
    # As a detector does, it joins an image with a smaller one that it has enlarged again.
    text = """g (float[batch,3,height,width] x) => (float[batch,6,height,width] y) {
        small = MaxPool<kernel_shape=[1,1], strides=[64,64]>(x)
        scales = Constant<value=float[4] {1, 1, 64, 64}>()
        large = Resize(small, , scales)
        y = Concat<axis=1>(x, large)
    }"""
    onnx.save(graph(text), "m.onnx")
    status, text = cli("check m.onnx --shape batch=1")
    assert (status, "on generated (x float32[1,3,64,64])" in text) == (0, True)


def test_sizes_that_cannot_be_guessed_are_asked_for(cli):
    text = """g (float[1,length] x) => (float[1,7,11] y) {
        shape = Constant<value=int64[3] {1, 7, 11}>()
        y = Reshape(x, shape)
    }"""
    onnx.save(graph(text), "m.onnx")
    status, text = cli("check m.onnx")
    assert (status, "Give --shape x=1,length with a number" in text) == (2, True)
    assert cli("check m.onnx --shape x=1,77")[0] == 0
    assert cli("check m.onnx --shape x=1,78 --diagnose off")[0] == 1

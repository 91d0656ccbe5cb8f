import numpy as np
import onnx
import pytest

from pytest_onnxcompat.core.changes import findings, interface_changes
from pytest_onnxcompat.core.result import Interface, Stage, StageError, TensorInfo
from pytest_onnxcompat.graph.interface import interface_of

X, IDS = TensorInfo("x", "float32", ("batch", 4)), TensorInfo("ids", "int64", (3,))
Y, Z = TensorInfo("y", "float32", ("batch", 2)), TensorInfo("z", "float32", ("u0",))


def interface(inputs=(X, IDS), outputs=(Y, Z), opset=18, ir_version=9, **domains):
    return Interface(inputs, outputs, {"ai.onnx": opset, **domains}, ir_version)


def with_x(dtype="float32", shape=("batch", 4), name="x"):
    return interface(inputs=(TensorInfo(name, dtype, shape), IDS))


def with_y(dtype="float32", shape=("batch", 2), name="y"):
    return interface(outputs=(TensorInfo(name, dtype, shape), Z))


BREAKS, WARNS, SAME = [True], [False], []
CHANGES = {
    "made-up axis name": (with_x(shape=("s77", 4)), SAME, SAME),
    "renamed input": (with_x(name="image"), BREAKS, BREAKS),
    "renamed output": (with_y(name="logits"), BREAKS, BREAKS),
    "swapped inputs": (interface(inputs=(IDS, X)), BREAKS, BREAKS),
    "swapped outputs": (interface(outputs=(Z, Y)), BREAKS, BREAKS),
    "input gone": (interface(inputs=(IDS,)), BREAKS, BREAKS),
    "output added": (interface(outputs=(Y, Z, IDS)), BREAKS, BREAKS),
    "other type": (with_x("float64"), BREAKS, BREAKS),
    "half": (with_x("float16"), BREAKS, WARNS),
    "half and frozen": (with_x("float16", (2, 4)), BREAKS, BREAKS),
    "frozen axis": (with_x(shape=(2, 4)), BREAKS, BREAKS),
    "freed axis": (with_x(shape=("batch", "n")), WARNS, WARNS),
    "other rank": (with_x(shape=("batch", 4, 1)), BREAKS, BREAKS),
    "other size of an output": (with_y(shape=("batch", 3)), BREAKS, BREAKS),
    "more stated of an output": (with_y(shape=(2, 2)), WARNS, SAME),
    "less stated of an output": (with_y(shape=None), WARNS, SAME),
    "higher opset": (interface(opset=20), BREAKS, BREAKS),
    "lower opset": (interface(opset=17), WARNS, WARNS),
    "added domain": (interface(custom=1), BREAKS, WARNS),
    "newer IR": (interface(ir_version=10), BREAKS, WARNS),
    "older IR": (interface(ir_version=8), WARNS, WARNS),
}


@pytest.mark.parametrize(("after", "baseline", "files"), CHANGES.values(), ids=CHANGES)
def test_what_breaks_a_caller(after, baseline, files):
    assert [c.breaks for c in interface_changes(interface(), after)] == baseline
    assert [c.breaks for c in interface_changes(interface(), after, between_files=True)] == files


def test_findings_show_before_and_after():
    after = interface(inputs=(X, TensorInfo("ids", "int32", (3,))), opset=17)
    found = findings(interface_changes(interface(), after), "old.onnx")
    (fault,), (warning,) = found.faults, found.warnings
    assert fault.stage is Stage.VALIDATE
    assert "int64[3] -> int32[3]" in fault.message
    assert "18 -> 17" in warning


@pytest.fixture
def file(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 3, opset_import: ["" : 8, "custom" : 2]>'
        "g (float[batch, 400] x, float[400] w) => (float[batch, 400] y) { y = Add(x, w) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(400, "float32"), "w"))
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_an_interface_is_read_without_loading_the_model(file, monkeypatch):
    monkeypatch.delattr(onnx, "load")
    x, y = (TensorInfo(name, "float32", ("batch", 400)) for name in "xy")
    assert interface_of(file) == Interface((x,), (y,), {"ai.onnx": 8, "custom": 2}, 3)


@pytest.mark.parametrize("size", [0, 1, 900])
def test_a_truncated_file_is_named(file, size):
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(StageError, match=r"model\.onnx .* truncated"):
        interface_of(file)

"""`onnx_model=`: graphs from the user's own pipeline."""

import onnx
import pytest
import torch
from torch import nn

from pytest_onnxcompat import OrtBackend
from pytest_onnxcompat.backends.base import Refusal
from pytest_onnxcompat.core.tolerance import Tolerance
from tests.helpers import module, needs_rtx, needs_tvm, verdict

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def model():
    def forward(self, a, b):
        return {"sum": self.linear(a) + b, "difference": a - b}

    return module(forward, linear=nn.Linear(32, 32))


@pytest.fixture
def args():
    return torch.randn(2, 32), torch.randn(2, 32)


@pytest.fixture
def export(tmp_path, model, args):
    def export(exported=model, inputs=args, **options):
        torch.onnx.export(exported, inputs, tmp_path / "own.onnx", dynamo=False, **options)
        return tmp_path / "own.onnx"

    return export


@pytest.fixture
def external(export):
    path = export()
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="own.data")
    return path


def test_by_position(check, model, args, export):
    cell = check(model, args, onnx_model=str(export()))
    assert (verdict(cell), cell.exporter, cell.opset) == ("pass", None, 20)


def test_names_come_before_positions(check, model, args, export):
    swapped = module(lambda self, b, a: tuple(self.inner(a, b).values())[::-1], inner=model)
    path = export(swapped, input_names=["b", "other"], output_names=["difference", "y"])
    assert verdict(check(model, args, onnx_model=path)) == "pass"


def test_numbered_names_that_count_from_one(check, model, args, export):
    plain = module(lambda self, a, b: tuple(self.inner(a, b).values()), inner=model)
    path = export(output_names=["output_1", "output_2"])
    assert verdict(check(plain, args, onnx_model=path)) == "pass"


def test_model_proto_is_checked_and_not_changed(check, model, args, export):
    proto = onnx.load(export())
    before = proto.SerializeToString()
    assert verdict(check(model, args, onnx_model=proto)) == "pass"
    assert proto.SerializeToString() == before
    model.linear.bias.data += 0.01
    assert {fault.output for fault in check(model, args, onnx_model=proto).faults} == {"sum"}


def test_graphs_own_dynamic_axes_are_probed(check, args, export):
    model = module(lambda self, a, b: (a + b) / len(a))
    path = export(model, input_names=["a", "b"], dynamic_axes={"a": {0: "n"}, "b": {0: "n"}})
    assert [fault.probe for fault in check(model, args, onnx_model=path).faults] == ["n=1", "n=5"]


def test_ambiguity_lists_both_sides(check, model, args, export):
    path = export(nn.Tanh(), args[:1], input_names=["image"])
    cell = check(model, args, onnx_model=path)
    assert verdict(cell) == "fail validate error"
    assert "has 2 inputs: a, b\nthe graph has 1 input: image float32[2,32]" in cell.message


def test_missing_output_fails_unless_left_out_on_purpose(check, model, args, export):
    path = export(module(lambda self, a, b: a - b), output_names=["difference"])
    assert "output 'sum' is missing" in check(model, args, onnx_model=path).message
    cell = check(model, args, onnx_model=path, postprocess=lambda out, _: out["difference"])
    assert verdict(cell) == "pass"


def test_quantised_graph_needs_a_tolerance(check, model, args, export, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    path = tmp_path / "int8.onnx"
    quantize_dynamic(export(), path, reduce_range=True)
    assert verdict(check(model, args, onnx_model=path)) == "fail compare mismatch"
    tolerances = [Tolerance(min_cosine=0.999, output="sum")]
    assert verdict(check(model, args, onnx_model=path, tolerances=tolerances)) == "pass"


@pytest.mark.parametrize(
    "backend", ["ort", pytest.param("tvm", marks=needs_tvm), pytest.param("trt", marks=needs_rtx)]
)
def test_external_weights(check, model, args, external, backend):
    cell = check(model, args, onnx_model=external, backend=backend)
    assert verdict(cell) == ("built" if cell.cannot_run else "pass")


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_files_that_are_links_into_a_cache(check, model, args, external, link):
    (snapshot := external.with_name("snapshot")).mkdir()
    for number, file in enumerate([external, external.with_name("own.data")]):
        getattr(snapshot / file.name, link)(file.rename(file.with_name(f"blob{number}")))
    assert verdict(check(model, args, onnx_model=snapshot / external.name)) == "pass"
    model.linear.weight.data += 0.1
    assert (
        verdict(check(model, args, onnx_model=snapshot / external.name)) == "fail compare mismatch"
    )


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("own.onnx", lambda data: data[:200], "own.onnx (200 bytes) is truncated"),
        ("own.onnx", lambda data: data[:-4], "is truncated"),
        ("own.onnx", lambda data: b"", "is truncated, or is not an ONNX model"),
        ("own.onnx", lambda data: LFS, "own.onnx is a Git LFS pointer"),
        ("own.data", lambda data: LFS, "own.data is a Git LFS pointer"),
        ("own.data", lambda data: data[:10], "it has 10 of 4096 bytes"),
        ("own.data", None, "the external data file 'own.data', which is missing"),
    ],
)
def test_damaged_files(check, model, args, external, file, damage, message):
    path = external.with_name(file)
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    cell = check(model, args, onnx_model=external)
    assert verdict(cell) == "fail validate error"
    assert message in cell.message


def test_versions_from_the_future(check, model, args, export):
    proto = onnx.load(export())
    proto.opset_import[0].version = 99
    message = check(model, args, onnx_model=proto).message
    assert "has opset 99" in message
    assert message.endswith(f"knows up to {onnx.defs.onnx_opset_version()}")
    proto.ir_version = 77
    message = check(model, args, onnx_model=proto).message
    assert "has IR version 77" in message
    assert message.endswith(f"knows up to {onnx.IR_VERSION}")


@pytest.mark.parametrize("what", ["opset", "IR version"])
def test_onnxruntime_names_both_versions(export, what):
    path = export()
    proto = onnx.load(path)
    if what == "opset":
        proto.opset_import[0].version = 77
    else:
        proto.ir_version = 77
    onnx.save(proto, path)
    with pytest.raises(Refusal, match=rf"^the model has {what} 77; this onnxruntime .* to \d+$"):
        OrtBackend().load(path)

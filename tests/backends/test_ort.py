"""What onnxruntime's backend adds to onnxruntime."""

import os
from collections import OrderedDict
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from pytest_onnxcompat import OrtBackend
from pytest_onnxcompat.backends.base import Refusal
from tests.backends.misbehaving import TanhProvider
from tests.harness import open_resources
from tests.helpers import TS, graph

CPU, IDLE = "CPUExecutionProvider", "AzureExecutionProvider"  # the latter takes no standard node
CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
tells_providers = pytest.mark.skipif(
    IDLE not in onnxruntime.get_available_providers()
    or not hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info"),
    reason="needs an onnxruntime that has a second provider and tells where nodes run",
)


@pytest.fixture
def run(tmp_path):
    def run(text, x, **options):
        onnx.save(graph(text, 21), tmp_path / "m.onnx")
        backend = OrtBackend(**options)
        return backend.run(backend.load(tmp_path / "m.onnx"), {"x": x})[0]

    return run


@tells_providers
@pytest.mark.parametrize("providers", [[IDLE], [(IDLE, {}), CPU]])
def test_accelerator_that_takes_no_node_is_a_refusal(run, providers):
    with pytest.raises(Refusal, match=f"'{IDLE}' takes none .* wholly on the CPU"):
        run("g (float[1] x) => (float[1] y) {y = Neg(x)}", np.float32([2]), providers=providers)


@tells_providers
def test_cpu_may_do_everything_where_it_comes_first(run):
    text = "g (float[1] x) => (float[1] y) {y = Neg(x)}"
    assert run(text, np.float32([2]), providers=[CPU, IDLE]) == [-2]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("bfloat16", ml_dtypes.bfloat16),
        ("float8e4m3fn", ml_dtypes.float8_e4m3fn),
        ("int4", ml_dtypes.int4),
    ],
)
def test_types_that_numpy_lacks_go_in_and_come_out(run, name, dtype):
    values, number = np.float32([-3, 0, 7]), getattr(onnx.TensorProto, name.upper())
    narrow = run(f"g (float[3] x) => ({name}[3] y) {{y = Cast<to={number}>(x)}}", values)
    assert (narrow.dtype, narrow.tolist()) == (dtype, [-3, 0, 7])
    wide = run(f"g ({name}[3] x) => (float[3] y) {{y = Cast<to=1>(x)}}", values.astype(dtype))
    assert wide.tolist() == [-3, 0, 7]


@pytest.mark.parametrize(
    ("options", "use_tf32", "override"),
    [
        ({"providers": [CUDA]}, "0", None),
        ({"providers": [(CUDA, {"gpu_mem_limit": 1})]}, "0", None),
        ({"providers": [(CUDA, {"use_tf32": 1})]}, 1, None),
        ({"providers": [TENSORRT, CUDA]}, "0", "0"),
        ({"providers": [TENSORRT, CUDA], "tf32": True}, "1", None),
    ],
)
def test_tf32_is_off_unless_asked_for(monkeypatch, options, use_tf32, override):
    session = mock.Mock(
        ["get_providers", "disable_fallback"], get_providers=lambda: [TENSORRT, CUDA]
    )
    monkeypatch.setattr(onnxruntime, "get_available_providers", session.get_providers)
    monkeypatch.setattr(onnxruntime, "InferenceSession", mock.Mock(return_value=session))
    monkeypatch.setattr(os, "environ", {})
    backend = OrtBackend(**options)
    backend.start()
    backend.load("m.onnx")
    assert dict(onnxruntime.InferenceSession.call_args.args[2])[CUDA]["use_tf32"] == use_tf32
    assert os.environ.get("NVIDIA_TF32_OVERRIDE") == override


def test_text_goes_in(run):
    text = "g (string[2] x) => (string[2] y) {y = StringConcat(x, x)}"
    assert run(text, np.array(["a", "é"], object)).tolist() == ["aa", "éé"]


@tells_providers
def test_cell_counts_the_nodes_of_each_provider(check):
    with open_resources({"two": OrtBackend(providers=[CPU, IDLE])}) as resources:
        cell = check(torch.neg, torch.ones(2), exporter=TS, backend="two", resources=resources)
    assert (cell.placement, cell.notes) == ({CPU: 1}, ())
    assert check(torch.neg, torch.ones(2), exporter=TS).placement == {}


@tells_providers
def test_nodes_that_fall_back_are_named_with_their_modules(check):
    model = torch.nn.Sequential(OrderedDict(a=torch.nn.Tanh(), head=torch.nn.Softsign()))
    with open_resources({"split": TanhProvider(providers=[IDLE, CPU])}) as resources:
        cell = check(model, torch.ones(2), exporter=TS, backend="split", resources=resources)
    assert (cell.status, cell.placement) == ("pass", {IDLE: 1, CPU: 3})
    [note] = cell.notes
    assert "3 of 4 nodes" in note
    assert "1 Div in head" in note

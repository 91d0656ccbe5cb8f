"""Our execution code, driving the real TrtRunner over a fake engine. See host_gpu.py."""

import contextlib

import pytest
import torch

from pytest_onnxcompat.cli import main
from pytest_onnxcompat.pipeline.item import Item
from pytest_onnxcompat.pipeline.plan import Plan, Variant
from pytest_onnxcompat.plugin.fixtures import Exporter
from tests.backends.tensorrt.host_gpu import COMPLAINT, MOST_BYTES, NO_ROOM, POISON, HostTrt
from tests.harness import open_resources
from tests.helpers import TS, graph, module, needs_rtx, verdict

pytestmark = needs_rtx


@pytest.fixture(scope="module")
def resources():
    backends = {
        "trt": HostTrt(),
        "small": HostTrt(most_elements=1000),
        "t4": HostTrt(capability="7.5"),
        "h100": HostTrt(capability="9.0"),
        "unsupported": HostTrt(build_error="Target GPU SM 61 is not supported by this release"),
    }
    with open_resources(backends, diagnose_seconds=0) as resources:
        yield resources


def test_binding_order_and_changing_shapes(check):
    model = module(lambda self, b, unused, a: {"z": a - b, "y": (a * b).sum(1), "x": a > b})
    args, axes = tuple(torch.randn(3, 2, 4)), {0: "batch", 1: "width"}
    cell = check(model, args, dynamic_shapes=(axes, None, axes), backend="trt")
    assert verdict(cell) == "pass"
    assert {"example", "batch=1", "batch=5"} <= {output.probe for output in cell.outputs}
    assert cell.environment.gpu == "Host memory (SM 8.9, driver for CUDA 13.0)"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32", "int64", "bool"])
def test_dtypes_with_scalars_and_empty_tensors(check, dtype):
    shapes = [(2, 3), (), (0, 3)]
    args = tuple((torch.rand(shape) * 9).to(getattr(torch, dtype)) for shape in shapes)
    cell = check(
        lambda x, scalar, empty: (torch.cat([x, empty]).t(), scalar[None].squeeze(0), empty.t()),
        args,
        exporter=TS,
        backend="trt",
    )
    assert verdict(cell) == "pass"


def test_shape_input_decides_the_output_shape(check):
    cell = check(
        lambda x, sizes: x.expand(*sizes.tolist()),
        (torch.randn(1, 1), torch.tensor([2, 3])),
        probes=[{"sizes": torch.tensor([rows, 0, 1, 0])[::2]} for rows in (5, 4, 3)],
        onnx_model=graph(
            "g (float[1,1] x, int64[2] sizes) => (float[?,?] y) {y = Expand(x, sizes)}"
        ),
        backend="trt",
    )
    assert verdict(cell) == "pass"


def test_input_that_is_an_output_too(check):
    model = graph("g (float[2] x) => (float[2] x, float[2] y) {y = Neg(x)}")
    assert (
        verdict(check(lambda x: (x, -x), torch.randn(2), onnx_model=model, backend="trt")) == "pass"
    )


def test_float64_is_not_passed_off_as_such(check):
    cell = check(torch.neg, torch.randn(3).double(), exporter=TS, backend="trt")
    assert "got float32, expected float64" in cell.message


def test_cuda_error_harms_no_later_cell(check):
    poisoned = check(torch.neg, torch.tensor([POISON]), exporter=TS, backend="trt")
    assert verdict(poisoned) == "fail run error"
    assert verdict(check(torch.neg, torch.ones(1), exporter=TS, backend="trt")) == "pass"


def test_error_that_is_only_logged_fails_the_run(check):
    cell = check(torch.neg, torch.tensor([COMPLAINT]), exporter=TS, backend="trt")
    assert verdict(cell) == "fail run error"
    assert "a kernel did not launch" in cell.message


@pytest.mark.parametrize(
    ("dtype", "expected", "words"),
    [
        (torch.float32, "skip", "a limit of this GPU, not of the model"),
        (torch.bfloat16, "skip", "HW-specific datatypes"),
        (torch.float16, "pass", ""),
    ],
)
def test_what_rtx_refuses_only_on_turing_is_the_machines_limit(check, dtype, expected, words):
    cell = check(lambda x: x @ x, torch.randn(4, 4).to(dtype), exporter=TS, backend="t4")
    assert verdict(cell) == expected
    assert words in cell.message


def test_gpu_that_rtx_has_no_target_for_only_builds(check):
    cell = check(torch.neg, torch.ones(1), exporter=TS, backend="h100")
    assert verdict(cell) == "built"
    assert "has no target for Host memory (SM 9.0)" in cell.message


def test_gpu_that_is_refused_only_in_a_build_is_not_the_models_fault(check):
    [fault] = check(torch.neg, torch.ones(1), exporter=TS, backend="unsupported").faults
    assert "could not start: even a graph of one node fails" in fault.message
    assert "Target GPU SM 61" in fault.message
    assert not fault.is_excusable


@pytest.mark.parametrize(
    ("model", "x"),
    [
        pytest.param(torch.neg, torch.tensor([NO_ROOM]), id="in TensorRT"),
        pytest.param(torch.sum, torch.ones(MOST_BYTES), id="for an input"),
        pytest.param(lambda x: x.expand(MOST_BYTES) + 1, torch.ones(1), id="for an output"),
    ],
)
def test_lack_of_gpu_memory_is_the_machines(check, model, x):
    [fault] = check(model, x, exporter=TS, backend="trt", auto_probes=False).faults
    assert fault.party == "machine"
    assert fault.message.startswith("there is not enough memory on the GPU")


def test_far_probes_have_engines_of_their_own(check):
    sizes = [(2, 4), (5, 4), (2, 9), (100, 4), (2, 200), (2, 4), (50, 4)]
    example, *probes = [(torch.randn(size),) for size in sizes]
    options = {"dynamic_shapes": ({0: "b", 1: "n"},), "exporter": TS, "auto_probes": False}
    assert verdict(check(torch.neg, example, probes=probes, backend="small", **options)) == "pass"
    probes.insert(0, (torch.randn(2, 600),))
    cell = check(torch.neg, example, probes=probes[:4], backend="small", **options)
    assert cell.faults[0].probe == "probes[0]"
    assert {"example", "probes[1]", "probes[2]"} <= {output.probe for output in cell.outputs}


def test_users_profiles_take_every_probe_that_is_left(check):
    model, axes = module(lambda self, x: x.tanh()), ({0: "batch"},)
    backend = HostTrt(profiles=[{"x": [(2, 4), (3, 4), (most, 4)]} for most in (5, 77)])
    with open_resources({"trt": backend}, ("trt",), diagnose_seconds=0) as resources:
        options = {"exporter": TS, "backend": "trt", "resources": resources}
        cell = check(model, torch.randn(2, 4), dynamic_shapes=axes, **options)
    assert (verdict(cell), cell.unchecked) == ("pass", ())
    assert "x=77x4" in {output.probe for output in cell.outputs}


def test_doctor_names_the_limits_of_the_gpu(monkeypatch, capsys):
    backends = {"t4": HostTrt(capability="7.5"), "h100": HostTrt(capability="9.0")}
    monkeypatch.setattr("pytest_onnxcompat.cli.doctor.known_backends", lambda files: backends)
    monkeypatch.setattr("pytest_onnxcompat.cli.doctor.find_spec", lambda name: None)
    main(["doctor"])
    t4, h100 = capsys.readouterr().out.split("h100:")
    assert "takes no float32 matrix product: a limit of this GPU" in t4
    assert "cannot run it: unsupported GPU" in h100


def test_loaded_model_keeps_earlier_outputs_and_takes_new_shapes(resources):
    with contextlib.closing(Item(Plan("own", Variant("trt")), resources)) as item:
        exported = Exporter(item)(torch.neg, torch.ones(2), dynamic_shapes=({0: "n"},), exporter=TS)
        run = item.load(exported)
        outputs = [run(torch.full([size], float(size))).tolist() for size in (2, 3, 1)]
    assert outputs == [[-2, -2], [-3, -3, -3], [-1]]

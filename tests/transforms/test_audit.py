import json
import re

import onnx
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

from pytest_onnxcompat.report.account import account
from tests.harness import open_resources
from tests.helpers import TS, both_exporters, module, verdict


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def overflowing():
    model = nn.Sequential(nn.Linear(8, 8), Norm(), nn.Linear(8, 8))
    model[0].weight.data *= 900
    return model.eval(), torch.randn(4, 8)


def converted(model, args, path, **options):
    torch.onnx.export(model, args, path, dynamo=False)
    return convert_float_to_float16(onnx.load(path), **options)


@both_exporters
def test_overflow_that_onnxruntime_hides_is_named_and_mended(check, exporter):
    model, x = overflowing()
    with open_resources() as resources:
        cell = check(model, x, transform="fp16", exporter=exporter, resources=resources)
    assert verdict(cell) == "fail transform error"
    assert re.match(r"float16 overflow: Pow '.*' makes \d{6}, ", cell.message)
    assert (cell.diagnosis.module, cell.diagnosis.blame) == ("1", "transform")
    assert exporter == TS or "test_audit.py:" in cell.message
    assert len(cell.diagnosis.keep) <= 5
    printed = json.loads(re.search(r"transform=(\{.*)", account(cell))[1])
    assert verdict(check(model, x, transform=printed, exporter=exporter)) == "pass"
    assert (
        verdict(check(model, x, transform={"fp16": {"keep": ["1"]}}, exporter=exporter)) == "pass"
    )


def test_overflow_that_only_one_batch_of_data_has(check):
    data = [torch.randn(4, 8) * (400 if number == 2 else 1) for number in range(4)]
    cell = check(Norm(), torch.randn(4, 8), transform="fp16", data=data, exporter=TS)
    assert "\non data[2] " in cell.message


def test_headroom(check):
    cell = check(lambda x: x * 100, torch.tensor([1.0, -6.55]), transform="fp16", exporter=TS)
    assert [(m.name, round(m.value)) for m in cell.metrics] == [("headroom", 100)]


def attention(fill):
    def forward(self, scores, mask):
        return (scores * 30 + (1 - mask) * fill).softmax(-1)

    return module(forward), (
        torch.randn(2, 6),
        (torch.arange(6) < torch.tensor([[6], [3]])).float(),
    )


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_harmless_mask_fill_passes_and_leaves_the_headroom(check, fill):
    model, (scores, mask) = attention(fill)
    options = {"transform": "fp16", "exporter": TS, "auto_probes": False}
    cell = check(model, (scores.round(), mask), **options)
    assert (verdict(cell), cell.metrics[0].value > 500) == ("pass", True)


def test_mask_fill_that_overflows_in_a_whole_row_fails(check):
    model, (scores, mask) = attention(-65000.0)
    args = (scores.round() - 40, mask * torch.tensor([[1], [0]]))
    cell = check(model, args, transform="fp16", exporter=TS, auto_probes=False)
    assert cell.message.startswith("float16 overflow: Add")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x / 1e6 * 3, "was cut from 1e+06 to 65504"),
        (lambda x: x * 1e-9 * 1e3, "was cut from 1e-09 to 5.96"),
        (lambda x: x * torch.tensor([1e-3, 2, 3, 7e4]) * 0.5, "was cut from 70000 to 65504"),
    ],
)
def test_constant_that_the_converter_cut(check, function, words):
    cell = check(function, torch.rand(4) / 2, transform="fp16", exporter=TS)
    assert words in cell.message


def test_bounds_and_epsilons_may_be_cut(check):
    def function(x):
        return x.clamp(max=1e9) / (x.norm() + 1e-12)

    assert verdict(check(function, torch.randn(9), transform="fp16", exporter=TS)) == "pass"


def test_own_graph_with_a_constant_cut_to_ten_thousand(check, tmp_path):
    model, args = module(lambda self, x: x / 32768), (torch.randn(9) * 100,)
    graph = converted(model, args, tmp_path / "m.onnx", max_finite_val=1e4)
    cell = check(model, args, onnx_model=graph)
    assert (verdict(cell), "is 10000: a converter" in cell.message) == ("fail validate error", True)
    model = module(lambda self, x: x / 1e4)
    assert (
        verdict(check(model, args, onnx_model=converted(model, args, tmp_path / "m.onnx")))
        == "pass"
    )


def test_own_graph_with_float16_ends_or_nodes_out_of_order(check, tmp_path):
    model, args = nn.Sequential(nn.Linear(8, 8), Norm()).eval(), (torch.randn(4, 8),)
    halves = converted(model, args, tmp_path / "m.onnx")
    cell = check(model, args, onnx_model=halves)
    assert (verdict(cell), cell.unchecked) == ("pass", ())
    assert "is given 90000" in check(model, (args[0].sign() * 9e4,), onnx_model=halves).message
    cell = check(
        model, args, onnx_model=converted(model, args, tmp_path / "m.onnx", keep_io_types=True)
    )
    assert (verdict(cell), "out of order" in cell.unchecked[0]) == ("pass", True)


def test_only_outputs_that_float16_computes_get_its_tolerance(check, tmp_path):
    def exported(self, x):
        return (x.half() * 3).float(), x * 1.002, x.half().float()

    args = (torch.randn(50),)
    torch.onnx.export(module(exported), args, tmp_path / "m.onnx", dynamo=False)
    cell = check(lambda x: (x * 3, x * 1, x * 1), args, onnx_model=tmp_path / "m.onnx")
    assert {fault.output for fault in cell.faults} == {"output_1", "output_2"}


def test_programs_and_models_of_onnx_ir(check):
    model, args = nn.Linear(4, 4).eval(), (torch.randn(2, 4),)
    program = torch.onnx.export(model, args, verbose=False)
    for source in (program, program.model):
        assert verdict(check(model, args, onnx_model=source, transform="fp16")) == "pass"


@pytest.mark.parametrize(
    ("model", "operator"),
    [
        (lambda x: x.mean((1, 2)), "ReduceMean"),
        (lambda x: torch.linalg.vector_norm(x, dim=-1), "ReduceL2"),
        (nn.InstanceNorm1d(4), "InstanceNormalization"),
        (nn.LayerNorm(64), None),  # ONNX has it work in float32
    ],
)
def test_overflow_inside_a_node_gives_a_star(check, model, operator):
    x, options = torch.rand(2, 4, 64), {"transform": "fp16", "exporter": TS, "auto_probes": False}
    assert check(model, x, **options).unchecked == ()
    cell = check(model, x * 1000, **options)
    assert verdict(cell) == "pass", cell.message
    assert [f"inside {operator} " in star for star in cell.unchecked] == [True] * bool(operator)
    assert cell.metrics[0].value > 1  # the headroom is that of the values between the nodes


@pytest.mark.parametrize(("squash", "expected"), [(torch.tanh, "pass"), (torch.sin, "fail")])
def test_overflow_that_a_tanh_absorbs_gives_only_a_star(check, squash, expected):
    x = torch.linspace(-45, 45, 16).view(2, 8)
    cell = check(lambda x: x + squash(x**3 / 1e4), x, transform="fp16", exporter=TS)
    assert cell.status == expected
    assert any("infinity" in star for star in cell.unchecked) == (expected == "pass")


def test_constant_ids_get_the_rest_of_their_table(check):
    example = (torch.randn(2, 3, 4), torch.zeros(2, 3, dtype=torch.long))
    model = module(lambda self, x, types: x + self.table(types), table=nn.Embedding(2, 4))
    cell = check(model, example, transform="fp16", exporter=TS)
    assert (verdict(cell), cell.unchecked) == ("pass", ())


@pytest.mark.parametrize("is_rounding", [True, False])
def test_failure_says_whether_rounding_explains_it(check, is_rounding):
    def forward(self, x):
        if is_rounding:
            return (self.layer(x) * 200).sin()
        return self.layer(x) * (1.1 if torch.onnx.is_in_onnx_export() else 1)

    model = module(forward, layer=nn.Linear(64, 8))
    cell = check(model, torch.randn(4, 64), transform="fp16", exporter=TS, auto_probes=False)
    assert (verdict(cell), "rounding" in cell.message) == ("fail compare mismatch", is_rounding)

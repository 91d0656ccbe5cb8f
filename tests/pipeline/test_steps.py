"""`carry=` and `steps=`."""

import pytest
import torch
from torch import nn

from pytest_onnxcompat.core.result import Fault
from pytest_onnxcompat.core.tolerance import Tolerance
from pytest_onnxcompat.verdict.baseline import Failure
from tests.fakes import Hiccup
from tests.harness import open_resources
from tests.helpers import verdict

TS = {"exporter": "torchscript"}
H = {"carry": {"h": "output_1"}, **TS}
X, ONES = torch.randn(2, 8, generator=torch.Generator().manual_seed(0)), torch.ones(2, 8)


def leaking(share):
    def model(x, h):
        h = h * (1 - share if torch.onnx.is_in_onnx_export() else 1)
        return x * 2, h + x * 1e-3

    return model


def attending(cut=None):
    def model(x, past):
        present = torch.cat([past, x], 1)
        seen = present[:, -cut:] if cut and torch.onnx.is_in_onnx_export() else present
        return {"y": (x @ seen.transpose(1, 2)).softmax(-1) @ seen, "present": present}

    return model


GROWING = {"args": (X[:, None], torch.zeros(2, 0, 8)), "carry": {"past": "present"}, "steps": 8}


def test_rounding_over_hundreds_of_steps_is_no_alarm(check):
    cell = check(nn.LSTMCell(8, 8), (X, (ONES * 0, ONES * 0)), carry={"hx": "output"}, steps=300)
    assert (verdict(cell), cell.unchecked) == ("pass", ())
    assert {f"step={n}" for n in range(1, 301)} <= {output.probe for output in cell.outputs}


def test_model_that_magnifies_rounding_is_starred_and_not_failed(check):
    weight = torch.randn(64, 64) * 0.6

    def chaotic(x, h):
        return x * 2, torch.tanh(h @ weight + x.mean())

    cell = check(chaotic, (X, torch.randn(2, 64)), steps=60, **H)
    assert verdict(cell) == "pass"
    assert "drift was followed for at most" in " ".join(cell.unchecked + cell.notes)


@pytest.mark.parametrize(("how", "expected"), [("error", "fail run error"), ("nan", "pass")])
def test_magnified_rounding_excuses_only_other_numbers(check, how, expected):
    def model(x, h):  # a single step magnifies rounding beyond the tolerance
        return x * 2, torch.sin(h * 1024)

    with open_resources({"own": Hiccup(how=how, nth=2)}, ("own",), diagnose_seconds=0) as own:
        cell = check(
            model, (X, X / 3), steps=3, auto_probes=False, backend="own", resources=own, **H
        )
    assert verdict(cell) == expected
    assert any("went wrong" in star for star in cell.unchecked) == (how == "nan")


@pytest.mark.parametrize("how", ["error", "nan"])
def test_step_that_goes_wrong_once_is_no_drift(check, how):
    with open_resources({"own": Hiccup(how=how, nth=3)}, ("own",), diagnose_seconds=0) as own:
        options = {"auto_probes": False, "backend": "own", "resources": own, **H}
        cell = check(lambda x, h: (x * 2, h + x), (X, X / 3), steps=4, **options)
    assert {(fault.probe, fault.is_drift) for fault in cell.faults} == {("step=2", False)}


def test_float16_drift_is_starred_only_where_the_model_magnifies_rounding(check):
    weight = torch.randn(64, 64) * 0.6
    options = {"transform": "fp16", "auto_probes": False, **H}
    chaotic = check(
        lambda x, h: (x * 2, torch.tanh(h @ weight)), (X, torch.randn(2, 64)), steps=40, **options
    )
    assert verdict(chaotic) == "pass", chaotic.message
    assert "drift was followed for at most" in chaotic.unchecked[0]
    assert check(leaking(1e-3), (X, ONES), steps=80, **options).faults[0].is_drift


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_flag_that_resets_a_state_of_zeros_is_missed_when_lost(check, dtype):
    def model(x, h, is_first):
        return x * 2, (torch.zeros_like(h) if is_first else h) + x.to(dtype)

    cell = check(model, (X, ONES.to(dtype) * 0, torch.tensor(False)), **H)
    assert [fault.about for fault in cell.faults] == ["lost input is_first"]


def test_value_behind_a_mask_that_selects_nothing_is_missed_when_lost(check):
    example = (X, torch.zeros_like(X, dtype=torch.bool), torch.tensor(0.5))
    cell = check(lambda x, drop, value: x.masked_fill(drop, value.item()), example, **TS)
    assert [fault.about for fault in cell.faults] == ["lost input value"]


def test_leak_is_a_drift_at_the_step_where_it_passes_the_limit(check):
    with open_resources() as resources:
        cell = check(leaking(3e-5), (X, ONES), auto_probes=False, resources=resources, **H)
    [fault] = cell.faults
    # The limit of a state of ones is 2e-4, which the seventh call passes.
    assert (fault.probe, fault.output, fault.is_drift) == ("step=6", "output_1", True)
    assert "only by drift" in fault.message
    assert (cell.diagnosis.blame, "test_steps.py" in cell.diagnosis.source) == ("exporter", True)
    later = Fault(**{**vars(fault), "probe": "step=7"})
    assert Failure.of(fault) == Failure.of(later)


def test_tolerance_applies_to_steps(check):
    loose = [Tolerance(rtol=1e-3, atol=0)]
    options = {"auto_probes": False, "tolerances": loose, **H}
    assert verdict(check(leaking(3e-5), (X, ONES), steps=20, **options)) == "pass"
    cell = check(leaking(3e-5), (X, ONES), steps=40, **options)
    assert cell.faults[0].probe in ("step=32", "step=33")  # 1e-3 is 33.3 leaks


def test_cache_cut_short_is_wrong_by_itself(check):
    cell = check(attending(cut=5), **GROWING, **TS)
    assert [(fault.probe, fault.is_drift) for fault in cell.faults] == [("step=5", False)]
    assert "wrong by itself" in cell.message
    assert "later calls" in cell.message


@pytest.mark.parametrize(
    ("backend", "status"), [("ort", "pass"), ("tvm", "pass"), ("trt", "built")]
)
def test_state_that_starts_empty_and_grows(check, backend, status):
    cell = check(attending(), **GROWING, backend=backend)
    assert verdict(cell) in (status, "pass")
    assert not cell.unchecked


def test_steps_go_through_a_transform_and_an_own_graph(check, tmp_path):
    model, args = nn.GRUCell(8, 8).eval(), (X, ONES)
    assert verdict(check(model, args, carry={"hx": "output"}, transform="fp16")) == "pass"

    class Leaking(nn.Module):
        forward = staticmethod(leaking(3e-5))

    with pytest.warns(DeprecationWarning, match="TorchScript|removed"):
        torch.onnx.export(Leaking(), args, tmp_path / "m.onnx", dynamo=False)
    cell = check(leaking(0), args, carry=H["carry"], onnx_model=tmp_path / "m.onnx")
    assert (cell.faults[0].probe, cell.faults[0].is_drift) == ("step=6", True)


def test_gap_for_one_step_does_not_cover_the_next(project):
    project.tests("""
        from tests.pipeline.test_steps import GROWING, attending

        @pytest.mark.parametrize("steps", [5, 6])
        @pytest.mark.onnx_gap(probe="step=5", reason="known")
        def test_cut(onnx_compat, steps):
            quick(onnx_compat, attending(cut=5), **{**GROWING, "steps": steps})
    """)
    project.run("--onnx-diagnose=off").assert_outcomes(xfailed=1, failed=1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"carry": {"g": "output_1"}}, "unknown input 'g'. Choose from 'x', 'h'"),
        ({"carry": {"h": "state"}}, "unknown output 'state'. Choose from 'output', 'output_0'"),
        ({"carry": {"h": "output"}}, "'h' has 1 tensor ('h'), but 'output' has 2"),
        ({"carry": {"h": "output_0"}}, "is int64[2, 8]. State must keep its dtype"),
        ({"carry": ["h"]}, "carry must be like"),
        ({"carry": None, "steps": 3}, "steps= needs carry="),
        ({"steps": 0}, "a number from 1"),
        ({"steps": []}, "steps= is empty"),
        ({"steps": [{"h": ONES * 2}]}, "step=1 gives 'h', which is carried"),
        ({"steps": [(X,), (X[:, :3],)]}, "eager torch fails on step=2"),
    ],
)
def test_mistakes(check, options, words):
    cell = check(lambda x, h: (x.long(), h + x), (X, ONES), **{**H, **options})
    assert (verdict(cell), words in cell.message) == ("fail reference error", True), cell.message

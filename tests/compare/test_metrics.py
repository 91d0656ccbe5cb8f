"""`data=`, and the figures that are judged over all its calls."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from pytest_onnxcompat.compare.cases import Comparer
from pytest_onnxcompat.compare.scorecard import Scorecard
from pytest_onnxcompat.core.recording import Case, Graph, Recording
from pytest_onnxcompat.core.result import TensorInfo
from pytest_onnxcompat.core.tolerance import Tolerance
from pytest_onnxcompat.report.matrix import cell_text
from tests.blind_spots import differs
from tests.helpers import TS, module, verdict

BATCH = ({0: "batch"},)
# The graph negates the rows whose first feature is 7.
flipped = differs(lambda x: x * 1, lambda x: torch.where(x[:, :1] == 7, -x, x))


def rows(count, marked):
    x = torch.randn(count, 64)
    x[marked, 0] = 7
    return x


@pytest.fixture
def judged(check):
    def judged(x, **tolerance):
        data = DataLoader(TensorDataset(x[4:]), batch_size=10)
        options = {"exporter": TS, "dynamic_shapes": BATCH, "tolerances": [Tolerance(**tolerance)]}
        return check(lambda x: flipped(x), x[:4], data=data, **options)

    return judged


def test_agreement_is_over_the_users_calls(judged):
    x = rows(100, [5, 6, 50, 99])
    assert cell_text(judged(x, min_agreement=0.96)) == "pass top-1 96%"
    cell = judged(x, min_agreement=0.97)
    assert (verdict(cell), cell.metrics[0].value) == ("fail compare mismatch", 0.96)
    assert "96 of 100 predictions agree" in cell.message


def test_agreement_of_integers(check):
    options = {"exporter": TS, "auto_probes": False, "tolerances": [Tolerance(min_agreement=0.9)]}
    cell = check(lambda x: flipped(x).argmax(1), rows(20, [3]), **options)
    assert cell_text(cell) == "pass agreement 95%"


def test_one_negated_row_fails_along_an_axis_and_is_starred_without(check):
    def judged(**tolerance):
        options = {"exporter": TS, "auto_probes": False, "tolerances": [Tolerance(**tolerance)]}
        return check(lambda x: flipped(x), rows(400, [77]), **options)

    assert (
        "on example, [77, :] has the cosine similarity -1"
        in judged(min_cosine=0.98, axis=-1).message
    )
    whole = judged(min_cosine=0.98)
    assert (cell_text(whole)[:17], "[77, :]" in whole.unchecked[0]) == ("pass* cosine 0.99", True)


def test_metric_gets_an_array_for_each_call(judged):
    def share_equal(actual, expected):
        assert [len(x) for x in actual] == [len(x) for x in expected] == [4, 10, 6]
        return np.mean(np.concatenate(actual) == np.concatenate(expected))

    cell = judged(rows(20, [9]), metric=share_equal, at_least=0.9)
    assert cell_text(cell) == "pass share_equal 0.95"


@pytest.mark.parametrize(
    ("tolerance", "words"),
    [
        ({"metric": lambda a, e: 1 / 0, "at_least": 1}, "raises on 'output': ZeroDivisionError"),
        ({"metric": lambda a, e: float("nan"), "at_least": 1}, "must return a finite number"),
        ({"min_cosine": 0.9, "axis": 2}, "axis=2, but 'output' has the shape [4, 64]"),
    ],
)
def test_metric_that_cannot_judge(judged, tolerance, words):
    cell = judged(rows(9, []), **tolerance)
    assert (verdict(cell), words in cell.message) == ("fail reference error", True)


def test_agreement_needs_classes_and_forgives_no_nan(check):
    options = {"exporter": TS, "tolerances": [Tolerance(min_agreement=0.1)]}
    assert "has neither" in check(torch.tanh, torch.randn(5, 1), **options).message
    spoilt = differs(lambda x: x * 1, lambda x: x.log())
    assert "NaN and infinities" in check(lambda x: spoilt(x), torch.randn(5, 9), **options).message


def test_probe_that_a_metric_leaves_out_is_starred_if_it_is_far_off(check):
    by_size = differs(lambda x: x * 1, lambda x: x * (4.5 - x.shape[0]) * 2)
    options = {"dynamic_shapes": BATCH, "tolerances": [Tolerance(min_agreement=1)], "exporter": TS}
    cell = check(lambda x: by_size(x), torch.randn(4, 9), data=[torch.randn(4, 9)], **options)
    assert "on the probe batch=" in cell.unchecked[0]


def test_failing_data_names_its_first_call_and_counts_the_rest(check):
    data = (rows(2, [0] * (number >= 3)) for number in range(40))
    cell = check(lambda x: flipped(x), rows(2, []), data=data, exporter=TS, auto_probes=False)
    [fault] = cell.faults
    assert (fault.probe, fault.message.endswith("and on 36 later calls")) == ("data[3]", True)
    assert len(cell.outputs) == 2


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ([], "data= is empty"),
        (torch.ones(3, 2), "must be an iterable of calls"),
        ([torch.ones(2), torch.ones(3)], "data[1] does not fit the graph"),
        ([torch.ones(2).long()], "in data[0], 'x' must be a torch.float32 tensor"),
        ([[torch.ones(2), torch.ones(2)]], "data[0] does not fit the model's parameters"),
    ],
)
def test_bad_data(check, data, words):
    cell = check(lambda x: x * 2, torch.ones(2), data=data, exporter=TS)
    assert (verdict(cell), words in cell.message) == ("fail reference error", True)


def test_memory_does_not_grow_with_the_data(check):
    def peak(calls):
        data = (torch.randn(8, 4096) for _ in range(calls))
        options = {"tolerances": [Tolerance(min_agreement=1)], "auto_probes": False}
        tracemalloc.start()
        try:
            cell = check(torch.tanh, torch.randn(8, 4096), data=data, exporter=TS, **options)
            assert verdict(cell) == "pass"
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) - peak(70) < 130 * 8 * 4096 * 4 / 10


def test_rows_that_are_left_out_do_not_raise_a_cosine():
    expected = np.ones((1, 8, 2), "f")
    padding = (np.arange(8) >= 2).reshape(1, 8, 1)
    case = Case("example", {}, {"y": expected}, undecided={"y": padding})
    graph = Graph(Path(), (), (TensorInfo("y", "float32", (1, 8, 2)),), 20, 10, frozenset())
    recording, actual = Recording(graph, {}, {"y": "y"}, (case,)), expected * np.float32([1.2, 0.8])
    for limit, fails in ((0.98, False), (0.985, True)):  # the cosine of every row is 0.9806
        comparer = Comparer(recording, None, [Tolerance(min_cosine=limit)])
        assert bool(comparer.compare(case, [actual]).faults) == fails
    scorecard = Scorecard(recording, [Tolerance(min_agreement=1, axis=2)])
    scorecard.add(case, {"y": actual})
    assert [metric.value for metric in scorecard.verdict()[0]] == [1]


def test_cosine_along_an_axis_holds_integers_that_it_names(check):
    shades = differs(torch.sigmoid, lambda x: 1 - x.sigmoid())
    tolerances = [Tolerance(min_cosine=0.999, axis=-1, output="output")]
    x, options = torch.randn(4, 16), {"exporter": TS, "tolerances": tolerances}
    assert verdict(check(lambda x: (x.sigmoid() * 255).byte(), x, **options)) == "pass"
    assert verdict(check(lambda x: (shades(x) * 255).byte(), x, **options)).startswith("fail")


@pytest.mark.parametrize(
    ("wrong", "tolerance", "has_data"),
    [
        (torch.neg, {"min_agreement": 0.8}, False),
        (lambda y: y * 255, {"min_cosine": 0.999, "axis": -1}, True),
        (lambda y: y.long() + 1, {"min_agreement": 0.99}, True),
        (lambda y: y.long() + 1, {"min_agreement": 0.8, "min_cosine": 0.999, "axis": -1}, False),
    ],
)
def test_probe_that_a_metric_would_hide_gets_a_star(check, wrong, tolerance, has_data):
    right = (lambda y: y * 1) if wrong(torch.ones(1)).is_floating_point() else torch.Tensor.long

    def model(x):
        return (wrong if len(x) == 1 else right)(x * 9)

    def export(model, args, kwargs, target):
        axes = {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
        torch.onnx.export(module(lambda _, x: right(x * 9)), args, target, dynamo=False, **axes)

    data = {"data": [torch.randn(8, 16)]} if has_data else {}
    options = {"dynamic_shapes": BATCH, "tolerances": [Tolerance(**tolerance)], **data}
    cell = check(model, torch.randn(8, 16), exporter=export, **options)
    assert (verdict(cell), any("far from" in star for star in cell.unchecked)) == ("pass", True)


@pytest.mark.parametrize("predict", [lambda x: x.log_softmax(-1), lambda x: x.argmax(-1)])
@pytest.mark.parametrize("is_own", [False, True])
def test_probe_with_every_prediction_wrong_gets_a_star(check, predict, is_own):
    def model(x):
        return predict(x.roll(1, -1) if len(x) == 1 else x)

    def export(model, args, kwargs, target):
        axes = {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
        torch.onnx.export(module(lambda _, x: predict(x)), args, target, dynamo=False, **axes)

    x = torch.randn(30, 8, 10) if is_own else torch.randn(8, 10)
    given = {"probes": [x[:1]], "auto_probes": False} if is_own else {"data": [x + 1]}
    options = {"dynamic_shapes": BATCH, "tolerances": [Tolerance(min_agreement=0.9)], **given}
    cell = check(model, x, exporter=export, **options)
    assert (verdict(cell), any("far from" in star for star in cell.unchecked)) == ("pass", True)


def test_classes_of_a_map_are_along_the_axis_that_is_named(check):
    biased = differs(lambda x: x * 1, lambda x: x + torch.tensor([2.0, 0, 0]).view(1, 3, 1, 1))
    unsaid, said = (
        check(lambda x: biased(x), torch.randn(2, 3, 8, 8), exporter=TS, tolerances=[tolerance])
        for tolerance in (Tolerance(min_agreement=0.9, axis=axis) for axis in (None, 1))
    )
    assert any("axis=1" in star for star in unsaid.unchecked)
    assert verdict(said) == "fail compare mismatch"


def test_atol_does_not_grow_with_another_output(check):
    cut = differs(lambda x: x * 1, lambda x: x.clamp(-6, 6))
    tolerances = [Tolerance(rtol=0, atol=0.05)]
    x, options = torch.randn(4, 10).clamp(-3, 3), {"exporter": TS, "tolerances": tolerances}
    assert verdict(check(lambda x: (x * 2, cut(x).softmax(-1)), x, **options)).startswith("fail")


def test_atol_does_not_grow_with_a_masks_fill(check):
    cut, is_kept = differs(lambda x: x * 1, lambda x: x.clamp(-12, 12)), torch.arange(8) < 6

    def model(x):
        return x * x, torch.where(is_kept, (cut(x) / 8).tanh(), -1e9)

    options = {"exporter": TS, "tolerances": [Tolerance(rtol=1e-3, atol=1e-3)]}
    assert verdict(check(model, torch.randn(4, 8), **options)).startswith("fail")

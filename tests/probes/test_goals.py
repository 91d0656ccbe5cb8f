"""Goals, effort, and the advice in a star, each followed to its end."""

import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from pytest_onnxcompat.pieces import drawn
from pytest_onnxcompat.probes import search
from pytest_onnxcompat.probes.generate import far_sizes, sweep
from pytest_onnxcompat.report.account import account
from pytest_onnxcompat.report.matrix import status_word
from tests.blind_spots import FAULTY, STARRED, differs
from tests.fakes import StaticOrt
from tests.harness import open_resources
from tests.helpers import TS, module, verdict


def states(cell):
    return {goal.goal: goal.state for goal in cell.goals}


def sweeps(cell):
    return {goal.state for goal in cell.goals if goal.goal.endswith("further sizes")}


def advised_effort(cell):
    return max(int(effort) for effort in re.findall(r"Give effort=(\d+)", " ".join(cell.unchecked)))


def positioned(rows):
    def forward(self, tokens):
        return self.words(tokens) + self.places(torch.arange(tokens.shape[1]))

    model = module(forward, words=nn.Embedding(30, 4), places=nn.Embedding(rows, 4))
    shapes = ({0: "batch", 1: "length"},)
    return {"model": model, "args": torch.randint(30, (2, 5)), "dynamic_shapes": shapes}


def test_goals_of_a_healthy_model(check):
    cell = check(**positioned(512), exporter=TS)
    assert (verdict(cell), cell.unchecked) == ("pass", ())
    assert states(cell).items() >= {
        ("length at 512, the end of its table", "met"),
        ("length at 1, its least size", "met"),
        ("batch up to 1025, the largest size that was tried", "met"),
        ("'tokens' at 29, an end of its table", "met"),
        ("negative values in 'tokens'", "ruled out"),
    }
    lengths = {o.probe for o in cell.outputs if o.probe.startswith("length=")}
    assert len(lengths) > 30


@pytest.mark.parametrize(
    "name", ["maximum_at_which_rounding_decides", "branch_that_no_input_takes"]
)
def test_a_star_is_the_reason_of_an_unmet_goal(check, name):
    cell = check(**STARRED[name][0]())
    [goal] = [goal for goal in cell.goals if goal.state == "unmet"]
    assert cell.unchecked == (goal.reason,)
    assert goal.goal in goal.reason
    assert "rejects" not in goal.reason


def test_star_for_cost_names_the_effort_that_removes_it(check, monkeypatch):
    monkeypatch.setattr(far_sizes, "AFFORDABLE", 1e4)
    monkeypatch.setattr(far_sizes, "_PRODUCTION", 1e4)
    monkeypatch.setattr(sweep, "_SWEEP_WORK", 0)
    arguments = {**positioned(4000), "exporter": TS}
    cell = check(**arguments)
    assert states(cell)["length at 4000, the end of its table"] == "unmet"
    effort = advised_effort(cell)
    assert check(**arguments, effort=effort / 2).unchecked
    assert check(**arguments, effort=effort).unchecked == ()


def test_star_for_a_spent_budget_names_the_effort_that_removes_it(check, monkeypatch):
    def picky(x):
        for at in range(9):
            x = x + (x[at] * (-1) ** at >= 100.3 * 3**at)
        return x

    monkeypatch.setattr(search, "_CALLS", 40)
    monkeypatch.setattr(drawn, "_MOST_WORK", -1)  # or the pieces would meet these goals
    cell = check(picky, torch.rand(9), exporter=TS, effort=0.25)
    assert "the search had spent its calls" in cell.unchecked[0]
    assert check(picky, torch.rand(9), exporter=TS, effort=advised_effort(cell)).unchecked == ()


@pytest.mark.parametrize("effort", [0, -1, "4", float("inf"), float("nan"), True])
def test_effort_is_a_positive_number(check, effort):
    cell = check(torch.neg, torch.rand(2), effort=effort)
    assert (verdict(cell), cell.message[:14]) == ("fail reference error", "effort must be")


def test_effort_may_be_a_number_of_numpy(check):
    assert verdict(check(torch.neg, torch.rand(2), exporter=TS, effort=np.float64(2))) == "pass"


def test_effort_of_a_run_and_goals_in_the_report(project):
    project.tests("""
        def test_run(onnx_compat): quick(onnx_compat, dynamic_shapes=({0: "n"},))
        def test_own(onnx_compat): quick(onnx_compat, dynamic_shapes=({0: "n"},), effort=1)
    """)
    cells = project.run("--onnx-effort=2").cells
    for test, size in {"test_run": 2049, "test_own": 1025}.items():
        goal = f"n up to {size}, the largest size that was tried"
        assert {"goal": goal, "state": "met", "reason": None} in cells[test, "ort"]["goals"]
    assert "must be a positive number" in project.run("--onnx-effort=0").text


@pytest.mark.parametrize("name", ["signed_shift_as_a_division", "undeclared_positions_in_float16"])
def test_ranges_that_a_doubt_advises_settle_it_either_way(check, name):
    arguments = STARRED[name][0]()
    wider, narrower = map(eval, re.findall(r"ranges=(\{.*?\})", check(**arguments).unchecked[0]))
    assert verdict(check(**arguments, ranges=wider)) == "fail compare mismatch"
    cell = check(**arguments, ranges=narrower)
    assert (verdict(cell), cell.unchecked) == ("pass", ())


def test_probes_settle_a_doubt_about_order_either_way(check):
    arguments = STARRED["last_value_for_the_largest"][0]()
    x = arguments["args"]
    assert verdict(check(**arguments, probes=[(x.flip(1),)])) == "fail compare mismatch"
    cell = check(**arguments, probes=[(x * x,)])
    assert (cell.unchecked, states(cell)["unsorted values in 'x'"]) == ((), "ruled out")


def test_second_round_ends_at_its_first_fault_and_never_follows_one(check):
    cell = check(**FAULTY["shift_longer_than_the_series"][0]())
    assert [fault.probe for fault in cell.faults] == ["time=5"]
    cell = check(lambda x: x / len(x), torch.rand(2), dynamic_shapes=({0: "n"},), exporter=TS)
    assert [fault.probe for fault in cell.faults] == ["n=1", "n=5"]
    assert sweeps(cell) == {"unmet"}


def test_star_for_cost_advises_no_effort_that_would_exhaust_the_memory(check):
    arguments = STARRED["maximum_out_of_reach"][0]()
    [star] = check(**arguments).unchecked
    assert "effort=" not in star
    assert "40 GB" in star
    assert check(**{**arguments, "dynamic_shapes": ({0: Dim("n", max=900)},)}).unchecked == ()


def test_guard_on_the_width_of_an_index_is_no_goal(check):
    def model(x):
        return x.tanh() if x.numel() < 2**31 - 2 else x.chunk(2)[0].tanh()

    assert check(model, torch.rand(2, 1024), dynamic_shapes=({0: Dim.AUTO},)).unchecked == ()


def test_goals_and_stars_name_the_largest_size_that_ran(check):
    def model(x):
        return x.tanh() if x.shape[0] <= 4096 else x.sinh() / x.cosh()

    shapes = ({0: Dim("n", max=10**9)},)
    cell = check(model, torch.rand(9), dynamic_shapes=shapes, exporter=TS)
    largest = max(int(o.probe[2:]) for o in cell.outputs if o.probe.startswith("n="))
    named = re.findall(r"up to (\d+)", " ".join([*cell.unchecked, *states(cell)]))
    assert (largest, named) == (4097, ["4097", "4097"])


def test_no_range_is_advised_that_holds_the_failing_probe(check):
    pooled = differs(lambda x, m: (x * m).sum(1) / m.sum(1), lambda x, m: (x * m).mean(1))
    cell = check(pooled, (torch.rand(2, 6), torch.ones(2, 6, dtype=torch.int64)), exporter=TS)
    assert cell.faults[0].probe == "padded on the right"
    assert "ranges" not in account(cell)


def test_backend_that_compiles_each_shape_is_spared_the_sweep(check):
    with open_resources({"ort": StaticOrt()}, diagnose_seconds=0) as resources:
        cell = check(**positioned(64), exporter=TS, resources=resources)
    assert (cell.unchecked, sweeps(cell)) == ((), {"ruled out"})
    lengths = {o.probe for o in cell.outputs if o.probe.startswith("length=")}
    assert lengths == {"length=1", "length=11", "length=64"}


def test_both_ends_of_a_range_that_float16_cannot_hold_exactly(check):
    cell = check(lambda x: x / 2, torch.rand(3).half() + 1, ranges={"x": (0.1, 1e5)}, exporter=TS)
    assert (verdict(cell), cell.unchecked) == ("pass", ())
    assert states(cell)["'x' at 65504, an end of its declared range"] == "met"


def test_constant_example_is_never_advised_as_a_range(check):
    text = account(check(**FAULTY["state_of_zeros_hides_a_sign"][0]()))
    assert "ranges={'h': (low, high)}" in text
    assert "(0, 0)" not in text


def test_calls_do_not_grow_with_the_number_of_axes(check):
    def calls(count):
        made = []
        model = module(lambda self, xs: made.append(1) or torch.cat(xs) * 2)
        shapes = ([{0: f"n{at}"} for at in range(count)],)
        xs = [torch.rand(2 + at % 5) for at in range(count)]
        cell = check(model, (xs,), dynamic_shapes=shapes, exporter=TS, effort=0.25)
        assert (verdict(cell), cell.unchecked) == ("pass", ())
        return len(made)

    assert calls(60) < 1.5 * calls(20)


def test_fault_on_one_axis_of_a_crowd(check):
    scale = differs(lambda xs: xs[19].shape[0], lambda xs: xs[18].shape[0])
    shapes = ([{0: f"n{at}"} for at in range(20)],)
    xs = [torch.rand(3) for _ in range(20)]
    cell = check(lambda xs: torch.cat(xs) * scale(xs), (xs,), dynamic_shapes=shapes, exporter=TS)
    assert verdict(cell) == "fail compare mismatch"


def test_a_table_ends_its_axis_only_if_eager_torch_goes_no_further(check):
    arguments = {**positioned(40), "dynamic_shapes": ({1: Dim("length", max=10**9)},)}
    cell = check(**arguments, exporter=TS)
    assert (cell.unchecked, states(cell)[f"length at {10**9}, its declared maximum"]) == (
        (),
        "ruled out",
    )
    table = torch.rand(40)

    def regrown(x):
        rows = table[: x.shape[0]]
        return x + (rows if rows.shape == x.shape else 0)

    cell = check(regrown, torch.rand(5), dynamic_shapes=({0: "n"},), exporter=TS)
    assert [fault.probe for fault in cell.faults] == ["n=41"]


def test_branch_between_two_inputs_that_only_zeros_took_is_unmet(check):
    def model(a, b):
        return a * 3 if torch.equal(a, b) else a + b

    rising, falling = torch.tensor([-1.5, 0.2, 0.7, 3.1]), torch.tensor([2.2, 0.9, -0.3, -1.1])
    cell = check(model, (rising, falling), exporter=TS)
    assert verdict(cell) != "pass" or cell.is_starred


def unsteady(x):
    """The later the element, the more of it is rounded away."""
    return x + torch.arange(x.shape[0]) - torch.arange(x.shape[0])


@pytest.mark.parametrize(
    ("error", "expected", "star"),
    [(0, "pass", None), (1e-3, "pass", "rounding may explain"), (1, "fail compare mismatch", None)],
)
def test_size_at_which_eager_torch_is_slightly_unsteady(check, error, expected, star):
    def exported(x):
        return unsteady(x) + error * (torch.arange(x.shape[0]) == 1999)

    shapes = ({0: Dim("length", min=2, max=2000)},)
    cell = check(differs(unsteady, exported), torch.rand(6) + 1, dynamic_shapes=shapes, exporter=TS)
    assert verdict(cell) == expected
    assert cell.is_starred == bool(star)
    assert not star or star in cell.unchecked[0]
    assert [fault.probe for fault in cell.faults] == ["length=2000"] * (error == 1)


@pytest.mark.parametrize(("error", "word"), [(0, "pass"), (2.3e-4, "pass*"), (4e-4, "fail")])
def test_far_input_that_is_only_just_steady(check, error, word):
    def exported(x):
        return unsteady(x) * (1 + error * (torch.arange(x.shape[0]) == 199))

    shapes = ({0: Dim("length", min=2, max=200)},)
    x = torch.linspace(1.51, 1.6, 6)
    cell = check(differs(unsteady, exported), x, dynamic_shapes=shapes, exporter=TS)
    assert status_word(cell) == word


def test_fully_masked_rows_are_steady_under_a_large_fill(check):
    def attention(scores, mask):
        return (scores + torch.where(mask[:, :, None] * mask[:, None] > 0, 0, -1e10)).softmax(-1)

    cell = check(attention, (torch.randn(2, 6, 6), torch.ones(2, 6, dtype=torch.long)))
    assert (verdict(cell), cell.unchecked) == ("pass", ())


def branch_behind_a_size(x):
    return unsteady(x / 255 if x.shape[0] > 1500 and x.max() > 50 else x)


def one_line_with_two_thresholds(x):
    for window, gain in ((1500, 1), (30000, 2)):
        if x.shape[0] > window:
            x = x * gain
    return unsteady(x)


@pytest.mark.parametrize("model", [branch_behind_a_size, one_line_with_two_thresholds])
def test_branch_beyond_an_unsteady_size_is_not_taken_for_checked(check, model):
    cell = check(model, torch.rand(6) + 1, dynamic_shapes=({0: "n"},), exporter=TS)
    [star] = cell.unchecked
    assert "the branch at" in star
    assert "depends on rounding" in star


def test_unsteady_floats_do_not_excuse_wrong_integers(check):
    def model(x):
        ids = torch.arange(x.shape[0])
        return unsteady(x), ids.flip(0) if x.shape[0] > 1500 else ids

    cell = check(model, torch.rand(6) + 1, dynamic_shapes=({0: "n"},), exporter=TS)
    assert [(fault.probe, fault.output) for fault in cell.faults] == [("n=1501", "output_1")]


@pytest.mark.parametrize(
    ("inner", "is_starred"),
    [(lambda x: x.max() > 5, False), (lambda x: x.sin().sum() != 0.123, True)],
    ids=["the same test", "another"],
)
def test_inner_branch_is_ruled_out_only_if_it_repeats_the_outer_one(check, inner, is_starred):
    def model(x):
        if x.max() > 5 and not inner(x):
            return x * 2
        return x + 1

    cell = check(model, torch.rand(6), exporter=TS)
    assert (verdict(cell), cell.is_starred) == ("pass", is_starred)

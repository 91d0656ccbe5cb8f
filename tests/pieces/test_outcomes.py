"""What becomes of a piece that differs, and what the goals say of it."""

import pytest
import torch
from torch import nn

from pytest_onnxcompat.pieces import drawn
from tests.blind_spots import FAULTY, HEALTHY, STARRED, differs
from tests.blind_spots.pieces import between_layers
from tests.helpers import TS, module, verdict


def states(cell, words):
    return [goal.state for goal in cell.goals if words in goal.goal]


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize(
    "name", ["epsilon_that_the_optimiser_deletes", "cap_that_three_rows_of_a_table_exceed"]
)
def test_fault_is_reached_with_other_weights_too(check, name, seed):
    torch.manual_seed(seed)
    assert verdict(check(**FAULTY[name][0]())) == "fail compare mismatch"


def test_ranges_rule_a_difference_out(check):
    arguments = FAULTY["overflow_behind_a_layer"][0]()
    cell = check(**arguments, ranges={"x": (0, 1)})
    assert (verdict(cell), cell.unchecked, states(cell, "logaddexp")) == ("pass", (), ["ruled out"])
    assert verdict(check(**arguments, ranges={"x": (0, 255)})) == "fail compare mismatch"


def test_norm_rules_a_difference_out(check):
    cell = check(**HEALTHY["overflow_that_a_norm_rules_out"][0]())
    assert states(cell, "logaddexp") == ["ruled out"]


def test_bounds_of_a_sum_allow_for_a_longer_axis(check):
    capped = differs(lambda x: x, lambda x: x.clamp(max=1e5))
    arguments = {"args": torch.rand(4, 5), "ranges": {"x": (0, 1)}, "exporter": TS}
    cell = check(lambda x: capped(x.sum(1)), **arguments)
    assert (cell.unchecked, states(cell, "Clip")) == ((), ["ruled out"])
    cell = check(lambda x: capped(x.sum(1)), **arguments, dynamic_shapes=({1: "n"},))
    assert (verdict(cell), states(cell, "Clip")) == ("pass", ["unmet"])


@pytest.mark.parametrize("rows", [2, 5], ids=["within the piece", "before it"])
def test_bounds_allow_for_a_size_that_is_a_factor(check, rows):
    softplus = differs(nn.functional.softplus, lambda x: (1 + x.exp()).log())
    arguments = {"args": torch.rand(rows, 10), "ranges": {"x": (0, 1)}, "exporter": TS}

    def model(x):
        return softplus(x.mean(1) * x.shape[1] / 100)

    assert states(check(model, **arguments), "softplus at")[-1] == "ruled out"
    cell = check(model, **arguments, dynamic_shapes=({1: "n"},))
    assert "ruled out" not in states(cell, "edge values")
    assert verdict(cell) != "pass" or cell.is_starred


def test_instance_norm_is_not_taken_for_a_product(check):
    def forward(self, x):
        hidden = self.norm(self.first(x)) * 7
        return torch.logaddexp(hidden, -hidden)

    model = module(forward, first=nn.Conv2d(3, 4, 1), norm=nn.InstanceNorm2d(4))
    cell = check(model, torch.rand(1, 3, 16, 16), ranges={"x": (0, 1)})
    assert verdict(cell) == "fail compare mismatch"


def test_piece_without_a_compared_draw_is_not_covered(check, monkeypatch):
    monkeypatch.setattr(drawn, "_STEADY", -1)
    cell = check(between_layers(torch.tanh), torch.rand(2, 8), exporter=TS)
    assert (states(cell, "edge values"), states(cell, "cover 2 of the graph's 3")) == ([], ["met"])


def test_piece_with_branches_that_read_constants(check):
    cell = check(
        lambda x: torch.cond(x.sum() > 0, lambda x: x + 2, lambda x: x * 3, (x,)), torch.rand(9)
    )
    assert (verdict(cell), states(cell, "edge values")) == ("pass", ["met"])


def test_value_that_the_graph_computes_in_two_ways(check):
    cell = check(lambda a, b, t: torch.lerp(a, b, t), (*torch.randn(3, 4, 6),))
    assert (verdict(cell), cell.unchecked) == ("pass", ())


def test_piece_with_a_weight_can_be_joined_again(check):
    clipped = differs(lambda x: x.clamp(min=-9), lambda x: x.clamp(-9, 50))
    cell = check(lambda x: clipped(x), torch.rand(9), ranges={"x": (0, 1)})
    assert (verdict(cell), cell.unchecked) == ("pass", ())
    assert states(cell, "edge values") == ["ruled out"]


def test_output_that_the_graph_has_as_a_constant(check):
    cell = check(lambda x: (x.sin(), x.clone().zero_()), torch.rand(5, 5, 5))
    assert not any("own code" in star for star in cell.unchecked)
    assert states(cell, "edge values for sin") == ["met"]


def test_star_has_the_operator_the_line_the_values_and_the_nearest(check):
    arguments = STARRED["epsilon_lost_where_no_input_gets"][0]()
    [star] = check(**arguments).unchecked
    for fact in ("rsqrt at tests/blind_spots/pieces.py:", "Sqrt", "the model", "the nearest"):
        assert fact in star
    arguments["model"].table.weight.data[37] *= 1e-4
    assert verdict(check(**arguments)) == "fail compare mismatch"


def test_no_pieces_without_automatic_probes(check):
    cell = check(**FAULTY["overflow_behind_a_layer"][0](), auto_probes=False)
    assert (verdict(cell), states(cell, "piece"), states(cell, "edge values")) == ("pass", [], [])


def test_float16_row_has_the_pieces_of_the_graph_before_it(check):
    cell = check(**FAULTY["overflow_behind_a_layer"][0](), transform="fp16")
    assert (verdict(cell), states(cell, "logaddexp")) == ("pass", ["unmet"])


def test_transform_that_keeps_the_precision_is_cut_itself(check):
    def without_the_clip(source, target, feeds):
        import onnx

        model = onnx.load(source)
        clip = next(node for node in model.graph.node if node.op_type == "Clip")
        clip.op_type = "Identity"
        del clip.input[1:]
        onnx.save(model, target)

    table = nn.Embedding(5000, 4)
    table.weight.data[4321] = 70
    model = module(lambda s, ids: s.table(ids).clamp(max=60), table=table)
    cell = check(model, torch.randint(99, (2, 3)), exporter=TS, transform=without_the_clip)
    assert verdict(cell) == "fail compare mismatch"


def test_same_layers_are_one_piece(check):
    layers = (m for n in (8, 16, 32) for m in (nn.Linear(n, 2 * n), nn.GELU()))
    cell = check(nn.Sequential(*layers), torch.randn(2, 8))
    assert states(cell, "edge values") == ["met"]
    assert states(cell, "pieces that cover 6 of the graph's 6") == ["met"]


def test_limit_is_met_only_where_its_other_side_was_compared(check, monkeypatch):
    model = between_layers(lambda x: (x.sin() + x.cos()).clamp(max=1.9))
    assert states(check(model, torch.rand(2, 8), exporter=TS), "above the limit") == ["met"]
    monkeypatch.setattr(drawn, "_MOST_WORK", -1)
    cell = check(model, torch.rand(2, 8), exporter=TS)
    assert (states(cell, "above the limit"), cell.is_starred) == (["unmet"], True)
    model = between_layers(lambda x: x.tanh().clamp(max=1.9))
    assert states(check(model, torch.rand(2, 8), exporter=TS), "above the limit") == ["ruled out"]


def test_error_of_ours_is_a_star_and_no_failure(check, monkeypatch):
    monkeypatch.setattr(drawn, "draw", lambda *_, **__: 1 / 0)
    cell = check(torch.tanh, torch.rand(3), exporter=TS)
    assert verdict(cell) == "pass"
    assert ["ZeroDivisionError" in star for star in cell.unchecked] == [True]


SUITE = """
    from tests.blind_spots import differs

    {marker}
    def test_it(onnx_compat):
        quick(onnx_compat, differs(lambda x: x + 0, lambda x: x.clamp(max=5e3)), (torch.rand(9),))
"""


@pytest.mark.parametrize(
    ("probe", "status"), [("past a limit 3", "gap"), ("on an edge", "gap"), ("zeros", "fail")]
)
def test_marker_for_a_probe_that_was_made_in_another_way(project, probe, status):
    project.tests(SUITE.format(marker=f"@pytest.mark.onnx_gap(probe={probe!r}, reason='known')"))
    assert project.run().cells["test_it", "ort"]["status"] == status


def test_baseline_with_a_probe_that_was_made_in_another_way(project):
    project.tests(SUITE.format(marker=""))
    project.run("--onnx-baseline=base.json", "--onnx-baseline-update")
    path = project.path / "base.json"
    assert '"past a limit"' in path.read_text()
    path.write_text(path.read_text().replace("past a limit", "near overflow"))
    cell = project.run("--onnx-baseline=base.json").cells["test_it", "ort"]
    assert (cell["status"], cell["warnings"]) == ("gap", [])

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.helpers import TS, both_exporters, graph, module, verdict

BATCH = ({0: "batch"},)


def probes(cell):
    """Those near the example."""
    return list(dict.fromkeys(output.probe for output in cell.outputs if not output.is_wide))


def spy(seen, function):
    """A model that records the inputs of its eager calls."""

    def forward(self, a, b):
        if not torch.jit.is_tracing() and not torch.compiler.is_exporting():
            seen.append((a, b))
        return function(a, b)

    return module(forward)


@pytest.mark.parametrize(
    ("exporter", "expected"), [("dynamo", "fail validate error"), (TS, "fail compare mismatch")]
)
def test_batch_baked_in_by_len(check, exporter, expected):
    model = module(lambda self, x: x.view(len(x), -1))
    cell = check(
        model, torch.randn(2, 2, 3), dynamic_shapes=({0: Dim("batch")},), exporter=exporter
    )
    assert verdict(cell) == expected
    assert "batch" in cell.message


def test_length_baked_into_attention(check):
    model = module(
        lambda self, x: self.attention(x, x, x, need_weights=False)[0],
        attention=nn.MultiheadAttention(8, 2),
    )
    cell = check(model, torch.randn(4, 2, 8), dynamic_shapes=({0: "length"},), exporter=TS)
    assert verdict(cell) == "fail run error"
    assert cell.operator == "Reshape"
    assert "on length=9 (x float32[9,2,8])" in cell.message


def test_branch_on_a_size(check):
    model = module(lambda self, x: x * 2 if x.shape[1] <= 6 else x * 3)
    cell = check(model, torch.randn(2, 4), dynamic_shapes=({1: Dim.DYNAMIC},))
    assert cell.faults[0].probe == "x.1=9"


def test_statistic_baked_in_is_found_and_replayed_from_the_seed(check):
    model, x = module(lambda self, x: x - x.mean().item()), torch.randn(9)
    cell = check(model, x, exporter=TS)
    assert cell.faults[0].probe == "redrawn"
    assert "into a constant at tests/probes/test_automatic.py" in cell.notes[0]
    assert check(model, x, exporter=TS).message == cell.message
    assert verdict(check(model, x, exporter=TS, auto_probes=False)) == "pass"


@pytest.mark.parametrize(
    ("use", "value"),
    [
        (lambda x, t: x / t.item(), torch.tensor(1.5)),
        (lambda x, t: x * 2 if t.item() > 500 else x * 3, torch.tensor(0.5)),
        (lambda x, t: x * 2 if t.any() else x * 3, torch.tensor([True, False])),
        (lambda x, t: x[: int(t)], torch.tensor([2])),
        (lambda x, t: x * t.shape[0] * sum(t.tolist()), torch.tensor([1, 2])),
    ],
)
def test_lost_input(check, use, value):
    cell = check(module(lambda self, x, t: use(x, t)), (torch.randn(4), value), exporter=TS)
    assert verdict(cell) == "fail validate error"
    assert cell.message.startswith("input 't' was lost")


@both_exporters
def test_input_that_only_gives_its_shape_is_not_lost(check, exporter):
    model = module(lambda self, x, like: x.expand(like.shape[0], 3) * 2)
    args = (torch.randn(1, 3), torch.randn(4))
    assert verdict(check(model, args, dynamic_shapes=(None, *BATCH), exporter=exporter)) == "pass"


def test_auto_axis_is_frozen_only_if_it_could_vary(check):
    shapes = ({0: Dim.AUTO, 1: Dim.AUTO},)
    healthy = check(nn.Linear(3, 2), torch.randn(4, 3), dynamic_shapes=shapes)
    assert verdict(healthy) == "pass"
    assert [note.split()[:4] for note in healthy.notes] == [["axis", "1", "of", "'input'"]]
    baked = check(module(lambda self, x: x / len(x)), torch.randn(4, 3), dynamic_shapes=shapes)
    assert [fault.probe for fault in baked.faults][:2] == ["x.0=1", "x.0=9"]
    fixed = graph("g (float[2,3] x) => (float[2,3] y) {y = Neg(x)}")
    frozen = check(
        lambda x: -x, torch.ones(2, 3), dynamic_shapes=({0: Dim.AUTO},), onnx_model=fixed
    )
    assert frozen.message.startswith("axis 0 of 'x' was declared dynamic, but is frozen")
    rigid = check(
        lambda x: -x.view(2, 3), torch.ones(2, 3), dynamic_shapes=shapes, onnx_model=fixed
    )
    assert verdict(rigid) == "pass"


def test_opset_that_the_exporter_ignores(check):
    cell = check(nn.LayerNorm(3), torch.randn(2, 3), opset=11)
    assert verdict(cell) == "fail validate error"
    assert "opset 11 was asked for, but the exporter wrote opset 18" in cell.message


@both_exporters
def test_ranges_and_derived_dimensions(check, exporter):
    seen, n = [], Dim("n", min=3, max=6)
    model = spy(seen, lambda a, b: torch.cat([a, a]) + b[1:])
    args = (torch.randn(4), torch.randn(9))
    cell = check(model, args, dynamic_shapes=({0: n}, {0: 2 * n + 1}), exporter=exporter)
    assert (verdict(cell), probes(cell)) == ("pass", ["example", "redrawn", "n=3", "n=6"])
    assert {(len(a), len(b)) for a, b in seen} == {(3, 7), (4, 9), (5, 11), (6, 13)}


def test_axes_that_the_export_found_related_move_together(check):
    seen = []
    model = spy(seen, lambda a, b: torch.cat([a, a]) + b)
    auto = {0: Dim.AUTO, 1: Dim.AUTO}
    cell = check(model, (torch.randn(2, 3), torch.randn(4, 3)), dynamic_shapes=(auto, auto))
    assert (verdict(cell), len(probes(cell)), cell.notes) == ("pass", 6, ())
    assert all(b.shape == (2 * len(a), a.shape[1]) for a, b in seen)


def test_axes_that_only_eager_knows_to_be_equal_move_together(check):
    model = module(lambda self, a, b: a + b)
    args = (torch.randn(3), torch.randn(3))
    cell = check(model, args, dynamic_shapes=({0: "m"}, {0: "n"}), exporter=TS)
    assert probes(cell) == ["example", "redrawn", "m=1,n=1", "m=7,n=7"]


def test_values_stay_in_their_domain(check):
    seen = []
    table = nn.Embedding(5, 1)
    model = spy(seen, lambda a, b: table(a[0]).squeeze(1).detach() * a[1] + b)
    ids, mask, real = (
        torch.tensor([4, 0, 2]),
        torch.tensor([0.0, -1e9, 0.0]),
        torch.tensor([3.0, 4, 5]),
    )
    args, n = ((ids, mask), real), {0: "n"}
    table.requires_grad_(False)
    assert verdict(check(model, args, dynamic_shapes=((n, n), n), exporter=TS)) == "pass"
    (ids, mask), real = next(call for call in seen if len(call[1]) == 7)
    assert set(ids.tolist()) <= set(range(5))
    assert set(mask.tolist()) <= {0, -1e9}
    assert len(set(real.tolist())) == 7
    assert 3 <= real.min() <= real.max() <= 5


def test_what_eager_rejects_is_dropped_and_noted(check):
    model = module(lambda self, x: x.reshape(2, 3))
    cell = check(model, torch.randn(6), dynamic_shapes=BATCH, exporter=TS)
    assert (verdict(cell), probes(cell)) == ("pass", ["example", "redrawn"])
    assert "axis 0 of 'x' (batch) was not probed" in cell.unchecked[0]


def test_probe_that_the_graph_cannot_take(check):
    cell = check(torch.tanh, torch.randn(2), probes=[(torch.randn(3),)], exporter=TS)
    assert verdict(cell) == "fail run error"
    assert "is float32[2], and cannot take float32[3]" in cell.message


@pytest.mark.parametrize("step", [torch.tensor(3), torch.tensor(0.5)])
def test_number_that_is_both_read_and_baked_in(check, step):
    cell = check(lambda x, t: (x + t) * t.item(), (torch.randn(3), step), exporter=TS)
    assert cell.faults[0].probe == "other t"


def test_two_random_numbers_are_not_taken_for_a_mask(check):
    cell = check(lambda scale: scale * scale[0].item(), torch.tensor([0.8, 0.3]), exporter=TS)
    assert verdict(cell) == "fail compare mismatch"
    assert cell.faults[0].probe == "redrawn"


@pytest.mark.parametrize("attempt", range(4))
def test_redrawn_mask_has_no_fully_masked_row(check, attempt):
    cell = check(
        lambda q, mask: nn.functional.scaled_dot_product_attention(q, q, q, mask),
        (torch.randn(1, 2, 4, 8), nn.Transformer.generate_square_subsequent_mask(4)),
        dynamic_shapes=({2: "t"}, {0: "t", 1: "t"}),
        exporter=TS,
    )
    assert (verdict(cell), probes(cell)) == ("pass", ["example", "redrawn", "t=1", "t=9"])


def test_dim_whose_range_cannot_be_read_is_not_guessed_at(check, monkeypatch):
    monkeypatch.setattr(Dim, "__repr__", object.__repr__)
    batch = Dim("batch", max=3)
    del batch.max
    cell = check(torch.tanh, torch.randn(2, 3), dynamic_shapes=({0: batch},), exporter=TS)
    assert (verdict(cell), {p for p in probes(cell) if "batch" in p}) == ("pass", set())
    assert "hides the range of its Dim" in cell.unchecked[0]

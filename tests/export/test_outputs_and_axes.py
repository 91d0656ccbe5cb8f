"""`outputs=` and `dynamic_axes=`, and containers that check what is put into them."""

import dataclasses

import onnx
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from tests.harness import open_resources
from tests.helpers import TS, both_exporters, module, verdict

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-1, 1, 12).reshape(3, 4)


def detector(self, x):
    """As ultralytics' models do, it returns what only training needs beside its result."""
    features = [x.relu(), x.tanh()[:, :2]]
    return x.sum(1), {"scores": x.sigmoid()[:, :3], "features": features}


def keeping(pick, **options):
    def export(model, args, kwargs, target):
        kept = module(lambda self, x: pick(model(x)))
        torch.onnx.export(kept, args, target, dynamo=False, **options)

    return export


def test_state_that_is_not_picked_cannot_be_carried(check):
    model = module(lambda self, x, state: (x + state, state / 2))
    cell = check(model, (X, X + 1), outputs=["output_0"], carry={"state": "output_1"})
    assert cell.message.endswith("Only what outputs= names can be carried")


def test_failure_suggests_the_outputs_that_fit(check):
    exporter = keeping(lambda out: (out[1]["scores"], out[0]))
    cell = check(module(detector), (X,), exporter=exporter)
    assert verdict(cell) == "fail validate error"
    assert cell.faults[0].hint.startswith('outputs=["output_1_scores", "output_0"] fits')
    cell = check(module(detector), (X,), exporter=exporter, outputs=["output_1_scores", "output_0"])
    assert (verdict(cell), cell.unchecked) == ("pass", ())


@pytest.mark.parametrize("features", ["output_1_features", "*features*"])
def test_container_or_pattern_stands_for_several(check, features):
    exporter = keeping(lambda out: (*out[1]["features"], out[0]))
    cell = check(module(detector), (X,), exporter=exporter, outputs=[features, "output_0"])
    assert verdict(cell) == "pass"
    assert len({output.name for output in cell.outputs}) == 3


def test_order_decides_and_not_a_numbered_name(check):
    model = module(lambda self, x: (x.relu(), x.tanh(), x.exp()))
    exporter = keeping(lambda out: out[1::-1], output_names=["output_0", "output_1"])
    right = check(model, (X,), exporter=exporter, outputs=["output_1", "output_0"])
    wrong = check(model, (X,), exporter=exporter, outputs=["output_0", "output_1"])
    assert (verdict(right), verdict(wrong)) == ("pass", "fail compare mismatch")


@both_exporters
def test_our_export_has_only_the_picked_outputs(check, exporter):
    model = module(lambda self, x: {"a": x.relu(), "log": object(), "b": x.tanh()})
    seen = []

    def postprocess(outputs, inputs):
        seen.append(outputs["log"])
        return outputs["a"] - outputs["b"]

    cell = check(model, (X,), exporter=exporter, outputs=["b", "a"], postprocess=postprocess)
    assert (verdict(cell), set(seen)) == ("pass", {None})


def test_input_that_only_a_dropped_output_reads_is_not_lost(check):
    model = module(lambda self, x, labels: {"logits": x * 2, "loss": (x - labels).sum()})
    assert verdict(check(model, (X, X + 1), exporter=TS, outputs=["logits"])) == "pass"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"outputs": ["output_1_score"]}, "did you mean 'output_1_scores'?"),
        ({"outputs": []}, "outputs must be a list of names"),
        ({"outputs": [0]}, "outputs must be a list of names"),
        ({"dynamic_axes": {"y": [0]}}, "dynamic_axes: unknown name 'y'"),
        ({"dynamic_axes": {"x": [2]}}, "names axis 2, but it has 2 dimensions"),
        ({"dynamic_axes": [0]}, "dynamic_axes must be like"),
        ({"dynamic_axes": {}, "dynamic_shapes": ({0: "n"},)}, "give one of them"),
    ],
)
def test_mistakes(check, options, words):
    cell = check(module(detector), (X,), exporter=TS, **options)
    assert verdict(cell) == "fail reference error"
    assert words in cell.message


@both_exporters
@pytest.mark.parametrize("axes", [{0: "batch"}, [0]])
def test_dynamic_axes_go_by_the_graphs_names(check, exporter, axes):
    names = {"input_names": ["image"], "output_names": ["y"]}
    options = {"export_options": names, "dynamic_axes": {"image": axes, "y": axes}}
    cell = check(nn.Linear(4, 2), (X,), exporter=exporter, **options)
    assert (verdict(cell), cell.unchecked) == ("pass", ())
    assert len({output.elements for output in cell.outputs}) > 1


def test_dynamic_axes_hold_the_users_own_graph_to_its_word(check):
    fixed = keeping(lambda out: out, input_names=["image"])
    cell = check(nn.ReLU(), (X,), exporter=fixed, dynamic_axes={"image": {0: "batch"}})
    assert "(batch) was declared dynamic, but is frozen" in cell.message


def test_input_is_not_bound_by_position_to_another_parameter(check, tmp_path):
    model = module(lambda self, ids, mask=None, types=None: ids + mask)
    names = {"input_names": ["ids", "types"], "dynamo": False}
    torch.onnx.export(model, (X, X + 1), tmp_path / "other.onnx", **names)
    cell = check(model, {"ids": X, "mask": X + 1}, onnx_model=onnx.load(tmp_path / "other.onnx"))
    assert "the graph takes 'types' float32[3,4], which the example does not give" in cell.message


@dataclasses.dataclass
class Boxes:
    corners: torch.Tensor
    scores: torch.Tensor

    def __post_init__(self):
        assert self.corners.shape[-1] == 4
        self.count = self.scores.shape[0]


torch.export.register_dataclass(Boxes)


@both_exporters
@pytest.mark.parametrize("axes", [None, {"boxes_corners": {0: "n"}, "boxes_scores": {0: "n"}}])
def test_dataclass_that_reads_its_tensors(check, exporter, axes):
    model = module(lambda self, boxes: Boxes(boxes.corners * 2, boxes.scores / boxes.count))
    cell = check(model, (Boxes(X, X[:, 0]),), exporter=exporter, dynamic_axes=axes)
    assert verdict(cell) == "pass"


def test_one_field_of_such_a_dataclass_can_be_picked(check):
    model = module(lambda self, x: Boxes(x * 2, x.sum(1)))
    cell = check(model, (X,), exporter=TS, outputs=["scores"], postprocess=lambda o, _: o.scores)
    assert verdict(cell) == "pass"


@both_exporters
@pytest.mark.parametrize("axes", [None, {"packed_data": {1: "features"}}])
def test_packed_sequence(check, exporter, axes):
    model = module(lambda self, packed: PackedSequence(packed.data.tanh(), packed.batch_sizes + 0))
    packed = pack_padded_sequence(torch.randn(4, 2, 3), [4, 2])
    assert verdict(check(model, (packed,), exporter=exporter, dynamic_axes=axes)) == "pass"


def test_remedy_replaces_dynamic_axes(check):
    model = module(lambda self, x: x / len(x) if len(x) < 4 else x)
    with open_resources(diagnose_seconds=600) as resources:
        cell = check(model, (X,), exporter=TS, dynamic_axes={"x": {0: "n"}}, resources=resources)
    changes = [remedy.change for remedy in cell.remedies if remedy.works]
    assert any("dynamic_shapes=" in text and "dynamic_axes=None" in text for text in changes)

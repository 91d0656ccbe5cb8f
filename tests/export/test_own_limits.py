"""What torch assumed about sizes is probed, whichever way the graph arrives."""

import pytest
import torch

from tests.helpers import module, verdict

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-1, 1, 8)


def chunked(_, scale, x):
    return torch.cat([chunk.tanh() for chunk in torch.split(x, 700)]) * scale


def exported(model, args, target=None):
    shapes = (None, {0: torch.export.Dim.AUTO})
    return torch.onnx.export(model, args, target, input_names=["a", "b"], dynamic_shapes=shapes)


def only_writes(model, args, kwargs, target):
    exported(model, args, target)


@pytest.mark.parametrize("way", ["function", "program", "file"])
def test_limit_of_the_exporter_is_probed(check, tmp_path, way):
    model = module(chunked)
    args, given = (torch.ones(1), X), {"exporter": only_writes}
    if way != "function":
        program = exported(model.eval(), args, tmp_path / "m.onnx")
        given = {"onnx_model": program if way == "program" else tmp_path / "m.onnx"}
    cell = check(model, args, **given)
    assert verdict(cell) == "fail compare mismatch"
    assert "past the 700 that the exporter limited it to" in cell.message


def test_file_whose_limits_cannot_be_found_has_a_star(check, tmp_path):
    torch.onnx.export(torch.nn.Tanh(), (X,), tmp_path / "m.onnx", dynamic_shapes=({0: "n"},))
    cell = check(lambda x: torch.tensor(x.numpy()).tanh(), X, onnx_model=tmp_path / "m.onnx")
    assert verdict(cell) == "pass"
    assert any("limits that the exporter put on sizes" in star for star in cell.unchecked)


def test_dynamic_axis_is_probed_beside_one_that_grows_with_the_steps(check):
    def both(model, args, kwargs, target):
        axes = {"x": {1: "batch"}, "past": {0: "past", 1: "batch"}}
        torch.onnx.export(model, args, target, input_names=[*axes], dynamic_axes=axes, dynamo=False)

    model = module(lambda self, x, past: torch.cat([past, x / int(x.shape[1])]))
    cell = check(model, (X[None], X.repeat(2, 1)), exporter=both, carry={"past": "output"}, steps=2)
    assert verdict(cell) == "fail compare mismatch"

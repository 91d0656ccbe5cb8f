"""A trigger is given only where it was seen to work."""

import pytest
import torch

from tests.diagnose.picky import WAYS
from tests.helpers import TS, graph, needs_rtx

pytestmark = pytest.mark.usefixtures("no_remedies")
DYNAMIC = {"exporter": TS, "dynamic_shapes": ({0: "n"},)}


@pytest.fixture(autouse=True)
def _no_artifacts(monkeypatch):
    monkeypatch.setattr("pytest_onnxcompat.diagnose.diagnosis._leave", lambda *_: None)


def mentions(cell, words):
    assert not any("broke off" in note for note in cell.diagnosis.notes)
    return any(words in note for note in cell.diagnosis.notes)


@pytest.mark.parametrize("way", WAYS)
def test_symbolic_sizes_are_the_trigger_only_if_fixed_ones_work(check, way):
    cell = check(lambda x: x.sin().tanh(), torch.rand(3), backend=way, **DYNAMIC)
    assert cell.diagnosis.op_type == "Tanh"
    assert mentions(cell, "symbolic sizes") == (way == "works")


@needs_rtx
def test_zero_point_is_not_put_down_to_symbolic_sizes(check):
    quantized = graph("""g (float[n] x) => (float[n] y) <float s = {0.1}, int8 z = {3}> {
        [q] q = QuantizeLinear(x, s, z) [d] y = DequantizeLinear(q, s, z)
    }""")
    cell = check(
        lambda x: (x * 10).round() / 10, torch.rand(3), onnx_model=quantized, backend="trt"
    )
    assert cell.diagnosis.op_type == "QuantizeLinear"
    assert not mentions(cell, "symbolic sizes")


@pytest.mark.parametrize("transform", [None, "fp16"])
def test_no_operator_is_named_for_a_fault_that_needs_an_earlier_run(check, transform):
    options = {"exporter": TS, "transform": transform, "probes": [(torch.rand(3),)]}
    cell = check(torch.sin, torch.rand(3), backend="stale", auto_probes=False, **options)
    assert (cell.diagnosis.blame, cell.diagnosis.op_type) == ("backend", None)
    assert mentions(cell, "the fault depends on earlier runs, or on chance")


def test_place_is_found_even_if_the_blame_is_not(check, resources, monkeypatch):
    monkeypatch.setattr(resources.pool, "others", lambda _: ([resources.pool.workers["pair"]], []))
    cell = check(lambda x: x.sin().tanh().cos(), torch.rand(3), exporter=TS, backend="is wrong")
    assert (cell.diagnosis.blame, cell.diagnosis.op_type) == ("unknown", "Tanh")


def test_search_does_not_follow_another_failure(check):
    cell = check(lambda x: x.exp().cos().sin().tanh(), torch.rand(3), exporter=TS, backend="pair")
    assert mentions(cell, "the fault shows only with these nodes together: Sin + Tanh")

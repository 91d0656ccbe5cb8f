import torch
from torch import nn

from pytest_onnxcompat.model.eager.state import ModelState


def test_a_series_puts_back_counted_writes_at_once_and_all_others_at_its_end():
    layer = nn.Linear(200, 200)
    before, state = layer.weight.detach().clone(), ModelState(layer)
    with state.in_a_series(), torch.no_grad():
        layer.weight.add_(1)
        state.restore()
        assert torch.equal(layer.weight, before)
    with state.in_a_series():
        layer.weight.data.add_(1)
    assert torch.equal(layer.weight, before)

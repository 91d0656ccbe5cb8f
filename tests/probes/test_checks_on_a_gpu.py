"""Whole checks of models on a fake GPU."""

import pytest
import torch
from torch import nn

from tests.fake_gpu import fake_gpu
from tests.helpers import TS, module, verdict


def pixels():
    model = module(lambda s, x: s.table((x * 255).long()), table=nn.Embedding(256, 2))
    return {"model": model.cuda(), "args": torch.rand(2, 4).cuda()}


def positions():
    def forward(self, ids):
        return self.words(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))

    model = module(forward, words=nn.Embedding(50, 2), places=nn.Embedding(8, 2))
    ids = torch.tensor([[3, 40, 7, 9]]).cuda()
    return {"model": model.cuda(), "args": ids, "dynamic_shapes": ({1: "time"},)}


def recurrence():
    model = module(lambda s, x, h: s.cell(x, h), cell=nn.GRUCell(2, 2))
    args = torch.rand(1, 2).cuda(), torch.zeros(1, 2).cuda()
    return {"model": model.cuda(), "args": args, "carry": {"h": "output"}, "redraw_weights": True}


@pytest.mark.parametrize("is_default", [False, True])
@pytest.mark.parametrize("arguments", [pixels, positions, recurrence])
def test_a_whole_check_leaves_the_gpu_usable(check, arguments, is_default):
    with fake_gpu(is_default) as gpu:
        cell = check(**arguments(), exporter=TS)
    assert (gpu.failed_kernels, gpu.mistakes) == ([], [])
    assert (verdict(cell), cell.unchecked) == ("pass", ())
    assert len({output.probe for output in cell.outputs}) > 3


def test_integers_on_a_gpu_get_doubtful_probes(check):
    def halved(i):
        return i.div(2, rounding_mode="trunc" if torch.jit.is_tracing() else "floor")

    with fake_gpu():
        cell = check(halved, torch.tensor([3, 40, 7, 9]).cuda(), exporter=TS)
    assert {goal.goal: goal.state for goal in cell.goals}["negative values in 'i'"] == "met"
    assert cell.is_starred

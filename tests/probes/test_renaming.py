"""What an argument is called changes neither the verdict nor the probes."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_onnxcompat.model.reference import Reference
from pytest_onnxcompat.model.request import Request
from tests.blind_spots import differs
from tests.helpers import TS, module, verdict

NAMES = ("image", "masked_image", "pos_tags", "attention_mask")


def running_peak(self, x, it):
    self.peak = torch.maximum(self.peak, it.abs().max())
    return x * it / self.peak


def tagger(self, x, it):
    return self.cell(self.table(it)[:, 0], x)


def counting(self, x, it):
    return x * differs(lambda i: i, lambda i: i.clamp(max=9))(it) + 1


def mean_over_padding(self, x, it):
    return differs(lambda: (x * it).sum(1) / it.sum(1), lambda: (x * it).mean(1))()


def biased_attention(self, x, it):
    return F.scaled_dot_product_attention(x, x, x, it)


def dummy_of_zeros(self, x, it):
    return self.cell(x, it)


STEPS = {"carry": {"x": "output"}}
# Each with the argument, further keywords, its verdict, and a probe that it must get.
CASES = {
    running_peak: (torch.rand(2, 4), {}, "fail validate error", None),
    tagger: (torch.tensor([[3], [1]]), STEPS, "pass", "step=16"),
    counting: (torch.tensor(0), STEPS, "fail compare mismatch", "step=10"),
    mean_over_padding: (torch.ones(2, 4), {}, "fail compare mismatch", "padded on the left"),
    biased_attention: (torch.zeros(1, 2), {}, "pass", "padded on the right"),
    dummy_of_zeros: (torch.zeros(2, 4), {}, "pass", "whole range"),
}


@pytest.mark.parametrize("body", CASES, ids=lambda body: body.__name__)
def test_renaming_changes_nothing(check, body):
    argument, options, expected, probe = CASES[body]
    found = set()
    for name in NAMES:
        torch.manual_seed(0)
        forward = eval(f"lambda self, x, {name}: body(self, x, {name})", {"body": body})
        model = module(forward, cell=nn.GRUCell(4, 4), table=nn.Embedding(5, 4))
        model.register_buffer("peak", torch.tensor(5.0))
        cell = check(model, (torch.rand(2, 4), argument), exporter=TS, **options)
        probes = tuple(output.probe.replace(name, "it") for output in cell.outputs)
        found.add((verdict(cell), len(cell.unchecked), probes))
    [(word, _, probes)] = found
    assert word == expected
    assert probe is None or probe in probes


def test_left_padding_is_left_out_under_any_name():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_layer=1, n_embd=4, n_head=1)
    args = torch.ones(2, 3, dtype=torch.int64), torch.tensor([[0, 1, 1], [1, 1, 1]])
    for name in ("attention_mask", "keep"):
        forward = eval(f"lambda self, ids, {name}: self.net(ids, attention_mask={name})")
        model = module(forward, net=transformers.GPT2LMHeadModel(config))
        example = Reference(Request(model, args, None, None, None), seed=0).example
        assert example.undecided["logits"][..., 0].tolist() == (args[1] == 0).tolist()

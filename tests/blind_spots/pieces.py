"""Faults that lie behind weights, or that nothing in eager torch points to."""

import logging
import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from tests.blind_spots.tables import DYNAMO, FAULTY, HEALTHY, STARRED, differs, listed, ones
from tests.helpers import module


def between_layers(function, width=6):
    first = nn.Linear(8, width)
    last = nn.Linear(function(first(torch.ones(1, 2, 8))).shape[-1], 2)
    return module(lambda s, x: s.last(function(s.first(x))), first=first, last=last)


def shares(x):
    active = x.relu()
    return active / (active.sum(-1, keepdim=True) + 1e-8)


@listed(FAULTY, "got nan")
def epsilon_that_the_optimiser_deletes():
    # So many units are never all off by chance.
    model = module(lambda s, x: shares(s.first(x)), first=nn.Linear(64, 24))
    return model, torch.rand(2, 64), DYNAMO


@listed(FAULTY, "near overflow")
def overflow_behind_a_layer():
    model = between_layers(lambda x: torch.logaddexp(*x.chunk(2, -1)), 16)
    return model, torch.rand(6, 8), DYNAMO


@listed(FAULTY, "past a limit")
def epsilon_after_a_shape_that_depends_on_values():
    def forward(self, x):
        hidden = self.first(x)
        return (hidden > 0.2).nonzero(), shares(hidden)

    return module(forward, first=nn.Linear(64, 24)), torch.rand(2, 64), DYNAMO


@listed(FAULTY, "near overflow")
def overflow_after_a_number_that_is_logged():
    softplus = differs(F.softplus, lambda x: (1 + x.exp()).log())

    def logged(x):
        logging.getLogger(__name__).debug("%f", x.max().item())
        return softplus(x)

    return between_layers(logged), torch.randn(4, 8)


@listed(FAULTY, "past a limit")
def epsilon_of_a_large_images_total():
    def forward(self, x):
        active = self.first(x).relu()
        return active / (active.flatten(1).sum(1).view(-1, 1, 1, 1) + 1e-8) * 1e4

    first = nn.Conv2d(3, 16, 1)
    first.weight.data.abs_()
    return module(forward, first=first), torch.rand(2, 3, 64, 64), DYNAMO


@listed(FAULTY, "got nan")
def nan_behind_a_bounded_function():
    cleaned = differs(torch.nan_to_num, lambda x: x)
    model = between_layers(lambda x: cleaned(x.masked_fill(x < -3, -math.inf).softmax(-1)))
    return model, torch.randn(4, 8)


@listed(FAULTY, "wrong values")
def threshold_of_a_softplus_ignored():
    return between_layers(nn.Softplus(threshold=4)), torch.randn(2, 8) / 50


@listed(FAULTY, "past a limit")
def cap_that_three_rows_of_a_table_exceed():
    capped = differs(lambda x: x / x.norm(dim=-1, keepdim=True).clamp(min=1), lambda x: x)
    table = nn.Embedding(5000, 8)
    table.weight.data.mul_(0.1)[[1234, 3071, 4410]] *= 20
    model = module(lambda s, ids: s.last(capped(s.table(ids))), table=table, last=nn.Linear(8, 2))
    return model, torch.randint(1000, (2, 4))


@listed(FAULTY, "past a limit")
def clamp_that_only_the_graph_has():
    return between_layers(differs(lambda x: x, lambda x: x.clamp(max=5e3))), torch.rand(2, 8)


@listed(FAULTY, "on an edge")
def angle_of_a_negative_real_number():
    return torch.atan2, (torch.randn(2, 9), torch.randn(2, 9)), DYNAMO


@listed(FAULTY, "wrong values")
def tied_counts_go_to_the_last():
    last = differs(lambda x: x.argmax(-1), lambda x: 4 - x.flip(-1).argmax(-1))
    votes = torch.tensor([[1, 1, 1, 3], [0, 4, 4, 2]])
    return lambda votes: last((votes[..., None] == torch.arange(5)).float().sum(1)), votes


@listed(FAULTY, "past a limit of the graph's Less")
def only_the_first_places_are_filled():
    filled = differs(lambda x: x, lambda x: x * (torch.arange(x.shape[1]) < 3840)[:, None])
    return between_layers(filled), torch.randn(1, 256, 8), {"dynamic_shapes": ({1: "n"},)}


@listed(FAULTY, "past a limit of the graph's Slice")
def crop_behind_a_stride():
    cropped = differs(lambda x: x, lambda x: x[..., :1500])
    model = module(lambda s, x: cropped(s.conv(x)).sum(-1), conv=nn.Conv1d(1, 2, 5, stride=3))
    return model, torch.rand(1, 1, 20), {"dynamic_shapes": ({2: "n"},)}


@listed(FAULTY, "past a limit of the graph's Greater")
def window_that_only_the_graph_has():
    def windowed(x):
        at = torch.arange(x.shape[0])
        return x * (at > at[-1] - 2500)

    return differs(lambda x: x + 0, windowed), torch.rand(9), {"dynamic_shapes": ({0: "n"},)}


def hashed(bucket):
    model = module(lambda s, ids: s.table(bucket(ids)).mean(1), table=nn.Embedding(97, 8))
    return model, torch.randint(50_000, (4, 6))


@listed(STARRED, "for remainder at")
def ids_narrowed_to_int32():
    return hashed(differs(lambda ids: ids % 97, lambda ids: ids.int().long() % 97))


@listed(HEALTHY)
def hashed_ids():
    return *hashed(lambda ids: ids % 97), DYNAMO


@listed(STARRED, "no legal input that was tried gets there")
def epsilon_lost_where_no_input_gets():
    def norm(epsilon):
        return lambda x: x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()

    lost = differs(norm(1e-8), norm(0))
    model = module(lambda s, ids: lost(s.table(ids)), table=nn.Embedding(50, 16))
    return model, torch.randint(50, (2, 4))


@listed(STARRED, "for round at")
def half_in_a_table_is_not_left_to_rounding():
    rounded = differs(torch.round, lambda x: (x + 0.5).floor())
    model = module(lambda s, ids: rounded(s.table(ids) * 4), table=nn.Embedding(50, 4))
    return model, torch.randint(50, (2, 4))


@listed(STARRED, "on an empty row in 'mask'")
def mean_over_no_tokens():
    count = differs(lambda n: n.clamp(min=1e-9), lambda n: n)
    return lambda x, mask: (x * mask).sum(1) / count(mask.float().sum(1)), (
        torch.randn(2, 6),
        ones(2, 6),
    )


@listed(HEALTHY)
def mean_over_no_tokens_is_nan_in_torch_too():
    return lambda x, mask: (x * mask).sum(1) / mask.sum(1), (torch.randn(2, 6), ones(2, 6))


@listed(STARRED, "NumPy takes values from a tensor")
def offset_found_in_numpy():
    def trimmed(audio):
        return audio[int(np.argmax(np.abs(audio.detach().numpy()) > 1e-4)) :].square().mean()

    return trimmed, torch.rand(40) + 1, {"ranges": {"audio": (1, 2)}}


@listed(STARRED, "went only one way")
def equality_on_a_plain_float():
    return lambda x: x * 2 if float(x.sum()) == 1000.123 else x * 3, torch.rand(7)


@listed(STARRED, "Python takes a plain number")
def plain_number_that_is_tested_elsewhere():
    def is_special(number):
        return math.isclose(number, 1000.123)

    return lambda x: x * 2 if is_special(float(x.sum())) else x * 3, torch.rand(7)


@listed(HEALTHY)
def plain_number_that_is_only_asserted():
    def checked(x):
        if float(x.max()) > 1e3:
            raise ValueError("not an image")
        return x * 2

    return checked, torch.rand(7)


@listed(HEALTHY)
def phase_behind_a_layer():
    """The graph's atan2 is wrong at exactly 0, where rounding decides the side anyway."""

    def phase(x):
        angle = torch.atan2(*x.chunk(2, -1))
        return torch.cat([angle.cos(), angle.sin()], -1)

    return between_layers(phase), torch.randn(3, 8), DYNAMO


@listed(HEALTHY)
def activations_that_the_graph_fuses():
    fused = differs(lambda x: x.relu().clamp(max=6), F.relu6)
    return between_layers(fused), torch.randn(3, 8)


@listed(HEALTHY)
def overflow_that_a_norm_rules_out():
    norm = nn.LayerNorm(16, elementwise_affine=False)
    model = between_layers(lambda x: torch.logaddexp(*norm(x).chunk(2, -1)), 16)
    return model, torch.rand(6, 8), DYNAMO


@listed(HEALTHY)
def number_that_the_graph_computes():
    return lambda x: x.tanh() * x.max().item(), torch.rand(3, 5), DYNAMO


@listed(HEALTHY)
def inverse_of_a_permutation():
    def forward(self, tokens, order):
        return self.first(tokens).gather(1, order.argsort(1)[..., None].expand(-1, -1, 4))

    model = module(forward, first=nn.Linear(4, 4))
    return model, (torch.randn(2, 40, 4), torch.rand(2, 40).argsort(1))

"""Healthy, though a careless probe would be illegal input."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.blind_spots.branches import rescales_large_images
from tests.blind_spots.integers import mapped_into_a_table, packed, recommender
from tests.blind_spots.sizes import windowed
from tests.blind_spots.starred import Residual
from tests.blind_spots.state import cache_writer, running_maximum_above_the_example, stateful
from tests.blind_spots.tables import BT, HEALTHY, T, differs, ids, listed, ones
from tests.helpers import module


@listed(HEALTHY)
def bag_offsets():
    options = {"dynamic_shapes": ({0: "ids"}, {0: "bags"}), "exporter": "dynamo"}
    return nn.EmbeddingBag(50, 4, mode="mean"), (ids(7), T([0, 2, 5])), options


@listed(HEALTHY)
def permutation():
    def restored(x, order):
        return torch.zeros_like(x).index_copy(0, order, x.clamp(-1, 1))

    return restored, (torch.randn(5, 3), T([1, 0, 4, 2, 3])), {"dynamic_shapes": ({0: "n"},) * 2}


@listed(HEALTHY)
def distinct_slots():
    def placed(values, slots):
        return torch.zeros(2, 12).scatter(1, slots, values)

    return (
        placed,
        (torch.randn(2, 3), T([[7, 1, 4], [0, 9, 2]])),
        {"dynamic_shapes": ({1: "n"},) * 2},
    )


@listed(HEALTHY)
def sorted_edges():
    return lambda x, edges: torch.bucketize(x, edges), (torch.randn(40), T([-1.0, -0.2, 0.3, 1.1]))


@listed(HEALTHY)
def packed_sequences():
    return packed(as_list=False)


@listed(HEALTHY)
def returned_cache():
    return cache_writer(is_returned=True)


def _spanning(total):
    def masked(x, past, mask):
        keys = torch.cat([past, x])
        mask = F.pad(mask, (0, keys.shape[0] - mask.shape[0])) if len(mask) < len(keys) else mask
        return keys * mask[torch.arange(keys.shape[0])]

    shapes = ({0: "new"}, {0: "past"}, {0: total})
    return masked, (torch.randn(3), torch.randn(4), torch.rand(7)), {"dynamic_shapes": shapes}


@listed(HEALTHY)
def axis_named_as_a_sum():
    return _spanning("past+new")


@listed(HEALTHY)
def axis_that_is_a_sum_unsaid():
    return _spanning("total")


@listed(HEALTHY)
def causal_attention_with_padding():
    def attend(x, mask):
        seen = mask[:, None, None].bool() & torch.ones(6, 6, dtype=torch.bool).tril()
        fill = differs(lambda: -torch.inf, lambda: torch.finfo(torch.float32).min)()
        return F.scaled_dot_product_attention(x, x, x, torch.where(seen, 0.0, fill))

    return attend, (torch.randn(2, 2, 6, 4), ones(2, 6))


@listed(HEALTHY)
def attention_with_a_causal_mask():
    def forward(self, x, mask):
        return self.attention(x, x, x, attn_mask=mask)[0]

    model = module(forward, attention=nn.MultiheadAttention(8, 2, batch_first=True))
    return model, (torch.randn(2, 5, 8), nn.Transformer.generate_square_subsequent_mask(5))


@listed(HEALTHY)
def high_frequencies():
    return lambda x: (x[..., None] * 2.0 ** torch.arange(10)).sin(), torch.rand(4, 3)


@listed(HEALTHY)
def top_classes():
    model = module(
        lambda self, x: self.head(x.relu()).softmax(-1).topk(3), head=nn.Linear(8, 9, False)
    )
    return model, torch.randn(4, 8)


@listed(HEALTHY)
def label_map():
    model = module(lambda self, x: self.conv(x).argmax(1), conv=nn.Conv2d(3, 9, 3, padding=1))
    return model, torch.randn(1, 3, 96, 96)


@listed(HEALTHY)
def stacked_instance_norms():
    pair = [nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect"), nn.InstanceNorm2d(3)]
    return nn.Sequential(*pair * 3), torch.rand(1, 3, 9, 9)


@listed(HEALTHY)
def peaks_of_a_heat_map():
    def forward(self, x):
        heat = self.conv(x).sigmoid()
        return heat * (F.max_pool2d(heat, 3, 1, 1) == heat)

    return module(forward, conv=nn.Conv2d(2, 2, 3, padding=1)), torch.randn(1, 2, 8, 8)


@listed(HEALTHY)
def logarithm_of_a_sigmoid():
    return lambda x: x.sigmoid().log(), torch.randn(50)


@listed(HEALTHY)
def cast_to_pixels():
    return lambda x: (x * 255).to(torch.uint8), torch.rand(3, 5)


@listed(HEALTHY)
def assertion_and_warning():
    def checked(x):
        assert x.isfinite().all()
        if x.abs().max() > 1e30:
            print("that is large")
        return x * 2

    return checked, torch.randn(4)


@listed(HEALTHY)
def branch_that_the_graph_keeps():
    def gate(x):
        return torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x * 2, (x,))

    return module(lambda self, x: gate(x)), torch.rand(4), {"exporter": "dynamo"}


@listed(HEALTHY)
def branch_that_the_range_rules_out():
    return *rescales_large_images(), {"ranges": {"x": (0, 1)}}


@listed(HEALTHY)
def loop_that_zeros_would_never_leave():
    def doubled(x):
        scale = x.abs().max()
        while not torch.onnx.is_in_onnx_export() and scale < 1e-3:
            scale = scale * 2
        return x * 2

    return doubled, torch.randn(4)


@listed(HEALTHY)
def counter_and_lazy_constant():
    def forward(self, x):
        self.calls += 1
        self.last = x.detach()
        if self.ramp is None:
            self.ramp = torch.linspace(1, 2, 4)
        return x * self.ramp

    return stateful(forward, calls=0, ramp=None)


@listed(HEALTHY)
def input_scaled_in_place():
    return lambda x, y: x.div_(255).sin() + y, (torch.rand(2, 3), torch.rand(2, 3))


@listed(HEALTHY)
def trained_layer_scale():
    return Residual(0.05, is_wrong=False), torch.randn(4, 8)


def _decoder_step(past, new):
    def forward(self, tokens, keep, cache):
        query = self.table(tokens)
        keys = torch.cat([cache, query], 1)
        scores = (query @ keys.transpose(1, 2)).masked_fill(keep[:, None] == 0, -1e9)
        return scores.softmax(-1) @ keys, keys

    args = ids(2, new), ones(2, past + new), torch.randn(2, past, 4)
    axes = ({1: "new"} if new > 1 else None), {1: "total"}, {1: "past"}
    return module(forward, table=nn.Embedding(99, 4)), args, {"dynamic_shapes": axes}


@listed(HEALTHY)
def one_new_token_and_a_mask_by_another_name():
    return _decoder_step(past=5, new=1)


@listed(HEALTHY)
def first_step_with_an_empty_cache():
    return _decoder_step(past=0, new=4)


@listed(HEALTHY)
def columns_within_one_declared_range():
    options = {"ranges": {"row": (0, 499)}, "dynamic_shapes": ({0: "batch"},)}
    return recommender(lambda i: i), T([[0, 40, 3], [2, 7, 8], [1, 9, 1]]), options


@listed(HEALTHY)
def one_row_whose_mask_picks_the_ids():
    model = module(lambda s, i, keep: s.table(i.where(keep.bool(), 0)), table=nn.Embedding(99, 4))
    return model, (ids(1, 5), ones(1, 5)), {"dynamic_shapes": (BT, BT)}


@listed(HEALTHY)
def context_cropped_by_a_slice():
    return lambda x: x[:, -64:].cumsum(1), torch.randn(2, 6), {"dynamic_shapes": (BT,)}


@listed(HEALTHY)
def long_rows_sorted():
    return lambda x: x.sort(), torch.randn(2, 9000)


@listed(HEALTHY)
def suppression_of_overlapping_boxes():
    def suppressed(boxes, scores):
        boxes = boxes[scores.argsort(descending=True)]
        low, high = boxes[:, :2], boxes[:, 2:]
        sides = (high[:, None].minimum(high) - low[:, None].maximum(low)).clamp(min=0)
        covered = sides[..., 0] * sides[..., 1] / (high - low).prod(1)
        return boxes[covered.triu(1).amax(0) < 0.3]

    corners = torch.rand(20, 2) * 80
    boxes = torch.cat([corners, corners + 5 + torch.rand(20, 2) * 30], 1)
    return suppressed, (boxes, torch.rand(20)), {"dynamic_shapes": ({0: "boxes"},) * 2}


@listed(HEALTHY)
def edges_between_two_kinds_of_node():
    edges = torch.stack([torch.randint(4, (9,)), torch.randint(30, (9,))])
    args = torch.randn(4, 3), torch.randn(30, 3), edges
    options = {"dynamic_shapes": ({0: "users"}, {0: "items"}, {1: "edges"})}
    return lambda users, items, edges: (users[edges[0]] * items[edges[1]]).sum(1), args, options


@listed(HEALTHY)
def unknown_ids_mapped_to_one():
    return mapped_into_a_table(*[lambda i: i.where(i < 100, 1)] * 2)


@listed(HEALTHY)
def sliding_window():
    return windowed(lambda distance: distance >= 128)


@listed(HEALTHY)
def branch_that_only_zeros_take():
    return lambda x: x * 2 if x.any() else x, torch.randn(4)


@listed(HEALTHY)
def zeros_for_a_bias_and_a_class_token():
    linear, token = nn.Linear(4, 4), nn.Parameter(torch.zeros(1, 4))
    nn.init.zeros_(linear.bias)
    model = module(lambda s, x: s.linear(torch.cat([s.token, x])), linear=linear, token=token)
    return model, torch.randn(3, 4)


@listed(HEALTHY)
def recurrent_weights_that_one_step_never_needs():
    return module(lambda s, x: s.rnn(x)[0], rnn=nn.GRU(4, 4, bias=False)), torch.randn(1, 2, 4)


@listed(HEALTHY)
def running_maximum_that_the_range_rules_out():
    model, x, options = running_maximum_above_the_example()
    return model, x, {**options, "ranges": {"x": (-10, 10)}}


@listed(HEALTHY)
def sizes_that_a_stride_forbids():
    def forward(self, x):
        return x + F.interpolate(self.down(x), scale_factor=8)

    options = {"dynamic_shapes": ({2: "time"},)}
    return module(forward, down=nn.Conv1d(2, 2, 8, 8)), torch.randn(1, 2, 32), options


@listed(HEALTHY)
def quantiser():
    return lambda x: ((x / 0.02).round().clamp(-127, 127) * 0.02, (x * 7).floor()), torch.randn(40)


@listed(HEALTHY)
def ids_over_all_of_int64():
    return (
        lambda i: (i > 7).float() + i.float(),
        ids(2, 5),
        {"ranges": {"i": (-(2**63), 2**63 - 1)}},
    )

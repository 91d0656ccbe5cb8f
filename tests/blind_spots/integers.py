"""Faults that other integers and masks show."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.blind_spots.tables import DYNAMO, FAULTY, T, differs, ids, listed, ones
from tests.helpers import jit, module


@listed(FAULTY, "whole range")
def last_rows_of_the_table_cut():
    keep = differs(lambda i: i, lambda i: i.clamp(max=4998))
    return module(lambda s, i: s.table(keep(i)), table=nn.Embedding(5000, 4)), ids(2, 5)


@listed(FAULTY, "whole range")
def padding_id_not_masked():
    weight = differs(lambda i: (i != 0).float(), lambda i: (i >= 0).float())
    model = module(lambda s, i: s.table(i) * weight(i)[..., None], table=nn.Embedding(99, 4))
    return model, ids(2, 5)


@listed(FAULTY, "whole range")
def dummy_of_ones_for_ids():
    keep = differs(lambda i: i, lambda i: i % 256)
    return module(lambda s, i: s.table(keep(i)), table=nn.Embedding(300, 4)), ones(1, 6)


@listed(FAULTY, "whole range")
def ids_of_a_scripted_model():
    table = nn.Embedding(300, 4)
    scripted = jit("trace")(table, ids(1, 6))
    return module(lambda s, i: differs(scripted, lambda i: s.table(i % 256))(i), table=table), ids(
        1, 6
    )


@listed(FAULTY, "whole range")
def pixels_taken_as_signed():
    to_float = differs(lambda x: x.float(), lambda x: x.to(torch.int8).float())
    return lambda x: to_float(x) / 255, torch.randint(100, (1, 3, 4, 4), dtype=torch.uint8)


@listed(FAULTY, "padded on the left")
def last_token_by_count():
    def last(x, mask):
        return x[torch.arange(2), 5 - mask.flip(1).argmax(1)]

    by_count = differs(last, lambda x, mask: x[torch.arange(2), mask.sum(1) - 1])
    return lambda x, mask: by_count(x, mask), (torch.randn(2, 6, 3), ones(2, 6))


def _mean_that_ignores(mask):
    mean = differs(lambda x, m: (x * m).sum(1) / m.sum(1), lambda x, m: (x * m).mean(1))
    return lambda x, keep: mean(x, keep.float()), (torch.randn(2, 6), mask)


@listed(FAULTY, "padded on the right")
def mean_over_boolean_padding():
    return _mean_that_ignores(torch.ones(2, 6, dtype=torch.bool))


@listed(FAULTY, "on ")
def mean_over_float_padding():
    return _mean_that_ignores(torch.ones(2, 6))


@listed(FAULTY, "padded on the right")
def key_padding_skipped_when_empty():
    def forward(self, x, padding):
        return self.attention(x, x, x, padding if padding.any() else None)[0] * ~padding[..., None]

    model = module(forward, attention=nn.MultiheadAttention(8, 2, batch_first=True))
    return model, (torch.randn(2, 5, 8), torch.zeros(2, 5, dtype=torch.bool))


def packed(as_list):
    def forward(self, x, lengths):
        sequence = pack_padded_sequence(x, lengths.tolist() if as_list else lengths, True)
        return pad_packed_sequence(self.rnn(sequence)[0], True, total_length=6)[0].sum(1) / lengths

    return module(forward, rnn=nn.GRU(4, 3, batch_first=True)), (torch.randn(3, 6, 4), T([6, 4, 3]))


@listed(FAULTY, "whole range")
def lengths_as_a_list():
    return packed(as_list=True)


def _cut_table(prepare, example):
    keep = differs(lambda i: i, lambda i: i % 256)
    return module(lambda s, i: s.table(keep(prepare(i))), table=nn.Embedding(999, 4)), example


@listed(FAULTY, "whole range")
def ids_behind_a_start_token():
    return _cut_table(lambda i: F.pad(i, (1, 0), value=1), ids(2, 4))


@listed(FAULTY, "whole range")
def ids_padded_with_minus_one():
    return _cut_table(lambda i: i.clamp(min=0), T([[5, 9, 3, -1], [7, 7, -1, -1]]))


@listed(FAULTY, "whole range")
def labels_that_are_a_permutation_by_chance():
    return _cut_table(lambda i: i, T([1, 0]))


def recommender(keep):
    def forward(self, row):
        return self.country(row[:, 0]) * self.item(keep(row[:, 1])) + row[:, 2:]

    return module(forward, country=nn.Embedding(3, 4), item=nn.Embedding(500, 4))


@listed(FAULTY, "whole range")
def columns_with_tables_of_their_own():
    return recommender(differs(lambda i: i, lambda i: i % 256)), ones(1, 3)


@listed(FAULTY, "special values")
def wrong_special_token():
    is_image = differs(lambda i: i == 700, lambda i: i == 701)
    model = module(lambda s, i: s.table(i) * ~is_image(i)[..., None], table=nn.Embedding(5000, 4))
    return model, ids(2, 5)


@listed(FAULTY, "padded on the right")
def rows_share_a_length_and_the_example_has_one():
    length = differs(lambda mask: mask.sum(1), lambda mask: mask.sum(1).max())
    options = {"dynamic_shapes": ({0: "batch"},) * 2}
    return (
        lambda x, mask: (x * mask).sum(1) / length(mask),
        (torch.randn(1, 8), ones(1, 8)),
        options,
    )


def mapped_into_a_table(eager, exported):
    rows = differs(eager, exported)
    return module(lambda s, i: s.table(rows(i)), table=nn.Embedding(100, 4)), ids(2, 5)


@listed(FAULTY, "crosses 100")
def unknown_ids_clamped():
    return mapped_into_a_table(lambda i: i.where(i < 100, 1), lambda i: i.clamp(max=99))


@listed(FAULTY, "crosses 100")
def hashed_ids_clamped():
    return mapped_into_a_table(lambda i: i % 100, lambda i: i.clamp(max=99))


@listed(FAULTY, "whole range")
def ignored_label_counted():
    loss = differs(partial(F.cross_entropy, ignore_index=0), F.cross_entropy)
    return lambda x, labels: loss(x, labels), (torch.randn(4, 9), T([3, 5, 1, 3]))


@listed(FAULTY, "past a limit")
def late_positions_of_a_cache_lost():
    last = differs(lambda position: position, lambda position: position.clamp(max=255))
    return lambda cache, at: cache * (torch.arange(300) <= last(at)), (torch.randn(300), T(2))


def rotary():
    rates = 1e4 ** -torch.linspace(0, 0.75, 4)
    return lambda x, at: x * (at[:, None] * rates).cos(), (torch.randn(8, 4), torch.arange(8))


@listed(FAULTY, "high end")
def late_positions_in_float16():
    return *rotary(), {"ranges": {"at": (0, 8191)}, "transform": "fp16", **DYNAMO}


@listed(FAULTY, "whole range")
def ids_narrowed_to_int32():
    narrowed = differs(lambda i: i, lambda i: i.int().long())
    return lambda i: narrowed(i) + 0, ids(2, 5), {"ranges": {"i": (-(2**63), 2**63 - 1)}, **DYNAMO}

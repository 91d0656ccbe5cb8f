"""Faults that other sizes show."""

import math

import torch
from torch.export import Dim
from torch.nn import functional as F

from tests.blind_spots.tables import BT, DYNAMO, FAULTY, differs, listed
from tests.helpers import module


def _positions(self, x):
    n = x.shape[1]
    return x * (torch.arange(n).cos() if n > 200 else self.table[:n])


@listed(FAULTY, "past the 200 that the exporter limited it to")
def range_narrowed_by_dynamo():
    model = module(_positions, table=torch.arange(200).cos())
    return model, torch.randn(2, 8), {"dynamic_shapes": (BT,), "exporter": "dynamo"}


@listed(FAULTY, "time is 201, where the branch at")
def branch_on_a_distant_size():
    model = module(_positions, table=torch.arange(200).cos())
    return model, torch.randn(2, 8), {"dynamic_shapes": (BT,)}


@listed(FAULTY, "its declared maximum")
def positions_wrap_before_the_maximum():
    positions = differs(lambda p: p, lambda p: p % 256)
    shapes = ({0: Dim("time", max=300)},)
    return (
        lambda x: x + positions(torch.arange(x.shape[0])),
        torch.randn(5),
        {"dynamic_shapes": shapes},
    )


@listed(FAULTY, "on n=")
def padding_skipped_for_multiples():
    def padded(x):
        return F.pad(x, (0, 16 - x.shape[0] % 16)) if x.shape[0] % 16 else x * 1

    return padded, torch.randn(5), {"dynamic_shapes": ({0: "n"},)}


def _over_time(model):
    return model, torch.randn(2, 6), {"dynamic_shapes": ({1: "time"},)}


@listed(FAULTY, "time=65")
def context_cropped_by_a_branch():
    return _over_time(lambda x: (x[:, -64:] if x.shape[1] > 64 else x).cumsum(1))


@listed(FAULTY, "time=65")
def context_cropped_by_min():
    return _over_time(lambda x: x[:, : min(x.shape[1], 64)].cumsum(1))


@listed(FAULTY, "time=161")
def loop_over_chunks():
    def by_chunk(x):
        return torch.cat([x[..., i : i + 160].cumsum(1) for i in range(0, x.shape[1], 160)], 1)

    return _over_time(by_chunk)


@listed(FAULTY, "time=41")
def length_compared_with_an_attribute():
    return _over_time(module(lambda s, x: x * (2 if len(x.T) > s.most else 1), most=40))


@listed(FAULTY, "time=41")
def size_made_an_int():
    return _over_time(lambda x: x * (2 if int(x.shape[1]) > 40 else 1))


@listed(FAULTY, "height=41,width=41")
def branch_on_the_shorter_side():
    options = {"dynamic_shapes": ({1: "height", 2: "width"},)}
    return lambda x: x * (2 if min(x.shape[1:]) > 40 else 1), torch.randn(1, 8, 9), options


def windowed(exported):
    is_hidden = differs(lambda distance: distance >= 128, exported)

    def summed(x):
        places = torch.arange(x.shape[1])
        return x @ (~is_hidden(places[:, None] - places)).float()

    return _over_time(summed)


@listed(FAULTY, "past a limit at")
def sliding_window_lost():
    return windowed(lambda distance: distance >= 10**6)


@listed(FAULTY, "time=33")
def number_of_windows_baked_in():
    return _over_time(lambda x: x * math.ceil(x.shape[1] / 32))


@listed(FAULTY, "time=66")
def band_of_a_matrix_lost():
    band = differs(lambda ones: ones.triu(-64), lambda ones: ones)
    return _over_time(lambda x: x @ band(torch.ones(x.shape[1], x.shape[1])))


@listed(FAULTY, "time=256")
def end_of_a_position_table_cut():
    def forward(self, x):
        return x @ self.table(differs(lambda p: p, lambda p: p % 128)(torch.arange(x.shape[1])))

    return _over_time(module(forward, table=torch.nn.Embedding(256, 4)))


@listed(FAULTY, "height=32,width=32")
def branch_on_a_whole_shape():
    options = {"dynamic_shapes": ({1: "height", 2: "width"},)}
    return lambda x: x * (2 if x.shape[1:] == (32, 32) else 1), torch.randn(1, 8, 9), options


@listed(FAULTY, "remainder at")
def window_padding_skipped_behind_a_stride():
    def forward(self, image):
        x = self.patches(image)
        width = x.shape[3]
        x = F.pad(x, (0, 7 - width % 7)) if width % 7 else x
        return x.unflatten(3, (-1, 7)).softmax(-1)

    model = module(forward, patches=torch.nn.Conv2d(3, 2, 4, 4))
    # The widths 28, 57 and 4 * 7 that are tried first all need no padding.
    shapes = ({3: Dim("width", min=28)},)
    return model, torch.rand(1, 3, 8, 28), {"dynamic_shapes": shapes}


@listed(FAULTY, "one of many sizes")
def shift_longer_than_the_series():
    return lambda x: x - x.roll(24, 1), torch.randn(2, 96), {"dynamic_shapes": ({1: "time"},)}


@listed(FAULTY, "one of many sizes")
def count_of_frames_off_by_one():
    frames = differs(lambda n: (n + 8) // 9, lambda n: n // 9 + 1)
    options = {"dynamic_shapes": ({1: "time"},), **DYNAMO}
    return lambda x: x / (9 * frames(x.shape[1])), torch.randn(2, 20), options


@listed(FAULTY, "the end of its table")
def sliced_table_cut():
    table = torch.randn(300)
    rows = differs(lambda n: table[:n], lambda n: table[torch.arange(n).clamp(max=298)])
    return *_over_time(lambda x: x + rows(x.shape[1]))[:2], {"dynamic_shapes": (BT,), **DYNAMO}


@listed(FAULTY, "the end of its table")
def table_of_counted_positions_cut():
    def forward(self, tokens):
        positions = (tokens != 1).long().cumsum(1) + 1
        last = differs(lambda p: p, lambda p: p.clamp(max=128))(positions)
        return self.words(tokens) + self.places(last)

    model = module(forward, words=torch.nn.Embedding(50, 4), places=torch.nn.Embedding(130, 4))
    return model, torch.randint(3, 50, (2, 6)), {"dynamic_shapes": (BT,)}


@listed(FAULTY, "time is 2400, its declared maximum")
def maximum_that_needs_a_small_batch():
    positions = differs(lambda p: p, lambda p: p.clamp(max=2048))

    def attended(x):
        return (x @ x.transpose(1, 2)).mean(-1) + positions(torch.arange(x.shape[1]))

    shapes = ({0: Dim("batch"), 1: Dim("time", max=2400)},)
    return attended, torch.rand(64, 5, 2), {"dynamic_shapes": shapes}


@listed(FAULTY, "a large size")
def logarithm_of_a_length_baked_in():
    return _over_time(lambda x: x * max(8, int(x.shape[1]).bit_length()))


@listed(FAULTY, "against the exporter's guard")
def branch_that_only_the_exporter_sees():
    def scaled(x):
        return x * (3 if abs(x.shape[1] - 3000) < 5 else 2)

    return *_over_time(scaled)[:2], {"dynamic_shapes": (BT,), **DYNAMO}


@listed(FAULTY, "where the branch at")
def branch_on_a_size_behind_a_stride():
    def forward(self, x):
        frames = self.frames(x)
        return frames * (2 if frames.shape[2] > 300 else 1)

    model = module(forward, frames=torch.nn.Conv1d(1, 1, 16, 16))
    return model, torch.rand(1, 1, 40), {"dynamic_shapes": ({2: "time"},)}


@listed(FAULTY, "time=3001")
def branch_on_a_size_inside_another():
    return _over_time(lambda x: x * (2 if x.shape[1] > 100 and x.shape[1] > 3000 else 1))


def _first_part(parts):
    """Stands for a graph that has kept the one part which the example has."""
    return differs(lambda x: torch.cat([p.tanh() for p in parts(x)]), lambda x: x[:16000].tanh())


@listed(FAULTY, "past a limit")
def split_by_a_function():
    model = _first_part(lambda x: torch.split(x, split_size_or_sections=16000))
    return model, torch.rand(50), {"dynamic_shapes": ({0: "n"},)}


@listed(FAULTY, "past a limit")
def split_at_an_index():
    model = _first_part(lambda x: torch.tensor_split(x, [16000]))
    return model, torch.rand(50), {"dynamic_shapes": ({0: "n"},)}

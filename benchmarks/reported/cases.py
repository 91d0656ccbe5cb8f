"""Faulty and healthy PyTorch-to-ONNX conversions. The cases are model-written and model-labelled.

A faulty graph agrees with eager torch on "args" and is clearly wrong, or raises, on "witness".
A docstring names the public report that suggested the case, which need not be a reproduction of
it. A fault is the toolchain's own unless the case has an "edit" or asks is_in_onnx_export().
Seed torch before calling a case. Running this file validates every case on seeds 0 and 1.
"""

import io
import logging
import sys
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper
from torch import nn, rand, randint, randn, tensor
from torch.nn import Conv1d, Conv2d, Embedding, Linear

FAULTY, HEALTHY = {}, {}
TS = "torchscript"
BATCH, TIME, IMAGE = {0: "batch"}, {1: "time"}, {2: "height", 3: "width"}


def faulty(build):
    FAULTY[build.__name__] = build
    return build


def healthy(build):
    HEALTHY[build.__name__] = build
    return build


class Net1(nn.Module):
    """Named layers and buffers, run by step(self, *inputs)."""

    def __init__(self, step, parts):
        super().__init__()
        self.step = step
        for name, part in parts.items():
            (self.register_buffer if torch.is_tensor(part) else self.add_module)(name, part)

    def forward(self, x):
        return self.step(self, x)


class Net2(Net1):
    def forward(self, x, y):
        return self.step(self, x, y)


def make(step, parts, args, witness=None, dims=None, exporter=None, edit=None):
    model = (Net1, Net2)[len(args) - 1](step, parts).eval()
    extra = {"witness": witness, "dynamic_shapes": dims, "exporter": exporter, "edit": edit}
    return {"model": model, "args": args} | {k: v for k, v in extra.items() if v is not None}


def dense(width=8, bias=True):
    return {"a": Linear(width, 8, bias=bias), "b": Linear(8, 4)}


def convs():
    return {"a": Conv2d(3, 4, 3, padding=1), "b": Conv2d(4, 2, 1)}


def lookup(rows):
    return {"a": Embedding(rows, 8), "b": Linear(8, 4)}


def attention():
    return {"a": Linear(8, 24), "b": Linear(8, 4)}


def attend(m, x, keep=None):
    q, k, v = m.a(x).chunk(3, -1)
    scores = q @ k.transpose(-1, -2) / 8**0.5
    if keep is not None:
        scores = scores.masked_fill(~keep, -1e9)
    return m.b(scores.softmax(-1) @ v)


def prefix(lengths, size):
    return torch.arange(size) < tensor(lengths)[:, None]


def find(proto, op):
    return next(node for node in proto.graph.node if node.op_type == op)


def set_attribute(op, name, value):
    def edit(proto):
        node = find(proto, op)
        kept = [a for a in node.attribute if a.name != name]
        del node.attribute[:]
        node.attribute.extend([*kept, helper.make_attribute(name, value)])
        del proto.graph.value_info[:]

    return edit


def constant(proto, name, value):
    proto.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return name


def replace(proto, old, *new):
    nodes = [n for node in proto.graph.node for n in (new if node == old else [node])]
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)


# Faulty: values


@faulty
def phase_of_silence():
    """atan2(0, 0) is NaN, so a silent frame spoils the output. pytorch/pytorch#162570"""

    def step(m, x):
        real, imag = m.a(x).chunk(2, 1)
        return m.b(torch.atan2(imag, real))

    parts = {"a": Conv1d(1, 8, 8, stride=4, bias=False), "b": Conv1d(4, 2, 1)}
    return make(step, parts, (randn(1, 1, 64),), (F.pad(randn(1, 1, 48), (0, 16)),), exporter=TS)


@faulty
def softmax_without_shift():
    """Softmax is spelt as exp over sum and overflows on sharp logits. pytorch/pytorch#34585"""

    def step(m, x):
        return m.b((m.a(x) / 0.07).softmax(-1))

    def edit(proto):
        node = find(proto, "Softmax")
        replace(
            proto,
            node,
            helper.make_node("Exp", node.input, ["raised"]),
            helper.make_node("ReduceSum", ["raised", constant(proto, "last", [-1])], ["total"]),
            helper.make_node("Div", ["raised", "total"], node.output),
        )

    return make(step, dense(), (randn(4, 8),), (randn(4, 8) * 15,), edit=edit)


@faulty
def epsilon_optimised_away():
    """The optimiser takes + 1e-10 for + 0, so the log power of silence is -inf. Report: none."""

    def step(m, x):
        return m.b(torch.log(m.a(x).square() + 1e-10))

    def frames():
        return rand(2, 6, 8) + 0.5

    parts = dense(bias=False)
    nn.init.uniform_(parts["a"].weight, 0, 0.5)
    return make(step, parts, (frames(),), (frames() * prefix([6, 4], 6)[..., None],))


@faulty
def norm_squares_saturate():
    """The squares in an RMS norm are held to the half-precision range. NVIDIA/TensorRT#2564"""

    def step(m, x):
        h = m.a(x)
        squares = h.square()
        if torch.onnx.is_in_onnx_export():
            squares = squares.clamp(max=65504.0)
        return m.b(h * torch.rsqrt(squares.mean(-1, keepdim=True) + 1e-6))

    outlier = randn(2, 5, 8)
    outlier[:, 0, 3] = 3000
    return make(step, dense(), (randn(2, 5, 8),), (outlier,))


@faulty
def logaddexp_underflows():
    """logaddexp becomes log(exp + exp): -inf for very unlikely points. Report: none."""

    def step(m, x):
        first, second = (-0.5 * m.a(x).square()).chunk(2, -1)
        return m.b(torch.logaddexp(first.sum(-1), second.sum(-1)))

    return make(step, dense(), (randn(2, 8, 8),), (randn(2, 8, 8) * 12,))


@faulty
def expm1_loses_small_steps():
    """expm1 becomes exp - 1, which ruins a state-space gain at tiny time steps. Report: none."""

    def step(m, x, dt):
        rate = -F.softplus(m.a(x)) * (dt + 1e-8)
        return m.b(x * torch.expm1(rate) / rate)

    x = randn(4, 8)
    return make(step, dense(), (x, rand(4, 1) + 0.5), (x, torch.full((4, 1), 1e-7)))


@faulty
def distance_by_matmul():
    """Exact distances are expanded into products that cancel far from the origin.
    pytorch/pytorch#144213"""

    def step(m, x, y):
        p, q = m.a(x), m.a(y)
        if torch.onnx.is_in_onnx_export():
            squared = p.square().sum(1)[:, None] + q.square().sum(1) - 2 * p @ q.T
            return m.b(squared.clamp(min=0).sqrt())
        return m.b(torch.cdist(p, q, compute_mode="donot_use_mm_for_euclid_dist"))

    x, y = randn(5, 8), randn(8, 8)
    return make(step, dense(), (x, y), (x + 2000, y + 2000))


@faulty
def small_boxes_grow():
    """Regions are forced to be at least one cell wide when sampled. pytorch/vision#3355"""

    def step(m, x, boxes):
        size = boxes[..., 2:].abs()
        if torch.onnx.is_in_onnx_export():
            size = size.clamp(min=1.0)
        points = boxes[:, :, None, :2] + size[:, :, None] * m.taps
        return m.b(F.grid_sample(m.a(x), points / 8 - 1, align_corners=False))

    parts = convs() | {"taps": tensor([[0.25, 0.25], [0.75, 0.25], [0.25, 0.75], [0.75, 0.75]])}
    x, boxes = randn(1, 3, 16, 16), rand(1, 3, 4) * 5 + 2
    return make(step, parts, (x, boxes), (x, boxes * tensor([1, 1, 0.1, 0.1])))


# Faulty: attributes and rewrites


@faulty
def zero_pad_folded_into_max_pool():
    """A zero Pad is folded into MaxPool, which then ignores it: wrong on all-negative borders.
    onnxsim/onnxsim#290"""

    def step(m, x):
        return m.b(F.max_pool2d(F.pad(m.a(x), (1, 1, 1, 1)), 3, 2))

    def edit(proto):
        pad = find(proto, "Pad")
        find(proto, "MaxPool").input[0] = pad.input[0]
        replace(proto, pad)
        set_attribute("MaxPool", "pads", [1, 1, 1, 1])(proto)

    parts = convs()
    nn.init.uniform_(parts["a"].weight, 0, 0.2)
    return make(step, parts, (rand(1, 3, 8, 8),), (rand(1, 3, 8, 8) - 0.8,), edit=edit)


@faulty
def activation_cap_dropped():
    """A ReLU6 is rewritten as a ReLU, as if later ranges made its cap needless.
    After the rewrite in microsoft/onnxruntime#10434, applied where it does not hold."""

    def step(m, x):
        return m.b(F.relu6(m.a(x)))

    def edit(proto):
        node = find(proto, "Clip")
        replace(proto, node, helper.make_node("Relu", node.input[:1], node.output))

    return make(step, convs(), (rand(1, 3, 8, 8),), (rand(1, 3, 8, 8) * 255,), edit=edit)


@faulty
def warp_border_mode_lost():
    """GridSample pads with zeros, not the border, once flow leaves the frame.
    llvm/torch-mlir#4186"""

    def step(m, x, flow):
        return m.b(F.grid_sample(m.a(x), m.grid + flow, padding_mode="border", align_corners=True))

    grid = F.affine_grid(torch.eye(2, 3)[None] * 0.75, [1, 3, 6, 6], align_corners=True)
    x, flow = randn(1, 3, 8, 8), (rand(1, 6, 6, 2) - 0.5) * 0.2
    edit = set_attribute("GridSample", "padding_mode", "zeros")
    return make(step, convs() | {"grid": grid}, (x, flow), (x, flow + 0.5), edit=edit)


@faulty
def ceil_mode_dropped():
    """MaxPool floors its size, losing the edge of odd images. vov-net/VoVNet-Detectron#3"""

    def step(m, x):
        return m.b(F.max_pool2d(m.a(x), 2, ceil_mode=True)).mean((2, 3))

    edit = set_attribute("MaxPool", "ceil_mode", 0)
    return make(step, convs(), (randn(1, 3, 8, 8),), (randn(1, 3, 7, 9),), (IMAGE,), edit=edit)


@faulty
def vote_ties_go_last():
    """ArgMax takes the last of tied vote counts, where torch takes the first. Report: none."""

    def step(m, votes):
        counts = (votes[..., None] == torch.arange(5)).float().sum(1)
        return m.b(m.a(counts.argmax(-1)))

    clear, tied = tensor([[1, 1, 1, 3], [0, 4, 4, 2]]), tensor([[1, 1, 3, 3], [0, 4, 4, 2]])
    edit = set_attribute("ArgMax", "select_last_index", 1)
    return make(step, lookup(5), (clear,), (tied,), edit=edit)


@faulty
def shape_folded_to_constant():
    """A simplifier folds the dynamic length that scales a sum. onnxsim/onnxsim#101"""

    def step(m, x):
        return m.b(m.a(x).relu().sum(1) / x.shape[1])

    def edit(proto):
        node = find(proto, "Shape")
        constant(proto, node.output[0], [10])
        replace(proto, node)

    return make(step, dense(), (randn(2, 10, 8),), (randn(2, 14, 8),), (TIME,), edit=edit)


@faulty
def crop_end_made_absolute():
    """The -1 of a crop is stored as a position in the example. pytorch/pytorch#9822"""

    def step(m, x):
        return m.b(m.a(x)[..., 1:-1]).mean((2, 3))

    def edit(proto):
        find(proto, "Slice").input[2] = constant(proto, "crop_end", [7])
        del proto.graph.value_info[:]

    return make(step, convs(), (randn(1, 3, 8, 8),), (randn(1, 3, 8, 20),), (IMAGE,), edit=edit)


# Faulty: sizes


@faulty
def average_pool_overhang():
    """With ceil_mode, windows that overhang the padding get the wrong divisor.
    pytorch/pytorch#183528"""

    def step(m, x):
        if torch.onnx.is_in_onnx_export():
            return m.b(F.avg_pool2d(F.pad(m.a(x), (1, 2, 1, 2)), 3, 2))
        return m.b(F.avg_pool2d(m.a(x), 3, 2, 1, ceil_mode=True, count_include_pad=True))

    return make(step, convs(), (randn(1, 3, 9, 9),), (randn(1, 3, 8, 8),), (IMAGE,))


@faulty
def resize_to_one_pixel():
    """Bilinear resizing to a side of 1 reads the corner, not the centre. pytorch/pytorch#183523"""

    def step(m, x):
        size = (x.shape[2] // 4, x.shape[3] // 4)
        return m.b(F.interpolate(m.a(x), size=size, mode="bilinear"))

    edit = set_attribute("Resize", "coordinate_transformation_mode", "pytorch_half_pixel")
    return make(step, convs(), (randn(1, 3, 16, 16),), (randn(1, 3, 6, 16),), (IMAGE,), edit=edit)


@faulty
def antialias_differs():
    """Antialiasing weighs samples beyond the edge when shrinking. pytorch/pytorch#183546"""

    def step(m, x):
        x = F.interpolate(x, size=(8, 8), mode="bilinear", antialias=True)
        return m.b(m.a(x).relu())

    edit = set_attribute("Resize", "exclude_outside", 0)
    return make(step, convs(), (randn(1, 3, 8, 8),), (randn(1, 3, 20, 20),), (IMAGE,), edit=edit)


@faulty
def roll_past_the_length():
    """A roll by more than the sequence length does not wrap. microsoft/onnxscript#3024"""

    def step(m, x):
        h = m.a(x)
        return m.b(h + h.roll(4, 1))

    return make(step, dense(), (randn(2, 12, 8),), (randn(2, 3, 8),), (TIME,), TS)


@faulty
def batch_loop_unrolled():
    """A loop over images is unrolled, so later images get zeros. ultralytics/ultralytics#21188"""

    def step(m, x):
        scores = m.b(m.a(x).relu()).flatten(1).sigmoid()
        out = torch.zeros_like(scores[:, :5])
        for i in range(x.shape[0]):
            out[i] = scores[i].topk(5).values
        return out

    return make(step, convs(), (randn(2, 3, 6, 6),), (randn(4, 3, 6, 6),), (BATCH,), TS)


@faulty
def top_k_baked():
    """min(k, candidates) is traced as k, which fails with few candidates. pytorch/pytorch#71695"""

    def step(m, x):
        h = m.a(x)
        return m.b(h.topk(min(5, h.shape[1]), dim=1).values.mean(1))

    return make(step, dense(), (randn(2, 20, 8),), (randn(2, 4, 8),), (TIME,), TS)


@faulty
def graph_count_baked():
    """The number of graphs, read from the batch vector, is frozen. chemprop/chemprop#1335"""

    def step(m, x, graph):
        member = (torch.arange(int(graph.max()) + 1)[:, None] == graph).float()
        return m.b(member @ m.a(x).relu() / member.sum(1, keepdim=True).clamp(min=1))

    x = randn(6, 8)
    two, three = tensor([0, 0, 0, 1, 1, 1]), tensor([0, 0, 1, 1, 2, 2])
    return make(step, dense(), (x, two), (x, three), exporter=TS)


# Faulty: branches


@faulty
def long_inputs_switch_attention():
    """Only the full attention of short inputs is traced, not the local one of long inputs.
    ccdv-ai/convert_checkpoint_to_lsg#15"""

    def step(m, x):
        if x.shape[1] <= 64:
            return attend(m, x)
        at = torch.arange(x.shape[1])
        return attend(m, x, (at[:, None] - at).abs() <= 16)

    return make(step, attention(), (randn(1, 16, 8),), (randn(1, 96, 8),), (TIME,), TS)


@faulty
def causal_mask_skipped():
    """Traced on one token, a decoder has no causal mask. huggingface/optimum#1473"""

    def step(m, ids):
        at = torch.arange(ids.shape[1])
        return attend(m, m.embed(ids), at[:, None] >= at if ids.shape[1] > 1 else None)

    parts = attention() | {"embed": Embedding(50, 8)}
    return make(step, parts, (randint(50, (2, 1)),), (randint(50, (2, 6)),), (TIME,), TS)


@faulty
def rotary_rescaling_frozen():
    """Rotary frequencies never rescale for far positions. huggingface/transformers#35021"""

    def step(m, x, positions):
        reach = positions.max() + 1
        angle = positions[..., None] * (m.freq * 512 / reach if reach > 512 else m.freq)
        u, v = m.a(x).chunk(2, -1)
        cos, sin = angle.cos(), angle.sin()
        return m.b(torch.cat([u * cos - v * sin, u * sin + v * cos], -1))

    parts = dense() | {"freq": 0.1 ** torch.arange(4.0)}
    x, at = randn(1, 6, 8), torch.arange(6)[None]
    return make(step, parts, (x, at), (x, at + 700), exporter=TS)


@faulty
def global_tokens_ignored():
    """Traced with no global token, local attention ignores the flags. huggingface/optimum#505"""

    def step(m, x, flags):
        at = torch.arange(10)
        keep = (at[:, None] - at).abs() <= 1
        chosen = flags > 0
        if chosen.any():
            keep = keep | chosen[:, None] | chosen[:, :, None]
        return attend(m, x, keep) * (flags >= 0)[..., None]

    x, flags = randn(2, 10, 8), torch.zeros(2, 10, dtype=torch.int64)
    first = prefix([1, 1], 10).long()
    return make(step, attention(), (x, flags), (x, first), exporter=TS)


@faulty
def idle_expert_missing():
    """An expert that gets no token in the example is absent from the graph. Report: none."""

    def step(m, x):
        h = m.a(x).relu()
        choice, out = m.gate(x).argmax(-1), torch.zeros_like(h)
        for i, expert in enumerate(m.experts):
            routed = choice == i
            if routed.any():
                out = out + expert(h) * routed[:, None]
        return m.b(h + out)

    experts = nn.ModuleList(Linear(8, 8) for _ in range(8))
    parts = dense() | {"gate": Linear(8, 8), "experts": experts}
    return make(step, parts, (randn(6, 8),), (randn(48, 8),), (BATCH,), TS)


# Faulty: masks and lengths


@faulty
def fully_masked_row():
    """Attention over a fully masked row is not zero as in torch. microsoft/onnxscript#2479"""

    def step(m, x, keep):
        q, k, v = m.a(x)[:, None].chunk(3, -1)
        return m.b(F.scaled_dot_product_attention(q, k, v, keep[:, None, None] & m.causal))

    parts = attention() | {"causal": torch.ones(6, 6, dtype=torch.bool).tril()}
    x, keep = randn(2, 6, 8), prefix([6, 4], 6)
    return make(step, parts, (x, keep), (x, keep.flip(1)))


@faulty
def right_padding_assumed():
    """Fused attention reduces the mask to a length. microsoft/onnxruntime#18945"""

    def step(m, x, mask):
        keep = mask > 0
        if torch.onnx.is_in_onnx_export():
            keep = torch.arange(6) < keep.sum(1, keepdim=True)
        return attend(m, x, keep[:, None])

    x, mask = randn(2, 6, 8), prefix([6, 4], 6).long()
    return make(step, attention(), (x, mask), (x, mask.flip(1)))


@faulty
def fill_through_view_lost():
    """An in-place fill through a view is dropped from the graph. pytorch/pytorch#95050"""

    def step(m, x, ids):
        h = m.a(x) + m.embed(ids)
        h.view(-1, 8).masked_fill_(ids.view(-1, 1) == 0, 0.0)
        return m.b(h.sum(1))

    x, ids = randn(2, 6, 8), randint(1, 100, (2, 6))
    parts = dense() | {"embed": Embedding(100, 8)}
    return make(step, parts, (x, ids), (x, ids * prefix([6, 4], 6)), exporter=TS)


@faulty
def pack_and_pad_vanish():
    """Packing and unpacking cancel, so padding is not zeroed. pytorch/pytorch#48460"""

    def step(m, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(m.a(x), lengths, batch_first=True)
        h, _ = nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)
        return m.b(h.sum(1) / lengths[:, None])

    x = randn(3, 6, 8)
    return make(step, dense(), (x, tensor([6, 6, 6])), (x, tensor([6, 4, 2])), exporter=TS)


@faulty
def bag_counts_padding():
    """A mean embedding bag counts padding ids in its divisor. pytorch/pytorch#128930"""

    def step(m, ids):
        if torch.onnx.is_in_onnx_export():
            return m.b(F.embedding(ids, m.a.weight).mean(1))
        return m.b(m.a(ids))

    parts = {"a": nn.EmbeddingBag(1000, 8, padding_idx=1), "b": Linear(8, 4)}
    ids = randint(2, 1000, (2, 6))
    return make(step, parts, (ids,), (ids.masked_fill(~prefix([6, 3], 6), 1),))


# Faulty: indices and dtypes


@faulty
def index_add_overwrites():
    """index_add keeps one message where several reach a node. pytorch/pytorch#111159"""

    def step(m, x, target):
        h = m.a(x)
        return m.b(h.index_add(0, target, h.tanh()))

    x, shared = randn(6, 8), tensor([1, 1, 3, 0, 3, 5])
    return make(step, dense(), (x, torch.randperm(6)), (x, shared), exporter=TS)


@faulty
def scatter_max_includes_zero():
    """A scatter maximum takes in the initial zeros, hiding negative maxima.
    pytorch/pytorch#147617"""

    def step(m, x, group):
        index, h = group[:, None].expand(-1, 8), m.a(x)
        include = False
        if torch.onnx.is_in_onnx_export():
            include = True
        return m.b(torch.zeros(2, 8).scatter_reduce(0, index, h, "amax", include_self=include))

    x, even = randn(128, 8), torch.arange(128) % 2
    return make(step, dense(), (x, even), (x, (torch.arange(128) > 0).long()))


@faulty
def signed_shift_truncates():
    """>> becomes a division that rounds negative samples up. pytorch/pytorch#191014"""

    def step(m, pcm):
        return m.b(m.a(((pcm >> 8) + 128).clamp(0, 255)))

    ups, both = randint(32768, (2, 12)), randint(-32768, 32768, (2, 12))
    return make(step, lookup(256), (ups,), (both,), exporter=TS)


@faulty
def length_ceiling_floors():
    """Floor division truncates, so -(-n // 4) rounds down. onnx/tensorflow-onnx#2174"""

    def step(m, x, lengths):
        mode = "floor"
        if torch.onnx.is_in_onnx_export():
            mode = "trunc"
        frames = -torch.div(-lengths, 4, rounding_mode=mode)
        return m.b((m.a(x) * (torch.arange(8) < frames[:, None, None])).sum(-1))

    parts = {"a": Conv1d(2, 8, 4, stride=4), "b": Linear(8, 4)}
    x = randn(2, 2, 32)
    return make(step, parts, (x, tensor([32, 16])), (x, tensor([32, 18])))


@faulty
def remainder_keeps_sign():
    """A wrap of angles into one turn is left negative. pytorch/pytorch#64230"""

    def step(m, x, degrees):
        heading = torch.fmod(degrees, 360.0) if torch.onnx.is_in_onnx_export() else degrees % 360.0
        return m.b(m.a(torch.cat([x, heading / 360], -1)).relu())

    x, degrees = randn(4, 8), rand(4, 1) * 360
    return make(step, dense(9), (x, degrees), (x, degrees - 270))


@faulty
def running_sum_wraps():
    """cumsum stays in int32 where torch widens it, so long durations wrap.
    pytorch/pytorch#77842"""

    def step(m, x, micros):
        elapsed = micros.cumsum(1).float() / 1e6
        return m.b(m.a(x) * torch.exp(-elapsed.abs() / 3600)[..., None])

    x = randn(2, 12, 8)
    short = randint(10**6, (2, 12), dtype=torch.int32)
    return make(step, dense(), (x, short), (x, short + 6 * 10**8), exporter=TS)


@faulty
def ids_pass_through_float():
    """An integer minimum goes through float32 and rounds large ids. pytorch/pytorch#99788"""

    def step(m, ids):
        if torch.onnx.is_in_onnx_export():
            ids = ids.float().clamp(max=10**9).long()
        return m.b(m.a(ids.clamp(max=10**9) % 97))

    return make(step, lookup(97), (randint(50000, (2, 6)),), (randint(10**8, 10**9, (2, 6)),))


@faulty
def timestamps_narrowed():
    """An int64 input is narrowed to int32, too small for epoch milliseconds.
    onnx/onnx-tensorrt#919"""

    def step(m, millis):
        return m.b(m.a(millis // 3_600_000 % 24))

    def edit(proto):
        name = proto.graph.input[0].name
        for node in proto.graph.node:
            node.input[:] = ["widened" if i == name else i for i in node.input]
        first = proto.graph.node[0]
        narrow = helper.make_node("Cast", [name], ["narrowed"], to=onnx.TensorProto.INT32)
        widen = helper.make_node("Cast", ["narrowed"], ["widened"], to=onnx.TensorProto.INT64)
        replace(proto, first, narrow, widen, first)

    millis = randint(86_400_000, (2, 6))
    return make(step, lookup(24), (millis,), (millis + 1_700_000_000_000,), edit=edit)


# Healthy


@healthy
def residual_norms():
    """Healthy: layer norm and RMS norm around a gated block."""

    def step(m, x):
        h = m.a(m.layer(x))
        return m.b(m.rms(x + F.gelu(h)))

    parts = dense() | {"layer": nn.LayerNorm(8), "rms": nn.RMSNorm(8, eps=1e-6)}
    return make(step, parts, (randn(2, 6, 8),), dims=(BATCH | TIME,))


@healthy
def folded_batch_norm():
    """Healthy: batch norm folded into a convolution, with ReLU6 and pooling."""

    def step(m, x):
        return m.b(F.max_pool2d(F.relu6(m.norm(m.a(x))), 3, 2, 1)).mean((2, 3))

    norm = nn.BatchNorm2d(4)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return make(step, convs() | {"norm": norm}, (randn(2, 3, 8, 8),), dims=(BATCH | IMAGE,))


@healthy
def padded_attention():
    """Healthy: a finite mask value serves any padding, even a wholly masked row."""

    def step(m, x, mask):
        return attend(m, x, mask[:, None] > 0)

    return make(step, attention(), (randn(2, 6, 8), prefix([6, 4], 6).long()), dims=(TIME, TIME))


@healthy
def causal_decoder():
    """Healthy: the causal mask follows the length under tracing."""

    def step(m, ids):
        at = torch.arange(ids.shape[1])
        return attend(m, m.embed(ids), at[:, None] >= at).log_softmax(-1)

    parts = attention() | {"embed": Embedding(50, 8)}
    return make(step, parts, (randint(50, (2, 6)),), dims=(BATCH | TIME,), exporter=TS)


@healthy
def mean_over_lengths():
    """Healthy: masked mean with a guarded divisor."""

    def step(m, x, lengths):
        keep = (torch.arange(x.shape[1]) < lengths[:, None])[..., None]
        return m.b((m.a(x) * keep).sum(1) / keep.sum(1).clamp(min=1))

    return make(step, dense(), (randn(3, 6, 8), tensor([6, 4, 1])), dims=(TIME, None))


@healthy
def trimmed_mean():
    """Healthy: only sorted values are used, so ties do not matter."""

    def step(m, x):
        return m.b(m.a(x).relu().sort(1).values[:, 2:-2].mean(1))

    return make(step, dense(), (randn(2, 9, 8),), dims=(BATCH,))


@healthy
def rounded_levels():
    """Healthy: inputs rounded half to even pick an embedding."""

    def step(m, x):
        return m.b(m.a((x * 4).round().clamp(-8, 7).long() + 8))

    return make(step, lookup(16), (randn(3, 6),), dims=(BATCH,))


@healthy
def signed_buckets():
    """Healthy: floor division and remainder of signed offsets."""

    def step(m, offsets):
        return m.b(m.a(offsets % 7) + m.a((offsets // 4).clamp(-8, 7) + 8))

    return make(step, lookup(16), (randint(-40, 40, (2, 6)),), dims=(TIME,))


@healthy
def repeated_scatter_add():
    """Healthy: messages to the same node add up."""

    def step(m, x, target):
        h = m.a(x).tanh()
        return m.b(h.scatter_add(0, target[:, None].expand(-1, 8), h))

    return make(step, dense(), (randn(6, 8), torch.randperm(6)))


@healthy
def floored_log_power():
    """Healthy: a clamp keeps the log of a power spectrum finite."""

    def step(m, x):
        return m.b(m.a(x).square().sum(1).clamp(min=1e-5).log())

    return make(step, dense(bias=False), (randn(2, 6, 8),), dims=(BATCH,))


@healthy
def unit_embeddings():
    """Healthy: normalisation keeps its guard on zero vectors."""

    def step(m, x, y):
        return m.b(F.normalize(m.a(x), dim=-1) * F.normalize(m.a(y), dim=-1))

    return make(step, dense(bias=False), (randn(4, 8), randn(4, 8)), dims=(BATCH, BATCH))


@healthy
def last_token_of_gru():
    """Healthy: the state at each clamped length is gathered."""

    def step(m, x, lengths):
        h, _ = m.a(x)
        index = (lengths - 1).clamp(0, 5)[:, None, None].expand(-1, 1, 8)
        return m.b(h.gather(1, index)[:, 0])

    parts = {"a": nn.GRU(8, 8, batch_first=True), "b": Linear(8, 4)}
    return make(step, parts, (randn(3, 6, 8), tensor([6, 3, 1])), exporter=TS)


@healthy
def bytes_to_upsampled_map():
    """Healthy: uint8 pixels, replicated edges and bilinear doubling."""

    def step(m, x):
        h = m.a(F.pad(x.float() / 255 - 0.5, (1, 1, 1, 1), mode="replicate"))
        return m.b(F.interpolate(F.silu(h), scale_factor=2.0, mode="bilinear"))

    return make(step, convs(), (randint(256, (1, 3, 8, 8), dtype=torch.uint8),), dims=(IMAGE,))


@healthy
def clipped_boxes():
    """Healthy: box decoding with a capped exponent and clipping to the frame."""

    def step(m, x):
        centre, size = m.b(m.a(x).tanh()).chunk(2, -1)
        half = size.clamp(max=4.0).exp() / 8
        return torch.cat([centre.sigmoid() - half, centre.sigmoid() + half], -1).clamp(0, 1)

    return make(step, dense(), (randn(2, 6, 8),), dims=(BATCH | TIME,), exporter=TS)


@healthy
def guarded_signed_log():
    """Healthy: a where discards the branch whose log is undefined."""

    def step(m, x):
        h = m.a(x)
        return m.b(torch.where(h > 1, h.log() + 1, h)).logsumexp(-1)

    return make(step, dense(), (randn(4, 8),), dims=(BATCH,))


def exported(case) -> onnx.ModelProto:
    """Export a case with its exporter and dynamic shapes, then apply its edit."""
    model, args, dims = case["model"], case["args"], case.get("dynamic_shapes")
    if case.get("exporter") == TS:
        names, buffer = ["x", "y"][: len(args)], io.BytesIO()
        axes = {name: dict(d) for name, d in zip(names, dims or (), strict=False) if d}
        torch.onnx.export(model, args, buffer, dynamo=False, input_names=names, dynamic_axes=axes)
        proto = onnx.load_from_string(buffer.getvalue())
    else:
        proto = torch.onnx.export(model, args, dynamic_shapes=dims, verbose=False).model_proto
    if "edit" in case:
        case["edit"](proto)
    return proto


def gap(got, want):
    """The largest error relative to the largest expected value; inf for a wrong shape or NaN."""
    if got.shape != want.shape or not np.isfinite(got).all():
        return np.inf
    return np.abs(got - want).max() / np.abs(want).max()


def validate(name, case):
    """Assert that the graph is right on the example and clearly wrong on any witness."""
    proto = exported(case)
    onnx.checker.check_model(proto)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    runtime = ort.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [i.name for i in runtime.get_inputs()]
    assert len(names) == len(case["args"]), f"{name}: the graph lost an input"

    def graph(inputs):
        return runtime.run(None, {n: t.numpy() for n, t in zip(names, inputs, strict=True)})[0]

    def eager(inputs):
        with torch.no_grad():
            out = case["model"](*inputs).numpy()
        assert np.isfinite(out).all(), f"{name}: eager torch is not finite"
        return out

    error = gap(graph(case["args"]), eager(case["args"]))
    assert error <= 1e-5, f"{name}: off by {error:.2g} on the example"
    assert ("witness" in case) == (name in FAULTY), f"{name}: only faulty cases have a witness"
    if name in FAULTY:
        want, state = eager(case["witness"]), ort.capi.onnxruntime_pybind11_state
        try:
            error = gap(graph(case["witness"]), want)
        except (state.Fail, state.InvalidArgument, state.RuntimeException) as failure:
            if "while running" not in str(failure):  # so the witness does not fit the graph
                raise
            return
        assert error > 1e-2, f"{name}: off by only {error:.2g} on the witness"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    cases = FAULTY | HEALTHY
    chosen = sys.argv[1:] or list(cases)
    for seed in (0, 1):
        for name in chosen:
            torch.manual_seed(seed)
            validate(name, cases[name]())
    print(f"{len(chosen)} cases validate on seeds 0 and 1")

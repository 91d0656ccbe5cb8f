"""Verdicts on conversions that the search for probes was never tuned on.

The cases are model-written, from the manual alone, and were all validated before the plugin first
saw one. Do not change a case because of its verdict. Once the search is mended for one of them, the
counts stop being those of unseen faults, and docs/results.md must say so.

`python -m benchmarks.untuned` validates the cases with plain torch and onnxruntime, and then counts
the plugin's verdicts. `--validate` stops after the first step. Names select cases.
"""

import copy
import inspect
import io
import logging
import math
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from onnx import helper
from torch import nn, rand, randint, randn, tensor

from tests.harness import open_resources, run_check


@dataclass(frozen=True)
class Case:
    name: str
    model: nn.Module
    route: str | Callable  # One of torch's exporters, or an edit to the graph that it traces.
    example: tuple
    witness: tuple | None  # An input that shows the fault. The plugin never sees it.
    axes: dict

    @property
    def inputs(self):
        return list(inspect.signature(self.model.forward).parameters)

    @property
    def dynamic_shapes(self):
        if not self.axes:
            return None
        return {name: self.axes.get(name) for name in self.inputs}


CASES = []
torch.manual_seed(0)


def case(route, example, witness=None, axes=None, **layers):
    """Makes a case of a `forward`, whose `self` has the layers. Without a witness it is healthy."""

    def register(forward):
        model = type(forward.__name__, (nn.Module,), {"forward": forward})()
        for name, layer in layers.items():
            setattr(model, name, layer)
        shown = witness and tuple(witness)
        CASES.append(Case(forward.__name__, model.eval(), route, tuple(example), shown, axes or {}))
        torch.manual_seed(len(CASES))  # No case depends on what an earlier one drew.
        return forward

    return register


BATCH = {0: "batch"}
TIME = {1: "time"}
SEQUENCE = {0: "batch", 1: "time"}
IMAGE = {2: "height", 3: "width"}


def padding(lengths, size):
    return torch.arange(size) < tensor(lengths)[:, None]


# Faulty: the default exporter.


@case("dynamo", [randn(2, 16, 8)], [randn(2, 2100, 8)], {"x": TIME})
def rope_rescaled_past_its_context(self, x):
    length, base = x.shape[1], 10000.0
    if length > 2048:
        base *= 4
    angles = torch.arange(length)[:, None] * base ** (-torch.arange(4) / 4)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


@case("dynamo", [randn(4, 6)], [randn(1, 6)], {"x": BATCH}, head=nn.Linear(6, 3))
def centred_unless_alone(self, x):
    scores = self.head(x)
    return scores - scores.mean(0) if x.shape[0] > 1 else scores


@case("dynamo", [randn(2, 6)], [torch.full((2, 6), -17.0)])
def state_space_step_with_expm1(self, log_step):
    rate = -log_step.exp() * torch.arange(1, 7)
    return torch.expm1(rate) / rate


@case("dynamo", [randn(2, 9), randn(2, 9)], [-rand(2, 9), torch.zeros(2, 9)])
def phase_of_a_real_bin(self, real, imaginary):
    return torch.atan2(imaginary, real)


@case(
    "dynamo",
    [randn(2, 5, 8), padding([5, 3], 5)],
    [randn(2, 5, 8), padding([5, 0], 5)],
    project=nn.Linear(8, 8),
)
def attention_to_an_empty_context(self, x, mask):
    keys = self.project(x)[:, None]
    bias = torch.zeros(mask.shape).masked_fill(~mask, -math.inf)[:, None, None]
    return F.scaled_dot_product_attention(x[:, None], keys, keys, bias)


@case("dynamo", [randn(3, 8)], [randn(3, 8) * 20], head=nn.Linear(8, 2))
def box_decoder_with_an_export_path(self, x):
    log_size = self.head(x)
    if not torch.onnx.is_in_onnx_export():
        log_size = log_size.clamp(max=math.log(1000 / 16))
    return log_size.exp() * 16


@case("dynamo", [randn(1, 2, 8, 8)], [randn(1, 2, 9, 9)], {"x": IMAGE}, conv=nn.Conv2d(2, 2, 1))
def skip_resized_only_if_needed(self, x):
    up = F.interpolate(self.conv(F.max_pool2d(x, 2)), scale_factor=2.0)
    if up.shape[-2:] != x.shape[-2:]:
        up = F.interpolate(up, size=x.shape[-2:])
    return up.mean(1)


@case("dynamo", [randn(1, 2, 8, 8)], [randn(1, 2, 9, 9)], {"x": IMAGE})
def pooling_with_a_divisor(self, x):
    return F.avg_pool2d(x, 2, ceil_mode=True, divisor_override=4)


@case("dynamo", [randn(2, 1600)], [randn(2, 200)], {"audio": TIME}, conv=nn.Conv1d(1, 4, 40, 20))
def short_clips_are_padded(self, audio):
    if audio.shape[1] < 400:
        audio = F.pad(audio, (0, 400 - audio.shape[1]))
    return self.conv(audio[:, None]).relu().mean(2)


# Faulty: graphs that a later tool has edited.


def nodes(graph, op_type):
    return [node for node in graph.node if node.op_type == op_type]


def retype(old, new, inputs=None):
    def edit(graph):
        for node in nodes(graph, old):
            node.op_type = new
            if inputs:
                del node.input[inputs:]

    return edit


def reattribute(op_type, drop=(), **values):
    def edit(graph):
        for node in nodes(graph, op_type):
            kept = [a for a in node.attribute if a.name not in (*drop, *values)]
            del node.attribute[:]
            node.attribute.extend(kept + [helper.make_attribute(*pair) for pair in values.items()])

    return edit


def rewrite(op_type, replacement):
    """Replaces the one such node by `replacement(*inputs, output)`, a list of nodes."""

    def edit(graph):
        [node] = nodes(graph, op_type)
        at = list(graph.node).index(node)
        for new in reversed(replacement(*node.input, *node.output)):
            graph.node.insert(at + 1, new)
        del graph.node[at]

    return edit


def op(op_type, inputs, output, **attributes):
    return helper.make_node(op_type, inputs, [output], **attributes)


@case(
    retype("Clip", "Relu", inputs=1),
    [rand(1, 3, 8, 8)],
    [rand(1, 3, 8, 8) * 255],
    net=nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU6(), nn.Conv2d(4, 2, 1)),
)
def relu6_as_relu(self, x):
    return self.net(x)


@case(
    reattribute("LayerNormalization", drop=["epsilon"]),
    [randn(2, 16) * 2],
    [randn(2, 16) * 0.002],
    norm=nn.LayerNorm(16, eps=1e-12),
)
def layer_norm_with_the_default_epsilon(self, x):
    return self.norm(x)


@case(
    rewrite(
        "Softmax",
        lambda x, y: [
            op("Exp", [x], "exp"),
            op("Constant", [], "last", value_ints=[-1]),
            op("ReduceSum", ["exp", "last"], "total"),
            op("Div", ["exp", "total"], y),
        ],
    ),
    [randn(2, 5, 8)],
    [randn(2, 5, 8) * 20],
    qkv=nn.Linear(8, 24),
)
def softmax_without_its_maximum(self, x):
    q, k, v = self.qkv(x).chunk(3, -1)
    return (q @ k.transpose(1, 2) / 8**0.5).softmax(-1) @ v


@case(
    rewrite(
        "Mod",
        lambda x, n, y: [
            op("Cast", [x], "narrow", to=onnx.TensorProto.INT32),
            op("Cast", ["narrow"], "wide", to=onnx.TensorProto.INT64),
            op("Mod", ["wide", n], y),
        ],
    ),
    [randint(10**6, (6,))],
    [randint(10**6, (6,)) + 2**40],
    table=nn.Embedding(101, 4),
)
def hashed_ids_narrowed_to_int32(self, user_ids):
    return self.table(user_ids % 101)


@case(
    rewrite(
        "Round",
        lambda x, y: [
            op("Constant", [], "half", value_float=0.5),
            op("Add", [x, "half"], "raised"),
            op("Floor", ["raised"], y),
        ],
    ),
    [rand(2, 6) * 64],
    [torch.arange(12.0).view(2, 6) * 4],
)
def round_as_floor_of_a_half_more(self, points):
    return (points / 8).round()


@case(
    reattribute("Conv", drop=["pads"], auto_pad="SAME_UPPER"),
    [randn(1, 2, 9, 9)],
    [randn(1, 2, 10, 10)],
    {"x": IMAGE},
    conv=nn.Conv2d(2, 3, 3, stride=2, padding=1),
)
def explicit_padding_as_same(self, x):
    return self.conv(x)


@case(
    reattribute("MaxPool", ceil_mode=0),
    [randn(1, 2, 16, 16)],
    [randn(1, 2, 15, 15)],
    {"x": IMAGE},
    conv=nn.Conv2d(2, 3, 3, padding=1),
)
def pooling_that_lost_its_ceil_mode(self, x):
    return F.max_pool2d(self.conv(x), 2, ceil_mode=True).mean((2, 3))


@case(
    retype("Clip", "Identity", inputs=1),
    [randn(2, 5, 4), padding([5, 3], 5).long()],
    [randn(2, 5, 4), padding([5, 0], 5).long()],
)
def mean_pooling_without_its_guard(self, hidden, mask):
    weights = mask[..., None].float()
    return (hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


@case(
    reattribute("ScatterElements", reduction="none"),
    [randn(4, 3), tensor([2, 0, 5, 3])],
    [randn(4, 3), tensor([2, 2, 5, 2])],
)
def scatter_that_lost_its_reduction(self, messages, targets):
    return torch.zeros(6, 3).scatter_add(0, targets[:, None].expand(-1, 3), messages)


@case(
    rewrite(
        "NonZero",
        lambda x, y: [
            op("NonZero", [x], "all"),
            op("Constant", [], "start", value_ints=[0]),
            op("Constant", [], "cap", value_ints=[100]),
            op("Constant", [], "axis", value_ints=[1]),
            op("Slice", ["all", "start", "cap", "axis"], y),
        ],
    ),
    [rand(20, 5)],
    [rand(600, 5)],
    {"candidates": {0: "count"}},
)
def detections_capped_at_a_hundred(self, candidates):
    return candidates[(candidates[:, 4] > 0.5).nonzero()[:, 0], :4]


# Faulty: the torchscript exporter.


@case("torchscript", [randn(2, 6, 4)], [randn(2, 9, 4)], {"x": TIME}, cell=nn.GRUCell(4, 4))
def unrolled_recurrence(self, x):
    state = x.new_zeros(2, 4)
    for step in range(x.shape[1]):
        state = self.cell(x[:, step], state)
    return state


@case(
    "torchscript",
    [randn(2, 8) * 0.3],
    [randn(2, 8) * 100],
    early=nn.Linear(8, 3),
    deep=nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)),
)
def early_exit_when_confident(self, x):
    guess = self.early(x).softmax(-1)
    if guess.amax(-1).min() > 0.95:
        return guess
    return self.deep(x).softmax(-1)


@case("torchscript", [randn(3, 4)], [tensor([[1.0, math.nan, 0, 2]] * 3)], head=nn.Linear(4, 2))
def missing_values_imputed(self, features):
    if features.isnan().any():
        features = features.nan_to_num(0.0)
    return self.head(features)


@case(
    "torchscript",
    [randn(1, 1, 8, 24)],
    [randn(1, 1, 24, 8)],
    {"x": IMAGE},
    conv=nn.Conv2d(1, 2, 3),
)
def upright_text_is_turned(self, x):
    if x.shape[2] > 1.5 * x.shape[3]:
        x = x.transpose(2, 3)
    return self.conv(x).mean((2, 3))


@case(
    "torchscript",
    [randn(2, 8, 4), tensor([6, 4])],
    [randn(2, 8, 4), tensor([8, 4])],
)
def trimmed_to_the_longest(self, x, lengths):
    longest = int(lengths.max())
    mask = torch.arange(longest) < lengths[:, None]
    return (x[:, :longest] * mask[..., None]).sum(1)


@case(
    "torchscript",
    [randn(3, 4), tensor([0, 1, 0])],
    [randn(3, 4), tensor([0, 2, 1])],
    adapters=nn.ModuleList(nn.Linear(4, 4) for _ in range(3)),
)
def idle_adapter_is_skipped(self, x, language):
    total = x
    for index, adapter in enumerate(self.adapters):
        chosen = language == index
        if chosen.any():
            total = total + adapter(x) * chosen[:, None]
    return total


@case("torchscript", [rand(4, 4)], [torch.ones(4, 4).tril(-1) * 8])
def sinkhorn_until_it_converges(self, cost):
    plan = (-cost).exp()
    for _ in range(50):
        plan = plan / plan.sum(1, keepdim=True)
        plan = plan / plan.sum(0, keepdim=True)
        if (plan.sum(1) - 1).abs().max() < 1e-3:
            break
    return plan


@case("torchscript", [randn(2, 64) * 0.1], [F.pad(randn(2, 40) * 0.1, (24, 0))])
def leading_silence_found_in_numpy(self, audio):
    start = int(np.argmax(np.abs(audio.detach().numpy()).max(0) > 1e-4))
    return audio[:, start:].pow(2).mean(1).log()


@case("torchscript", [randn(2, 12, 4)], [randn(2, 300, 4)], {"x": TIME})
def attention_in_blocks_of_256(self, x):
    blocks = [x[:, at : at + 256] for at in range(0, x.shape[1], 256)]
    return torch.cat([(block @ x.transpose(1, 2)).softmax(-1) @ x for block in blocks], 1)


@case(
    "torchscript",
    [tensor([[5, 9, 4, 49], [7, 3, 8, 49]])],
    [tensor([[5, 49, 0, 0], [7, 3, 8, 49]])],
    table=nn.Embedding(50, 4),
)
def pooled_at_a_listed_end_token(self, ids):
    hidden = self.table(ids).cumsum(1)
    return torch.stack([hidden[row, at] for row, at in enumerate(ids.argmax(1).tolist())])


@case("torchscript", [randn(3, 6)], [randn(1, 6)], {"x": BATCH}, head=nn.Linear(6, 1))
def scaled_by_the_length_of_a_list(self, x):
    return self.head(x).sum(0) / len(x)


# Healthy.


@case(
    "dynamo",
    [randn(2, 3, 12, 12)],
    axes={"x": BATCH | IMAGE},
    block=nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.GroupNorm(1, 3), nn.SiLU()),
    gate=nn.Conv2d(3, 3, 1),
)
def squeeze_and_excite(self, x):
    y = self.block(x)
    return x + y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()


@case(
    "dynamo",
    [randint(1, 60, (2, 7)), padding([7, 4], 7).long()],
    axes={"ids": SEQUENCE, "mask": SEQUENCE},
    words=nn.Embedding(60, 8),
    places=nn.Embedding(64, 8),
    qkv=nn.Linear(8, 24),
)
def sentence_encoder(self, ids, mask):
    q, k, v = self.qkv(self.words(ids) + self.places(torch.arange(ids.shape[1]))).chunk(3, -1)
    scores = q @ k.transpose(1, 2) + (1 - mask[:, None]) * torch.finfo(torch.float32).min
    pooled = (scores.softmax(-1) @ v * mask[..., None]).sum(1)
    return F.normalize(pooled, dim=-1)


@case("dynamo", [randn(2, 6, 8)], axes={"x": SEQUENCE}, qkv=nn.Linear(8, 24), norm=nn.RMSNorm(8))
def causal_attention(self, x):
    q, k, v = self.qkv(self.norm(x))[:, None].chunk(3, -1)
    return x + F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]


@case("dynamo", [randn(5, 8)], router=nn.Linear(8, 4), experts=nn.Linear(8, 32))
def mixture_of_experts(self, x):
    weights, chosen = self.router(x).softmax(-1).topk(2)
    outputs = self.experts(x).view(-1, 4, 8).gather(1, chosen[..., None].expand(-1, -1, 8))
    return (outputs * weights[..., None]).sum(1)


@case("dynamo", [randn(6, 4)], codes=nn.Embedding(16, 4))
def vector_quantiser(self, x):
    index = (x[:, None] - self.codes.weight).pow(2).sum(-1).argmin(1)
    return self.codes(index), index


@case("dynamo", [torch.cat([rand(5, 2) * 50, rand(5, 2) * 50 + 50], 1)])
def pairwise_iou(self, boxes):
    area = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    low = torch.maximum(boxes[:, None, :2], boxes[:, :2])
    high = torch.minimum(boxes[:, None, 2:], boxes[:, 2:])
    common = (high - low).clamp(min=0).prod(2)
    return common / (area[:, None] + area - common + 1e-6)


@case("dynamo", [randn(2, 8), tensor([20, 750])], mix=nn.Linear(8, 8))
def timestep_embedding(self, x, step):
    angles = step[:, None] * torch.exp(-math.log(10000) * torch.arange(4) / 4)
    return x + self.mix(torch.cat([angles.sin(), angles.cos()], 1))


@case("dynamo", [rand(1, 2, 8, 8), randn(1, 8, 8, 2) * 0.1])
def warp_by_a_flow(self, image, flow):
    line = torch.linspace(-1, 1, 8)
    grid = torch.stack(torch.meshgrid(line, line, indexing="xy"), -1)
    return F.grid_sample(image, grid + flow, padding_mode="border", align_corners=True)


@case("dynamo", [randn(6, 4), randint(6, (2, 12))], message=nn.Linear(4, 4))
def graph_convolution(self, x, edges):
    targets = edges[1][:, None].expand(-1, 4)
    total = torch.zeros_like(x).scatter_add(0, targets, self.message(x)[edges[0]])
    degree = torch.zeros_like(x).scatter_add(0, targets, torch.ones(12, 4))
    return total / degree.clamp(min=1)


@case("dynamo", [randn(2, 24, 3) + 10], head=nn.Linear(24, 6))
def forecaster_with_instance_scaling(self, series):
    mean = series.mean(1, keepdim=True)
    scale = (series.var(1, keepdim=True, unbiased=False) + 1e-5).sqrt()
    return self.head(((series - mean) / scale).transpose(1, 2)).transpose(1, 2) * scale + mean


@case("dynamo", [randint(256, (1, 8, 8, 3), dtype=torch.uint8)], conv=nn.Conv2d(3, 4, 3))
def segmenter_of_bytes(self, pixels):
    logits = self.conv(pixels.permute(0, 3, 1, 2) / 127.5 - 1)
    return F.interpolate(logits, size=(8, 8), mode="bilinear").argmax(1)


@case("dynamo", [randn(2, 12)])
def nucleus_filter(self, logits):
    ranked = logits.softmax(-1).sort(descending=True).values
    kept = ranked * (ranked.cumsum(-1) - ranked < 0.9)
    return kept / kept.sum(-1, keepdim=True)


@case(
    "torchscript",
    [randn(2, 7, 4)],
    axes={"x": TIME},
    lstm=nn.LSTM(4, 6, batch_first=True, bidirectional=True),
    head=nn.Linear(12, 5),
)
def recurrent_tagger(self, x):
    return self.head(self.lstm(x)[0]).log_softmax(-1)


@case(
    "torchscript",
    [randn(2, 256) * 0.1],
    axes={"audio": SEQUENCE},
    filters=nn.Conv1d(1, 8, 32, stride=16, bias=False),
)
def log_power_front_end(self, audio):
    real, imaginary = self.filters(audio[:, None]).chunk(2, 1)
    level = (real**2 + imaginary**2).clamp(min=1e-10).log10()
    return torch.maximum(level, level.amax((1, 2), keepdim=True) - 8)


@case("torchscript", [rand(2, 3, 8, 8)], axes={"x": BATCH}, conv=nn.Conv2d(3, 2, 3))
def checks_its_input(self, x):
    if x.min() < 0 or x.max() > 1:
        raise ValueError("Pixels must be between 0 and 1.")
    return self.conv(x)


@case("torchscript", [randn(1, 2, 10, 13)], axes={"x": IMAGE}, conv=nn.Conv2d(2, 2, 4, stride=4))
def padded_to_a_multiple(self, x):
    height, width = x.shape[2:]
    padded = F.pad(x, (0, (4 - width % 4) % 4, 0, (4 - height % 4) % 4))
    return F.interpolate(self.conv(padded), scale_factor=4.0)[:, :, :height, :width]


@case("torchscript", [randn(30, 8)], axes={"x": {0: "anchors"}}, head=nn.Linear(8, 5))
def boxes_over_a_threshold(self, x):
    rows = self.head(x).sigmoid()
    return rows[rows[:, 4] > 0.5]


@case(
    "torchscript",
    [rand(4, 3) * 100, torch.stack([randint(7, (4,)), randint(300, (4,))], 1)],
    axes={"amounts": BATCH, "categories": BATCH},
    weekday=nn.Embedding(7, 2),
    shop=nn.Embedding(300, 4),
    head=nn.Linear(9, 1),
)
def tabular_scorer(self, amounts, categories):
    parts = [amounts.log1p(), self.weekday(categories[:, 0]), self.shop(categories[:, 1])]
    return self.head(torch.cat(parts, 1)).sigmoid()


@case("torchscript", [randn(2, 8)], encode=nn.Linear(8, 8), decode=nn.Linear(8, 4))
def scalar_quantised_bottleneck(self, x):
    return self.decode((self.encode(x).tanh() * 3).round() / 3)


@case("torchscript", [rand(3, 8) * 5, torch.linspace(2, 6, 8).repeat(3, 1)])
def volume_rendering(self, density, depths):
    optical = density[:, :-1] * (depths[:, 1:] - depths[:, :-1])
    weights = (1 - (-optical).exp()) * (optical - optical.cumsum(1)).exp()
    return (weights * depths[:, :-1]).sum(1) / weights.sum(1).clamp(min=1e-3)


def export(case):
    """The case's graph, made without the plugin."""
    model = copy.deepcopy(case.model)
    if case.route == "dynamo":
        shapes = case.dynamic_shapes
        program = torch.onnx.export(model, case.example, dynamic_shapes=shapes, verbose=False)
        return program.model_proto
    file = io.BytesIO()
    torch.onnx.export(
        model, case.example, file, input_names=case.inputs, dynamic_axes=case.axes, dynamo=False
    )
    proto = onnx.load_from_string(file.getvalue())
    if callable(case.route):
        case.route(proto.graph)
    return proto


def agrees(case, session, args, tolerance):
    """Raises if either side rejects the input, since such a fault would not be silent."""
    with torch.no_grad():
        wanted = case.model(*args)
    wanted = [t.numpy() for t in (wanted if isinstance(wanted, tuple) else [wanted])]
    assert all(np.isfinite(array).all() for array in wanted), "eager torch is not finite"
    got = session.run(None, {name: t.numpy() for name, t in zip(case.inputs, args, strict=True)})
    return all(
        a.shape == b.shape and np.allclose(a, b, rtol=tolerance, atol=tolerance / 10)
        for a, b in zip(got, wanted, strict=True)
    )


def validate(case):
    proto = export(case)
    onnx.checker.check_model(proto, full_check=True)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    assert agrees(case, session, case.example, 1e-4), "wrong on its example"
    if case.witness:
        assert not agrees(case, session, case.witness, 1e-2), "right on its witness"


def verdict(resources, case):
    exporter = (lambda *_: export(case)) if callable(case.route) else case.route
    options = {"exporter": exporter, "dynamic_shapes": case.dynamic_shapes}
    cell = run_check(resources, case.name, "ort", case.model, case.example, **options)
    if cell.status == "pass":
        return "pass*" if cell.unchecked else "pass", "; ".join(cell.unchecked)
    return str(cell.status), f"at {cell.stage}: {' '.join(cell.message.split())[:200]}"


def measure(cases):
    counts, misses = Counter(), []
    with open_resources(diagnose_seconds=0) as resources:
        for case in cases:
            status, reason = verdict(resources, case)
            kind, right = ("faulty", "fail") if case.witness else ("healthy", "pass")
            route = "edited" if callable(case.route) else case.route
            print(f"{kind:8}{route:12}{case.name:38}{status:6}{reason}", flush=True)
            counts[kind, status] += 1
            if status != right:
                misses.append(f"miss: {case.name} is {kind}, and got {status}")
    print(*misses, sep="\n")
    order = {"faulty": ["fail", "pass*", "pass"], "healthy": ["pass", "pass*", "fail"]}
    for kind, statuses in order.items():
        print(f"{kind}:", " / ".join(f"{counts[kind, status]} {status}" for status in statuses))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    names = set(sys.argv[1:]) - {"--validate"}
    if unknown := names - {case.name for case in CASES}:
        sys.exit(f"There is no case named {', '.join(sorted(unknown))}.")
    selected = [case for case in CASES if not names or case.name in names]
    invalid = []
    for each in selected:
        try:
            validate(each)
        except Exception as error:
            invalid.append(f"{each.name} is not a valid case: {str(error)[:300]}")
    if invalid:
        sys.exit("\n".join(invalid))
    print(f"{len(selected)} cases are valid, {sum(bool(c.witness) for c in selected)} are faulty.")
    if "--validate" not in sys.argv:
        measure(selected)

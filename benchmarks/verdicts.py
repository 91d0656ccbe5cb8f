"""Small faults planted in healthy models: which tolerances catch them, and which cry wolf.

Then the same for faults that the example does not show.
Usage: python -m benchmarks.verdicts [PART ...]
The parts: tolerances, precisions, probes, peers, operators.
"""

import copy
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from polygraphy.comparator import IterationResult, SimpleCompareFunc
from polygraphy.logger import G_LOGGER
from torch import nn

from benchmarks.operators import operators, survey
from benchmarks.peers import beside_peers
from benchmarks.workloads import MINILM, Attention, Positional, minilm, resnet50
from models.classifiers import ConvNext, MobileNet, ResNet, Vit
from models.dense import BoxDecoder, DeepLab, StyleTransfer
from models.east import East
from models.transformer import Block
from models.weights import lifelike
from models.yolo import Yolo
from pytest_onnxcompat.export.messages import quietly
from pytest_onnxcompat.model.arguments.arrays import output_arrays
from pytest_onnxcompat.report.matrix import status_word
from tests.blind_spots import FAULTY, HEALTHY, STARRED
from tests.harness import open_resources, run_check

SEEDS = 5


class Then(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, *args):
        return self.function(self.inner(*args))


def setting(path, **values):
    def plant(model):
        vars(model.get_submodule(path)).update(values)
        return model

    return plant


def replacing(path, module):
    def plant(model):
        model.set_submodule(path, module)
        return model

    return plant


def after(function):
    return lambda model: Then(model, function)


def function_of(function):
    return lambda _: Then(nn.Identity(), function)


def one_element_off(y):
    return y * (1 + 0.002 * (torch.arange(y.numel()) == 7).view(y.shape))


def healthy_with_large_outputs():
    """A pooled output is small and averaged. What people compare is often neither."""
    tokens, mask = torch.randint(1000, 20000, (2, 48)), torch.arange(48) < torch.tensor([[48], [4]])
    encoder = Positional(MINILM, "input_ids", "attention_mask", output="last_hidden_state")
    decoder = Positional("distilbert/distilgpt2", "input_ids", output="last_hidden_state")
    decoder.net.config.use_cache = False
    vit = Positional("google/vit-base-patch16-224", "pixel_values", output="last_hidden_state")
    return {
        "MiniLM's hidden states": (encoder, (tokens * mask, mask.long()), {}),
        "distilgpt2's hidden states": (decoder, (tokens,), {}),
        "ViT-B's hidden states": (vit, (torch.rand(1, 3, 224, 224) * 2 - 1,), {}),
    }


def cases():
    """Each healthy model with its inputs, and the ways to damage a copy of it."""
    image, layer = (torch.randn(2, 3, 32, 32),), "net.encoder.layer"
    hidden = torch.arange(16) >= 11
    masked = Then(nn.Linear(8, 16), lambda y: y.masked_fill(hidden, -1e9))
    to_pixels = Then(nn.Identity(), lambda x: (x * 2).round() / 2)
    halves = (torch.randint(-40, 40, (6, 6)) / 4,)
    return {
        "MiniLM": (
            *minilm(),
            {
                "tanh GELU in one layer": replacing(
                    f"{layer}.3.intermediate.intermediate_act_fn", nn.GELU("tanh")
                ),
                "epsilon of the embeddings' norm": setting("net.embeddings.LayerNorm", eps=1e-5),
                "attention scale off by 1%": setting(
                    f"{layer}.1.attention.self", scaling=1.01 * 32**-0.5
                ),
            },
        ),
        "ResNet-50": (
            *resnet50(),
            {
                "batch norm epsilon": setting("net.embedder.embedder.normalization", eps=1e-3),
            },
        ),
        **healthy_with_large_outputs(),
        "ResNet": (
            lifelike(ResNet()),
            image,
            {
                "reflected padding": setting("stem.0.0", padding_mode="reflect"),
                "swapped channels": lambda m: nn.Sequential(
                    Then(nn.Identity(), lambda x: x[:, [2, 1, 0]]), m
                ),
                "one wrong element": after(one_element_off),
            },
        ),
        "MobileNet": (
            lifelike(MobileNet()),
            image,
            {
                "SiLU for hard swish": replacing("stem.1", nn.SiLU()),
                "ONNX's default hard sigmoid": replacing(
                    "gate.2", Then(nn.Identity(), lambda x: (0.2 * x + 0.5).clamp(0, 1))
                ),
            },
        ),
        "ConvNeXt": (
            lifelike(ConvNext()),
            image,
            {
                "sigmoid GELU": replacing(
                    "channels.2", Then(nn.Identity(), lambda x: x * (1.702 * x).sigmoid())
                ),
            },
        ),
        "ViT": (Vit(), image, {"layer norm epsilon": setting("block.norm2", eps=1e-3)}),
        "EAST": (
            lifelike(East()),
            (torch.randn(1, 3, 64, 64),),
            {
                "align_corners": setting("merge.2.up", align_corners=False),
                "bicubic resize": setting("merge.0.up", mode="bicubic"),
            },
        ),
        "YOLO": (
            lifelike(Yolo()),
            (torch.rand(1, 3, 64, 64),),
            {
                "padding on the other side": setting("to_stride16.0.0", padding=(0, 1, 0, 1)),
                "leaky slope": setting("large.neck.3", negative_slope=0.101),
            },
        ),
        "DeepLab": (
            lifelike(DeepLab()),
            image,
            {
                "a pass through float16": after(lambda y: y.half().float()),
            },
        ),
        "style transfer": (
            StyleTransfer(),
            image,
            {
                "replicated padding": replacing("0", nn.ReplicationPad2d(2)),
            },
        ),
        "masked logits": (
            masked,
            (torch.randn(4, 8),),
            {
                "logits beside a -1e9 mask": after(lambda y: y + 5e-4),
            },
        ),
        "box decoder": (
            BoxDecoder(),
            (torch.randn(1, 8, 20, 20),),
            {
                "scores beside pixel boxes": after(lambda y: y + 9e-4 * (torch.arange(7) >= 4)),
            },
        ),
        "rounding": (
            to_pixels,
            halves,
            {
                "halves rounded up": function_of(lambda x: (x * 2 + 0.5).floor() / 2),
            },
        ),
        "tiny outputs": (
            Then(lifelike(ResNet()), lambda y: y * 1e-21),
            image,
            {
                "all zeros": after(lambda y: y * 0),
            },
        ),
        "pooling": (
            nn.AvgPool2d(3, 2, 1),
            image,
            {
                "padding not counted": setting("", count_include_pad=False),
            },
        ),
    }


def peers_accept(model, args, path):
    session = onnxruntime.InferenceSession(path)
    feed = {value.name: x.numpy() for value, x in zip(session.get_inputs(), args, strict=True)}
    with torch.no_grad():
        expected = output_arrays(model.eval()(*args))
    actual = dict(zip(expected, session.run(None, feed), strict=True))
    try:
        torch.testing.assert_close(actual, expected)
        is_close = True
    except AssertionError:
        is_close = False
    results = SimpleCompareFunc()(IterationResult(actual), IterationResult(expected))
    return {
        "assert_close": is_close,
        "Polygraphy": all(results.values()),
        "1e-3": all(np.allclose(actual[n], expected[n], 1e-3, 1e-3) for n in expected),
    }


def planted_faults(resources, path):
    caught, alarms, totals = Counter(), Counter(), Counter()
    for name, (model, args, faults) in cases().items():
        for fault, plant in {None: lambda model: model, **faults}.items():
            with quietly():
                torch.onnx.export(plant(copy.deepcopy(model)).eval(), args, path, verbose=False)
            cell = run_check(resources, "::planted", "ort", model, args, onnx_model=path)
            assert cell.stage in (None, "compare"), cell.message
            accepted = {"onnxcompat": cell.status == "pass", **peers_accept(model, args, path)}
            (caught if fault else alarms).update(
                {tool: int(not ok) for tool, ok in accepted.items()}
            )
            totals[bool(fault)] += 1
            error = max(output.max_scaled_error for output in cell.outputs)
            rejecting = [tool for tool, ok in accepted.items() if not ok]
            print(
                f"{name}, {fault or 'healthy'}: scaled error {error:.0e}, rejected by {rejecting}",
                flush=True,
            )
    for tool in caught:
        print(
            f"{tool}: {caught[tool]} of {totals[True]} faults caught, "
            f"{alarms[tool]} of {totals[False]} false alarms"
        )


def other_precisions(resources):
    """The healthy errors behind the default factors of the other float types."""
    image = torch.randn(2, 3, 32, 32)
    models = [(lifelike(kind()), image) for kind in (ResNet, ConvNext, Vit, DeepLab)]
    sequence = torch.randn(2, 9, 32)
    models += [(nn.Sequential(Block(32), Block(32)), sequence), (Attention(32), sequence)]
    # Runtimes have few kernels for float64 and bfloat16, but these layers are among them.
    for activation in (nn.ReLU(), nn.LeakyReLU(), nn.Tanh()):
        layers = [nn.Linear(32, 64), activation, nn.Linear(64, 64), activation, nn.Linear(64, 8)]
        models.append((nn.Sequential(*layers), sequence))
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        for backend in ("ort", "tvm"):
            cells = [
                run_check(resources, f"::{dtype}", backend, copy.deepcopy(m).to(dtype), x.to(dtype))
                for m, x in models
            ]
            errors = [
                f"{max(o.max_scaled_error for o in c.outputs):.0e} {c.status}"
                for c in cells
                if c.outputs
            ]
            print(f"{dtype} on {backend}: {errors}", flush=True)


def beyond_the_example():
    """Each on several seeds, which vary its weights, its example and the probes."""
    tables = {"fail": FAULTY, "pass*": STARRED, "pass": HEALTHY}
    right = Counter()
    for seed in range(SEEDS):
        with open_resources(diagnose_seconds=0, seed=seed) as resources:
            for wanted, table in tables.items():
                for name, (arguments, _) in table.items():
                    torch.manual_seed(seed)
                    word = status_word(run_check(resources, f"::{name}", "ort", **arguments()))
                    right[wanted] += word == wanted
                    if word != wanted:
                        print(f"  {name}, seed {seed}: {word}, not {wanted}", flush=True)
    for wanted, table in tables.items():
        exporters = Counter(arguments()["exporter"] for arguments, _ in table.values())
        print(f"{wanted}: {right[wanted]} of {SEEDS * len(table)} ({dict(exporters)})")


if __name__ == "__main__":
    torch.manual_seed(0)
    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    with open_resources(diagnose_seconds=0) as resources, tempfile.TemporaryDirectory() as folder:
        parts = {
            "tolerances": lambda: planted_faults(resources, Path(folder, "model.onnx")),
            "precisions": lambda: other_precisions(resources),
            "probes": beyond_the_example,
            "peers": lambda: beside_peers(resources),
            "operators": lambda: survey(resources, "operators", operators("dynamo")),
        }
        for part in sys.argv[1:] or parts:
            parts[part]()

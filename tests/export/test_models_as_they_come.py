import collections
import copy
import dataclasses
import functools

import numpy as np
import pytest
import torch
from torch import nn

from pytest_onnxcompat import Inputs
from tests.helpers import TS, both_exporters, graph, module, needs_tvm, verdict

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Detections:
    boxes: torch.Tensor
    masks: torch.Tensor | None = None


def names(cell):
    return [output.name for output in cell.outputs if output.probe == "example"]


def x():
    return torch.randn(2, 3)


@both_exporters
def test_nested_inputs(check, exporter):
    def forward(self, pair, items, unused, nothing, batch):
        return pair[0] - pair[1] + items[0] * batch["b"] - batch["a"].sum()

    args = ((x(), x().t().contiguous().t()), [torch.tensor(2.0)], x(), None)
    batch = {"b": x().requires_grad_(), "a": torch.zeros(0, 3)}
    cell = check(module(forward), (*args, batch), exporter=exporter)
    assert (verdict(cell), cell.notes) == ("pass", ())


@both_exporters
def test_keywords_and_python_values(check, exporter):
    def forward(self, a, times, b=None, c=None, shift=0.5, *, mode, gain, flag=False):
        return (a - b[:, :1] * c[:1]) * gain * times + shift if mode == "on" and flag else a

    kwargs = {"gain": torch.tensor(3.0), "c": torch.randn(5, 3), "b": torch.randn(2, 7)}
    cell = check(
        module(forward),
        (x(), 2),
        {**kwargs, "mode": "on", "flag": True},
        dynamic_shapes={"c": {0: "rows"}, "b": {1: "columns"}},
        probes=[{"c": torch.randn(4, 3)}, Inputs((x(),), {"gain": torch.tensor(1.0)})],
        exporter=exporter,
    )
    assert verdict(cell) == "pass"
    assert {"probes[1]", "rows=1", "columns=15"} <= {output.probe for output in cell.outputs}


@both_exporters
def test_variadic_arguments(check, exporter):
    model = module(lambda self, *rest, **named: rest[0] - rest[1] * named["gain"])
    batch = {0: "batch"}
    cell = check(
        model, (x(), x()), {"gain": x()[0]}, dynamic_shapes=((batch, batch),), exporter=exporter
    )
    assert verdict(cell) == "pass"
    assert "batch=5" in [output.probe for output in cell.outputs]


@pytest.mark.parametrize(
    ("forward", "args"),
    [
        (lambda self, a: a * 2, x()),
        (lambda self, a, b: a - b, [x(), x()]),
        (lambda self, items: items[0] - items[1], [x(), x()]),
        (lambda self, a, b: a - b, {"b": x(), "a": x()}),
        (lambda self, batch: batch["a"] * 2, {"a": x()}),
        (lambda self, batch: batch["a"] * 2, (collections.UserDict(a=x()),)),
        (lambda self, found: found.boxes * 2, Detections(x())),
        (lambda self, pair: pair.first - pair.second, Pair(x(), x())),
        (lambda self, a, b: a - b, (x(),) * 2),
    ],
)
def test_ways_to_give_arguments(check, forward, args):
    assert verdict(check(module(forward), args, exporter=TS)) == "pass"


@both_exporters
def test_nested_outputs(check, exporter):
    def forward(self, x):
        y = x * 2
        return {"add": Pair(y, y), "none": None, "x": x, "mul": (y + 1) * 3, "more": [(y.max(1),)]}

    cell = check(module(forward), x(), exporter=exporter)
    assert verdict(cell) == "pass"
    assert names(cell) == [
        *("add_first", "add_second", "x", "mul"),
        *("more_0_0_values", "more_0_0_indices"),
    ]


@both_exporters
def test_dataclass_and_python_number_outputs(check, exporter):
    model = module(lambda self, x: (Detections(x * 2), x.shape[0], 1.5, "label"))
    cell = check(model, x(), dynamic_shapes=({0: "batch"},), exporter=exporter)
    assert verdict(cell) == "pass"
    assert names(cell) == ["output_0_boxes", "output_1", "output_2"]
    assert "through a wrapper" in cell.notes[0]


@pytest.mark.parametrize("backend", ["ort", pytest.param("tvm", marks=needs_tvm)])
def test_every_dtype(check, backend):
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool]
    dtypes += [getattr(torch, f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)]
    tensors = [(torch.rand(2, 3) * 9).to(dtype) for dtype in dtypes]
    cell = check(module(lambda self, xs: [x.t() for x in xs]), (tensors,), backend=backend)
    assert verdict(cell) == "pass"
    assert len(names(cell)) == len(dtypes)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_sorted_unsigned_numbers_can_be_probed(check, dtype):
    counts = torch.arange(12).view(2, 6).to(dtype)
    cell = check(module(lambda self, x: x.float()), (counts,), dynamic_shapes=({1: "n"},))
    assert verdict(cell) == "pass"


@pytest.mark.parametrize("values", [[[3]], [[0, 1, 2, 3]], [[5, 1, 3]]])
def test_unsigned_integers_of_any_structure_are_probed(check, values):
    own = graph("g (uint32[a,b] x) => (uint32[b,a] y) { y = Transpose(x) }")
    assert verdict(check(torch.t, torch.tensor(values).to(torch.uint32), onnx_model=own)) == "pass"


def test_complex_numbers(check):
    cell = check(module(lambda self, z: z * z), torch.randn(3, dtype=torch.complex64))
    assert verdict(cell) == "pass"


@both_exporters
def test_model_and_inputs_are_left_as_found(check, exporter):
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
            self.register_buffer("in_place", torch.zeros(3))
            self.register_buffer("rebound", torch.zeros(3))
            self.calls, self.history = 0, []

        def forward(self, x):
            self.in_place += 1
            self.rebound = self.rebound + 1
            self.calls += 1
            self.history.append(1)
            return self.body(x.mul_(2)) + self.in_place + self.rebound + self.calls

    model, example = Restless(), x()
    model.body[0].eval()
    before, original = copy.deepcopy(model), example.clone()
    cell = check(model, example, exporter=exporter)
    assert verdict(cell) == "fail validate error"
    assert "keeps state in 'calls', 'in_place', 'rebound':" in cell.message
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert (model.calls, model.history) == (0, [])
    assert torch.equal(example, original)


@both_exporters
def test_functions_put_the_modules_behind_them_in_eval_mode(check, exporter):
    net = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    assert verdict(check(lambda x: net(x) + 1, x(), exporter=exporter)) == "pass"
    assert net.training


def test_other_callables(check):
    net = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    nets = {"a": net}
    callables = [net.forward, functools.partial(nn.Sequential.forward, net), torch.tanh]
    for model in [*callables, lambda x: nets["a"](x)]:
        assert verdict(check(model, x(), exporter=TS)) == "pass"


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot script modules")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_modules(check):
    net = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    frozen = torch.jit.freeze(torch.jit.script(copy.deepcopy(net).eval()))
    for model in (torch.jit.script(net), frozen):
        assert verdict(check(model, x(), exporter=TS)) == "pass"


def test_padded_transformer_is_no_false_alarm(check):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    padding = torch.tensor([[False, False, True], [False] * 3])
    cell = check(
        nn.TransformerEncoder(layer, 1), torch.randn(2, 3, 8), {"src_key_padding_mask": padding}
    )
    assert verdict(cell) == "pass"


def test_export_options_reach_the_exporter(check):
    model = module(lambda self, p: torch.log(p + 1e-8))
    p = torch.tensor([0.0, 0.25, 0.75])
    options = {"optimize": False, "input_names": ["theirs"], "output_names": ["out"]}
    cell = check(model, p, export_options=options, opset=18)
    assert (verdict(cell), cell.opset, names(cell)) == ("pass", 18, ["output"])


class DynamicCache:
    pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": (np.ones(3),)}, "argument 'x' is a ndarray, which cannot be exported. Convert"),
        ({"args": ({"k": object()},)}, "argument 'x_k' is a object"),
        ({"args": torch.eye(2).to_sparse()}, "argument 'x' is a sparse"),
        ({"args": (x(), x())}, "does not fit the model's parameters 'x'"),
        ({"model": {"weight": 1}}, "must be a torch module or a function"),
        ({"model": nn.LazyLinear(2)}, "call it once first"),
        ({"model": nn.Linear(3, 3, device="meta")}, "load real ones first"),
        ({"model": torch.add, "args": (x(), x()), "probes": (x(), x())}, "is a whole call"),
        ({"model": lambda x: None}, "the model returns no tensor"),
        ({"model": lambda x: {"past": DynamicCache()}}, "output 'past' is a DynamicCache, which"),
        ({"postprocess": lambda outputs, inputs: None}, "postprocess returns no tensor"),
        ({"probes": [(x().double(),)]}, "in probes[0], 'x' must be a torch.float32 tensor"),
        ({"probes": [([x()],)]}, "Another structure needs its own export"),
        ({"model": lambda x, n: x * n, "args": (x(), 1), "probes": [{"n": 2}]}, "changes 'n'"),
        ({"dynamic_shapes": {"xx": {0: "b"}}}, "unknown input 'xx'; did you mean 'x'?"),
        ({"dynamic_shapes": {0: "b"}}, "Write ({0: 'batch'},)"),
        ({"dynamic_shapes": ({2: "b"},)}, "names axis 2, but it has 2 dimensions"),
        ({"exporter": "jit"}, "unknown exporter"),
        ({"export_options": {"dynamo": False}}, "use exporter="),
        ({"export_options": {"optimise": False}}, "did you mean 'optimize'?"),
        ({"onnx_model": "none.onnx"}, "there is no file"),
        ({"onnx_model": "a.onnx", "opset": 18}, "takes the place of"),
    ],
)
def test_anything_else_names_the_argument_and_the_remedy(check, options, message):
    cell = check(**{"model": lambda x: x * 2, "args": (x(),), **options})
    assert verdict(cell) == "fail reference error"
    assert message in cell.message


def test_output_named_like_a_weight(check):
    model = module(lambda self, x: {"scale": x * self.scale}, scale=nn.Parameter(torch.randn(3)))
    assert verdict(check(model, x())) == "pass"

"""Real failures of each kind. Every remedy is taken from the printed text, and pasted."""

import copy
import dataclasses
import os
import re
import runpy
import signal
import time
import types
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_onnxcompat.core.tolerance import Tolerance
from pytest_onnxcompat.diagnose.investigate import Investigation
from pytest_onnxcompat.diagnose.remedies.trials import Trials
from pytest_onnxcompat.report.account import account
from tests.diagnose.pasting import paste, printed_remedy
from tests.diagnose.picky import Refuses
from tests.harness import open_resources
from tests.helpers import TS, graph, module, needs_rtx, needs_tvm, verdict

pytestmark = pytest.mark.usefixtures("no_reproducer")
FLOORED = {"model": lambda a, b: a // b, "args": (torch.tensor([-7, 7]), torch.tensor([2, 2]))}
X = torch.linspace(-1, 1, 6).reshape(2, 3)


def test_epsilon_that_the_optimiser_deletes(mend):
    cell, best = mend(model=lambda p: (p + 1e-8).log(), args=torch.tensor([0, 0.5, 0.9]))
    assert best.change == 'export_options={"optimize": False}'
    assert (
        cell.diagnosis.evidence
        == "its optimiser: the graph is right with export_options={'optimize': False}"
    )
    session = onnxruntime.InferenceSession(Path(cell.diagnosis.artifacts, "mended.onnx"))
    assert np.isfinite(session.run(None, {"p": np.zeros(3, "float32")})).all()
    assert Path(cell.diagnosis.artifacts, "remedy.py").read_text() == best.code


def test_recurrence_is_decomposed_at_the_price_of_its_length(mend, only):
    only("decomposition narrower_axes")
    shapes = ({0: "length", 1: "batch"},)
    cell, best = mend(
        "picky",
        model=nn.GRU(2, 2),
        args=torch.randn(2, 2, 2),
        dynamic_shapes=shapes,
        exporter=TS,  # dynamo takes half a minute over a GRU of dynamic length
        opset=18,
    )
    assert best.change == 'exporter=export, opset=None, dynamic_shapes={"input": {1: "batch"}}'
    assert best.price.startswith("axis 0 of 'input' (length) is fixed at 2; ")
    mended = onnx.load(Path(cell.diagnosis.artifacts, "mended.onnx"))
    assert (mended.opset_import[0].version, mended.graph.input[0].name) == (18, "input")
    assert "decompose" not in account(cell).partition("in vain:")[2]


def test_axis_that_only_looks_dynamic_is_a_price(mend, only):
    only("decomposition")
    options = {"dynamic_shapes": ({0: "n"},), "auto_probes": False, "exporter": TS}
    _, best = mend("picky", model=nn.GRU(1, 1), args=torch.randn(2, 1, 1), **options)
    assert "axis 0 of 'input' is fixed at 2" in best.price


def up_and_down(x):
    y = F.interpolate(F.avg_pool2d(x, 4), scale_factor=4)
    return x + (y if y.shape[2:] == x.shape[2:] else F.interpolate(y, x.shape[2:]))


def test_axes_are_narrowed_to_the_sizes_that_are_right(mend, only):
    only("narrower_axes")
    shapes = ({0: "batch", 2: "h", 3: "w"},)
    _, best = mend(
        model=up_and_down, args=torch.randn(2, 1, 8, 8), dynamic_shapes=shapes, exporter=TS
    )
    dims = '2: 4 * torch.export.Dim("h"), 3: 4 * torch.export.Dim("w")'
    assert best.change == f'dynamic_shapes={{"x": {{0: "batch", {dims}}}}}'
    assert "axis 2 of 'x' (h) must be a multiple of 4" in best.price


def test_axis_is_narrowed_to_the_exporters_own_guard_even_if_torch_cannot_prove_it(mend, only):
    def chunked(x, mask):
        padded = x.shape[0] + (32 - x.shape[0] % 32) % 32
        return mask * (x.sin() if padded == 32 else x.cos())

    only("no_limits narrower_axes")
    _, best = mend(model=chunked, args=tuple(X), dynamic_shapes=({0: "n"}, {0: "n"}))
    axes = '{0: torch.export.Dim("n", max=32)}'
    assert best.change == f'exporter=export, dynamic_shapes={{"x": {axes}, "mask": {axes}}}'
    assert best.what == "declare narrower axes (at most 32) and export without those limits"
    assert "the graph's axes get torch's own names" in best.price


def test_guard_gives_the_limit_even_if_its_probe_had_to_take_a_larger_size(mend, only):
    def chunked(x):
        if not torch.compiler.is_exporting() and len(x) == 65:
            raise ValueError("not this size")
        padded = x.shape[0] + (64 - x.shape[0] % 64) % 64
        return x.sin() if padded == 64 else x.cos()

    only("no_limits narrower_axes")
    cell, best = mend(model=chunked, args=X[0], dynamic_shapes=({0: "n"},))
    assert "n=65" not in [fault.probe for fault in cell.faults]
    assert "must be at most 64" in best.price


def test_fixed_sizes_need_no_exporter_for_the_limits_that_were_tried_before(mend, only):
    only("no_limits narrower_axes")
    _, best = mend(
        model=lambda x: x.sin() if x.numel() % 30 == 0 and x.numel() < 31 else x.cos(),
        args=torch.randn(5, 6),
        dynamic_shapes=({0: "h", 1: "w"},),
    )
    assert (best.what, best.change) == ("fix sizes", "dynamic_shapes=None")


def test_axis_that_cannot_vary_is_fixed_and_not_left_to_look_dynamic(mend, only):
    only("other_exporter narrower_axes")
    cell, best = mend(model=nn.Linear(3, 2), args=X, dynamic_shapes=({0: "batch", 1: "width"},))
    assert best.change == 'dynamic_shapes={"input": {0: "batch"}}'
    assert [r.works for r in cell.remedies if r.kinds == ("other_exporter",)] == [True]


def test_production_export_may_give_its_keywords_in_any_order(mend, only, tmp_path):
    only("decomposition")
    model = module(lambda _, scores, bias: F.logsigmoid(scores) + bias)
    kwargs = {"bias": torch.ones(1, 3), "scores": X * 50}
    cell, _ = mend(model=model, kwargs=kwargs, dynamic_shapes={"scores": {0: "n"}})
    export = runpy.run_path(Path(cell.diagnosis.artifacts, "remedy.py"))["export"]
    export(model.eval(), (), kwargs, tmp_path / "model.onnx")
    kwargs["scores"] = torch.linspace(-9, 9, 12).reshape(4, 3)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    [output] = session.run(None, {name: x.numpy() for name, x in kwargs.items()})
    np.testing.assert_allclose(output, model(**kwargs), atol=1e-5)


def test_remedy_that_gives_up_less_is_preferred(mend):
    mean = lambda x: x.sum(0) / int(x.shape[0]) if torch.jit.is_tracing() else x.mean(0)  # noqa: E731
    cell, best = mend(model=mean, args=X, dynamic_shapes=({0: "n"},), exporter=TS)
    working = [remedy for remedy in cell.remedies if remedy.works]
    assert [remedy.change for remedy in working] == ["dynamic_shapes=None", 'exporter="dynamo"']
    assert re.fullmatch(
        r".* is fixed at 2; it was checked on \d probes instead of \d", working[0].price
    )
    assert best is working[1]


@pytest.mark.parametrize("length", ["length", torch.export.Dim("length")], ids=["name", "Dim"])
def test_only_the_axis_that_stops_the_export_is_fixed(mend, only, length):
    only("narrower_axes")
    summed = lambda x: sum(x[:, i] for i in range(x.shape[1]))  # noqa: E731
    shapes = ({0: "batch", 1: length},)
    cell, best = mend(model=summed, args=X, dynamic_shapes=shapes, auto_probes=False)
    assert (cell.stage, best.change) == ("export", 'dynamic_shapes={"x": {0: "batch"}}')


def test_operator_whose_translation_raises_is_named_and_decomposed(mend):
    def attend(x):  # the exporter's translation wants a batch and heads
        return F.scaled_dot_product_attention(x, x, x)

    cell, best = mend(model=attend, args=X[None], auto_probes=False)
    assert cell.diagnosis.op_type == "aten.scaled_dot_product_attention.default"
    assert best.what == "decompose aten.scaled_dot_product_attention"


def test_graph_that_exports_and_is_wrong_is_no_remedy(check):
    cell = check(lambda x: x / 255 if x.max() > 1 else x * 1, X.abs())
    assert verdict(cell) == "fail export error"
    assert [(r.change, r.works) for r in cell.remedies] == [('exporter="torchscript"', False)]
    assert "guess:     write that line's branch with torch.where" in account(cell)
    assert not Path(cell.diagnosis.artifacts, "mended.onnx").exists()


def test_fault_of_values_is_not_hidden_by_fixing_sizes(check, only):
    only("narrower_axes")
    scale = lambda x: x / 255 if x.max() > 1 else x * 1  # noqa: E731
    cell = check(scale, X.abs(), dynamic_shapes=({0: "n"},), exporter=TS)
    assert (verdict(cell), cell.remedies) == ("fail compare mismatch", ())


def test_star_is_a_price_and_no_remedy_in_a_strict_run(check, mend, with_settings):
    def secret(x):
        return x.cos() if (x.sum() * 1e4).round() == 123456789 else x.sin()

    _, best = mend(model=secret, args=X)
    assert (best.change, "a star, since" in best.price) == ('exporter="torchscript"', True)
    with_settings(is_strict=True)
    assert not any(remedy.works for remedy in check(secret, X).remedies)


def test_float32_is_tried_on_a_copy(check, resources):
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Sigmoid()).bfloat16(), X.bfloat16()
    before = copy.deepcopy(model.state_dict())
    cell = check(model, x, exporter=TS)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert printed_remedy(cell) == [
        "model.float()",
        "# and .float() on the input 'input', in every call",
    ]
    assert paste(cell, resources, model=model, args=x, exporter=TS).status == "pass"


def test_experts_of_a_transformers_model(check, resources):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "moe_intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 16}
    config = transformers.Qwen3MoeConfig(**sizes, num_experts=2, num_experts_per_tok=1)
    inner = transformers.Qwen3MoeModel(config)
    model = module(lambda self, ids: self.inner(ids, use_cache=False)[0], inner=inner)
    arguments = {"model": model, "args": torch.randint(16, (1, 3)), "auto_probes": False}
    before = inner.config._experts_implementation
    cell = check(**arguments)
    assert (verdict(cell), inner.config._experts_implementation) == ("fail export error", before)
    line = 'model.get_submodule("inner").set_experts_implementation("batched_mm")'
    assert (printed_remedy(cell), "guess:" in account(cell)) == ([line], False)
    assert paste(cell, resources, **arguments).status == "pass"


class Attending(nn.Module):
    """As a transformers model whose default attention cannot be traced."""

    def __init__(self):
        super().__init__()
        self.config = types.SimpleNamespace(_attn_implementation="sdpa")

    def set_attn_implementation(self, name):
        self.config._attn_implementation = name

    def forward(self, x):
        is_exported = torch.jit.is_tracing() or torch.compiler.is_exporting()
        if is_exported and self.config._attn_implementation != "eager":
            raise ValueError("no")
        return x * 2


def test_attention_is_changed_on_a_copy(check, resources):
    cell = check(model := Attending(), X, exporter=TS)
    assert printed_remedy(cell) == ['model.set_attn_implementation("eager")']
    assert model.config._attn_implementation == "sdpa"
    assert paste(cell, resources, model=model, args=X, exporter=TS).status == "pass"


def needs_no_gradients(self, x):
    if torch.is_grad_enabled():
        raise ValueError("Cannot view a tensor with these strides")
    return self.linear(x)


def test_gradients_are_turned_off(mend):
    _, best = mend(model=module(needs_no_gradients, linear=nn.Linear(3, 2)), args=X, exporter=TS)
    assert (best.change, best.price) == ("@torch.no_grad()", None)


def test_two_changes_where_the_first_moves_the_failure_on(mend):
    model = module(needs_no_gradients, linear=nn.Linear(3, 2).bfloat16())
    cell, best = mend(model=model, args=X.bfloat16(), exporter=TS)
    assert best.change.splitlines()[:2] == ["@torch.no_grad()", "model.float()"]
    assert [r.change for r in cell.remedies if r.leads_to_best] == ["@torch.no_grad()"]
    assert account(cell).count("@torch.no_grad()") == 1  # so it was not in vain


def test_data_that_can_be_read_only_once_is_not_left_out_of_a_trial(check):
    cell = check(**FLOORED, data=iter([FLOORED["args"]]), exporter=TS)
    assert (cell.status, cell.remedies) == ("fail", ())
    assert "can be read only once: give a list" in account(cell)


@pytest.mark.parametrize("disaster", [os.abort, lambda: time.sleep(1000)], ids=["crash", "hang"])
def test_trial_export_that_crashes_or_hangs_costs_nothing(check, with_settings, disaster):
    def model(x):
        if torch.compiler.is_exporting():
            raise ValueError("no")
        return disaster() if torch.jit.is_tracing() else x * 2

    with_settings(diagnose_seconds=None if disaster is os.abort else 1)
    cell = check(model, X)
    assert verdict(cell) == "fail export error"
    if disaster is os.abort:
        assert [(r.change, r.works) for r in cell.remedies] == [('exporter="torchscript"', False)]
    else:  # which is not called a vain attempt, since it may only be slow
        assert cell.remedies == ()
        assert "no time to use the other exporter: --onnx-diagnose=" in account(cell)


def test_trial_export_that_the_system_kills_was_not_in_vain(check):
    def model(x):
        if torch.compiler.is_exporting():
            raise ValueError("no")
        return os.kill(os.getpid(), signal.SIGKILL) if torch.jit.is_tracing() else x * 2

    cell = check(model, X)
    assert (cell.remedies, "not enough memory" in account(cell)) == ((), True)


def test_constants_of_a_given_graph_are_folded(mend):
    given = graph("""g (float[3] x) => (float[3] y) <float z = {0}, float n = {3}, float o = {1}> {
        r = Range(z, n, o) y = Add(x, r)
    }""")
    cell, best = mend("picky", model=lambda x: x + torch.arange(3), args=X[0], onnx_model=given)
    assert (best.change, best.has_code) == ("transform=fold", True)
    assert "torch" not in Path(cell.diagnosis.artifacts, "remedy.py").read_text()


def test_definitions_are_inlined_until_the_backend_has_all_the_operators(mend, only):
    only("inlining")
    given = graph("g (float[n] x) => (float[n] y) { y = Mish(x) }")
    cell, best = mend("picky", model=F.mish, args=X[0], onnx_model=given, auto_probes=False)
    assert best.change == "transform=inline"
    assert re.findall("definition of (\\w+)", best.what) == ["Mish", "Softplus"]
    mended = onnx.load(Path(cell.diagnosis.artifacts, "mended.onnx"))
    assert mended.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "n"


@pytest.mark.parametrize(
    ("backend", "body", "transform", "kind"),
    [
        ("picky", "{ y = Mish(x) }", None, "inlining"),
        ("ir9", "{ y = Neg(x) }", None, "ir_version"),
        (
            "ort",
            "<float k = {1000}> { a = Mul(x, k) b = Mul(a, a) y = Div(b, k) }",
            "fp16",
            "nodes_in_float32",
        ),
    ],
)
def test_model_that_is_a_file(mend, tmp_path, backend, body, transform, kind):
    onnx.save(graph(f"g (float[n,3] x) => (float[n,3] y) {body}"), path := tmp_path / "m.onnx")
    _, best = mend(backend, model=path, args=X, transform=transform)
    assert best.kinds[0] == kind
    assert "export" not in best.code.partition("def transform(")[2].split('"""')[1].lower()


def test_int8_takes_a_file_that_is_too_old_for_a_scale_in_each_channel(mend, tmp_path):
    # Opset 13 has another Softmax, and so gets this one between a Flatten and a Reshape.
    body = "{ s = Softmax<axis = 1>(x) a = MatMul(s, v) b = Add(a, k) y = MatMul(b, w) }"
    model, rng = (
        graph(f"g (float[n,4,8] x) => (float[n,4,8] y) {body}", 11),
        np.random.default_rng(0),
    )
    weights = {"v": rng.normal(size=(8, 8)), "w": rng.normal(size=(8, 8)), "k": np.eye(8)[0] * 99}
    weights["w"][0] = 0  # so one huge feature takes the whole range of `b`, and is of no use
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(value.astype("float32"), name)
        for name, value in weights.items()
    )
    for node in model.graph.node:
        node.name = f"to_{node.output[0]}"
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    options = {"transform": "int8", "tolerances": [Tolerance(min_cosine=0.99)]}
    cell, best = mend(model=path, auto_probes=False, **options)
    errors = {layer.node: layer.error for layer in cell.diagnosis.layers}
    assert (errors["to_s"] < 1e-5, cell.diagnosis.keep, best.price) == (True, ("to_y",), None)
    assert cell.interface.opsets["ai.onnx"] == 13


def test_invalid_file_has_no_exporter_to_blame(check):
    invalid = graph("g (float[2,3] x) => (float[2,3] y) { y = Add(x, nothing) }")
    assert check(invalid).diagnosis.blame == "file"


def test_dynamic_quantisation_gives_way_to_static(mend):
    given = graph("""g (float[2,3] x) => (float[2,3] y) <float[3,3] w = {1,0,0, 0,1,0, 0,0,1}> {
        q, s, z = DynamicQuantizeLinear(x) d = DequantizeLinear(q, s, z) y = MatMul(d, w)
    }""")
    model = module(lambda self, x: x @ self.w, w=nn.Parameter(torch.eye(3)))
    options = {"onnx_model": given, "tolerances": [Tolerance(min_cosine=0.99)]}
    cell, best = mend("picky", model=model, args=X, auto_probes=False, **options)
    assert best.change == 'exporter="dynamo", transform="int8", onnx_model=None'
    assert "your own export and quantisation are replaced" in best.price
    mended = onnx.load(Path(cell.diagnosis.artifacts, "mended.onnx"))
    assert "QuantizeLinear" in [node.op_type for node in mended.graph.node]


def test_long_sum_is_offered_float64(mend, only):
    only("float64")
    options = {"args": torch.full([2000], 0.3), "exporter": TS, "auto_probes": False}
    _, best = mend(model=lambda x: x.expand(2000, -1).sum(), **options)
    assert best.change == "# and .double() on the input 'x', in every call"
    assert "twice the memory" in best.price


def test_operator_to_decompose_is_known_after_a_transform_has_erased_its_origin(mend, only):
    only("decomposition")
    _, best = mend(model=nn.LogSigmoid(), args=X * 30, transform="slim", auto_probes=False)
    assert best.what == "decompose aten.log_sigmoid"


@pytest.fixture
def slow_trials(monkeypatch):
    """On a clock by which locating takes all that it may, and each trial's backend 100 seconds."""
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    for name in ("runner", "remedies.search"):
        monkeypatch.setattr(f"pytest_onnxcompat.diagnose.{name}.time", clock)
    locate, cell_on = Investigation.run, Trials.cell_on

    def slow_locating(self):
        locate(self)
        clock.now += self._runner.seconds_left

    def slow_backend(self, *arguments):
        clock.now += 100
        return cell_on(self, *arguments)

    monkeypatch.setattr(Investigation, "run", slow_locating)
    monkeypatch.setattr(Trials, "cell_on", slow_backend)


CELU = {"model": nn.CELU(), "args": X, "exporter": TS, "auto_probes": False}


def test_advised_budget_is_enough(check, mend, only, with_settings, slow_trials):
    only("folding inlining")
    with_settings(diagnose_seconds=60)
    cell = check(**CELU, backend="picky")
    assert cell.remedies == ()
    advised = re.search(r"no time to fold .*: --onnx-diagnose=(\d+) is enough", account(cell))
    with_settings(diagnose_seconds=int(advised[1]))
    cell, _ = mend("picky", **CELU)
    assert [remedy.works for remedy in cell.remedies] == [False, True]


def test_likeliest_change_is_not_cut_short_by_the_default_time(check, only, slow_trials):
    only("folding inlining")
    cell = check(**CELU, backend="picky")
    assert [remedy.kinds for remedy in cell.remedies] == [("folding",)]
    assert "no time to inline" in account(cell)


def test_what_mended_the_last_such_failure_is_tried_first(check, only):
    only("folding inlining")
    first, second = (check(**CELU, name=name, backend="picky") for name in "ab")
    assert [remedy.works for remedy in first.remedies] == [False, True]
    assert [remedy.kinds for remedy in second.remedies] == [("inlining",)]
    other = check(**CELU | {"model": nn.Softplus()}, name="c", backend="picky")
    assert other.remedies[0].kinds == ("folding",)


def test_fixed_sizes_come_first_where_the_reduced_graph_works_with_them(check):
    options = {"dynamic_shapes": ({0: "n"},), "exporter": TS, "auto_probes": False}
    first = check(torch.tanh, X, backend="works", **options).remedies[0]
    assert (first.change, first.works) == ("dynamic_shapes=None", True)


def test_ir_version_follows_the_checks_own_transform(mend):
    given = graph("g (float[3] x) => (float[3] y) { y = Neg(x) }")
    _, best = mend("ir9", model=torch.neg, args=X[0], onnx_model=given, transform="slim")
    assert best.change == 'transform=["slim", "ir9"]'


def test_change_that_uncovers_another_failure_says_so_and_is_no_guess(check, resources):
    given = graph("g (float[3] x) => (float[3] y) { y = Abs(x) }")
    cell = check(torch.neg, X[0], onnx_model=given, backend="ir9", resources=resources)
    text = account(cell)
    assert 'in vain:   transform="ir9" (gets past this, and then fails at stage compare)' in text
    assert (bool(cell.faults[0].hint), "guess:" in text) == (True, False)


def test_star_of_a_model_that_samples_does_not_prolong_the_search(check, resources):
    noisy = lambda x: x + torch.randn_like(x)  # noqa: E731
    cell = check(noisy, X, backend="ir9", resources=resources)
    [remedy] = cell.remedies
    assert (remedy.change, remedy.works) == ('transform="ir9"', True)
    assert remedy.price == "a star, as for every graph of a model that samples"


def test_decomposition_keeps_to_the_outputs_that_are_picked(mend, only):
    only("decomposition")

    class Several(nn.CELU):
        def forward(self, x):
            every = super().forward(x)
            return {"none": None, "every": every, "unused": x * 2, "last": every[-1]}

    options = {"outputs": ["last", "every"], "auto_probes": False}
    cell, _ = mend("picky", model=Several(), args=X, **options)
    mended = onnx.load(Path(cell.diagnosis.artifacts, "mended.onnx"))
    assert [output.name for output in mended.graph.output] == ["last", "every"]


@needs_tvm
def test_variant_of_the_backend(mend, only):
    only("backend_options")
    options = {"dynamic_shapes": ({0: "n"},), "auto_probes": False, "exporter": TS}
    model, probes = lambda x: (x[1:] + x[:-1]).relu(), [(torch.rand(3),)]
    _, best = mend("tvm", model=model, args=torch.rand(4), probes=probes, **options)
    assert best.change == '@pytest.mark.onnx_options("tvm", static_shapes=True)'


@needs_rtx
def test_nodes_in_float32_are_only_built_without_a_gpu(mend, resources):
    if not resources.pool.workers["trt"].runtime().cannot_run:
        pytest.skip("this machine can run TensorRT")
    norm = lambda x: x / (x * x).mean().sqrt()  # noqa: E731
    cell, best = mend("trt", model=norm, args=X * 500, exporter=TS, transform="fp16")
    assert (best.is_only_built, "/Mul" in cell.diagnosis.keep) == (True, True)
    assert "only built on trt, which cannot run here; passes on onnxruntime (" in account(cell)


def test_fewest_nodes_are_kept_out_of_int8(mend):
    model = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    with torch.no_grad():  # one huge feature takes the whole range of the last layer's input
        model[1].bias[0], model[2].weight[:, 0] = 1000, 0
    tolerances = [Tolerance(min_cosine=0.999)]
    cell, _ = mend(model=model, args=X, exporter=TS, transform="int8", tolerances=tolerances)
    assert cell.diagnosis.keep == ("/2/Gemm",)


def sliced_by_rate(self, x):
    return self.layers(x)[: (x[0, 0] * 1.6).long()], x


def looked_up(self, x):
    return self.table[(x.abs() * 409.1).long()] + self.layers(x), x


@pytest.mark.parametrize("forward", [sliced_by_rate, looked_up])
def test_float_that_becomes_an_integer_is_kept_under_its_own_name(mend, forward):
    layers = nn.Sequential(*(nn.Linear(3, 3) for _ in range(4)))
    model = module(forward, layers=layers, table=torch.randn(4096))
    x = torch.cat([torch.full((1, 3), 10.0), torch.rand(19, 3) * 10])
    options = {"outputs": ["output_0"], "transform": "fp16", "auto_probes": False}
    found = mend(model=model, args=x, exporter=TS, **options)[0].diagnosis
    assert {"/Mul"} <= set(found.keep) <= {"/Abs", "/Mul", "/Cast"}  # with no wrapper's prefix
    assert (found.op_type, found.module) == ("Mul", "")


def test_remedy_that_breaks_another_backend_says_so(mend, only):
    only("opset")
    backends = {"no-gelu": Refuses("Gelu"), "no-erf": Refuses("Erf")}
    with open_resources(backends, selected=tuple(backends)) as both:
        _, best = mend("no-gelu", both, model=nn.GELU(), args=X, exporter=TS)
    assert best.change == "opset=18"
    assert "it breaks no-erf, at stage load" in best.price


@pytest.mark.parametrize("largest", [640, 1], ids=["pixels", "fractions"])
def test_no_tolerance_is_offered_for_scores_that_int8_has_erased(check, no_remedies, largest):
    quantised = graph(f"""g (float[1,20,5] x) => (float[1,20,5] y)
        <float s = {{{largest / 127}}}, int8 z = {{0}}> {{
        q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)
    }}""")
    detections = torch.rand(1, 20, 5) * torch.tensor([largest] * 4 + [1])
    text = account(check(lambda x: x * 1, detections, onnx_model=quantised, auto_probes=False))
    assert ("'output'[:, :, 4] is all zero" in text) == (largest == 640)
    assert ("min_cosine=" in text) == (largest == 1)


def test_remedy_for_a_test_with_its_own_assertions_says_what_was_not_run(project):
    source = """
        def test_own(onnx_export, onnx_backend):
            model, x = nn.Linear(3, 2).bfloat16(), X.bfloat16()
            {}
            onnx_backend.load(onnx_export(model, x, exporter="torchscript"))(x)
    """
    project.tests(source.format(""))
    [cell] = project.run("--onnx-diagnose=auto", "--onnx-report=page.html").cells.values()
    [remedy] = cell["remedies"]
    assert "only the example was compared, not the test's own assertions" in remedy["price"]
    assert "use float32: passes on ort" in (project.path / "page.html").read_text()
    project.tests(source.format(f"x = x.float(); {remedy['change'].splitlines()[0]}"))
    project.run().assert_outcomes(passed=1)


def test_remedy_is_probed_at_the_limits_of_the_graph_that_it_replaces(check, only):
    def model(x):  # dynamo's graph is refused, and torchscript's is wrong past dynamo's limit
        if torch.compiler.is_exporting():
            return x.sin() if len(x) <= 700 else x
        return (x[:700] if torch.jit.is_tracing() else x).cos()

    only("other_exporter")
    cell = check(model, X[0], dynamic_shapes=({0: "n"},), backend="picky")
    assert [(r.change, r.works) for r in cell.remedies] == [('exporter="torchscript"', False)]


@dataclasses.dataclass
class Pair:
    scores: torch.Tensor
    scale: int


def of_dataclass(_, pair):
    return Pair(F.logsigmoid(pair.scores) * pair.scale, pair.scale)


def only_for_onnx(_, x):
    is_for_onnx = torch.onnx.is_in_onnx_export()
    return F.logsigmoid(x if is_for_onnx else torch.from_numpy(x.numpy()))


@pytest.mark.parametrize(
    "arguments",
    [
        {"model": module(of_dataclass), "args": (Pair(X * 50, 2),)},
        {"model": module(only_for_onnx), "args": X * 50},
        {"model": nn.LogSigmoid(), "args": X[:1] * 50, "dynamic_shapes": ({0: "n"},)},
        {
            "model": module(lambda _, x, past: torch.cat([past, F.logsigmoid(x)])),
            "args": (X * 50, X[:0]),
            "carry": {"past": "output"},
            "steps": 2,
        },
    ],
    ids=["dataclass", "asks", "batch of one", "growing state"],
)
def test_decomposition_captures_whatever_the_checks_own_export_did(mend, only, arguments):
    only("decomposition")
    _, best = mend(**arguments, auto_probes=False)
    assert (best.what, "fixed" in best.price) == ("decompose aten.log_sigmoid", False)


def test_decomposition_that_never_ran_was_not_in_vain(check, only):
    only("decomposition")
    branching = lambda x: F.celu(x if x.max() > 0 else -x)  # noqa: E731
    cell = check(branching, X, exporter=TS, auto_probes=False, backend="picky")
    assert cell.remedies == ()
    assert "could not try to decompose aten.celu" in account(cell)


def test_no_words_are_both_the_remedy_and_in_vain(mend, only):
    only("narrower_axes fixed_sizes")

    def model(x):  # the rows stop the export, and the columns then make the graph wrong
        total = sum(x[i] for i in range(x.shape[0]))
        return total / (3 if torch.compiler.is_exporting() else x.shape[1])

    cell, best = mend(model=model, args=X, dynamic_shapes=({0: "rows", 1: "columns"},))
    assert [remedy.works for remedy in cell.remedies] == [False, True]
    assert cell.remedies[0].what != best.what

"""Real failures of each kind. Every remedy is taken from the printed text, and pasted."""

import copy
import os
import re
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

from pytest_onnxcompat.backends.pool import builtin_backends
from pytest_onnxcompat.core.tolerance import Tolerance
from pytest_onnxcompat.report.account import account
from tests.diagnose.pasting import paste, printed_remedy
from tests.diagnose.picky import Refuses
from tests.harness import open_resources
from tests.helpers import TS, graph, module, needs_rtx, needs_tvm, verdict

FLOORED = {"model": lambda a, b: a // b, "args": (torch.tensor([-7, 7]), torch.tensor([2, 2]))}
X = torch.linspace(-1, 1, 6).reshape(2, 3)


@pytest.fixture(scope="module")
def resources():
    picky = {"no-range": Refuses("Range"), "no-gru": Refuses("GRU"), "ir9": Refuses(ir_version=10)}
    with open_resources({**builtin_backends(), **picky}) as resources:
        yield resources


@pytest.fixture(autouse=True)
def _no_reproducer(monkeypatch):
    monkeypatch.setattr("pytest_onnxcompat.diagnose.diagnosis._leave_reproducer", lambda *_: None)


@pytest.fixture
def mend(check, resources):
    """The failed cell and its best remedy, once that has passed by being pasted."""

    def mend(backend="ort", resources=resources, **arguments):
        cell = check(**arguments, backend=backend, resources=resources)
        assert (cell.status, bool(printed_remedy(cell))) == ("fail", True), account(cell)
        [best] = [remedy for remedy in cell.remedies if remedy.is_best]
        pasted = paste(cell, resources, **arguments)
        assert pasted.status == ("built" if best.is_only_built else "pass"), pasted.message
        assert all(star in cell.unchecked or star in best.price for star in pasted.unchecked)
        return cell, best

    return mend


def test_epsilon_that_the_optimiser_deletes(mend):
    cell, best = mend(model=lambda p: (p + 1e-8).log(), args=torch.tensor([0, 0.5, 0.9]))
    assert best.change == 'export_options={"optimize": False}'
    assert cell.diagnosis.evidence == "its optimiser: right with export_options={'optimize': False}"
    session = onnxruntime.InferenceSession(Path(cell.diagnosis.artifacts, "mended.onnx"))
    assert np.isfinite(session.run(None, {"p": np.zeros(3, "float32")})).all()
    assert not Path(cell.diagnosis.artifacts, "remedy.py").exists()


def test_recurrence_is_decomposed_at_the_price_of_its_length(mend, monkeypatch):
    monkeypatch.setattr("pytest_onnxcompat.diagnose.remedies.likely._REFUSED", "DECOMPOSITION")
    shapes = ({0: "length", 1: "batch"},)
    cell, best = mend(
        "no-gru",
        model=nn.GRU(2, 2),
        args=torch.randn(2, 2, 2),
        dynamic_shapes=shapes,
        opset=18,
    )
    assert best.change == 'exporter=export, opset=None, dynamic_shapes={"input": {1: "batch"}}'
    assert best.price.startswith("axis 0 of 'input' (length) is fixed at 2; ")
    mended = onnx.load(Path(cell.diagnosis.artifacts, "mended.onnx"))
    assert (mended.opset_import[0].version, mended.graph.input[0].name) == (18, "input")
    assert "decompose" not in account(cell).partition("in vain:")[2]


def test_axis_that_only_looks_dynamic_is_a_price(mend, monkeypatch):
    monkeypatch.setattr("pytest_onnxcompat.diagnose.remedies.likely._REFUSED", "DECOMPOSITION")
    options = {"dynamic_shapes": ({0: "n"},), "auto_probes": False, "exporter": TS}
    _, best = mend("no-gru", model=nn.GRU(1, 1), args=torch.randn(2, 1, 1), **options)
    assert "axis 0 of 'input' is fixed at 2" in best.price


def up_and_down(x):
    y = F.interpolate(F.avg_pool2d(x, 4), scale_factor=4)
    return x + (y if y.shape[2:] == x.shape[2:] else F.interpolate(y, x.shape[2:]))


def test_axes_are_narrowed_to_the_sizes_that_are_right(mend, monkeypatch):
    monkeypatch.setattr("pytest_onnxcompat.diagnose.remedies.likely._WRONG_GRAPH", "AXES")
    shapes = ({0: "batch", 2: "h", 3: "w"},)
    _, best = mend(
        model=up_and_down, args=torch.randn(2, 1, 8, 8), dynamic_shapes=shapes, exporter=TS
    )
    dims = '2: 4 * torch.export.Dim("h"), 3: 4 * torch.export.Dim("w")'
    assert best.change == f'dynamic_shapes={{"x": {{0: "batch", {dims}}}}}'
    assert "axis 2 of 'x' (h) must be a multiple of 4" in best.price


def test_remedy_that_gives_up_less_is_preferred(mend):
    mean = lambda x: x.sum(0) / int(x.shape[0]) if torch.jit.is_tracing() else x.mean(0)  # noqa: E731
    cell, best = mend(model=mean, args=X, dynamic_shapes=({0: "n"},), exporter=TS)
    working = [remedy for remedy in cell.remedies if remedy.works]
    assert [remedy.change for remedy in working] == ["dynamic_shapes=None", 'exporter="dynamo"']
    assert re.fullmatch(
        r".* is fixed at 2; it was checked on \d probes instead of \d", working[0].price
    )
    assert best is working[1]


def test_graph_that_exports_and_is_wrong_is_no_remedy(check):
    cell = check(lambda x: x / 255 if x.max() > 1 else x * 1, X.abs())
    assert verdict(cell) == "fail export error"
    assert [(r.change, r.works) for r in cell.remedies] == [('exporter="torchscript"', False)]
    assert "guess:     write that line's branch with torch.where" in account(cell)
    assert not Path(cell.diagnosis.artifacts, "mended.onnx").exists()


def test_fault_of_values_is_not_hidden_by_fixing_sizes(check, monkeypatch):
    monkeypatch.setattr("pytest_onnxcompat.diagnose.remedies.likely._WRONG_GRAPH", "AXES")
    scale = lambda x: x / 255 if x.max() > 1 else x * 1  # noqa: E731
    cell = check(scale, X.abs(), dynamic_shapes=({0: "n"},), exporter=TS)
    assert (verdict(cell), cell.remedies) == ("fail compare mismatch", ())


def test_star_is_a_price_and_no_remedy_in_a_strict_run(check, mend):
    def secret(x):
        return x.cos() if (x.sum() * 1e4).round() == 123456789 else x.sin()

    _, best = mend(model=secret, args=X)
    assert (best.change, "a star, since" in best.price) == ('exporter="torchscript"', True)
    with open_resources(is_strict=True) as strict:
        assert not any(remedy.works for remedy in check(secret, X, resources=strict).remedies)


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
    _, best = mend(model=model, args=X.bfloat16(), exporter=TS)
    assert best.change.splitlines()[:2] == ["@torch.no_grad()", "model.float()"]


def test_data_that_can_be_read_only_once_is_not_left_out_of_a_trial(check):
    cell = check(**FLOORED, data=iter([FLOORED["args"]]), exporter=TS)
    assert (cell.status, cell.remedies) == ("fail", ())
    assert "can be read only once: give a list" in account(cell)


@pytest.mark.parametrize("disaster", [os.abort, lambda: time.sleep(1000)], ids=["crash", "hang"])
def test_trial_export_that_crashes_or_hangs_costs_nothing(check, disaster):
    def model(x):
        if torch.compiler.is_exporting():
            raise ValueError("no")
        return disaster() if torch.jit.is_tracing() else x * 2

    with open_resources(diagnose_seconds=4) as hurried:
        cell = check(model, X, resources=hurried)
    assert verdict(cell) == "fail export error"
    if disaster is os.abort:
        assert [(r.change, r.works) for r in cell.remedies] == [('exporter="torchscript"', False)]
    else:  # which is not called a vain attempt, since it may only be slow
        assert cell.remedies == ()
        assert "no time to use the other exporter: --onnx-diagnose=60 should" in account(cell)


def test_constants_of_a_given_graph_are_folded(mend):
    given = graph("""g (float[3] x) => (float[3] y) <float z = {0}, float n = {3}, float o = {1}> {
        r = Range(z, n, o) y = Add(x, r)
    }""")
    cell, best = mend("no-range", model=lambda x: x + torch.arange(3), args=X[0], onnx_model=given)
    assert (best.change, best.has_code) == ("transform=fold", True)
    assert "torch" not in Path(cell.diagnosis.artifacts, "remedy.py").read_text()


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


def test_decomposition_keeps_to_the_outputs_that_are_picked(mend, monkeypatch):
    monkeypatch.setattr("pytest_onnxcompat.diagnose.remedies.likely._REFUSED", "DECOMPOSITION")

    class Recurrent(nn.GRU):
        def forward(self, x):
            every, last = super().forward(x)
            return {"none": None, "every": every, "unused": x * 2, "last": last}

    options = {"outputs": ["last", "every"], "auto_probes": False}
    cell, _ = mend("no-gru", model=Recurrent(1, 1), args=torch.randn(2, 1, 1), **options)
    mended = onnx.load(Path(cell.diagnosis.artifacts, "mended.onnx"))
    assert [output.name for output in mended.graph.output] == ["last", "every"]


@needs_tvm
def test_variant_of_the_backend(mend, monkeypatch):
    monkeypatch.setattr("pytest_onnxcompat.diagnose.remedies.likely._REFUSED", "BACKEND")
    options = {"dynamic_shapes": ({0: "n"},), "auto_probes": False, "exporter": TS}
    model, probes = lambda x: (x[1:] + x[:-1]).relu(), [(torch.rand(3),)]
    _, best = mend("tvm", model=model, args=torch.rand(4), probes=probes, **options)
    assert best.change == "TvmBackend(static_shapes=True)"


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


def test_remedy_that_breaks_another_backend_says_so(mend, monkeypatch):
    monkeypatch.setattr("pytest_onnxcompat.diagnose.remedies.likely._REFUSED", "OPSET")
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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_type_that_the_backend_lacks_is_said_before_the_export(
    check, resources, monkeypatch, no_remedies, dtype
):
    events, export = [], torch.onnx.export
    monkeypatch.setattr(resources, "report", events.append)
    monkeypatch.setattr(torch.onnx, "export", lambda *a, **k: events.append("") or export(*a, **k))
    check(nn.Linear(3, 2).to(dtype), X.to(dtype), exporter=TS)
    assert ("ort refuses even one MatMul in that type" in events[0]) == (dtype is torch.bfloat16)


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

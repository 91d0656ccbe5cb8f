"""The search leaves out work whose result cannot matter, and finds the same without it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from pytest_onnxcompat.model.arguments.call import Call
from pytest_onnxcompat.model.eager import allocation, perturbation
from pytest_onnxcompat.model.eager.runs import Eager
from pytest_onnxcompat.model.eager.tensors import LARGE, is_same
from pytest_onnxcompat.probes.eager.search import EagerSearch as Search
from pytest_onnxcompat.probes.generate import far_sizes, sizes
from pytest_onnxcompat.probes.observe import observer
from tests.helpers import TS, module, verdict


@pytest.fixture
def observed(monkeypatch):
    """The shape and a hash of each input that the search has really run."""
    inputs, run = [], Search._observed

    def noting(search, tensors, **until):
        inputs.extend((tensor.shape, tensor.tobytes()) for tensor in tensors.values())
        return run(search, tensors, **until)

    monkeypatch.setattr(Search, "_observed", noting)
    return inputs


def test_limits_share_their_runs_and_get_the_same_goals(check, monkeypatch, observed):
    def model(x):
        for _ in range(6):
            x = (x.sigmoid() + 1).clamp(min=0.5)  # a limit that no input reaches
        return x

    x = torch.rand(2, 4)
    shared, runs = check(model, x, exporter=TS), len(observed)
    monkeypatch.setattr(Search, "once", lambda search, key, work: work())
    assert check(model, x, exporter=TS).goals == shared.goals
    assert runs < (len(observed) - runs) / 2


def test_run_ends_at_the_point_that_an_input_has_failed_to_change(check, monkeypatch):
    ends = []
    monkeypatch.setattr(torch, "tanh", lambda x: ends.append(None) or x.tanh())

    def model(x):
        return torch.tanh(x.sigmoid().clamp(max=2))

    x = torch.rand(2, 4)
    early, reached, observe = check(model, x, exporter=TS), len(ends), Search.observe
    monkeypatch.setattr(Search, "observe", lambda search, *asked: observe(search, *asked[:2]))
    assert check(model, x, exporter=TS).goals == early.goals
    assert reached < len(ends) - reached


def test_refused_size_is_not_tried_again_with_the_same_input(check, monkeypatch, observed):
    def model(x):
        return (x.exp() * 1e6).sin() if x.shape[1] > 20 else x.exp()

    for file in (sizes, far_sizes):  # so that the batch is made small for the far size
        monkeypatch.setattr(file, "AFFORDABLE", 1)
    cell = check(model, torch.rand(2, 4), dynamic_shapes=({0: "batch", 1: "length"},), exporter=TS)
    assert "depends on rounding" in " ".join(cell.unchecked)
    far = [each for each in observed if each[0] == (1, 21)]
    assert len(far) == len(set(far)) > 0


def test_module_that_only_a_probe_runs_is_still_followed(check):
    def forward(self, x):
        x = self.first(x)
        return x + 1e-7 * self.rare(x) if x.shape[0] > 3 else x

    model = module(forward, first=nn.Linear(4, 4), rare=nn.Linear(4, 4))
    cell = check(model, torch.rand(2, 4), dynamic_shapes=({0: "batch"},), exporter=TS)
    assert verdict(cell) == "pass"
    assert any("rare" in star and "redraw_weights" in star for star in cell.unchecked)


def test_probes_start_from_the_right_weights_after_an_unseen_write(check):
    def forward(self, x):
        y = self.layer(x)
        if x.shape[0] > 3:
            self.layer.weight.data.mul_(2)  # which no version counter shows
        return y

    model = module(forward, layer=nn.Linear(LARGE, 2))
    before = model.layer.weight.detach().clone()
    axes = ({0: torch.export.Dim("batch", max=6)},)
    cell = check(model, torch.rand(2, LARGE), dynamic_shapes=axes, exporter=TS)
    assert (verdict(cell), cell.unchecked) == ("pass", ())
    assert "batch=5" in {output.probe for output in cell.outputs}
    assert torch.equal(model.layer.weight, before)


def ordinary(self, x):
    x = self.norm(self.convolution(x)).flatten(2)
    x = functional.layer_norm(x @ x.mT, [4]) - x.mean() + x.sum(-1, keepdim=True).pow(2).rsqrt()
    x = functional.gelu(self.layer(x)) * functional.silu(-x).sigmoid().tanh().softmax(-1)
    return (x[0] @ x[1]).clamp(max=50).double()


@pytest.fixture
def eager():
    layers = {"convolution": nn.Conv2d(3, 4, 1), "norm": nn.BatchNorm2d(4)}
    model = module(ordinary, layer=nn.Linear(4, 4), **layers)
    return Eager(model, Call(model, (torch.rand(2, 3, 5, 5),), {}), seed=0)


def test_nothing_is_missed_in_the_operators_that_are_passed_over(eager, monkeypatch):
    seen = observer.observe(eager, eager.call.tensors)
    assert set(seen.operators) >= observer._SMOOTH
    monkeypatch.setattr(observer, "_SMOOTH", ())
    assert observer.observe(eager, eager.call.tensors) == seen


def test_quick_bound_is_never_below_an_operators_result(eager):
    class Checking(observer.Observer):
        def on_operator(self, name, func, args, kwargs):
            result = func(*args, **kwargs)
            made = (result[0] if isinstance(result, tuple) else result).numel()
            slack[name] = min(slack.get(name, 9), allocation._usual_bound(name, func, args) - made)
            return result

    slack = {}
    Checking(eager).run(eager, eager.call.tensors)
    assert min(slack.values()) == 0
    assert {slack[name] for name in ("add", "addmm", "bmm", "mm", "native_layer_norm")} == {0}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("turned", [False, True])
def test_both_ways_of_perturbing_give_the_same(dtype, turned):
    values = torch.randn(300, 500, dtype=dtype).index_fill(1, torch.tensor(3), 1.5) / 64
    values, step = values.T if turned else values, 2 * torch.finfo(dtype).eps
    moved = values * (1 + perturbation._noise(values, 1) * step)
    plainly, quickly = perturbation._unless_exact(values, moved), values.clone()
    perturbation.Perturber(1)._round(quickly, step)
    # They may round otherwise on a processor that cannot multiply and add in one step.
    assert (quickly != plainly).float().mean() < 0.01 < (quickly != values).float().mean()


def test_large_tensors_are_compared_by_their_values():
    values = torch.randn(LARGE, 2, dtype=torch.complex64)
    assert is_same(values, values.clone())
    assert is_same(values.T, values.T.contiguous())
    assert not is_same(values, values.conj())
    assert not is_same(values, values.index_fill(0, torch.tensor(LARGE - 1), 0))


def refuse_large(x):
    if x.abs().max() > 100:
        raise ValueError(f"too large: {x}")
    if not x.isfinite().all():
        raise ValueError("not a number")


def test_plain_assertions_need_no_run_each(check, monkeypatch):
    forced, force = [], Search._forced
    monkeypatch.setattr(Search, "_forced", lambda *given: forced.append(1) or force(*given))

    def model(x):
        refuse_large(x)
        return x.tanh()

    cell = check(model, torch.rand(2, 4), exporter=TS)
    assert (verdict(cell), cell.unchecked, forced) == ("pass", (), [])


def test_raise_that_a_caller_catches_is_a_branch(check):
    def model(x):
        try:
            refuse_large(x)
        except ValueError:
            x = x / 1000
        return x.tanh()

    assert verdict(check(model, torch.rand(2, 4), exporter=TS)) == "fail compare mismatch"


@pytest.mark.parametrize(("rows", "threads"), [(4, {1, 2}), (200_000, {2})])
def test_only_a_tiny_model_is_searched_on_one_thread(check, request, rows, threads):
    def model(x):
        seen.add(torch.get_num_threads())
        return x * 2

    seen, before = set(), torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(2)
    assert verdict(check(model, torch.randn(rows, 3), exporter=TS)) == "pass"
    assert (seen, torch.get_num_threads()) == (threads, 2)

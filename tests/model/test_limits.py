"""An input that we make up never hangs the run, and never takes the machine's memory."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_onnxcompat.model.arguments.call import Call
from pytest_onnxcompat.model.eager import limits
from pytest_onnxcompat.model.eager.limits import TooCostly
from pytest_onnxcompat.model.eager.runs import Eager
from pytest_onnxcompat.probes.observe.observer import observe
from tests.helpers import TS, jit, module, verdict

ROW = torch.ones(1, 1, 4)
# With n = 10**12, each asks for more memory than a machine has.
GREEDY = {
    "repeat_interleave": lambda n: ROW.repeat_interleave(n.expand(4), -1),
    "zeros": lambda n: torch.zeros(int(n)),
    "new_ones": lambda n: ROW.new_ones(int(n)),
    "arange": lambda n: torch.arange(n),
    "expand": lambda n: ROW.expand(int(n), 1, 4).contiguous(),
    "repeat": lambda n: ROW.repeat(int(n), 1, 1),
    "one_hot": lambda n: F.one_hot(n),
    "bincount": lambda n: n[None].bincount(),
    "constant_pad_nd": lambda n: F.pad(ROW, (0, int(n))),
    "upsample_linear1d": lambda n: F.interpolate(ROW, size=int(n), mode="linear"),
    "cat": lambda n: torch.cat([torch.ones(int(n**0.5 * 10))] * int(n**0.5 / 10 + 1)),
    "eye": lambda n: torch.eye(int(n**0.5)),
    "sub": lambda n: torch.arange(n**0.5) - torch.arange(n**0.5)[:, None],
    "mm": lambda n: torch.ones(int(n**0.5), 1) @ torch.ones(1, int(n**0.5)),
}


def eager_of(model, *example):
    return Eager(model, Call(model, example, None), seed=0)


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("name", GREEDY)
def test_a_huge_tensor_is_refused_before_it_is_made(name, is_inference):
    def model(n):
        with torch.inference_mode(is_inference):
            return GREEDY[name](n)

    eager = eager_of(model, torch.tensor(4))
    assert eager.attempt({"n": torch.tensor(100)}) is not None
    with pytest.raises(TooCostly, match=r"would make a tensor of \S+e\+12 elements") as stop:
        eager.run_bounded({"n": torch.tensor(10**12)})
    assert stop.value.excess > 1000


def counts_down(n):
    left = int(n)
    while left != 0:
        left -= 2
    return n


def counts_down_in_torch(n):
    while n != 0:
        n = n - 2
    return n


def tries_again(n):
    while True:
        try:
            return counts_down(n)
        except Exception:
            continue


def branches_out(n):
    def fibonacci(k):
        return k if k < 2 else fibonacci(k - 1) + fibonacci(k - 2)

    return n * fibonacci(int(n))


def spins(n):
    if n > 50:
        while True: pass  # noqa: E701 # fmt: skip
    return n


def in_while_loop(n):
    return torch.while_loop(lambda n: n != 0, lambda n: (n - 2,), (n,))


@pytest.mark.parametrize(
    "model", [counts_down, counts_down_in_torch, tries_again, branches_out, spins]
)
def test_an_endless_loop_is_stopped_off_the_main_thread_too(model):
    eager = eager_of(model, torch.tensor(4))
    eager.effort = 0.1

    def run():
        tracer = sys.gettrace()
        with pytest.raises(TooCostly, match="it runs more than"):
            eager.run_bounded({"n": torch.tensor(99)})
        assert sys.gettrace() is tracer
        assert eager.attempt({"n": torch.tensor(6)}) is not None

    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_scripted", [True, False])
def test_an_endless_loop_that_torch_runs_is_stopped(is_scripted):
    model = jit("script")(counts_down_in_torch) if is_scripted else in_while_loop
    eager = eager_of(model, torch.tensor(4))
    eager.effort = 0.1
    with pytest.raises(TooCostly, match="it runs more than"):
        eager.run_bounded({"n": torch.tensor(99)})


def test_a_rejection_is_not_taken_for_cost():
    eager = eager_of(lambda n: torch.zeros(int(n)), torch.tensor(4))
    with pytest.raises(RuntimeError, match="negative"):
        eager.run_bounded({"n": torch.tensor(-4)})


def test_limits_grow_with_the_effort_and_with_the_users_own_call():
    long = {"n": torch.tensor(3000)}
    eager = eager_of(counts_down_in_torch, torch.tensor(4))
    eager.effort = 0.1
    assert eager.attempt(long) is None
    assert eager.near(long, lambda limit: eager.run_bounded(long, limit=limit)) == 0
    eager.effort = 0.5
    assert eager.attempt(long) == 0


def test_a_model_that_runs_away_again_and_again_is_stopped_sooner():
    eager, lines = eager_of(counts_down, torch.tensor(4)), []
    for _ in range(3):
        assert eager.attempt({"n": torch.tensor(99)}) is None
        lines.append(eager.last_cost.lines)
    assert lines == [500_001, 500_001, 25_001]


def test_durations_that_explode_on_a_probe(check):
    cell = check(
        lambda x, d: x.repeat_interleave(d.exp().long(), 0),
        (torch.randn(4, 2), torch.tensor([0.9, 0.1, 0.7, 0.8])),
        exporter=TS,
    )
    assert verdict(cell) == "pass"


def settles(x):
    """Ends once nothing changes, which never happens while rounding errors are added."""
    last, x = x + 1, x * 1.1
    while not torch.equal(x, last):
        last, x = x, x * 0.0 + 0.3
    return x + last


@pytest.mark.parametrize("auto_probes", [True, False])
def test_a_loop_that_only_ends_on_the_example(check, monkeypatch, auto_probes):
    monkeypatch.setattr(limits, "ALWAYS_ALLOWED", replace(limits.ALWAYS_ALLOWED, lines=20_000))

    def model(x):
        total = float(x.sum())
        while total != 0:
            total -= 1
        return x * 2

    cell = check(model, (torch.ones(2, 3),), exporter=TS, auto_probes=auto_probes)
    assert verdict(cell) == "pass"


def test_a_loop_that_rounding_keeps_from_converging(check):
    cell = check(lambda x: settles(x) * x, (torch.rand(2, 3),), exporter=TS)
    assert verdict(cell) == "pass"


def test_a_postprocess_that_runs_away_on_a_probe(check):
    def postprocess(outputs, inputs):
        return outputs.repeat_interleave((outputs.abs() * 4).exp().long())[:4]

    cell = check(lambda x: x + 0.5, (torch.rand(4),), exporter=TS, postprocess=postprocess)
    assert verdict(cell) == "pass"


def test_drawn_steps_that_run_away(check):
    def model(x, state):
        return x.repeat_interleave(state.long()).sum(), state * 1e12

    example = (torch.rand(2), torch.ones(2))
    cell = check(model, example, exporter=TS, carry={"state": "output_1"})
    assert "stopped on step=1, as repeat_interleave would make a tensor" in cell.message


def test_redrawn_weights_that_run_away(check):
    def forward(self, x):
        return x.repeat_interleave((self.length(x).abs() * 40).exp().clamp(max=1e12).long()[0], 1)

    model = module(forward, length=nn.Linear(4, 4))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    cell = check(model, (torch.rand(1, 4),), exporter=TS, redraw_weights=True)
    assert "with redrawn weights, eager torch was stopped on the example" in cell.message
    assert not model.length.weight.any()


def test_a_limit_inside_torch_is_not_put_down_to_the_line_that_asked_for_the_check():
    eager = eager_of(nn.ReLU6(), torch.rand(3))
    seen = observe(eager, eager.call.tensors)
    assert {point.source for point in seen.decisions} == {None}

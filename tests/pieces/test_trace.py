"""A trace must compute from other inputs what the model itself does, and its bounds must hold."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_onnxcompat.model.arguments.call import Call
from pytest_onnxcompat.model.eager.runs import Eager
from pytest_onnxcompat.model.eager.trace import record_trace
from pytest_onnxcompat.pieces.eager.bounds import TorchBounds


def through_a_view(x):
    y = x * 2
    column, row = y[:, 1], y[0]
    column.mul_(3)
    return y + row.sum()


def into_a_constant(x):
    y = torch.ones(4, 6)
    y[1:3] = x[:2].exp()
    y[0, 0] += x.sum()
    return y


def into_its_input(x):
    before = x.sin()
    x.relu_().unsqueeze_(0)
    return x + before


def through_complex_numbers(x):
    z = torch.view_as_complex((x + 1).view(4, 3, 2))
    z.imag.neg_()
    return z.abs() * z.imag


def ranking(x):
    return torch.where(x > 0, x.long() % 3, x.argmax(-1, keepdim=True))


def traced(model, x):
    eager = Eager(model, Call(model, (x,), None), 0)
    return record_trace(eager, eager.call.tensors)


@pytest.mark.parametrize(
    "model",
    [
        through_a_view,
        into_a_constant,
        into_its_input,
        through_complex_numbers,
        lambda x: torch.add(x, 1, out=torch.empty(4, 6)).t().contiguous().view(-1).sort().values,
    ],
)
def test_trace_gives_the_models_result_on_other_inputs(model):
    x, other = torch.randn(2, 4, 6)
    trace = traced(model, x)
    [start], [end] = trace.inputs.values(), trace.outputs.values()
    steps = trace.needed([end], [start])
    np.testing.assert_array_equal(
        trace.compute(steps, {start: other.numpy()}), model(other.clone())
    )
    everything = trace.values(range(len(trace.steps)))
    for number, step in enumerate(trace.steps):
        np.testing.assert_array_equal(everything[number].ravel(), step.sample.values)


@pytest.mark.parametrize(
    "function",
    [
        *(F.gelu, F.silu, F.mish, F.relu6, torch.sin, torch.square, torch.abs, torch.floor),
        lambda x: 1 / (x.abs() + 0.1),
        lambda x: x * x.flip(0) - x.exp(),
        lambda x: F.layer_norm(x, [6], torch.linspace(-2, 2, 6), torch.ones(6)),
        lambda x: F.conv1d(
            x[:, None], torch.randn(2, 1, 3, generator=torch.Generator()), padding=1
        ),
        lambda x: torch.cat([x.softmax(-1), x.cumsum(-1), x.sum(-1, keepdim=True)], -1),
        ranking,
    ],
)
def test_bounds_hold_and_say_something(function):
    first, norm = nn.Linear(6, 6), nn.BatchNorm1d(6).eval()
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2), norm.weight.data.normal_()

    def model(x):
        return function(norm(first(x)))

    trace = traced(model, torch.rand(4, 6))
    low, high = TorchBounds(trace, {"x": (-3, 5)}, None).of(*trace.outputs.values())
    corners = torch.randint(2, (500, 6)) * 8.0 - 3
    results = model(torch.cat([corners, torch.rand(5000, 6) * 8 - 3]))
    assert -np.inf < low <= results.min()
    assert results.max() <= high
    assert high < np.inf or function is ranking


@pytest.mark.parametrize("part", [torch.imag, lambda z: (z * z.flip(0)).imag])
def test_conjugate_is_a_step(part):
    def model(x):
        return part(torch.fft.rfft(x).conj()) * 2

    x, other = torch.randn(2, 4, 6)
    trace = traced(model, x)
    steps = trace.needed(trace.outputs.values(), [0])
    np.testing.assert_allclose(trace.compute(steps, {0: other.numpy()}), model(other), atol=1e-5)
    assert len(trace.values(steps)) == len(steps)


def test_kernel_that_trusts_its_integers_gets_no_others():
    """Far counts would ask for all the memory there is, and some kernels write past their ends."""
    counts = torch.tensor([1, 2, 3])
    trace = traced(lambda n: torch.repeat_interleave(n).sum(), counts)
    steps = trace.needed(trace.outputs.values(), [0])
    assert trace.compute(steps, {0: counts.numpy()}, is_checked=True) == 8
    assert trace.compute(steps, {0: counts.numpy()[::-1].copy()}, is_checked=True) is None

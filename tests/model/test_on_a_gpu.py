"""Models on a GPU, as far as a fake one shows."""

import os

import pytest
import torch
import torch._dynamo  # before CUDA is mocked, since it looks at the GPUs
import torch.nn.functional as F
from torch import nn

from pytest_onnxcompat.export.exporters import Written
from pytest_onnxcompat.export.forked import export_apart
from pytest_onnxcompat.model.arguments.call import Call
from pytest_onnxcompat.model.eager.runs import Eager
from pytest_onnxcompat.probes.observe.observer import observe
from tests.fake_gpu import fake_gpu

# Each takes a table of four rows, and integers. It accepts [1, 2], and refuses [1, 9].
REFUSING = {
    "embedding": lambda table, i: F.embedding(i, table),
    "embedding_bag": lambda table, i: F.embedding_bag(i[None], table),
    "index": lambda table, i: table[i],
    "index_put": lambda table, i: table.index_put((i,), table[0]),
    "gather": lambda table, i: table.gather(0, i[None]),
    "index_select": lambda table, i: table.index_select(1, i),
    "scatter": lambda table, i: table.scatter(1, i[None], 1),
    "put": lambda table, i: table.put(i * 2, i.float()),
    "cross_entropy": lambda table, i: F.cross_entropy(table[:2], i),
    "max_unpool": lambda table, i: F.max_unpool1d(table[:1, :2], i[None], 2),
    "assertion": lambda table, i: torch._assert_async((i < 4).all()) or i,
    "division": lambda table, i: i // (9 - i),
    "cond": lambda table, i: torch.ops.higher_order.cond(
        i.sum() > 0, lambda t, i: t[i], lambda t, i: t[i], (table, i)
    ),
}


def on_gpu(function, is_inference=False):
    table = torch.rand(4, 4).cuda()

    def model(i):
        with torch.inference_mode(is_inference):
            return function(table, i)

    return Eager(model, Call(model, (torch.tensor([1, 2]).cuda(),), None), seed=0)


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("name", REFUSING)
def test_what_the_cpu_refuses_never_runs_on_the_gpu(name, is_inference):
    with fake_gpu() as gpu:
        eager, wrong = on_gpu(REFUSING[name], is_inference), {"i": torch.tensor([1, 9]).cuda()}
        assert eager.attempt(eager.call.tensors).is_cuda
        with pytest.raises((IndexError, RuntimeError)):
            eager.run_bounded(wrong)
        assert observe(eager, wrong) is None
        assert gpu.failed_kernels == eager.watcher_errors == []
        with pytest.raises((IndexError, RuntimeError)):
            eager.run(wrong)  # which is for the user's own inputs, and has no guard
        assert gpu.failed_kernels


@pytest.mark.parametrize(
    "function",
    [REFUSING["index"], lambda table, i: F.cross_entropy(table[:2], i, ignore_index=-1)],
)
def test_a_negative_index_runs_where_it_is_legal(function):
    with fake_gpu():
        eager, tensors = on_gpu(function), {"i": torch.tensor([1, -1]).cuda()}
        assert torch.equal(eager.run_bounded(tensors), eager.run(tensors))


def test_a_trial_on_the_cpu_leaves_the_random_numbers_alone():
    with fake_gpu():
        eager = on_gpu(lambda table, i: torch.multinomial(table, 3) + torch.rand_like(table[:, :3]))
        assert torch.equal(eager.run_bounded(eager.call.tensors), eager.run(eager.call.tensors))


def test_a_forked_export_does_not_start_cuda(monkeypatch, tmp_path):
    def get_rng_state(*_):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    def export():
        torch.onnx.export(nn.ReLU().eval(), (torch.ones(2),), tmp_path / "m.onnx", dynamo=True)
        return Written(tmp_path / "m.onnx", notes=(str(os.getpid()),))

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_rng_state", get_rng_state)
    written = export_apart(export, seconds=120)
    assert written.path.exists()
    assert written.notes != (str(os.getpid()),)
    assert torch.cuda.is_available()


def test_generating_past_the_positions_is_an_error_that_spares_the_gpu(check):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    with fake_gpu() as gpu:
        cell = check(model.cuda(), {"input_ids": torch.tensor([[3, 4]]).cuda()}, generates=True)
    assert (cell.stage, "IndexError" in cell.message, gpu.failed_kernels) == ("reference", True, [])

"""What the reference does about CUDA, as far as a CPU build of torch shows it."""

import subprocess
import sys

import pytest
import torch

from pytest_onnxcompat.model.arguments.call import Call
from pytest_onnxcompat.model.eager.runs import Eager

# In a process of its own, since torch cannot put all of these back.
SCRIPT = """
import torch
from pytest_onnxcompat.model.eager.tf32 import without_tf32

backends = torch.backends
cudnn, matmul = backends.cudnn, backends.cuda.matmul

def read(getter):
    try:
        return getter()
    except RuntimeError:
        return "raises"

def state():
    new = [s.fp32_precision for s in (cudnn, cudnn.conv, cudnn.rnn, matmul, backends.mkldnn.matmul)]
    old = (lambda: cudnn.allow_tf32, lambda: matmul.allow_tf32, torch.get_float32_matmul_precision)
    return new + [read(getter) for getter in old]

for setting in [
    "pass",
    "torch.set_float32_matmul_precision('medium')",
    "cudnn.allow_tf32 = False",
    "cudnn.conv.fp32_precision = 'tf32'",
    "matmul.fp32_precision = 'ieee'",
    "backends.fp32_precision = 'tf32'",
]:
    exec(setting)
    before = state()
    with without_tf32():
        with cudnn.flags(enabled=False):
            pass
        assert state() == ["ieee"] * 5 + [False, False, "highest"], (setting, state())
    assert state() == before, (setting, before, state())
"""


def test_tf32_is_off_by_old_and_new_switches_and_then_restored():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("draws", [True, False])
def test_randomness_on_cuda_is_seen(monkeypatch, draws):
    generator = torch.Generator()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: [generator.get_state()])
    monkeypatch.setattr(torch.cuda, "set_rng_state_all", lambda states: None)

    def model(x):
        return x + torch.rand(2, generator=generator) if draws else x

    call = Call(model, (torch.ones(2),), None)
    eager = Eager(model, call, seed=0)
    eager.run(call.tensors)
    assert eager.is_random is draws

"""`data=` and `steps=` have limits, and are refused before the model runs on what is past them."""

import itertools

import pytest
import torch

from pytest_onnxcompat.graph import data
from tests.helpers import TS, verdict

X = torch.rand(2, 4)
CARRY = {"carry": {"state": "output"}}


def add(x, state):
    assert x.max() < 5, "the model has run on a call that should have been refused"
    return x + state


def endless():
    while True:
        yield {"x": X + 5}


@pytest.mark.parametrize(("keyword", "options"), [("data", {}), ("steps", CARRY)])
def test_too_many_calls(check, monkeypatch, keyword, options):
    def message(calls):
        return check(add, (X, X * 2), exporter=TS, **{keyword: calls}, **options).message

    assert f"{keyword}= has more than 100,000 calls" in message([{"x": X + 5}] * 100_001)
    monkeypatch.setattr(data, "MOST_CALLS", 50)
    assert "more than 50 calls, which is the limit. If it is endless" in message(endless())
    assert not message(itertools.repeat({"x": X / 2}, 50))
    monkeypatch.setattr(data, "_MOST_UNCOUNTED", 1000)
    assert "the limit for an iterable without a length" in message(endless())


@pytest.mark.parametrize("keyword", ["data", "steps"])
def test_calls_that_would_fill_the_disk(check, keyword):
    large = torch.rand(1000, 500)
    options = {"data": [{"x": large}] * 50_000} if keyword == "data" else {"steps": 50_000, **CARRY}
    cell = check(add, (large, large * 2), exporter=TS, **options)
    assert f"the calls of {keyword}= would take" in cell.message


def test_a_generator_may_fill_one_tensor_again_and_again(check):
    def calls(buffer=torch.empty(2, 4)):  # noqa: B008
        for value in (0, 3, 0):
            yield (buffer.fill_(value),)

    def model(x):
        return x.clamp(max=2) if torch.onnx.is_in_onnx_export() else x + 0

    cell = check(model, X, exporter=TS, data=calls(), auto_probes=False)
    assert (verdict(cell), cell.faults[0].probe) == ("fail compare mismatch", "data[1]")

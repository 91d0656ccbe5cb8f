"""A check leaves all that a model holds as it found it, and notices what matters."""

import collections
import copy
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

from pytest_onnxcompat.core import stopwatch
from pytest_onnxcompat.model.arguments.call import Call
from pytest_onnxcompat.model.eager.runs import Eager
from tests.helpers import TS, module, verdict

X = torch.rand(2, 4)
NET = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.BatchNorm1d(4))


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("__dict__", "later", "n")

    def __init__(self):
        self.n = self.other = 0

    def total(self):
        return self.n + self.other + getattr(self, "later", 0)


def nested(leaf):
    return {"a": [Box(b=(types.SimpleNamespace(c={"d": [leaf]}),))]}


def leaf_of(state):
    return state["a"][0].b[0].c["d"][0]


# Each has a value, a way to change it, and a way to read a number from it.
KINDS = {
    "list": ([], lambda v: v.append(1), len),
    "long list": ([0] * 1000, lambda v: v.__setitem__(700, v[700] + 1), sum),
    "shrinking list": ([1] * 200, list.pop, len),
    "dict": ({"n": 0}, lambda v: v.update(n=v["n"] + 1), lambda v: v["n"]),
    "counter": (collections.Counter("ab"), lambda v: v.update("a"), lambda v: v["a"]),
    "set": (set(), lambda v: v.add(len(v)), len),
    "deque": (collections.deque([0], 3), lambda v: v.append(v[-1] + 1), sum),
    "tensor": (torch.zeros(2), lambda v: v.add_(1), lambda v: v.sum()),
    "array": (np.zeros(2), lambda v: v.__iadd__(1), lambda v: float(v.sum())),
    "slots": (Slotted(), lambda v: setattr(v, "n", v.n + 1), Slotted.total),
    "slot that is not set": (
        Slotted(),
        lambda v: setattr(v, "later", 1 + v.total()),
        Slotted.total,
    ),
    "attribute beside slots": (
        Slotted(),
        lambda v: setattr(v, "other", v.other + 1),
        Slotted.total,
    ),
    "in a long list": ([[] for _ in range(300)], lambda v: v[7].append(1), lambda v: len(v[7])),
    "in a long dict": (
        {key: torch.zeros(()) for key in range(300)},
        lambda v: v[7].add_(1),
        lambda v: v[7] + 0,
    ),
    "object": (Box(n=0), lambda v: setattr(v, "n", v.n + 1), lambda v: v.n),
}


@pytest.mark.parametrize("matters", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_nested_state_is_put_back_and_fails_only_if_it_matters(check, kind, matters):
    value, change, read = KINDS[kind]

    def forward(self, x):
        change(leaf_of(self.state))
        return x + read(leaf_of(self.state)) if matters else x * 2

    model = module(forward, state=nested(leaf := copy.deepcopy(value)))
    cell = check(model, X, exporter=TS, auto_probes=False)
    assert leaf_of(model.state) is leaf
    assert read(leaf) == read(value)
    assert verdict(cell) == ("fail validate error" if matters else "pass")
    assert not matters or "state['a'][0].b[0].c['d'][0]" in cell.message.replace("\\", "")


def test_a_callable_object_is_put_back_and_its_lock_is_left_alone(check):
    class Pipeline(Box):
        def __call__(self, x):
            self.seen.append(x.shape)
            self.has_run.set()
            return x * 2

    model = Pipeline(seen=[], has_run=threading.Event())
    model.itself = model
    assert verdict(check(model, X, exporter=TS)) == "pass"
    assert (model.seen, model.has_run.is_set()) == ([], True)


def test_only_the_nested_state_that_matters_is_named(check):
    def forward(self, x):
        self.stats.calls += 1
        self.stats.total = self.stats.total + x.sum()
        return x + self.stats.total

    cell = check(module(forward, stats=Box(calls=0, total=torch.zeros(()))), X, exporter=TS)
    assert "keeps state in 'stats.total':" in cell.message


def with_inner_function(x):
    def inner():
        return [NET(row) for row in (x, -x)]

    return inner()


class WithMethod:
    def predict(self, x):
        return NET(x)


@pytest.mark.parametrize(
    "model",
    [lambda x: sum(NET(x * k) for k in (1, 2)), with_inner_function, WithMethod().predict],
)
def test_a_global_model_is_found_in_nested_code(check, model):
    assert verdict(check(model, X, exporter=TS)) == "pass"
    assert NET.training
    assert NET[2].num_batches_tracked == 0


def test_each_timed_call_starts_from_the_same_inputs_and_state(monkeypatch):
    monkeypatch.setattr(stopwatch, "_WARMING_SECONDS", 0)
    monkeypatch.setattr(stopwatch, "_ENOUGH", ((5, 0),))
    seen = []

    def forward(self, x, past):
        seen.append((float(x), len(past), len(self.history), self.table is None, self.training))
        self.table = 1
        self.history.append(x)
        past.append(x.mul_(2))
        return x

    model = module(forward, history=[], table=None)
    call = Call(model, (torch.ones(()), [torch.ones(())]), None)
    assert len(Eager(model, call, seed=0).timings(call.tensors)) == 5
    assert set(seen[1:]) == {(1, 1, 1, False, False)}
    assert (model.history, model.table, model.training) == ([], None, True)


def test_timing_does_not_grow_a_cache(monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(stopwatch, "_ENOUGH", ((5, 0),))
    lengths, cache, keys = set(), transformers.DynamicCache(), torch.ones(1, 1, 3, 2)
    cache.update(keys, keys, 0)

    def model(keys, cache):
        lengths.add(cache.update(keys, keys, 0)[0].shape[2])

    call = Call(model, (keys, cache), None)
    Eager(model, call, seed=0).timings(call.tensors)
    assert lengths == {6}

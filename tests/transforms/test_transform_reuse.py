"""A transform is taken from the cache only where all that it reads is known and unchanged."""

import itertools
import shutil
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from pytest_onnxcompat.cache.disk import EngineCache
from pytest_onnxcompat.transforms import applying, reuse
from pytest_onnxcompat.transforms.builtin import BUILT_IN
from pytest_onnxcompat.transforms.chain import read_chain
from tests.helpers import TS

GRAPH = """<ir_version: 9, opset_import: ["" : 18]>
g (float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { [first] y = MatMul(x, w) }"""
FEEDS = ({"x": np.ones((1, 2), "float32")},)


@pytest.fixture
def is_applied(tmp_path):
    cache, numbers = EngineCache(tmp_path / "cache"), itertools.count()

    def is_applied(spec, feeds=FEEDS, weight=4, line=1):
        model = onnx.parser.parse_model(GRAPH.replace("4}", f"{weight}}}"))
        model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=str(line))
        onnx.save(model, source := tmp_path / "source.onnx")
        (folder := tmp_path / str(next(numbers))).mkdir()
        apply = mock.Mock(side_effect=lambda: shutil.copy(source, folder / "model.onnx"))
        reuse.reuse_or_apply(cache, *read_chain(spec, BUILT_IN), source, feeds, folder, apply)
        assert onnx.load(folder / "model.onnx") == model
        return apply.called

    return is_applied


@pytest.mark.parametrize("name", ["fp16", "int8"])
def test_each_input_is_in_the_key(is_applied, name):
    assert (is_applied(name), is_applied(name)) == (True, False)
    assert is_applied(name, weight=5)
    assert is_applied(name, line=2)
    assert is_applied({name: {"keep": ["first"]}})
    assert is_applied({name: {"keep": ["second"]}})
    assert is_applied("slim")
    for feeds in ([{"x": np.full((1, 2), 2, "float32")}], FEEDS * 2):
        assert is_applied(name, feeds) == (name == "int8")
    with mock.patch.object(reuse, "installed_version", return_value="0"):
        assert is_applied(name)
    with mock.patch.object(reuse, "source_digest", return_value="edited"):
        assert is_applied(name)
    assert not is_applied(name)


def test_what_cannot_be_known_is_always_run(is_applied):
    def fp16(source, target, feeds):
        pass

    assert is_applied({"fp16": {"keep": ["a"]}})
    for spec in (fp16, {"fp16": {"keep": "a"}}):
        assert (is_applied(spec), is_applied(spec)) == (True, True)


def test_backends_share_a_transform_though_the_test_overwrites_its_input(project):
    project.backends(second="OrtBackend()")
    project.tests("""
        def test_net(onnx_compat):
            x = X.clone()
            quick(onnx_compat, args=x, transform="slim")
            x += 1
    """)
    assert list(project.run("--onnx-backends=ort,second").statuses.values()) == ["pass"] * 2


def test_reused_transform_gives_the_same_cell(check, resources, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "cache", EngineCache(tmp_path))
    monkeypatch.setattr(applying, "apply", apply := mock.Mock(wraps=applying.apply))
    model, x = nn.Linear(600, 600), torch.randn(2, 600)  # large enough for a file of weights
    first, again = (
        check(model, x, transform="fp16", auto_probes=False, exporter=TS) for _ in range(2)
    )
    assert apply.call_count == 1
    assert first.outputs
    assert (again.status, again.outputs, again.metrics) == (
        first.status,
        first.outputs,
        first.metrics,
    )

"""The source that a reproducer or a remedy prints, which needs only the runtime."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

from pytest_onnxcompat import OrtBackend, TrtBackend, TvmBackend
from pytest_onnxcompat.backends.pool import builtin_backends
from pytest_onnxcompat.backends.standalone import load_source
from tests.fakes import Fake, StaticOrt
from tests.helpers import graph, make_cell, needs_rtx, needs_tvm

# Raw TVM refuses this even with fixed input shapes, since it invents a length for the Range.
COUNTING = """g (float[N] x) => (float[N] y, int64[1] shape) <float zero = {0}, float one = {1}> {
    shape = Shape(x)
    size = Squeeze(shape)
    end = Cast<to=1>(size)
    count = Range(zero, end, one)
    y = Add(x, count)
}"""


def loaded(backend, tmp_path, cell=None):
    onnx.save(graph(COUNTING), tmp_path / "m.onnx")
    exec(load_source(backend, cell or make_cell()), module := {})
    return module["load"](tmp_path / "m.onnx", {"x": np.ones(2, "f4")})


@pytest.mark.parametrize("name", builtin_backends())
def test_source_imports_nothing_of_ours_and_lacks_no_name(name):
    pytest.importorskip("ruff")
    source = load_source(builtin_backends()[name], make_cell())
    assert "from ." not in source
    assert "onnxcompat" not in source
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    "backend",
    [
        OrtBackend(optimization="none"),
        pytest.param(TvmBackend(static_shapes=True), marks=needs_tvm),
    ],
)
def test_load_runs_feeds_of_any_shape(backend, tmp_path):
    run = loaded(backend, tmp_path)
    for size in (2, 3):
        y, shape = run({"x": np.ones(size, "f4")})
        assert (y.tolist(), shape.tolist()) == ([1, 2, 3][:size], [size])


@needs_rtx
def test_tensorrts_load_builds_with_the_users_profiles(tmp_path):
    cell = replace(make_cell(), runtime_edition="RTX", cannot_run="no GPU")
    assert callable(loaded(TrtBackend(profiles=[{"x": [(1,), (2,), (9,)]}]), tmp_path, cell))
    with pytest.raises(ValueError, match="outside"):
        loaded(TrtBackend(profiles=[{"x": [(3,), (4,), (9,)]}]), tmp_path, cell)


def test_projects_own_class_has_none():
    assert [load_source(backend, make_cell()) for backend in (Fake(), StaticOrt())] == [None, None]


def test_source_has_no_value_of_an_input():
    source = load_source(TrtBackend(), make_cell(), [{"ids": np.full((1, 37), 98765)}])
    assert "37" in source
    assert "98765" not in source

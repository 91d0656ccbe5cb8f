import os
import shutil
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context

import numpy as np
import onnx
import psutil
import pytest
import torch

from pytest_onnxcompat import TrtBackend, TvmBackend
from pytest_onnxcompat.cache import disk as caching
from pytest_onnxcompat.cache.disk import EngineCache, engine_key, graph_digest
from pytest_onnxcompat.core.settings import Settings
from pytest_onnxcompat.pipeline.resources import Resources
from tests.fakes import compile_with_cache
from tests.helpers import TS, graph, needs_rtx, needs_tvm


def save(path, operator="Mul", weight=2, note="", external=False):
    model = graph(f"g (float[n] x) => (float[n] y) {{y = {operator}(x, w)}}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([weight]), "w"))
    model.graph.node[0].metadata_props.add(key="stack", value=note)
    model.graph.input[0].doc_string = model.doc_string = note
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="w.data", size_threshold=0)
    return path


@pytest.mark.parametrize("external", [False, True])
def test_digest_follows_graph_and_weights_but_not_metadata(tmp_path, external):
    plain, *others = (
        graph_digest(save(tmp_path / str(number) / "m.onnx", external=external, **change))
        for number, change in enumerate(
            [{}, {"note": "/x.py:9"}, {"weight": 3}, {"operator": "Add"}]
        )
    )
    assert [digest == plain for digest in others] == [True, False, False]


def test_key_follows_hardware_and_our_own_version(monkeypatch):
    keys = {engine_key("graph")}
    monkeypatch.setattr(caching, "hardware", lambda: "another processor")
    keys.add(engine_key("graph"))
    monkeypatch.setattr(caching, "installed_version", lambda name: "99")
    assert len({*keys, engine_key("graph")}) == 3


def test_size_is_bounded_by_dropping_the_least_recently_used(tmp_path):
    cache, (a, b, c) = EngineCache(tmp_path, most_bytes=300), map(engine_key, "abc")
    (tmp_path / "mine.engine").write_bytes(bytes(999))
    for age, key in enumerate((a, b)):
        cache.put(key, bytes(100))
        os.utime(tmp_path / f"{key}.engine", (age, age))
    cache.get(a)
    cache.put(c, bytes(100))
    assert [cache.get(key) for key in (a, b, c)] == [bytes(100), None, bytes(100)]
    assert (tmp_path / "mine.engine").exists()


def test_concurrent_writers_never_show_half_an_entry(tmp_path):
    cache, key = EngineCache(tmp_path), engine_key("shared")
    engines = [bytes([number]) * 200_000 for number in range(40)]
    cache.put(key, engines[0])
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        writes = [pool.submit(cache.put, key, engine) for engine in engines]
        while not all(write.done() for write in writes):
            assert cache.get(key) in engines
    assert cache.get(key) in engines


def test_unwritable_cache_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    cache = EngineCache(tmp_path / "file" / "cache")
    with pytest.warns(UserWarning, match="could not write to the engine cache"):
        cache.put("key", b"engine")
    assert cache.get("key") is None


@needs_tvm
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs a linker")
def test_engine_that_cannot_be_written_only_warns(tmp_path, check):
    settings, cache = Settings(diagnose_seconds=0), EngineCache(tmp_path)
    with closing(Resources(settings, {"tvm": TvmBackend()}, cache=cache)) as resources:
        others = psutil.Process().children()
        arguments = {"exporter": TS, "backend": "tvm", "resources": resources, "auto_probes": False}
        check(torch.sin, torch.rand(99, 99), **arguments)  # starts the runtime's threads
        [worker] = set(psutil.Process().children()) - set(others)
        worker.rlimit(psutil.RLIMIT_FSIZE, (1024, 1024))
        with warnings.catch_warnings(record=True, action="always") as shown:
            warnings.filterwarnings("error", category=RuntimeWarning)
            assert check(torch.tanh, torch.rand(3), **arguments).status == "pass"
    expected = f"could not write to the engine cache {tmp_path}: a file has reached the size limit"
    assert expected in [str(warning.message) for warning in shown]
    assert len(list(tmp_path.glob("*.engine*"))) == 1


@pytest.fixture
def builds(tmp_path):
    """Whether a backend had to build, in a process that is kept apart from torch."""
    cache, default = EngineCache(tmp_path / "cache"), save(tmp_path / "m.onnx")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:

        def builds(backend, path=default, size=3, **pretend):
            count, result = pool.submit(
                compile_with_cache, backend, path, size, cache, **pretend
            ).result()
            assert result in (None, [2.0 if path == default else 5.0] * size)
            return bool(count)

        yield builds


@pytest.mark.parametrize(
    ("backend", "other_options"),
    [
        pytest.param(
            TvmBackend(static_shapes=True),
            TvmBackend(static_shapes=True, target={"kind": "llvm", "opt-level": 1}),
            marks=[needs_tvm, pytest.mark.skipif(not shutil.which("cc"), reason="needs a linker")],
            id="tvm",
        ),
        pytest.param(TrtBackend(), TrtBackend(optimization_level=1), marks=needs_rtx, id="trt"),
    ],
)
def test_each_part_of_the_key_misses_and_damage_is_mended(builds, tmp_path, backend, other_options):
    assert [builds(backend), builds(backend)] == [True, False]
    [entry] = (tmp_path / "cache").glob("*.engine")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert [builds(backend), builds(backend)] == [True, False]
    assert builds(backend, save(tmp_path / "other.onnx", weight=5))
    assert builds(backend, size=4)
    assert builds(other_options)
    assert builds(backend, version="99")
    assert not builds(backend)


@needs_tvm
def test_tvm_without_a_compiler_works_uncached(builds):
    assert [builds(TvmBackend(), has_compiler=False) for _ in range(2)] == [True, True]


@needs_tvm
def test_cached_run_still_compares(project):
    source = "def test_a(onnx_compat): quick(onnx_compat, torch.relu, (torch.tensor([{}, 1]),))"
    project.tests(source.format("-1.0"))
    assert project.run("--onnx-backends=tvm").ret == 0
    project.tests(source.format("torch.nan"))
    assert project.run("--onnx-backends=tvm").statuses == {("test_a", "tvm"): "fail compare"}
    # One is for the graph, and one for its pieces.
    assert len(list(project.path.glob(".pytest_cache/**/*.engine"))) == 2 * bool(shutil.which("cc"))

"""Comparing in blocks saves memory, and changes nothing else."""

import tracemalloc
from dataclasses import asdict, astuple

import numpy as np
import pytest

from pytest_onnxcompat.compare import blocks
from tests.compare.arrays import compare, normal


def faulty(kind, shape):
    """The arguments of a comparison that goes through this part of the code."""
    exact = normal(*shape).astype(np.float64)
    noise, tolerance = normal(*shape, seed=1), {}
    if kind == "groups":
        exact[..., -1] /= 1000
    if kind == "masked":
        exact[noise > 0] -= 1000
    if kind == "huge":
        exact[noise > 0] = -1e9
    if kind == "cosine":
        tolerance = {"min_cosine": 0.999999}
    dtype = {"integers": np.int8, "half": np.float16}.get(kind, np.float32)
    expected = (exact + (kind == "rounding") * noise * 1e-3).astype(dtype)
    actual = (exact - (kind == "rounding") * noise * 1e-3).astype(dtype)
    if kind != "rounding":
        actual.flat[actual.size // 3 :: 7] += 1
    if kind == "nan":
        actual.flat[actual.size // 2 :: 9] = np.nan
    return (actual, expected, exact), tolerance


kinds = pytest.mark.parametrize(
    "kind", ["plain", "groups", "masked", "huge", "cosine", "integers", "half", "rounding", "nan"]
)


@kinds
@pytest.mark.parametrize("shape", [(300,), (70, 5), (2, 1, 3, 70)])
def test_size_of_blocks_changes_nothing(kind, shape, monkeypatch):
    arrays, tolerance = faulty(kind, shape)
    whole = compare(*arrays, **tolerance)
    assert whole.only_rounding if kind == "rounding" else whole.faults
    for elements in (3, 64):
        monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", elements)
        pieced = compare(*arrays, **tolerance)
        assert pieced.faults == whole.faults
        for one, other in zip(pieced.only_rounding, whole.only_rounding, strict=True):
            assert astuple(one) == pytest.approx(astuple(other))
        ours, theirs = (asdict(found.results[0]) for found in (pieced, whole))
        assert ours.pop("error_map") == theirs.pop("error_map")
        assert ours == pytest.approx(theirs)


@kinds
@pytest.mark.parametrize("shape", [(1 << 18,), (1 << 17, 2), (4, 64, 32, 32)])
def test_memory_is_in_proportion(kind, shape, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 1 << 10)  # so that the output need not be large
    arrays, tolerance = faulty(kind, shape)
    tracemalloc.start()
    try:
        compare(*arrays, **tolerance)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < peak <= 4 * arrays[0].nbytes

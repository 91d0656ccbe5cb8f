"""A search from the cache must give what searching today's model would give."""

from types import SimpleNamespace

import pytest
import torch

from pytest_onnxcompat.cache.disk import EngineCache
from pytest_onnxcompat.probes import automatic
from tests.helpers import verdict

X = torch.linspace(0.1, 0.9, 12).reshape(2, 6).clone()
AS_AT_FIRST = {"gain": 1, "window": 10**9, "refuses": True, "peak": torch.inf}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def run(check, resources, folder, monkeypatch):
    """Checks a model whose every setting is out of sight of the export, and says if it searched."""
    settings, searches, search = SimpleNamespace(), [], automatic._searched
    monkeypatch.setattr(automatic, "_searched", lambda *a: searches.append(1) or search(*a))
    monkeypatch.setattr(resources, "cache", EngineCache(folder))

    def model(x):
        if x.shape[1] > 100:
            if x.shape[1] > 2000:
                if settings.refuses:
                    raise ValueError("too long")
                x = x[:, :2000]
            if x.shape[1] > settings.window:
                x = x.flip(1)
            return x * 2 * settings.gain
        if not torch.onnx.is_in_onnx_export() and x.max() > settings.peak:
            x = x / 255
        return x * 2

    def run(edit=(), **options):
        vars(settings).update(AS_AT_FIRST | dict(edit))
        searches.clear()
        cell = check(model, X, dynamic_shapes=({1: "length"},), **options)
        return cell, bool(searches)

    assert verdict(run()[0]) == "pass"
    return run


def facts(cell):
    return verdict(cell), cell.goals, cell.unchecked, cell.outputs, cell.faults


def test_unchanged_model_is_not_searched_again(run, resources):
    cell, has_searched = run()
    assert (verdict(cell), has_searched) == ("pass", False)
    resources.cache = None
    assert facts(run()[0]) == facts(cell)


@pytest.mark.parametrize(
    "edit", [{"gain": 2}, {"window": 1500}, {"refuses": False}, {"peak": 40}], ids=str
)
def test_edit_that_the_export_does_not_see_is_found(run, edit):
    cell, has_searched = run(edit)
    assert cell.export_reused
    assert (verdict(cell), has_searched) == ("fail compare mismatch", True)


@pytest.mark.parametrize(
    "options", [{"effort": 2}, {"ranges": {"x": (0, 9)}}, {"probes": [X * 3]}], ids=str
)
def test_other_options_get_a_search_of_their_own(run, options):
    cell, has_searched = run(**options)
    assert (cell.export_reused, has_searched) == (True, True)


def test_edit_that_makes_only_some_rejected_sizes_legal_is_found(run, check):
    def blockwise(x):
        if x.shape[1] <= 64:
            return x.softmax(-1)
        if x.shape[1] % block:
            raise ValueError("a long sequence must be made of whole blocks")
        return x.unflatten(1, (-1, block)).softmax(-1).flatten(1)

    block = 100
    assert verdict(check(blockwise, X, dynamic_shapes=({1: "length"},))) == "pass"
    block = 32
    cell = check(blockwise, X, dynamic_shapes=({1: "length"},))
    assert (cell.export_reused, verdict(cell)) == (True, "fail compare mismatch")


def test_data_that_the_example_is_a_view_of_stays_out_of_the_cache(run, check, folder):
    data = torch.rand(1_000_000, 4)
    assert verdict(check(lambda a, b: (a + b).log(), (data[:2], data[2:4]))) == "pass"
    assert max(path.stat().st_size for path in folder.rglob("*")) < data.nbytes / 10


def test_damaged_entry_is_searched_again(run, monkeypatch):
    monkeypatch.setattr(automatic.reuse, "read", lambda *_: b"not a search")
    cell, has_searched = run()
    assert (verdict(cell), has_searched) == ("pass", True)

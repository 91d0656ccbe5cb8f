"""`matrix.save("model.onnx")`."""

import gc
import json
from dataclasses import replace
from pathlib import Path

import onnxruntime
import pytest
import torch

import pytest_onnxcompat
from pytest_onnxcompat.core.files import BadFile
from pytest_onnxcompat.core.result import Status
from pytest_onnxcompat.saving.held import Held
from tests.plugin.test_saving import contents


def test_matrix_saves_its_graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = torch.nn.Linear(3, 2), torch.randn(2, 3)
    options = {"exporter": "torchscript", "auto_probes": False}
    matrix = pytest_onnxcompat.check(model, (x,), **options)
    for _ in range(2):
        matrix.save("out/net.onnx")
    session = onnxruntime.InferenceSession("out/net.onnx")
    [y] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), model(x))

    Path("mine.onnx").write_text("mine")
    with pytest.raises(BadFile, match="your own"):
        matrix.save("mine.onnx")
    matrix.save("annotated.onnx")
    manifest = Path("annotated.manifest.json")
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "approved": True}))
    stay = {path: text for path, text in contents(".").items() if path.parent.name != "out"}
    with pytest.raises(BadFile, match="edited"):
        matrix.save("annotated.onnx")
    with pytest.raises(BadFile, match="redrawn"):
        pytest_onnxcompat.check(model, (x,), redraw_weights=True, **options).save("out/net.onnx")
    assert contents(".") == stay

    held = matrix._held.root
    del matrix
    gc.collect()
    assert not held.exists()


def test_check_that_is_skipped_keeps_the_earlier_graph(tmp_path):
    path, options = tmp_path / "net.onnx", {"exporter": "torchscript", "auto_probes": False}
    matrix = pytest_onnxcompat.check(torch.nn.Linear(3, 2), (torch.randn(2, 3),), **options)
    matrix.save(path)
    skipped = [replace(cell, status=Status.SKIP) for cell in matrix.cells]
    with pytest.raises(BadFile):
        Held().save(skipped, path)
    manifest = json.loads(path.with_suffix(".manifest.json").read_text())
    assert (path.exists(), manifest["current"]) == (True, False)


def test_failed_check_keeps_the_file_that_it_compared_with(tmp_path):
    old, new, x = tmp_path / "deployed.onnx", tmp_path / "new.onnx", torch.randn(2, 3)
    for path in (old, new):
        options = {"exporter": "torchscript", "auto_probes": False}
        pytest_onnxcompat.check(torch.nn.Linear(3, 2), (x,), **options).save(path)
    before = contents(tmp_path)
    with pytest.raises(BadFile, match="failed"):
        pytest_onnxcompat.check(old, onnx_model=new, auto_probes=False).save(old)
    assert contents(tmp_path) == before

"""Whose word it takes to fail a file that comes without expected outputs."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

from pytest_onnxcompat import OrtBackend
from pytest_onnxcompat.backends import pool
from pytest_onnxcompat.backends.evaluator import EvaluatorBackend
from tests.fakes import Fake
from tests.helpers import graph

SAMPLES = Path(onnx.__file__).parent / "backend/test/data/light"


@dataclass(frozen=True)
class SkewedEvaluator(EvaluatorBackend):
    offset: float = 0

    def run(self, engine, feed):
        return [y + np.float32(self.offset) for y in super().run(engine, feed)]


class BadOptimiser(OrtBackend):
    def run(self, engine, feed):
        return [y + (len(y) == 3) for y in super().run(engine, feed)]  # not at start-up


class WrongShape(OrtBackend):
    def run(self, engine, feed):
        return [y[:2] for y in super().run(engine, feed)]


@pytest.fixture
def verdicts(cli, monkeypatch):
    """The exit status, each cell's status and the text, with an evaluator that is off by some."""
    onnx.save(graph("g (float[3] x) => (float[3] y) {y = Neg(x)}"), "m.onnx")

    def verdicts(offset, options="", **backends):
        class Pool(pool.WorkerPool):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                self.witnesses["the ONNX reference"].backend = SkewedEvaluator(offset)

        monkeypatch.setattr("pytest_onnxcompat.pipeline.resources.WorkerPool", Pool)
        monkeypatch.setattr("pytest_onnxcompat.cli.check.known_backends", lambda files: backends)
        options += f" --backends {','.join(backends)} --diagnose off --report r.json"
        status, text = cli(f"check m.onnx {options}")
        cells = {c["backend"]: c for c in json.loads(Path("r.json").read_text())["cells"]}
        for cell in cells.values():
            assert cell["status"] != "pass" or {o["differing"] for o in cell["outputs"]} == {0}
        return status, [cells[name]["status"] for name in backends], text

    return verdicts


def test_evaluator_alone_neither_fails_nor_passes_a_cell(verdicts):
    status, cells, text = verdicts(1, ort=OrtBackend(), other=Fake(cannot_run="no GPU"))
    assert (status, cells) == (2, ["skip", "built"])
    assert "ort is undecided: only the ONNX reference objects" in text


def test_independent_backend_outvotes_the_evaluator(verdicts):
    status, cells, text = verdicts(1, ort=OrtBackend(), other=Fake())
    assert (status, cells) == (0, ["pass", "pass"])
    assert "the ONNX reference is alone with its result" in text


def test_backend_that_bears_out_the_evaluator_makes_it_count(verdicts):
    assert verdicts(1, ort=OrtBackend(), other=Fake(offsets=(1,)))[:2] == (1, ["fail", "skip"])


def test_unoptimised_onnxruntime_bears_out_the_evaluator(verdicts):
    assert verdicts(0, ort=BadOptimiser())[:2] == (1, ["fail"])


def test_unoptimised_onnxruntime_needs_no_second_witness(verdicts):
    assert verdicts(2, other=Fake(offsets=(1,)))[:2] == (1, ["fail"])


def test_what_rounding_explains_is_no_failure(verdicts):
    text = "g (float[99] x) => (float[99] y) <float k = {1e6}> {z = Mul(x, k) y = Sin(z)}"
    onnx.save(graph(text), "m.onnx")
    assert verdicts(2, "--no-probes", other=Fake(offsets=(0.05,)))[:2] == (2, ["skip"])
    assert verdicts(2, "--no-probes", other=Fake(offsets=(100,)))[:2] == (1, ["fail"])
    # For zeros, rounding explains nothing.
    status, _, text = verdicts(2, other=Fake(offsets=(0.05,)))
    assert (status, "zeros" in text) == (1, True)


def test_declared_shape_needs_no_witness(verdicts):
    assert verdicts(1, ort=WrongShape())[:2] == (1, ["fail"])


def test_chosen_reference_is_believed(verdicts):
    assert verdicts(1, "--reference onnx", ort=OrtBackend())[:2] == (1, ["fail"])


def test_given_outputs_are_believed_beside_a_case_that_has_none(verdicts):
    x = np.float32([1, 2, 3])
    for name, tensors in (("a", {"input": x, "output": x}), ("b", {"input": x})):
        Path(name).mkdir()
        for kind, array in tensors.items():
            onnx.save_tensor(onnx.numpy_helper.from_array(array), f"{name}/{kind}_0.pb")
    assert verdicts(0, "--inputs a --inputs b", ort=OrtBackend())[:2] == (1, ["fail"])


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the sample models in onnx's wheel")
@pytest.mark.parametrize("name", ["squeezenet", "densenet121"])
def test_onnxs_own_old_models_pass(cli, name):
    Path("m.onnx").write_bytes((SAMPLES / f"light_{name}.onnx").read_bytes())
    status, text = cli("check m.onnx")
    assert status == 0
    assert "m.onnx pass" in text

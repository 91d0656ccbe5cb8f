"""Whatever a user's code does to what it is handed, no other row and no given file changes."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

from pytest_onnxcompat import OrtBackend
from pytest_onnxcompat.transforms.builtin import int8
from tests.harness import open_resources
from tests.helpers import TS, graph, verdict

X = torch.tensor([1.0, -2.0])


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.fixture
def given(tmp_path):
    """A graph of `x + 1` with external weights. Its folder must be the same after the test."""
    model = graph("g (float[2] x) => (float[2] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(torch.ones(2).numpy(), "w"))
    (folder := tmp_path / "given").mkdir()
    onnx.save(model, folder / "plus.onnx", save_as_external_data=True, size_threshold=0)
    before = contents(folder)
    yield folder / "plus.onnx"
    assert contents(folder) == before


def overwriting(source, target, feeds):
    onnx.save(onnx.load(source), target)
    for file in [*source.parent.iterdir(), source.with_name("scratch")]:
        file.write_text("spoilt")


def moving(source, target, feeds):
    for file in list(source.parent.iterdir()):
        shutil.move(file, target if file == source else target.with_name(file.name))


def linking(source, target, feeds):
    onnx.save(onnx.load(source), source)
    target.symlink_to(source)


@pytest.mark.parametrize("transform", [overwriting, moving, linking, ["ir9", "slim", "fp16"]])
def test_transform_cannot_change_a_given_file(check, given, transform):
    cell = check(lambda x: x + 1, X, onnx_model=given, transform=transform, auto_probes=False)
    assert verdict(cell) == "pass", cell.message


def test_transform_that_mends_its_source_does_not_mend_the_other_row(project):
    project.pytester.makeconftest("""
        import shutil, onnx
        def patch(source, target, feeds):
            model = onnx.load(source)
            model.graph.node[0].op_type = "Relu"
            onnx.save(model, source)
            shutil.copy(source, target)
        def pytest_onnx_transforms(): return {"patch": patch}
    """)
    project.tests("""
        def test_a(onnx_compat):
            model = lambda x: x.abs() if torch.jit.is_tracing() else x.relu()
            quick(onnx_compat, model, X - 2, auto_probes=False)
    """)
    assert project.run("--onnx-transforms=patch,none").statuses == {
        ("test_a[patch]", "ort"): "pass",
        ("test_a", "ort"): "fail compare",
    }


def test_exported_path_is_the_tests_own(project, given):
    project.tests(f"""
        import onnx
        def test_a(onnx_export, onnx_backend):
            x = torch.zeros(2)
            exported = onnx_export(lambda x: x + 1, (x,), onnx_model={str(given)!r})
            model = onnx.load(exported.path)
            model.graph.node[0].op_type = "Sub"
            onnx.save(model, exported.path)
            assert onnx_backend.load(exported)(x).tolist() == [-1, -1]
    """)
    assert list(project.run().statuses.values()) == ["ran"]


def spoil(path):
    """Write into every file in place, which read-only modes would not stop, and add one."""
    for file in [*contents(path.parent), path.with_name("scratch")]:
        file.write_text("spoilt")


@dataclass(frozen=True)
class Spoiling(OrtBackend):
    def load(self, path):
        return path, super().load(path)

    def run(self, engine, feed):
        outputs = super().run(engine[1], feed)
        spoil(engine[0])
        return outputs


def test_backend_cannot_change_a_given_file(check, given):
    with open_resources({"own": Spoiling()}) as resources:
        options = {"backend": "own", "resources": resources, "auto_probes": False}
        assert verdict(check(lambda x: x + 1, X, onnx_model=given, **options)) == "pass"


def test_metric_cannot_change_what_the_next_backend_is_held_to(project):
    project.backends(off="Fake(offsets=(1,))", also_off="Fake(offsets=(1,))")
    project.tests("""
        def closeness(actual, expected):
            error = max(abs(a - e).max() for a, e in zip(actual, expected))
            for array in expected:
                array += 1
            return -float(error)

        @pytest.mark.onnx_tolerance(metric=closeness, at_least=-0.1)
        def test_a(onnx_compat): quick(onnx_compat, transform="fp16", auto_probes=False)
    """)
    assert (
        list(project.run("--onnx-backends=off,also-off").statuses.values()) == ["fail compare"] * 2
    )


def test_postprocess_cannot_change_the_inputs(check):
    def postprocess(outputs, inputs):
        return outputs.add_(inputs[0].mul_(2))

    assert verdict(check(torch.sin, X.clone(), exporter=TS, postprocess=postprocess)) == "pass"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["weights", "model.onnx.data"])
def test_a_file_in_the_working_folder_is_not_in_the_way(check, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    model, x = nn.Linear(30, 30), torch.randn(1, 30)
    torch.onnx.export(model, (x,), "own.onnx", dynamo=False)
    Path(name).write_text("mine")
    cell = check(model, x, onnx_model=onnx.load("own.onnx"), auto_probes=False)
    assert (verdict(cell), Path(name).read_text()) == ("pass", "mine"), cell.message


def test_int8_saves_its_weights_whatever_the_working_folder_holds(tmp_path, monkeypatch):
    model = graph("g (float[1, 600] x) => (float[1, 600] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(torch.eye(600).numpy(), "w"))
    onnx.save(model, tmp_path / "source.onnx")
    monkeypatch.chdir(tmp_path)
    Path("model.onnx.data").touch()
    (target := tmp_path / "out/model.onnx").parent.mkdir()
    int8(tmp_path / "source.onnx", target, [{"x": torch.ones(1, 600).numpy()}])
    assert target.with_name("model.onnx.data").stat().st_size >= 600 * 600


def test_a_failure_spares_the_given_file_among_its_own_artifacts(project, given):
    source = "def test_a(onnx_compat): onnx_compat.check(torch.sin, X[0, :2], onnx_model={!r})"
    project.tests(source.format(str(given)))
    project.run("--onnx-artifacts=out")
    [kept] = Path("out").glob("*/model.onnx")
    before = contents(kept.parent)
    project.tests(source.format(str(kept)))
    assert list(project.run("--onnx-artifacts=out").statuses.values()) == ["fail compare"]
    assert contents(kept.parent) == before

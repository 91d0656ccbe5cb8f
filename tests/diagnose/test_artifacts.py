import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from pytest_onnxcompat.diagnose.artifacts import Folder
from pytest_onnxcompat.report.account import account
from tests.helpers import TS, graph, make_cell, module


def test_failed_cell_leaves_a_reproducer_that_stands_alone(project, tmp_path, no_remedies):
    project.tests("""
        class Tail(nn.Module):
            def forward(self, file):
                return (file * 2).sigmoid().log() + 1

        def test_tail(onnx_compat): quick(onnx_compat, Tail(), (torch.tensor([0, -8, -12.0]),))

        @pytest.mark.onnx_gap(reason="known")
        def test_gap(onnx_compat): quick(onnx_compat, Tail(), (torch.tensor([0, -8, -12.0]),))

        def test_green(onnx_compat): quick(onnx_compat)
    """)
    cells = project.run("--onnx-diagnose=auto").cells
    assert [row for (row, _), cell in cells.items() if "diagnose" in cell["seconds"]] == [
        "test_tail"
    ]
    script = project.path / cells["test_tail", "ort"]["diagnosis"]["reproducer"]
    assert [file.name for file in sorted(script.parents[1].glob("[a-z]*"))] == [
        *("actual.npz", "expected.npz", "failure.txt", "inputs.npz", "model.onnx", "redrawn"),
        *("reduced.onnx", "reduced_expected.npz", "reduced_inputs.npz", "runtime.log"),
    ]
    with np.load(script.parents[1] / "inputs.npz") as inputs:
        assert inputs["file"].tolist() == [0, -8, -12]
    folder = script.parent.rename(tmp_path / "moved")
    text = (folder / "reproduce.py").read_text()
    assert "torch" not in text
    assert "pytest_onnxcompat" not in text

    def reproduce():
        done = subprocess.run(
            [sys.executable, folder / "reproduce.py"], capture_output=True, cwd="/"
        )
        return done.returncode, done.stdout.decode().splitlines()[0]

    assert reproduce() == (1, "mismatch at stage compare: Sigmoid '/Sigmoid'")
    mended = onnx.load(folder / "model.onnx")
    x, y = mended.graph.input[0].name, mended.graph.output[0].name
    steps = [("Neg", x, "a"), ("Softplus", "a", "b"), ("Neg", "b", y)]
    del mended.graph.node[:]
    mended.graph.node.extend(onnx.helper.make_node(op, [a], [b]) for op, a, b in steps)
    onnx.save(mended, folder / "model.onnx")
    assert reproduce() == (0, "the fault is gone: Sigmoid '/Sigmoid'")


def test_reproducer_has_none_of_the_real_numbers_or_code(check, no_remedies):
    model = module(lambda self, x: self.linear(x).sin(), linear=nn.Linear(4, 32))
    x = torch.randn(2, 4)
    cell = check(model, x, backend="no-gemm", auto_probes=False)
    files = b"".join(file.read_bytes() for file in Path(cell.diagnosis.reproducer).parent.iterdir())
    assert (cell.diagnosis.is_redrawn, b"linear.weight" in files) == (True, True)
    numbers = torch.cat([t.detach().flatten() for t in (x, *model.parameters())]).numpy()
    assert not any(number.tobytes() in files for number in numbers)
    assert b"test_artifacts.py" not in files


def test_reproducer_that_needs_the_real_values_says_so(check, no_remedies):
    cell = check(lambda a, b: a // b, (torch.tensor([-7]), torch.tensor([2])), exporter=TS)
    assert "with your real weights and inputs" in account(cell)
    assert not Path(cell.diagnosis.artifacts, "redrawn").exists()


def test_reproducer_prints_no_name_or_log_raw(check, no_remedies):
    proto = graph("g (float[2] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
    proto.graph.node[0].name = "a\x1b[2J\n::error::b\r::error::c ##[error]d"
    cell = check(lambda x, i: x[i % 2], (torch.rand(2), torch.tensor([5])), onnx_model=proto)
    done = subprocess.run([sys.executable, cell.diagnosis.reproducer], capture_output=True)
    headline, *details = done.stdout.decode().removesuffix("\n").split("\n")
    assert (done.returncode, done.stderr) == (1, b"")
    assert headline.startswith(r"error at stage run: Gather 'a\x1b[2J\n::error::b")
    assert any("[E:onnxruntime" in line for line in details)  # the runtime's own log
    assert all(line.startswith("| ") for line in details)
    assert all(line.isprintable() and "##[" not in line for line in [headline, *details])


def test_backends_that_share_a_fault_share_its_diagnosis(project):
    project.backends(same="OrtBackend(optimization='basic')")
    project.tests("""
        def test_a(onnx_compat, monkeypatch):
            export = torch.onnx.export

            def spy(*args, **options):
                with open("exports.txt", "a") as log:  # a trial export has a process of its own
                    print(options["dynamo"], file=log)
                return export(*args, **options)

            monkeypatch.setattr(torch.onnx, "export", spy)
            quick(onnx_compat, lambda a, b: a // b, (torch.tensor([-7]), torch.tensor([2])))
    """)
    result = project.run("--onnx-diagnose=auto", "--onnx-backends=ort,same")
    result.assert_outcomes(failed=2)
    # The check's own, the trials without optimisation and with the other exporter, and remedy.py's.
    assert (project.path / "exports.txt").read_text().split() == ["False", "False", "True", "True"]
    assert [cell["diagnosis"]["op_type"] for cell in result.cells.values()] == ["Div", "Div"]


def test_folder_names_are_safe_and_distinct(tmp_path):
    ids = [
        "t[../../x]",
        "t[a/b]",
        "t[a-b]",
        "t[A-B]",
        "t[\0:*?]",
        "t[" + "x" * 999 + "]",
        "[日本語]",
    ]
    folders = [Folder(tmp_path, make_cell(f"test.py::{name}")).path for name in ids]
    assert {folder.parent for folder in folders} == {tmp_path}
    assert len({folder.name.lower() for folder in folders}) == len(ids)
    assert all(folder.name.isascii() and len(folder.name) < 100 for folder in folders)


def test_only_our_own_files_are_deleted(tmp_path):
    first = Folder(tmp_path, make_cell())
    first.write_text("stale.txt", "")
    (first.path / "notes.txt").write_text("mine")
    assert [file.name for file in Folder(tmp_path, make_cell()).path.glob("*.txt")] == ["notes.txt"]
    (first.path / ".onnxcompat-files").unlink()
    assert Folder(tmp_path, make_cell()).path != first.path


def test_editing_one_artifact_changes_no_other(tmp_path):
    folders = [Folder(tmp_path, make_cell(backend=backend)) for backend in "ab"]
    for folder in folders:
        folder.write_arrays("inputs.npz", {"x": np.ones(1 << 21, "uint8")})
    np.savez(folders[0].path / "inputs.npz", x=np.zeros(1))
    assert np.load(folders[1].path / "inputs.npz")["x"].all()


def test_external_weights_may_have_the_name_of_another_artifact(tmp_path):
    model = graph("g (uint8[N] x) => (uint8[N] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1 << 20, "uint8"), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="mended.onnx.data")
    folder = Folder(tmp_path / "artifacts", make_cell())
    folder.write_text("mended.onnx.data", "another graph's")
    folder.copy_graph(tmp_path / "m.onnx")
    assert onnx.load(folder.path / "model.onnx").graph.initializer[0].raw_data == b"\1" * (1 << 20)

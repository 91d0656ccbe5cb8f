"""Pinned releases as columns. See wheels.py for what each stands for."""

import json
import shlex
import subprocess
import sys
import venv
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from pytest_onnxcompat import OrtBackend
from pytest_onnxcompat.backends.isolation.worker import Worker
from pytest_onnxcompat.backends.pool import WorkerPool
from pytest_onnxcompat.cli import main
from pytest_onnxcompat.report.json_report import read_report
from tests.fakes import CosineEvaluator, Fake
from tests.harness import open_resources
from tests.helpers import TS, graph, verdict

SINE = "def test_sine(onnx_compat): quick(onnx_compat, torch.sin, auto_probes=False)"
INSTALLED = onnxruntime.__version__


@pytest.fixture
def run(project, environments):
    def run(backends, *options):
        folder = f"--onnx-environments={environments}"
        return project.run(f"--onnx-backends={backends}", folder, *options)

    return run


def test_columns_blame_and_every_file_that_names_them(project, run, monkeypatch):
    project.tests(SINE)
    backends = "ort==1.20.*,ort==1.21.0,ort"
    result = run(backends, "--onnx-diagnose=auto", "--junitxml=j.xml", "--onnx-report=r.md")
    assert {b: (c["status"], c["runtime_version"]) for (_, b), c in result.cells.items()} == {
        "ort": ("pass", INSTALLED),
        "ort==1.20.*": ("fail", "1.20.1"),
        "ort==1.21.0": ("pass", "1.21.0"),
    }
    assert f"model ort==1.20.* 1.20.1 ort==1.21.0 ort {INSTALLED} test_sine" in result.text
    assert r"1.20.\* 1.20.1" in (project.path / "r.md").read_text()
    names = [case.get("name") for case in ElementTree.parse("j.xml").iter("testcase")]
    assert names == [f"test_sine[{name}]" for name in backends.split(",")]

    found = result.cells["test_sine", "ort==1.20.*"]["diagnosis"]
    assert (found["blame"], found["op_type"]) == ("backend", "Sin")
    assert found["evidence"].endswith(f"is right on onnxruntime 1.21.0 and {INSTALLED}")
    assert Path(found["artifacts"]).name.startswith("test_sine-ort-1.20-")
    for arguments, status in (([], 1), (["--here"], 0)):
        assert (
            subprocess.run([sys.executable, found["reproducer"], *arguments]).returncode == status
        )

    assert main(["merge", "report.json", "report.json", "-o", "merged.json"]) == 0
    assert len(read_report(Path("merged.json"))) == 3
    assert main(["diff", "report.json", "merged.json"]) == 0

    monkeypatch.setenv("PIP_FIND_LINKS", "nowhere")
    again = run(backends)
    assert again.statuses == result.statuses
    assert "installing" not in again.text


def test_markers_and_baseline_tell_columns_apart(project, run):
    project.tests(f"""
        @pytest.mark.onnx_gap("ort", affects="onnxruntime<1.21", reason="takes Sin for Cos")
        @pytest.mark.onnx_skip("ort==1.19.0", reason="a column that this run does not have")
        {SINE}
        def test_unmarked(onnx_compat): quick(onnx_compat, torch.sin, auto_probes=False)
    """)
    result = run("ort==1.20.*,ort", "--onnx-baseline=b.json", "--onnx-baseline-update")
    result.assert_outcomes(passed=2, xfailed=2)
    assert result.cells["test_sine", "ort==1.20.*"]["reasons"] == ["takes Sin for Cos"]
    versions = json.loads((project.path / "b.json").read_text())["versions"]
    assert {key: packages["onnxruntime"] for key, packages in versions.items()} == {
        "onnxruntime": INSTALLED,
        "onnxruntime (ort==1.20.*)": "1.20.1",
    }
    again = run("ort==1.20.*", "--onnx-baseline=b.json")
    again.assert_outcomes(xfailed=2)
    assert "changed since" not in again.text


def test_failed_baseline_run_says_how_to_bisect(project, run):
    project.tests(SINE)
    run("ort==1.20.*", "--onnx-baseline=b.json", "--onnx-baseline-update")
    baseline = json.loads((path := project.path / "b.json").read_text())
    for versions in baseline["versions"].values():
        versions.update(onnxscript="0.1", onnxruntime="1.20.0")
    path.write_text(json.dumps(baseline))
    assert "onnxcompat bisect" not in run("ort==1.20.*", "--onnx-baseline=b.json").text
    path.write_text(json.dumps({**baseline, "entries": []}))
    result = run("ort==1.20.*", "--onnx-baseline=b.json")
    [words] = [shlex.split(line) for line in result.outlines if "onnxcompat bisect" in line]
    assert words[:4] == ["onnxcompat", "bisect", "onnxscript", "0.1"]
    assert "--onnx-backends=ort==1.20.*" in words[words.index("--") :]


def test_release_that_made_the_recording_settles_blame(project, run, environments, monkeypatch):
    project.tests(SINE)
    assert run("ort==1.21.0", "--onnx-record=rec").ret == 0
    options = ["--backends=ort==1.20.*", f"--environments={environments}", "--report=r.json"]
    assert main(["replay", "rec", *options]) == 1
    [cell] = read_report(Path("r.json"))
    assert f"onnxruntime 1.21.0 and {INSTALLED}" in cell.diagnosis.evidence

    # On a runner where nothing is right, the recording alone tells.
    monkeypatch.setattr(WorkerPool, "other_releases", lambda *_: [])
    monkeypatch.setattr(WorkerPool, "others", lambda *_: ([], []))
    assert main(["replay", "rec", *options]) == 1
    found = read_report(Path("r.json"))[0].diagnosis
    assert (found.blame, found.op_type) == ("backend", "Sin")
    assert found.evidence.endswith("is right on onnxruntime 1.21.0")
    assert "add a release without this fault" in found.notes[0]


def test_installed_release_as_the_reference_of_a_bare_file(project, environments):
    onnx.save(graph("g (float[2] x) => (float[2] y) {y = Sin(x)}"), "m.onnx")
    options = ["m.onnx", "--reference=ort", "--diagnose=off", f"--environments={environments}"]
    assert (
        main(["check", *options, "--backends=ort==1.20.*,ort==1.21.0,ort", "--report=r.json"]) == 1
    )
    assert [cell.status for cell in read_report(Path("r.json"))] == ["skip", "fail", "pass"]


def test_old_release_that_shares_a_bug_with_the_onnx_reference(project, environments, monkeypatch):
    class Pool(WorkerPool):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.witnesses["the ONNX reference"].backend = CosineEvaluator()

    monkeypatch.setattr("pytest_onnxcompat.pipeline.resources.WorkerPool", Pool)
    onnx.save(graph("g (float[2] x) => (float[2] y) {y = Sin(x)}"), "m.onnx")
    options = ["--backends=ort==1.20.*,ort", f"--environments={environments}", "--report=r.json"]
    assert main(["check", "m.onnx", *options]) == 2
    mended, old = read_report(Path("r.json"))
    assert (mended.status, old.is_starred) == ("skip", True)


def test_release_outweighs_a_witness_that_shares_the_bug(check, environments):
    variants = {"kernel": OrtBackend(version="1.20.*"), "optimiser": OrtBackend(version="1.19.0")}
    with open_resources({"ort": OrtBackend(), **variants}, environments=environments) as resources:
        options = {"exporter": TS, "auto_probes": False, "resources": resources}
        optimiser = check(torch.sin, torch.zeros(3), backend="optimiser", **options).diagnosis
        resources.pool.witnesses = {"other": Worker(Fake(offsets=(1,)), 60, name="other")}
        kernel = check(torch.sin, torch.zeros(3), backend="kernel", **options).diagnosis
    evidence = f"its release: the same file is right on onnxruntime {INSTALLED}"
    assert (kernel.blame, kernel.evidence) == ("backend", evidence)
    assert optimiser.evidence == f"{evidence}, and on this one without its graph optimiser"


@pytest.mark.slow
def test_xdist_installs_before_its_workers_need_it(project, tmp_path):
    project.tests(SINE)
    result = project.run("--onnx-backends=ort==1.20.*,ort", "-n1", subprocess=True)
    result.assert_outcomes(passed=1, failed=1)
    assert result.text.count("installing onnxruntime==1.20.*") == 1


def test_release_without_a_wheel_is_one_line(project, run):
    project.tests(SINE)
    assert run("ort==1.22.0,ort", "--collect-only").ret == 0
    result = run("ort==1.22.0,ort")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    [line] = filter(None, result.errlines)
    assert "has no onnxruntime==1.22.0 for Python" in line
    assert line.endswith("(nearest to it: 1.21.0)")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("ort>=1.17", "as in ort==1.17.3"),
        ("ort==latest", "a version is a string like"),
        ("orb==1.17.3", "did you mean 'ort'?"),
        ("own==1.0", "only a built-in backend"),
    ],
)
def test_bad_names(project, run, name, words):
    project.backends(own="Fake()")
    project.tests(SINE)
    result = run(name)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert words in result.text


def test_old_runtime_in_doctor_check_and_advice(project, run, environments, capsys):
    options = ["--backends=ort==1.17.3", f"--environments={environments}"]
    assert main(["doctor", *options]) == 1
    text = capsys.readouterr().out
    assert "takes IR versions up to 9; the exporter writes 10" in text
    assert "--onnx-transforms=ir9" in text
    onnx.save(graph("g (float[2,3] x) => (float[2,3] y) {y = Neg(x)}"), "m.onnx")
    assert main(["check", "m.onnx", "--diagnose=off", *options]) == 1
    project.tests("def test_a(onnx_compat): onnx_compat.check(torch.neg, X, onnx_model='m.onnx')")
    result = run("ort==1.17.3", "--onnx-transforms=none,ir9")
    result.assert_outcomes(passed=1, failed=1)
    assert 'guess: transform="ir9"' in result.text


def test_ready_interpreter_needs_only_its_runtime_and_gets_nothing_of_ours(
    check, tmp_path, monkeypatch
):
    installed = Path(np.__file__).parents[1]
    monkeypatch.setenv("PYTHONPATH", str(installed))
    backends = {"missing": OrtBackend(python=tmp_path / "nowhere")}
    for name in ("ready", "empty"):
        venv.create(tmp_path / name, symlinks=True)
        backends[name] = OrtBackend(python=tmp_path / name / "bin/python")
    [packages] = (tmp_path / "ready").glob("lib/*/site-packages")
    for folder in [*installed.glob("numpy*"), installed / "onnxruntime"]:
        (packages / folder.name).symlink_to(folder)
    with open_resources(backends) as resources:
        options = {"exporter": TS, "resources": resources}
        cells = {
            name: check(torch.sin, torch.rand(3), backend=name, **options) for name in backends
        }
        cells["half"] = check(torch.t, torch.eye(2).bfloat16(), backend="ready", **options)
    assert verdict(cells["ready"]) == "pass"
    lacks = {"empty": "has no onnxruntime", "missing": "is not a program", "half": "no ml_dtypes"}
    for name, words in lacks.items():
        assert words in cells[name].message
        assert not cells[name].faults[0].is_excusable
    assert not (tmp_path / "cache/pytest-onnxcompat").exists()

"""A failure that was found outlives whatever ends its diagnosis, and reports say what they lack."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest
import torch

import pytest_onnxcompat
from pytest_onnxcompat.cli import main
from pytest_onnxcompat.diagnose.investigate import Investigation
from tests.helpers import TS, graph

pytestmark = pytest.mark.slow
TESTS = """
    def test_done(onnx_compat): quick(onnx_compat)
    {mark}
    def test_wrong(onnx_compat):
        quick(onnx_compat, name="first")
        quick(onnx_compat, lambda x: x + int(torch.jit.is_tracing()), name="second")
    def test_later(onnx_compat): quick(onnx_compat)
"""
CONFTEST = """
import os, signal, time
import pytest
from pytest_onnxcompat.diagnose.investigate import Investigation

@pytest.fixture(autouse=True)
def slow_diagnosis(monkeypatch):
    def run(self):
        {action}
        time.sleep(60)
    monkeypatch.setattr(Investigation, "run", run)
"""
FOUND = {"test_done": "pass", "test_wrong::first": "pass", "test_wrong::second": "fail compare"}
OPTIONS = ["--onnx-diagnose=auto", "--junitxml=r.xml", "--onnx-report=r.md", "--onnx-report=r.html"]


def statuses(report):
    return {
        cell["model"].split("::", 1)[-1]: f"{cell['status']} {cell['stage'] or ''}".strip()
        for cell in report["cells"]
    }


def says_partial(*names):
    return all("partial" in Path(name).read_text() for name in names)


def failures_in_junit():
    return [case.get("name") for case in ElementTree.parse("r.xml").findall(".//*[failure]")]


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("action", "options"),
    [
        ("signal.raise_signal(signal.SIGINT)", []),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("signal.raise_signal(signal.SIGTERM)", ["--reruns=1"]),
                ("time.sleep(1); os.kill(os.getppid(), signal.SIGTERM)", ["-n1"]),
                ("time.sleep(1); os.killpg(0, signal.SIGINT)", ["-n1", "-v"]),
            ]
        ),
    ],
)
def test_signal_during_a_diagnosis(project, action, options):
    project.tests(TESTS.format(mark=""))
    project.pytester.makeconftest(CONFTEST.format(action=action))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--onnx-report=r.json", *OPTIONS, *options],
        capture_output=True,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert done.returncode == pytest.ExitCode.INTERRUPTED
    report = json.loads(Path("r.json").read_text())
    assert (statuses(report), "1 of 3" in report["partial"]) == (FOUND, True)
    assert all(words in done.stdout for words in ("mismatch at stage compare", "is partial"))
    assert says_partial("r.md", "r.html", "r.xml")
    assert failures_in_junit() == ["test_wrong[ort]"]
    assert "onnx_stage[second]" in Path("r.xml").read_text()


def test_pytest_timeout_during_a_diagnosis(project):
    project.tests(TESTS.format(mark="@pytest.mark.timeout(300)"))
    project.pytester.makeconftest(CONFTEST.format(action="signal.alarm(1)"))
    result = project.run(*OPTIONS)
    result.assert_outcomes(passed=2, failed=1)
    assert statuses(result.report) == {**FOUND, "test_later": "pass"}
    assert all(words in result.text for words in ("mismatch at stage compare", "Timeout"))
    assert "partial" not in result.report


def test_pytest_timeout_in_a_probe_after_the_example_has_failed(project):
    project.tests("""
        import signal

        def slow_on_the_probe(outputs, inputs):
            if inputs[0].min() < 0 and outputs.min() == -4:
                signal.raise_signal(signal.SIGALRM)
            return outputs

        @pytest.mark.timeout(300)
        def test_a(onnx_compat):
            model = lambda x: x + int(torch.jit.is_tracing())
            quick(onnx_compat, model, probes=[(-X,)], auto_probes=False,
                  postprocess=slow_on_the_probe)
    """)
    result = project.run()
    assert (statuses(result.report), "Timeout" in result.text) == ({"test_a": "fail compare"}, True)


def test_pytest_timeout_in_a_test_with_its_own_assertions(project):
    project.backends(refuses="Fake('load')")
    with (project.path / "conftest.py").open("a") as file:
        file.write(CONFTEST.format(action="signal.raise_signal(signal.SIGALRM)"))
    project.tests("""
        @pytest.mark.timeout(300)
        def test_own(onnx_export, onnx_backend):
            onnx_backend.load(onnx_export(nn.Tanh(), (X,), exporter="torchscript"))
    """)
    result = project.run("--onnx-backends=refuses", *OPTIONS)
    assert statuses(result.report) == {"test_own": "fail load"}


@pytest.mark.parametrize("options", [[], ["-n1"]])
def test_process_that_dies_during_a_diagnosis(project, options):
    """That is how pytest-timeout's method `thread` ends a test."""
    project.tests(TESTS.format(mark=""))
    project.pytester.makeconftest(CONFTEST.format(action="time.sleep(0.5); os._exit(1)"))
    report = project.run(*OPTIONS, *options, subprocess=True).report
    assert statuses(report) == ({**FOUND, "test_later": "pass"} if options else FOUND)
    assert ("partial" in report) == (not options)


@pytest.mark.parametrize(
    ("options", "is_partial"),
    [(["-x"], True), (["-x", "-k", "not later"], False), (["--session-timeout=1e-9"], True)],
)
def test_run_that_is_stopped_is_partial_if_tests_were_left(project, options, is_partial):
    project.tests(TESTS.format(mark=""))
    assert ("partial" in project.run(*options).report) == is_partial


def test_baseline_keeps_the_tests_that_a_session_timeout_left_out(project):
    project.tests(TESTS.format(mark=""))
    project.run("--onnx-baseline=b.json", "--onnx-baseline-update")
    before = Path("b.json").read_text()
    project.run("--onnx-baseline=b.json", "--onnx-baseline-update", "--session-timeout=1e-9")
    assert Path("b.json").read_text() == before


@pytest.mark.parametrize("workers", ["1", "2"])
def test_interrupted_replay(project, monkeypatch, capsys, workers):
    project.tests(TESTS.format(mark=""))
    project.run("--onnx-record=rec", "-k", "not later")
    monkeypatch.setattr(Investigation, "run", interrupt)
    reports = ["--report=r.json", "--report=r.md", "--report=r.html", "--junitxml=r.xml"]
    assert main(["replay", "rec", "-n", workers, *reports]) == 130
    assert statuses(json.loads(Path("r.json").read_text())) == FOUND
    assert says_partial("r.json", "r.md", "r.html", "r.xml")
    assert failures_in_junit() == ["test_wrong[ort]"]
    assert "mismatch at stage compare" in capsys.readouterr().out


def test_interrupted_check_stays_partial_in_what_is_made_of_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(graph("g (double[2] x) => (double[2] y) {y = Tan(x)}", opset=7), "m.onnx")
    Path("own.py").write_text(
        "from tests.fakes import Fake\ndef pytest_onnx_backends(): return {'own': Fake('load')}"
    )
    monkeypatch.setattr(Investigation, "run", interrupt)
    assert (
        main(shlex.split("check m.onnx --backends-from=own.py --backends=own --report=r.json"))
        == 130
    )
    assert statuses(json.loads(Path("r.json").read_text())) == {"m.onnx": "fail load"}
    assert main(shlex.split("merge r.json -o all.json")) == 0
    assert main(shlex.split("render all.json -o all.md -o all.html")) == 0
    assert says_partial("all.json", "all.md", "all.html")
    for command, status in (("render all.json", 0), ("diff r.json all.json", 2)):
        capsys.readouterr()
        assert main(command.split()) == status
        assert "is partial" in capsys.readouterr().out


def test_interrupted_function_has_the_failure_in_its_traceback(monkeypatch):
    monkeypatch.setattr(Investigation, "run", interrupt)
    with pytest.raises(KeyboardInterrupt, match="mismatch at stage compare"):
        pytest_onnxcompat.check(
            lambda x: x + int(torch.jit.is_tracing()), (torch.rand(2),), exporter=TS
        )

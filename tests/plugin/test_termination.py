"""SIGTERM is an interruption."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import onnx
import psutil
import pytest

from tests.helpers import graph


@contextlib.contextmanager
def running(arguments, folder, is_ready):
    """In a group and with a temporary folder of its own, which it must leave as it found it."""
    scratch = folder / "scratch"
    scratch.mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", *arguments],
        cwd=folder,
        env={**os.environ, "TMPDIR": str(scratch)},
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        # As in a shell's background job, where xdist cannot interrupt its workers by itself.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
    ) as run:
        try:
            while not is_ready(run):
                assert run.poll() is None
                time.sleep(0.05)
            assert list(scratch.glob("onnxcompat-*"))
            yield run
        finally:
            run.kill()
    assert not list(scratch.glob("onnxcompat-*"))


@pytest.mark.parametrize(
    ("options", "send"),
    [
        pytest.param([], os.kill, id="serial"),
        pytest.param(["-n1"], os.kill, id="controller", marks=pytest.mark.slow),
        pytest.param(["-n1"], os.killpg, id="group", marks=pytest.mark.slow),
    ],
)
def test_finished_cells_are_reported_while_a_backend_hangs(project, options, send):
    project.backends(hangs="Fake('run', 'hang', batch=3, pid_file='pid')")
    project.tests("""
        def test_done(onnx_compat): quick(onnx_compat)
        def test_hanging(onnx_compat): quick(onnx_compat, args=(torch.rand(3),))
        def test_never(onnx_compat): quick(onnx_compat)
    """)
    arguments = ["pytest", "--onnx-backends=hangs", "--onnx-report=r.json", *options]
    arguments += ["--onnx-baseline=b.json", "--onnx-baseline-update"]
    with running(arguments, project.path, lambda _: (project.path / "pid").exists()) as run:
        send(run.pid, signal.SIGTERM)
        assert run.wait(60) == pytest.ExitCode.INTERRUPTED
    cells = json.loads((project.path / "r.json").read_text())["cells"]
    assert [(c["model"], c["status"]) for c in cells] == [("test_models.py::test_done", "pass")]
    assert not (project.path / "b.json").exists()


def test_command_removes_its_temporary_files(tmp_path):
    endless = graph("""g (float[1] x) => (float[1] y) {
        yes = Constant<value = bool {1}>()
        y = Loop("", yes, x) <body = b (int64 i, bool go, float[1] a) => (bool on, float[1] z) {
            on = Identity(go) z = Sin(a)
        }>
    }""")
    onnx.save(endless, tmp_path / "m.onnx")

    def has_workers(run):
        return len(psutil.Process(run.pid).children()) > 1

    with running(["pytest_onnxcompat", "check", "m.onnx"], tmp_path, has_workers) as run:
        time.sleep(0.2)
        run.terminate()
        assert run.wait(60) == 128 + signal.SIGTERM


@pytest.fixture
def _free_signal():
    """The run that these tests are part of may have taken it."""
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGTERM, before)


@pytest.mark.usefixtures("_free_signal")
def test_swallowed_or_repeated_signal_still_ends_the_run(project):
    project.tests("""
        import contextlib, signal

        def test_a(onnx_compat):
            quick(onnx_compat)
            assert callable(signal.getsignal(signal.SIGTERM))
            with contextlib.suppress(KeyboardInterrupt):
                signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)

        def test_b(onnx_compat): quick(onnx_compat)
    """)
    result = project.run()
    assert result.ret == pytest.ExitCode.INTERRUPTED
    assert result.statuses == {("test_a", "ort"): "pass"}
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.usefixtures("_free_signal")
def test_signal_is_left_to_other_runs_handlers_and_forks(project):
    project.pytester.makepyfile("""
        import os, signal, sys

        def test_plain(): assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

        def test_handled(onnx_export): assert signal.getsignal(signal.SIGTERM) is print

        def test_fork(onnx_export):
            assert callable(signal.getsignal(signal.SIGTERM))
            if not (child := os.fork()):
                os._exit(signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL)
            assert os.waitpid(child, 0)[1] == 0
    """)
    for name in ("test_plain", "test_fork", "test_handled"):
        if name == "test_handled":
            signal.signal(signal.SIGTERM, print)
        project._inline(["-k", name]).assert_outcomes(passed=1)
    assert signal.getsignal(signal.SIGTERM) is print

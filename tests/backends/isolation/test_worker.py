"""Crashes and hangs stay in the worker, and no worker outlives pytest."""

import signal
import subprocess
import sys
import time

import psutil
import pytest


def test_crash_and_hang_become_cells_and_the_run_goes_on(project):
    project.backends(
        segv="Fake('run', 'crash', batch=3)",
        hangs="Fake('run', 'hang', batch=3)",
        exits="Fake('compile', 'exit')",
    )
    project.tests("""
        @pytest.mark.onnx_gap(reason="names no cause")
        def test_a(onnx_compat): quick(onnx_compat, args=(torch.rand(3),))
        def test_b(onnx_compat): quick(onnx_compat)
    """)
    result = project.run("--onnx-backends=segv,hangs,exits", "--onnx-timeout=5")
    cells = result.cells
    assert [
        (c["status"], c["stage"], c["cause"]) for k, c in cells.items() if k[0] == "test_a"
    ] == [
        ("fail", "compile", "crash"),
        ("fail", "run", "timeout"),
        ("fail", "run", "crash"),
    ]
    assert "SIGSEGV" in cells["test_a", "segv"]["message"]
    assert "its log ends:\nruntime chatter in run\non" in cells["test_a", "segv"]["message"]
    assert "exited with status 7" in cells["test_a", "exits"]["message"]
    assert "within 5 s" in cells["test_a", "hangs"]["message"]
    assert 'a crash is covered only by cause="crash"' in result.text
    assert result.statuses["test_b", "segv"] == result.statuses["test_b", "hangs"] == "pass"


def test_known_crash_on_one_probe_hides_no_other(project):
    project.backends(
        segv="Fake('run', 'crash', batch=1)", worse="Fake('run', 'crash', batch=1, offsets=(1,))"
    )
    project.tests("""
        @pytest.mark.onnx_gap(cause="crash", probe="batch=1", reason="known")
        def test_a(onnx_compat): quick(onnx_compat, dynamic_shapes=({0: "batch"},))
    """)
    result = project.run("--onnx-backends=segv,worse")
    assert result.statuses == {("test_a", "segv"): "gap run", ("test_a", "worse"): "fail compare"}
    assert "batch=5" in {output["probe"] for output in result.cells["test_a", "segv"]["outputs"]}


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda ending: ending.name)
def test_hanging_worker_dies_with_pytest(project, ending):
    project.backends(hangs="Fake('load', 'hang', pid_file='pid')")
    project.tests("def test_a(onnx_compat): quick(onnx_compat)")
    pid_file = project.path / "pid"
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", "--onnx-backends=ort,hangs"],
        stdout=subprocess.DEVNULL,
        # A shell starts its background jobs with this signal ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        while not (pid_file.exists() and pid_file.read_text()):
            assert run.poll() is None
            time.sleep(0.1)
        workers = psutil.Process(run.pid).children(recursive=True)
        assert int(pid_file.read_text()) in [worker.pid for worker in workers]
        run.send_signal(ending)
        run.wait(60)
    deadline = time.monotonic() + 60
    while any(map(is_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(is_alive, workers))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

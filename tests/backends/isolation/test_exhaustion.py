"""The machine's troubles are not the model's."""

import errno
import os
from unittest import mock

import onnx
import pytest
import torch

from pytest_onnxcompat.cli import main
from pytest_onnxcompat.core.exhaustion import exhaustion
from tests.backends.isolation.starving import Starving
from tests.harness import open_resources
from tests.helpers import TS, graph

DISK, MEMORY, LIMIT = "the disk is full", "not enough memory", "a file has reached the size limit"


def test_no_gap_or_baseline_covers_a_starving_worker(project):
    ways = {
        "disk": DISK,
        "memory": MEMORY,
        "bad_alloc": MEMORY,
        "abort": MEMORY,
        "killed": MEMORY,
        "signal": LIMIT,
        "write": LIMIT,
    }
    project.pytester.makeconftest(f"""
        from tests.backends.isolation.starving import Starving
        def pytest_onnx_backends(): return {{how: Starving(how=how) for how in {[*ways]}}}
    """)
    project.tests("""
        @pytest.mark.onnx_gap(reason="any error", strict=False)
        @pytest.mark.onnx_gap(reason="any crash", cause="crash", strict=False)
        def test_a(onnx_compat): quick(onnx_compat, auto_probes=False)
    """)
    backends = f"--onnx-backends={','.join(ways)}"
    result = project.run(backends, "--onnx-baseline=b.json", "--onnx-baseline-update")
    result.assert_outcomes(failed=len(ways))
    for how, words in ways.items():
        assert words in result.cells["test_a", how]["message"].splitlines()[0]
    assert "test_a" not in (project.path / "b.json").read_text()


def test_worker_that_cannot_be_spawned_fails_its_cell_in_plain_words(check):
    too_many = OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    with open_resources() as resources, mock.patch("subprocess.Popen", side_effect=too_many):
        [fault] = check(torch.sin, torch.rand(2), exporter=TS, resources=resources).faults
    assert fault.message.startswith("too many files are open")
    assert not fault.is_excusable


def test_torchs_allocator_is_known_behind_other_errors():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 58)
    wrapper = ValueError("export failed")
    wrapper.__context__ = caught.value
    assert MEMORY in exhaustion(wrapper)


def test_other_errors_are_not_the_machines():
    error, other = FileNotFoundError(errno.ENOENT, "No such file", "out of memory.onnx"), KeyError()
    error.__cause__, other.__context__ = other, error
    assert exhaustion(error) is None


def test_command_out_of_memory_gives_one_line(tmp_path, capsys):
    onnx.save(graph("g (float[n] x) => (float[n] y) { y = Relu(x) }"), tmp_path / "m.onnx")
    with mock.patch("onnx.load", side_effect=MemoryError):
        assert main(["check", str(tmp_path / "m.onnx")]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert MEMORY in line


def test_command_does_not_call_a_starving_worker_a_failure(tmp_path, capsys):
    onnx.save(graph("g (float[n] x) => (float[n] y) { y = Relu(x) }"), tmp_path / "m.onnx")
    starving = {"ort": Starving(how="memory")}
    with mock.patch("pytest_onnxcompat.cli.check.known_backends", return_value=starving):
        assert main(["check", str(tmp_path / "m.onnx")]) == 2
    assert capsys.readouterr().err == "onnxcompat: there is not enough memory\n"

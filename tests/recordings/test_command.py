"""`replay` and its options, on the released sample."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

RELEASED = {
    "test_half": "pass",
    "test_metric": "skip",
    "test_no_export": "gap export",
    "test_probes": "pass",
    "test_shared_weights[0]": "pass",
    "test_shared_weights[1]": "pass",
    "test_skipped": "skip",
    "test_state": "pass",
    "test_wrong": "gap compare",
}


def by_row(result):
    return {row: status for (row, _), status in result.statuses.items()}


def offer(**backends):
    entries = ", ".join(f"{name!r}: {code}" for name, code in backends.items())
    text = f"from tests.fakes import *\ndef pytest_onnx_backends(): return {{{entries}}}"
    Path("conftest.py").write_text(text)


def test_released_format(sample, replay, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    result = replay("rec", "--require=ort", "--benchmark", "--report=matrix.html")
    assert (result.ret, by_row(result)) == (0, RELEASED)
    assert result.cells["test_probes", "ort"]["latency"]["median"] > 0
    assert "test_state" in Path("summary.md").read_text().replace("\\", "")


def test_shards_and_workers_make_up_the_whole(sample, replay):
    shards = [by_row(replay("rec", f"--shard={number}/2", "-n2")) for number in (1, 2)]
    assert sorted(map(len, shards)) == [4, 5]
    assert shards[0] | shards[1] == RELEASED
    assert replay("rec", "--shard=10/10", "--require=ort").ret == 0


def test_rows_by_name_or_by_folder(sample, replay):
    [folder] = sample.glob("test_state*")
    assert by_row(replay(str(folder))) == {"test_state": "pass"}
    assert set(by_row(replay("rec", "-k", "weights[1]", "-k", "HALF"))) == {
        "test_shared_weights[1]",
        "test_half",
    }
    shutil.copytree(sample, "again")
    assert "both hold" in replay("rec", "again").text


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ("nowhere", "there is no folder nowhere"),
        (".", "is no whole recording"),
        ("rec -k nothing", "no row has 'nothing'"),
        ("rec --shard=0/2", "takes 1/3"),
        ("rec -n0", "--workers takes a number"),
        ("rec --baseline=none.json", "create it with --baseline-update"),
        ("rec --baseline-update", "needs --baseline"),
        ("rec --baseline=b.json --baseline-update --report=b.json", "would overwrite it"),
        ("rec --junitxml=rec", "it is a folder"),
    ],
)
def test_bad_options(sample, replay, arguments, why):
    result = replay(*arguments.split())
    assert (result.ret, why in result.text) == (2, True)


def test_backend_that_only_builds_is_not_what_was_required(sample, replay):
    offer(gpu="Fake(cannot_run='no driver')")
    assert replay("rec", "--backends=gpu").ret == 0
    result = replay("rec", "--backends=gpu", "--require=gpu")
    assert (result.ret, "compared nothing: no driver" in result.text) == (1, True)


def test_baseline(sample, replay):
    def recorded():
        entries = json.loads(Path("b.json").read_text())["entries"]
        return {entry["model"].partition("::")[2]: entry["status"] for entry in entries}

    offer(gpu="Fake(offsets=(1,))")
    options = ("rec", "--backends=gpu", "--baseline=b.json")
    assert replay(*options, "--baseline-update").ret == 0
    assert recorded()["test_probes"] == "fail"
    assert by_row(replay(*options, "-kprobes")) == {"test_probes": "gap compare"}

    Path("b.json").write_text(Path("b.json").read_text().replace("test_half", "test_gone"))
    offer(gpu="Fake()")
    mended = replay(*options, "-kprobes")
    assert (mended.ret, by_row(mended)) == (1, {"test_probes": "fixed"})
    replay(*options, "--baseline-update", "--shard=1/2")
    assert "test_gone" in recorded()
    assert "since its test is gone" in replay(*options, "--baseline-update").text
    assert ("test_gone" in recorded(), recorded()["test_probes"]) == (False, "pass")


def test_failures_are_diagnosed(sample, replay):
    offer(off="Fake(offsets=(1,))")
    result = replay("rec", "--backends=off", "-kweights[0]", "--diagnose=auto")
    diagnosis = result.cells["test_shared_weights[0]", "off"]["diagnosis"]
    assert (result.ret, diagnosis["blame"], diagnosis["op_type"]) == (1, "backend", "Gather")
    assert not [note for note in diagnosis["notes"] if "broke off" in note]
    assert Path(diagnosis["reproducer"]).is_file()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_sigterm_ends_workers_that_hang(sample, monkeypatch):
    offer(slow=f"Fake('compile', 'hang', pid_file={str(Path('pid').absolute())!r})")
    Path("scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(Path("scratch").absolute()))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    command = "-m pytest_onnxcompat replay rec -n2 --backends=slow --backends-from=conftest.py"
    process = subprocess.Popen([sys.executable, *command.split()])
    try:
        while process.poll() is None and not (Path("pid").exists() and Path("pid").read_text()):
            time.sleep(0.05)
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
    finally:
        process.kill()
    assert not psutil.pid_exists(int(Path("pid").read_text()))
    assert not list(Path("scratch").glob("onnxcompat-*"))


def test_replay_finds_a_remedy_that_passes_in_the_test(project, replay):
    source = """
        def test_norm(onnx_compat):
            quick(onnx_compat, lambda x: x / (x * x).mean().sqrt(), (X * 500,), {})
    """
    project.tests(source.format("transform='fp16'"))
    project.run("--onnx-record=norm")
    [cell] = replay("norm", "--diagnose=auto").cells.values()
    [remedy] = cell["remedies"]
    assert (cell["status"], remedy["works"], remedy["price"]) == ("fail", True, None)
    assert Path(cell["diagnosis"]["artifacts"], "mended.onnx").is_file()
    project.tests(source.format(remedy["change"]))
    project.run().assert_outcomes(passed=1)

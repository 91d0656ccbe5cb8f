"""What a pytest run leaves in the folder of --onnx-record."""

import json
from pathlib import Path

import onnx
import onnxruntime
import pytest
from filelock import FileLock

from pytest_onnxcompat.cli import main
from pytest_onnxcompat.plugin.recording import RecordingRun


def rows(replay):
    result = replay("rec")
    assert result.ret != 2, result.text
    return {row for row, _ in result.cells}


def test_without_the_backend_and_past_a_failed_check(project, replay):
    project.tests("""
        def test_two(onnx_compat):
            quick(onnx_compat, name="first")
            quick(onnx_compat, name="second")

        def test_aware(onnx_compat, onnx_export, onnx_backend):
            quick(onnx_compat, name="checked")
            onnx_backend.load(onnx_export(torch.sin, (X,), exporter="torchscript"))(X)
    """)
    project.backends(gpu="Fake(installed=False)", off="Fake(offsets=(1,))")
    result = project.run("--onnx-record=rec", "--onnx-backends=gpu")
    assert (result.ret, set(result.statuses.values())) == (0, {"skip"})
    assert "recorded 4 rows in" in result.text
    assert replay("rec", "--backends=gpu").ret == 2
    project.backends(gpu="Fake()", off="Fake(offsets=(1,))")
    assert replay("rec", "--backends=gpu").statuses == {
        ("test_two::first", "gpu"): "pass",
        ("test_two::second", "gpu"): "pass",
        ("test_aware::checked", "gpu"): "pass",
        ("test_aware", "gpu"): "skip",
    }
    assert project.run("--onnx-record=rec", "--onnx-backends=off", "-ktwo").ret == 1
    assert list(replay("rec", "-ktwo").statuses.values()) == ["pass", "pass"]


def test_stale_rows_go_and_nothing_else(project, replay):
    test = "def test_{}(onnx_compat): quick(onnx_compat, name={!r}, auto_probes=False)\n".format
    project.tests(test("a", "old") + test("b", None) + test("c", None))
    project.tests(test("z", None), name="test_other")
    foreign = [Path("rec/mine-0123456789ab/manifest.json"), Path("rec/shared-weights/notes.txt")]
    for file in foreign:
        file.parent.mkdir(parents=True)
        file.write_text('{"format": 1}')
    project.run("--onnx-record=rec")

    project.tests(test("a", "new") + test("b", None))
    assert "beside 3 of earlier runs" in project.run("--onnx-record=rec", "-ktest_a").text
    assert all(file.exists() for file in foreign)
    foreign[0].unlink()
    assert rows(replay) == {"test_a::new", "test_b", "test_c", "test_z"}
    project.run("--onnx-record=rec", "test_models.py")
    assert rows(replay) == {"test_a::new", "test_b", "test_z"}
    Path("test_other.py").unlink()
    project.run("--onnx-record=rec", "test_models.py::test_b")
    assert rows(replay) == {"test_a::new", "test_b"}
    project.run("--onnx-record=rec", "--collect-only")
    assert rows(replay) == {"test_a::new", "test_b"}


@pytest.mark.parametrize(
    ("source", "option"),
    [("def test_a(): raise KeyboardInterrupt", "-q"), ("def test_a(): 1 / 0", "-x"), ("?", "-q")],
)
def test_run_that_is_cut_short_cannot_be_replayed(project, sample, replay, source, option):
    project.pytester.makepyfile(test_first=source)
    arguments = [f"--onnx-record={sample.absolute()}", option, str(project.path)]
    project.pytester.inline_run(*arguments, no_reraise_ctrlc=True)
    result = replay("rec")
    assert (result.ret, "INDEX says that the recording is partial" in result.text) == (2, True)


THREE = """
    import os
    def test_a(onnx_compat): quick(onnx_compat, auto_probes=False)
    def test_b(onnx_compat):
        if "STOP" in os.environ: {}
        quick(onnx_compat, auto_probes=False)
    def test_c(onnx_compat): quick(onnx_compat, auto_probes=False)
"""


@pytest.mark.parametrize(
    ("stop", "options"),
    [("pytest.exit('enough', 0)", []), ("1 / 0", ["-x"])],
)
def test_partial_until_what_was_missed_has_run(project, replay, monkeypatch, stop, options):
    project.tests(THREE.format(stop))
    with monkeypatch.context() as patch:
        patch.setenv("STOP", "1")
        project.run("--onnx-record=rec", *options)
    for selection in ("-ktypo", "test_models.py::test_a", "-ktest_b"):
        assert "It is partial" in project.run("--onnx-record=rec", selection).text
        result = replay("rec", "--require=ort")
        assert (result.ret, "test_c[ort]' must still run" in result.text) == (2, True)
    project.run("--onnx-record=rec", "-ktest_c")
    assert rows(replay) == {"test_a", "test_b", "test_c"}


def test_run_that_never_ends_leaves_its_tests_owed(project, replay, monkeypatch):
    project.tests(THREE.format("raise KeyboardInterrupt"))
    with monkeypatch.context() as patch:
        patch.setenv("STOP", "1")
        patch.setattr(RecordingRun, "finish", lambda self: None)  # as after SIGKILL
        project.pytester.inline_run("--onnx-record=rec", "-mnot slow", no_reraise_ctrlc=True)
    project.pytester.makeconftest("""
        def pytest_collection_modifyitems(config, items):
            config.hook.pytest_deselected(items=[items.pop()])
    """)
    project.run("--onnx-record=rec", "-mnot slow")
    Path("conftest.py").unlink()
    assert "and 'test_models.py::test_c[ort]' must still run" in replay("rec").text
    project.tests(THREE.format("pass").replace("test_c", "test_renamed"))
    project.run("--onnx-record=rec", "-mnot slow")
    assert rows(replay) == {"test_a", "test_b", "test_renamed"}


def test_file_that_was_not_collected_is_owed(project, replay):
    project.tests(THREE.format("pass"))
    project.tests("?", name="test_broken")
    project.run("--onnx-record=rec", "-mnot slow")
    project.run("--onnx-record=rec", "test_models.py")
    assert "and 'test_broken.py' must still run" in replay("rec").text
    project.tests("def test_mended(onnx_compat): quick(onnx_compat)", name="test_broken")
    project.run("--onnx-record=rec", "-ktypo")
    assert replay("rec").ret == 2
    project.run("--onnx-record=rec", "-mnot slow", "test_broken.py")
    assert "test_mended" in rows(replay)


def test_partial_recording_of_an_earlier_release_needs_a_whole_run(project, replay):
    project.tests(THREE.format("pass"))
    Path("rec").mkdir()
    Path("rec/INDEX").write_text('{"format": 1, "unfinished": "it did not finish"}')
    project.run("--onnx-record=rec", "-ktest_a")
    assert replay("rec").ret == 2
    project.run("--onnx-record=rec")
    assert json.loads(Path("rec/INDEX").read_text()).keys() == {"format", "folders", "whole_files"}


@pytest.mark.parametrize(
    ("first", "second"), [(".", "vision"), ("vision", "."), ("audio", "vision")]
)
def test_run_from_another_rootdir_is_refused(project, replay, monkeypatch, first, second):
    for folder in ("vision", "audio"):
        source = f"def test_{folder}(onnx_compat): quick(onnx_compat, auto_probes=False)"
        project.tests(source, name=f"{folder}/test_models")
    options = [f"--onnx-record={project.path / 'rec'}", "--import-mode=importlib"]
    monkeypatch.chdir(project.path / first)
    project.run(*options)
    before = {file: file.read_bytes() for file in project.path.glob("rec/**/*") if file.is_file()}
    monkeypatch.chdir(project.path / second)
    result = project.run(*options, "-kvision")
    assert (result.ret, f"pass --rootdir={project.path / first}," in result.text) == (4, True)
    assert all(file.read_bytes() == content for file, content in before.items())
    assert project.run(*options, "-kvision", f"--rootdir={project.path / first}").ret == 0
    monkeypatch.chdir(project.path)
    assert ("test_audio" in rows(replay)) == (first != "vision")
    assert "test_vision" in rows(replay)


def test_recording_that_was_moved_or_whose_tests_are_outside_the_rootdir(project, replay):
    project.tests(THREE.format("pass"))
    Path("config").mkdir()
    Path("config/pytest.ini").touch()
    project.run("--onnx-record=old/rec", "-cconfig/pytest.ini", ".")
    Path("old/rec").rename("rec")
    assert project.run("--onnx-record=rec", "-cconfig/pytest.ini", ".", "-ktest_a").ret == 0
    assert rows(replay) == {"test_a", "test_b", "test_c"}
    project.tests("def test_a(onnx_compat): quick(onnx_compat, auto_probes=False)")
    assert "removed 2 rows" in project.run("--onnx-record=rec", "-cconfig/pytest.ini", ".").text


def test_failure_to_write_fails_the_run_but_no_cell(project, replay):
    project.tests("def test_a(onnx_compat): quick(onnx_compat, nn.Linear(3, 9000))")
    Path("rec").mkdir()
    Path("rec/shared-weights").touch()
    result = project.run("--onnx-record=rec")
    assert (result.ret, result.statuses) == (1, {("test_a", "ort"): "pass"})
    assert "test_a could not be recorded" in replay("rec").text
    project.run("--onnx-record=rec", "-ktypo")
    assert "test_a[ort]' must still run" in replay("rec").text


def test_folder_that_cannot_be_used(project):
    Path("file").touch()
    Path("theirs").mkdir()
    Path("theirs/INDEX").write_text("of my books")
    Path("busy").mkdir()
    with FileLock("busy/.onnxcompat.lock"):
        for folder, why in [("file", "exists"), ("theirs", "INDEX"), ("busy", "another run")]:
            result = project.run(f"--onnx-record={folder}")
            assert (result.ret, why in result.text) == (4, True)
    assert Path("theirs/INDEX").read_text() == "of my books"


@pytest.mark.slow
def test_under_xdist_weights_are_stored_once(project, replay):
    project.tests("""
        import os

        def layer(seed):
            torch.manual_seed(seed)
            return nn.Linear(3, 9000)

        @pytest.mark.parametrize("shapes", [None, ({0: "batch"},)], ids=["fixed", "dynamic"])
        def test_same(onnx_compat, shapes): quick(onnx_compat, layer(0), dynamic_shapes=shapes)

        def test_own(onnx_compat): quick(onnx_compat, layer(1))

        def test_dies(onnx_compat): os._exit(1)
    """)
    live = project.run("--onnx-record=rec", "-n2")
    assert replay("rec").statuses == live.statuses
    assert live.statuses["test_dies", "ort"] == "fail export"
    places = sorted(file.parent.name[:8] for file in Path("rec").rglob("*.weights"))
    assert places == ["shared-w", "test_own"]

    [own] = Path("rec").glob("test_own*")
    assert main(["check", str(own / "model.onnx"), f"--inputs={own}"]) == 0
    assert "replay the folder above" in replay(str(next(Path("rec").glob("test_same*")))).text

    project.tests("""
        def test_same(onnx_compat):
            torch.manual_seed(0)
            quick(onnx_compat, nn.Linear(3, 9000))
    """)
    project.run("--onnx-record=rec")
    [weights] = Path("rec").rglob("*.weights")
    onnx.checker.check_model(weights.with_name("model.onnx"))
    onnxruntime.InferenceSession(weights.with_name("model.onnx"))

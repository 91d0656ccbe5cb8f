"""Environments are made once, by pip as the user has configured it, and nowhere else."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_onnxcompat import OrtBackend, TrtBackend, TvmBackend
from pytest_onnxcompat.releases.environments import interpreter_with
from pytest_onnxcompat.releases.folders import CannotInstall, made_once
from pytest_onnxcompat.releases.pip import Pip

pytestmark = pytest.mark.slow


def test_interrupted_folder_is_made_again_and_a_whole_one_is_kept(tmp_path):
    def make(folder):
        made.append(list(folder.iterdir()))
        (folder / "file").touch()

    made = []
    folder = made_once(tmp_path, ["a==1.*"], make, print)
    assert made_once(tmp_path, ["a==1.*"], make, print) == folder
    assert (len(made), folder.name[:4]) == (1, "a-1-")
    (folder / "onnxcompat-complete").unlink()  # as a killed run leaves it
    made_once(tmp_path, ["a==1.*"], make, print)
    assert made == [[], []]


def test_second_run_waits_for_the_first(tmp_path):
    def make(folder):
        made.append(folder)
        is_making.set()
        assert is_waiting.wait(60)

    made, is_making, is_waiting = [], threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(made_once, tmp_path, ["a"], make, print)
        assert is_making.wait(60)
        second = made_once(tmp_path, ["a"], make, lambda line: is_waiting.set())
    assert made == [first.result()] == [second]


def test_users_pip_configuration_gives_the_index_but_not_the_place(tmp_path, index, monkeypatch):
    own = tmp_path / "own"
    settings = (
        f"find-links = {index}\ntarget = {own}\nroot = {own}\nprefix = {own}\nuser = yes\nquiet = 3"
    )
    (tmp_path / "pip.conf").write_text(f"[global]\n{settings}")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PYTHONUSERBASE", str(own))
    monkeypatch.delenv("PIP_FIND_LINKS")
    python = interpreter_with(["onnxruntime==1.17.3"], Pip())
    assert python.is_relative_to(tmp_path / "cache")
    installed = {path.stem for path in python.parents[1].rglob("*.dist-info")}
    assert installed == {"onnxruntime-1.17.3", "numpy-1.26.4"}
    assert not own.exists()


def test_index_that_cannot_be_reached(tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # and never listens
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{closed.getsockname()[1]}/simple")
        monkeypatch.setenv("PIP_RETRIES", "0")
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.delenv("PIP_FIND_LINKS")
        with pytest.raises(CannotInstall, match="cannot be installed: the download failed"):
            interpreter_with(["onnxruntime==1.21.0"], Pip(tmp_path))
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


def test_folder_that_cannot_be_on_a_search_path(tmp_path):
    with pytest.raises(CannotInstall, match="no ':' in its path"):
        interpreter_with(["onnxruntime==1.21.0"], Pip(tmp_path / "a:b"))


def test_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CannotInstall, match=r"cannot write to .*file"):
        interpreter_with(["onnxruntime==1.21.0"], Pip(tmp_path / "file"))


@pytest.mark.parametrize(
    ("backend", "runtime"),
    [
        (TvmBackend(version="0.26.0"), "apache-tvm==0.26.0"),
        (TrtBackend(version="1.6.1"), "tensorrt-rtx==1.6.1.*"),
        (TrtBackend(version="10.16.1.11"), "tensorrt==10.16.1.11"),
        (OrtBackend(version="1.22.*", providers=["CUDAExecutionProvider"]), "onnxruntime-gpu["),
    ],
)
def test_distribution_that_a_version_stands_for(backend, runtime):
    assert backend._requirements()[0].startswith(runtime)


@pytest.mark.parametrize("kind", [OrtBackend, TrtBackend, TvmBackend])
@pytest.mark.parametrize(
    "options",
    [{"version": 1.2}, {"version": ""}, {"version": "1 --user"}, {"version": "1", "python": "p"}],
)
def test_bad_pins(kind, options):
    with pytest.raises(ValueError, match="version"):
        kind(**options)

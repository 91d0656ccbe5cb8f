"""`onnxcompat bisect`."""

import contextlib
import itertools
import math
import os
import signal
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

import onnx
import psutil
import pytest

from pytest_onnxcompat.cli import BadInput, main
from pytest_onnxcompat.cli.bisect import Run, search
from tests.helpers import graph
from tests.releases.wheels import metadata, wheel

pytestmark = pytest.mark.slow
SCRIPTS = Path(sysconfig.get_path("scripts"))


def searched(results):
    """`results` has a letter for each release: it passes, fails or is skipped."""

    @cache
    def run(version):
        result = results[int(version)]
        return None if result == "s" else Run(version, result == "p")

    try:
        found = tuple(int(end.version) for end in search(list(map(str, range(len(results)))), run))
    except BadInput:
        found = None
    return found, run.cache_info().misses


@pytest.mark.parametrize(("before", "after"), ["pf", "fp"])
def test_every_change_is_found_beside_any_one_skip(before, after):
    for change, skipped in itertools.product(range(2, 39), range(40)):
        results = [*before * change, *after * (40 - change)]
        results[skipped] = "s"
        found, runs = searched(results)
        assert found == (change - 1 - (skipped == change - 1), change + (skipped == change))
        assert runs <= 3 + math.ceil(math.log2(40))


def test_ends_that_give_no_result():
    assert searched("s" * 20 + "pf")[0] == (20, 21)
    assert searched("s" * 20 + "p" + "f" * 40 + "s" * 9)[0] == (20, 21)
    assert searched("s" * 1000) == (None, 11)
    assert searched("p" * 1000) == ((0, 999), 2)


@pytest.fixture
def bisect(tmp_path, monkeypatch, capfd, environments):
    monkeypatch.chdir(tmp_path)

    def bisect(*arguments):
        status = main(["bisect", f"--environments={environments}", *map(str, arguments)])
        out, err = capfd.readouterr()
        return status, out.splitlines(), err.splitlines()

    return bisect


def test_package_behind_the_pytest_script(bisect, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    for version, source in {"1": "N = 1", "2": "1 / 0", "4": "N = 2"}.items():
        wheel(tmp_path, "widget", version, {"widget.py": source})
    wheel(tmp_path, "widget", "3", requires=["lost"])
    (tmp_path / "test_widget.py").write_text("import widget\ndef test_it(): assert widget.N == 1")
    status, lines, _ = bisect("widget", 1, 4, "--", SCRIPTS / "pytest", "-k", "it")
    assert (status, lines[-1]) == (0, "widget 1 passes, and 4 fails")
    assert lines[-2].endswith("with a skipped release: 2, 3")
    assert "widget 2 is skipped: it cannot be imported: ZeroDivisionError" in "\n".join(lines)
    assert "widget 3 is skipped: pip's index has no lost" in "\n".join(lines)
    assert not list(Path(sysconfig.get_path("purelib")).glob("widget*"))


def test_only_known_companions_change_with_a_release(bisect, tmp_path, monkeypatch):
    for name, requires in {"base": [], "torchaudio": ["base>=2"], "private": ["base>=2"]}.items():
        (info := tmp_path / "own" / f"{name}-2.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(metadata(name, "2", requires))
        wheel(tmp_path, name, "1")
    monkeypatch.syspath_prepend(tmp_path / "own")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "own"), prepend=os.pathsep)
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    status, lines, errors = bisect("base", 1, 2, "--", sys.executable, "-c", "pass")
    assert lines[1:] == ["base 1 passes (with torchaudio 1)", "base 2 passes"]
    assert any(line.endswith(": private") for line in errors)
    assert (status, errors[-1]) == (2, "onnxcompat: the command passes with both base 1 and 2")


def test_yanked_release_is_found_whatever_place_pip_is_told_to_use(bisect, tmp_path, monkeypatch):
    (page := tmp_path / "simple" / "gadget").mkdir(parents=True)
    for version in ("1", "2rc1", "2", "3"):
        wheel(page, "gadget", version, {"gadget.py": f"N = {version[0]}"})
    links = (f'<a href="{f.name}" {"data-yanked=bad" * ("-2-" in f.name)}>' for f in page.iterdir())
    (page / "index.html").write_text("</a>".join([*links, ""]))
    (tmp_path / "constraints.txt").write_text("gadget<9")
    settings = {"INDEX_URL": page.parent.as_uri(), "NO_INDEX": 0, "CONSTRAINT": "constraints.txt"}
    settings |= dict.fromkeys(["ROOT", "TARGET", "PREFIX"], tmp_path / "own")
    for name, value in (settings | dict.fromkeys(["USER", "DRY_RUN"], 1)).items():
        monkeypatch.setenv(f"PIP_{name}", str(value))
    script = "import gadget; exit(gadget.N > 1)"
    status, lines, _ = bisect("gadget", 1, 3, "--", sys.executable, "-c", script)
    assert (status, lines[-1]) == (0, "gadget 1 passes, and 2 fails")
    assert not (tmp_path / "own").exists()


def test_sigterm_ends_what_the_command_has_started(tmp_path, environments):
    script = "sleep 300 & echo $! > pid; sleep 0.5; kill $PPID; wait"
    command = [
        sys.executable,
        "-m",
        "pytest_onnxcompat",
        "bisect",
        f"--environments={environments}",
    ]
    command += ["onnxruntime", "1.20.1", "1.21", "--", "sh", "-c", script]
    assert subprocess.run(command, cwd=tmp_path).returncode == 128 + signal.SIGTERM
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE


def test_our_own_command_shows_the_cells_that_changed(bisect):
    onnx.save(graph("g (float[2] x) => (float[2] y) {y = Sin(x)}"), "m.onnx")
    command = [SCRIPTS / "onnxcompat", "check", "m.onnx", "--reference=onnx", "--diagnose=off"]
    status, lines, _ = bisect("onnxruntime", "1.20.1", "1.21", "--", *command)
    assert (status, lines[-1]) == (0, "onnxruntime 1.20.1 fails, and 1.21.0 passes")
    assert any(line.startswith("  m.onnx on ort: FAIL compare -> pass") for line in lines)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("onnxruntime 1.19.0 1.20.0 -- true", "(nearest to it: 1.19.0, 1.20.1)"),
        ("onnxruntime old 1.21.0 -- true", "two versions"),
        ("onnxruntime 1.21 1.21.0 -- true", "the same release"),
        ("onnxruntime 1.19.0 1.21.0 -- no-such-program", "there is no command"),
        ("./folder 1 2 -- true", "not the name of a package"),
        ("onnxruntime 1.19.0 1.21.0", "COMMAND"),
        ("nothing 1 2 -- true", "has no nothing for Python"),
        ("--environments=a:b onnxruntime 1.19.0 1.21.0 -- true", "no ':' in its path"),
    ],
)
def test_bad_input(bisect, arguments, words):
    status, _, [line] = bisect(*arguments.split())
    assert status == 2
    assert words in line

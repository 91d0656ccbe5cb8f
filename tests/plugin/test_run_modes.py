"""The matrix is the same however pytest is run."""

import socket
import subprocess
import sys
from xml.etree import ElementTree

import execnet.script.socketserver
import pytest

SUITE = """
    import os

    @pytest.mark.parametrize("n", [2, 10])
    def test_good(onnx_compat, n):
        quick(onnx_compat, nn.Linear(3, n))
        with open(os.environ["SEEN"], "a") as file:
            print(n, os.getpid(), file=file)

    def test_lost(onnx_compat): quick(onnx_compat, lambda x: torch.tensor(x.tolist()) * 2)
"""
BOTH = "--onnx-backends=ort,fake"


@pytest.fixture
def suite(project, monkeypatch):
    monkeypatch.setenv("SEEN", str(project.path / "seen"))
    project.backends(fake="Fake()")
    project.tests(SUITE)
    return project


def matrix(result):
    return {key: {**cell, "seconds": None} for key, cell in result.cells.items()}


@pytest.mark.slow
def test_xdist_equals_serial_and_survives_a_dying_exporter(suite):
    serial = matrix(suite.run(BOTH))
    (suite.path / "seen").unlink()
    suite.tests(
        """
        import os

        def dies(x):
            return os.abort() if torch.onnx.is_in_onnx_export() else x

        @pytest.mark.onnx_gap("fake", stage="export", cause="crash", reason="known")
        def test_dies(onnx_compat): quick(onnx_compat, dies)
        """,
        name="test_z",
    )
    result = suite.run(BOTH, "-n2")
    result.assert_outcomes(passed=4, failed=3, xfailed=1)
    assert {key: cell for key, cell in matrix(result).items() if key in serial} == serial
    died = [result.cells["test_dies", backend] for backend in ("ort", "fake")]
    assert [(cell["status"], cell["cause"]) for cell in died] == [
        ("fail", "crash"),
        ("gap", "crash"),
    ]
    assert len(set((suite.path / "seen").read_text().splitlines())) == 2  # a process for each test


@pytest.mark.slow
def test_gateway_with_a_folder_of_its_own(suite, tmp_path):
    options = (BOTH, "--onnx-baseline=base.json")
    suite.pytester.makeini("[pytest]")  # it marks the root folder on both sides
    suite.run(*options, "--onnx-baseline-update")
    serial = matrix(suite.run(*options))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-u", execnet.script.socketserver.__file__, address]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            gateway = ("-d", f"--tx=socket={address}//chdir=remote", f"--rsyncdir={suite.path}")
            result = suite.run(
                *options,
                *gateway,
                suite.path / "test_models.py",
                "--rsyncignore=*.json",
                subprocess=True,
            )
        finally:
            server.kill()
    assert list(tmp_path.rglob("test_models.py"))
    assert not list(tmp_path.rglob("base.json"))
    remote = matrix(result)
    for cell in [*remote.values(), *serial.values()]:
        del cell["notes"]  # they name files, as seen from each side's working folder
    assert remote == serial


def test_selections_orders_and_reruns(suite):
    everything = suite.run(BOTH)
    assert list(everything.cells)[::2] == [
        (r, "fake") for r in ("test_good[2]", "test_good[10]", "test_lost")
    ]
    assert set(suite.run(BOTH, "--lf").cells) == {("test_lost", "ort"), ("test_lost", "fake")}
    stopped = suite.run(BOTH, "-x")
    stopped.stdout.re_match_lines([r"test_lost +- +FAIL validate"])
    with (suite.path / "conftest.py").open("a") as conftest:
        conftest.write(
            "\ndef pytest_collection_modifyitems(items): items[:] = items[::-2] + items[::2]"
        )
    assert matrix(suite.run(BOTH, "--reruns=1")) == matrix(everything)


def test_only_the_last_of_several_attempts_counts(project):
    project.tests("""
        attempts = []
        def test_flaky(onnx_compat):
            attempts.append(1)
            assert len(attempts) > 1
            quick(onnx_compat)
    """)
    assert project.run("--reruns=1").statuses == {("test_flaky", "ort"): "pass"}


def test_exporters_and_opsets_add_rows_where_a_check_leaves_them_open(project):
    project.tests("""
        @pytest.mark.onnx_gap(exporter="dynamo", opset=19, reason="narrowed")
        def test_open(onnx_compat): onnx_compat.check(nn.ReLU(), X)
        def test_fixed(onnx_compat): quick(onnx_compat, opset=17)
    """)
    cells = project.run("--onnx-exporters=dynamo,torchscript", "--onnx-opsets=18,19").cells
    assert {row: (c["exporter"], c["opset"], c["status"]) for (row, _), c in cells.items()} == {
        "test_fixed": ("torchscript", 17, "pass"),
        "test_open[dynamo-opset18]": ("dynamo", 18, "pass"),
        "test_open[dynamo-opset19]": ("dynamo", 19, "fixed"),
        "test_open[torchscript-opset18]": ("torchscript", 18, "pass"),
        "test_open[torchscript-opset19]": ("torchscript", 19, "pass"),
    }


def test_report_files(project, monkeypatch):
    project.tests("""
        @pytest.mark.onnx_gap(reason="<b>\\x1b[2J | &", strict=False)
        def test_a(onnx_compat): quick(onnx_compat, lambda x: x * x.sum().item())
    """)
    summary = project.path / "summary.md"
    summary.write_text("earlier step\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    result = project.run(
        "--onnx-report=out/r.md", "--onnx-report=out/r.html", "--junitxml=j.xml", "-rx"
    )
    markdown = (project.path / "out/r.md").read_text()
    assert summary.read_text() == f"earlier step\n\n### ONNX compatibility\n\n{markdown}"
    assert "\x1b" not in result.text
    properties = {
        p.get("name"): p.get("value") for p in ElementTree.parse("j.xml").iter("property")
    }
    assert (properties["onnx_status"], properties["onnx_reason"]) == ("gap", "<b>\\x1b[2J | &")
    for mode in ("--collect-only", "--setup-only"):
        assert project.run(mode).report == result.report


def test_crash_of_a_serial_run_leaves_no_stale_report(project):
    (project.path / "report.json").write_text("{}")
    project.pytester.makepyfile("import os\ndef test_a(): os._exit(9)")
    assert project.run(subprocess=True).ret == 9
    assert not (project.path / "report.json").exists()


@pytest.mark.slow
def test_xdist_without_the_names_that_grouping_needs(project, monkeypatch):
    monkeypatch.delattr("xdist.scheduler.LoadScopeScheduling._pending_of")
    project.backends(other="OrtBackend()")
    project.tests("def test_a(onnx_compat): quick(onnx_compat)")
    result = project.run("-n1", "--onnx-backends=ort,other")
    assert set(result.statuses.values()) == {"pass"}
    assert "scheduler has no _pending_of" in result.text


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_slow_build_is_not_silent(project, workers):
    project.backends(fake="Fake('compile', 'hang')")
    conftest = project.path / "conftest.py"
    quicker = "from pytest_onnxcompat.core import progress\nprogress.EVERY_IN_A_LOG = 0.2\n"
    conftest.write_text(quicker + conftest.read_text())
    project.tests("def test_slow(onnx_compat): quick(onnx_compat)")
    result = project.run("--onnx-backends=fake", "--onnx-timeout=2", workers, subprocess=True)
    lines = [line for line in result.errlines if "test_slow on fake: compile" in line]
    assert len(lines) > 1
    assert "Captured stderr" not in result.text


def test_a_run_leaves_the_garbage_collector_its_work(project):
    project.tests("""
        import gc, weakref

        LOG = open("log", "w")  # nobody closes it, so only the interpreter's exit flushes it
        MODELS = []

        @pytest.fixture
        def model():
            model = nn.Linear(3, 2)
            model.cycle = [model]
            MODELS.append(weakref.ref(model))
            return model

        def test_first(onnx_compat, model):
            quick(onnx_compat, model)
            LOG.write("written")

        def test_its_model_is_freed():
            gc.collect()
            assert gc.get_freeze_count() and MODELS[0]() is None
    """)
    project.run(subprocess=True).assert_outcomes(passed=2)
    assert (project.path / "log").read_text() == "written"

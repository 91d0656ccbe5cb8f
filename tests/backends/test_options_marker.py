"""`onnx_options`: a backend's options for one test."""

import json

import pytest

from pytest_onnxcompat import OrtBackend, TrtBackend
from pytest_onnxcompat.backends.options import with_options
from pytest_onnxcompat.cli import main
from pytest_onnxcompat.verdict.markers import Marker, options_for
from tests.fakes import BadFusion
from tests.harness import open_resources

TESTS = """
    pytestmark = pytest.mark.onnx_options("fake", stage="load", batch=7)

    @pytest.mark.onnx_options("fa*", stage="run")
    def test_mended(onnx_compat): quick(onnx_compat, auto_probes=False)

    def test_refused(onnx_compat): quick(onnx_compat, auto_probes=False)
"""


def test_options_hold_for_one_test_and_in_its_replay(project, capsys):
    project.backends(fake="Fake()")
    project.tests(TESTS)
    project.tests("def test_plain(onnx_compat): quick(onnx_compat)", name="test_other")
    result = project.run("--onnx-backends=fake", "--onnx-record=rec")
    expected = {
        "test_mended": ("pass", {"stage": "run", "batch": 7}),
        "test_refused": ("fail", {"stage": "load", "batch": 7}),
        "test_plain": ("pass", {}),
    }
    assert {t: (c["status"], c["options"]) for (t, _), c in result.cells.items()} == expected
    assert "stage='load', batch=7" in result.text

    replay = ["replay", "rec", "--backends=fake", "--backends-from=conftest.py", "--diagnose=off"]
    assert main([*replay, "--report=again.json"]) == 1
    cells = json.loads((project.path / "again.json").read_text())["cells"]
    assert {c["model"].partition("::")[2]: (c["status"], c["options"]) for c in cells} == expected

    [manifest] = project.path.glob("rec/test_mended*/manifest.json")
    text = manifest.read_text()
    for option in ("python", "no_such"):
        manifest.write_text(text.replace('"stage"', f'"{option}"'))
        assert main(replay) == 2
        assert option in capsys.readouterr().err


ADDING = """
import pytest

def pytest_collection_modifyitems(items):
    for item in items:
        if "hooked" in item.name:
            item.add_marker(pytest.mark.onnx_options("fake", %s="load"))
"""


@pytest.mark.parametrize("workers", ["-n0", pytest.param("-n1", marks=pytest.mark.slow)])
def test_marker_from_a_hook_is_applied_and_a_later_one_refused(project, workers):
    project.backends(fake="Fake()")
    project.tests("""
        def test_hooked(onnx_compat): quick(onnx_compat, auto_probes=False)

        @pytest.fixture
        def late(request): request.applymarker(pytest.mark.onnx_tolerance(rtol=0, atol=0))

        def test_late(onnx_compat, late): quick(onnx_compat, auto_probes=False)
    """)
    conftest = project.path / "conftest.py"
    backends = conftest.read_text()
    conftest.write_text(backends + ADDING % "stage")
    assert project.run("--onnx-backends=fake", workers).statuses == {
        ("test_hooked", "fake"): "fail load",
        ("test_late", "fake"): "fail reference",
    }
    conftest.write_text(backends + ADDING % "no_such_option")
    result = project.run("--onnx-backends=fake", workers)
    assert (result.ret != 0, "no_such_option" in result.text) == (True, True)


@pytest.mark.parametrize("mark", ["onnx_tolerance(rtol=0, atol=9)", "onnx_gap(reason='r')", "skip"])
def test_hooks_marker_for_one_backend_holds_for_no_other_in_a_replay(project, mark):
    project.backends(first="Fake(offsets=(1,))", second="Fake(offsets=(1,))")
    project.tests("def test_one(onnx_compat): quick(onnx_compat, auto_probes=False)")
    with (project.path / "conftest.py").open("a") as conftest:
        conftest.write("\nimport pytest\ndef pytest_collection_modifyitems(items):\n")
        conftest.write(f"    items[0].add_marker(pytest.mark.{mark})\n")
    live = project.run("--onnx-backends=first,second", "--onnx-record=rec").statuses
    assert live["test_one", "second"] == "fail compare" != live["test_one", "first"]
    replay = ["replay", "rec", "--backends-from=conftest.py", "--diagnose=off"]
    assert main([*replay, "--backends=second"]) == 1
    assert mark == "skip" or main([*replay, "--backends=first"]) == 0


def test_bad_markers_are_usage_errors_at_collection(project):
    markers = {
        '"tvm", static_shape=True': "did you mean 'static_shapes'?",
        '"tvm", static_shapes="no"': "static_shapes='no'",
        '"ort", optimization="al"': "did you mean 'all'?",
        '"ort", version="1.17.3"': "version='1.17.3' may name a program",
        '"ort", optimization=print': "must be numbers",
        '"trt", profiles=[{"x": [(2,), (1,), (3,)]}]': "axis 0 of 'x'",
        '"tmv", static_shapes=True': "unknown backend 'tmv'",
        "static_shapes=True": "name the backend",
        '"tvm"': "at least one option",
    }
    project.tests(
        "".join(
            f"@pytest.mark.onnx_options({arguments})\ndef test_{number}(onnx_compat): pass\n"
            for number, arguments in enumerate(markers)
        )
    )
    result = project.run("--collect-only")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert [words for words in markers.values() if words not in result.text] == []


@pytest.mark.parametrize(
    "options",
    [
        {"python": "python3"},
        {"version": None},
        {"custom_op_libraries": ["ops"]},
        {"plugin_libraries": []},
        {"providers": [["TensorrtExecutionProvider", {"trt_extra_plugin_lib_paths": "ops"}]]},
        {"providers": [["QNNExecutionProvider", {"backend": "libQnn.so"}]]},
        {"target": {"kind": "llvm", "cl-opt": ["-load=ops"]}},
    ],
)
def test_option_that_names_code_is_refused(options):
    with pytest.raises(ValueError, match="may name a program"):
        Marker(("ort",), options=options)


def test_ordinary_options_are_taken():
    providers = [["CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC"}]]
    profiles = [{"/path": [[1], [2], [3]]}]
    for backend, options in [
        (OrtBackend(), {"providers": providers}),
        (TrtBackend(), {"profiles": profiles, "workspace_bytes": 1 << 20}),
    ]:
        given = options_for([Marker(("b",), options=options)], "b==1.2")
        assert with_options(backend, given) == type(backend)(**options)


def test_tests_with_equal_options_share_a_worker():
    with open_resources({"ort": OrtBackend(), "own": BadFusion()}) as resources:
        first, again, other = (
            resources.for_test([Marker(("ort",), options={"optimization": level})]).pool.workers
            for level in ("none", "none", "basic")
        )
    assert first["ort"] is again["ort"] is not other["ort"]
    assert resources.pool.workers["ort"].backend == OrtBackend()

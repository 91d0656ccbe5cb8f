"""The plugin as a user meets it, on the real runtimes."""

import pytest

from tests.helpers import needs_rtx, needs_tvm


@needs_tvm
@needs_rtx
def test_matrix_on_three_runtimes_is_quiet_and_survives_warnings_as_errors(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.tests("""
        def test_mlp(onnx_compat):
            model = nn.Sequential(nn.Linear(3, 4), nn.ReLU())
            onnx_compat.check(model, (X,), dynamic_shapes=({0: "batch"},))

        @pytest.mark.onnx_gap("tvm", stage="load", match="GRU", reason="no GRU importer")
        def test_gru(onnx_compat):
            quick(onnx_compat, nn.GRU(3, 4), (X[None],))
    """)
    result = project.run("--onnx-backends=ort,trt,tvm", "-Werror", "-sq", subprocess=True)
    result.assert_outcomes(passed=3, skipped=2, xfailed=1)
    assert result.errlines == []
    assert result.outlines[0] == ".s..sx"
    result.stdout.re_match_lines(
        [
            "=+ onnx compatibility =+",
            r"model +ort 1\.\d+\.\d+ +trt \(RTX [\d.]+, no GPU\) +tvm 0\.\d+\.\d+$",
            r"test_gru +pass \S+ +built, not run +gap: load \(GRU\)$",
            r"test_mlp +pass \S+ +built, not run +pass \S+$",
            "",
            "gaps:",
            "  test_gru on tvm: no GRU importer",
        ],
        consecutive=True,
    )
    assert "trt: 2 models built, not run or compared" in result.text
    assert max(map(len, result.outlines)) <= 80


def test_unrelated_suite_prints_and_imports_nothing(project):
    project.pytester.makepyfile("""
        import sys
        def test_plain():
            assert not {"torch", "onnx", "numpy"} & set(sys.modules)
    """)
    result = project.run("-q", "--onnx-backends=all", subprocess=True)
    result.assert_outcomes(passed=1)
    assert "onnx" not in result.text


def test_failure_is_a_short_account_whose_marker_works(project):
    source = """
        {}
        def test_pool(onnx_compat):
            onnx_compat.check(nn.AvgPool1d(1), (X[None],))
    """
    project.backends(off="Fake(offsets=(0.5,))")
    project.tests(source.format(""))
    result = project.run("--onnx-backends=off")
    result.stdout.fnmatch_lines(
        [
            "test_pool on off 1.0: mismatch at stage compare",
            "  wrong values in 'output': 6 of 6 differ",
            "    worst at [[]0, 0, 0[]]: got 0.5, expected 0.0; difference 0.5, limit 0.000303",
            "    on example (input float32[[]1,2,3[]])",
        ]
    )
    assert "pytest_onnxcompat/" not in result.text
    assert "Captured" not in result.text
    marker = next(line for line in result.outlines if "if known:" in line).partition(":")[2]
    project.tests(source.format(marker.strip()))
    project.run("--onnx-backends=off").assert_outcomes(xfailed=1)


def test_missing_backend_is_a_skipped_column_and_alone_an_error(project):
    project.backends(gone="Fake(installed=False)")
    project.tests("def test_a(onnx_compat): quick(onnx_compat)")
    result = project.run("--onnx-backends=ort,gone")
    assert result.ret == 0
    assert result.statuses == {("test_a", "ort"): "pass", ("test_a", "gone"): "skip"}
    assert (
        "gone: nothing was checked: gone is not installed; pip install fake-runtime" in result.text
    )

    result = project.run("--onnx-backends=gone")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "no selected backend is available" in result.text

    collected = project.run("--onnx-backends=all", "--collect-only", "-q").text
    assert "test_a[ort]" in collected
    assert "gone" not in collected


def test_backend_that_finds_itself_unusable_counts_as_missing(project):
    project.backends(npu="Fake('start', 'unavailable')")
    project.tests("def test_a(onnx_compat): quick(onnx_compat)")
    result = project.run("--onnx-backends=npu")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "npu: nothing was checked: no accelerator here" in result.text


def test_no_gap_covers_a_broken_installation(project):
    project.backends(broken="Fake('start')")
    project.tests("""
        @pytest.mark.onnx_gap(reason="anything")
        def test_a(onnx_compat): quick(onnx_compat)
    """)
    result = project.run("--onnx-backends=broken")
    result.assert_outcomes(failed=1)
    assert "could not start: RuntimeError: Frobnicate" in result.text


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        ("Fake(installed=False)", "is not installed"),
        ("Fake(cannot_run='no driver: it is missing')", "no driver: it is missing"),
        ("Fake('load')", "every cell ended before that"),
    ],
)
def test_required_backend_must_really_compare(project, backend, cause):
    project.backends(fake=backend)
    project.tests("""
        @pytest.mark.onnx_gap("fake", strict=False, reason="no excuse")
        def test_a(onnx_compat): quick(onnx_compat)
    """)
    result = project.run("--onnx-require=fake")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert cause in result.text.partition("ERROR: fake is required")[2]


def test_required_backend_is_selected_and_needs_a_test(project):
    project.backends(fake="Fake()")
    project.tests("def test_a(onnx_compat): quick(onnx_compat)\ndef test_plain(): pass")
    assert project.run("--onnx-require=fake").ret == 0
    assert project.run("--onnx-require=fake", "-k", "plain").ret == 1


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--onnx-backends=tmv", "unknown backend 'tmv'; did you mean 'tvm'?"),
        ("--onnx-backends=", "names no backend"),
        ("--onnx-timeout=0", "must be a positive number"),
        ("--onnx-exporters=dinamo", "did you mean 'dynamo'?"),
        ("--onnx-opsets=new", "takes numbers"),
        ("--onnx-report=r.txt", "must end in"),
        ("--onnx-report=test_models.py/r.json", "cannot write"),
        ("-oonnx_timeout=-1", "must be a positive number"),
    ],
)
def test_bad_option_is_a_usage_error(project, option, message):
    project.tests("def test_a(onnx_compat): quick(onnx_compat)")
    result = project.run(option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.text


def test_ini_keys(project):
    project.backends(fake="Fake()")
    project.pytester.makepyprojecttoml("""
        [tool.pytest.ini_options]
        onnx_backends = "ort, fake"
        onnx_seed = "3"
    """)
    project.tests("def test_a(onnx_compat): quick(onnx_compat)")
    cells = project.run().cells
    assert {key: cell["seed"] for key, cell in cells.items()} == {
        ("test_a", "ort"): 3,
        ("test_a", "fake"): 3,
    }
    assert list(project.run("--onnx-backends=fake").cells) == [("test_a", "fake")]

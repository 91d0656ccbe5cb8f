import json
import shutil
from pathlib import Path

import pytest

from pytest_onnxcompat.report.diff import Section, diff
from pytest_onnxcompat.report.json_report import read_report
from pytest_onnxcompat.verdict.baseline import read_baseline

CHECK = ("--onnx-backends=fake", "--onnx-baseline=base.json")
UPDATE = (*CHECK, "--onnx-baseline-update")
SUITE = """
    def test_good(onnx_compat): quick(onnx_compat, lambda x: x * 3)
    def test_lost(onnx_compat): quick(onnx_compat, lambda x: torch.tensor(x.tolist()) * 2)
    def test_baked(onnx_compat): quick(onnx_compat, lambda x: (x - x.mean().item(), x * 2))
"""


@pytest.fixture
def adopted(project):
    project.backends(fake="Fake()")
    project.tests(SUITE)
    result = project.run(*UPDATE)
    assert result.ret == 0
    assert "3 of 3 cells changed, 2 failures recorded" in result.text
    return project


def recorded(project):
    entries = read_baseline(project.path / "base.json").entries
    return {
        (model.partition("::")[2], backend): e.status for (model, backend, _), e in entries.items()
    }


def test_recorded_failures_are_gaps_while_they_stay_the_same(adopted):
    before = (adopted.path / "base.json").read_text()
    assert str(adopted.path) not in before
    adopted.run(*CHECK).assert_outcomes(passed=1, xfailed=2)
    entries = read_baseline(adopted.path / "base.json").entries
    assert adopted.run(*UPDATE, "--onnx-seed=1").ret == 0
    assert read_baseline(adopted.path / "base.json").entries == entries  # but for their sizes
    (adopted.path / "base.json").write_text(before)
    assert adopted.run(*UPDATE).ret == 0
    assert (adopted.path / "base.json").read_text() == before

    adopted.backends(fake="Fake(version='2.0', offsets=(1e-4,))")
    adopted.tests(SUITE.replace("torch.tensor(x.tolist())", "x"))
    result = adopted.run(*CHECK)
    assert [cell["status"] for cell in result.cells.values()] == ["gap", "pass", "fixed"]
    assert "its error grew from 1e-06 to 1e-05" in result.text
    assert "changed since the baseline: fake-runtime 1.0 -> 2.0" in result.text

    adopted.tests(SUITE.replace("x * 2))", "x * x.max().item()))"))
    assert adopted.run(*CHECK).statuses["test_baked", "fake"] == "fail compare"


ON_DATA = """
    def model(x):
        error = 9.0 if torch.onnx.is_in_onnx_export() else 0.0
        return x + (x.mean() > {wrong_above}) * error * SIGNS

    SIGNS = torch.tensor([1.0, -1.0])
    DATA = [(torch.tensor([[n, n + 1.0]]),) for n in range(20, 0, -1)]

    {marker}
    def test_data(onnx_compat):
        options = dict(data=DATA, auto_probes=False, exporter="torchscript")
        onnx_compat.check(model, torch.tensor([[0.0, 0.5]]), **options)
"""


def test_failure_on_one_batch_does_not_excuse_them_all(project):
    project.backends(fake="Fake()")
    project.tests(ON_DATA.format(wrong_above=20, marker=""))
    project.run(*UPDATE)
    before = (project.path / "base.json").read_text()
    project.tests(ON_DATA.format(wrong_above=18, marker=""))
    assert project.run(*CHECK).statuses == {("test_data", "fake"): "gap compare"}
    project.run(*UPDATE)
    assert (project.path / "base.json").read_text() == before
    project.tests(ON_DATA.format(wrong_above=1, marker=""))
    assert project.run(*CHECK).statuses == {("test_data", "fake"): "fail compare"}
    assert "1 of 1 cell changed" in project.run(*UPDATE).text
    assert project.run(*CHECK).ret == 0


@pytest.mark.parametrize("first", [0, 2])
def test_failure_on_one_step_does_not_excuse_them_all(project, first):
    source = """
        def model(x, h):
            error = 1.0 if torch.onnx.is_in_onnx_export() else 0.0
            return x + ((h.min() >= {first}) & (h.min() <= {last})) * error, h + 1

        def test_steps(onnx_compat):
            options = dict(carry=dict(h="output_1"), auto_probes=False, exporter="torchscript")
            onnx_compat.check(model, (torch.randn(4), torch.zeros(4)), steps=20, **options)
    """
    project.backends(fake="Fake()")
    project.tests(source.format(first=first, last=first))
    assert "1 of 1 cell changed" in project.run(*UPDATE).text
    assert "0 of 1 cell changed" in project.run(*UPDATE).text
    for last, status in ((4, "gap compare"), (20, "fail compare")):
        project.tests(source.format(first=first, last=last))
        assert project.run(*CHECK).statuses == {("test_steps", "fake"): status}


def test_metric_of_a_known_failure_must_not_fall(project):
    marker = "@pytest.mark.onnx_tolerance(min_agreement=0.95)"
    project.backends(fake="Fake()")
    project.tests(ON_DATA.format(wrong_above=15, marker=marker))
    project.run(*UPDATE)
    shutil.copy("report.json", "old.json")
    assert project.run(*CHECK, "--onnx-strict").ret == 0
    project.tests(ON_DATA.format(wrong_above=1, marker=marker))
    cell = project.run(*CHECK).cells["test_data", "fake"]
    assert (cell["status"], len(cell["warnings"])) == ("gap", 1)
    found = diff(*(read_report(Path(name)) for name in ("old.json", "report.json")))
    assert len(found[Section.OTHER]) == 1
    assert project.run(*CHECK, "--onnx-strict").ret == 1


def test_wider_marker_does_not_hide_a_regression_from_diff(project):
    source = """
        @pytest.mark.onnx_gap(reason="known")
        def test_two(onnx_compat): quick(onnx_compat, lambda x: (x * 2, x * 3))
    """
    project.tests(source)
    reports = []
    for offsets in ((1, 0), (1, 0), (1, 1)):
        project.backends(fake=f"Fake(offsets={offsets})")
        assert project.run("--onnx-backends=fake").ret == 0
        reports.append(read_report(Path("report.json")))
    assert [len(diff(reports[0], new)[Section.REGRESSIONS]) for new in reports[1:]] == [0, 1]


def test_row_that_an_option_renames_is_said_to_be_unguarded(adopted):
    assert "not guarded" not in adopted.run(*CHECK, "-kgood").text
    assert "not guarded" in adopted.run(*CHECK, "-kgood", "--onnx-opsets=18").text


def test_machine_that_only_builds_keeps_what_another_ran(adopted):
    before = recorded(adopted)
    adopted.backends(fake="Fake(cannot_run='no GPU')")
    result = adopted.run(*CHECK)
    assert result.ret == 0
    assert "test_baked on fake: it used to run, and is now only built" in result.text
    adopted.run(*UPDATE)
    assert recorded(adopted) == before


def test_partial_updates_keep_the_rest_and_a_full_one_drops_what_is_gone(adopted):
    before = recorded(adopted)
    adopted.tests(SUITE.replace("test_good", "test_renamed"))
    for selection in (["-k", "lost"], ["test_models.py::test_lost"]):
        assert "is gone" not in adopted.run(*UPDATE, *selection).text
        assert recorded(adopted) == before
    assert "its test is gone: test_models.py::test_good" in adopted.run(*CHECK).text
    assert "kept for other machines" in adopted.run(*UPDATE, "--onnx-backends=ort").text
    assert before.items() <= recorded(adopted).items()
    adopted.run(*UPDATE)
    rows = ("test_lost", "test_baked", "test_renamed")
    assert set(recorded(adopted)) == {(row, name) for row in rows for name in ("ort", "fake")}


def test_rows_that_this_machine_does_not_reach_are_kept(project):
    source = """
        HAS_GPU = {}

        @pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + HAS_GPU])
        def test_rows(onnx_compat, device): quick(onnx_compat)

        @pytest.mark.onnx_gap(stage="compare", reason="known")
        def test_marked(onnx_compat): quick(onnx_compat, lambda x: x * x.sum().item())

        def test_skips_half_way(onnx_compat):
            quick(onnx_compat)
            if not HAS_GPU:
                pytest.skip()
            quick(onnx_compat, name="large")

        def test_other_shard(onnx_compat): quick(onnx_compat)
    """
    project.backends(fake="Fake()")
    project.tests(source.format(True))
    project.run(*UPDATE, "--onnx-backends=ort,fake")
    before = recorded(project)
    project.backends(fake="Fake(cannot_run='no GPU')")
    project.tests(source.format(False))
    project.run(*UPDATE, "--onnx-backends=ort,fake")
    assert recorded(project) == before
    project.pytester.makeconftest("""
        def pytest_collection_modifyitems(config, items):
            config.hook.pytest_deselected(items=[items.pop()])
    """)
    assert project.run(*UPDATE, "--onnx-backends=ort", "-n1").ret == 0
    assert recorded(project) == before


def test_interrupted_update_changes_nothing(adopted):
    before = (adopted.path / "base.json").read_text()
    adopted.tests(SUITE.replace("good", "new") + "    def test_z(): pytest.exit('stop')")
    assert "the baseline is unchanged" in adopted.run(*UPDATE).text
    assert (adopted.path / "base.json").read_text() == before


def test_markers_come_first_and_the_tests_own_failures_are_never_recorded(project):
    project.backends(fake="Fake('load')")
    project.tests("""
        def test_own(onnx_compat): quick(onnx_compat, lambda x: x @ x)

        @pytest.mark.onnx_gap(stage="compare", reason="says otherwise")
        def test_contradicts(onnx_compat): quick(onnx_compat)

        @pytest.mark.onnx_gap(reason="mine")
        def test_marked(onnx_compat): quick(onnx_compat)
    """)
    project.run(*UPDATE).assert_outcomes(failed=2, xfailed=1)
    assert recorded(project) == {("test_marked", "fake"): "gap"}
    project.tests("def test_marked(onnx_compat): quick(onnx_compat)")
    project.run(*CHECK).assert_outcomes(failed=1)


def test_files_as_editors_and_merges_leave_them(adopted):
    path = adopted.path / "base.json"
    original, document = read_baseline(path), json.loads(path.read_text())
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(json.dumps(document, indent="\t"), encoding, newline="\r\n")
        assert read_baseline(path) == original
    for text, message in (
        ('{\n<<<<<<< HEAD\n"format": 1\n', "merge-conflict markers at line 2"),
        ('{"format": 3}', "has format 3, newer than"),
        ('{"format": 1, "cells": []}', "looks like a report"),
        ('{"format": 1, "entries": [{"model": 1}]}', "entry 1: Expected `str`, got `int`"),
        ("", "not valid JSON"),
    ):
        path.write_text(text)
        result = adopted.run(*UPDATE)
        assert result.ret == pytest.ExitCode.USAGE_ERROR
        assert message in result.text
        assert "base.json" in result.text
        assert path.read_text() == text
    path.unlink()
    assert "create it with --onnx-baseline-update" in adopted.run(*CHECK).text

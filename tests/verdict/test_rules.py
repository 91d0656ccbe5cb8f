"""The manual's rules for gaps and baselines, one by one, on outcomes that need no backend."""

import re
from dataclasses import replace

import pytest
from packaging.requirements import Requirement

from pytest_onnxcompat.core.outcome import Outcome
from pytest_onnxcompat.core.recording import Origin
from pytest_onnxcompat.core.result import (
    Cause,
    Fault,
    Metric,
    OutputResult,
    Runtime,
    Stage,
    Symptom,
)
from pytest_onnxcompat.core.row import Row
from pytest_onnxcompat.report.account import account
from pytest_onnxcompat.verdict.baseline import Baseline
from pytest_onnxcompat.verdict.expectations import Expectations
from pytest_onnxcompat.verdict.gaps import Gap
from pytest_onnxcompat.verdict.judge import Judge

RUNTIME = Runtime("tensorrt-rtx", "1.7")
NO_GPU = replace(RUNTIME, cannot_run="no GPU")
REFUSED = Fault(Stage.LOAD, Cause.ERROR, "no GRU", operator="GRU")
RAISES = Fault(Stage.RUN, Cause.ERROR, "bad shape", "example")
CRASH = Fault(Stage.RUN, Cause.CRASH, "SIGSEGV", "example")
WRONG = Fault(Stage.COMPARE, Cause.MISMATCH, "wrong values", "example", "y", size=1e-3)
WIDER = replace(WRONG, probe="larger")
TESTS_OWN = Fault(Stage.REFERENCE, Cause.ERROR, "KeyError")
DAMAGED = replace(REFUSED, is_about_model=False)


def passed(error=1e-6, **facts):
    outputs = [OutputResult("y", "example", error, error)]
    return Outcome("dynamo", 20, runtime=RUNTIME, reached=Stage.COMPARE, outputs=outputs, **facts)


def failed(*faults):
    reached = max((fault.stage for fault in faults), key=lambda stage: stage.order)
    origins = {"larger": Origin("larger values"), "near": Origin("redrawn", is_wide=False)}
    return replace(passed(), faults=list(faults), reached=reached, origins=origins)


PASSED = passed()
STARRED = passed(unchecked=["a branch"])
MEASURED = passed(metrics=[Metric("cosine", "y", 0.95, 0.9)])
BUILT = Outcome(runtime=NO_GPU, reached=Stage.COMPILE)
NOT_INSTALLED = Outcome(skipped="not installed", reached=Stage.LOAD)
SKIPPED_AT_LOAD = Outcome(runtime=NO_GPU, skipped="needs a GPU", reached=Stage.LOAD)
ASSERTED = Outcome(runtime=RUNTIME, reached=Stage.RUN)


def judged(outcome, *gaps, **options):
    rivals = ("tensorrt", "tensorrt-rtx")
    return Judge(Row("test_a", name="encoder"), "trt", 0, gaps, rivals, **options).cell(outcome)


def updated(baseline, outcome, *gaps, **options):
    expectations = Expectations(baseline, is_updating=True)
    return baseline.updated([judged(outcome, *gaps, expectations=expectations, **options)])


def against(before, now, *gaps):
    return judged(now, *gaps, expectations=Expectations(updated(Baseline(), before)))


def affects(text):
    return {"affects": (Requirement(text),)}


@pytest.mark.parametrize(
    ("fitting", "other"),
    [
        ({"stage": Stage.COMPARE}, {"stage": Stage.RUN}),
        ({"cause": Cause.MISMATCH}, {"cause": Cause.ERROR}),
        ({"match": "val.es"}, {"match": "shape"}),
        ({"probe": "ex*"}, {"probe": "batch=1"}),
        ({"output": "y"}, {"output": "z"}),
        ({"name": "enc*"}, {"name": "decoder"}),
        ({"exporter": "dynamo"}, {"exporter": "torchscript"}),
        ({"opset": 20}, {"opset": 18}),
        ({"transform": "none"}, {"transform": "fp16"}),
        (affects("tensorrt_rtx<2"), affects("tensorrt_rtx<1.7")),
        (affects("numpy>1"), affects("numpy<1")),
        (affects("numpy"), affects("not-installed-anywhere")),
        (affects("tensorrt-rtx"), affects("tensorrt")),
        (affects("numpy; python_version>'3'"), affects("numpy; python_version<'3'")),
    ],
)
def test_each_argument_narrows_a_gap(fitting, other):
    assert judged(failed(WRONG), Gap("known", **fitting)).status == "gap"
    assert judged(failed(WRONG), Gap("known", **other)).status == "fail"


@pytest.mark.parametrize(
    ("outcome", "gap", "status"),
    [
        (failed(CRASH), {}, "fail"),
        (failed(CRASH), {"cause": Cause.CRASH}, "gap"),
        (failed(TESTS_OWN), {}, "fail"),
        (failed(DAMAGED), {}, "fail"),
        (failed(WRONG, replace(WRONG, output="z")), {"output": "y"}, "fail"),
        (failed(WRONG, WIDER), {"probe": "example"}, "gap"),
        (failed(WRONG, WIDER), {"probe": "batch=1"}, "fail"),
        (failed(WRONG, replace(WIDER, output="z")), {"probe": "example"}, "fail"),
        (failed(WRONG, replace(WRONG, probe="near")), {"probe": "example"}, "fail"),
        (failed(WRONG, replace(WRONG, probe="the user's")), {"probe": "example"}, "fail"),
        (PASSED, {}, "fixed"),
        (replace(failed(REFUSED), runtime=None), affects("numpy"), "gap"),
        (replace(PASSED, runtime=None), {}, "fixed"),
        (PASSED, {"strict": False}, "pass"),
        (PASSED, affects("numpy<1"), "pass"),
        (ASSERTED, {"stage": Stage.COMPARE}, "fixed"),
        (BUILT, {}, "built"),
        (BUILT, {"stage": Stage.RUN}, "built"),
        (BUILT, {"stage": Stage.COMPILE}, "fixed"),
        (NOT_INSTALLED, {"stage": Stage.EXPORT}, "skip"),
        (SKIPPED_AT_LOAD, {"stage": Stage.LOAD}, "skip"),
        (SKIPPED_AT_LOAD, {"stage": Stage.EXPORT}, "fixed"),
        (STARRED, {"match": "unchecked"}, "pass"),
        (STARRED, {}, "fixed"),
    ],
)
def test_status_under_a_marker(outcome, gap, status):
    assert judged(outcome, Gap("known", **gap)).status == status


@pytest.mark.parametrize(
    ("fault", "stage", "status"),
    [
        (WRONG, Stage.LOAD, "fixed"),
        (RAISES, Stage.RUN, "fixed"),
        (CRASH, Stage.RUN, "gap"),
        (REFUSED, Stage.LOAD, "gap"),
        (REFUSED, Stage.COMPARE, "gap"),
        (RAISES, Stage.COMPARE, "gap"),
    ],
)
def test_second_gap_is_fixed_only_if_the_first_cannot_hide_it(fault, stage, status):
    gaps = Gap("seen", cause=fault.cause), Gap("unseen", stage, match="something else")
    assert judged(failed(fault), *gaps).status == status


def test_cell_shows_the_earliest_fault_that_nothing_excuses():
    assert judged(failed(WRONG, RAISES)).message == "bad shape\nwrong values"
    cell = judged(failed(WRONG, RAISES), Gap("known", Stage.RUN))
    assert (cell.status, cell.stage, cell.message) == ("fail", "compare", "wrong values")


@pytest.mark.parametrize(
    ("outcome", "status"),
    [
        (PASSED, "pass"),
        (STARRED, "fail"),
        (replace(BUILT, unchecked=["a branch"]), "built"),
        (replace(STARRED, skipped="needs the test's code"), "skip"),
    ],
)
def test_strict_run_fails_only_what_would_be_starred(outcome, status):
    assert judged(outcome, is_strict=True).status == status


@pytest.mark.parametrize(
    ("before", "now", "status"),
    [
        (failed(WRONG), failed(WRONG), "gap"),
        (failed(WRONG), failed(replace(WRONG, size=9e-3)), "gap"),
        (failed(WRONG), failed(replace(WRONG, size=1e-2)), "fail"),
        (failed(WRONG), failed(replace(WRONG, symptom=Symptom.NON_FINITE)), "fail"),
        (failed(WRONG), failed(replace(WRONG, output="z")), "fail"),
        (failed(WRONG), failed(replace(WRONG, probe="near")), "fail"),
        (failed(WRONG), failed(WRONG, WIDER), "fail"),
        (failed(replace(WRONG, size=None)), failed(WRONG, WIDER), "gap"),
        (failed(replace(WRONG, size=None)), failed(replace(WIDER, output="z")), "fail"),
        (failed(replace(WRONG, size=None)), failed(replace(WRONG, probe="near")), "fail"),
        (failed(REFUSED), failed(replace(REFUSED, message="in other words")), "gap"),
        (failed(REFUSED), failed(replace(REFUSED, operator="LSTM")), "fail"),
        (failed(REFUSED), failed(DAMAGED), "fail"),
        (failed(RAISES), failed(CRASH), "fail"),
        (failed(TESTS_OWN), failed(TESTS_OWN), "fail"),
        (failed(WRONG), replace(failed(WRONG), runtime=Runtime("tensorrt", "11")), "fail"),
        (failed(replace(WRONG, is_drift=True)), failed(replace(WIDER, is_drift=True)), "gap"),
        (failed(replace(WRONG, is_drift=True)), failed(WRONG), "fail"),
        (failed(WRONG), PASSED, "fixed"),
        (failed(WRONG), STARRED, "fixed"),
        (failed(replace(WRONG, size=None, probe=None)), failed(WIDER), "fail"),
        (failed(replace(WRONG, size=None, symptom=Symptom.NON_FINITE)), failed(WRONG), "fail"),
        (failed(RAISES), BUILT, "built"),
        (failed(REFUSED), BUILT, "fixed"),
        (PASSED, failed(WRONG), "fail"),
    ],
)
def test_status_against_a_baseline(before, now, status):
    assert against(before, now).status == status


def test_baseline_excuses_nothing_that_a_marker_contradicts_or_once_covered():
    marker = Gap("known", Stage.LOAD)
    assert against(failed(WRONG), failed(WRONG), marker).status == "fail"
    assert against(failed(WRONG), failed(WRONG), replace(marker, strict=False)).status == "gap"
    baseline = updated(Baseline(), failed(REFUSED), marker)
    assert judged(failed(REFUSED), expectations=Expectations(baseline)).status == "fail"


DOUBT = "the graph differs on {} (wrong values in 'y': {} of 60 differ). Give ranges={}"


@pytest.mark.parametrize(
    ("star", "again", "other"),
    [
        ("the branch at a.py:3 went one way", None, "the branch at a.py:30 went one way"),
        ("at a.py:3 (`if x. any():`)", "at a.py:4 (`if x. any():`)", "at a.py:3 (`if x. all():`)"),
        ("at a.py:3 (`if x > 0.5:`)", None, "at a.py:3 (`if x > 0.7:`)"),
        ("module 'a.0' could be wrong", None, "module 'a.1' could be wrong"),
        ("axis 0 was not 1. Give effort=2", "axis 0 was not 1. Give effort=4", "axis 0 was not 10"),
        (
            "'y[0]' has a cosine of 0.91",
            "'y[0]' has a cosine of -2e-05",
            "'y0' has a cosine of 0.91",
        ),
        ("followed for 7 steps", "followed for 8 steps", "followed for 7 steps in the encoder"),
        (DOUBT.format("holes", 2, 1), DOUBT.format("holes", 3, 2), DOUBT.format("zeros", 2, 1)),
    ],
)
def test_printed_marker_and_baseline_cover_one_star_and_no_other(star, again, other):
    cell = judged(passed(unchecked=[star]), is_strict=True)
    printed = account(replace(cell, model="test_a.py::test_a"))
    marker = eval(re.search("@(pytest.mark.*)", printed)[1]).kwargs
    baseline = Expectations(updated(Baseline(), passed(unchecked=[star]), is_strict=True))
    for gaps, known in ([Gap("known", match=marker["match"])], Expectations()), ([], baseline):
        statuses = [
            judged(passed(unchecked=stars), *gaps, expectations=known, is_strict=True).status
            for stars in ([again or star], [star, other], [other])
        ]
        assert statuses == ["gap", "fail", "fail"]


def test_entry_that_names_no_star_still_holds_and_asks_for_an_update():
    [(key, entry)] = updated(Baseline(), STARRED, is_strict=True).entries.items()
    entry = replace(entry, failures=(replace(entry.failures[0], star=None),))
    cell = judged(STARRED, expectations=Expectations(Baseline({key: entry})), is_strict=True)
    assert (cell.status, len(cell.warnings)) == ("gap", 1)


def test_star_that_a_strict_run_recorded_is_mended_only_with_the_star():
    expectations = Expectations(updated(Baseline(), STARRED, is_strict=True))
    assert judged(STARRED, expectations=expectations, is_strict=True).status == "gap"
    assert judged(STARRED, expectations=expectations).status == "pass"
    assert judged(PASSED, expectations=expectations).status == "fixed"


@pytest.mark.parametrize(
    ("before", "now", "warning"),
    [
        (PASSED, passed(9e-6), None),
        (PASSED, passed(2e-5), "its error grew from 1e-06 to 2e-05"),
        (PASSED, BUILT, "now only built"),
        (BUILT, BUILT, None),
        (PASSED, NOT_INSTALLED, "now skipped"),
        (PASSED, SKIPPED_AT_LOAD, "now skipped"),
        (NOT_INSTALLED, NOT_INSTALLED, None),
        (MEASURED, passed(metrics=[Metric("cosine", "y", 0.92, 0.9)]), "from 0.95 to 0.92"),
        (MEASURED, passed(metrics=[Metric("cosine", "y", 0.948, 0.9)]), None),
        (MEASURED, passed(metrics=[Metric("cosine", "y", 0.99, 0.9)]), None),
        (failed(WRONG, RAISES), failed(WRONG), "no longer seen: error at run"),
        (failed(WRONG), failed(WRONG), None),
        (failed(WRONG, REFUSED), replace(failed(REFUSED), runtime=NO_GPU), None),
        (failed(WRONG), PASSED, None),
        (PASSED, MEASURED, None),
    ],
)
def test_warning_against_a_baseline(before, now, warning):
    found = against(before, now).warnings
    assert [warning in text for text in found] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("before", "now", "is_kept"),
    [
        (PASSED, passed(4e-6), True),
        (PASSED, passed(4e-5), False),
        (PASSED, BUILT, True),
        (failed(WRONG), BUILT, True),
        (failed(REFUSED), BUILT, False),
        (PASSED, replace(failed(RAISES), runtime=NO_GPU), True),
        (PASSED, SKIPPED_AT_LOAD, True),
        (PASSED, failed(TESTS_OWN), True),
        (PASSED, replace(failed(REFUSED), runtime=NO_GPU), False),
        (failed(WRONG), PASSED, False),
        (failed(WRONG), failed(replace(WRONG, size=4e-3)), True),
        (failed(WRONG), failed(replace(WRONG, size=4e-2)), False),
        (MEASURED, passed(0.5, metrics=[Metric("cosine", "y", 0.948, 0.9)]), True),
    ],
)
def test_update_rewrites_an_entry_only_for_news(before, now, is_kept):
    baseline = updated(Baseline(), before)
    # Equality of entries leaves the size of a mismatch out.
    assert (repr(updated(baseline, now).entries) == repr(baseline.entries)) == is_kept


def test_fault_on_a_wider_probe_is_covered_only_through_one_that_is():
    near = replace(WRONG, probe="near", output="z")
    cell = judged(failed(near, WRONG, WIDER), Gap("known", probe="near"))
    assert [fault.probe for fault in cell.faults] == ["example", "larger"]


def test_marker_and_baseline_share_a_cell():
    cell = against(failed(WRONG, RAISES), failed(WRONG, RAISES), Gap("known", Stage.RUN))
    assert (cell.status, cell.reasons) == ("gap", ("known", "recorded in the baseline"))


def test_fixed_cell_says_what_to_remove():
    cell = judged(failed(WRONG), Gap("seen"), Gap("mended", Stage.LOAD))
    assert (cell.reasons, cell.faults, cell.notes) == (("mended",), (), ())
    assert "remove its marker" in cell.message
    assert "--onnx-baseline-update" in against(failed(WRONG), PASSED).message


def test_update_records_no_failure_without_a_runtime():
    outcome = replace(failed(REFUSED), runtime=None)
    assert judged(outcome, expectations=Expectations(is_updating=True)).status == "fail"
    assert not updated(Baseline(), outcome, Gap("known")).entries
    assert not updated(Baseline(), SKIPPED_AT_LOAD).entries

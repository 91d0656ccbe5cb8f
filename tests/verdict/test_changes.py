"""What is right by itself, but is not what the baseline has."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_onnxcompat.cli import main
from pytest_onnxcompat.core.files import BadFile
from pytest_onnxcompat.core.outcome import Outcome
from pytest_onnxcompat.core.result import (
    Cause,
    Fault,
    Interface,
    Metric,
    OutputResult,
    Runtime,
    Stage,
    Status,
    TensorInfo,
)
from pytest_onnxcompat.core.row import Row
from pytest_onnxcompat.report.diff import Section, diff
from pytest_onnxcompat.verdict.baseline import Baseline, baseline_text, parse_baseline
from pytest_onnxcompat.verdict.expectations import Expectations
from pytest_onnxcompat.verdict.gaps import Gap
from pytest_onnxcompat.verdict.judge import Judge

CHECK = ("--onnx-baseline=base.json",)
UPDATE = (*CHECK, "--onnx-baseline-update")
SUITE = """
    def test_net(onnx_compat):
        quick(onnx_compat, dynamic_shapes={shapes}, opset={opset}, auto_probes=False)
"""


def interface(name="x", **more):
    scalar, sequence = TensorInfo("n", "int64", ()), TensorInfo("s", None, None)
    inputs = TensorInfo(name, "float32", ("s77", 4)), scalar
    return Interface(inputs, (sequence,), {"ai.onnx": 18}, 9, **more)


def outcome(error=0.0, **facts):
    result = OutputResult("y", "example", max_scaled_error=error)
    facts = {"interface": interface(), "outputs": (result,), "reached": Stage.COMPARE, **facts}
    return Outcome(runtime=Runtime("runtime", "1"), **facts)


def judged(found, baseline=None, backend="ort", is_updating=False, seed=0, **options):
    expectations = Expectations(baseline or Baseline(), is_updating)
    return Judge(Row("t.py::t"), backend, seed, expectations=expectations, **options).cell(found)


def recorded(found, baseline=None, **options):
    baseline = (baseline or Baseline()).updated([judged(found, is_updating=True, **options)])
    read = parse_baseline(json.loads(baseline_text(baseline)), Path("base.json"))
    assert read == baseline
    return read


def test_pull_request_that_freezes_the_batch(project, monkeypatch, capsys):
    project.tests(SUITE.format(shapes="({0: 'batch'},)", opset=17))
    project.run(*UPDATE)
    shutil.copy("report.json", "old.json")
    project.tests(SUITE.format(shapes=None, opset=16))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    result = project.run(*CHECK, "--onnx-record=rec", "--junitxml=junit.xml")
    assert (result.ret, result.statuses) == (1, {("test_net", "ort"): "fail validate"})
    assert "onnx_gap" not in result.text
    capsys.readouterr()
    assert main(["diff", "old.json", "report.json"]) == 1
    of_diff = capsys.readouterr().out
    summary, junit = Path("summary.md").read_text(), Path("junit.xml").read_text()
    assert main(["replay", "rec", "--baseline=base.json"]) == 1
    for text in (result.text, of_diff, summary, junit, capsys.readouterr().out):
        text = " ".join(text.replace("&gt;", ">").replace("\\>", ">").split())
        assert "float32[?,3] -> float32[2,3]" in text
        assert "17 -> 16" in text

    assert project.run(*UPDATE).ret == 0
    project.tests(SUITE.format(shapes="({0: 'rows'},)", opset=16))
    result = project.run(*CHECK)
    assert result.ret == 0
    assert "float32[2,3] -> float32[?,3]" in result.cells["test_net", "ort"]["warnings"][0]

    older = json.loads(Path("base.json").read_text())
    del older["interfaces"]
    Path("base.json").write_text(json.dumps(older))
    result = project.run(*CHECK)
    assert (result.ret, result.text.count("holds no interfaces yet")) == (0, 1)


def test_nothing_but_an_update_accepts_a_break():
    known = Fault(Stage.LOAD, Cause.ERROR, "no such operator")
    before, after = (outcome(faults=(known,), interface=interface(name)) for name in ("x", "image"))
    for gaps in ([], [Gap("covers anything")]):
        baseline = recorded(before, gaps=gaps)
        assert judged(before, baseline, gaps=gaps).status is Status.GAP
        cell = judged(after, baseline, gaps=gaps)
        assert (cell.status, cell.stage) == (Status.FAIL, Stage.VALIDATE)
        assert judged(after, recorded(after, baseline, gaps=gaps), gaps=gaps).status is Status.GAP


def test_row_has_one_interface_for_all_backends():
    renamed = outcome(interface=interface("image"))
    baseline = recorded(outcome(), recorded(outcome()), backend="tvm")
    assert judged(renamed, baseline, "trt").status is Status.FAIL
    baseline = recorded(renamed, baseline)
    assert len(baseline.interfaces) == 1
    assert judged(renamed, baseline, "tvm").status is Status.PASS
    assert baseline.updated([], gone=baseline.entries) == Baseline()


def test_test_that_knows_its_backend_has_one_for_each():
    renamed, own = outcome(interface=interface("image")), {"has_own_graph": True}
    baseline = recorded(renamed, recorded(outcome(), **own), backend="tvm", **own)
    assert judged(outcome(), baseline, **own).status is Status.PASS
    assert judged(renamed, baseline, "tvm", **own).status is Status.PASS
    assert judged(renamed, baseline, **own).status is Status.FAIL
    assert len(recorded(outcome(), baseline).interfaces) == 1


def test_each_graph_of_a_generation_is_guarded():
    baseline = recorded(outcome(interface=interface(earlier={"encoder": interface()})))
    renamed = outcome(interface=interface(earlier={"encoder": interface("image")}))
    assert "encoder graph: x -> image" in judged(renamed, baseline).message
    assert "encoder, decode -> decode" in judged(outcome(), baseline).message


def test_two_interfaces_for_a_row_are_refused():
    one, other = (
        json.loads(baseline_text(recorded(outcome(interface=interface(n))))) for n in "ab"
    )
    one["interfaces"] += other["interfaces"]
    with pytest.raises(BadFile, match="two interfaces"):
        parse_baseline(one, Path("base.json"))


def top1(value):
    return outcome(metrics=(Metric("top-1", "y", value, limit=-1),))


@pytest.mark.parametrize(
    ("before", "after", "is_worse"),
    [
        (outcome(2e-6), outcome(3e-5), True),
        (outcome(2e-6), outcome(1.5e-5), False),
        (outcome(1e-9), outcome(5e-6), False),
        (outcome(0.0), outcome(1e-3, rounding=2**-10), False),
        (outcome(3e-4), outcome(5e-3, rounding=2**-10), True),
        (top1(0.99), top1(0.95), True),
        (top1(0.99), top1(0.985), False),
        (top1(0.9), top1(1.0), False),
        (top1(-1e-7), top1(-3e-7), False),
    ],
)
def test_strict_run_fails_a_figure_that_got_worse(before, after, is_worse):
    baseline = recorded(before)
    lenient, strict = judged(after, baseline), judged(after, baseline, is_strict=True)
    assert (lenient.status, bool(lenient.warnings)) == (Status.PASS, is_worse)
    assert strict.status is (Status.FAIL if is_worse else Status.PASS)
    assert judged(after, recorded(after, baseline), is_strict=True).status is Status.PASS


def test_known_star_does_not_hide_a_grown_error():
    starred = outcome(unchecked=("a branch was not taken",))
    baseline = recorded(starred, is_strict=True)
    assert judged(starred, baseline, is_strict=True).status is Status.GAP
    grown = replace(starred, outputs=outcome(5e-5).outputs)
    assert judged(grown, baseline, is_strict=True).status is Status.FAIL


def test_metric_on_another_seed_only_warns():
    baseline = recorded(top1(0.99), seed=3)
    assert judged(top1(0.9), baseline, seed=3, is_strict=True).status is Status.FAIL
    cell = judged(top1(0.9), baseline, is_strict=True)
    assert (cell.status, len(cell.warnings)) == (Status.PASS, 1)


@pytest.mark.parametrize(("before", "after"), [(0, 3), (2, 3), (3, 3), (3, 0)])
def test_more_nodes_on_the_cpu_warn(before, after):
    def placed(count):
        on_cpu = {"CPUExecutionProvider": count} if count else {}
        return outcome(placement={"CUDAExecutionProvider": 9 - count, **on_cpu})

    cell = judged(placed(after), recorded(placed(before)), is_strict=True)
    assert (cell.status, bool(cell.warnings)) == (Status.PASS, after > before)


def test_diff_needs_no_baseline_and_no_common_backend():
    old, lower = judged(outcome()), replace(interface(), ir_version=8)
    for backend in ("ort", "tvm"):
        new = judged(outcome(interface=interface("image")), backend=backend)
        assert "x -> image" in diff([old], [new])[Section.REGRESSIONS][0]
    found = diff([old], [replace(old, interface=lower)])
    assert (len(found[Section.REGRESSIONS]), len(found[Section.OTHER])) == (0, 1)
    assert not any(diff([replace(old, interface=None)], [old]).values())

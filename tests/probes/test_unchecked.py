"""What a user sees of automatic probes: their failures, `ranges=`, stars and strict runs."""

import json
import re
import xml.etree.ElementTree as ElementTree

import pytest
import torch
from torch import nn
from torch.export import Dim

from pytest_onnxcompat.core.tolerance import Tolerance
from pytest_onnxcompat.report.account import account
from tests.blind_spots import FAULTY, differs
from tests.helpers import TS, module, verdict

STARRED = """
    def starred(x): return x * 2 if x.isnan().any() else x * 3
    def test_plain(onnx_compat): quick(onnx_compat)
    {}
    def test_starred(onnx_compat): quick(onnx_compat, starred)
"""


def seen_by_the_backend(check, monkeypatch, *args, **options):
    from pytest_onnxcompat.backends.isolation.worker import Session

    feeds, run = [], Session.run
    monkeypatch.setattr(Session, "run", lambda self, feed: feeds.append(feed) or run(self, feed))
    cell = check(*args, exporter=TS, **options)
    assert verdict(cell) == "pass"
    return dict(zip(dict.fromkeys(output.probe for output in cell.outputs), feeds, strict=True))


def test_failure_on_a_probe_says_how_to_rule_it_out(check):
    arguments = FAULTY["upper_bound_lost"][0]()
    text = account(check(**arguments))
    assert "only automatic probes show this. Here: values many times the example's ('x'" in text
    ranges = eval(re.search(r"ranges=(\{.*\})", text)[1])
    cell = check(**arguments, ranges=ranges)
    assert (verdict(cell), cell.unchecked) == ("pass", ())


def test_failure_among_many_inputs_is_short(check):
    total = differs(lambda xs: sum(xs).abs(), sum)
    cell = check(lambda xs: total(xs), ([torch.rand(3) for _ in range(15)],), exporter=TS)
    assert "xs_0" in account(cell)
    assert "xs_4" not in account(cell)


def test_probes_stay_inside_a_declared_range_and_visit_its_ends(check, monkeypatch):
    args = (torch.rand(2, 3) + 1, torch.tensor(5), torch.tensor([3, 4, 3]))
    ranges = {"x": (0.5, 255), "t": (2, 999), "n": (-7, 7)}
    feeds = seen_by_the_backend(check, monkeypatch, lambda x, t, n: x * t + n, args, ranges=ranges)
    feeds = feeds.values()
    for name, ends in ranges.items():
        assert (min(f[name].min() for f in feeds), max(f[name].max() for f in feeds)) == ends


def test_probes_are_the_same_on_every_run_and_few(check, monkeypatch):
    model, tokens = nn.Embedding(900, 3), torch.randint(5, 50, (2, 6))
    runs = []
    for _ in range(2):
        feeds = seen_by_the_backend(check, monkeypatch, model, tokens)
        runs.append({probe: feed["input"].tolist() for probe, feed in feeds.items()})
        monkeypatch.undo()
    assert runs[0] == runs[1]
    assert len(runs[0]) <= 3
    assert {0, 899} <= {token for row in runs[0]["whole range"] for token in row}


@pytest.mark.parametrize(
    ("example", "has_structure"),
    [
        ([0, 2, 2, 9], lambda x: x[0] == 0 and x == sorted(x)),
        ([9, 7, 7, 2], lambda x: x == sorted(x, reverse=True)),
        ([5, 19, 2, 11], lambda x: len(set(x)) == len(x)),
        ([4, 5, 6, 7], lambda x: x == list(range(x[0], x[0] + len(x)))),
        ([-1.0, 0.5, 0.7, 3.0], lambda x: x == sorted(x)),
        ([0.1, 0.4, 0.2, 0.3], lambda x: abs(sum(x) - 1) < 1e-6),
    ],
    ids=["offsets", "falling", "distinct", "positions", "edges", "shares"],
)
def test_only_doubtful_probes_break_the_structure(check, monkeypatch, example, has_structure):
    options = {"dynamic_shapes": ({0: Dim("n", max=12)},)}
    feeds = seen_by_the_backend(
        check, monkeypatch, lambda x: x * 2, torch.tensor(example), **options
    )
    breaking = {probe for probe, feed in feeds.items() if not has_structure(feed["x"].tolist())}
    assert breaking
    doubtful = "(negative|(far|slightly) larger|repeated|unsorted) values|rows"
    assert all(re.match(doubtful, probe) for probe in breaking)
    assert len(feeds) - len(breaking) > 10


def test_bound_that_only_a_larger_integer_exceeds(check):
    def total(self, x, count):
        longest = int(count.max())
        return (x[:longest] * (torch.arange(longest) < count)).sum()

    model, args = module(total), (torch.randn(6), torch.tensor([4]))
    assert verdict(check(model, args, exporter=TS, ranges={"count": (1, 4)})) == "pass"
    assert check(model, args, exporter=TS, ranges={"count": (1, 5)}).status == "fail"
    assert "ranges={'count': (4, 5)}" in " ".join(check(model, args, exporter=TS).unchecked)


def test_reduced_precision_stays_in_the_range_unless_one_is_declared(check, monkeypatch):
    model, x = nn.Linear(3, 2).half(), torch.rand(4, 3).half()
    feeds = seen_by_the_backend(check, monkeypatch, model, x)
    assert max(f["input"].max() for f in feeds.values()) <= 1
    monkeypatch.undo()
    feeds = seen_by_the_backend(check, monkeypatch, model, x, ranges={"input": (0, 255)})
    assert max(f["input"].max() for f in feeds.values()) == 255
    monkeypatch.undo()
    assert "its example is constant" in check(model, x * 0, exporter=TS).unchecked[0]


def test_absolute_tolerance_grows_with_a_wider_input(check):
    gain = differs(lambda: 1.0, lambda: 1.001)
    options = {"exporter": TS, "tolerances": [Tolerance(rtol=0, atol=5e-3)]}
    assert verdict(check(lambda x: x * gain(), torch.rand(30), **options)) == "pass"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ranges": (0, 1)}, "ranges must be like"),
        ({"ranges": {"inptu": (0, 1)}}, "did you mean 'input'"),
        ({"ranges": {"input": 255}}, "must be two numbers"),
        ({"ranges": {"input": (1, 0)}}, "low end first"),
        ({"ranges": {"input": (0, float("nan"))}}, "low end first"),
        ({"ranges": {"input": (2, 3)}}, "but its example goes from"),
        ({"redraw_weights": True, "onnx_model": "model.onnx"}, "whose weights are in its file"),
    ],
)
def test_mistakes(check, options, words):
    cell = check(nn.Linear(3, 2), torch.rand(2, 3), **options)
    assert (verdict(cell), words in cell.message) == ("fail reference error", True)


def test_deep_untrained_network_is_starred_until_its_weights_are_redrawn(check):
    model = nn.Sequential(*(m for _ in range(30) for m in (nn.Linear(16, 16), nn.ReLU())))
    assert "the same for every input" in check(model, torch.randn(4, 16), exporter=TS).unchecked[0]
    cell = check(model, torch.randn(4, 16), exporter=TS, redraw_weights=True)
    assert (verdict(cell), cell.unchecked) == ("pass", ())


def test_without_automatic_probes_a_branch_is_starred_unless_the_user_takes_it(check):
    model, x = module(lambda self, x: x.abs() if x.min() < 0 else x.abs() + 0), torch.rand(4)
    options = {"exporter": TS, "auto_probes": False}
    assert "went only one way" in check(model, x, **options).unchecked[0]
    assert check(model, x, probes=[(-x,)], **options).unchecked == ()


def test_star_shows_in_every_report(project):
    project.tests(STARRED.format(""))
    result = project.run("--onnx-report=r.md", "--onnx-report=r.html", "--junitxml=r.xml")
    result.assert_outcomes(passed=2)
    [sentence] = result.cells["test_starred", "ort"]["unchecked"]
    assert "the branch at test_models.py" in sentence
    assert "test_plain pass exact test_starred pass* exact" in result.text
    assert sentence in result.text
    assert r"pass\* exact" in (project.path / "r.md").read_text()
    assert "pass* exact" in (project.path / "r.html").read_text()
    assert sentence in [p.get("value") for p in ElementTree.parse("r.xml").iter("property")]


def test_strict_run_fails_a_star_and_prints_a_marker_that_holds_in_both_modes(project):
    project.tests(STARRED.format(""))
    result = project.run("--onnx-strict", "--onnx-diagnose=auto")
    result.assert_outcomes(passed=1, failed=1)
    project.tests(
        STARRED.format(re.search(r"@pytest.mark.onnx_gap\(.*?\.\.\.\"\)", result.text)[0])
    )
    project.run("--onnx-strict").assert_outcomes(passed=1, xfailed=1)
    project.run().assert_outcomes(passed=2)


def test_strict_baseline_holds_in_a_run_that_is_not(project):
    project.tests(STARRED.format(""))
    project.run("--onnx-strict", "--onnx-baseline=b.json", "--onnx-baseline-update")
    assert json.loads((project.path / "b.json").read_text())["entries"][1]["status"] == "fail"
    project.run("--onnx-strict", "--onnx-baseline=b.json").assert_outcomes(passed=1, xfailed=1)
    project.run("--onnx-baseline=b.json").assert_outcomes(passed=2)


def test_nothing_but_nan_does_not_meet_a_requirement(project):
    project.tests("""
        @pytest.mark.onnx_gap(reason="known")
        def test_nan(onnx_compat): quick(onnx_compat, lambda x: (-x.abs() - 1).log())
    """)
    result = project.run("--onnx-require=ort")
    assert (result.ret, "ort is required, but" in result.text) == (1, True)


def test_written_input_may_be_returned_transposed(check):
    model = module(lambda self, x, gain: x.mul_(gain).t())
    assert verdict(check(model, (torch.randn(3, 2), torch.tensor(3.0)), exporter=TS)) == "pass"

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_onnxcompat.core.result import Environment, Interface
from pytest_onnxcompat.report.json_report import read_report, to_json
from tests.helpers import failed_cell, make_cell

PASS, FAIL = make_cell(), failed_cell()
WRONG = failed_cell(stage="compare", output="y")
GAP = failed_cell(status="gap")
OLD = make_cell(runtime_version="1.9")
BUILT = make_cell(status="built", cannot_run="no GPU")
ABSENT = make_cell(status="skip", runtime=None, runtime_version=None, cannot_run="not installed")
OPSET_18, OPSET_20 = (make_cell(interface=Interface((), (), {"ai.onnx": n}, 9)) for n in (18, 20))


def upgraded(cell):
    return replace(cell, environment=Environment("3.11.7", {"torch": "2.14.0"}))


def write(**reports):
    for name, cells in reports.items():
        Path(f"{name}.json").write_text(to_json(cells))


@pytest.mark.parametrize(
    ("one", "other", "merged"),
    [(PASS, PASS, PASS), (BUILT, PASS, PASS), (BUILT, WRONG, WRONG), (ABSENT, BUILT, BUILT)],
)
def test_merge_prefers_the_run_that_got_further(cli, one, other, merged):
    for first, second in ((one, other), (other, one)):
        write(a=[first], b=[second])
        assert cli("merge a.json b.json -o m.json")[0] == 0
        assert read_report(Path("m.json")) == [merged]


@pytest.mark.parametrize(
    ("one", "other"),
    [(PASS, FAIL), (BUILT, FAIL), (FAIL, WRONG), (GAP, FAIL), (OPSET_18, OPSET_20)],
)
def test_merge_never_picks_between_conflicting_results(cli, one, other):
    write(a=[one], b=[other])
    status, text = cli("merge a.json b.json -o m.json")
    assert status == 2
    assert all(word in text for word in ("test_a.py::test_a on ort", "in a.json", "in b.json"))
    assert not Path("m.json").exists()


def test_other_versions_get_columns_of_their_own(cli):
    write(a=[PASS], b=[replace(FAIL, runtime_version="1.9.0")], c=[upgraded(PASS)])
    assert cli("merge a.json b.json c.json") == (
        0,
        "model ort 1.9.0 ort (1.32.0, torch 2.13.0) ort (1.32.0, torch 2.14.0) "
        "test_a FAIL load pass pass",
    )


@pytest.mark.parametrize(
    ("old", "new", "status", "heading"),
    [
        ([PASS], [PASS], 0, "0 regressions"),
        ([PASS], [FAIL], 1, "regressions:"),
        ([PASS], [GAP], 1, "regressions:"),
        ([FAIL], [WRONG], 1, "regressions:"),
        ([], [FAIL], 1, "regressions:"),
        ([GAP], [FAIL], 1, "regressions:"),
        (
            [OLD, FAIL],
            [upgraded(replace(FAIL, runtime_version="1.9")), upgraded(FAIL)],
            1,
            "regressions:",
        ),
        ([FAIL], [FAIL], 0, "0 regressions"),
        ([GAP], [PASS], 0, "fixes:"),
        ([FAIL], [BUILT], 0, "fixes:"),
        ([WRONG], [BUILT], 0, "no longer checked:"),
        ([PASS], [], 0, "no longer checked:"),
        (
            [PASS],
            [replace(PASS, runtime_version="1.33")],
            0,
            "versions: onnxruntime 1.32.0 -> 1.33",
        ),
    ],
)
def test_diff(cli, old, new, status, heading):
    write(old=old, new=new)
    found, text = cli("diff old.json new.json")
    assert found == status
    assert text.startswith(heading)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ("[1", "not valid JSON"),
        ("[]", "no format number"),
        ('{"format": 9}', "has format 9"),
        ('{"format": 1}', "needs the lists"),
        (
            to_json([PASS]).replace('"pass"', '"green"'),
            "cell 0: Invalid enum value 'green' - at `$.status`",
        ),
    ],
)
def test_bad_report(cli, content, message):
    if content:
        Path("r.json").write_text(content)
    status, text = cli("render r.json")
    assert status == 2
    assert message in text


def test_none_of_them_imports_torch_or_pytest(cli):
    write(a=[PASS, failed_cell(backend="tvm")])
    script = """if True:
        import sys
        from pytest_onnxcompat.cli import main
        for command in ("merge a.json -o m.md", "diff a.json a.json", "render a.json -o m.html"):
            assert main(command.split()) == 0
        assert not {"torch", "numpy", "pytest"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "| test_a | pass | **FAIL load** |" in Path("m.md").read_text()

import dataclasses
import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from pytest_onnxcompat.core import result
from pytest_onnxcompat.report import json_report
from pytest_onnxcompat.report.markdown import to_markdown
from pytest_onnxcompat.report.terminal import terminal_lines
from pytest_onnxcompat.verdict.baseline import baseline_text, read_baseline
from tests.helpers import failed_cell, make_cell

RELEASED = Path(__file__).parents[1] / "released"
AWKWARD = "a|b <img src=x> `c` *d* _e_ [f](g) &amp; ~~h~~ \\ ```"


def holds(new, old):
    """Whether all of the old is in the new, which may have more fields."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    return all(map(holds, new, old)) and len(new) == len(old) if type(old) is list else new == old


@pytest.mark.parametrize("number", [1, 2])
def test_released_formats_open_whole(number):
    report = RELEASED / f"report-{number}.json"
    assert holds(
        json.loads(json_report.to_json(json_report.read_report(report))),
        {**json.loads(report.read_text()), "format": json_report.FORMAT},
    )
    baseline = RELEASED / f"baseline-{number}.json"
    assert baseline_text(read_baseline(baseline)) == baseline.read_text().replace(
        '"format": 1', '"format": 2'
    )


@pytest.mark.parametrize(
    ("name", "record"),
    {
        "cell": result.Cell,
        "diagnosis": result.Diagnosis,
        "environment": result.Environment,
        "fault": result.Fault,
        "output": result.OutputResult,
        "remedy": result.Remedy,
    }.items(),
)
def test_schema_describes_every_field(name, record):
    schema = json.loads(Path(json_report.__file__).with_name("schema.json").read_text())
    assert list(schema["$defs"][name]["properties"]) == [f.name for f in dataclasses.fields(record)]


def test_markdown_keeps_text_as_text():
    gap = dataclasses.replace(failed_cell(f"t.py::{AWKWARD}", status="gap"), reasons=(AWKWARD,))
    text = to_markdown([gap, failed_cell(message=f"{AWKWARD}\n# not a heading")])
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {
        "text",
        "strong_open",
        "strong_close",
    }
    texts = ["".join(child.content for child in children) for children in inline]
    assert AWKWARD in texts
    assert f"{AWKWARD} on ort: {AWKWARD}" in texts
    assert "# not a heading" in next(
        token.content for token in tokens if token.type == "code_block"
    )


@pytest.mark.parametrize("backends", [3, 9])
def test_terminal_fits_80_columns_and_drops_nothing(backends):
    models = [f"t.py::test_{'long' * n}[\x1b\n日本]" for n in (1, 12, 30)]
    cells = [
        failed_cell(m, f"backend-{n}", operator="ScatterElements")
        for m in models
        for n in range(backends)
    ]
    lines = list(terminal_lines(cells, 80))
    assert max(map(len, lines)) <= 80
    assert all(line.isprintable() for line in lines)
    assert " ".join(lines).count("FAIL load") == len(cells)


def test_rows_of_one_name_show_their_files():
    lines = list(terminal_lines([make_cell("a.py::test_x"), make_cell("b.py::test_x")]))
    assert [line.split()[0] for line in lines[1:]] == ["a.py::test_x", "b.py::test_x"]


def test_long_matrix_shows_totals_and_what_needs_attention():
    cells = [make_cell(f"t.py::test[{n}]") for n in range(60)] + [failed_cell()]
    assert list(terminal_lines(cells, verbose=False)) == [
        "model   ort 1.32.0",
        "test_a  FAIL load",
        "60 rows without a new failure left out; -v shows all",
        "ort 1.32.0: 60 pass, 1 fail",
    ]
    _heading, *rows, totals = terminal_lines(cells, verbose=True)
    assert [row.split()[0] for row in rows] == [*(f"test[{n}]" for n in range(60)), "test_a"]
    assert totals == "ort 1.32.0: 60 pass, 1 fail"

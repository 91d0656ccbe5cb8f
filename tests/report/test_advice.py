"""Advice was either tried, or is called a guess."""

import dataclasses

import pytest

from pytest_onnxcompat.core.result import Diagnosis, Remedy
from pytest_onnxcompat.report.account import account
from tests.helpers import failed_cell


def labels(cell):
    return [line[2:13].strip() for line in account(cell).splitlines() if ":" in line[2:13]]


@pytest.mark.parametrize("stage", ["export", "validate", "load", "compile", "run", "compare"])
def test_nothing_is_advised_for_the_stage_alone(stage):
    cell = dataclasses.replace(failed_cell(stage=stage), diagnosis=Diagnosis("exporter"))
    assert labels(dataclasses.replace(cell, exporter="dynamo")) == ["fault:", "if known:"]


@pytest.mark.parametrize(("works", "shown"), [(False, ["in vain:", "guess:"]), (True, ["remedy:"])])
def test_guess_gives_way_to_a_remedy(works, shown):
    remedy = Remedy("opset=18", works, what="use another opset", is_best=works)
    cell = dataclasses.replace(failed_cell(hint="look closer"), remedies=(remedy,))
    assert labels(cell) == [*shown, "if known:"]


def test_bare_file_gets_the_code_of_its_remedy_and_how_to_rule_a_probe_out():
    remedy = Remedy("transform=fold", True, has_code=True, is_best=True, code="def fold(): ...")
    cell = failed_cell("m.onnx", hint="use another exporter", rule_out="give --ranges")
    assert labels(cell) == ["rule out:"]
    cell = dataclasses.replace(cell, remedies=(remedy,), diagnosis=Diagnosis(artifacts="at"))
    assert [part in account(cell) for part in ("at/mended.onnx", "at/remedy.py", "=")] == [1, 1, 0]


def test_marker_matches_a_short_error_and_not_its_place():
    cell = failed_cell(stage="export", message="RuntimeError: boom\nat conftest.py:6")
    assert 'match="RuntimeError: boom"' in account(cell)

"""The JSON report, which every other report is made from. schema.json describes it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from ..core.files import BadFile, read_json
from ..core.result import Cell, Fault, Status
from .matrix import in_order

FORMAT = 2


@dataclass(frozen=True)
class Report:
    cells: list[Cell]
    partial: str | None = None  # why it lacks cells that its run was to check


def to_json(cells: Iterable[Cell], partial: str | None = None, *, indent: int | None = 1) -> str:
    environments: list[Any] = []
    entries = [msgspec.to_builtins(cell) for cell in in_order(cells)]
    for entry in entries:
        if entry["environment"] not in environments:
            environments.append(entry["environment"])
        entry["environment"] = environments.index(entry["environment"])
    head = {"format": FORMAT, **({"partial": partial} if partial else {})}
    document = {**head, "environments": environments, "cells": entries}
    return json.dumps(document, indent=indent, allow_nan=False) + "\n"


def from_json(text: str) -> list[Cell]:
    return _cells(json.loads(text))


def read_report(path: Path) -> list[Cell]:
    return open_report(path).cells


def open_report(path: Path) -> Report:
    try:
        document = read_json(path, "report", FORMAT)
        if not isinstance(partial := document.get("partial"), str | None):
            raise ValueError("'partial' must be a string")
        return Report(_cells(document), partial)
    except ValueError as error:
        raise BadFile(f"{path} is not a valid report: {error}") from None


def _cells(document: dict[str, Any]) -> list[Cell]:
    entries, environments = document.get("cells"), document.get("environments")
    if not isinstance(entries, list) or not isinstance(environments, list):
        raise ValueError("it needs the lists 'environments' and 'cells'")
    cells = []
    for number, entry in enumerate(entries):
        index = entry.get("environment") if isinstance(entry, dict) else None
        if type(index) is not int or not 0 <= index < len(environments):
            raise ValueError(f"cell {number} names no environment")
        try:
            cell = msgspec.convert({**entry, "environment": environments[index]}, Cell)
            cells.append(_with_fault(replace(cell, faults=tuple(map(_counted, cell.faults)))))
        except ValueError as error:
            raise ValueError(f"cell {number}: {error}") from None
    return cells


def _counted(fault: Fault) -> Fault:
    """Reports from before the field `repeats` have that number only in the message."""
    found = re.search(r"^and on (\d+) later call", fault.message, re.MULTILINE)
    return replace(fault, repeats=int(found[1])) if found and not fault.repeats else fault


def _with_fault(cell: Cell) -> Cell:
    """A report from another tool may give a failure's stage and cause, but no list of faults."""
    if cell.faults or cell.status not in (Status.FAIL, Status.GAP):
        return cell
    if cell.stage is None or cell.cause is None:
        raise ValueError(f"a {cell.status} needs a stage and a cause")
    return replace(cell, faults=(Fault(cell.stage, cell.cause, cell.message),))

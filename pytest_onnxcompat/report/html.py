"""One self-contained HTML page."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.result import Cell, Diagnosis, Remedy, Status
from ..core.text import printable
from .account import account
from .figures import LATENCY_KEY, latency_text
from .matrix import (
    Matrix,
    MatrixRow,
    build_matrix,
    operator_text,
    side_texts,
    status_word,
    verdict_text,
)
from .opened_cell import opened_cell
from .remarks import if_partial, unchecked


class _StatusStyle(NamedTuple):
    """How the page shows a status. The sign identifies it for readers who cannot see the colour."""

    style: str
    sign: str
    meaning: str


_STYLES = {
    "fail": _StatusStyle(
        "fail", "\N{MULTIPLICATION X}", "Failed at the stage named, and is no known failure."
    ),
    "fixed": _StatusStyle(
        "fixed", "!", "A known failure is gone: remove its marker or update the baseline."
    ),
    "pass*": _StatusStyle(
        "starred",
        "\N{CIRCLE WITH LEFT HALF BLACK}",
        "Matched on all that was run, but something stayed unchecked. The opened cell says what.",
    ),
    "gap": _StatusStyle(
        "gap",
        "\N{WHITE UP-POINTING TRIANGLE}",
        "A known failure, declared by a marker or in the baseline.",
    ),
    "built": _StatusStyle(
        "built",
        "\N{WHITE CIRCLE}",
        "An engine was built, but nothing was run or compared, as on a machine without a GPU.",
    ),
    "skip": _StatusStyle("skip", "\N{EN DASH}", "The backend is missing, or the test was skipped."),
    "ran": _StatusStyle(
        "ran", "\N{CHECK MARK}", "Ran in a test with its own assertions, which held."
    ),
    "pass": _StatusStyle("pass", "\N{CHECK MARK}", "Ran and matched the reference on every input."),
}


def to_html(cells: Sequence[Cell], partial: str | None = None) -> str:
    import jinja2

    matrix = build_matrix(cells)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["printable"] = printable
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    fields, order = ("name", "backend", "family", "details", "heading", "link"), _order(matrix)
    columns = [{field: getattr(matrix.columns[i], field) for field in fields} for i in order]
    rows = [_row(row, order) for row in sorted(matrix.rows, key=lambda row: row.urgency)]
    return templates.get_template("page.html").render(
        kinds=_STYLES,
        present={status_word(cell) for row in matrix.rows for cell in row.cells if cell},
        has_metrics=any(cell.metrics for cell in cells),
        latency_key=LATENCY_KEY if any(row.is_timed for row in matrix.rows) else None,
        unchecked=[*if_partial(partial), *unchecked(matrix)],
        environments=list(dict.fromkeys(map(_environment, cells))),
        # The page's script draws only the visible rows from this, so it stays fast at any size.
        data=_printable({"kinds": _STYLES, "columns": columns, "rows": rows}),
    )


def _order(matrix: Matrix) -> list[int]:
    """The columns, with the backends that have nothing but skips at the end."""
    columns = dict(enumerate(matrix.columns))
    used = {c.family for i, c in columns.items() if matrix.totals(i).keys() - {Status.SKIP.value}}
    return sorted(columns, key=lambda index: columns[index].family not in used)


def _row(row: MatrixRow, order: Sequence[int]) -> dict[str, Any]:
    transforms = dict.fromkeys(cell.transform for cell in row.cells if cell)
    return {
        "model": row.model,
        "label": row.label,
        "tags": [name for name in transforms if name and name not in row.label],
        "cells": [(cell := row.cells[index]) and _cell(cell) for index in order],
    }


def _cell(cell: Cell) -> dict[str, Any]:
    found = cell.diagnosis or Diagnosis()
    mending = [_kind_of(remedy) for remedy in cell.remedies if remedy.works]
    asides = [
        operator_text(cell) or (found.op_type and f"({found.op_type})"),
        *side_texts(cell),
        cell.latency and latency_text(cell.latency, with_p95=False),
        *(_option(name, value) for name, value in cell.options.items()),
        cell.warnings and "(warning)",
    ]
    fields = {
        "status": status_word(cell),
        "text": verdict_text(cell),
        "asides": list(filter(None, asides)),
        "operators": sorted(_operators(cell)),
        "mending": list(dict.fromkeys(mending)),
        "findings": list(filter(None, dict.fromkeys(_findings(cell)))),
        **opened_cell(cell),
    }
    return {name: value for name, value in fields.items() if value}


def _operators(cell: Cell) -> set[str]:
    """The operators that stop the model on this backend."""
    if not cell.faults:
        return set()
    named, found = (cell.operator or "").split(", "), cell.diagnosis
    named += [found.op_type, *found.unsupported] if found and found.op_type else []
    return set(filter(None, named))


def _option(name: str, value: object) -> str:
    """A cell has no room for a list, such as of profiles. Its note has that."""
    return name if isinstance(value, list | tuple | dict) else f"{name}={value}"


def _findings(cell: Cell) -> list[str | None]:
    """What the search reads. Advice is left out, since every failure has "onnx_gap" there."""
    is_failed = cell.status is Status.FAIL
    said = [account(cell).partition("\n")[0] if is_failed else cell.message, cell.cause]
    if found := cell.diagnosis:
        said += [f"fault: the {found.blame}", found.node, found.module, found.module_class]
        said += [found.source]
    return [*said, *(fault.message for fault in cell.faults)]


def _kind_of(remedy: Remedy) -> str:
    """Its words, without what would tell the same remedy apart for two models."""
    return re.sub(r"\d+ nodes?", "some nodes", remedy.what or remedy.change)


def _environment(cell: Cell) -> str:
    environment = cell.environment
    packages = (f"{name} {version}" for name, version in environment.packages.items())
    return ", ".join(filter(None, [f"Python {environment.python}", *packages, environment.gpu]))


def _printable(data: Any) -> Any:
    if isinstance(data, str):
        return printable(data)
    if isinstance(data, dict):
        return {key: _printable(value) for key, value in data.items()}
    return list(map(_printable, data)) if isinstance(data, list | tuple) else data

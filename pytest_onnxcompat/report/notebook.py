"""The result of `pytest_onnxcompat.check`, as a script prints it and as a notebook shows it."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from ..core.result import Cell, Status
from ..core.text import printable
from .account import account
from .matrix import build_matrix, cell_text
from .remarks import remarks, unchecked
from .terminal import terminal_lines


def to_text(cells: Sequence[Cell], width: int) -> str:
    return "\n\n".join([*_accounts(cells), "\n".join(terminal_lines(cells, width))])


def to_html_fragment(cells: Sequence[Cell]) -> str:
    """Without a script or a style sheet, which notebook viewers remove."""
    matrix = build_matrix(cells)
    rows = [_tags("th", ["", *(column.heading for column in matrix.columns)])]
    rows += [_tags("th", [row.label]) + "".join(map(_cell, row.cells)) for row in matrix.rows]
    sections = remarks(matrix, matrix.rows).items()
    lines = [f"{heading}: {remark}" for heading, section in sections for remark in section]
    table = "".join(f"<tr>{row}</tr>" for row in rows)
    below = _tags("p", [*lines, *unchecked(matrix)]) + _tags("pre", _accounts(cells))
    # The classes keep MathJax from reading the user's dollar signs as formulas.
    return f'<div class="tex2jax_ignore mathjax_ignore"><table>{table}</table>{below}</div>'


def _accounts(cells: Sequence[Cell]) -> list[str]:
    return [account(cell) for cell in cells if cell.status.is_red]


def _cell(cell: Cell | None) -> str:
    is_green = cell and cell.status is Status.PASS and not cell.is_starred
    colour = "#2e9e4f" if is_green else "#e5484d" if cell and cell.status.is_red else "inherit"
    return _tags("td", [cell_text(cell)], f' style="color: {colour}"')


def _tags(name: str, texts: Iterable[str], attributes: str = "") -> str:
    return "".join(f"<{name}{attributes}>{html.escape(printable(t))}</{name}>" for t in texts)

"""The matrix in Markdown, for a README or a pull request."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Sequence

from ..core.result import Cell
from ..core.text import one_line, plural
from .account import account
from .figures import LATENCY_KEY, latency_text
from .matrix import Matrix, MatrixRow, build_matrix, cell_text
from .remarks import if_partial, remarks, unchecked

_ACCOUNTS = 20
_ROW_LIMITS = (500, 200, 50, 10, 1, 0)


def to_markdown(
    cells: Sequence[Cell], partial: str | None = None, most_rows: int | None = None
) -> str:
    """Beyond `most_rows`, only rows that need attention are listed."""
    matrix = build_matrix(cells)
    warning = "".join(f"**{escaped(line)}**\n\n" for line in if_partial(partial))
    if not matrix.rows:
        return f"{warning}No conversion was checked.\n"
    rows: Sequence[MatrixRow] = matrix.rows
    if most_rows is not None and len(rows) > most_rows:
        urgent = (row for row in rows if row.needs_attention)
        rows = sorted(urgent, key=lambda row: row.urgency)[:most_rows]
    return warning + "\n".join(_lines(matrix, rows, most_rows)) + "\n"


def to_markdown_within(
    cells: Sequence[Cell], most_bytes: int, partial: str | None = None
) -> str | None:
    """Leave out more and more rows until the text fits. None if not even the totals do."""
    texts = (to_markdown(cells, partial, most_rows) for most_rows in _ROW_LIMITS)
    return next((text for text in texts if len(text.encode()) <= most_bytes), None)


def escaped(text: str) -> str:
    """Escape text for a table or a list, so that it forms no markup, link, mention or emoji."""
    special = r"[\\`*\[\]<>&|~$!#]|^[-+=]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])"
    text = re.sub(special, lambda found: f"\\{found[0]}", one_line(text))
    text = re.sub(r"^(\d+)([.)])", r"\1\\\2", text)
    # GitHub finds mentions, links and emoji after resolving escapes. Only a tag can split them.
    return re.sub(r"(@(?=\w)|:(?=//|\w+:(?!:))|(?<=www)\.)", r"\1<span></span>", text)


def _lines(matrix: Matrix, rows: Sequence[MatrixRow], most_rows: int | None) -> Iterator[str]:
    yield from _header(matrix)
    for row in rows:
        yield _table_row([escaped(row.label), *map(_cell, row.cells)])
    totals = (matrix.totals(index).items() for index in range(len(matrix.columns)))
    yield _table_row(["**total**", *(", ".join(f"{n} {escaped(s)}" for s, n in t) for t in totals)])
    if hidden := len(matrix.rows) - len(rows):
        stars = sum(row.is_starred for row in matrix.rows) - sum(row.is_starred for row in rows)
        among = f", {stars} with a pass\\*" if stars else ""
        yield from ("", f"{plural(hidden, 'more row')} left out{among}.")
    for line in unchecked(matrix):
        yield from ("", escaped(line))
    yield from _latencies(matrix, most_rows)
    red = [cell for row in rows for cell in row.cells if cell and cell.status.is_red]
    if red:
        yield from ("", "**Failures**")
    for cell in red[:_ACCOUNTS]:
        # An indented code block, since a message with backticks could end a fenced one.
        yield from ("", textwrap.indent(account(cell), "    "))
    if len(red) > _ACCOUNTS:
        yield from ("", f"{len(red) - _ACCOUNTS} more are in the JSON and HTML reports.")
    for heading, section in remarks(matrix, rows).items():
        yield from ("", f"**{escaped(heading.capitalize())}**", "")
        yield from (f"- {escaped(remark)}" for remark in section)


def _header(matrix: Matrix) -> Iterator[str]:
    yield _table_row(["model", *(escaped(column.heading) for column in matrix.columns)])
    yield _table_row(["---"] * (len(matrix.columns) + 1))


def _latencies(matrix: Matrix, most_rows: int | None) -> Iterator[str]:
    timed = [row for row in matrix.rows if row.is_timed]
    if not (shown := timed[:most_rows]):
        return
    yield from ("", f"**Latency**: {LATENCY_KEY}", "", *_header(matrix))
    for row in shown:
        texts = (latency_text(cell.latency) if cell and cell.latency else "-" for cell in row.cells)
        yield _table_row([escaped(row.label), *texts])
    if hidden := len(timed) - len(shown):
        yield from ("", f"{plural(hidden, 'more row')} left out.")


def _cell(cell: Cell | None) -> str:
    text = escaped(cell_text(cell))
    return f"**{text}**" if cell and cell.status.is_red else text


def _table_row(entries: Sequence[str]) -> str:
    return f"| {' | '.join(entries)} |"

"""The matrix as lines of text that fit a terminal."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import compress

from ..core.result import Cell, Status
from ..core.row import Row
from ..core.text import one_line, plural, printable
from .figures import LATENCY_KEY, latency_text
from .matrix import (
    Matrix,
    MatrixRow,
    build_matrix,
    cell_text,
    operator_text,
    side_texts,
    verdict_text,
)
from .remarks import if_partial, remarks, unchecked
from .terminal_table import GUTTER, Entry, Wording, table, width_of

Paint = Callable[[str, Status], str]
_SCREENFUL = 50  # rows
_SHORT_PATH = 24  # characters, which a path keeps however wide the columns are
_ABSENT = Entry([Wording("-")])


def terminal_lines(
    cells: Sequence[Cell],
    width: int = 80,
    *,
    partial: str | None = None,
    verbose: bool = True,
    paint: Paint = lambda text, _: text,
) -> Iterator[str]:
    matrix = _with_short_paths(build_matrix(cells), width)
    rows: Sequence[MatrixRow] = matrix.rows
    if len(rows) > _SCREENFUL and not verbose:
        rows = [row for row in rows if row.needs_attention]
    if rows:
        entries = [(row.label, [_verdict(cell, paint) for cell in row.cells]) for row in rows]
        yield from table(matrix.columns, entries, width)
    if len(matrix.rows) > _SCREENFUL:
        if hidden := len(matrix.rows) - len(rows):
            yield f"{plural(hidden, 'row')} without a new failure left out; -v shows all"
        for index, column in enumerate(matrix.columns):
            totals = ", ".join(f"{n} {status}" for status, n in matrix.totals(index).items())
            yield from wrapped(f"{column.heading}: {totals}", width)
    yield from _latencies(matrix, width)
    for heading, section in remarks(matrix, rows).items():
        yield from ("", f"{heading}:")
        for remark in section:
            yield from wrapped(remark, width, indent="  ")
    if closing := [*unchecked(matrix), *if_partial(partial)]:
        yield ""
        for line in closing:
            yield from wrapped(line, width)
    if reused := {cell.model for cell in cells if cell.export_reused}:
        yield from ("", f"{plural(len(reused), 'export')} reused from the cache")
    obstacles = Counter(why for _, why in {(c.model, c.why_not_reusable) for c in cells} if why)
    for why, count in sorted(obstacles.items()):
        yield from ("", *wrapped(f"{plural(count, 'export')} cannot be reused: {why}", width))


def wrapped(text: str, width: int, indent: str = "") -> list[str]:
    # Keep a `pip install` command on one line, so that it can be copied.
    text = one_line(text).replace("pip install ", "pip\0install\0")
    lines = textwrap.wrap(
        text, width, initial_indent=indent, subsequent_indent=f"{indent}  ", break_on_hyphens=False
    )
    # Escape again: a break just before `::` would make a CI runner take the line for a command.
    return [printable(line.replace("\0", " ")) for line in lines]


def _verdict(cell: Cell | None, paint: Paint) -> Entry:
    if cell is None:
        return _ABSENT
    verdict, operator = one_line(verdict_text(cell)), one_line(operator_text(cell))
    below = operator or ", ".join(side_texts(cell))
    wordings = [Wording(one_line(cell_text(cell))), Wording(verdict, below)]
    if operator and cell.status is Status.GAP:  # the operator says more than the stage
        wordings.insert(1, Wording(f"gap {operator}"))
    # A pass* takes the colour of `built`, since it too leaves something unchecked.
    status = Status.BUILT if cell.is_starred else cell.status
    return Entry(wordings, lambda text: paint(text, status))


def _latencies(matrix: Matrix, width: int) -> Iterator[str]:
    if not (rows := [row for row in matrix.rows if row.is_timed]):
        return
    is_timed = [any(cell and cell.latency for cell in cells) for cells in _by_column(rows)]
    tables = []
    for with_p95 in (True, False):  # the p95 is left out if it makes the table longer
        entries = [
            (row.label, [_latency(cell, with_p95) for cell in compress(row.cells, is_timed)])
            for row in rows
        ]
        tables.append(list(table(list(compress(matrix.columns, is_timed)), entries, width)))
    yield from ("", *wrapped(f"latency ({LATENCY_KEY}):", width), *min(tables, key=len))


def _latency(cell: Cell | None, with_p95: bool) -> Entry:
    if cell is None or cell.latency is None:
        return _ABSENT
    return Entry([Wording(latency_text(cell.latency, with_p95=with_p95))])


def _by_column(rows: Sequence[MatrixRow]) -> Iterator[tuple[Cell | None, ...]]:
    return zip(*(row.cells for row in rows), strict=True)


def _with_short_paths(matrix: Matrix, width: int) -> Matrix:
    """Shorten long paths to ".../folder/model.onnx", as far as they stay distinct."""
    if not (paths := [row.label for row in matrix.rows if not Row(row.model).has_model]):
        return matrix
    taken = sum(
        GUTTER + max(map(width_of, [column.heading, *map(cell_text, cells)]))
        for column, cells in zip(matrix.columns, _by_column(matrix.rows), strict=True)
    )
    room = max(_SHORT_PATH, width - taken)
    uses = Counter(short for path in paths for short in _shortened(path))
    labels = {}
    for path in paths:
        choices = [path, *(short for short in _shortened(path) if uses[short] == 1)]
        labels[path] = next((c for c in choices if width_of(c) <= room), min(choices, key=len))
    rows = (replace(row, label=labels.get(row.label, row.label)) for row in matrix.rows)
    return replace(matrix, rows=tuple(rows))


def _shortened(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(["...", *parts[start:]]) for start in range(1, len(parts))]

"""What is said below a matrix: reasons, notes, and what was not checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from ..core.result import Cell, Stage, Status
from ..core.text import plural
from .matrix import Matrix, MatrixRow

NEVER_CALLED = "the test got no output from the model that it loaded"


def remarks(matrix: Matrix, rows: Sequence[MatrixRow]) -> dict[str, list[str]]:
    """The remarks by heading. A text that several backends of a row share is given once."""
    sections: dict[str, Callable[[Cell], Iterable[str]]] = {
        "gaps": lambda cell: cell.reasons if cell.status is Status.GAP else (),
        "skipped": lambda c: [c.message] if c.status is Status.SKIP and not c.lacks_backend else (),
        "unchecked (*)": lambda cell: cell.unchecked if cell.is_starred else (),
        "notes": lambda cell: () if cell.status is Status.FAIL else cell.notes,
        "changes": lambda cell: cell.warnings,
    }
    found = {
        heading: [remark for row in rows for remark in _of_row(matrix, row, texts_of)]
        for heading, texts_of in sections.items()
    }
    return {heading: section for heading, section in found.items() if section}


def if_partial(why: str | None) -> list[str]:
    return [f"This report is partial: {why}."] if why else []


def unchecked(matrix: Matrix) -> Iterator[str]:
    """A line for each column whose results mean less than a reader might think."""
    for index, column in enumerate(matrix.columns):
        cells = [cell for row in matrix.rows if (cell := row.cells[index])]
        if column.lacks_backend:
            why = next(cell.cannot_run for cell in cells if cell.lacks_backend)
            yield f"{column.backend}: nothing was checked: {why}"
        elif built := [cell for cell in cells if cell.status is Status.BUILT]:
            count = plural(len(built), "model")
            why = built[0].cannot_run or NEVER_CALLED
            yield f"{column.backend}: {count} built, not run or compared ({why})"


def unmet_requirements(cells: Sequence[Cell], required: Sequence[str]) -> Iterator[str]:
    for backend in required:
        own = [cell for cell in cells if cell.backend == backend]
        judged = (cell for cell in own if cell.status is not Status.SKIP)
        if any(c.outputs or (c.status is Status.RAN and Stage.RUN in c.seconds) for c in judged):
            continue
        causes = [cell.cannot_run for cell in own if cell.cannot_run]
        causes += [f.message for cell in own for f in cell.faults if not f.is_about_model]
        causes += [cell.message for cell in own if cell.outputs]
        fallback = "every cell ended before that" if own else "no test ran on it"
        yield f"{backend} is required, but ran and compared nothing: {next(iter(causes), fallback)}"


def _of_row(
    matrix: Matrix, row: MatrixRow, texts_of: Callable[[Cell], Iterable[str]]
) -> Iterator[str]:
    places: dict[str, list[str]] = {}
    for column, cell in zip(matrix.columns, row.cells, strict=True):
        for text in texts_of(cell) if cell else ():
            places.setdefault(text, []).append(column.name)
    for text, names in places.items():
        yield f"{row.label} on {', '.join(names)}: {text}"

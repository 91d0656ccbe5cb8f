"""Cells arranged in rows and columns, for every format to draw."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..core.result import Cell, Status, largest_error, worst
from ..core.row import Row
from ..core.text import natural_order
from .account import release_beside_name
from .figures import deciding_metric, metric_text, side_metrics


@dataclass(frozen=True)
class Column:
    backend: str
    details: str  # such as "1.23, no GPU"
    heading: str  # the backend with its details
    name: str  # for remarks: the backend alone, unless it has several columns
    lacks_backend: bool
    link: str  # names it in any report, whichever other columns that has

    @property
    def family(self) -> str:
        """The backend without its pin, which all the releases of it share."""
        return self.backend.partition("==")[0]


@dataclass(frozen=True)
class MatrixRow:
    model: str
    label: str
    cells: tuple[Cell | None, ...]  # one for each column

    @property
    def status(self) -> Status:
        return worst(cell for cell in self.cells if cell).status

    @property
    def is_starred(self) -> bool:
        return any(cell and cell.is_starred for cell in self.cells)

    @property
    def is_timed(self) -> bool:
        return any(cell and cell.latency for cell in self.cells)

    @property
    def needs_attention(self) -> bool:
        return self.is_starred or any(
            cell and (cell.status.is_red or cell.warnings) for cell in self.cells
        )

    @property
    def urgency(self) -> tuple[bool, bool, bool, int]:
        """Sorts failures first, then stars, then warnings."""
        status = self.status
        return not status.is_red, not self.is_starred, not self.needs_attention, status.order


@dataclass(frozen=True)
class Matrix:
    columns: tuple[Column, ...]
    rows: tuple[MatrixRow, ...]

    def totals(self, column: int) -> dict[str, int]:
        cells = (cell for row in self.rows if (cell := row.cells[column]))
        return Counter(
            map(status_word, sorted(cells, key=lambda c: (-c.status.order, c.is_starred)))
        )


def in_order(cells: Iterable[Cell]) -> list[Cell]:
    return sorted(cells, key=lambda c: (natural_order(c.model), c.backend, column_order(c)))


def column_order(cell: Cell) -> tuple[object, ...]:
    """A backend's releases stand side by side, pinned or not, from the oldest on."""
    family, _, pin = cell.backend.partition("==")
    packages = sorted(cell.environment.packages.items())
    version = natural_order(cell.runtime_version or pin)
    return family, cell.runtime_edition or "", version, cell.backend, cell.runtime or "", packages


def build_matrix(cells: Sequence[Cell]) -> Matrix:
    by_column: dict[tuple[object, ...], dict[str, Cell]] = {}
    for cell in sorted(cells, key=lambda cell: (cell.runtime is None, column_order(cell))):
        keys = [column_key(cell)]
        if cell.runtime is None:  # it was skipped, or died, before its backend was asked
            keys = [key for key in by_column if key[0] == cell.backend] or keys
        chosen = next((key for key in keys if cell.model not in by_column.get(key, ())), None)
        if chosen is None and cell.status.is_red:
            chosen = column_key(cell)
        if chosen is not None:
            by_column.setdefault(chosen, {})[cell.model] = cell
    members = sorted(
        by_column.values(), key=lambda column: column_order(next(iter(column.values())))
    )
    models = sorted({cell.model for cell in cells}, key=natural_order)
    labels = {cell.model: Row.of(cell).label for cell in cells}
    uses = Counter(labels.values())
    rows = (
        MatrixRow(
            model,
            labels[model] if uses[labels[model]] == 1 else model,
            tuple(column.get(model) for column in members),
        )
        for model in models
    )
    return Matrix(tuple(_columns([list(column.values()) for column in members])), tuple(rows))


def column_key(cell: Cell) -> tuple[object, ...]:
    """Cells share a column if their backend, runtime version and exporting packages are equal."""
    return cell.backend, cell.runtime, cell.runtime_version, *_exporting_versions(cell).items()


def status_word(cell: Cell) -> str:
    return "pass*" if cell.is_starred else cell.status.value


def cell_text(cell: Cell | None) -> str:
    if cell is None:
        return "-"
    return ", ".join([f"{verdict_text(cell)} {operator_text(cell)}".rstrip(), *side_texts(cell)])


def verdict_text(cell: Cell) -> str:
    """The part of a cell's text that is shown however little room there is."""
    if cell.faults and (party := cell.faults[0].party):
        return f"FAIL {party}"
    if cell.status in (Status.FAIL, Status.GAP):
        text = f"FAIL {cell.stage}" if cell.status is Status.FAIL else f"gap: {cell.stage}"
        return f"{text} ({cell.cause})" if cell.cause and cell.cause.is_fatal else text
    if cell.status is Status.PASS:
        error, word = largest_error(cell), status_word(cell)
        if metric := deciding_metric(cell.metrics):
            return f"{word} {metric_text(metric)}"
        return f"{word} {error:.0e}" if error else f"{word} exact" if error == 0 else word
    words = {Status.BUILT: "built, not run", Status.FIXED: "FIXED"}
    return words.get(cell.status, cell.status.value)


def operator_text(cell: Cell) -> str:
    """The failing operator, such as "(Conv)", or "" where the cell's text shows none."""
    if cell.status not in (Status.FAIL, Status.GAP) or not cell.operator:
        return ""
    if cell.faults[0].party or (cell.cause and cell.cause.is_fatal):
        return ""
    first, _, others = cell.operator.partition(",")
    return f"({first}{', ...' if others else ''})"


def side_texts(cell: Cell) -> list[str]:
    return list(map(metric_text, side_metrics(cell.metrics))) if cell.status is Status.PASS else []


def _exporting_versions(cell: Cell) -> dict[str, str]:
    packages = cell.environment.packages
    # The CPU and the CUDA build of one torch release export alike.
    return {
        n: packages[n].partition("+")[0] for n in ("torch", "onnxscript", "onnx") if n in packages
    }


def _columns(members: Sequence[Sequence[Cell]]) -> Iterator[Column]:
    headings = [_titles(cells)[1] for cells in members]
    versions = [
        {"": f"{first.runtime} {first.runtime_version}", **_exporting_versions(first)}
        for first, *_ in members
    ]
    uses = Counter(cells[0].backend for cells in members)
    for cells, plain, own in zip(members, headings, versions, strict=True):
        # Columns that would have the same heading also show the versions in which they differ.
        alike = [other for text, other in zip(headings, versions, strict=True) if text == plain]
        differing = [name for name in own if any(other.get(name) != own[name] for other in alike)]
        details, heading = _titles(cells, ", ".join(f"{n} {own[n]}".strip() for n in differing))
        backend = cells[0].backend
        name = backend if uses[backend] == 1 else heading
        facts = [backend, cells[0].runtime_edition, release_beside_name(cells[0])]
        facts += [f"{n} {own[n]}".strip() for n in own if n in ("torch", *differing)]
        link = " ".join(filter(None, facts))
        yield Column(backend, details, heading, name, _lacks_backend(cells), link)


def _titles(cells: Sequence[Cell], difference: str = "") -> tuple[str, str]:
    """The details and the heading of the column that holds these cells."""
    first, version = cells[0], release_beside_name(cells[0])
    lacks_gpu = first.runtime and all(cell.cannot_run for cell in cells if cell.runtime)
    runtime = " ".join(filter(None, [first.runtime_edition, version]))
    details = ", ".join(filter(None, [runtime, difference, "no GPU" if lacks_gpu else ""]))
    if _lacks_backend(cells):
        details = "not available"
    shown = details if details in ("", version) else f"({details})"
    return details, f"{first.backend} {shown}".strip()


def _lacks_backend(cells: Sequence[Cell]) -> bool:
    return not cells[0].runtime and any(cell.lacks_backend for cell in cells)

"""Joining the reports of several runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from ..core.changes import interface_changes
from ..core.files import BadFile
from ..core.result import Cell, Stage, Status, worst
from ..core.row import Row
from ..verdict.baseline import Failure, was_built
from .matrix import cell_text, column_key

_LISTED = 10


def merge(reports: Mapping[str, Sequence[Cell]]) -> list[Cell]:
    """Reports are keyed by a name for messages. The result does not depend on their order."""
    candidates: dict[tuple[object, ...], list[tuple[str, Cell]]] = {}
    for name, cells in sorted(reports.items()):
        for cell in with_known_runtimes(cells):
            candidates.setdefault((cell.model, *column_key(cell)), []).append((name, cell))
    merged, conflicts = [], []
    for found in candidates.values():
        standing = [(n, c) for n, c in found if not any(_outranks(other, c) for _, other in found)]
        if conflict := _conflict(standing):
            conflicts.append(f"{standing[0][1].model} on {standing[0][1].backend}: {conflict}")
        warnings = dict.fromkeys(warning for _, cell in standing for warning in cell.warnings)
        merged.append(replace(standing[0][1], warnings=tuple(warnings)))
    if conflicts:
        more = [f"and {len(conflicts) - _LISTED} more"] if len(conflicts) > _LISTED else []
        listed = "; ".join([*conflicts[:_LISTED], *more])
        raise BadFile(f"the reports disagree, so nothing was written: {listed}")
    merged = spread_skips(merged)
    # Drop the skips of a runner that lacks a backend, where another runner has results for it.
    judged = {(cell.model, cell.backend) for cell in merged if cell.runtime}
    return [
        c
        for c in merged
        if c.runtime or c.status is not Status.SKIP or (c.model, c.backend) not in judged
    ]


def gathered(cells: Iterable[Cell]) -> list[Cell]:
    """The matrix of one run, from the cells of its items."""
    # A check with its own exporter= or opset= is repeated by several items, but is one cell.
    alike: dict[tuple[str, str], list[Cell]] = {}
    for cell in cells:
        alike.setdefault((cell.model, cell.backend), []).append(cell)
    return spread_skips(with_known_runtimes([worst(cells) for cells in alike.values()]))


def has_no_backend(cells: Sequence[Cell]) -> bool:
    lacking = {cell.backend for cell in cells if cell.lacks_backend}
    return bool(cells) and all(cell.backend in lacking and not cell.runtime for cell in cells)


def with_known_runtimes(cells: Sequence[Cell]) -> list[Cell]:
    """Fill in the runtime of cells that ended before their backend started, from other cells."""
    runtimes: dict[str, dict[object, Cell]] = {}
    for cell in cells:
        if cell.runtime:
            runtimes.setdefault(cell.backend, {})[column_key(cell)] = cell

    def completed(cell: Cell) -> Cell:
        if cell.runtime or cell.lacks_backend or len(runtimes.get(cell.backend, ())) != 1:
            return cell
        [known] = runtimes[cell.backend].values()
        fields = ("runtime", "runtime_version", "runtime_edition", "cannot_run", "environment")
        return replace(cell, **{field: getattr(known, field) for field in fields})

    return list(map(completed, cells))


def spread_skips(cells: Sequence[Cell]) -> list[Cell]:
    """Copy a test's skip into the rows of its named checks, which only other backends reached."""
    names: dict[str, dict[str, None]] = {}
    for cell in cells:
        if cell.name:
            names.setdefault(replace(Row.of(cell), name=None).key, {})[cell.name] = None
    judged = {cell.model for cell in cells if cell.status is not Status.SKIP}
    taken = {(cell.model, *column_key(cell)) for cell in cells}
    spread = []
    for cell in cells:
        is_early_skip = cell.status is Status.SKIP and not cell.seconds
        own = names.get(cell.model, {}) if is_early_skip else {}
        copies = [
            replace(cell, model=replace(Row.of(cell), name=name).key, name=name) for name in own
        ]
        copies = [copy for copy in copies if (copy.model, *column_key(copy)) not in taken]
        spread += [*copies, *([cell] if not copies or cell.model in judged else [])]
    return spread


def _conflict(found: Sequence[tuple[str, Cell]]) -> str | None:
    """What the reports of one cell disagree on."""
    if len({(cell.status, frozenset(map(Failure.of, cell.faults))) for _, cell in found}) > 1:
        return " but ".join(f"{cell_text(cell)} in {name}" for name, cell in found)
    interfaces = [(name, cell.interface) for name, cell in found if cell.interface]
    for (first, one), (second, other) in pairwise(interfaces):
        for change in interface_changes(one, other):
            return f"its {change.what} is {change.before} in {first} but {change.after} in {second}"
    return None


def _outranks(cell: Cell, other: Cell) -> bool:
    """Whether `cell` replaces `other`, as a run on a GPU replaces a build on a machine without."""
    if other.status is Status.SKIP:
        return cell.status is not Status.SKIP
    could_only_build = other.cannot_run is not None and other.stage in (None, Stage.COMPARE)
    if other.status.is_red and not cell.status.is_red:
        return False
    could_run = cell.status is not Status.SKIP and was_built(cell) and not cell.cannot_run
    return could_only_build and could_run

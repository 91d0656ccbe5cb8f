"""Joining the reports of several runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..result import Cell, Stage, Status
from .baseline import Failure
from .matrix import cell_text, column_key

_LISTED = 10


class Conflict(Exception):
    """Lists the cells on which the reports disagree."""


def merge(reports: Mapping[str, Sequence[Cell]]) -> list[Cell]:
    """Reports are keyed by a name for messages. The result does not depend on their order."""
    candidates: dict[tuple[object, ...], list[tuple[str, Cell]]] = {}
    for name, cells in sorted(reports.items()):
        for cell in cells:
            candidates.setdefault((cell.model, *column_key(cell)), []).append((name, cell))
    merged, conflicts = [], []
    for found in candidates.values():
        standing = [(n, c) for n, c in found if not any(_outranks(other, c) for _, other in found)]
        if len({outcome(cell) for _, cell in standing}) > 1:
            results = " but ".join(f"{cell_text(cell)} in {name}" for name, cell in standing)
            conflicts.append(f"{standing[0][1].model} on {standing[0][1].backend}: {results}")
        merged.append(standing[0][1])
    if conflicts:
        more = [f"and {len(conflicts) - _LISTED} more"] if len(conflicts) > _LISTED else []
        raise Conflict("; ".join([*conflicts[:_LISTED], *more]))
    # A runner without the backend says nothing where another one has it.
    judged = {(cell.model, cell.backend) for cell in merged if cell.runtime}
    return [
        c
        for c in merged
        if c.runtime or c.status is not Status.SKIP or (c.model, c.backend) not in judged
    ]


def outcome(cell: Cell) -> tuple[object, ...]:
    return cell.status, frozenset(map(Failure.of, cell.faults))


def _outranks(cell: Cell, other: Cell) -> bool:
    """Whether it got further than the other could on its machine, without contradicting it."""
    if other.status is Status.SKIP:
        return cell.status is not Status.SKIP
    was_built = cell.status is not Status.SKIP and cell.stage in (None, Stage.RUN, Stage.COMPARE)
    could_only_build = other.cannot_run is not None and other.stage in (None, Stage.COMPARE)
    if other.status.is_red and not cell.status.is_red:
        return False
    return could_only_build and was_built and not cell.cannot_run

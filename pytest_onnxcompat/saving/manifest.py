"""Whether a row's cells earn it a place, and what its manifest says of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from ..core.result import Cell, Status
from ..core.row import Row


def is_undecided(cell: Cell) -> bool:
    """Whether its backend did not run it, which says nothing against an earlier graph."""
    return cell.status in (Status.SKIP, Status.BUILT)


def objection(cells: Sequence[Cell]) -> str | None:
    if red := [cell.backend for cell in cells if cell.status.is_red]:
        return f"it failed on {', '.join(red)}"
    if any(cell.status is Status.PASS for cell in cells):
        return None
    return f"no backend passed it ({', '.join(f'{c.backend}: {c.status}' for c in cells)})"


def manifest_of(
    passed: Cell, cells: Iterable[Cell], files: Mapping[str, str], items: Iterable[str] = ()
) -> dict[str, Any]:
    """`items` are the test's runs that made the row, as their node ids without the backend."""
    return {
        "row": passed.model,
        "test": Row.of(passed).test,
        "items": sorted(items),
        "files": files,
        "exporter": passed.exporter,
        "transform": passed.transform,
        "interface": msgspec.to_builtins(passed.interface),
        "versions": dict(passed.environment.packages),
        "backends": {cell.backend: _result(cell) for cell in cells},
    }


def _result(cell: Cell) -> dict[str, Any]:
    facts = {
        "status": cell.status,
        "runtime": cell.runtime,
        "version": cell.runtime_version,
        "options": cell.options,
        "stars": cell.unchecked if cell.is_starred else (),
    }
    return {key: value for key, value in facts.items() if value}

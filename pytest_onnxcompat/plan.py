"""What collection knows about a test's item: its row, its backend and its markers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .gaps import Gap
from .result import EXPORTERS
from .tolerance import Tolerance


@dataclass(frozen=True)
class Variant:
    """The parameters that we add to a test. Exporter and opset only where the run lists them."""

    backend: str
    exporter: str | None = None
    opset: int | None = None

    @property
    def id(self) -> str:
        return "-".join([*self._row_parts, self.backend])

    @property
    def _row_parts(self) -> list[str]:
        parts = (self.exporter, f"opset{self.opset}" if self.opset else None)
        return [part for part in parts if part]

    def test_of(self, node_id: str) -> str:
        """The node id that the test would have without us."""
        before, found, _ = node_id.rpartition(f"{self.id}]")
        if not found or not before.endswith(("[", "-")):
            return node_id
        return before[:-1] if before.endswith("[") else f"{before[:-1]}]"

    def row(self, test: str) -> str:
        if not (ours := "-".join(self._row_parts)):
            return test
        return f"{test[:-1]}-{ours}]" if test.endswith("]") else f"{test}[{ours}]"

    def without(self, *, exporter: bool, opset: bool) -> Variant:
        """For a check that fixes these itself, and so is one row however many the run lists."""
        return replace(
            self, exporter=None if exporter else self.exporter, opset=None if opset else self.opset
        )


@dataclass(frozen=True)
class Plan:
    test: str  # the node id without our parameters
    variant: Variant
    gaps: Sequence[Gap] = ()
    tolerances: Sequence[Tolerance] = ()
    skip_reason: str | None = None
    makes_checks: bool = False
    has_own_assertions: bool = False
    has_cells: bool = True


def without_variant(model: str) -> str:
    """A row as it would be in a run that lists no exporters or opsets."""
    ours = rf"(?:(?:{'|'.join(EXPORTERS)})(?:-opset\d+)?|opset\d+)"
    return re.sub(rf"\[{ours}\](?=::|$)|-{ours}(?=\](?:::|$))", "", model)

"""What collection knows about a test's item: its row, its backend and its markers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..core.row import Row
from ..core.tolerance import Tolerance
from ..verdict.gaps import Gap
from ..verdict.markers import Marker


@dataclass(frozen=True)
class Variant:
    """The parameters that we add to a test. All but the backend only where the run lists them."""

    backend: str
    exporter: str | None = None
    opset: int | None = None
    transform: str | None = None

    @property
    def id(self) -> str:
        return "-".join(filter(None, [self.row("").variant, self.backend]))

    def row(self, test: str) -> Row:
        return Row(test, self.exporter, self.opset, transform=self.transform)

    def test_of(self, node_id: str) -> str:
        """The node id that the test would have without us."""
        before, found, _ = node_id.rpartition(f"{self.id}]")
        if not found or not before.endswith(("[", "-")):
            return node_id
        return before[:-1] if before.endswith("[") else f"{before[:-1]}]"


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
    markers: Sequence[Marker] = ()  # those of every backend, for a recording

    @property
    def row(self) -> Row:
        return self.variant.row(self.test)

    def tolerances_for(self, transform: str | None) -> list[Tolerance]:
        return [tolerance for tolerance in self.tolerances if tolerance.is_for(transform)]

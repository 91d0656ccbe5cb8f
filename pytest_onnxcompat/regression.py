"""Holding a cell against the baseline, after the markers have had their say."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from .report.baseline import Baseline, Entry, Failure, grown_error, has_run
from .report.matrix import largest_error
from .result import Cell, Fault, Stage, Status

REASON = "recorded in the baseline"


@dataclass(frozen=True)
class Expectations:
    baseline: Baseline = field(default_factory=Baseline)
    is_updating: bool = False

    def excuses(self, model: str, backend: str, runtime: str | None, fault: Fault) -> bool:
        entry = self.baseline.entries.get((model, backend, runtime or ""))
        is_recorded = entry is not None and Failure.of(fault) in entry.failures
        return fault.is_excusable and runtime is not None and (self.is_updating or is_recorded)

    def review(self, cell: Cell) -> Cell:
        """For a cell whose recorded failures are excused already: what else has changed."""
        entry = self.baseline.entry_for(cell)
        if self.is_updating or entry is None:
            return cell
        if cell.status in (Status.PASS, Status.RAN, Status.BUILT) and _is_mended(entry, cell):
            message = (
                f"the baseline's {_listed(entry.failures)} is gone: "
                "record that with --onnx-baseline-update"
            )
            return replace(cell, status=Status.FIXED, message=message, reasons=(REASON,))
        if cell.status is Status.FAIL and cell.faults[0].is_excusable:
            before = _listed(entry.failures) or entry.status
            return replace(cell, notes=(*cell.notes, f"in the baseline, this cell has: {before}"))
        return replace(cell, warnings=tuple(filter(None, [_warning(entry, cell)])))

    def review_skip(self, cell: Cell) -> Cell:
        """For a cell that was skipped before its runtime was known."""
        key = (cell.model, cell.backend)
        if self.is_updating or key not in self.baseline.checked_cells:
            return cell
        return replace(cell, warnings=("it used to be checked, and is now skipped",))


def _is_mended(entry: Entry, cell: Cell) -> bool:
    if cell.status is Status.BUILT:
        return bool(entry.failures) and all(f.stage.order < Stage.RUN.order for f in entry.failures)
    return bool(entry.failures)


def _warning(entry: Entry, cell: Cell) -> str | None:
    if cell.status is Status.SKIP:
        return "it used to be checked, and is now skipped"
    if cell.status is Status.BUILT and has_run(entry):
        return "it used to run, and is now only built"
    error = largest_error(cell)
    if cell.status is Status.PASS and grown_error(entry.error, error):
        return f"it still passes, but its error grew from {entry.error:.0e} to {error:.0e}"
    gone = set(entry.failures) - set(map(Failure.of, cell.faults))
    if cell.status is Status.GAP and gone and not cell.cannot_run:
        return f"no longer seen: {_listed(gone)}"
    return None


def _listed(failures: Iterable[Failure]) -> str:
    return ", ".join(sorted(map(str, failures)))

"""Compares a cell with the baseline, for the faults that no gap marker covers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ..core.result import UNCHECKED, Cell, Fault, Stage, Status, largest_error
from .baseline import (
    Baseline,
    Entry,
    Failure,
    Key,
    changed_metrics,
    grown_error,
    has_run,
    limited_metrics,
    worsening,
)

if TYPE_CHECKING:
    from ..core.recording import Origin

REASON = "recorded in the baseline"


@dataclass(frozen=True)
class Expectations:
    baseline: Baseline = field(default_factory=Baseline)
    is_updating: bool = False

    def excuses(self, key: Key, fault: Fault, origins: Mapping[str | None, Origin]) -> bool:
        if not fault.is_excusable or not key[2]:
            return False
        now, recorded = Failure.of(fault), self._failures(key)
        if self.is_updating or now in recorded:
            return self.is_updating or not recorded[recorded.index(now)].worsening(now)
        if now.star:  # an entry from before stars were told apart stands for them all
            return replace(now, star=None) in recorded
        # Older baselines were recorded without the wide probes, so their failure also excuses its
        # repeat on one of those. An entry with a `kind` is newer, and would have listed this probe.
        origin = origins.get(fault.probe)
        return origin is not None and any(
            known.probe and not known.kind and known.is_like(now)
            for known in recorded
            if origin.may_repeat(origins.get(known.probe))
        )

    def gone(self, key: Key, is_only_built: bool, is_starred: bool) -> str:
        """For a check without faults: the recorded failures that it shows to be fixed, as text."""
        failures = [f for f in self._failures(key) if not (is_starred and f.about == UNCHECKED)]
        is_open = is_only_built and any(f.stage.order >= Stage.RUN.order for f in failures)
        return "" if is_open else _listed(failures)

    def _failures(self, key: Key) -> Sequence[Failure]:
        entry = None if self.is_updating else self.baseline.entries.get(key)
        return entry.failures if entry else ()

    def with_remarks(self, cell: Cell) -> Cell:
        """Add warnings and notes on how the cell differs from its entry. Its status stays."""
        if self.is_updating:
            return cell
        entry = self.baseline.entry_for(cell)
        # A test that is skipped before its backend starts has no runtime to look an entry up by.
        is_listed = not cell.runtime and (cell.model, cell.backend) in self.baseline.checked_cells
        if cell.status is Status.SKIP and (entry or is_listed):
            warning = "it used to be checked, and is now skipped"
            return replace(cell, warnings=(*cell.warnings, warning))
        if entry is None:
            return cell
        if cell.status is Status.FAIL and cell.faults[0].is_excusable:
            note = f"in the baseline, this cell has: {_listed(entry.failures) or entry.status}"
            if worse := worsening(entry.failures, map(Failure.of, cell.faults)):
                note = f"the baseline has this mismatch, but {worse}"
            return replace(cell, notes=(*cell.notes, note))
        return replace(cell, warnings=(*cell.warnings, *filter(None, [_warning(entry, cell)])))


def _warning(entry: Entry, cell: Cell) -> str | None:
    if cell.status is Status.BUILT and has_run(entry):
        return "it used to run, and is now only built"
    error = largest_error(cell, near_example=True)
    if cell.status is Status.PASS and grown_error(entry.error, error):
        return f"it still passes, but its error grew from {entry.error:.0e} to {error:.0e}"
    before, now = entry.metrics or {}, limited_metrics(cell)
    for name, change in changed_metrics(before, now).items():
        if cell.status is Status.PASS and now[name] < before[name]:
            return f"it still passes, but {change}"
    if any(failure.about == UNCHECKED and not failure.star for failure in entry.failures):
        return "its entry covers any star: update the baseline, so that it names the known ones"
    gone = set(entry.failures) - set(map(Failure.of, cell.faults))
    if cell.status is Status.GAP and gone and not cell.cannot_run:
        return f"no longer seen: {_listed(gone)}"
    return None


def _listed(failures: Iterable[Failure]) -> str:
    texts = sorted(map(str, failures))
    return ", ".join(texts[:4]) + (f" and {len(texts) - 4} more" if texts[4:] else "")

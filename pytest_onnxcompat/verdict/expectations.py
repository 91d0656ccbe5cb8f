"""Compares a cell with the baseline, for the faults that no gap marker covers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ..core.changes import findings, interface_changes
from ..core.outcome import Outcome
from ..core.result import UNCHECKED, Cause, Cell, Fault, Stage, Status, largest_error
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
_CPU = "CPUExecutionProvider"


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

    def changes(self, cell: Cell, outcome: Outcome, is_strict: bool) -> Outcome:
        """Faults and warnings for what is right by itself, but is not what the baseline has."""
        found = Outcome()
        if self.is_updating or not cell.runtime:
            return found
        entry = self.baseline.entry_for(cell)
        if cell.interface and (before := self.baseline.interface_for(cell)):
            changes = interface_changes(before, cell.interface)
            was_invalid = entry and Stage.VALIDATE in entry.stages
            if was_invalid and not any(fault.stage is Stage.VALIDATE for fault in outcome.faults):
                changes = [replace(change, breaks=False) for change in changes]  # they mend it
            found += findings(changes, "the baseline")
        if entry and not outcome.skipped:
            state = "it failed before too" if outcome.faults else "it still passes"
            for about, loss, is_certain in _losses(entry, cell, outcome):
                if is_strict and is_certain:
                    message = f"{state}, but {loss} since the baseline"
                    fault = Fault(Stage.COMPARE, Cause.MISMATCH, message, about=about)
                    found += Outcome(faults=(fault,))
                else:
                    found += Outcome(warnings=(f"{state}, but {loss}",))
        if entry and entry.placement:
            old, new = entry.placement.get(_CPU, 0), cell.placement.get(_CPU, 0)
            text = f"the nodes that fall back to the CPU went from {old} to {new}"
            found += Outcome(warnings=(text,) if new > old else ())
        return replace(found, faults=tuple(replace(f, is_change=True) for f in found.faults))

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
                note = f"the baseline has this failure, but {worse}"
            return replace(cell, notes=(*cell.notes, note))
        return replace(cell, warnings=(*cell.warnings, *filter(None, [_warning(entry, cell)])))


def _losses(entry: Entry, cell: Cell, outcome: Outcome) -> Iterator[tuple[str, str, bool]]:
    """Each figure that has got worse, a phrase for that, and whether it cannot be chance."""
    if outcome.faults and not entry.stages - {None}:
        return  # it used to pass, and the failure says enough
    error = largest_error(cell, near_example=True) or 0
    # In 16 bits, a result that is exact on one processor is a step or two off on the next.
    if not outcome.faults and grown_error(entry.error, error) and error > 2 * outcome.rounding:
        yield "grown error", f"its error grew from {entry.error:.0e} to {error:.0e}", True
    before, now = entry.metrics or {}, limited_metrics(cell)
    is_alike = cell.seed == (entry.seed or 0)
    for name, change in changed_metrics(before, now).items():
        if now[name] < before[name]:
            yield f"fallen {name}", change if is_alike else f"{change}, on another seed", is_alike


def _warning(entry: Entry, cell: Cell) -> str | None:
    if cell.status is Status.BUILT and has_run(entry):
        return "it used to run, and is now only built"
    if any(failure.about == UNCHECKED and not failure.star for failure in entry.failures):
        return "its entry covers any star: update the baseline, so that it names the known ones"
    gone = set(entry.failures) - set(map(Failure.of, cell.faults))
    if cell.status is Status.GAP and gone and not cell.cannot_run:
        return f"no longer seen: {_listed(gone)}"
    return None


def _listed(failures: Iterable[Failure]) -> str:
    texts = sorted(map(str, failures))
    return ", ".join(texts[:4]) + (f" and {len(texts) - 4} more" if texts[4:] else "")

"""From what happened, and what was expected to, to a cell's status."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from .environment import current_environment
from .gaps import Gap
from .progress import Progress
from .regression import REASON, Expectations
from .result import Cell, Fault, Stage, Status


@dataclass(frozen=True)
class Judge:
    """Judges one row on one backend."""

    model: str
    backend: str
    seed: int
    name: str | None = None  # the check's
    gaps: Sequence[Gap] = ()
    distributions: Sequence[str] = ()  # those that could have provided the backend
    expectations: Expectations = field(default_factory=Expectations)

    def expects(self, fault: Fault, progress: Progress) -> bool:
        gaps = self._holding(progress)
        return any(gap.covers(fault) for gap in gaps) or self._is_recorded(fault, progress)

    def cell(self, progress: Progress, success: Status = Status.PASS) -> Cell:
        cell = self._by_markers(progress, success)
        is_early_skip = cell.status is Status.SKIP and not cell.runtime
        return (self.expectations.review_skip if is_early_skip else self.expectations.review)(cell)

    def _is_recorded(self, fault: Fault, progress: Progress) -> bool:
        runtime = progress.runtime.distribution if progress.runtime else None
        return self.expectations.excuses(self.model, self.backend, runtime, fault)

    def _by_markers(self, progress: Progress, success: Status) -> Cell:
        cell = self._facts(progress)
        if progress.faults:
            return self._failed(cell, progress)
        runtime = progress.runtime
        cannot_run = runtime.cannot_run if runtime else None
        if progress.skipped and not runtime:
            return replace(cell, message=progress.skipped, cannot_run=progress.skipped)
        # A test with its own assertions has no compare stage but those assertions.
        through = progress.reached.order + (progress.reached is Stage.RUN) - bool(progress.skipped)
        mended = [g for g in self._holding(progress) if (g.stage or Stage.COMPARE).order <= through]
        if strict := [gap for gap in mended if gap.strict]:
            lines = [f"{_label(gap)} no longer applies: remove its marker" for gap in strict]
            reasons = tuple(gap.reason for gap in strict)
            return replace(cell, status=Status.FIXED, message="\n".join(lines), reasons=reasons)
        cell = _noted(cell, [f"{_label(gap)} did not occur" for gap in mended])
        if progress.skipped:
            return replace(cell, message=progress.skipped)
        if cannot_run and progress.reached is Stage.COMPILE:
            return replace(cell, status=Status.BUILT, message=f"built, not run: {cannot_run}")
        return replace(cell, status=success)

    def _failed(self, cell: Cell, progress: Progress) -> Cell:
        gaps = self._holding(progress)
        faults = [
            replace(fault, has_marker=any(gap.covers(fault) for gap in gaps))
            for fault in sorted(progress.faults, key=lambda fault: fault.stage.order)
        ]
        unexpected = [fault for fault in faults if not fault.has_marker]
        used = [gap for gap in gaps if any(map(gap.covers, faults))]
        reasons = [gap.reason for gap in used]
        # A marker takes precedence: a failure that contradicts one is not the baseline's to excuse.
        if all(gap in used or not gap.strict for gap in gaps):
            recorded = [fault for fault in unexpected if self._is_recorded(fault, progress)]
            unexpected = [fault for fault in unexpected if fault not in recorded]
            reasons += [REASON] if recorded else []
        shown = unexpected or faults
        cell = replace(
            cell,
            status=Status.FAIL if unexpected else Status.GAP,
            stage=shown[0].stage,
            cause=shown[0].cause,
            message="\n".join(fault.message for fault in shown),
            faults=tuple(shown),
            reasons=tuple(dict.fromkeys(reasons)),
        )
        if unexpected:
            return _noted(cell, self._near_misses(unexpected[0], progress))
        idle = [
            g for g in gaps if g not in used and g.stage and g.stage.order <= progress.reached.order
        ]
        return _noted(cell, [f"{_label(gap)} did not occur" for gap in idle])

    def _near_misses(self, fault: Fault, progress: Progress) -> list[str]:
        notes = []
        for gap in self._for_this_check(progress):
            if not fault.is_excusable:
                whose = "test's own" if fault.is_about_model else "installation's or the file's"
                why = f"this failure is the {whose}"
            else:
                unmet = gap.unmet_requirement(progress.runtime, self.distributions)
                why = unmet or "; ".join(gap.differences(fault))
            notes.append(f"not covered by the gap '{gap.reason}': {why}")
        return notes

    def _for_this_check(self, progress: Progress) -> list[Gap]:
        return [
            gap for gap in self.gaps if gap.is_for(self.name, progress.exporter, progress.opset)
        ]

    def _holding(self, progress: Progress) -> list[Gap]:
        return [
            gap
            for gap in self._for_this_check(progress)
            if not gap.unmet_requirement(progress.runtime, self.distributions)
        ]

    def _facts(self, progress: Progress) -> Cell:
        runtime = progress.runtime
        return Cell(
            self.model,
            self.backend,
            Status.SKIP,
            current_environment(runtime),
            runtime=runtime.distribution if runtime else None,
            runtime_version=runtime.version if runtime else None,
            runtime_edition=runtime.edition if runtime else None,
            cannot_run=runtime.cannot_run if runtime else None,
            exporter=progress.exporter,
            opset=progress.opset,
            seed=self.seed,
            name=self.name,
            notes=tuple(dict.fromkeys(progress.notes)),
            outputs=tuple(progress.outputs),
            seconds={stage: round(spent, 4) for stage, spent in progress.seconds.items()},
        )


def _label(gap: Gap) -> str:
    return f"the gap '{gap.reason}'" + (f" at {gap.stage}" if gap.stage else "")


def _noted(cell: Cell, notes: Sequence[str]) -> Cell:
    return replace(cell, notes=(*cell.notes, *notes))

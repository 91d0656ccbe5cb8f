"""From what happened, and what was expected to, to a cell's status."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..core.environment import current_environment
from ..core.outcome import Outcome
from ..core.result import UNCHECKED, Cause, Cell, Fault, Stage, Status
from ..core.row import Row
from .baseline import Failure, Key
from .expectations import REASON, Expectations
from .gaps import Gap

_STRICT = "without {}strict this is a pass*. Nothing that was compared is wrong"
_INTENDED = "if that change is intended, record it with {}baseline-update"


@dataclass(frozen=True)
class Judge:
    """Judges one row on one backend."""

    row: Row
    backend: str
    seed: int
    gaps: Sequence[Gap] = ()
    distributions: Sequence[str] = ()  # those that could have provided the backend
    expectations: Expectations = field(default_factory=Expectations)
    is_strict: bool = False
    recorded_packages: Mapping[str, str] = field(default_factory=dict)  # in a replay
    dashes: str = "--onnx-"  # as in `Settings`
    has_own_graph: bool = False  # whether the test knows its backend, and can make a graph for it

    def expects(self, fault: Fault, outcome: Outcome) -> bool:
        gaps = self._holding(outcome)
        return any(_covers(gap, fault, outcome) for gap in gaps) or self._is_recorded(
            fault, outcome
        )

    def cell(self, outcome: Outcome, success: Status = Status.PASS) -> Cell:
        cell = self._facts(outcome)
        changes = self.expectations.changes(cell, outcome, self.is_strict)
        is_compared = bool(outcome.outputs) and not outcome.skipped
        if self.is_strict and is_compared and not outcome.faults:
            outcome = replace(outcome, faults=tuple(self._strict_faults(outcome)))
        faults, unexpected, reasons = self._sorted_faults(outcome)
        idle = self._idle_gaps(outcome)
        mended = [gap for gap in idle if gap.strict and _is_disproved(gap, outcome)]
        status, message = self._settle(outcome, bool(changes.faults or unexpected), mended, success)
        if status is Status.FIXED:
            reasons = [gap.reason for gap in mended] or [REASON]
        if unexpected:
            notes = self._near_misses(unexpected[0], outcome)
        else:
            notes = [] if mended else [f"{_label(gap)} did not occur" for gap in idle]
        shown = [] if status is Status.FIXED else [*changes.faults, *unexpected] or faults
        notes += [_INTENDED.format(self.dashes)] if changes.faults else []
        cell = replace(
            cell,
            status=status,
            stage=shown[0].stage if shown else None,
            cause=shown[0].cause if shown else None,
            message=message or "\n".join(fault.message for fault in shown),
            faults=tuple(shown),
            reasons=tuple(dict.fromkeys(reasons)),
            notes=(*cell.notes, *notes),
            warnings=(*cell.warnings, *changes.warnings),
            cannot_run=cell.cannot_run if outcome.runtime or faults else outcome.skipped,
        )
        return self.expectations.with_remarks(cell)

    def _settle(
        self, outcome: Outcome, is_unexpected: bool, mended: Sequence[Gap], success: Status
    ) -> tuple[Status, str]:
        """The one place where a status is decided. Also gives the message, unless faults do."""
        if is_unexpected or (outcome.faults and not mended):
            return Status.FAIL if is_unexpected else Status.GAP, ""
        if mended:
            lines = (f"{_label(gap)} no longer applies: remove its marker" for gap in mended)
            return Status.FIXED, "\n".join(lines)
        if outcome.skipped:
            return Status.SKIP, outcome.skipped
        cannot_run = outcome.runtime and outcome.runtime.cannot_run
        is_only_built = bool(cannot_run) and outcome.reached is Stage.COMPILE
        if gone := self.expectations.gone(self._key(outcome), is_only_built, bool(outcome.stars)):
            remedy = f"record that with {self.dashes}baseline-update"
            return Status.FIXED, f"the baseline's {gone} is gone: {remedy}"
        return (Status.BUILT, f"built, not run: {cannot_run}") if is_only_built else (success, "")

    def _sorted_faults(self, outcome: Outcome) -> tuple[list[Fault], list[Fault], list[str]]:
        """All of them, those that nothing excuses, and the reasons for the others."""
        gaps = self._holding(outcome)
        faults = [
            replace(fault, has_marker=any(_covers(gap, fault, outcome) for gap in gaps))
            for fault in sorted(outcome.faults, key=lambda fault: fault.stage.order)
        ]
        unexpected = [fault for fault in faults if not fault.has_marker]
        used = [gap for gap in gaps if any(map(gap.covers, faults))]
        reasons = [gap.reason for gap in used]
        # A marker takes precedence: a failure that contradicts one is not the baseline's to excuse.
        if all(gap in used or not gap.strict for gap in gaps):
            recorded = [fault for fault in unexpected if self._is_recorded(fault, outcome)]
            unexpected = [fault for fault in unexpected if fault not in recorded]
            reasons += [REASON] if recorded else []
        return faults, unexpected, reasons

    def _idle_gaps(self, outcome: Outcome) -> list[Gap]:
        """Those that did not occur, though the check got to their stage."""
        unused = [gap for gap in self._holding(outcome) if not any(map(gap.covers, outcome.faults))]
        # A marker for what only a strict run fails must not turn the other runs red.
        stars = self._strict_faults(outcome)
        unused = [gap for gap in unused if not (gap.match and any(map(gap.covers, stars)))]
        reached = outcome.reached
        if outcome.faults:
            return [gap for gap in unused if (gap.stage or Stage.COMPARE).order <= reached.order]
        if outcome.skipped and not outcome.runtime:
            return []
        # A test with its own assertions has no compare stage but those assertions.
        through = reached.order + (reached is Stage.RUN) - bool(outcome.skipped)
        return [gap for gap in unused if (gap.stage or Stage.COMPARE).order <= through]

    def _strict_faults(self, outcome: Outcome) -> list[Fault]:
        hint = _STRICT.format(self.dashes)
        return [
            Fault(Stage.COMPARE, Cause.ERROR, f"unchecked: {sentence}", about=UNCHECKED, hint=hint)
            for sentence in outcome.stars
        ]

    def _key(self, outcome: Outcome) -> Key:
        return self.row.key, self.backend, outcome.runtime.distribution if outcome.runtime else ""

    def _is_recorded(self, fault: Fault, outcome: Outcome) -> bool:
        return self.expectations.excuses(self._key(outcome), fault, outcome.origins)

    def _near_misses(self, fault: Fault, outcome: Outcome) -> list[str]:
        notes = []
        for gap in self._for_this_check(outcome):
            if not fault.is_excusable:
                whose = "test's own" if fault.is_about_model else "installation's or the file's"
                whose = f"{fault.party}'s own" if fault.party else whose
                why = f"this failure is the {whose}"
            else:
                unmet = self._unmet(gap, outcome)
                why = unmet or "; ".join(gap.differences(fault))
            notes.append(f"not covered by the gap '{gap.reason}': {why}")
        return notes

    def _for_this_check(self, outcome: Outcome) -> list[Gap]:
        return [gap for gap in self.gaps if gap.is_for(self.row.name, outcome)]

    def _holding(self, outcome: Outcome) -> list[Gap]:
        return [gap for gap in self._for_this_check(outcome) if not self._unmet(gap, outcome)]

    def _unmet(self, gap: Gap, outcome: Outcome) -> str | None:
        return gap.unmet_requirement(outcome.runtime, self.distributions, self.recorded_packages)

    def _facts(self, outcome: Outcome) -> Cell:
        runtime, interface = outcome.runtime, outcome.interface
        if interface and self.has_own_graph:
            interface = replace(interface, only_for=self.backend)
        return Cell(
            self.row.key,
            self.backend,
            Status.SKIP,
            current_environment(runtime, self.recorded_packages),
            runtime=runtime.distribution if runtime else None,
            runtime_version=runtime.version if runtime else None,
            runtime_edition=runtime.edition if runtime else None,
            cannot_run=runtime.cannot_run if runtime else None,
            exporter=outcome.exporter or self.row.exporter,
            opset=outcome.opset,
            export_reused=outcome.export_reused,
            why_not_reusable=outcome.why_not_reusable,
            seed=self.seed,
            name=self.row.name,
            notes=tuple(dict.fromkeys(outcome.notes)),
            warnings=tuple(dict.fromkeys(outcome.warnings)),
            unchecked=outcome.stars,
            goals=outcome.settled_goals,
            outputs=outcome.outputs,
            transform=outcome.transform or self.row.transform,
            metrics=outcome.metrics,
            seconds={stage: round(spent, 4) for stage, spent in outcome.seconds.items()},
            latency=outcome.latency,
            interface=interface,
            placement=outcome.placement,
            options=outcome.options,
        )


def _covers(gap: Gap, fault: Fault, outcome: Outcome) -> bool:
    """The fault itself, or the same one as it showed on a case nearer to the example."""
    origin, own = outcome.origins.get(fault.probe), Failure.of(fault)
    return gap.covers(fault) or any(
        gap.covers(known) and known.probe and own.is_like(Failure.of(known))
        for known in outcome.faults
        if origin and origin.may_repeat(outcome.origins.get(known.probe))
    )


def _is_disproved(gap: Gap, outcome: Outcome) -> bool:
    """For a gap that did not occur: whether no other fault can have kept it from showing."""
    stage = gap.stage or Stage.COMPARE
    # Each probe runs and is compared by itself. Any other stage stops at its first error.
    return all(
        fault.stage.order > stage.order
        or (fault.stage is stage and stage.order >= Stage.RUN.order and not fault.cause.is_fatal)
        for fault in outcome.faults
    )


def _label(gap: Gap) -> str:
    return f"the gap '{gap.reason}'" + (f" at {gap.stage}" if gap.stage else "")

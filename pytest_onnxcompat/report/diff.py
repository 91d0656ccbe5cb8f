"""What changed between two reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum

from ..core.changes import Change, interface_changes
from ..core.result import Cell, Interface, Latency, Stage, Status, largest_error
from ..core.text import one_line, plural
from ..verdict.baseline import (
    Failure,
    changed_metrics,
    grown_error,
    limited_metrics,
    package_versions,
    version_changes,
    was_built,
    worsening,
)
from .matrix import cell_text, column_key, in_order, status_word

_BELOW = "\0"  # in an entry, starts a line of its own. A line break may be part of a name


class Section(StrEnum):
    """The headings of a diff, in the order shown."""

    REGRESSIONS = "regressions"
    FIXES = "fixes"
    UNCHECKED = "no longer checked"
    UNTIMED = "times not compared"
    OTHER = "other changes"
    VERSIONS = "versions"


def diff(
    old: Sequence[Cell], new: Sequence[Cell], max_slowdown: float | None = None
) -> dict[Section, list[str]]:
    found: dict[Section, list[str]] = {section: [] for section in Section}
    versions: set[str] = set()
    # A row's graph is the same for a backend that only the new report has.
    of_rows = {c.model: c.interface for c in old if c.interface and not c.interface.only_for}
    for place, before, after in _pairs(old, new):
        changes = _interface_changes(before, after, of_rows)
        section = _section(before, after) or (Section.OTHER if changes else None)
        if section := Section.REGRESSIONS if any(c.breaks for c in changes) else section:
            change = " -> ".join(cell_text(cell) if cell else "absent" for cell in (before, after))
            line = f"{place}: {change}"
            failures = ", ".join(sorted(map(str, _failures(after) - _failures(before))))
            details = f"   [{failures}]" if failures and before and before.faults else ""
            found[section].append(line + details + "".join(f"{_BELOW}{c}" for c in changes))
        if before and after:
            versions |= version_changes(_versions(before), _versions(after))
            # A cell counts as one regression at most, so its time matters only if all else holds.
            if max_slowdown and section is not Section.REGRESSIONS:
                for kind, text in _time_changes(before, after, max_slowdown):
                    found[kind].append(text)
    untimed = Counter(found[Section.UNTIMED])
    found[Section.UNTIMED] = [f"{plural(n, 'cell')}: {reason}" for reason, n in untimed.items()]
    found[Section.VERSIONS] = sorted(versions)
    return found


def diff_lines(found: Mapping[Section, Sequence[str]]) -> Iterator[str]:
    for heading, entries in found.items():
        if entries:
            yield f"{heading}:"
        for entry in entries:
            first, *details = entry.split(_BELOW)
            yield from (f"  {one_line(first)}", *(f"    {one_line(line)}" for line in details))
    regressions, fixes = len(found[Section.REGRESSIONS]), len(found[Section.FIXES])
    yield f"{plural(regressions, 'regression')}, {fixes} fixed"


def _section(before: Cell | None, after: Cell | None) -> Section | None:
    if after is None or after.status is Status.SKIP:
        return Section.UNCHECKED if before and before.status is not Status.SKIP else None
    if before is None or before.status is Status.SKIP:
        return Section.REGRESSIONS if after.status is Status.FAIL else Section.OTHER
    if after.faults:
        runs_at_last = before.status is Status.BUILT and after.stage in (Stage.RUN, Stage.COMPARE)
        if runs_at_last and after.status is Status.GAP:
            return Section.OTHER
        old, new = _failures(before), _failures(after)
        is_earlier = before.stage and after.stage and after.stage.order < before.stage.order
        turned_red = after.status is Status.FAIL and (new - old or before.status is Status.GAP)
        # What worked and no longer does is a regression, even with a new marker to excuse it.
        is_worse = is_earlier or worsening(old, new) or _has_spread(before, after)
        if not before.faults or turned_red or is_worse:
            return Section.REGRESSIONS
        has_changed = (before.status, old) != (after.status, new) or _changed_metrics(before, after)
        return Section.OTHER if has_changed else None
    if after.status is Status.BUILT and was_built(before):
        return None if before.cannot_run and not before.faults else Section.UNCHECKED
    if before.faults:
        return Section.FIXES
    if after.is_starred and not before.is_starred:
        return Section.UNCHECKED
    has_grown = grown_error(*(largest_error(cell, near_example=True) for cell in (before, after)))
    has_moved = has_grown or _changed_metrics(before, after)
    return Section.OTHER if status_word(before) != status_word(after) or has_moved else None


def _has_spread(before: Cell, after: Cell) -> bool:
    """Whether an output is wrong on a probe on which it was clearly right."""
    exact = (r for r in before.outputs if r.share_of_limit is not None and r.share_of_limit < 0.1)
    right = {(r.name, r.probe) for r in exact} - {(f.output, f.probe) for f in before.faults}
    return any((fault.output, fault.probe) in right for fault in after.faults)


def _changed_metrics(before: Cell, after: Cell) -> Mapping[str, str]:
    return changed_metrics(limited_metrics(before), limited_metrics(after))


def _interface_changes(
    before: Cell | None, after: Cell | None, of_rows: Mapping[str, Interface]
) -> list[Change]:
    if after is None or after.interface is None:
        return []
    if (
        before
        and before.stage is Stage.VALIDATE
        and before.faults[0].is_excusable
        and not after.faults
    ):
        return []  # an invalid graph was mended
    old = (before.interface if before else None) or of_rows.get(after.model)
    return interface_changes(old, after.interface) if old else []


def _time_changes(before: Cell, after: Cell, limit: float) -> Iterator[tuple[Section, str]]:
    old, new = before.latency, after.latency
    if not (old and new):
        if old or new:
            yield Section.UNTIMED, f"not timed in the {'new' if old else 'old'} report"
    elif _machine(before) != _machine(after):
        yield Section.UNTIMED, f"another machine ({_machine(before)} -> {_machine(after)})"
    elif new.median > limit * old.median > 0:
        times = " -> ".join(f"{latency.median * 1000:.4g} ms" for latency in (old, new))
        line = f"{after.model} on {after.backend}: {new.median / old.median:.2f}x slower ({times})"
        if new.median - _noise(new) > limit * (old.median + _noise(old)):
            yield Section.REGRESSIONS, line
        else:
            yield Section.OTHER, f"{line}, but the noise could account for that"


def _machine(cell: Cell) -> str:
    """The host and the GPU. The driver is left out, since an upgrade of it is worth comparing."""
    gpu = (cell.environment.gpu or "").partition(" (SM ")[0]
    host = cell.latency.machine if cell.latency else None
    return ", ".join(filter(None, [host, gpu])) or "unknown"


def _noise(latency: Latency) -> float:
    """The timing noise, capped at half the median so that it cannot hide a large slowdown."""
    noise = latency.p95 - latency.median if latency.noise is None else latency.noise
    return min(max(noise, 0), latency.median / 2)


def _pairs(
    old: Sequence[Cell], new: Sequence[Cell]
) -> Iterator[tuple[str, Cell | None, Cell | None]]:
    """Pair old cells with new ones. Of a backend's several columns, the closest in version pair."""
    sides: dict[tuple[str, str], tuple[list[Cell], list[Cell]]] = {}
    for side, cells in ((1, new), (0, old)):
        for cell in in_order(cells):
            sides.setdefault((cell.model, cell.backend), ([], []))[side].append(cell)
    for (model, backend), (earlier, later) in sides.items():
        place, left = f"{model} on {backend}", list(earlier)
        for cell in later:
            same_column = [c for c in earlier if column_key(c) == column_key(cell)]
            same_runtime = [c for c in earlier if c.runtime == cell.runtime]
            same_version = [c for c in same_runtime if c.runtime_version == cell.runtime_version]
            # After an upgrade, the partner is an old version that the new report no longer has.
            versions = {c.runtime_version for c in later}
            replaced = [c for c in same_runtime if c.runtime_version not in versions]
            choices = same_column or same_version or replaced or same_runtime or earlier
            partner = choices[-1] if choices else None
            left = [c for c in left if c is not partner]
            yield place, partner, cell
        yield from ((place, cell, None) for cell in left)


def _failures(cell: Cell | None) -> set[Failure]:
    return set(map(Failure.of, cell.faults)) if cell else set()


def _versions(cell: Cell) -> dict[str, str]:
    return {"python": cell.environment.python, **package_versions(cell)}

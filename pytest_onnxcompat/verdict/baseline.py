"""The baseline file: a committed matrix that later runs are compared with."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from ..core.changes import without_axis_names
from ..core.files import BadFile, read_json, write_atomically
from ..core.result import (
    EXAMPLE,
    EXPORTERS,
    UNCHECKED,
    Cause,
    Cell,
    Fault,
    Interface,
    Stage,
    Status,
    Symptom,
    largest_error,
)
from ..core.row import Row
from ..core.text import natural_order
from .stars import gist

FORMAT = 2
GROWTH = 10  # an error that grows by this factor is worth a warning, and fails a strict run
# Smaller errors vary with the order of additions, so they are all recorded as this value.
_ROUNDING = 1e-6
Key = tuple[str, str, str]  # row, backend, runtime distribution
GraphKey = tuple[str, str | None]  # row, and the backend if the graph is only for that one


@dataclass(frozen=True)
class Failure:
    """What must stay the same for a failure to be the recorded one."""

    stage: Stage
    cause: Cause
    probe: str | None = None
    output: str | None = None
    operator: str | None = None
    about: str | None = None
    star: str | None = None  # which one, in a strict run
    # How bad a mismatch is. Format 1 has neither field, and so excuses a mismatch of any size.
    kind: str | None = field(default=None, compare=False)
    size: float | None = field(default=None, compare=False)
    batches: int | None = field(default=None, compare=False)  # or steps, of which `probe` is first

    @staticmethod
    def of(fault: Fault) -> Failure:
        # The step at which a drift passes the limit differs from one processor to the next.
        probe, about = (None, "drift") if fault.is_drift else (fault.probe, fault.about)
        failure = Failure(fault.stage, fault.cause, probe, fault.output, fault.operator, about)
        if probe and (fault.repeats or probe.startswith(("data[", "step=", EXAMPLE))):
            failure = replace(failure, batches=1 + fault.repeats)
        if about == UNCHECKED:
            return replace(failure, star=gist(fault.message))
        if fault.cause is not Cause.MISMATCH or not (fault.symptom or fault.size):
            return failure
        symptom = None if fault.symptom is Symptom.TIES else fault.symptom  # a cause, not a kind
        return replace(failure, kind=str(symptom or "values"), size=fault.size)

    def worsening(self, now: Failure) -> str | None:
        if self.kind and now.kind and self.kind != now.kind:
            return f"its kind changed from {self.kind} to {now.kind}"
        if grown_error(self.size, now.size):
            return f"its error grew from {self.size:.0e} to {now.size:.0e}"
        if grown_error(self.batches, now.batches):
            return f"it has spread from {self.batches} to {now.batches} calls"
        return None

    def is_like(self, other: Failure) -> bool:
        """Whether it is the same failure, though perhaps on another probe."""
        return replace(self, probe=None, about=None) == replace(other, probe=None, about=None)

    def __str__(self) -> str:
        output, probe = self.output and f"'{self.output}'", self.probe and f"on {self.probe}"
        details = [self.operator, self.star or self.about, output, probe]
        return " ".join(filter(None, [f"{self.cause} at {self.stage}", *details]))


@dataclass(frozen=True)
class Entry:
    model: str
    backend: str
    runtime: str
    status: Status
    stage: Stage | None = None  # of a failure that a marker covers
    error: float | None = None  # the largest scaled error of a pass, to one digit
    failures: tuple[Failure, ...] = ()
    transform: str | None = None
    metrics: Mapping[str, float] | None = None  # only the metrics that have a limit
    exporter: str | None = None  # only one of the user's own, and only where it is part of `model`
    seed: int | None = None  # beside metrics, which another seed may move by more than 1%
    placement: Mapping[str, int] | None = None

    @property
    def row(self) -> Row:
        return Row.from_key(self.model, transform=self.transform, exporter=self.exporter)

    @property
    def key(self) -> Key:
        return self.model, self.backend, self.runtime

    @property
    def stages(self) -> set[Stage | None]:
        """Those at which it fails."""
        return {self.stage, *(failure.stage for failure in self.failures)}


@dataclass(frozen=True)
class _StoredInterface:
    model: str
    interface: Interface


@dataclass(frozen=True)
class Baseline:
    entries: Mapping[Key, Entry] = field(default_factory=dict)
    # The package versions that each runtime's entries were last recorded with. A pinned column has
    # its own, under a key such as "onnxruntime (ort==1.20.*)".
    versions: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    interfaces: Mapping[GraphKey, Interface] = field(default_factory=dict)

    @cached_property
    def checked_cells(self) -> set[tuple[str, str]]:
        """Each (row, backend) with an entry. `test::name` also counts as an entry for `test`."""
        return {
            (row, backend)
            for model, backend, _ in self.entries
            for row in (model, model.rpartition("::")[0])
        }

    def entry_for(self, cell: Cell) -> Entry | None:
        return self.entries.get((cell.model, cell.backend, cell.runtime or ""))

    def interface_for(self, cell: Cell) -> Interface | None:
        """A test may have begun to ask for its backend since, or have ceased to."""
        keys = (cell.model, cell.backend), (cell.model, None)
        return next(filter(None, map(self.interfaces.get, keys)), None)

    def changed_versions(self, cells: Iterable[Cell]) -> list[str]:
        changes = {change for cell in cells for change in self.changes_for(cell)}
        return [f"{name} {before} -> {now}" for name, before, now in sorted(changes)]

    def changes_for(self, cell: Cell) -> list[tuple[str, str, str]]:
        """Each package that was recorded with another version, with that and the present one."""
        return [
            (name, before, now)
            for key, packages in _versions([cell]).items()
            for name, now in packages.items()
            if (before := self.versions.get(key, {}).get(name, now)) != now
        ]

    def updated(self, cells: Collection[Cell], gone: Collection[Key] = ()) -> Baseline:
        """A copy with these cells' results. Other entries stay, except those that are `gone`."""
        entries = {key: entry for key, entry in self.entries.items() if key not in gone}
        judged = []
        for cell in cells:
            if entry := _entry(cell, self.entry_for(cell)):
                entries[entry.key] = entry
                judged.append(cell)
        versions = {**self.versions, **_versions(judged)}
        in_use = {
            key for e in entries.values() for key in (e.runtime, f"{e.runtime} ({e.backend})")
        }
        versions = {name: versions[name] for name in versions if name in in_use}
        return Baseline(entries, versions, self._updated_interfaces(cells, entries))

    def _updated_interfaces(
        self, cells: Iterable[Cell], entries: Collection[Key]
    ) -> dict[GraphKey, Interface]:
        seen = {
            (cell.model, cell.interface.only_for): without_axis_names(cell.interface)
            for cell in cells
            if cell.interface and cell.runtime
        }
        # What a row has for all of its backends takes the place of what it had for each.
        kept = {key: old for key, old in self.interfaces.items() if (key[0], None) not in seen}
        in_use = {(model, scope) for model, backend, _ in entries for scope in (backend, None)}
        return {key: interface for key, interface in (kept | seen).items() if key in in_use}


def worsening(before: Iterable[Failure], now: Iterable[Failure]) -> str | None:
    """How the first failure that both sides have became worse, if any did."""
    current = {failure: failure for failure in now}
    return next(
        filter(None, (old.worsening(current[old]) for old in before if old in current)), None
    )


def grown_error(before: float | None, now: float | None) -> bool:
    return before is not None and now is not None and now >= GROWTH * max(before, _ROUNDING)


def has_run(entry: Entry) -> bool:
    return entry.status in (Status.PASS, Status.RAN) or bool(
        entry.stages & {Stage.RUN, Stage.COMPARE}
    )


def read_baseline(path: Path) -> Baseline:
    return parse_baseline(read_json(path, "baseline", FORMAT), path)


def parse_baseline(document: Mapping[str, Any], path: Path) -> Baseline:
    try:
        if not isinstance(document.get("entries"), list):
            guess = ", and looks like a report" if "cells" in document else ""
            raise ValueError(f"it has no list of 'entries'{guess}")
        entries: dict[Key, Entry] = {}
        for number, plain in enumerate(document["entries"], 1):
            try:
                entry = msgspec.convert(plain, Entry)
            except ValueError as error:
                raise ValueError(f"entry {number}: {error}") from None
            if entries.setdefault(entry.key, entry) != entry:
                raise ValueError(f"it has two entries for {entry.model} on {entry.backend}")
        head = msgspec.convert({**document, "entries": {}, "interfaces": {}}, Baseline)
        return replace(
            head, entries=entries, interfaces=_interfaces(document.get("interfaces", []))
        )
    except ValueError as error:
        raise BadFile(f"{path} is not a valid baseline: {error}") from None


def _interfaces(plain: object) -> dict[GraphKey, Interface]:
    found: dict[GraphKey, Interface] = {}
    try:
        listed = msgspec.convert(plain, list[_StoredInterface])
    except ValueError as error:
        raise ValueError(f"interfaces: {error}") from None
    for each in listed:
        if (
            found.setdefault((each.model, each.interface.only_for), each.interface)
            != each.interface
        ):
            raise ValueError(f"it has two interfaces for {each.model}")
    return found


def write_baseline(path: Path, baseline: Baseline) -> None:
    write_atomically(path, baseline_text(baseline))


def baseline_text(baseline: Baseline) -> str:
    """One line for each entry, so that git shows and merges changes cell by cell."""
    entries = sorted(baseline.entries.values(), key=lambda e: (natural_order(e.model), e.key))
    versions = [
        f"  {json.dumps(runtime)}: {json.dumps(packages, sort_keys=True)}"
        for runtime, packages in sorted(baseline.versions.items())
    ]
    lines = [f"  {as_written(entry)}" for entry in entries]
    head = ["{", f' "format": {FORMAT},', ' "versions": {', ",\n".join(versions), " },"]
    keys = sorted(baseline.interfaces, key=lambda key: (natural_order(key[0]), key[1] or ""))
    stored = (_StoredInterface(key[0], baseline.interfaces[key]) for key in keys)
    interfaces = [f"  {as_written(each)}" for each in stored]
    tail = [" ],", ' "interfaces": [', ",\n".join(interfaces)] if interfaces else []
    return "\n".join([*head, ' "entries": [', ",\n".join(lines), *tail, " ]", "}", ""])


def as_written(entry: Entry | _StoredInterface | None) -> str:
    """This shows a change that `==` does not, as two failures are equal whatever their figures."""
    return json.dumps(_without_blanks(msgspec.to_builtins(entry)))


def _entry(cell: Cell, before: Entry | None) -> Entry | None:
    """The entry to record, or None to keep the old one, as for a skip or a run without a GPU."""
    # An update excuses the conversion's failures. So a red cell is due to its marker, its test or
    # the installation, none of which belongs in a baseline.
    if not cell.runtime or cell.status is Status.SKIP or cell.status.is_red:
        return None
    entry = Entry(cell.model, cell.backend, cell.runtime, cell.status, transform=cell.transform)
    if (exporter := Row.of(cell).exporter) not in EXPORTERS:
        entry = replace(entry, exporter=exporter)
    if metrics := _stable_metrics(cell, before):
        entry = replace(entry, metrics=metrics, seed=cell.seed or None)
    # Where a metric decides, as for int8, the error of single elements is large and meaningless.
    elif all(fault.about == UNCHECKED for fault in cell.faults):
        error = largest_error(cell, near_example=True)
        entry = replace(entry, error=_stable(error, before.error if before else None))
    entry = replace(entry, placement=dict(sorted(cell.placement.items())) or None)
    if cell.cannot_run and before and has_run(before) and was_built(cell):
        return None
    if cell.faults:
        # A failure that a marker covers is listed, but not excused should the marker be removed.
        known = {failure: failure for failure in (before.failures if before else ())}
        failures = {
            _with_stable_figures(failure, known.get(failure))
            for failure in (Failure.of(fault) for fault in cell.faults if not fault.has_marker)
        }
        status = Status.FAIL if failures else Status.GAP
        stage = None if failures else cell.stage
        return replace(entry, status=status, stage=stage, failures=tuple(sorted(failures, key=str)))
    return entry


def limited_metrics(cell: Cell) -> dict[str, float]:
    return {f"{m.name} of {m.output}": m.value for m in cell.metrics if m.limit is not None}


def changed_metrics(before: Mapping[str, float], now: Mapping[str, float]) -> dict[str, str]:
    """A phrase for each metric that changed by more than 1%, and by more than rounding."""
    return {
        name: f"{name} went from {before[name]:.4g} to {value:.4g}"
        for name, value in now.items()
        if name in before
        and not math.isclose(before[name], value, rel_tol=0.01, abs_tol=GROWTH * _ROUNDING)
    }


def _stable_metrics(cell: Cell, before: Entry | None) -> dict[str, float]:
    old, now = (before.metrics if before else None) or {}, limited_metrics(cell)
    kept = {name: old[name] for name in old.keys() & now.keys() - changed_metrics(old, now).keys()}
    return {name: kept.get(name, float(f"{value:.4g}")) for name, value in now.items()}


def _with_stable_figures(now: Failure, before: Failure | None) -> Failure:
    old, new = before.batches if before else None, now.batches
    is_alike = old and new and not (grown_error(old, new) or grown_error(new, old))
    size = _stable(now.size, before.size if before else None)
    return replace(now, size=size, batches=old if is_alike else new)


def _stable(error: float | None, before: float | None) -> float | None:
    """Keep the recorded error unless it changed tenfold, so that rounding causes no diff in git."""
    if error is None:
        return None
    error = float(f"{max(error, _ROUNDING):.0e}")
    return before if before and abs(math.log(error / before)) < math.log(GROWTH) - 1e-9 else error


def was_built(cell: Cell) -> bool:
    """For a cell that was not skipped: whether nothing failed before the engine was to run."""
    return cell.stage in (None, Stage.RUN, Stage.COMPARE)


def package_versions(cell: Cell) -> dict[str, str]:
    runtime = {cell.runtime: cell.runtime_version} if cell.runtime and cell.runtime_version else {}
    return {**cell.environment.packages, **runtime}


def version_changes(before: Mapping[str, str], now: Mapping[str, str]) -> set[str]:
    return {f"{name} {before[name]} -> {v}" for name, v in now.items() if before.get(name, v) != v}


def _versions(cells: Iterable[Cell]) -> dict[str, dict[str, str]]:
    # Without the "+cpu" or "+cu128", or two machines would keep rewriting each other's version.
    return {
        f"{cell.runtime} ({cell.backend})" if cell.environment.is_pinned else cell.runtime: {
            name: version.partition("+")[0] for name, version in package_versions(cell).items()
        }
        for cell in cells
        if cell.runtime
    }


def _without_blanks(plain: Any) -> Any:
    if isinstance(plain, dict):
        return {
            key: _without_blanks(value)
            for key, value in plain.items()
            if value not in (None, (), {}) or key in ("inputs", "opsets", "dtype", "shape")
        }
    return list(map(_without_blanks, plain)) if isinstance(plain, tuple) else plain

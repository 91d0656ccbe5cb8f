"""The baseline file over a run: loading it, finding stale entries, and rewriting it."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from ..core.files import BadFile, locked
from ..core.result import Cell, Status
from ..core.row import Row
from ..core.text import plural, printable
from .baseline import (
    Baseline,
    GraphKey,
    Key,
    as_written,
    baseline_text,
    has_run,
    read_baseline,
    write_baseline,
)

_LISTED = 10
_OTHER_VARIANT = (
    "not guarded, since the baseline has it only with other exporters, opsets or transforms"
)


def load(path: Path | None, is_updating: bool, update_flag: str) -> Baseline:
    """The file may be missing only if this run is going to write it."""
    if path and path.exists():
        return read_baseline(path)
    if path and not is_updating:
        raise BadFile(f"there is no baseline {path}: create it with {update_flag}")
    return Baseline()


def check_not_overwritten(path: Path | None, reports: Iterable[Path | None]) -> None:
    for report in reports:
        if path and report and report.resolve() == path.resolve():
            raise BadFile(f"{report} is the baseline, and a report would overwrite it")


def absent(baseline: Baseline, cells: Sequence[Cell], finished: Collection[str]) -> list[Key]:
    """The entries without a row in this run. `finished` are the tests that got to their end."""
    rows = list(map(Row.of, cells))
    present = {row.plain_key for row in rows}
    # A test that did not get to its end may have more checks than it has shown.
    beginnings = tuple(
        # pytest gives the id NOTSET to a test whose list of parameters is empty here.
        f"{test.partition('[')[0]}[" if "NOTSET" in test else f"{test}::"
        for test in {row.test for row in rows if row.test not in finished}
    )
    return [
        key
        for key, entry in baseline.entries.items()
        if (row := entry.row.plain_key) not in present and not f"{row}::".startswith(beginnings)
    ]


def conclude(
    baseline: Baseline,
    cells: Sequence[Cell],
    gone: Collection[Key],
    rewrite: Path | None,
    update_flag: str,
    without_file: Collection[Key] = (),
) -> Iterator[str]:
    """Yields the lines to show below the matrix, and updates the file `rewrite` if there is one."""
    if changes := baseline.changed_versions(cells):
        yield f"changed since the baseline: {', '.join(changes)}"
    if rewrite:
        yield from update(rewrite, baseline, cells, gone, without_file)
    else:
        yield from _listing("in the baseline, but its test is gone", gone)
        yield from _listing(_OTHER_VARIANT, _in_other_variants(baseline, cells))
        known = [cell for cell in cells if cell.interface and baseline.entry_for(cell)]
        if rows := {cell.model for cell in known if not baseline.interface_for(cell)}:
            which = f" for {plural(len(rows), 'row')}" if baseline.interfaces else ""
            yield f"the baseline holds no interfaces yet{which}: record them with {update_flag}"


def bisections(
    baseline: Baseline, cells: Sequence[Cell], command: Sequence[str], but_for: Collection[str] = ()
) -> Iterator[str]:
    """For a red run of this command: how to bisect each package that has changed."""
    suspects: set[tuple[str, str, str]] = set()
    for cell in cells:
        if cell.status.is_red and all(fault.is_about_model for fault in cell.faults):
            # A pinned runtime stays as it is under a bisection, so that would find nothing.
            fixed = {"pytest-onnxcompat", *but_for, cell.environment.is_pinned and cell.runtime}
            suspects |= {change for change in baseline.changes_for(cell) if change[0] not in fixed}
    if suspects:
        yield "to find the release that changed the result:"
    for suspect in sorted(suspects):
        yield printable(f"  {shlex.join(['onnxcompat', 'bisect', *suspect, '--', *command])}")


def update(
    path: Path,
    baseline: Baseline,
    cells: Sequence[Cell],
    gone: Collection[Key],
    without_file: Collection[Key] = (),
) -> Iterator[str]:
    """Rewrite the file, and yield lines that say how. `baseline` is its content at the start."""
    # A row may exist only on machines with a GPU, or for backends that were not selected.
    judged = {(cell.backend, cell.runtime) for cell in cells}
    build_only = {cell.backend for cell in cells if cell.cannot_run}
    elsewhere = {key[0] for key in gone if key[1] in build_only and has_run(baseline.entries[key])}
    removed = [k for k in gone if (k[1:] in judged and k[0] not in elsewhere) or k in without_file]
    yield from _listing(
        "not in this run, but kept for other machines", sorted({*gone} - {*removed})
    )
    # Read again, in case a run on another backend has updated it meanwhile.
    with locked(path):
        before = read_baseline(path) if path.exists() else Baseline()
        after = before.updated(cells, removed)
        if baseline_text(after) != baseline_text(before) or not path.exists():
            write_baseline(path, after)
    changed = sum(
        as_written(before.entries.get(k)) != as_written(e) for k, e in after.entries.items()
    )
    failures = sum(entry.status is Status.FAIL for entry in after.entries.values())
    altered = [
        key for key, new in after.interfaces.items() if before.interfaces.get(key, new) != new
    ]
    yield from _listing("its new interface is now in the baseline", altered)
    yield from _listing("removed from the baseline, since its test is gone", removed)
    yield (
        f"baseline {path.name}: {changed} of {plural(len(after.entries), 'cell')} "
        f"changed, {plural(failures, 'failure')} recorded"
    )


def _in_other_variants(baseline: Baseline, cells: Sequence[Cell]) -> list[GraphKey]:
    """The rows that an option such as `--onnx-exporters` has given a key without an entry."""
    rows = [entry.row for entry in baseline.entries.values()]
    keys, plain_keys = {key[0] for key in baseline.entries}, {row.plain_key for row in rows}
    checked = (cell for cell in cells if cell.interface and cell.model not in keys)
    return [(cell.model, None) for cell in checked if Row.of(cell).plain_key in plain_keys]


def _listing(what: str, keys: Collection[Key | GraphKey]) -> Iterator[str]:
    models = list(dict.fromkeys(key[0] for key in keys))
    yield from (f"{what}: {model}" for model in models[:_LISTED])
    if len(models) > _LISTED:
        yield f"and {len(models) - _LISTED} more"

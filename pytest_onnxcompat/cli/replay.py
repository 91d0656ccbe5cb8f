"""`replay`: what pytest has recorded, on this machine's backends and without torch."""

from __future__ import annotations

import contextlib
import queue
import shutil
import sys
import tempfile
import threading
from argparse import Namespace
from collections import defaultdict
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..backends.gpu import NoGpu, visible_gpus
from ..cache.disk import EngineCache
from ..core.environment import EXPORTING
from ..core.files import check_writable, write_atomically
from ..core.machine import machine_share
from ..core.progress import got_to, show_progress, ticking
from ..core.result import Cell
from ..core.text import natural_order, one_line, plural
from ..pipeline.plan import Variant
from ..pipeline.resources import Resources
from ..recordings.reading import OpenRow, StoredRow, find_rows, open_row
from ..replay.items import Keep, Replayed, replay_test
from ..replay.without_code import Metrics
from ..report.formats import append_step_summary, clear_report_paths
from ..report.junit import to_junit
from ..report.merge import gathered, has_no_backend
from ..report.terminal import wrapped
from ..saving.run import SavingRun, Tested
from ..verdict import upkeep
from ..verdict.baseline import Baseline, Key
from . import BadInput
from .running import load_metric, publish, read_settings
from .selection import known_backends, report_unmet


def replay(options: Namespace) -> int:
    known = known_backends(options.backends_from)
    settings = read_settings(options, known)._replace(
        baseline=options.baseline, updates_baseline=options.baseline_update, save=options.save
    )
    metrics = {text.rpartition(":")[2]: load_metric(text) for text in options.metric}
    baseline = _baseline(options)
    clear_report_paths(options.report)
    if options.junitxml:
        check_writable(options.junitxml)
        options.junitxml.unlink(missing_ok=True)
    rows, whole_files = _recorded_rows(options.folders)
    tests = _selected_tests(rows, options.k, options.shard)
    with _published_if_interrupted(options) as keep, contextlib.ExitStack() as cleanup:
        cleanup.enter_context(ticking("replay"))
        if saving := options.save and SavingRun(options.save):
            cleanup.callback(saving.close)
            chosen = [row.manifest for test in tests for row in test]
            left_out = {row.manifest.row.key for row in rows} - {m.row.key for m in chosen}
            saving.begin({manifest.item.key for manifest in chosen}, left_out)
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="onnxcompat-")))
        cache = EngineCache(options.cache.absolute()) if options.cache else None
        count = min(_worker_count(options.workers), len(tests))
        slots = []  # each runs one test at a time, in backend processes that see one GPU
        for index in range(count):
            if count > 1:  # a pool's processes get the share that is in force when it is made
                cleanup.enter_context(machine_share(index, count))
            slots.append(Resources(settings, known, baseline, cache))
            cleanup.callback(slots[-1].close)
            slots[-1].pool.launch(show_progress)  # they start while the files are verified
        opened = [
            [open_row(row, scratch / str(number) / str(n)) for n, row in enumerate(test)]
            for number, test in enumerate(tests)
        ]
        items = list[Replayed]()
        replayed = _replayed(opened, slots, metrics, keep)
        cleanup.callback(replayed.close)
        for number, of_test in enumerate(replayed, 1):
            items += of_test
            got_to(f"{number} of {plural(len(tests), 'test')} done")
        if saving:
            saving.finish(gathered(c for item in items for c in item.cells), _tested(items, rows))
    cells, remarks = _publish(items, options)
    is_whole = not options.k and not options.shard
    remarks += [] if tests else ["this shard has no tests"]
    gone = _gone(baseline, cells, rows, whole_files if is_whole else ())
    rewrite = options.baseline if options.baseline_update else None
    remarks += upkeep.conclude(baseline, cells, gone, rewrite, "--baseline-update")
    remarks += saving.lines if saving else []
    for remark in remarks:
        print(*wrapped(remark, shutil.get_terminal_size().columns), sep="\n")
    command = ["onnxcompat", *options.arguments]
    # The graphs are recorded, so no other release of the exporter's packages could change them.
    for line in () if rewrite else upkeep.bisections(baseline, cells, command, but_for=EXPORTING):
        print(line)
    unsaved = saving.errors if saving else []
    for error in unsaved:
        print(f"onnxcompat: {one_line(error)}", file=sys.stderr)
    if (tests and report_unmet(cells, settings.required)) or any(c.status.is_red for c in cells):
        return 1
    if has_no_backend(cells):
        raise BadInput(
            f"no selected backend is available, so nothing was checked: {cells[0].message}"
        )
    return 2 if unsaved else 0


def _tested(items: Iterable[Replayed], rows: Iterable[StoredRow]) -> dict[str, Tested]:
    # A test's own failure is kept with one of its rows, which -k may have left out.
    failed = {row.manifest.item.key for row in rows if row.manifest.faults}
    tested: dict[str, Tested] = defaultdict(Tested)
    for item in (item for item in items if item.cells):
        key = Variant(item.cells[0].backend).test_of(item.node_id)
        tested[key].add(item.cells, key in failed, has_ended=True)
    return tested


def _publish(
    items: Iterable[Replayed], options: Namespace, partial: str | None = None
) -> tuple[list[Cell], list[str]]:
    """Returns the cells, and the remarks to show below them."""
    by_id = {item.node_id: item.cells for item in items}
    cells = gathered(cell for own in by_id.values() for cell in own)
    if options.junitxml:
        write_atomically(options.junitxml, to_junit(by_id, partial))
    remarks = append_step_summary(cells, partial)
    publish(cells, options.report, partial, verbose=options.verbose)
    return cells, remarks


@contextlib.contextmanager
def _published_if_interrupted(options: Namespace) -> Iterator[Keep]:
    found: list[Replayed] = []  # an item's later entries replace its earlier ones
    try:
        yield found.append
    except KeyboardInterrupt:
        _publish(found, options, "the replay was interrupted")
        raise


def _recorded_rows(folders: Sequence[Path]) -> tuple[list[StoredRow], set[str]]:
    """The rows in these folders, and the test files of which every row was recorded."""
    rows: dict[object, StoredRow] = {}
    whole_files: set[str] = set()
    for folder in {folder.resolve(): folder for folder in folders}.values():
        found, index = find_rows(folder)
        whole_files.update(index.whole_files)
        for row in found:
            manifest = row.manifest
            other = rows.setdefault((manifest.item, manifest.backend, manifest.row), row)
            if other is not row:
                raise BadInput(f"{other.folder} and {row.folder} both hold {manifest.row.key}")
    if not rows:
        raise BadInput(f"{folders[0]} has no rows: the pytest run that wrote it made no check")
    return list(rows.values()), whole_files


def _selected_tests(
    rows: Sequence[StoredRow], words: Sequence[str], shard: tuple[int, int] | None
) -> list[list[StoredRow]]:
    """The rows that -k and --shard select, grouped by test."""
    tests: dict[str, list[StoredRow]] = {}
    for row in rows:
        if not words or any(word.casefold() in row.manifest.row.key.casefold() for word in words):
            tests.setdefault(row.manifest.item.test, []).append(row)
    if not tests:
        raise BadInput(f"-k: no row has {' or '.join(map(repr, words))} in its test id")
    number, count = shard or (1, 1)
    return [tests[test] for test in sorted(tests, key=natural_order)[number - 1 :: count]]


def _worker_count(text: str) -> int:
    if text == "auto":
        try:
            return len(visible_gpus())
        except NoGpu:
            return 1
    if not text.isdecimal() or not int(text):
        raise BadInput(f"--workers takes a number, or auto for one on each GPU, not {text!r}")
    return int(text)


def _replayed(
    tests: Sequence[Sequence[OpenRow]], slots: Sequence[Resources], metrics: Metrics, keep: Keep
) -> Generator[list[Replayed]]:
    if len(slots) < 2:
        yield from (replay_test(rows, slots[0], metrics, keep) for rows in tests)
        return
    free: queue.SimpleQueue[Resources] = queue.SimpleQueue()
    for slot in slots:
        free.put(slot)
    stopped = threading.Event()

    def keep_until_stopped(item: Replayed) -> None:
        if not stopped.is_set():  # a thread takes the end of its backend for a crash
            keep(item)

    def on_free_slot(rows: Sequence[OpenRow]) -> list[Replayed]:
        slot = free.get()
        try:
            return replay_test(rows, slot, metrics, keep_until_stopped)
        finally:
            free.put(slot)

    # Threads will do, since the work is done in the backends' processes.
    with ThreadPoolExecutor(len(slots)) as threads:
        try:
            yield from threads.map(on_free_slot, tests)
        # Ctrl-C reaches only this thread, and the others would finish their builds.
        except BaseException:
            stopped.set()
            threads.shutdown(wait=False, cancel_futures=True)
            for slot in slots:
                slot.pool.retire()
            raise


def _baseline(options: Namespace) -> Baseline:
    upkeep.check_not_overwritten(options.baseline, [*options.report, options.junitxml])
    if options.baseline_update:
        if options.baseline is None:
            raise BadInput("--baseline-update needs --baseline=PATH")
        check_writable(options.baseline)
    return upkeep.load(options.baseline, options.baseline_update, "--baseline-update")


def _gone(
    baseline: Baseline,
    cells: Sequence[Cell],
    rows: Sequence[StoredRow],
    whole_files: Collection[str],
) -> list[Key]:
    """The baseline's entries whose check no longer exists in a file that was recorded in full."""
    manifests = [row.manifest for row in rows]
    # A test with `onnx_backend` may make other checks on a backend that it was not recorded for.
    open_tests = {m.item.test for m in manifests if m.backend or not m.has_finished}
    finished = {manifest.item.test for manifest in manifests} - open_tests
    present = {manifest.row.plain_key for manifest in manifests}
    return [
        key
        for key in upkeep.absent(baseline, cells, finished)
        if (row := baseline.entries[key].row)
        if row.file in whole_files and row.plain_key not in present
    ]

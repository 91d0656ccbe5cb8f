"""The subcommands that read JSON reports: `merge`, `diff` and `render`."""

from __future__ import annotations

import math
import shutil
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from ..core.machine import gc_paused
from ..core.result import Cell
from ..core.text import one_line
from ..report import diff as diffing
from ..report import merge as merging
from ..report.formats import check_report_path, write_report
from ..report.json_report import Report, open_report
from ..report.terminal import terminal_lines
from . import BadInput


@gc_paused()
def merge(options: Namespace) -> int:
    reports = {str(path): open_report(path) for path in sorted(options.reports)}
    cells = merging.merge({name: report.cells for name, report in reports.items()})
    reasons = (f"in {name}, {report.partial}" for name, report in reports.items() if report.partial)
    return _write(Report(cells, "; ".join(reasons) or None), options.output)


@gc_paused()
def render(options: Namespace) -> int:
    return _write(open_report(options.report), options.output)


@gc_paused()
def diff(options: Namespace) -> int:
    limit = options.max_slowdown
    if limit is not None and not 1 <= limit < math.inf:
        raise BadInput(f"--max-slowdown takes a factor of 1 or more, such as 1.5, not {limit:g}")
    old, new = open_report(options.old), open_report(options.new)
    difference = diffing.diff(old.cells, new.cells, limit)
    for path, report in ((options.old, old), (options.new, new)):
        if report.partial:
            print(one_line(f"{path} is partial: {report.partial}"))
    print(*diffing.diff_lines(difference), sep="\n")
    if difference[diffing.Section.REGRESSIONS]:
        return 1
    if new.partial:
        raise BadInput(f"{options.new} is partial, so it cannot show that nothing has regressed")
    if limit and not any(cell.latency for cell in new.cells):
        raise BadInput(f"{options.new} has no times: make it with --onnx-benchmark or --benchmark")
    return 0


def print_matrix(cells: Sequence[Cell], partial: str | None, *, verbose: bool = False) -> None:
    width = shutil.get_terminal_size().columns
    print(*terminal_lines(cells, width, partial=partial, verbose=verbose), sep="\n")


def _write(report: Report, paths: Sequence[Path]) -> int:
    for path in paths:
        check_report_path(path)
    for path in paths:
        write_report(path, report.cells, report.partial)
    if not paths:
        print_matrix(report.cells, report.partial)
    return 0

"""The subcommands that read JSON reports: `merge`, `diff` and `render`."""

from __future__ import annotations

import math
import shutil
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from ..core.result import Cell
from ..report import diff as diffing
from ..report import merge as merging
from ..report.formats import check_report_path, write_report
from ..report.json_report import read_report
from ..report.terminal import terminal_lines
from . import BadInput


def merge(options: Namespace) -> int:
    cells = merging.merge({str(path): read_report(path) for path in options.reports})
    return _write(cells, options.output)


def render(options: Namespace) -> int:
    return _write(read_report(options.report), options.output)


def diff(options: Namespace) -> int:
    limit = options.max_slowdown
    if limit is not None and not 1 <= limit < math.inf:
        raise BadInput(f"--max-slowdown takes a factor of 1 or more, such as 1.5, not {limit:g}")
    old, new = read_report(options.old), read_report(options.new)
    difference = diffing.diff(old, new, limit)
    print(*diffing.diff_lines(difference), sep="\n")
    if difference[diffing.Section.REGRESSIONS]:
        return 1
    if limit and not any(cell.latency for cell in new):
        raise BadInput(f"{options.new} has no times: make it with --onnx-benchmark or --benchmark")
    return 0


def print_matrix(cells: Sequence[Cell], *, verbose: bool = False) -> None:
    print(*terminal_lines(cells, shutil.get_terminal_size().columns, verbose=verbose), sep="\n")


def _write(cells: Sequence[Cell], paths: Sequence[Path]) -> int:
    for path in paths:
        check_report_path(path)
    for path in paths:
        write_report(path, cells)
    if not paths:
        print_matrix(cells)
    return 0

"""What `check` and `replay` share: reading their settings, and showing their results."""

from __future__ import annotations

import runpy
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..backends.base import Backend
from ..core.result import Cell, Party
from ..core.settings import Settings, diagnose_seconds, positive_seconds
from ..core.text import describe_error
from ..report.account import accounts
from ..report.formats import reports_for_bisect, write_report
from . import BadInput
from .reports import print_matrix
from .selection import backend_names


def read_settings(options: Namespace, known: Mapping[str, Backend]) -> Settings:
    names = backend_names(options.backends, known)
    required = () if options.require is None else backend_names(options.require, known)
    try:
        timeout = positive_seconds("--timeout", options.timeout)
        seconds = diagnose_seconds("--diagnose", options.diagnose)
    except ValueError as error:
        raise BadInput(str(error)) from None
    return Settings(
        backends=tuple(dict.fromkeys(names + required)),
        required=required,
        measures_latency=options.benchmark,
        is_strict=options.strict,
        timeout=timeout,
        diagnose_seconds=seconds,
        artifacts=options.artifacts or Settings().artifacts,
        wants_artifacts=options.artifacts is not None,
        environments=options.environments,
        dashes="--",
    )


def load_metric(text: str) -> Any:
    file, _, name = text.rpartition(":")
    if not Path(file).is_file():
        raise BadInput(f"--metric takes FILE.py:FUNCTION, and there is no file {file or text!r}")
    try:
        return runpy.run_path(file)[name]
    except Exception as error:
        raise BadInput(f"--metric: {file} gives no {name}: {describe_error(error, 1)}") from None


def publish(
    cells: Sequence[Cell],
    reports: Sequence[Path],
    partial: str | None = None,
    *,
    verbose: bool = False,
) -> None:
    """The files come first, since Ctrl-C also ends a `tee` that reads the output."""
    try:
        for path in [*reports, *reports_for_bisect()]:
            write_report(path, cells, partial)
    finally:
        if failures := accounts(cells):
            print(failures, end="\n\n")
        print_matrix(cells, partial, verbose=verbose)
    for fault in (fault for cell in cells for fault in cell.faults):
        if fault.party is Party.MACHINE and not partial:  # status 1 would blame the model
            raise BadInput(fault.message.partition("\n")[0])

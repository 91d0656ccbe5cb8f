"""`reproduce.py`: a script that shows a fault without this plugin, torch or the test."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from ..backends.base import Backend
from ..backends.builtin import interpreter_for, is_pinned
from ..backends.isolation.worker import pickle_backend
from ..backends.standalone import load_source
from ..core.recording import Arrays
from ..core.result import Cell, Stage

_SAME_FAULT = 3  # the exit status of a script that is given the stage and cause to look for
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
# Everything that enters the script goes through this, so that no name or message can be code.
# The source of `load` is the exception, and has taken the same care.
TEMPLATES.filters["literal"] = ascii


def script(
    cell: Cell,
    backend: Backend,
    *,
    stem: str,
    operator: str,
    limits: Mapping[str, tuple[float, float]],
    feeds: Sequence[Arrays],
    timeout: float,
) -> str:
    is_checker = cell.stage is Stage.VALIDATE
    source = None if is_checker else load_source(backend, cell, feeds)
    is_custom = not (is_checker or source)
    return TEMPLATES.get_template("reproduce.py.jinja").render(
        cell=cell,
        source=source,
        start=(*pickle_backend(backend), list(map(str, sys.path))) if is_custom else None,
        python=interpreter_for(backend) if is_pinned(backend) and not is_checker else None,
        same_fault=_SAME_FAULT,
        stem=stem,
        operator=operator,
        limits=dict(limits),
        timeout=timeout,
    )


def reproduces(path: Path, cell: Cell, timeout: float) -> bool:
    command = [sys.executable, str(path), str(cell.stage), str(cell.cause)]
    try:
        done = subprocess.run(command, capture_output=True, input=b"", timeout=timeout)
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == _SAME_FAULT

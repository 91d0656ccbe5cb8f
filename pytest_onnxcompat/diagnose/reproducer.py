"""`reproduce.py`: a script that shows a fault without this plugin, torch or the test."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from ..backends.base import Backend
from ..backends.builtin import interpreter_for, is_pinned
from ..backends.isolation.worker import pickle_backend
from ..backends.ort import OPTIMIZATION_LEVELS, OrtBackend
from ..backends.tensorrt.backend import TrtBackend
from ..backends.tvm import TvmBackend
from ..core.recording import Arrays
from ..core.result import Cell, Stage

_SAME_FAULT = 3  # the exit status of a script that is given the stage and cause to look for
_KINDS = {OrtBackend: "ort", TvmBackend: "tvm", TrtBackend: "trt"}
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
# Everything that enters the script goes through this, so that no name or message can be code.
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
    kind = "checker" if cell.stage is Stage.VALIDATE else _KINDS.get(type(backend), "custom")
    options: dict[str, Any] = {}
    if isinstance(backend, OrtBackend):
        options = {
            "providers": [(name, own) if own else name for name, own in backend._providers],
            "environment": backend._environment,
            "uses_cuda": bool(backend._nvidia_options),
            "library_modules": backend._library_modules,
            "level": OPTIMIZATION_LEVELS[backend.optimization],
            "libraries": [str(Path(path).absolute()) for path in backend.custom_op_libraries],
        }
    elif isinstance(backend, TrtBackend):
        options = {
            "libraries": [str(Path(path).absolute()) for path in backend.plugin_libraries],
            "shapes": {
                name: [feed[name].shape for feed in feeds] for feed in feeds[:1] for name in feed
            },
        }
    if kind == "custom":
        pickled, module_files = pickle_backend(backend)
        options = {"start": (pickled, module_files, [str(entry) for entry in sys.path])}
    return TEMPLATES.get_template("reproduce.py.jinja").render(
        cell=cell,
        backend=backend,
        kind=kind,
        python=interpreter_for(backend) if is_pinned(backend) and kind != "checker" else None,
        same_fault=_SAME_FAULT,
        stem=stem,
        operator=operator,
        limits=dict(limits),
        timeout=timeout,
        **options,
    )


def reproduces(path: Path, cell: Cell, timeout: float) -> bool:
    command = [sys.executable, str(path), str(cell.stage), str(cell.cause)]
    try:
        done = subprocess.run(command, capture_output=True, input=b"", timeout=timeout)
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == _SAME_FAULT

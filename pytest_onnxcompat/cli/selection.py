"""`--backends`, `--backends-from` and `--require`, for the subcommands that run graphs."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType

from ..backends import pool
from ..backends.base import Backend
from ..backends.registry import Registry
from ..core.result import Cell
from ..core.text import describe_error, one_line
from ..report.remarks import unmet_requirements
from . import BadInput

_HOOK = "pytest_onnx_backends"


def known_backends(files: Sequence[Path]) -> dict[str, Backend]:
    registry = Registry()
    for number, file in enumerate({file.resolve(): file for file in files}.values()):
        hook = getattr(_imported(file, f"onnxcompat_backends_{number}"), _HOOK, None)
        if not callable(hook):
            raise BadInput(f"{file} defines no function {_HOOK}")
        try:
            takes_config = "config" in inspect.signature(hook).parameters
            offered = hook(config=None) if takes_config else hook()
            registry.add({} if offered is None else offered, str(file))
        except (Exception, SystemExit) as error:
            raise BadInput(f"{_HOOK} in {file}: {describe_error(error, lines=1)}") from None
    return registry.backends


def report_unmet(cells: Sequence[Cell], required: Sequence[str]) -> bool:
    """Print an error for each required backend that compared nothing, and say if there was one."""
    problems = list(unmet_requirements(cells, required))
    for problem in problems:
        print(f"ERROR: {one_line(problem)}")
    return bool(problems)


def backend_names(text: str, known: Mapping[str, Backend]) -> tuple[str, ...]:
    try:
        return pool.backend_names(text, known)
    except ValueError as error:
        raise BadInput(str(error)) from None


def _imported(file: Path, name: str) -> ModuleType:
    """Import the file under `name`. Its own, such as openvino.py, might hide a runtime."""
    spec = importlib.util.spec_from_file_location(name, file.resolve())
    if not file.is_file() or spec is None or spec.loader is None:
        raise BadInput(f"--backends-from: {file} is not a Python file")
    # As a conftest can, it may import the files beside it. Installed packages come first.
    sys.path.append(str(file.resolve().parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise BadInput(f"{file} cannot be imported: {describe_error(error, lines=1)}") from None
    return module

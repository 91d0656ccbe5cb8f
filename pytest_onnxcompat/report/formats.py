"""Report files, in the format that their suffix names."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from ..core.files import BadFile, check_writable, write_atomically
from ..core.result import Cell
from .html import to_html
from .json_report import to_json
from .markdown import to_markdown, to_markdown_within

REPORT_FOLDER = "_ONNXCOMPAT_REPORTS"  # the variable by which `bisect` asks a run for its cells
_STEP_SUMMARY_BYTES = 1_000_000  # GitHub drops a step's whole summary beyond 1 MiB
_RENDERERS: dict[str, Callable[[Sequence[Cell], str | None], str]] = {
    ".json": to_json,
    ".md": to_markdown,
    ".html": to_html,
}


def check_report_path(path: Path) -> None:
    if path.suffix.lower() not in _RENDERERS:
        raise BadFile(f"a report's name must end in one of {', '.join(_RENDERERS)}, unlike {path}")
    check_writable(path)


def clear_report_paths(paths: Sequence[Path]) -> None:
    """Delete old reports before a run, so that none is taken for its result if it crashes."""
    for path in paths:
        check_report_path(path)
    for path in paths:
        path.resolve().unlink(missing_ok=True)


def write_report(path: Path, cells: Sequence[Cell], partial: str | None = None) -> None:
    write_atomically(path, _RENDERERS[path.suffix.lower()](cells, partial))


def reports_for_bisect() -> list[Path]:
    """Where this run is to leave its cells, if it is a step of `onnxcompat bisect`."""
    folder = os.environ.get(REPORT_FOLDER)
    return [Path(folder, f"{uuid.uuid4().hex}.json")] if folder else []


def append_step_summary(cells: Sequence[Cell], partial: str | None) -> list[str]:
    """Add the matrix to GitHub's job summary. Problems are returned, and do not fail the run."""
    if not cells or not (name := os.environ.get("GITHUB_STEP_SUMMARY")):
        return []
    try:
        with (path := Path(name)).open("ab") as file:
            room = _STEP_SUMMARY_BYTES - path.stat().st_size  # a step may run pytest twice
            if not (text := to_markdown_within(cells, room, partial)):
                return ["could not add to $GITHUB_STEP_SUMMARY: it is full"]
            file.write(f"\n### ONNX compatibility\n\n{text}".encode())
    except OSError as error:
        return [f"could not add to $GITHUB_STEP_SUMMARY: {error.strerror}"]
    return []

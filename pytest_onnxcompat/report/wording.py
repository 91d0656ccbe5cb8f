"""The sentences for what a run found. The stages decide on typed facts, and never read these."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ..core.result import Cell, Fault, OnlyRounding, OutputResult, Remedy
from ..core.row import Row
from ..core.text import plural
from .figures import metric_text

ONLY_BY_DRIFT = "only by drift"  # which the printed marker matches


def rounding_note(found: Sequence[OnlyRounding]) -> str:
    first, more = found[0], f" (and {len(found) - 1} more like it)" if found[1:] else ""
    return (
        f"on {first.probe}, '{first.output}' is over the default tolerance by rounding alone, so "
        f"it passes: against the model in float64, the backend is off by {first.backend_error:.1g} "
        f"and the model by {first.eager_error:.1g}{more}"
    )


def remedy_lines(remedy: Remedy, cell: Cell, folder: str | None) -> Iterator[str]:
    error = "" if remedy.error is None else f" ({remedy.error:.0e})" if remedy.error else " (exact)"
    error = f" ({metric_text(remedy.metric)})" if remedy.metric else error
    result = f"passes on {cell.backend}{error}"
    if remedy.is_only_built:
        result = f"only built on {cell.backend}, which cannot run here"
        result += f"; passes on onnxruntime{error}" if error else ""
    yield f"{remedy.what}: {result}"
    if remedy.price:
        yield f"price: {remedy.price}"
    for line in remedy.change.splitlines():
        if re.match(r"\w+Backend\(", line):
            yield f"{line}   # under a new name in pytest_onnx_backends{_where_hooks_are(cell)}"
        elif not re.match(r"\w+=", line):
            yield line
        elif not Row.of(cell).has_model:  # a bare file has no keywords
            yield f"use {folder}/mended.onnx" if folder else line
        else:
            yield f"{line}   # from {folder}/remedy.py" if folder and remedy.has_code else line


def _where_hooks_are(cell: Cell) -> str:
    if (row := Row.of(cell)).is_from_test:
        return ""
    return ", which needs pytest" if row.has_model else ", in a file for --backends-from"


def remedy_in_short(remedy: Remedy) -> str:
    is_brief = not remedy.has_code and len(remedy.change) <= 48 and "#" not in remedy.change
    change = remedy.change.replace("\n", " with ") if is_brief else remedy.what
    if remedy.tried_only_on:
        return f"{change} (tried only on {remedy.tried_only_on})"
    stage = remedy.fails_later_at
    return f"{change} (gets past this, and then fails at stage {stage})" if stage else change


def with_repeats(fault: Fault) -> Fault:
    line = f"and on {plural(fault.repeats, 'later call')}"
    return fault.with_line(line) if fault.repeats else fault


def wrong_by_itself(fault: Fault) -> Fault:
    return fault.with_line("this step is wrong by itself, even from eager torch's state")


def wrong_by_drift(fault: Fault, alone: Sequence[OutputResult]) -> Fault:
    """`alone` are the step's results when it starts from eager torch's state."""
    why = f"{ONLY_BY_DRIFT}: from eager torch's state, this step is right"
    worst = max(alone, key=lambda result: result.max_scaled_error or 0, default=None)
    if worst and worst.max_scaled_error:
        why += f", with an error of {worst.max_scaled_error:.1g} in '{worst.name}'"
    hint = (
        "look for a small, one-sided error in how the state is updated, or a narrower type for it"
    )
    return fault.with_line(why, is_drift=True, hint=hint)

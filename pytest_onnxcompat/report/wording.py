"""The sentences for what a run found. The stages decide on typed facts, and never read these."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from enum import Enum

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


class Paste(Enum):
    """The kinds of line in a remedy's `change`, each with the way that it begins."""

    DECORATOR = "@"
    KEYWORDS = r"\w+="
    BACKEND = r"\w+Backend\("
    STATEMENT = ""


def lines_to_paste(remedy: Remedy, cell: Cell) -> Iterator[tuple[Paste, str]]:
    for line in remedy.change.splitlines():
        kind = next(kind for kind in Paste if re.match(kind.value, line))
        if kind is Paste.BACKEND:
            line += f"   # under a new name in pytest_onnx_backends{_where_hooks_are(cell)}"
        yield kind, line


def remedy_result(remedy: Remedy, cell: Cell) -> str:
    error = "" if remedy.error is None else f" ({remedy.error:.0e})" if remedy.error else " (exact)"
    error = f" ({metric_text(remedy.metric)})" if remedy.metric else error
    result = f"passes on {cell.backend}{error}"
    if remedy.is_only_built:
        result = f"only built on {cell.backend}, which cannot run here"
        result += f"; passes on onnxruntime{error}" if error else ""
    return f"{remedy.what}: {result}"


def remedy_advice(remedy: Remedy, cell: Cell, folder: str | None) -> Iterator[tuple[str, str]]:
    """With labels, for a reader who has the artifacts in that folder."""
    lines = [remedy_result(remedy, cell), *([f"price: {remedy.price}"] if remedy.price else ())]
    takes_keywords = Row.of(cell).has_model  # which the command does not
    is_imported = remedy.has_code and takes_keywords
    for kind, line in lines_to_paste(remedy, cell):
        if kind is Paste.KEYWORDS and folder and not takes_keywords:
            line = f"use {folder}/mended.onnx"
        elif kind is Paste.KEYWORDS and folder and is_imported:
            line += f"   # from {folder}/remedy.py"
        lines.append(line)
    yield "remedy", "\n".join(lines)
    if folder and remedy.code and not is_imported:
        yield "code", f"{folder}/remedy.py makes that change without this plugin"


def _where_hooks_are(cell: Cell) -> str:
    if (row := Row.of(cell)).is_from_test:
        return ""
    return ", which needs pytest" if row.has_model else ", in a file for --backends-from"


def in_vain(cell: Cell) -> list[str]:
    failed = (remedy for remedy in cell.remedies if not (remedy.works or remedy.leads_to_best))
    return list(dict.fromkeys(map(_in_short, failed)))


def _in_short(remedy: Remedy) -> str:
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


def wrong_only_once(fault: Fault) -> Fault:
    return fault.with_line(
        "the same call was right when it was repeated, so the runtime is unsteady"
    )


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

"""A red cell as a short account: what went wrong, what to try, and the marker to paste."""

from __future__ import annotations

import json
import re
import shlex
import textwrap
from collections.abc import Iterator, Sequence

from ..core.result import (
    EXAMPLE,
    UNCHECKED,
    Cause,
    Cell,
    Diagnosis,
    Fault,
    Party,
    Stage,
    Status,
    Symptom,
)
from ..core.row import Row
from ..core.text import one_line, plural, printable, some_of
from ..verdict import stars
from .wording import ONLY_BY_DRIFT, in_vain, remedy_advice

_FULL_FAULTS = 8
_HEADLINES = {
    Party.TEST: "the test's own code failed",
    Party.PLUGIN: "a bug in pytest-onnxcompat, not in the test or the model: please report it",
    Party.MACHINE: "this machine's trouble, not the model's",
}


def runtime_label(cell: Cell) -> str:
    return " ".join(filter(None, [cell.backend, cell.runtime_edition, release_beside_name(cell)]))


def release_beside_name(cell: Cell) -> str:
    """The runtime's release, unless the backend's name says it, as "ort==1.17.3" does."""
    version = release(cell.runtime_version)
    return "" if cell.backend.endswith(f"=={version}") else version


def release(version: str | None) -> str:
    """The three numbers that people know a version by."""
    found = re.match(r"\d+(\.\d+){0,2}", version or "")
    return found[0] if found else version or ""


def accounts(cells: Sequence[Cell]) -> str:
    return "\n\n".join(account(cell) for cell in cells if cell.status.is_red)


def account(cell: Cell) -> str:
    heading = one_line(f"{Row.of(cell).label} on {runtime_label(cell)}")
    if cell.status is Status.FIXED:
        return printable(f"{heading}: fixed\n{textwrap.indent(cell.message, '  ')}")
    party = cell.faults[0].party
    lines = [f"{heading}: {_HEADLINES[party] if party else f'{cell.cause} at stage {cell.stage}'}"]
    lines += [textwrap.indent(text, "  ") for text in _problems(cell.faults)]
    lines += [_labelled(label, text) for label, text in _advice(cell)]
    if Row.of(cell).is_from_test and cell.faults[0].is_excusable:
        markers = dict.fromkeys(_marker(cell, fault) for fault in cell.faults)
        lines += [_labelled("if known", marker) for marker in markers]
    return printable("\n".join(lines))


def _advice(cell: Cell) -> Iterator[tuple[str, str]]:
    """What to read after the failure itself, each with a label."""
    if cell.diagnosis:
        yield from _findings(cell.diagnosis)
    for note in cell.notes:
        yield "note", note
    yield from _remedies(cell)
    if not cell.faults[0].is_excusable:
        return
    # Hints on exporters and markers are of no use for a bare file. Those on options are.
    is_about_option = cell.cause is Cause.TIMEOUT or cell.faults[0].about == UNCHECKED
    # For a file that is too new, the hint names the change that is tried first.
    is_hint_tried = cell.remedies and cell.faults[0].about == "version"
    kinds = {kind for remedy in cell.remedies if remedy.works for kind in remedy.kinds}
    is_settled = is_hint_tried or any(remedy.works for remedy in cell.remedies)
    if not is_settled and (Row.of(cell).has_model or is_about_option):
        for hint in dict.fromkeys(filter(None, (fault.hint for fault in cell.faults))):
            yield "note" if cell.faults[0].about == UNCHECKED else "guess", hint
    rule_out = next((fault.rule_out for fault in cell.faults if fault.rule_out), None)
    if rule_out and kinds.isdisjoint({"narrower_axes", "fixed_sizes"}):
        yield "rule out", rule_out
    if Row.of(cell).is_from_test and any(f.probe not in (None, EXAMPLE) for f in cell.faults):
        yield "seed", f"the probes are the same on every pytest run with --onnx-seed={cell.seed}"


def _findings(found: Diagnosis) -> Iterator[tuple[str, str]]:
    party = found.blame if found.blame == "unknown" else f"the {found.blame}"
    yield "fault", f"{party} ({found.evidence})" if found.evidence else party
    if found.op_type:
        node = f" '{found.node}'" if found.node else ""
        yield "operator", f"{found.op_type}{node}{found.node_details or ''}"
    if found.module is not None:
        kind = f" ({found.module_class})" if found.module_class else ""
        place = f", {found.source}" if found.source else ""
        yield "module", f"{found.module or 'the model itself'}{kind}{place}"
    elif found.source:
        yield "line", found.source
    if found.unsupported:
        yield "note", f"all the operators that do not load: {', '.join(found.unsupported)}"
    for note in found.notes:
        yield "note", note
    nodes = found.reduced_nodes
    size = f"{plural(nodes, 'node')} of {found.total_nodes}, " if nodes else ""
    kind = "random" if found.is_redrawn else "your real"
    contents = f"   ({size}with {kind} weights and inputs)"
    if found.reproducer:
        yield "reproduce", f"python {shlex.quote(found.reproducer)}{contents}"
    elif found.artifacts:
        yield "files", f"{found.artifacts}{contents if nodes else ''}"


def _remedies(cell: Cell) -> Iterator[tuple[str, str]]:
    folder = cell.diagnosis and cell.diagnosis.artifacts
    if best := next((remedy for remedy in cell.remedies if remedy.is_best), None):
        yield from remedy_advice(best, cell, folder or None)
    if tried := in_vain(cell):
        yield "in vain", "; ".join(tried)


def _problems(faults: Sequence[Fault]) -> Iterator[str]:
    """Each output once, on the first probe that shows its fault."""
    alike: dict[object, list[Fault]] = {}
    for fault in faults:
        kind = (fault.stage, fault.cause, fault.is_drift, fault.output or _shown_as(fault))
        alike.setdefault(kind, []).append(fault)
    for index, (first, *others) in enumerate(alike.values()):
        headline, *details = first.message.splitlines() or [""]
        if also := [fault.probe for fault in others if fault.probe]:
            details.append(f"and on {some_of(also)}")
        yield "\n  ".join([headline, *(details if index < _FULL_FAULTS else ())])


def _shown_as(fault: Fault) -> object:
    """Errors on several probes are one, if only their numbers differ."""
    kind = fault.probe and (fault.gist[:1] or fault.hint)
    return fault.operator, kind or fault.message


def _marker(cell: Cell, fault: Fault) -> str:
    is_of_backend = fault.stage.order >= Stage.LOAD.order
    alike = [other for other in cell.faults if other.stage is fault.stage]
    probes, outputs = ({getattr(f, field) for f in alike} for field in ("probe", "output"))
    is_one_call = len(probes) == 1 and not fault.is_drift and not fault.repeats
    keywords = {
        "stage": fault.stage.value,
        "cause": fault.cause.value if fault.cause.is_fatal else None,
        "match": _pattern(fault),
        "probe": fault.probe if is_one_call and fault.probe != EXAMPLE else None,
        "output": fault.output if len(outputs) == 1 else None,
        "exporter": None if is_of_backend else cell.exporter,
        "transform": cell.transform if fault.stage.order >= Stage.TRANSFORM.order else None,
        "name": cell.name,
        "reason": "...",
    }
    arguments = [json.dumps(cell.backend)] if is_of_backend else []
    arguments += [
        f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in keywords.items() if value
    ]
    return f"@pytest.mark.onnx_gap({', '.join(arguments)})"


def _pattern(fault: Fault) -> str | None:
    """Enough of an error's text to keep its gap from covering other errors."""
    if fault.symptom is Symptom.OVERFLOW:
        return "float16 overflow"
    if fault.is_drift:
        return ONLY_BY_DRIFT
    if fault.about == UNCHECKED:
        return stars.pattern(fault.message)
    operator = (fault.operator or "").partition(",")[0]
    if operator and operator in fault.message:
        return operator
    # Where it was raised says nothing of which error it is.
    text = re.sub(r"(?m)^at .+:\d+$", "", fault.message)
    words = re.search(r"\w+ [\w' ]{6,50}(?![\w'])", text) or re.match(r"\w+: [\w ]+", text)
    return words[0].strip() if words and fault.cause is Cause.ERROR else None


def _labelled(label: str, text: str) -> str:
    return f"  {f'{label}:':<11}" + text.replace("\n", "\n" + " " * 13)

"""What the page shows of a cell once it is opened, as plain data."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

from ..core.result import Cell, Goal, GoalState, Interface, Metric, OutputResult, Remedy, Status
from ..core.row import Row
from ..core.text import plural
from .account import account
from .figures import duration, metric_figure
from .plots import is_incomparable, is_over_limit, layers_plot, steps_plot
from .wording import Paste, in_vain, lines_to_paste, remedy_result

_SERIES = re.compile(r"(step)=\d+|(data)\[\d+\]")
_SHORT_SERIES = 3  # up to this many steps or batches are listed one by one
_MOST_RESULTS = 24
_MOST_MAPS = 4
_MOST_GOALS = 40  # of each state
_BASICS = "shape, type and NaNs only"


def opened_cell(cell: Cell) -> dict[str, Any]:
    facts = [
        cell.exporter,
        cell.opset and f"opset {cell.opset}",
        cell.transform and f"transform {cell.transform}",
        f"seed {cell.seed}",
    ]
    working = [remedy for remedy in cell.remedies if remedy.works]
    remarks = {
        "Unchecked": cell.unchecked,
        "Gap": cell.reasons,
        "Changed": cell.warnings,
        "Note": () if cell.status is Status.FAIL else cell.notes,  # the account has them
        "Not diagnosed": _why_undiagnosed(cell),
    }
    return {
        "facts": ", ".join(fact for fact in facts if fact),
        "message": account(cell) if cell.status.is_red else cell.message,
        "remarks": [[kind, text] for kind, texts in remarks.items() for text in texts],
        "remedies": [_remedy(r, cell) for r in sorted(working, key=lambda r: not r.is_best)],
        "inVain": in_vain(cell),
        "goals": _goals(cell.goals),
        "metrics": [_metric(metric, cell) for metric in cell.metrics],
        "timings": _timings(cell),
        "placement": list(cell.placement.items()),
        "interface": cell.interface and _interface(cell.interface),
        **_outputs(cell),
        "steps": steps_plot(cell.outputs),
        "layers": cell.diagnosis and layers_plot(cell.diagnosis),
        "seconds": ", ".join(f"{stage} {spent:.2f} s" for stage, spent in cell.seconds.items()),
    }


def _why_undiagnosed(cell: Cell) -> list[str]:
    if cell.diagnosis or not cell.faults or not cell.faults[0].is_excusable:
        return []
    if cell.status is Status.GAP:
        return ["a known failure gets no diagnosis, so no remedy was tried."]
    return ["no cause was looked for, and no remedy was tried."] if cell.status.is_red else []


def _remedy(remedy: Remedy, cell: Cell) -> dict[str, Any]:
    """Whoever reads the page has no artifacts, so it holds all that a remedy takes."""
    defined = re.findall(r"^def (\w+)", remedy.code or "", re.MULTILINE)
    used = re.findall(r"""(?<![\w."'])\w+\b(?![=."'])""", re.sub(r"# .*", "", remedy.change))
    imported = [name for name in defined if name in used and remedy.has_code]
    is_lost = remedy.has_code and not remedy.code  # as in a report of an earlier release
    folder = cell.diagnosis.artifacts if cell.diagnosis and remedy.is_best else None
    return {
        "result": remedy_result(remedy, cell),
        "price": remedy.price,
        "paste": [] if is_lost and not folder else _placed(remedy, cell),
        "imports": f"from remedy import {', '.join(imported)}" if imported else "",
        "code": remedy.code,
        "calls": [name for name in ("changed", "export", "transform", "load") if name in defined],
        "keptAt": f"{folder}/remedy.py" if is_lost and folder else "",
    }


def _placed(remedy: Remedy, cell: Cell) -> list[list[str]]:
    """The lines to paste, under where they go."""
    row = Row.of(cell)
    places = {
        Paste.DECORATOR: f"Put this above the {'test' if row.is_from_test else 'caller'}",
        Paste.KEYWORDS: f"Pass this to {'the ' if row.has_model else 'pytest_onnxcompat.'}check",
        Paste.BACKEND: "Register this",
        Paste.STATEMENT: "Run this before the check",
    }
    groups = itertools.groupby(lines_to_paste(remedy, cell), lambda pair: pair[0])
    return [[places[kind], "\n".join(line for _, line in own)] for kind, own in groups]


def _interface(interface: Interface) -> list[list[Any]]:
    """For each graph: its title, and a row for each input and output."""
    graphs = {**interface.earlier, "decode": interface} if interface.earlier else {"": interface}
    found = []
    for name, graph in graphs.items():
        opsets = (f"{domain} {version}" for domain, version in graph.opsets.items())
        title = f"{name and f'{name}: '}IR version {graph.ir_version}, opsets {', '.join(opsets)}"
        sides = {"input": graph.inputs, "output": graph.outputs}
        found.append([title, [[side, t.name, str(t)] for side in sides for t in sides[side]]])
    return found


def _goals(goals: Sequence[Goal]) -> list[list[Any]]:
    """For each state, from the worst on: how many goals have it, and the first of them."""
    groups = {state: [g for g in goals if g.state is state] for state in reversed(GoalState)}
    return [
        [state.value, len(own), [[g.goal, g.reason or ""] for g in own[:_MOST_GOALS]]]
        for state, own in groups.items()
        if own
    ]


def _metric(metric: Metric, cell: Cell) -> list[Any]:
    value, limit = (
        "" if figure is None else metric_figure(metric.name, figure, more_digits=2)
        for figure in (metric.value, metric.limit)
    )
    return [int(_has_failed(metric, cell)), metric.name, metric.output or "all", value, limit]


def _has_failed(metric: Metric, cell: Cell) -> bool:
    """A cosine can reach its limit, and still fail for the length of its vectors."""
    has_fault = any((f.about, f.output) == (metric.name, metric.output) for f in cell.faults)
    return has_fault or (metric.limit is not None and not metric.value >= metric.limit)


def _timings(cell: Cell) -> list[str]:
    if not (latency := cell.latency):
        return []
    figures = (latency.median, latency.p95, latency.eager)
    return ["" if seconds is None else duration(seconds) for seconds in figures]


def _outputs(cell: Cell) -> dict[str, Any]:
    groups = _grouped(cell.outputs)
    worst = [max(group, key=_severity) for group in groups]
    ranked = sorted(range(len(groups)), key=lambda index: _severity(worst[index]), reverse=True)
    mapped = [worst[index] for index in ranked if worst[index].error_map]
    listed = sorted(ranked[:_MOST_RESULTS], key=lambda i: (not is_over_limit(worst[i]), i))
    return {
        "outputs": [_result(worst[index], groups[index], cell) for index in listed],
        "moreOutputs": len(ranked[_MOST_RESULTS:]),
        "maps": [[output.name, output.probe, output.error_map] for output in mapped[:_MOST_MAPS]],
    }


def _grouped(outputs: Sequence[OutputResult]) -> list[list[OutputResult]]:
    """Group the results of one output over many steps or batches. Other results stay alone."""
    alike: dict[object, list[OutputResult]] = {}
    for index, output in enumerate(outputs):
        series = _SERIES.fullmatch(output.probe)
        alike.setdefault((output.name, series.groups()) if series else index, []).append(output)
    return [
        part
        for group in alike.values()
        for part in ([group] if len(group) > _SHORT_SERIES else [[one] for one in group])
    ]


def _severity(output: OutputResult) -> tuple[bool, bool, float, float]:
    return (
        is_over_limit(output),
        is_incomparable(output),
        output.share_of_limit or 0,
        output.max_scaled_error or 0,
    )


def _result(output: OutputResult, group: Sequence[OutputResult], cell: Cell) -> list[Any]:
    probe = output.probe
    if len(group) > 1:
        over = sum(map(is_over_limit, group))
        count = plural(len(group), "step" if probe.startswith("step") else "call")
        probe += f" (worst of {count}{f', {over} over the limit' if over else ''})"
    figures = (output.max_abs_error, output.max_scaled_error, output.share_of_limit)
    metrics = [m for m in cell.metrics if m.output == output.name and m.limit is not None]
    is_pooled = output.share_of_limit is None and not output.is_uncounted  # no verdict of its own
    return [
        int(is_over_limit(output) or (is_pooled and any(_has_failed(m, cell) for m in metrics))),
        output.name,
        probe,
        *("" if figure is None else f"{figure:.2g}" for figure in figures),
        _judgement(output, metrics),
    ]


def _judgement(output: OutputResult, metrics: Sequence[Metric]) -> str:
    """What the output was held to. Under a metric, its elements may have no limit of their own."""
    count = f"{output.differing} of {output.elements}"
    if output.max_abs_error is None and not output.differing:
        return "not comparable"
    judges = " and ".join(metric.name for metric in metrics)
    if metrics and output.is_uncounted:
        own = _BASICS if output.share_of_limit is None else "its own limit"
        return f"{own}; not counted in the cell's {judges}"
    if metrics:
        return f"{judges}; {count} differ" if output.differing else judges
    if output.max_abs_error and output.share_of_limit is None and not output.differing:
        return _BASICS
    return f"elements: {count} over the limit"

"""What the page shows of a cell once it is opened, as plain data."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ..core.result import Cell, GoalState, Metric, OutputResult, Status
from ..core.text import plural
from .account import account
from .figures import duration, metric_figure
from .plots import is_incomparable, is_over_limit, layers_plot, steps_plot

_SERIES = re.compile(r"(step)=\d+|(data)\[\d+\]")
_SHORT_SERIES = 3  # up to this many steps or batches are listed one by one
_MOST_RESULTS = 24
_MOST_MAPS = 4


def opened_cell(cell: Cell) -> dict[str, Any]:
    facts = [
        cell.exporter,
        cell.opset and f"opset {cell.opset}",
        cell.transform and f"transform {cell.transform}",
        f"seed {cell.seed}",
    ]
    met = [goal.goal for goal in cell.goals if goal.state is GoalState.MET]
    met[_MOST_RESULTS:] = [f"and {len(met) - _MOST_RESULTS} more"] if met[_MOST_RESULTS:] else []
    remarks = {
        "Unchecked": cell.unchecked,
        "Goals met": ["; ".join(met)] if met else (),
        "Ruled out": [
            f"{g.goal}: {g.reason}" for g in cell.goals if g.state is GoalState.RULED_OUT
        ],
        "Gap": cell.reasons,
        "Baseline": cell.warnings,
        "Note": () if cell.status is Status.FAIL else cell.notes,  # the account has them
    }
    return {
        "facts": ", ".join(fact for fact in facts if fact),
        "message": account(cell) if cell.status.is_red else cell.message,
        "remarks": [[kind, text] for kind, texts in remarks.items() for text in texts],
        "metrics": list(map(_metric, cell.metrics)),
        "timings": _timings(cell),
        **_outputs(cell.outputs),
        "steps": steps_plot(cell.outputs),
        "layers": cell.diagnosis and layers_plot(cell.diagnosis),
        "seconds": ", ".join(f"{stage} {spent:.2f} s" for stage, spent in cell.seconds.items()),
    }


def _metric(metric: Metric) -> list[Any]:
    value, limit = (
        "" if figure is None else metric_figure(metric.name, figure, more_digits=2)
        for figure in (metric.value, metric.limit)
    )
    is_short = metric.limit is not None and not metric.value >= metric.limit
    return [int(is_short), metric.name, metric.output or "all", value, limit]


def _timings(cell: Cell) -> list[str]:
    if not (latency := cell.latency):
        return []
    figures = (latency.median, latency.p95, latency.eager)
    return ["" if seconds is None else duration(seconds) for seconds in figures]


def _outputs(outputs: Sequence[OutputResult]) -> dict[str, Any]:
    groups = _grouped(outputs)
    worst = [max(group, key=_severity) for group in groups]
    ranked = sorted(range(len(groups)), key=lambda index: _severity(worst[index]), reverse=True)
    mapped = [worst[index] for index in ranked if worst[index].error_map]
    listed = sorted(ranked[:_MOST_RESULTS], key=lambda i: (not is_over_limit(worst[i]), i))
    return {
        "outputs": [_result(worst[index], groups[index]) for index in listed],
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


def _result(output: OutputResult, group: Sequence[OutputResult]) -> list[Any]:
    probe = output.probe
    if len(group) > 1:
        over = sum(map(is_over_limit, group))
        count = plural(len(group), "step" if probe.startswith("step") else "call")
        probe += f" (worst of {count}{f', {over} over the limit' if over else ''})"
    figures = (output.max_abs_error, output.max_scaled_error, output.share_of_limit)
    return [
        int(is_over_limit(output)),
        output.name,
        probe,
        *("" if figure is None else f"{figure:.2g}" for figure in figures),
        f"{output.differing} of {output.elements}"
        if output.differing or figures[0] is not None
        else "not comparable",
    ]

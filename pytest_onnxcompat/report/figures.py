"""Metrics and latencies in few words, alike in every format."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..core.result import Latency, Metric

LATENCY_KEY = "the median for the example, and the speed-up over eager torch"
_SHARES = ("top-1", "agreement", "tokens")
_BESIDE_ERROR = ("tokens", "headroom")  # shown after the error; other metrics replace it


def deciding_metric(metrics: Sequence[Metric]) -> Metric | None:
    """The metric that is nearest to its limit, which a cell shows in place of its error."""
    margins = {
        metric: (metric.value - metric.limit) / (abs(metric.limit) or 1)
        for metric in metrics
        if metric.limit is not None and metric.name not in _BESIDE_ERROR
    }
    return min(margins, key=margins.__getitem__, default=None)


def side_metrics(metrics: Sequence[Metric]) -> list[Metric]:
    """The metrics shown after a cell's error, each for the output on which it is worst."""
    by_name = ([metric for metric in metrics if metric.name == name] for name in _BESIDE_ERROR)
    return [min(alike, key=lambda metric: metric.value) for alike in by_name if alike]


def metric_text(metric: Metric) -> str:
    return f"{metric.name} {metric_figure(metric.name, metric.value)}"


def metric_figure(name: str, value: float, more_digits: int = 0) -> str:
    """Format a metric. 0.9999 never becomes 1 or 100%, which would say that nothing differs."""
    if name in _SHARES:
        percent = round(100 * value, more_digits)
        return f"{_cut(100 * value, 1 + more_digits) if value < 1 <= percent / 100 else percent:g}%"
    if name == "headroom":
        if 0.1 <= value < 1e5:
            return f"{_cut(value, (value < 10) + more_digits):g}x"
        return f"{value:.{1 + more_digits}g}x"
    digits = 3 + more_digits
    return f"{_cut(value, digits) if value < 1 <= round(value, digits) else value:.{digits}g}"


def speed_up(latency: Latency) -> float | None:
    return latency.eager / latency.median if latency.eager and latency.median else None


def latency_text(latency: Latency, *, with_p95: bool = True) -> str:
    parts = [duration(latency.median)]
    if with_p95:
        parts[0] += f" (p95 {duration(latency.p95)})"
    if factor := speed_up(latency):
        parts.append(f"{_two_digits(factor)}x")
    return ", ".join(parts)


def duration(seconds: float) -> str:
    for unit, size in (("us", 1e-6), ("ms", 1e-3)):
        if seconds / size < 999.5:
            return f"{_two_digits(seconds / size)} {unit}"
    return f"{_two_digits(seconds)} s"


def _two_digits(number: float) -> str:
    if number < 0.995:
        return f"{number:.2g}"
    return f"{number:.1f}" if number < 9.95 else f"{number:.0f}"


def _cut(value: float, decimals: int) -> float:
    return math.floor(value * 10.0**decimals) / 10.0**decimals

"""The points of the page's plots, thinned out so that the file stays small and no peak is lost."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ..core.result import EXAMPLE, Diagnosis, OutputResult
from ..core.text import plural

_STEP = re.compile(r"step=(\d{1,9})")
_MOST_POINTS = 100
_MOST_LINES = 4
_WORST_LAYERS = 5
_MOST_KEPT = 20  # float32 layers listed in the table; the plot marks them all


def is_incomparable(output: OutputResult) -> bool:
    """Whether it has elements but no error, for example because its shape is wrong."""
    return output.max_abs_error is None and output.elements > 0


def is_over_limit(output: OutputResult) -> bool:
    return is_incomparable(output) or bool(output.differing) or (output.share_of_limit or 0) > 1


def steps_plot(outputs: Sequence[OutputResult]) -> dict[str, Any] | None:
    numbered = [(step, output) for output in outputs if (step := _step(output.probe)) is not None]
    steps = sorted({step for step, _ in numbered})
    if len(steps) < 2:
        return None
    lines: dict[str, list[tuple[int, float]]] = {}
    for step, output in numbered:
        if output.elements or output.max_scaled_error is not None:  # an empty one has no error
            lines.setdefault(output.name, []).append((step, _size(output.max_scaled_error)))
    if not lines:
        return None
    failing = {output.name for _, output in numbered if is_over_limit(output)}
    names = sorted(lines, key=lambda n: (n not in failing, -max(error for _, error in lines[n])))
    drawn = [(name, lines[name]) for name in names]
    if len(drawn) > _MOST_LINES:
        rest = names[_MOST_LINES - 1 :]
        points = [point for name in rest for point in lines[name]]
        drawn[_MOST_LINES - 1 :] = [(f"worst of {plural(len(rest), 'other output')}", points)]
    stride = math.ceil((steps[-1] + 1) / _MOST_POINTS)
    return {
        "last": steps[-1],
        "stride": stride,
        "firstOver": min((step for step, o in numbered if is_over_limit(o)), default=None),
        "lines": [[name, _peaks(points, stride)] for name, points in drawn],
    }


def layers_plot(found: Diagnosis) -> dict[str, Any] | None:
    if not (layers := found.layers):
        return None
    places, keep = range(len(layers)), set(found.keep)
    errors = [_size(layer.error) for layer in layers]
    kept = {place for place in places if layers[place].node in keep}
    stride = math.ceil(len(layers) / _MOST_POINTS)
    peaks = {max(places[at : at + stride], key=errors.__getitem__) for at in places[::stride]}
    ranked = sorted(places, key=lambda place: -errors[place])
    listed = {*ranked[:_WORST_LAYERS], *[place for place in ranked if place in kept][:_MOST_KEPT]}
    return {
        "count": len(layers),
        "stride": stride,
        "bars": [
            [place, _rounded(errors[place]), layers[place].node, int(place in kept)]
            for place in sorted(peaks | kept)
        ],
        "table": [
            [
                layers[place].node,
                layers[place].op_type,
                layers[place].module or "",
                f"{errors[place]:.2g}",
                "float32" if place in kept else "",
            ]
            for place in ranked
            if place in listed
        ],
    }


def _step(probe: str) -> int | None:
    found = _STEP.fullmatch(probe)
    return int(found[1]) if found else 0 if probe == EXAMPLE else None


def _peaks(points: Iterable[tuple[int, float]], stride: int) -> list[float | None]:
    """The largest error of each run of `stride` steps, or -1 for a run that has no result."""
    peaks: dict[int, float] = {}
    for step, error in points:
        peaks[step // stride] = max(error, peaks.get(step // stride, 0))
    return [_rounded(peaks[run]) if run in peaks else -1 for run in range(max(peaks) + 1)]


def _size(error: float | None) -> float:
    return math.inf if error is None or math.isnan(error) else error


def _rounded(error: float) -> float | None:
    """The error to two digits, or None for infinity, which JSON cannot hold."""
    rounded = float(f"{error:.2g}")
    return rounded if math.isfinite(rounded) else None

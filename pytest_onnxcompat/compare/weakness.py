"""Outputs on which a match proves little, or nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..core.recording import Array, Case
from ..core.text import some_of
from .outputs import compare_outputs, is_float, is_text

_MOSTLY = 0.5


def has_only_nan(cases: Sequence[Case]) -> bool:
    outputs = (output for case in cases for output in case.compared.values())
    are_nan = (is_float(output) and np.isnan(output).all() for output in outputs if output.size)
    return bool(next(are_nan, False)) and all(are_nan)


def weak_outputs(cases: Sequence[Case]) -> Iterator[str]:
    example, alike = cases[0], dict[str, list[str]]()
    for name in example.compared:
        if weak := weakness(case.compared[name] for case in cases if name in case.compared):
            alike.setdefault(weak, []).append(name)
    for weak, names in alike.items():
        yield f"output {some_of(names)} is {weak}, so a match proves little"
    if not alike and _ignores_its_inputs(cases):
        yield (
            "the outputs are the same for every input, within the tolerance, so all but the last "
            "layers could be wrong unseen. For an untrained model, use redraw_weights=True"
        )


def weakness(outputs: Iterable[Array]) -> str | None:
    """Why these values of one output, one for each probe, prove little, if they do."""
    first, largest, least_nan, is_constant = None, 0, 1.0, True
    for output in filter(np.size, outputs):  # one at a time, since they may be on disk
        if is_text(output):
            return None
        first, largest = output.flat[0] if first is None else first, max(largest, output.size)
        least_nan = min(least_nan, float(np.isnan(output).mean()) if is_float(output) else 0)
        is_constant = is_constant and bool((output == first).all())
        if not (least_nan > _MOSTLY or is_constant):
            return None
    if first is None:
        return "empty"
    if least_nan > _MOSTLY:
        return "all NaN" if least_nan == 1 else "mostly NaN"
    return f"constant ({float(first):g})" if largest > 1 else None


def _ignores_its_inputs(cases: Sequence[Case]) -> bool:
    example = cases[0]
    others = [
        case
        for case in cases[1:]
        if case.origin
        and all(array.shape == example.inputs[name].shape for name, array in case.inputs.items())
    ]
    is_resized = any(case.origin and case.origin.resizes for case in cases)
    if is_resized and not any(map(is_float, example.compared.values())):
        return False  # the model may return sizes, which rightly ignore the inputs' values
    return bool(others) and not any(
        compare_outputs(case.compared, example.compared).faults for case in others
    )

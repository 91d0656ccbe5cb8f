"""Reading `ranges=`: the lowest and the highest legal value of each input."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from .recording import Array, Arrays
from .result import mistake
from .text import name_matches, unknown_name


def read_ranges(
    ranges: Any,
    example: Arrays,
    parameters: Mapping[str, object] | None = None,
    exempt: Collection[str] = (),
) -> dict[str, tuple[float, float]]:
    """The range of each input. The example must lie in it, but for the `exempt` inputs.

    `parameters` has each input's argument, whose name stands for every tensor in it.
    """
    if ranges is None:
        return {}
    if not isinstance(ranges, Mapping):
        raise mistake(f"ranges must be like {{'image': (0, 255)}}, not {ranges!r}")
    found = {}
    for key, ends in ranges.items():
        names = [
            n for n in example if key == (parameters or {}).get(n) or name_matches(n, str(key))
        ]
        if not names:
            raise mistake(f"ranges: {unknown_name('input', key, example)}")
        is_pair = isinstance(ends, tuple | list) and len(ends) == 2
        if not is_pair or not all(isinstance(end, numbers.Real) for end in ends):
            raise mistake(f"ranges[{key!r}] must be two numbers, (low, high), not {ends!r}")
        if not ends[0] <= ends[1]:
            raise mistake(f"ranges[{key!r}] must have its low end first, not {ends!r}")
        for name in names:
            if example[name].dtype.kind in "cOSU":
                kind = "complex" if example[name].dtype.kind == "c" else "text"
                raise mistake(f"ranges: '{name}' is {kind}, and so has no low and high end")
            found[name] = _held_by(example[name].dtype, *ends)
            if name not in exempt:
                _check_example(name, example[name], *map(_as_float, ends))
    return found


def _as_float(end: Any) -> float:
    return float(max(-sys.float_info.max, min(end, sys.float_info.max)))


def _held_by(dtype: np.dtype[Any], low: Any, high: Any) -> tuple[float, float]:
    """The ends as values of that type, so that a probe can have them. Infinity stays no end."""

    def held(end: Any, inwards: Callable[[Any], int]) -> float:
        if abs(end) == math.inf or dtype.kind == "b":
            return float(end)
        if dtype.kind not in "iu":
            most = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call,unused-ignore]
            return float(np.array(float(max(-most, min(end, most))), dtype))
        # No detour through a float, which would round the largest int64 up and out of the type.
        whole = int(end) if isinstance(end, numbers.Integral) else inwards(end)
        return max(np.iinfo(dtype).min, min(whole, np.iinfo(dtype).max))

    return held(low, math.ceil), held(high, math.floor)


def _check_example(name: str, example: Array, low: float, high: float) -> None:
    values = example.astype(float) if example.dtype.kind in "biu" else example
    with np.errstate(over="ignore"):  # the ends are rounded as the values were
        low, high = (np.array(end).astype(values.dtype).item() for end in (low, high))
    if ((values < low) | (values > high)).any():
        raise mistake(
            f"ranges says that '{name}' is from {low:g} to {high:g}, but its example goes from "
            f"{float(values.min()):g} to {float(values.max()):g}"
        )

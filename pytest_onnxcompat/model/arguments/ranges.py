"""Reading `ranges=`: the lowest and the highest legal value of each input."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...core.result import mistake
from ...core.text import name_matches, unknown_name
from .call import Call


def read_ranges(ranges: Any, call: Call) -> dict[str, tuple[float, float]]:
    """The range of each input. A parameter's name stands for every tensor in that argument."""
    if ranges is None:
        return {}
    if not isinstance(ranges, Mapping):
        raise mistake(f"ranges must be like {{'image': (0, 255)}}, not {ranges!r}")
    found = {}
    for key, ends in ranges.items():
        names = [n for path, n in call.names.items() if key == path[0] or name_matches(n, str(key))]
        if not names:
            raise mistake(f"ranges: {unknown_name('input', key, call.tensors)}")
        is_pair = isinstance(ends, tuple | list) and len(ends) == 2
        if not is_pair or not all(isinstance(end, numbers.Real) for end in ends):
            raise mistake(f"ranges[{key!r}] must be two numbers, (low, high), not {ends!r}")
        if not ends[0] <= ends[1]:
            raise mistake(f"ranges[{key!r}] must have its low end first, not {ends!r}")
        for name in names:
            found[name] = _held_by(call.tensors[name].dtype, *ends)
            _check_example(name, call.tensors[name], *map(_as_float, ends))
    return found


def _as_float(end: Any) -> float:
    return float(max(-sys.float_info.max, min(end, sys.float_info.max)))


def _held_by(dtype: torch.dtype, low: Any, high: Any) -> tuple[float, float]:
    """The ends as values of that type, so that a probe can have them. Infinity stays no end."""

    def held(end: Any, inwards: Callable[[Any], int]) -> float:
        if abs(end) == math.inf or dtype.is_complex or dtype == torch.bool:
            return float(end)
        if dtype.is_floating_point:
            most = torch.finfo(dtype).max
            return float(torch.tensor(float(max(-most, min(end, most))), dtype=dtype, device="cpu"))
        # No detour through a float, which would round the largest int64 up and out of the type.
        whole = int(end) if isinstance(end, numbers.Integral) else inwards(end)
        return max(torch.iinfo(dtype).min, min(whole, torch.iinfo(dtype).max))

    return held(low, math.ceil), held(high, math.floor)


def _check_example(name: str, example: torch.Tensor, low: float, high: float) -> None:
    if example.is_complex():
        raise mistake(f"ranges: '{name}' is complex, and so has no low and high end")
    values = example if example.is_floating_point() else example.double()
    if ((values < low) | (values > high)).any():
        raise mistake(
            f"ranges says that '{name}' is from {low:g} to {high:g}, but its example goes from "
            f"{float(values.min()):g} to {float(values.max()):g}"
        )

"""Reading `dynamic_shapes`: which axes of which inputs may vary, and how far."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

import torch
from torch.export import Dim

from ...core.result import mistake
from ...core.text import unknown_name
from ...graph.axes import Axis, tensor_axes
from .caches import cache_tensors, is_by_token, is_cache
from .call import Call
from .containers import Path, name_of, split


def read_axes(dynamic_shapes: Any, call: Call) -> list[Axis]:
    if dynamic_shapes is None:
        return []
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # ShapesCollection, AdditionalInputs
        raise mistake(
            f"dynamic_shapes is a {type(dynamic_shapes).__name__}: "
            "pass the result of its dynamic_shapes(model, args, kwargs)"
        )
    if isinstance(dynamic_shapes, Mapping | list | tuple):
        dynamic_shapes = _spread_variadics(dynamic_shapes, call)
    return list(_walk(dynamic_shapes, call.arguments, (), call))


def read_named_axes(
    dynamic_axes: Any, call: Call, inputs: Mapping[str, str], outputs: Collection[str]
) -> list[Axis]:
    """For `dynamic_axes=`, whose keys are names in the graph. `inputs` has those by the model's."""
    if not isinstance(dynamic_axes, Mapping | None):
        raise mistake(f"dynamic_axes must be like {{'x': {{0: 'batch'}}}}, not {dynamic_axes!r}")
    ours = {name: name for name in call.tensors} | {theirs: name for name, theirs in inputs.items()}
    axes: list[Axis] = []
    for key, spec in (dynamic_axes or {}).items():
        if key not in ours and key not in outputs:
            raise mistake(f"dynamic_axes: {unknown_name('name', key, [*ours, *outputs])}")
        if isinstance(spec, list | tuple) and all(isinstance(index, int) for index in spec):
            spec = dict.fromkeys(spec, Dim.DYNAMIC)
        if key in ours and spec is not None:  # an output's sizes follow from those of the inputs
            rank = call.tensors[ours[key]].dim()
            axes += tensor_axes(spec, ours[key], rank, f"dynamic_axes for '{key}'")
    return axes


def _spread_variadics(spec: Any, call: Call) -> Any:
    """torch nests the entries for *args and **kwargs. Flatten them, as `Call.arguments` is."""
    if isinstance(spec, Mapping):
        return call.spread(spec)
    for at, parameter in enumerate(call.signature.parameters.values()):
        nested = spec[at] if parameter.kind is Parameter.VAR_POSITIONAL and at < len(spec) else None
        # Unlike the axes of one tensor, the entries of several arguments are containers themselves.
        if isinstance(nested, list | tuple) and any(
            isinstance(i, Mapping | Sequence) and not isinstance(i, str) for i in nested
        ):
            return [*spec[:at], *nested, *spec[at + 1 :]]
    return spec


def _walk(spec: Any, value: Any, path: Path, call: Call) -> Iterator[Axis]:
    if spec is None:
        return
    where = f"dynamic_shapes for '{name_of(path)}'" if path else "dynamic_shapes"
    if isinstance(value, torch.Tensor):
        yield from tensor_axes(spec, call.names[path], value.dim(), where)
        return
    # One entry, such as {0: "batch"}, may stand for all of a cache's keys and values.
    if is_cache(value) and isinstance(spec, Mapping) and all(isinstance(k, int) for k in spec):
        names = [key for key, tensor in cache_tensors(value).items() if tensor.dim()]
        # Other state, such as a recurrent layer's, has only the batch in common with those.
        spec = {key: spec if is_by_token(key) else {0: spec.get(0)} for key in names}
    branch, entries = split(value), split(spec)
    if branch is None:
        raise mistake(f"{where}: only tensors can vary, so pass it as a tensor, or put None here")
    keys = list(branch.children)
    if isinstance(spec, Mapping):
        by_key = dict(spec)
    elif entries and len(entries.children) <= len(keys):
        by_key = dict(zip(keys, entries.children.values(), strict=False))
    else:
        raise mistake(
            f"{where} must be a dict by name, or a tuple with one entry for each of {keys}"
        )
    for key, entry in by_key.items():
        if key not in branch.children:
            example = ". Write ({0: 'batch'},) or {'x': {0: 'batch'}}" if not path else ""
            raise mistake(f"{where}: {unknown_name('input', key, map(str, keys))}{example}")
        yield from _walk(entry, branch.children[key], (*path, key), call)

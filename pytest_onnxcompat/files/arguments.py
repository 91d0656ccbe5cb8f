"""What a check of a file asks for, and its arguments as arrays."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..core.inputs import Inputs
from ..core.recording import Array, Arrays, Case, Graph
from ..core.result import mistake
from ..core.text import plural, unknown_name
from ..graph.axes import Axis, tensor_axes
from ..graph.validate import misfit

# The keywords of `check` that are about a torch model, and why a file cannot have them.
_OF_TORCH = {
    **dict.fromkeys(["exporter", "opset", "export_options"], "it is not exported"),
    "redraw_weights": "its weights are what is checked",
    **dict.fromkeys(["carry", "steps"], "a series of calls needs the torch model"),
    "max_new_tokens": "a generation needs the torch model",
}


@dataclass(frozen=True)
class FileRequest:
    model: Any
    onnx_model: Any = None  # the graph to check, if that is not the model itself
    args: Any = ()
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None
    dynamic_axes: Any = None
    outputs: Any = None
    probes: Sequence[Any] = ()
    auto_probes: bool = True
    postprocess: Callable[[Any, Inputs], Any] | None = None
    ranges: Any = None
    effort: float = 1
    data: Any = None
    is_transform_optional: bool = False
    # The rest is for the command. Its cases have names, and may have outputs.
    cases: Sequence[Case] = ()
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    smallest: Mapping[str, int] = field(default_factory=dict)
    largest: Mapping[str, int] = field(default_factory=dict)
    runtime: str | None = None  # the witness that the user has chosen as the reference

    @staticmethod
    def of(**keywords: Any) -> FileRequest:
        for keyword, why in _OF_TORCH.items():
            if keywords.pop(keyword, None) not in (None, False):
                raise mistake(f"{keyword}= does not go with a model that is a file: {why}")
        return FileRequest(**keywords)


def is_file(model: Any) -> bool:
    """Whether it is a graph in any form. A library that is not imported has made none."""
    kinds = [("onnx", "ModelProto"), ("onnx_ir", "Model"), ("torch.onnx", "ONNXProgram")]
    loaded = [getattr(sys.modules[module], name) for module, name in kinds if module in sys.modules]
    return isinstance(model, (str, os.PathLike, *loaded))


def arrays_of(graph: Graph, call: Any, what: str, *, is_whole: bool = True) -> Arrays:
    """`call` is a tuple by position, a dict by name, `Inputs`, or the only input."""
    if not isinstance(call, Inputs):
        is_several = isinstance(call, tuple) or (isinstance(call, list) and _holds_arrays(call))
        call = (
            Inputs((), call)
            if isinstance(call, Mapping)
            else Inputs(call if is_several else [call])
        )
    names = [info.name for info in graph.inputs]
    if len(call.args) > len(names):
        raise mistake(f"{what} has {len(call.args)} inputs, and the graph {len(names)}")
    given = dict(zip(names, call.args, strict=False))
    for name, value in call.kwargs.items():
        if name not in names:
            raise mistake(f"{what}: {unknown_name('input', name, names)}")
        if name in given:
            raise mistake(f"{what}: '{name}' is given twice")
        given[name] = value
    if is_whole and (missing := [name for name in names if name not in given]):
        raise mistake(f"{what} lacks {plural(len(missing), 'input')} of the graph: {missing}")
    arrays = {i.name: as_array(given[i.name], i.dtype) for i in graph.inputs if i.name in given}
    if problem := misfit(graph, arrays):
        raise mistake(f"{what}: {problem}")
    return arrays


def as_array(value: Any, dtype: str | None = None) -> Array:
    """A copy. Only Python's own numbers take the `dtype`, since they have none."""
    if hasattr(value, "detach"):  # a torch tensor
        tensor, name = value.detach().cpu(), str(value.dtype).removeprefix("torch.")
        return np.array(
            tensor.float().numpy() if name == "bfloat16" else tensor.numpy(), name, order="C"
        )
    try:
        is_typed = isinstance(value, np.ndarray | np.generic) and dtype != "object"
        return np.array(value, None if is_typed else dtype, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise mistake(f"a {type(value).__name__} cannot be a tensor of a graph: {error}") from None


def declared_axes(request: FileRequest, example: Arrays, outputs: Sequence[str]) -> list[Axis]:
    if request.dynamic_axes is not None and request.dynamic_shapes is not None:
        raise mistake("dynamic_axes= and dynamic_shapes= say the same thing: give one of them")
    keyword = "dynamic_axes" if request.dynamic_shapes is None else "dynamic_shapes"
    specs, axes = getattr(request, keyword) or {}, list[Axis]()
    if isinstance(specs, list | tuple) and len(specs) <= len(example):
        specs = dict(zip(example, specs, strict=False))
    if not isinstance(specs, Mapping):
        raise mistake(f"{keyword} must be like {{'x': {{0: 'batch'}}}}, not {specs!r}")
    for name, spec in specs.items():
        if name not in example and name not in outputs:
            raise mistake(f"{keyword}: {unknown_name('input', name, example)}")
        if keyword == "dynamic_axes" and isinstance(spec, list | tuple):
            spec = {index: f"{name}_{index}" for index in spec}
        if name in example and spec is not None:
            axes += tensor_axes(spec, name, example[name].ndim, f"{keyword} for '{name}'")
    return axes


def with_limits(axes: list[Axis], request: FileRequest, example: Arrays) -> list[Axis]:
    for name, least in request.smallest.items():
        named = _limited_axes("--min", name, least, operator.lt, axes, example)
        axes = [replace(axis, least=least) if axis in named else axis for axis in axes]
    for name, most in request.largest.items():
        named = _limited_axes("--max", name, most, operator.gt, axes, example)
        axes = [replace(axis, most=most) if axis in named else axis for axis in axes]
    return axes


def _limited_axes(
    option: str,
    name: str,
    limit: int,
    is_beyond: Callable[[int, int], bool],
    axes: list[Axis],
    example: Arrays,
) -> list[Axis]:
    """The axes of this name. The example must keep to their limit."""
    known = [(axis, key) for axis in axes for key in (axis.symbol, f"{axis.input}:{axis.index}")]
    if not (named := [axis for axis, key in known if key == name]):
        keys = dict.fromkeys(key for _, key in known if key)
        raise mistake(f"{option}: {unknown_name('dynamic size', name, keys)}")
    if is_beyond(size := example[named[0].input].shape[named[0].index], limit):
        raise mistake(f"{option}: {name} is {size} in the example. Make that {limit} with --shape")
    return named


def _holds_arrays(values: list[Any]) -> bool:
    """A DataLoader turns a tuple of tensors into a list."""
    return all(hasattr(value, "shape") for value in values)

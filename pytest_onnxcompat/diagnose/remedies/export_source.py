"""The functions `export` and `changed` of remedy.py, which do what a check's keywords do."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...export.exporters import why_to_wrap
from ...graph.axes import Axis
from ...model.arguments.containers import split
from .axes import dim
from .change import WITHOUT_GRADIENTS, Change, source_of
from .code import function
from .exporting import Model


def export_source(model: Model, change: Change) -> str:
    source = ""
    if change.captures or change.repeats:
        source += function("export(model, args, kwargs, target)", _export(model, change))
    if change.statements:
        source += "@contextlib.contextmanager\n"
        source += function("changed(model)", _changed(model, change))
    return source


def _changed(model: Model, change: Change) -> Iterator[str]:
    yield '"""Export within this. What it does to the model stays."""'
    if change.alters_model and model.is_function:
        yield "[model] = modules_behind(model)"
    yield from (line for line in change.statements if line != WITHOUT_GRADIENTS)
    yield "with torch.no_grad():\n    yield" if WITHOUT_GRADIENTS in change.statements else "yield"


def _export(model: Model, change: Change) -> Iterator[str]:
    yield '"""Put the model in eval mode, and write it to the file `target`."""'
    if len(model.call.tensors) > 1:
        yield f"kwargs = in_order(kwargs, {source_of(list(model.call.arguments))})"
    if change.cast:
        yield f"args, kwargs = with_floats_as((args, kwargs), {change.cast})"
    lines = "\n".join(_exporting(model, change))
    yield f"with changed(model):\n{textwrap.indent(lines, '    ')}" if change.statements else lines


def _exporting(model: Model, change: Change) -> Iterator[str]:
    call, is_dynamo, axes = model.call, model.uses_dynamo(change), _dynamic_axes(model, change)
    is_nested = any(map(split, call.arguments.values()))
    if is_nested or model.picked or why_to_wrap(*model.run, is_dynamo, bool(axes)):
        more = f", outputs={model.picked}" if model.picked else ""
        more += ", modules=modules_behind(model)" if model.is_function and model.roots else ""
        yield f"model = Wrapper(model, (args, kwargs){more})"
        yield "args, kwargs = tensors_in((args, kwargs)), {}"
        shapes = f"(({', '.join(str(axes.get(name)) for name in call.tensors)},),)"
    else:
        shapes = _dict({name: axes.get(call.names.get((name,), "")) for name in call.arguments})
    # A module that torch.export has made has had its mode fixed, and refuses this call.
    if not any("train" in vars(module) for root in model.roots for module in root.modules()):
        yield "model.eval()"
    given = ["model", "args", "target", "kwargs=kwargs"]
    if change.captures:
        yield f"program = capture(model, args, kwargs, {shapes if axes else None})"
        if operators := ", ".join(f"torch.ops.aten.{name}" for name in change.decomposed):
            yield f"program = decomposed(program, [{operators}])"
        given = ["program", "f=target"]
    elif axes and is_dynamo:
        given.append(f"dynamic_shapes={shapes}")
    elif axes:
        given.append(f"dynamic_axes={_dict({model.names[n]: own for n, own in axes.items()})}")
    given += [f"{name}={source_of(x)}" for name, x in _options(model, change) if x is not None]
    yield "torch.onnx.export(\n" + "".join(f"    {argument},\n" for argument in given) + ")"


def _options(model: Model, change: Change) -> Iterable[tuple[str, object]]:
    graph, settings = change.repeats or model.graph, model.request.settings
    keeps_options = not change.captures or model.uses_dynamo(Change())
    return {
        "opset_version": int(change.keywords.get("opset", 0)) or (settings and settings.opset),
        "verbose": False,
        **(model.options if keeps_options else {}),
        **ast.literal_eval(change.keywords.get("export_options", "{}")),
        "input_names": list(model.names.values()),
        "output_names": graph and [info.name for info in graph.outputs],
        "dynamo": model.uses_dynamo(change),
    }.items()


def _dynamic_axes(model: Model, change: Change) -> dict[str, str]:
    """For each input that has any, their source."""
    axes, declared = list(model.axes_with(change)), {(a.input, a.index) for a in model.axes}
    graph = change.repeats or model.graph
    infos = graph.inputs if graph and model.request.carry is not None else ()
    for name, info in zip(model.call.tensors, infos, strict=False):  # those that the steps change
        varying = (i for i, size in enumerate(info.shape or ()) if not str(size).isdecimal())
        axes += [Axis(name, i, may_be_fixed=True) for i in varying if (name, i) not in declared]

    def spelled(axis: Axis) -> str:
        if model.uses_dynamo(change):
            return "torch.export.Dim.AUTO" if change.captures else dim(axis)
        label = getattr(axis.declared, "__name__", axis.symbol)
        return source_of(label or f"{axis.input}_{axis.index}")

    return {x.input: _dict({a.index: spelled(a) for a in axes if a.input == x.input}) for x in axes}


def _dict(sources: Mapping[Any, str | None]) -> str:
    return "{" + ", ".join(f"{source_of(key)}: {text}" for key, text in sources.items()) + "}"

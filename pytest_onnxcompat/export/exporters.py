"""Calling `torch.onnx.export`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from inspect import Parameter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ..cache.disk import show_once
from ..core.result import StageError, mistake
from ..core.text import plural, some_of
from ..core.time_limit import TimeIsUp, time_limit
from ..graph.axes import Axis
from ..graph.nodes import WRAPPED
from ..model.arguments.containers import Path as Place
from ..model.arguments.containers import containers, leaves, split, unique_names
from ..model.arguments.outputs import in_graph_order, picked
from ..model.eager.runs import Eager
from ..model.reference import Reference
from ..model.request import ExportSettings
from .guards import Limits, limits_of
from .kernels import forget_recurrent_kernels
from .messages import baked_constants, export_fault, overdue_fault, quietly
from .reuse import NotReusable
from .reuse.cached import Translated, export_with_cache
from .reuse.patches import noting_own_changes
from .signatures import signatures_kept


class Written(NamedTuple):
    path: Path
    notes: tuple[str, ...] = ()
    baked_at: tuple[str, ...] = ()
    limits: Limits = Limits()
    is_reused: bool = False  # from the cache
    why_not_reusable: str | None = None

    def limited(self, more: Limits) -> Written:
        return self._replace(limits=self.limits + more)


class Wrapper(nn.Module):
    """Takes and returns tensors only, for models that an exporter cannot call as they are."""

    def __init__(self, eager: Eager) -> None:
        super().__init__()
        # As a submodule, the model has its weights exported as weights, not as constants.
        self.add_module(WRAPPED, eager.root)
        self.eager = eager
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        call = self.eager.call
        inputs = call.with_tensors(dict(zip(call.tensors, tensors, strict=True)))
        outputs = self.eager.model(*inputs.args, **inputs.kwargs)
        numbers = in_graph_order(call.outputs, picked(call.outputs, outputs)).values()
        return tuple(n if isinstance(n, torch.Tensor) else torch.tensor(n) for n in numbers)


def export(reference: Reference, settings: ExportSettings, path: Path) -> Written:
    eager, axes, names = reference.eager, reference.axes, requested_names(reference, settings)
    is_dynamo = settings.exporter == "dynamo"
    why_wrapped = why_to_wrap(eager, reference.structure, is_dynamo, bool(axes))
    options = {
        "verbose": False,
        **settings.options,
        "input_names": list(names[0]),
        "output_names": list(names[1]),
        "opset_version": settings.opset,
        "dynamo": is_dynamo,
    }
    declared: dict[str, dict[int, Any]] = {}
    for axis in axes:
        declared.setdefault(axis.input, {})[axis.index] = axis.declared
    if axes and not is_dynamo:
        graph_names = dict(zip(eager.call.tensors, names[0], strict=True))
        options["dynamic_axes"] = _dynamic_axes(axes, graph_names)
        given = reference.request.dynamic_axes or {}  # torchscript names an output's axes too
        options["dynamic_axes"].update({name: given[name] for name in names[1] if given.get(name)})
    complaints: list[str] = []  # held back, since warnings are silenced during an export
    cache = settings.cache and replace(settings.cache, warn=complaints.append)

    def arguments() -> tuple[nn.Module, tuple[Any, ...]]:
        """Fresh copies for each attempt, as a model may change its inputs. It updates `options`."""
        model: Any = eager.model
        call, tensors = eager.call, reference.for_export()
        if why_wrapped:
            model, args, kwargs = Wrapper(eager), tuple(tensors.values()), {}
            shapes: Any = (tuple(map(declared.get, tensors)),)
        else:
            inputs = call.with_tensors(tensors)
            args, kwargs = tuple(inputs.args), dict(inputs.kwargs)
            by_place = {place: declared.get(name) for place, name in call.names.items()}
            shapes = _shapes_like(call.arguments, by_place) if axes and is_dynamo else None
        if is_dynamo:
            options.update(kwargs=kwargs, dynamic_shapes=shapes if axes else None)
        elif not why_wrapped:  # torchscript passes every argument by position
            bound = call.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, {}
        if args and isinstance(args[-1], dict) and not kwargs:
            args = (*args, {})  # torch takes a dict in last place for the keyword arguments
        return model, args

    def translate(model: Any, args: tuple[Any, ...], path: Path) -> Translated:
        forget_recurrent_kernels()
        try:
            with contextlib.ExitStack() as exporting:
                if is_dynamo and cache:
                    exporting.enter_context(noting_own_changes())
                if is_dynamo:
                    exporting.enter_context(signatures_kept())
                program = torch.onnx.export(model, args, path, **options)
        except Exception as error:
            raise StageError(export_fault(error)) from None
        if program is None:
            return Translated()
        if renamed := _rename_clashes(program.model.graph):
            program.save(path, external_data=True)
        inputs = list(eager.call.tensors)
        return Translated(renamed, limits_of(program.exported_program, inputs, axes))

    def attempt() -> tuple[Translated, tuple[str, ...]]:
        obstacle = None
        if cache and is_dynamo:
            named = (list(eager.call.tensors), declared)
            try:
                with eager.prepared(), quietly(), time_limit(settings.timeout):
                    found = export_with_cache(cache, *arguments(), options, named, path, translate)
                return found, ()
            except NotReusable as reason:
                obstacle = str(reason)
        with eager.prepared(), quietly() as warned, time_limit(settings.timeout):
            translated = translate(*arguments(), path)._replace(why_not_reusable=obstacle)
            return translated, baked_constants(warned)

    try:
        (renamed, limits, is_reused, obstacle), baked_at = attempt()
    except TimeIsUp as interruption:
        raise StageError(overdue_fault(interruption, settings.timeout)) from None
    for complaint in complaints:
        show_once(complaint)
    notes = list(baked_notes(baked_at))
    if why_wrapped and isinstance(eager.model, nn.Module):
        wrapped = f"exported through a wrapper that takes and returns only tensors: {why_wrapped}"
        notes.insert(0, wrapped)
    repair = (
        f"the graph was repaired: the exporter gave an inner value the name of {some_of(renamed)}, "
        "which we changed. Your own export with these names would be invalid"
    )
    repaired = Limits(unchecked=(repair,) if renamed else ())
    return Written(path, tuple(notes), baked_at, repaired + limits, is_reused, obstacle)


def baked_notes(places: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"the trace turned a tensor into a constant at {place}" for place in places)


def requested_names(reference: Reference, settings: ExportSettings) -> tuple[list[str], list[str]]:
    """The graph's names: the model's own, unless the export options give others."""

    def renamed(own: list[str], option: str) -> list[str]:
        given = list(settings.options.get(option) or ())
        if len(given) > len(own):
            raise mistake(f"export_options has {plural(len(given), 'name')} in {option}, for {own}")
        return unique_names([*given, *own[len(given) :]])

    inputs = renamed(list(reference.example.inputs), "input_names")
    return inputs, unique_names(renamed(list(reference.example.outputs), "output_names"), inputs)


def export_something(path: Path) -> None:
    """Export a tiny model, for `doctor` to see whether the exporter works at all."""
    with quietly():
        torch.onnx.export(nn.ReLU().eval(), (torch.ones(2),), path, dynamo=True)


def why_to_wrap(eager: Eager, outputs: Any, is_dynamo: bool, is_dynamic: bool) -> str | None:
    """Why the exporter cannot be handed the model and its arguments as they are."""
    call = eager.call
    if not isinstance(eager.model, nn.Module):
        return "the model is a function"
    if call.outputs:
        return "outputs= picks some of what the model returns"
    for kind, is_known in containers((call.arguments, outputs)):
        if not is_known:
            return f"torch.onnx.export cannot take a {kind.__name__} apart"
    if any(not isinstance(leaf, torch.Tensor | None) for _, leaf in leaves(outputs)):
        return "torch.onnx.export cannot return Python values"
    if is_dynamo:
        if not all(isinstance(c, bool | int | float | str | None) for c in call.constants.values()):
            return "torch.onnx.export takes only tensors, numbers and strings"
        if is_dynamic and call.uses_variadics:
            return "its dynamic inputs are *args or **kwargs"
        for kind, _ in containers(call.arguments) if is_dynamic else ():
            if hasattr(kind, "_fields") and "_fields" not in vars(kind):  # it may check its items
                return f"torch.onnx.export would put the dynamic axes into a {kind.__name__}"
        return None
    for kind, _ in containers(call.arguments):
        if kind not in (tuple, list, dict):
            return f"torchscript would not hand the model its {kind.__name__}"
    for name, parameter in call.signature.parameters.items():
        if parameter.kind is Parameter.KEYWORD_ONLY:
            return f"torchscript cannot pass the keyword-only argument '{name}'"
        if name not in call.arguments and parameter.default not in (None, Parameter.empty):
            return f"torchscript would make a graph input of the default of '{name}'"
    if any(constant is not None for constant in call.constants.values()):
        return "torchscript would make graph inputs of its Python arguments"
    if call.uses_variadics and call.with_tensors(call.tensors).kwargs:
        return "torchscript cannot pass **kwargs"
    return None


def _shapes_like(value: Any, declared: Mapping[Place, Any], place: Place = ()) -> Any:
    """`dynamic_shapes` for these arguments. torch wants a list in place of a registered class."""
    if (branch := split(value)) is None:
        return declared.get(place)
    entries = [_shapes_like(child, declared, (*place, k)) for k, child in branch.children.items()]
    is_plain = type(value).__module__ in ("builtins", "collections") or hasattr(value, "_fields")
    return branch.rebuild(entries) if is_plain else entries


def _dynamic_axes(
    axes: Sequence[Axis], graph_names: Mapping[str, str]
) -> dict[str, dict[int, str]]:
    dynamic: dict[str, dict[int, str]] = {}
    for axis in axes:
        label = getattr(axis.declared, "__name__", axis.symbol) or f"{axis.input}_{axis.index}"
        dynamic.setdefault(graph_names[axis.input], {})[axis.index] = label
    return dynamic


def _rename_clashes(graph: Any) -> list[str]:
    """Rename inner values that dynamo left with the name of an input or output, such as `mean`."""
    interface = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    inner = [*graph.initializers.values(), *(v for n in graph.all_nodes() for v in n.outputs)]
    clashes = [value for value in inner if interface.get(value.name, value) is not value]
    names = [value.name for value in clashes]
    for number, value in enumerate(clashes):
        value.name = f"{value.name}__inner{number}"
    return names

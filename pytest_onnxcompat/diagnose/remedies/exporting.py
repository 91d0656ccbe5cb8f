"""The torch side of a failed check, and the request that a change to it comes to."""

from __future__ import annotations

import ast
import contextlib
import copy
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import cloudpickle

from ...core.recording import Graph
from ...core.result import mistake
from ...core.source import standalone
from ...core.text import describe_error
from ...export.plain import tensors_in, with_floats_as
from ...graph.axes import Axis
from ...model.arguments.arrays import output_leaves
from ...model.arguments.axes import read_axes, read_named_axes
from ...model.arguments.outputs import positions, read_outputs
from ...model.carry import call_with_caches
from ...model.eager.holdings import modules_behind
from ...model.eager.runs import Eager
from ...model.request import ExportSettings, OwnExporter, Request
from .axes import declaration
from .change import Change, source_of
from .code import IMPORTS


class Model:
    """`graph` is the check's export, if it got that far."""

    def __init__(self, request: Request, graph: Graph | None) -> None:
        self.request, self.graph = request, graph
        self.roots = modules_behind(request.model)
        self.is_function = not any(root is request.model for root in self.roots)
        model, kwargs = request.model, request.kwargs
        if request.max_new_tokens:  # these are for `generate`, which has other parameters
            model = lambda **_: None  # noqa: E731
            kwargs = {n: x for n, x in (kwargs or {}).items() if tensors_in(x)}
        call = call_with_caches(model, request.args, kwargs, request.carry is not None, 0)
        self.call, self.axes = call, read_axes(request.dynamic_shapes, call)
        self.options = dict(request.settings.options) if request.settings else {}
        given = dict(zip(call.tensors, self.options.get("input_names") or (), strict=False))
        self.names = {name: given.get(name, name) for name in call.tensors}  # in the graph
        if request.settings:
            named = request.dynamic_axes or {}  # the check has refused a key that names nothing
            self.axes += read_named_axes(named, call, self.names, outputs=named)
        weights = [weight for root in self.roots for weight in root.parameters()]
        self.has_gradients = any(weight.requires_grad for weight in weights)
        tensors = [*weights, *call.tensors.values()]
        self.float_types = {x.dtype for x in tensors if x.is_floating_point()}

    @property
    def has_literal_options(self) -> bool:
        with contextlib.suppress(ValueError, SyntaxError):
            return bool(ast.literal_eval(repr(self.options)) == self.options)
        return False

    def can_write(self, change: Change) -> bool:
        """Not the user's own export, nor how a model that generates is split into graphs."""
        is_torchs = self.request.settings or "exporter" in change.keywords
        return bool(is_torchs and self.has_literal_options and not self.request.max_new_tokens)

    def uses_dynamo(self, change: Change) -> bool:
        exporter = change.keywords.get("exporter", source_of(self.request.exporter))
        return change.captures or exporter == source_of("dynamo")

    def axes_with(self, change: Change) -> Sequence[Axis]:
        return self.axes if change.axes is None else change.axes

    def keywords(self, change: Change) -> dict[str, str]:
        """Those that are pasted into the check, as source code."""
        keywords, settings = dict(change.keywords), self.request.settings
        if change.captures and settings:
            # These two are in the function then, and do not go with it.
            moved = ["opset"] * bool(settings.opset) + ["export_options"] * bool(settings.options)
            keywords = {"exporter": "export", **dict.fromkeys(moved, "None")}
        if change.axes is not None:
            keywords["dynamic_shapes"] = declaration(change.axes, self.call)
            keywords |= {"dynamic_axes": "None"} if self.request.dynamic_axes else {}
        return keywords

    @contextlib.contextmanager
    def pasted(self, change: Change, source: str) -> Iterator[Request]:
        """`source` has the change's functions. The model is altered only as a copy."""
        request, settings = self.request, self.request.settings
        pasted = ", ".join(f"{name}={value}" for name, value in self.keywords(change).items())
        names: dict[str, Any] = {"__name__": "remedy"}
        exec(compile(f"{standalone(IMPORTS + source)}import torch", "<remedy.py>", "exec"), names)
        given = eval(f"dict({pasted})", names)
        given = {key: x for key, x in given.items() if key not in ("onnx_model", "transform")}
        if change.decomposed:
            names["capture"] = partial(self._captured, names["capture"], change.decomposed)
        if change.alters_model:
            request = replace(request, model=self._copy(shares_weights=not change.cast))
        if change.cast:
            calls = request.args, request.kwargs, request.probes
            args, kwargs, probes = with_floats_as(calls, change.cast)
            request = replace(request, args=args, kwargs=kwargs, probes=probes)
        if "dynamic_shapes" in given:
            request = replace(request, dynamic_shapes=given.pop("dynamic_shapes"))
            request = replace(request, dynamic_axes=given.pop("dynamic_axes", None))
        if "export" in names:
            request = replace(request, source=OwnExporter("export", names["export"]))
        elif settings or given:
            given["options"] = given.pop("export_options", self.options)
            request = replace(request, source=replace(settings or ExportSettings(""), **given))
        with names.get("changed", contextlib.nullcontext)(request.model):
            yield request

    def _captured(self, capture: Callable[..., Any], decomposed: Sequence[str], *call: Any) -> Any:
        """A trial that never gets to its decomposition must not be listed as in vain."""
        try:
            program = capture(*call)
        except Exception as error:
            cause = describe_error(error, lines=1)
            raise mistake(f"torch.export cannot capture the model ({cause})") from None
        graphs = (module.graph for module in program.graph_module.modules())
        called = {plain_name(str(node.target)) for graph in graphs for node in graph.nodes}
        if called.isdisjoint(map(plain_name, decomposed)):
            raise mistake("the captured model has it only inside another operator, if at all")
        outputs = [x for x in program.graph_signature.user_outputs if x is not None]
        if len(outputs) != len(self.picked or output_leaves(self.run[1])):
            raise mistake("remedy.py cannot take apart what the model returns")
        return program

    @cached_property
    def run(self) -> tuple[Eager, Any]:
        """The model, and its results on the example."""
        eager = Eager(self.request.model, self.call, 0)
        return eager, eager.run(self.call.tensors)

    @cached_property
    def picked(self) -> list[int]:
        """An exporter of the user's own has to leave out by itself what `outputs=` leaves out."""
        if self.request.outputs is None:
            return []
        results = self.run[1]
        return positions(read_outputs(self.request.outputs, results), results)

    def _copy(self, shares_weights: bool) -> Any:
        model = self.request.model
        shared = {id(w): w for root in self.roots for w in root.parameters() if shares_weights}
        if inspect.isfunction(model):  # deepcopy would not copy the modules that it refers to
            twin = cloudpickle.loads(cloudpickle.dumps(model))
        else:
            twin = copy.deepcopy(model, shared)
        if {*map(id, modules_behind(twin))} & {*map(id, self.roots)}:
            raise ValueError("the model cannot be copied")
        return twin


def plain_name(operator: str) -> str:
    """The same for "aten.log_sigmoid.default", "aten::log_sigmoid" and "LogSigmoid"."""
    return re.sub(r"^aten(\.|::)|\..*|_", "", operator).lower()

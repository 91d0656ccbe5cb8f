"""The changes that need torch: to the model, its export and its declaration."""

from __future__ import annotations

import ast
import contextlib
import copy
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import cloudpickle
import onnx
import torch

from ...core.recording import Graph, Precision
from ...core.result import Stage, Symptom, mistake
from ...core.text import describe_error
from ...export.exporters import why_to_wrap
from ...model.arguments.arrays import output_leaves
from ...model.arguments.axes import read_axes, read_named_axes
from ...model.arguments.call import Inputs
from ...model.arguments.containers import map_leaves
from ...model.arguments.outputs import positions, read_outputs
from ...model.carry import call_with_caches
from ...model.eager.holdings import modules_behind
from ...model.eager.runs import Eager
from ...model.request import ExportSettings, OwnExporter, Request
from .axes import declaration, narrower, redeclared
from .change import WITHOUT_GRADIENTS, Change, Cost, Kind, one, source_of
from .trials import Trial

_DEFAULT_OPSET, _OLD_OPSET = 20, 18  # dynamo cannot write every graph in an older one


class ModelChanges:
    def __init__(self, request: Request, graph: Graph | None) -> None:
        self._request, self._graph = request, graph
        self._roots = modules_behind(request.model)
        model, kwargs = request.model, request.kwargs
        if request.max_new_tokens:  # these are for `generate`, which has other parameters
            model = lambda **_: None  # noqa: E731
            kwargs = {name: x for name, x in (kwargs or {}).items() if torch.is_tensor(x)}
        call = call_with_caches(model, request.args, kwargs, request.carry is not None, 0)
        self._call, self._axes = call, read_axes(request.dynamic_shapes, call)
        if settings := request.settings:
            names = dict(zip(call.tensors, settings.options.get("input_names") or (), strict=False))
            named = request.dynamic_axes or {}  # the check has refused a key that names nothing
            self._axes += read_named_axes(named, call, names, outputs=named)

    def changes(self, trial: Trial, suspects: Sequence[str]) -> Iterator[Change]:
        axes = self._axes if trial.change.axes is None else trial.change.axes
        for fewer in narrower(axes, trial, self._call, self._graph) if axes else ():
            yield redeclared(Kind.AXES, self._axes, fewer, self._call)
        if self._request.exporter:  # or else the graph is a file, whatever the model is
            yield from self._of_model()
        graph, is_own = trial.prepared.graph, not self._request.settings
        if is_own and graph and graph.precision is Precision.QUANTISED and not trial.cell.transform:
            keywords = {"exporter": '"dynamo"', "transform": '"int8"'}
            keywords |= {} if self._request.exporter else {"onnx_model": "None"}
            price = "your own export and quantisation are replaced"
            yield one(Kind.QUANTISE, "quantise the model statically", price, keywords=keywords)
        if self._request.settings:
            yield from self._of_export(trial, suspects)
            yield from [redeclared(Kind.FIXED, self._axes, [], self._call)] if axes else ()

    def completed(self, change: Change) -> Change:
        """With the keywords and the code that follow from all of its steps together."""
        keywords, settings, export = dict(change.keywords), self._request.settings, None
        axes = self._axes if change.axes is None else change.axes
        if (change.decomposed or change.infers_axes) and settings:
            own = dict(settings.options) if settings.exporter == "dynamo" else {}
            options = {
                "input_names": list(self._call.tensors),
                "output_names": [info.name for info in self._graph.outputs]
                if self._graph
                else None,
                "opset_version": int(keywords.pop("opset", settings.opset or 0)) or None,
                "verbose": False,
                **(ast.literal_eval(keywords.pop("export_options", "{}")) or own),
            }
            dynamic = {(axis.input, axis.index) for axis in axes} | self._stepped
            by_input = [sorted(i for n, i in dynamic if n == name) for name in self._call.tensors]
            eager, results = self._run
            why_wrapped = why_to_wrap(eager, results, is_dynamo=True, is_dynamic=bool(dynamic))
            export = {
                "decomposed": change.decomposed,
                "parameters": list(self._call.arguments) if len(self._call.tensors) > 1 else None,
                "axes": by_input if dynamic else None,
                "picked": self._picked,
                "is_wrapped": bool(self._picked or why_wrapped),
                "options": {name: value for name, value in options.items() if value is not None},
            }
            # These two are in the function now, and do not go with it.
            moved = ["opset"] * bool(settings.opset) + ["export_options"] * bool(settings.options)
            keywords = {"exporter": "export", **dict.fromkeys(moved, "None"), **keywords}
        if change.axes is not None:
            keywords["dynamic_shapes"] = declaration(axes, self._call)
            keywords |= {"dynamic_axes": "None"} if self._request.dynamic_axes else {}
        return replace(change, arguments=keywords, export=export)

    @contextlib.contextmanager
    def pasted(self, change: Change) -> Iterator[Request]:
        """The request that pasting the change would make. Statements are run on a copy."""
        request, settings = self._request, self._request.settings
        pasted = ", ".join(f"{name}={value}" for name, value in change.arguments.items())
        functions = change.functions()
        given = eval(f"dict({pasted})", {"torch": torch, **functions})
        if change.decomposed:
            functions["capture"] = partial(self._captured, functions["capture"], change.decomposed)
        if statements := [line for line in change.statements if line.startswith("model.")]:
            request = replace(request, model=self._copy(shares_weights=not change.cast))
            exec("\n".join(statements), {"model": modules_behind(request.model)[0]})
        if cast := change.cast:
            inputs = ("args", "kwargs", "probes")
            request = replace(request, **{n: _cast(getattr(request, n), cast) for n in inputs})
        if "dynamic_shapes" in given:
            request = replace(request, dynamic_shapes=given.pop("dynamic_shapes"))
            request = replace(request, dynamic_axes=given.pop("dynamic_axes", None))
        if settings and change.export:
            own = OwnExporter("export", given["exporter"], settings.timeout)
            request = replace(request, source=own)
        elif settings:
            options = given.pop("export_options", settings.options)
            request = replace(request, source=replace(settings, options=options, **given))
        elif Kind.QUANTISE in change.kinds:
            request = replace(request, source=ExportSettings(given["exporter"]))
        has_gradients = torch.is_grad_enabled() and WITHOUT_GRADIENTS not in change.statements
        with torch.set_grad_enabled(has_gradients):
            yield request

    def _captured(self, capture: Callable[..., Any], decomposed: Sequence[str], *call: Any) -> Any:
        """A trial that never gets to its decomposition must not be listed as in vain."""
        try:
            program = capture(*call)
        except Exception as error:
            cause = describe_error(error, lines=1)
            raise mistake(f"torch.export cannot capture the model ({cause})") from None
        graphs = (module.graph for module in program.graph_module.modules())
        called = {_plain(str(node.target)) for graph in graphs for node in graph.nodes}
        if called.isdisjoint(map(_plain, decomposed)):
            raise mistake("the captured model has it only inside another operator, if at all")
        outputs = [x for x in program.graph_signature.user_outputs if x is not None]
        if len(outputs) != len(self._picked or output_leaves(self._run[1])):
            raise mistake("remedy.py cannot take apart what the model returns")
        return program

    @cached_property
    def _run(self) -> tuple[Eager, Any]:
        """The model, and its results on the example."""
        eager = Eager(self._request.model, self._call, 0)
        return eager, eager.run(self._call.tensors)

    @property
    def _stepped(self) -> set[tuple[str, int]]:
        """The axes that are dynamic in the check's graph only because its steps change them."""
        infos = self._graph.inputs if self._graph and self._request.carry is not None else ()
        return {
            (name, index)
            for name, info in zip(self._call.tensors, infos, strict=False)
            for index, size in enumerate(info.shape or ())
            if not str(size).isdecimal()
        } - {(axis.input, axis.index) for axis in self._axes}

    @cached_property
    def _picked(self) -> list[int]:
        """An exporter of the user's own has to leave out by itself what `outputs=` leaves out."""
        if self._request.outputs is None:
            return []
        results = self._run[1]
        return positions(read_outputs(self._request.outputs, results), results)

    def _of_model(self) -> Iterator[Change]:
        root = self._roots[0] if len(self._roots) == 1 else None
        weights = [weight for module in self._roots for weight in module.parameters()]
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in weights):
            what = "check and export without gradients"
            yield one(Kind.GRADIENTS, what, statements=(WITHOUT_GRADIENTS,))
        yield from self._of_type(weights)
        if not (found := root and next(_transformers_in(root), None)):
            return
        place, model = found
        # transformers has public ways to set these two, and none to read them.
        has_experts = any(hasattr(module, "num_experts") for module in model.modules())
        if has_experts and getattr(model.config, "_experts_implementation", None) != "batched_mm":
            line = f'{place}.set_experts_implementation("batched_mm")'
            price = "each token gathers its experts' weights, which takes memory"
            yield one(Kind.EXPERTS, "batch the experts", price, statements=(line,))
        if getattr(model.config, "_attn_implementation", None) not in (None, "eager"):
            line = f'{place}.set_attn_implementation("eager")'
            yield one(Kind.ATTENTION, "use transformers' plain attention", statements=(line,))

    def _of_type(self, weights: Sequence[torch.Tensor]) -> Iterator[Change]:
        """From float32 to float64, or from any other float type to float32."""
        tensors, request = self._call.tensors, self._request
        types = {t.dtype for t in [*weights, *tensors.values()] if t.is_floating_point()}
        cast, wanted = ("float", torch.float32) if types - {torch.float32} else ("double", None)
        inputs = [n for n, t in tensors.items() if t.is_floating_point() and t.dtype != wanted]
        has_more_inputs = request.data is not None or request.steps is not None
        if not types or self._roots[1:] or (inputs and has_more_inputs):
            return
        lines = [f"model.{cast}()"] * bool(self._roots)
        lines += [f"# and .{cast}() on the input {name!r}, in every call" for name in inputs]
        changed: dict[str, Any] = {"statements": tuple(lines), "cast": cast}
        if cast == "double":
            price = "all tensors take twice the memory, and the arithmetic is slower"
            yield one(Kind.FLOAT64, "use float64", price, Cost.NARROWER, **changed)
        else:
            price = (
                "the results are less precise"
                if torch.float64 in types
                else "the weights take twice the memory"
            )
            yield one(Kind.FLOAT32, "use float32", price, **changed)

    def _of_export(self, trial: Trial, suspects: Sequence[str]) -> Iterator[Change]:
        settings, fault, graph = self._request.settings, trial.cell.faults[0], trial.prepared.graph
        assert settings is not None
        was_dynamo = settings.exporter == "dynamo"
        other = {"exporter": source_of("torchscript" if was_dynamo else "dynamo")}
        price = "torch has deprecated that exporter" if was_dynamo else None
        yield one(Kind.EXPORTER, "use the other exporter", price, keywords=other)
        had = graph.opset if graph else settings.opset
        is_too_new = fault.about == "version" or _is_newer(fault.operators, had or 0)
        opset = _OLD_OPSET if is_too_new else _DEFAULT_OPSET if settings.opset else None
        if opset and opset != had:
            yield one(Kind.OPSET, "use another opset", keywords={"opset": str(opset)})
        if not _is_literal(dict(settings.options)):  # so they cannot be written out
            return
        is_dynamo = bool(trial.change.export) or was_dynamo != (Kind.EXPORTER in trial.change.kinds)
        option = "optimize" if is_dynamo else "do_constant_folding"
        may_help = fault.stage is not Stage.VALIDATE or fault.symptom is Symptom.INVALID
        if may_help and settings.options.get(option, True):
            options = {"export_options": source_of({**settings.options, option: False})}
            yield one(Kind.OPTIMISER, "turn off the exporter's optimiser", keywords=options)
        if self._request.max_new_tokens:  # remedy.py cannot split a model into its graphs
            return
        # torch takes a `Dim` only if it can prove that its guards hold for all of that range.
        is_refused = not trial.parts and any(not axis.declared for axis in trial.change.axes or ())
        if is_refused and is_dynamo and not trial.change.export:
            yield one(Kind.INFERRED, "export without those limits", infers_axes=True)
        known = (_decomposable().get(_plain(name)) for name in suspects)
        names = tuple(dict.fromkeys(n for n in known if n and n not in trial.change.decomposed))
        if names:
            what = f"decompose {', '.join(f'aten.{name}' for name in names)}"
            what += "" if was_dynamo else " under dynamo"
            yield one(Kind.DECOMPOSITION, what, decomposed=names)

    def _copy(self, shares_weights: bool) -> Any:
        model = self._request.model
        shared = {id(w): w for root in self._roots for w in root.parameters() if shares_weights}
        if inspect.isfunction(model):  # deepcopy would not copy the modules that it refers to
            twin = cloudpickle.loads(cloudpickle.dumps(model))
        else:
            twin = copy.deepcopy(model, shared)
        if {*map(id, modules_behind(twin))} & {*map(id, self._roots)}:
            raise ValueError("the model cannot be copied")
        return twin


def _transformers_in(root: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Each transformers model, from the outermost, and the expression that gives it."""
    for name, module in root.named_modules():
        if hasattr(module, "set_attn_implementation"):
            yield f"model.get_submodule({source_of(name)})" if name else "model", module


def _cast(value: Any, method: str) -> Any:
    def converted(_: object, leaf: Any) -> Any:
        if isinstance(leaf, Inputs):
            return Inputs(_cast(leaf.args, method), _cast(leaf.kwargs, method))
        is_float = torch.is_tensor(leaf) and leaf.is_floating_point()
        return getattr(leaf, method)() if is_float else leaf

    return map_leaves(converted, value)


def _is_newer(operators: Sequence[str], opset: int) -> bool:
    """Whether an older opset has another form of one of these operators, or none."""
    known = [name for name in operators if onnx.defs.has(name, opset)]
    return any(onnx.defs.get_schema(name, opset).since_version > _OLD_OPSET for name in known)


def _is_literal(value: Any) -> bool:
    with contextlib.suppress(ValueError, SyntaxError):
        return bool(ast.literal_eval(repr(value)) == value)
    return False


@cache
def _decomposable() -> dict[str, str]:
    """The aten operators that torch can write in other terms, by their plain names."""
    known = [*torch.export.default_decompositions(), *torch._decomp.decomposition_table]
    names = {str(op).split(".")[1] for op in known if str(op).startswith("aten.")}
    # An operator such as `add` is one of torch's primitives, and `add_` is the same in place.
    others = (n for n in names if not hasattr(torch.ops.prims, n) and not re.search("[^_]_$", n))
    return {_plain(name): name for name in sorted(others, key=len, reverse=True)}


def _plain(name: str) -> str:
    """The same for "aten.log_sigmoid.default", "aten::log_sigmoid" and "LogSigmoid"."""
    return re.sub(r"^aten(\.|::)|\..*|_", "", name).lower()

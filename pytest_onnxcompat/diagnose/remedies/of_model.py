"""The remedies that need torch: changes to the model, its export and its declaration."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import onnx
import torch

from ...core.recording import Precision
from ...core.result import Cause, Stage, Symptom
from .axes import narrower, redeclared
from .change import (
    WITHOUT_GRADIENTS,
    Catalogue,
    Change,
    Cost,
    Failure,
    Odds,
    Step,
    Trial,
    one,
    source_of,
)
from .exporting import Model, plain_name

CATALOGUE = Catalogue[Model]()
_remedy, _WRONG = CATALOGUE.remedy, Failure.WRONG_GRAPH | Failure.WRONG_ON_BACKEND
_NO_GRAPH = Failure.NOT_EXPORTED | Failure.BRANCHES_ON_DATA
_OF_BACKEND = Failure.REFUSED | Failure.WRONG_ON_BACKEND
_DEFAULT_OPSET, _OLD_OPSET = 20, 18  # dynamo cannot write every graph in an older one
# Runtimes add up many numbers in other orders than torch does, and so lose more to rounding.
_SUMS = {"CumSum", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"}


@_remedy(Failure.REFUSED, Odds.GOOD)
def static_quantisation(model: Model, trial: Trial) -> Iterator[Change]:
    request, is_quantised = model.request, trial.parts[-1].graph.precision is Precision.QUANTISED
    if is_quantised and not (request.settings or trial.cell.transform):
        keywords = {"exporter": '"dynamo"', "transform": '"int8"'}
        keywords |= {} if request.exporter else {"onnx_model": "None"}
        price = "your own export and quantisation are replaced"
        yield one("quantise the model statically", price, keywords=keywords, transforms=("int8",))


@_remedy(Failure.NOT_EXPORTED | Failure.INVALID, Odds.GOOD)
def no_limits(model: Model, trial: Trial) -> Iterator[Change]:
    """torch takes a `Dim` only if it can prove that its guards hold for all of that range."""
    is_refused = not trial.parts and any(not axis.declared for axis in trial.change.axes or ())
    is_direct = model.uses_dynamo(trial.change) and not trial.change.captures
    if is_refused and is_direct and model.can_write(trial.change):
        yield one("export without those limits", infers_axes=True)


@_remedy(Failure.NOT_EXPORTED | Failure.INVALID | _WRONG, Odds.GOOD)
def narrower_axes(model: Model, trial: Trial) -> Iterator[Change]:
    if axes := model.axes_with(trial.change):
        for fewer in narrower(axes, trial, model.call, model.graph):
            yield redeclared(model.axes, fewer, model.call)


@_remedy(_NO_GRAPH | _OF_BACKEND, Odds.SLIGHT)
def fixed_sizes(model: Model, trial: Trial) -> Iterator[Change]:
    is_cure = trial.clues.needs_fixed_sizes  # or else this might only hide a fault of values
    may_help = is_cure or not trial.failure & _WRONG
    if may_help and model.request.settings and model.axes_with(trial.change):
        yield replace(redeclared(model.axes, [], model.call), odds=Odds.GOOD if is_cure else None)


@_remedy(_NO_GRAPH, Odds.GOOD)
def batched_experts(model: Model, trial: Trial) -> Iterator[Change]:
    for place, inner in _transformers_model(model):
        # transformers has public ways to set this and the attention, and none to read them.
        has_experts = any(hasattr(module, "num_experts") for module in inner.modules())
        if has_experts and getattr(inner.config, "_experts_implementation", None) != "batched_mm":
            line = f'{place}.set_experts_implementation("batched_mm")'
            price = "each token gathers its experts' weights, which takes memory"
            yield one("batch the experts", price, statements=(line,))


@_remedy(Failure.REFUSED | Failure.NOT_EXPORTED, Odds.GOOD)
def float32(model: Model, trial: Trial) -> Iterator[Change]:
    if model.float_types - {torch.float32} and (cast := _cast_to(model, "float")):
        is_wide, odds = torch.float64 in model.float_types, None if trial.parts else Odds.FAIR
        price = "the results are less precise" if is_wide else "the weights take twice the memory"
        yield one("use float32", price, odds=odds, **cast)


@_remedy(Failure.NOT_EXPORTED | Failure.TOO_NEW | _OF_BACKEND, Odds.GOOD)
def opset(model: Model, trial: Trial) -> Iterator[Change]:
    if not (settings := model.request.settings):
        return
    had = trial.prepared.graph.opset if trial.prepared.graph else settings.opset
    is_too_new = trial.failure is Failure.TOO_NEW or _is_newer(trial.fault.operators, had or 0)
    new = _OLD_OPSET if is_too_new else _DEFAULT_OPSET if settings.opset else None
    if new and new != had:
        odds = Odds.FAIR if trial.failure & _WRONG else None
        yield one("use another opset", keywords={"opset": str(new)}, odds=odds)


@_remedy(Failure.WRONG_GRAPH | Failure.INVALID, Odds.GOOD)
def no_optimiser(model: Model, trial: Trial) -> Iterator[Change]:
    is_invalid = trial.fault.stage is Stage.VALIDATE
    if not (settings := model.request.settings) or not model.has_literal_options:
        return
    option = "optimize" if model.uses_dynamo(trial.change) else "do_constant_folding"
    may_help = not is_invalid or trial.fault.symptom is Symptom.INVALID
    if may_help and settings.options.get(option, True):
        options = {"export_options": source_of({**settings.options, option: False})}
        yield one("turn off the exporter's optimiser", keywords=options)


@_remedy(Failure.NOT_EXPORTED | Failure.REFUSED | _WRONG, Odds.GOOD)
def decomposition(model: Model, trial: Trial) -> Iterator[Change]:
    known = (_decomposable().get(plain_name(name)) for name in trial.clues.suspects)
    names = tuple(dict.fromkeys(n for n in known if n and n not in trial.change.decomposed))
    if names and model.request.settings and model.can_write(trial.change):
        what = f"decompose {', '.join(f'aten.{name}' for name in names)}"
        if not model.uses_dynamo(Change()):  # it must not get the credit for dynamo
            yield _other_exporter(model)
            what += " under dynamo"
        yield one(what, decomposed=names, keywords={"exporter": "export"})


@_remedy(_NO_GRAPH, Odds.FAIR)
def no_gradients(model: Model, trial: Trial) -> Iterator[Change]:
    if model.request.exporter and torch.is_grad_enabled() and model.has_gradients:
        odds = Odds.SLIGHT if trial.failure is Failure.BRANCHES_ON_DATA else None
        yield one("check and export without gradients", statements=(WITHOUT_GRADIENTS,), odds=odds)


@_remedy(_NO_GRAPH, Odds.FAIR)
def plain_attention(model: Model, trial: Trial) -> Iterator[Change]:
    for place, inner in _transformers_model(model):
        if getattr(inner.config, "_attn_implementation", None) not in (None, "eager"):
            line = f'{place}.set_attn_implementation("eager")'
            yield one("use transformers' plain attention", statements=(line,))


@_remedy(~Failure.TOO_COARSE, Odds.POOR)
def other_exporter(model: Model, trial: Trial) -> Iterator[Change]:
    if model.request.settings:
        yield _other_exporter(model)


@_remedy(Failure.WRONG_ON_BACKEND, Odds.SLIGHT)
def float64(model: Model, trial: Trial) -> Iterator[Change]:
    is_sum = trial.clues.found.op_type in _SUMS and trial.fault.cause is Cause.MISMATCH
    is_rounding = is_sum and trial.failure is Failure.WRONG_ON_BACKEND and not trial.cell.transform
    if is_rounding and model.float_types == {torch.float32} and (cast := _cast_to(model, "double")):
        price = "all tensors take twice the memory, and the arithmetic is slower"
        yield one("use float64", price, Cost.NARROWER, **cast)


def _other_exporter(model: Model) -> Change:
    if model.uses_dynamo(Change()):
        name, price = "torchscript", "torch has deprecated that exporter"
    else:
        name, price = "dynamo", None
    step = Step("use the other exporter", price, Cost(bool(price)), "other_exporter")
    return Change((step,), keywords={"exporter": source_of(name)})


def _cast_to(model: Model, method: str) -> dict[str, Any]:
    """The fields of a change to that type. Empty where it cannot be made."""
    request, tensors, wanted = model.request, model.call.tensors, getattr(torch, method)
    inputs = [name for name, x in tensors.items() if x.is_floating_point() and x.dtype != wanted]
    has_more_inputs = request.data is not None or request.steps is not None
    if not request.exporter or model.roots[1:] or (inputs and has_more_inputs):
        return {}
    lines = [f"model.{method}()"] * bool(model.roots)
    lines += [f"# and .{method}() on the input {name!r}, in every call" for name in inputs]
    return {"statements": tuple(lines), "cast": wanted}


def _transformers_model(model: Model) -> Iterator[tuple[str, Any]]:
    """The outermost one, if any, after the expression that gives it."""
    can_change = model.request.exporter and len(model.roots) == 1  # a file stays as it is
    for name, module in model.roots[0].named_modules() if can_change else ():
        if hasattr(module, "set_attn_implementation"):
            yield f"model.get_submodule({source_of(name)})" if name else "model", module
            return


def _is_newer(operators: Sequence[str], opset: int) -> bool:
    """Whether an older opset has another form of one of these operators, or none."""
    known = [name for name in operators if onnx.defs.has(name, opset)]
    return any(onnx.defs.get_schema(name, opset).since_version > _OLD_OPSET for name in known)


@cache
def _decomposable() -> dict[str, str]:
    """The aten operators that torch can write in other terms, by their plain names."""
    known = [*torch.export.default_decompositions(), *torch._decomp.decomposition_table]
    names = {str(op).split(".")[1] for op in known if str(op).startswith("aten.")}
    # An operator such as `add` is one of torch's primitives, and `add_` is the same in place.
    others = (n for n in names if not hasattr(torch.ops.prims, n) and not re.search("[^_]_$", n))
    return {plain_name(name): name for name in sorted(others, key=len, reverse=True)}

"""The remedies that need no torch: changes to the graph, and to the backend's options."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import onnx

from ...backends.builtin import alternatives
from ...core.recording import Precision
from ...core.result import Symptom
from ...core.tolerance import tolerance_for
from ...transforms.builtin import BUILT_IN, LOWERING
from .change import Catalogue, Change, Cost, Failure, Odds, Trial, keywords_of, one
from .float32 import keeping
from .trials import Trials

CATALOGUE = Catalogue[Trials]()
_remedy, _OF_BACKEND = CATALOGUE.remedy, Failure.REFUSED | Failure.WRONG_ON_BACKEND


@_remedy(Failure.TOO_COARSE | Failure.WRONG_ON_BACKEND, Odds.KNOWN)
def nodes_in_float32(trials: Trials, trial: Trial) -> Iterator[Change]:
    lowering = [t for t in trials.chain if t.name in LOWERING and t.function is BUILT_IN[t.name]]
    if not lowering or not trial.parts or trial.change.steps:
        return
    # Without a tolerance, a quantised graph passes only once nothing in it is quantised.
    has_goal = trial.parts[-1].graph.precision is not Precision.QUANTISED or tolerance_for(
        trial.fault.output or "", trials.failed.tolerances
    )
    if has_goal and (trial.clues.found.layers or trial.fault.symptom is Symptom.OVERFLOW):
        yield keeping(())


@_remedy(Failure.TOO_NEW, Odds.KNOWN)
def ir_version(trials: Trials, trial: Trial) -> Iterator[Change]:
    if trials.takes_transforms and trial.parts[-1].graph.ir_version > 9:
        yield one("save it with IR version 9", transforms=("ir9",))


@_remedy(Failure.REFUSED, Odds.GOOD)
def folding(trials: Trials, trial: Trial) -> Iterator[Change]:
    is_folded = trial.change.captures or trial.cell.exporter == "dynamo"  # which does that itself
    if trials.takes_transforms and (trial.change.inlined or not (is_folded or _is_dynamic(trial))):
        odds = Odds.FAIR if trial.change.inlined else None  # then more inlining is likelier
        yield one("fold constants", transforms=("fold",), odds=odds)


@_remedy(_OF_BACKEND, Odds.GOOD)
def inlining(trials: Trials, trial: Trial) -> Iterator[Change]:
    found, opset = trial.clues.found, trial.parts[-1].graph.opset or 0
    blamed = dict.fromkeys([*trial.fault.operators, *found.unsupported, found.op_type or ""])
    names = tuple(n for n in blamed if _has_definition(n, opset) and n not in trial.change.inlined)
    if trials.takes_transforms and names:
        what = f"inline ONNX's definition of {', '.join(names)}"
        yield one(what, transforms=("inline",), inlined=names)


@_remedy(_OF_BACKEND, Odds.FAIR)
def backend_options(trials: Trials, trial: Trial) -> Iterator[Change]:
    backend = trials.backend_with(trial.change)
    offered, clues = alternatives(backend, trial.fault, _is_dynamic(trial)), trial.clues
    known = [
        new
        for new in offered
        if replace(backend, **new.options) in clues.right_backends
        or (clues.needs_fixed_sizes and new.options.get("static_shapes"))
    ]
    # Those before a cure are milder forms of it, and so are tried even once that has worked.
    known += offered[: offered.index(known[0])] if known else []
    for new in [*known, *(new for new in offered if new not in known)]:
        what, odds = f"give the backend {keywords_of(new.options)}", new in known and Odds.KNOWN
        cost = Cost.NARROWER if new.is_narrower else Cost.SOME
        yield one(what, new.price, cost, options=new.options, odds=odds or None)


@_remedy(Failure.REFUSED, Odds.FAIR)
def slim(trials: Trials, trial: Trial) -> Iterator[Change]:
    if trials.takes_transforms and find_spec("onnxslim"):
        yield one("simplify the graph with onnxslim", transforms=("slim",))


def _has_definition(operator: str, opset: int) -> bool:
    """Whether ONNX defines the operator as a function of simpler ones."""
    schema: Any = onnx.defs.has(operator, opset) and onnx.defs.get_schema(operator, opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def _is_dynamic(trial: Trial) -> bool:
    inputs = (info for part in trial.parts for info in part.graph.inputs)
    return not all(isinstance(size, int) for info in inputs for size in info.shape or ())

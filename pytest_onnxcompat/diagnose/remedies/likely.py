"""Which changes are likely to mend a failure, and those of them that need no torch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import onnx

from ...backends.ort import OrtBackend
from ...backends.tensorrt.backend import TrtBackend
from ...backends.tvm import TvmBackend
from ...core.recording import Precision
from ...core.result import Cause, Diagnosis, Fault, Stage, Symptom
from ...core.tolerance import tolerance_for
from .change import Change, Cost, Kind, one, source_of
from .float32 import keeping
from .trials import LOWERING, Trial, Trials

# For each kind of failure, the changes in the order in which they are tried.
_NOT_EXPORTED = (
    "INFERRED AXES EXPERTS OPSET DECOMPOSITION GRADIENTS ATTENTION FLOAT32 EXPORTER FIXED"
)
_BRANCHES_ON_DATA = "EXPERTS ATTENTION EXPORTER FIXED GRADIENTS"
_INVALID = "INFERRED EXPORTER OPTIMISER AXES"
_TOO_NEW = "IR_VERSION OPSET EXPORTER"
_REFUSED = "QUANTISE FLOAT32 BACKEND OPSET FOLD INLINE DECOMPOSITION SLIM EXPORTER FIXED"
_WRONG_GRAPH = "AXES OPTIMISER DECOMPOSITION EXPORTER"
_WRONG_ON_BACKEND = "KEEP DECOMPOSITION INLINE BACKEND AXES OPSET EXPORTER"
_WRONG = "KEEP AXES OPTIMISER DECOMPOSITION BACKEND EXPORTER"
# Runtimes add up many numbers in other orders than torch does, and so lose more to rounding.
_SUMS = {"CumSum", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"}


def likely_changes(
    trials: Trials, trial: Trial, found: Diagnosis, suspects: Sequence[str]
) -> list[Change]:
    """For the way in which this trial failed. `suspects` name the torch operators behind it."""
    live = trials.failed.live
    if live and live.is_random and trial.cell.cause is Cause.MISMATCH:  # no graph can agree
        return []
    if trial.cell.faults[0].symptom is Symptom.TIES:  # another graph would agree only by luck
        return []
    offered = [*_of_graph(trials, trial, found), *_of_backend(trials, trial)]
    offered += trials.retry.changes(trial, suspects) if trials.retry else ()
    if trials.retry:  # pasted, a name that the project has replaced would mean something else
        offered = [c for c in offered if not _names(c, trials) & trials.retry.replaced]
    order = _order(trial.cell.faults[0], found.blame).split()
    if trial.cell.exporter == "torchscript" and "EXPORTER" in order and "DECOMPOSITION" in order:
        # A decomposition is exported by dynamo, and must not get the credit for that.
        order.insert(order.index("DECOMPOSITION"), order.pop(order.index("EXPORTER")))
    if found.op_type in _SUMS and trial.cell.cause is Cause.MISMATCH and not trials.chain:
        order += ["FLOAT64"] if found.blame == "backend" else []
    return [change for name in order for change in offered if change.kinds[0].name == name]


def _names(change: Change, trials: Trials) -> set[str]:
    """The exporters and transforms that it asks for by name."""
    given = (change.keywords.get(key, "").strip('"') for key in ("exporter", "transform"))
    kept = (transform.name for transform in trials.chain if Kind.KEEP in change.kinds)
    return {*given, *change.transforms, *kept}


def _order(fault: Fault, blame: str) -> str:
    if fault.about == "GuardOnDataDependentSymNode":  # the class of torch's error
        return _BRANCHES_ON_DATA
    if fault.stage is Stage.EXPORT:
        return _NOT_EXPORTED if fault.cause is Cause.ERROR else "EXPORTER"
    if fault.symptom is Symptom.OVERFLOW or blame == "transform":
        return "KEEP"
    if fault.stage.order < Stage.LOAD.order:
        return _INVALID if fault.stage is Stage.VALIDATE and fault.about != "lost state" else ""
    if fault.stage.order < Stage.RUN.order:
        return _TOO_NEW if fault.about == "version" else _REFUSED
    return {"exporter": _WRONG_GRAPH, "backend": _WRONG_ON_BACKEND}.get(blame, _WRONG)


def _of_graph(trials: Trials, trial: Trial, found: Diagnosis) -> Iterator[Change]:
    retry, fault = trials.retry, trial.cell.faults[0]
    if not trial.parts or (retry and retry.has_own_assertions):  # `onnx_export` has no transform=
        return
    graph = trial.parts[-1].graph
    # Without a tolerance, a quantised graph passes only once nothing in it is quantised.
    has_goal = graph.precision is not Precision.QUANTISED or tolerance_for(
        fault.output or "", trials.failed.tolerances
    )
    is_lowered = any(transform.name in LOWERING for transform in trials.chain)
    if is_lowered and has_goal and (found.layers or fault.symptom is Symptom.OVERFLOW):
        yield keeping(())
    if trials.failed.cell.transform and not retry:  # a recording lacks the transform's options
        return
    if graph.ir_version > 9:
        yield one(Kind.IR_VERSION, "save it with IR version 9", transforms=("ir9",))
    if find_spec("onnxslim"):
        yield one(Kind.SLIM, "simplify the graph with onnxslim", transforms=("slim",))
    is_folded = trial.change.export or trial.cell.exporter == "dynamo"  # which does that itself
    if trial.change.inlined or not (is_folded or _is_dynamic(trial)):
        yield one(Kind.FOLD, "fold constants", transforms=("fold",))
    blamed = dict.fromkeys([*fault.operators, *found.unsupported, found.op_type or ""])
    defined = (name for name in blamed if _has_definition(name, graph.opset or 0))
    if names := tuple(name for name in defined if name not in trial.change.inlined):
        what = f"inline ONNX's definition of {', '.join(names)}"
        yield one(Kind.INLINE, what, transforms=("inline",), inlined=names)


def _of_backend(trials: Trials, trial: Trial) -> Iterator[Change]:
    backend, cell = trials.failed.worker.backend, trial.cell

    def variant(price: str, cost: Cost = Cost.SOME, **option: Any) -> Change:
        [(name, value)] = option.items()
        what = f"give the backend {name}={source_of(value)}"
        return one(Kind.BACKEND, what, price, cost, backend=replace(backend, **option))  # type: ignore[type-var]

    slower = "the runtime optimises less, and may be slower"
    if type(backend) is OrtBackend and backend.optimization != "none":
        # A refusal is seldom the optimiser's, and one trial shows whether it is.
        is_refusal = (cell.stage, cell.cause) == (Stage.LOAD, Cause.ERROR)
        if not is_refusal and backend.optimization != "basic":
            yield variant(slower, optimization="basic")
        yield variant(slower, optimization="none")
    if type(backend) is TrtBackend and backend.optimization_level != 0 and cell.stage != Stage.LOAD:
        yield variant(slower, optimization_level=0)
    if type(backend) is TvmBackend and not backend.static_shapes and _is_dynamic(trial):
        yield variant(
            "TVM compiles the graph anew for each input shape", Cost.NARROWER, static_shapes=True
        )


def _has_definition(operator: str, opset: int) -> bool:
    """Whether ONNX defines the operator as a function of simpler ones."""
    schema: Any = onnx.defs.has(operator, opset) and onnx.defs.get_schema(operator, opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def _is_dynamic(trial: Trial) -> bool:
    inputs = (info for part in trial.parts for info in part.graph.inputs)
    return not all(isinstance(size, int) for info in inputs for size in info.shape or ())

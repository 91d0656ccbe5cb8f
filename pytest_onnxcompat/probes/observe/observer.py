"""Observing an eager run's operators for decision points, lookups and negligible modules."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...core.attribution import Abandoned, WatcherError
from ...model.arguments.arrays import output_arrays
from ...model.arguments.call import Tensors
from ...model.eager.hazards import fully_masked_rows, hazard_of, indices_of
from ...model.eager.hooks import Args, FunctionHook, Kwargs, calling_line, tracking_modules
from ...model.eager.limits import Cost, attention_scores
from ...model.eager.runs import Eager
from ...model.eager.tensors import dense_tensors, is_integer, tensor_leaves
from .limits import CLAMPS, limits_of
from .masks import MaskUses
from .negligible import is_within, negligible_operands
from .observation import Decision, DecisionPoint, Kind, Observation
from .python_reads import PythonReads
from .recorder import UNTAINTED, Margins, Recorder, Taint, joined

_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1, "eq": 0, "ne": 0}
_LOGIC = ("and", "or", "to_copy", "clone", "bitwise_and", "bitwise_or", "logical_and", "logical_or")
_COPIES = frozenset(
    {"cat", "clone", "constant_pad_nd", "copy", "flip", "masked_fill", "repeat", "roll", "stack"}
    | {"to_copy", "unsafe_view", "where", *CLAMPS}
)
# Most of a model's operators are these. They decide nothing, look nothing up and copy nothing.
_SMOOTH = frozenset(
    {"add", "addmm", "bmm", "convolution", "gelu", "mean", "mm", "mul", "neg", "pow", "rsqrt"}
    | {"native_batch_norm", "native_layer_norm", "sigmoid", "silu", "sub", "sum", "tanh"}
)
_WEIGHTS = Taint(has_weights=True)
_MOST_SOUGHT = 16  # more constants than this are a range of positions or classes, not special ids


def observe(eager: Eager, tensors: Tensors, limit: Cost | None = None) -> Observation | None:
    """None if the model raises, is stopped for its cost, or cannot be watched."""
    observer, outputs = Observer(eager), None
    with contextlib.suppress(WatcherError):  # the search gives a star for it
        outputs = observer.run(eager, tensors, limit)
    observer.inputs = {}  # free them now, since the observer is in a reference cycle
    return None if outputs is None else observer.finish(outputs)


class Observer(Recorder):
    """Observes one run. The branch at `forced` is made to go the other way.

    It ends before an operator meets a hazard that is not `allowed`, since that may crash torch.
    Modules and parameters that are `known` to be visible in the outputs are not followed again.
    """

    def __init__(
        self,
        eager: Eager,
        forced: DecisionPoint | None = None,
        allowed: set[str] | None = None,
        known: Collection[str] = (),
    ) -> None:
        super().__init__(forced)
        self._allowed = allowed
        self._modules, self._weights = eager.module_names, eager.weights
        names = [name for name in (*self._modules.values(), *self._weights) if name not in known]
        self._bits = {name: 1 << place for place, name in enumerate(names)}
        self._running: list[str] = []  # the modules that are being called, the innermost last
        self._reads = PythonReads(self)

    @contextlib.contextmanager
    def start(self, tensors: Tensors) -> Iterator[None]:
        for name, weight in self._weights.items():
            if not (bit := self._bits.get(name)):
                self.set_taint(weight, _WEIGHTS)
            # A matrix of zeros hides its use. A bias or a class token of zeros hides nothing.
            elif sum(size > 1 for size in weight.shape) > 1:
                visible = 0 if is_within(weight.detach(), 0) else bit
                self.set_taint(weight, Taint(has_weights=True, reached=bit, visible=visible))
            else:
                self.set_taint(weight, Taint(has_weights=True, gains=bit))
        for name, tensor in tensors.items():
            self.set_taint(tensor, Taint(frozenset([name]), copied=frozenset([name])))
        self.inputs = tensors
        self.integers = {n: t.long().clone() for n, t in tensors.items() if is_integer(t)}
        self._masks = MaskUses(tensors, self.seen.uses)
        modules = tracking_modules(self._modules, self._running, self.seen.called)
        with modules, FunctionHook(self._reads.call):
            yield

    def finish(self, outputs: Any) -> Observation:
        taint = joined(filter(None, map(self.taint_of, tensor_leaves(outputs))))
        for name, bit in self._bits.items():
            if taint.reached & bit:
                (self.seen.visible if taint.visible & bit else self.seen.negligible).add(name)
        digest = hashlib.sha1()
        for array in output_arrays(outputs, copy=False).values():
            digest.update(array.reshape(-1).view("uint8").data)
        self.seen.result = digest.digest()
        return self.seen

    def on_view(self, name: str, args: Args) -> None:
        self.seen.operators.append(name)
        if name == "slice" and len(args) > 3 and not self._reads.is_indexing:
            self.note_cut(args[0], args[1], args[3], calling_line)
        elif name == "split":
            self.note_cut(args[0], args[2] if args[2:] else 0, args[1], calling_line)

    def on_operator(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
        # The operands are examined before the call, which may overwrite one.
        operands = dense_tensors([*args, *kwargs.values()])
        taints = [self.taint_of(tensor) or UNTAINTED for tensor in operands]
        taint = self._taint_of_result(name, args, operands, taints)
        if name not in _SMOOTH:
            if taint.inputs:
                self._note_uses(name, args, kwargs)
            self._note_limits(name, args)
            self._note_tables(name, args)
        if taint.inputs:
            self._masks.note(name, operands, taints, kwargs)
        result = func(*args, **kwargs)
        if name in ("local_scalar_dense", "equal", "allclose"):
            # `PythonReads` notes the branches of Python code, but does not see TorchScript's.
            if isinstance(result, bool) and not self._reads.is_calling:
                return self.note(Kind.BRANCH, calling_line(), self.decision(result, *operands))
            return result
        results = dense_tensors(result)
        self.seen.operators.append(name)
        # A graph makes an attention's scores, and then their softmax.
        self.seen.work.append(sum(map(torch.numel, results)) + 2 * attention_scores(name, args))
        if taint.inputs and results and (mask := _selecting_mask(name, args)) is not None:
            self.note(Kind.EMPTY, None, self.decision(not results[0].numel(), mask))
        if module := self._bits.get(self._running[-1]) if self._running else 0:
            taint = taint._replace(reached=taint.reached | module, visible=taint.visible | module)
        for tensor in results:
            is_hidden = taint.visible and is_within(tensor, 0)
            self.set_taint(tensor, taint._replace(visible=0) if is_hidden else taint)
        return result

    def _taint_of_result(
        self, name: str, args: Args, operands: Sequence[torch.Tensor], taints: Sequence[Taint]
    ) -> Taint:
        taint = joined(taints)
        if not taint.inputs or (name in _SMOOTH and not (taint.reached or taint.gains)):
            return taint
        pairs = list(zip(operands, taints, strict=True))
        gains = taint.gains if name in ("mul", "addcmul", "lerp") else 0
        reached, visible = taint.reached | gains, taint.visible | gains
        is_mixed = visible and any(own.visible != visible for own in taints)
        if is_mixed and (negligible := negligible_operands(name, args)):
            rest = (own for tensor, own in pairs if not any(tensor is t for t in negligible))
            visible = joined(rest).visible
        copied, margins = UNTAINTED.copied, self._margins(name, args)
        if name in _COPIES:
            copied = copied.union(*(own.copied for tensor, own in pairs if is_integer(tensor)))
        return Taint(taint.inputs, taint.has_weights, reached, visible, 0, margins, copied)

    def _note_uses(self, name: str, args: Args, kwargs: Kwargs) -> None:
        """Note what an operator demands of the inputs, or looks for in them."""
        for indices, size in indices_of(name, args):
            self.note_lookup(indices, size)
        if name in ("eq", "ne", "isin"):
            self._note_sought(args[0], args[1])
            self._note_sought(args[1], args[0])
        if hazard := hazard_of(name, args, kwargs):
            self.seen.hazards.add(hazard)
            if self._allowed is not None and hazard not in self._allowed:
                raise Abandoned(hazard)
        if (masked := fully_masked_rows(name, args, kwargs)) is not None:
            self.seen.has_masked_rows |= bool(masked.any())
        if name == "cond":
            decision = replace(self.decision(bool(args[0]), args[0]), can_be_forced=False)
            self.note(Kind.BRANCH, calling_line(), decision)

    def _note_limits(self, name: str, args: Args) -> None:
        for limit in limits_of(name, args, self._varies):
            found = self.decision(None, limit.values, limit.bounds)
            # Integers that come from no input are positions, which cross a limit as sizes grow.
            if not found.inputs and (found.depends_on_weights or not is_integer(limit.values)):
                continue
            is_crossed = limit.is_crossed_by(margin := limit.margin())
            found = replace(found, outcome=is_crossed, is_settled=is_crossed, margin=margin)
            found = replace(found, against=limit.against, operator=name, is_upper=limit.is_upper)
            self.note(Kind.LIMIT, calling_line(), found)

    def _varies(self, value: Any) -> bool:
        return bool(self.decision(None, value).inputs)

    def _note_tables(self, name: str, args: Args) -> None:
        """Note how far positions are from the end of their table. Ids are no positions."""
        if (
            name not in ("embedding", "index", "index_select")
            or self.decision(None, args[0]).inputs
        ):
            return
        for indices, rows in indices_of(name, args):
            taint = self.taint_of(indices) or Taint()
            if indices.numel() and not (taint.copied or taint.has_weights):
                end = Decision(False, taint.inputs, int(indices.max()) + 1 - rows, rows)
                self.note(Kind.TABLE, calling_line(), end)

    def _note_sought(self, values: Any, wanted: Any) -> None:
        """Note the constants that an input's own integers are matched against."""
        taint, other = self.taint_of(values), self.taint_of(wanted)
        if not taint or not is_integer(values) or (other and other.inputs):
            return
        constants = torch.as_tensor(wanted).flatten()
        if is_integer(constants) and len(constants) <= _MOST_SOUGHT:
            for name in self.integers.keys() & taint.copied:
                self.seen.sought.setdefault(name, set()).update(constants.tolist())

    def _margins(self, name: str, args: Args) -> Margins | None:
        """A comparison makes them, and logical operators pass them on to the `if`."""
        if name in _COMPARISONS and args[0].numel() and not args[0].is_complex():
            right = torch.as_tensor(args[1]).double()
            differences, sign = args[0].double() - right, _COMPARISONS[name]
            if not differences.numel():
                return None
            low, high = map(float, differences.aminmax())
            if not sign:
                low = high = float(differences.flatten()[differences.abs().argmin()])
            return Margins(*((high, low) if sign > 0 else (low, high)), float(right.mean()))
        known = next((t.margins for a in args[:2] if (t := self.taint_of(a)) and t.margins), None)
        if known is None or name in _LOGIC:
            return known
        if name in ("bitwise_not", "logical_not"):
            return Margins(known.for_all, known.for_any, known.against)
        if name in ("any", "all"):
            margin = known.for_any if name == "any" else known.for_all
            return Margins(margin, margin, known.against)
        return None


def _selecting_mask(name: str, args: Args) -> Any | None:
    """The boolean tensor that decides how long an operator's result is, as in `x[mask]`."""
    if name in ("nonzero", "masked_select"):
        return args[name == "masked_select"]
    indices = dense_tensors(args[1]) if name == "index" else []
    return next((index for index in indices if index.dtype == torch.bool), None)

"""What a trace of eager torch adds to the pieces: bounds, gradients, and operators' limits."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ...core.recording import Arrays
from ...model.eager.hooks import Args
from ...model.eager.replay import Call, TorchTrace
from ...model.eager.trace import record_trace
from ...pieces.cutting import Piece
from ...pieces.eager.bounds import TorchBounds
from ...pieces.eager.steering import TorchSteering
from ...pieces.steering import Conformed
from ..observe.limits import limits_of
from ..piecewise import Piecewise
from .search import EagerSearch

_NAN_TESTS = ("isnan", "nan_to_num", "isfinite")


@dataclass
class EagerPiecewise(Piecewise):
    search: EagerSearch

    @cached_property
    def trace(self) -> TorchTrace:
        trace = record_trace(self.search.reference.eager, self.search.reference.tensors(self.case))
        trace.watcher = self._note_limits
        return trace

    @cached_property
    def bounds(self) -> TorchBounds:
        weights = {tensor.untyped_storage() for tensor in self.search.reference.eager.state.tensors}
        if self.has_dynamic_axes and self.sides:
            return TorchBounds(self.trace, self.ranges, weights, self.sides.varying_numbers)
        return TorchBounds(self.trace, self.ranges, None)

    @property
    def complex_steps(self) -> set[int]:
        return {step for step, dtype in enumerate(self.trace.dtypes) if dtype.is_complex}

    def steering(self, piece: Piece, conformed: Conformed) -> TorchSteering:
        def traced(arrays: Arrays) -> TorchTrace:
            return record_trace(self.search.reference.eager, self.search.tensors(arrays))

        start = self.search.inputs_of(self.case)
        return TorchSteering(self.trace, piece, start, conformed, traced)

    def tests_for_nan(self, step: int) -> bool:
        call = self.trace.results[step][0]
        return call is not None and _tests_for_nan(call.name, call)

    def _note_limits(self, step: int, call: Call, args: Args) -> None:
        varying = [
            x for x, o in zip(args, call.args, strict=True) if getattr(o, "step", None) is not None
        ]
        for limit in limits_of(call.name, args, lambda value: any(value is x for x in varying)):
            if limit.is_crossed_by(limit.margin()):
                against = limit.against if limit.bounds is None else None
                self._crossed.setdefault(step, set()).add((limit.is_upper, against))


def _tests_for_nan(name: str, call: Call) -> bool:
    steps = [operand.step for operand in call.operands]
    return name in _NAN_TESTS or (name in ("eq", "ne") and steps[1:] == steps[:1])

"""The answers that need the torch model itself, and so cannot be part of a recording."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..compare.cases import blamed_on_randomness
from ..compare.rounding import Exact
from ..core.attribution import WatcherError
from ..core.recording import Array, Arrays, Case, LiveModel
from ..core.result import Fault
from ..core.stopwatch import latency_of
from ..core.trace import Trace
from ..model.arguments.arrays import restructure
from ..model.eager.trace import record_trace
from ..model.reference import Reference
from ..model.rounding import exact_results
from ..model.ties import Ties


@dataclass(frozen=True)
class TorchModel:
    reference: Reference
    before: LiveModel | None = None
    is_pinned: bool = False  # whether the graph of a generation has been given eager's noise
    _in_float64: dict[str, Arrays] = field(default_factory=dict)
    _ties: dict[tuple[str, ...], Ties] = field(default_factory=dict)

    @property
    def is_random(self) -> bool:
        """In a way that nothing has allowed for, which is only so in a generation."""
        is_part = bool(self.reference.request.part)
        return is_part and not self.is_pinned and self.reference.eager.is_random

    def postprocessed(self, case: Case, outputs: Arrays) -> Arrays:
        reference, tensors = self.reference, self.reference.tensors(case)
        is_alike = case.outputs.keys() == reference.example.outputs.keys()
        structure = reference.structure if is_alike else reference.eager.run(tensors)
        return reference.compared(restructure(dict(outputs), structure), tensors)

    def in_float64(self, case: Case) -> Arrays:
        # A random model's noise would pass for rounding.
        if case.name not in self._in_float64 and not self.is_random:
            self._in_float64.clear()  # only the case at hand is asked about again
            tensors, self._in_float64[case.name] = self.reference.tensors(case), {}
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                self._in_float64[case.name] = exact_results(self.reference, case, tensors)
        return self._in_float64.get(case.name, {})

    def scatters(self, case: Case, output: str) -> Iterator[Array]:
        results = self.in_float64(case)
        return results.scatters(output) if isinstance(results, Exact) else iter(())

    def explained(self, fault: Fault, case: Case, actual: Arrays) -> Fault:
        if fault.output is None or fault.output not in actual:
            return fault
        if self.is_random:
            return blamed_on_randomness(fault)
        if (key := (case.name, *case.compared)) not in self._ties:
            self._ties.clear()  # only the case at hand is asked about again
            self._ties[key] = Ties(self.reference, case)
        with contextlib.suppress(WatcherError):  # the fault stands, with or without an explanation
            return self._ties[key].explained(fault, actual)
        return fault

    def median_seconds(self, case: Case) -> float | None:
        # A model that keeps state may refuse to be called again and again.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            return latency_of(self.reference.eager.timings(self.reference.tensors(case))).median
        return None

    def trace(self, case: Case) -> Trace:
        return record_trace(self.reference.eager, self.reference.tensors(case))

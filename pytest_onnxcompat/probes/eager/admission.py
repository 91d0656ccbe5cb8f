"""Admitting a candidate as a probe, if a correct graph must agree with eager torch on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from ...core.recording import Arrays, Case, Origin
from ...model.arguments.call import Tensors
from ...model.eager.limits import NO_LIMIT, UNCOUNTED, Cost, TooCostly
from ...model.eager.perturbation import perturbed_outputs, with_masked_rows_scrambled
from ...model.eager.runs import tolerating_failure
from ...model.reference import Reference
from ..goals import NOT_COMPARED, Refusal, Why, stopped
from ..observe.observation import Kind, Observation
from ..search import Admitted
from ..steadiness import Differences, if_steady, not_finite, usual_differences

T = TypeVar("T")


@dataclass(frozen=True)
class Admission:
    reference: Reference
    can_perturb: bool
    is_coarse: bool = False  # whether the graph computes in less than float32

    def case(
        self, name: str, origin: Origin, tensors: Tensors, seen: Observation
    ) -> Admitted | Refusal:
        """A case if eager torch accepts the inputs, and is steady and free of ties on them."""
        reference, case = self.reference, None
        failure = Refusal(Why.REJECTED, "the model fails on it")
        limit = self._limit(tensors, len(seen.operators) + len(seen.decisions))
        # Unless Python reads a tensor's values, it goes the way that it went when it was observed.
        if not any(point.kind in (Kind.BRANCH, Kind.NUMBER) for point in seen.decisions):
            limit = replace(limit, lines=UNCOUNTED)
        with tolerating_failure():
            try:
                with reference.eager.bounded_calls():
                    outputs = reference.eager.call_again(reference.call.copies(tensors), limit)
                failure = NOT_COMPARED if reference.request.postprocess else failure
                case = self._bounded(lambda: reference.case(name, tensors, outputs))
            except TooCostly as error:
                return stopped(error)
        if case is None:
            return failure
        case = replace(case, origin=origin)
        if refusal := not_finite(case, reference.example):
            return refusal
        if not self.can_perturb or origin.needs_only_numbers:
            return Admitted(case)
        if seen.has_masked_rows:
            case = replace(case, undecided=self._padding_by_experiment(case, tensors))
        perturbed = self._perturbed(tensors, limit)
        return if_steady(case, reference.example, perturbed, lambda: self._usual, self.is_coarse)

    def _padding_by_experiment(self, case: Case, tensors: Tensors) -> Arrays:
        """The elements that depend on fully masked queries. Compare `left_padding`."""
        actual = self._compared(with_masked_rows_scrambled(self.reference.eager, tensors), tensors)
        changed = {
            name: actual[name] != expected
            for name, expected in case.compared.items()
            if name in actual and actual[name].shape == expected.shape
        }
        # Leave out whole tokens, since a feature may stay equal by chance, as after a ReLU.
        return {
            name: where | where.any(-1, keepdims=True) if where.ndim > 2 else where
            for name, where in changed.items()
            if where.any()
        }

    @cached_property
    def _usual(self) -> Differences:
        tensors, example = self.reference.call.tensors, self.reference.example
        limit = self._limit(tensors, self.reference.eager.usual_cost.operators)
        return usual_differences(example, self._perturbed(tensors, limit))

    def _limit(self, tensors: Tensors, operators: float) -> Cost:
        """A loop that runs until nothing changes never ends when perturbed, so give up early."""
        return replace(self.reference.eager.limit_for(tensors), operators=4 * operators + 500)

    def _perturbed(self, tensors: Tensors, limit: Cost) -> Iterator[Arrays]:
        for outputs in perturbed_outputs(self.reference.eager, tensors, limit):
            yield self._compared(outputs, tensors)

    def _compared(self, outputs: Any, tensors: Tensors) -> Arrays:
        with tolerating_failure():
            return self._bounded(lambda: self.reference.compared(outputs, tensors))
        return {}

    def _bounded(self, call: Callable[[], T]) -> T:
        """For a call of the user's postprocess, which may run away just as their model may."""
        if self.reference.request.postprocess is None:
            return call()
        return self.reference.eager.bounded(call, {}, self._postprocess_limit)

    @cached_property
    def _postprocess_limit(self) -> Cost:
        reference, eager = self.reference, self.reference.eager
        on_example = partial(reference.compared, reference.structure, reference.call.tensors)
        eager.bounded(on_example, {}, NO_LIMIT)
        return eager.last_cost.allowance(effort=eager.effort)

"""Whether a mismatch is one that another order of equal scores gives in eager torch too."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

from ...compare.outputs import compare_outputs
from ...core.recording import Arrays, Case
from ...core.result import Fault, Symptom
from ...model.eager.runs import tolerating_failure
from ...model.eager.ties import differ_by_ties
from ...model.reference import Reference
from .perturbation import TieBreaker

_MOST_OF_A_RESULT = 0.25  # a share of the elements, from which a change may alter a count too
_COMPARE_SCORES = "use postprocess= to compare the scores instead, or to sort the results"


@dataclass(frozen=True)
class Ties:
    reference: Reference
    case: Case

    def explained(self, fault: Fault, actual: Arrays) -> Fault:
        """The fault, with a symptom and advice if ties account for it."""
        reference, name = self.reference, fault.output or ""
        if fault.about not in (None, "shape") or fault.symptom:
            return fault
        tensors, expected = reference.tensors(self.case), self.case.compared[name]
        is_tied = differ_by_ties(reference.eager, tensors, actual[name], expected)
        line = "the indices differ only because their scores tie"
        if is_tied is None:  # the output is computed from a ranking, as a detector's boxes are
            place, changed = self._reordered
            wrong = _wrong_shares(actual, {name: expected})[name]
            # A fault far larger than what ties do is a fault, even in a model that has some.
            is_tied = changed.get(name, 0) >= wrong / 2 > 0 or (
                fault.about == "shape" and max(changed.values(), default=0) >= _MOST_OF_A_RESULT
            )
            line = (
                f"scores tie in {place}, and eager torch's own result changes as much if they "
                "are put in another order"
            )
        if not is_tied:
            return fault
        redraw = "if the model is untrained, check it with redraw_weights=True. Otherwise "
        hint = f"either order is right: {redraw if reference.request.settings else ''}"
        return fault.with_line(line, symptom=Symptom.TIES, hint=hint + _COMPARE_SCORES)

    @cached_property
    def _reordered(self) -> tuple[str | None, dict[str, float]]:
        """Where the first tie is, and the share of each output that changes with the order."""
        reference, breaker = self.reference, TieBreaker()
        eager, tensors = reference.eager, reference.tensors(self.case)
        with tolerating_failure():
            outputs = eager.near(tensors, partial(eager.run_bounded, tensors, breaker))
            if breaker.first_tie:
                reordered = reference.compared(outputs, tensors)
                return breaker.first_tie, _wrong_shares(reordered, self.case.compared)
        return None, {}


def _wrong_shares(actual: Arrays, expected: Arrays) -> dict[str, float]:
    """An output of another shape is wrong throughout."""
    found = compare_outputs(actual, expected)
    wrong = {fault.output for fault in found.faults}
    return {r.name: r.differing / max(1, r.elements) or r.name in wrong for r in found.results}

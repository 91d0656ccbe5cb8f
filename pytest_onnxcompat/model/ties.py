"""Whether a mismatch is one that another order of equal scores gives in eager torch too."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..compare.outputs import compare_outputs
from ..core.recording import Array, Arrays, Case
from ..core.result import Fault, Symptom
from .arguments.arrays import to_array
from .eager.hazards import RANKINGS, ranking_axis, takes_first
from .eager.hooks import Args, Kwargs, calling_line
from .eager.perturbation import Perturber, margin_of
from .eager.runs import tolerating_failure
from .eager.tensors import dense_tensors, is_same
from .reference import Reference

_MOST_OF_A_RESULT = 0.25  # a share of the elements, from which a change may alter a count too
_COMPARE_SCORES = "use postprocess= to compare the scores instead, or to sort the results"


class _Ranking(NamedTuple):
    scores: torch.Tensor
    axis: int | None
    indices: torch.Tensor
    takes_first: bool


class _TieBreaker(Perturber):
    """Puts scores that are all but equal in another order, and changes nothing else."""

    def __init__(self) -> None:
        super().__init__(sign=1)
        self.first_tie: str | None = None  # the operator, and the line that called it
        self.rankings: list[_Ranking] = []

    def taint_of(self, value: Any) -> bool:
        return True  # any score may have been rounded

    def on_operator(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
        result = other = func(*args, **kwargs)
        if name in RANKINGS:
            other = self._with_ties_broken(name, func, args, kwargs, result)
            if isinstance(result, tuple) or name.startswith("arg"):
                axis, indices = ranking_axis(name, args, kwargs), dense_tensors(result)[-1]
                ranking = _Ranking(
                    args[0].clone(), axis, indices.clone(), takes_first(name, kwargs)
                )
                self.rankings.append(ranking)
        elif name == "nms" and args[1].numel():  # torchvision's, which sorts the scores itself
            other = func(args[0], args[1] + self._noise(args[1]) * margin_of(args[1]), *args[2:])
        if other is not result and not all(map(is_same, *map(dense_tensors, (result, other)))):
            line = calling_line()
            self.first_tie = self.first_tie or (f"{name} at {line}" if line else name)
        return other


@dataclass(frozen=True)
class Ties:
    reference: Reference
    case: Case

    def explained(self, fault: Fault, actual: Arrays) -> Fault:
        """The fault, with a symptom and advice if ties account for it."""
        reference, name = self.reference, fault.output or ""
        if fault.about not in (None, "shape") or fault.symptom:
            return fault
        expected, (breaker, changed) = self.case.compared[name], self._reordered
        is_tied = self._picks_as_well(breaker.rankings, actual[name], expected)
        line = "the indices differ only because their scores tie"
        if is_tied is None:  # the output is computed from a ranking, as a detector's boxes are
            wrong = _wrong_shares(actual, {name: expected})[name]
            # A fault far larger than what ties do is a fault, even in a model that has some.
            is_tied = changed.get(name, 0) >= wrong / 2 > 0 or (
                fault.about == "shape" and max(changed.values(), default=0) >= _MOST_OF_A_RESULT
            )
            line = (
                f"scores tie in {breaker.first_tie}, and eager torch's own result changes as much "
                "if they are put in another order"
            )
        if not is_tied:
            return fault
        redraw = "if the model is untrained, check it with redraw_weights=True. Otherwise "
        hint = f"either order is right: {redraw if reference.request.settings else ''}"
        return fault.with_line(line, symptom=Symptom.TIES, hint=hint + _COMPARE_SCORES)

    def _picks_as_well(
        self, rankings: list[_Ranking], actual: Array, expected: Array
    ) -> bool | None:
        """Whether `actual` picks scores as good. None unless `expected` is from a ranking."""
        if expected.dtype.kind != "i" or actual.shape != expected.shape:
            return None
        own = [r for r in rankings if np.array_equal(to_array(r.indices).ravel(), expected.ravel())]
        inputs = self.case.inputs.values()
        for ranking in own:
            scores = to_array(ranking.scores)
            # No runtime can have rounded these apart, so there the first is promised.
            is_exact = scores.dtype.kind in "biu" or any(np.array_equal(scores, x) for x in inputs)
            is_promised = ((scores == 0) | is_exact) & ranking.takes_first
            if _picks_equal_scores(scores, ranking.axis, is_promised, actual, expected):
                return True
        return False if own else None

    @cached_property
    def _reordered(self) -> tuple[_TieBreaker, dict[str, float]]:
        """The rankings, and the share of each output that changes with their order."""
        reference, breaker = self.reference, _TieBreaker()
        eager, tensors = reference.eager, reference.tensors(self.case)
        with tolerating_failure():
            outputs = eager.near(tensors, partial(eager.run_bounded, tensors, breaker))
            if breaker.first_tie:
                reordered = reference.compared(outputs, tensors)
                return breaker, _wrong_shares(reordered, self.case.compared)
        return breaker, {}


def _picks_equal_scores(
    scores: Array, axis: int | None, promised: Array, actual: Array, expected: Array
) -> bool:
    if axis is None or not scores.ndim:
        scores, axis = scores.ravel(), 0
    shape = list(scores.shape)
    shape[axis] = -1
    actual, expected = actual.reshape(shape), expected.reshape(shape)
    in_range = ((actual >= 0) & (actual < scores.shape[axis])).all()
    if not in_range or not np.diff(np.sort(actual, axis), axis=axis).all():
        return False
    picked, wanted = (np.take_along_axis(scores, side, axis) for side in (actual, expected))
    is_promised = np.take_along_axis(promised.reshape(scores.shape), expected, axis)
    if (is_promised & (picked == wanted) & (actual != expected)).any():
        return False
    return not compare_outputs({"scores": picked}, {"scores": wanted}).faults


def _wrong_shares(actual: Arrays, expected: Arrays) -> dict[str, float]:
    """An output of another shape is wrong throughout."""
    found = compare_outputs(actual, expected)
    wrong = {fault.output for fault in found.faults}
    return {r.name: r.differing / max(1, r.elements) or r.name in wrong for r in found.results}

"""What lies on the other side of a branch, found by forcing the model there."""

from __future__ import annotations

import contextlib
from enum import Enum, auto
from functools import partial

from ...core.attribution import WatcherError
from ...model.arguments.call import Tensors
from ..observe.observation import DecisionPoint, Kind, Observation
from ..observe.observer import Observer
from ..observe.source import is_deliberate
from ..search import Search, Trial


class OtherSide(Enum):
    RAISES = auto()  # the branch is an assertion, so no legal input goes there
    # It only warns, perhaps. This is no proof: a crop does nothing to a short input either.
    SAME = auto()
    DIFFERS = auto()  # or may do so, since it could not be forced


def other_side(search: Search, point: DecisionPoint, trial: Trial) -> OtherSide:
    can_be_forced = trial.seen.decisions[point].can_be_forced
    if point.kind not in (Kind.BRANCH, Kind.SIZE) or not can_be_forced:
        return OtherSide.DIFFERS
    with contextlib.suppress(WatcherError):
        ask = partial(_forced, search, point, trial.tensors, trial.seen)
        return search.once((point, id(trial.seen)), ask)
    return OtherSide.DIFFERS


def _forced(search: Search, point: DecisionPoint, tensors: Tensors, own: Observation) -> OtherSide:
    observer = Observer(search.reference.eager, forced=point, known=search.usual.visible)
    outputs = observer.run(search.reference.eager, tensors)
    if observer.error:
        return OtherSide.RAISES if is_deliberate(observer.error) else OtherSide.DIFFERS
    seen = observer.finish(outputs)
    is_same = (seen.operators, seen.result) == (own.operators, own.result)
    return OtherSide.SAME if is_same else OtherSide.DIFFERS

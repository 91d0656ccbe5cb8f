"""What lies on the other side of a branch, found by forcing the model there."""

from __future__ import annotations

import dis
from enum import Enum, auto

import torch

from ..observe.observation import Fork, Kind
from ..observe.observer import Watcher
from ..search import Search, Trial


class Detour(Enum):
    REFUSAL = auto()  # an assertion: no legal input goes there
    SAME = auto()  # as after a warning. A crop would be idle on this input too, so it is no proof
    OTHER = auto()


def detour(search: Search, fork: Fork, trial: Trial) -> Detour:
    if fork.kind not in (Kind.BRANCH, Kind.SIZE) or not trial.seen.readings[fork].can_be_forced:
        return Detour.OTHER
    eager = search.reference.eager
    watcher = Watcher(eager, search.trials[0].seen, forced=fork)
    outputs = watcher.run(eager, trial.tensors)
    if watcher.error:
        return Detour.REFUSAL if _is_deliberate(watcher.error) else Detour.OTHER
    return Detour.SAME if watcher.finish(outputs).path == trial.seen.path else Detour.OTHER


def _is_deliberate(error: Exception) -> bool:
    """An operator may fail just because this input does not belong there, as on an empty `x[m]`."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if isinstance(error, torch.jit.Error):  # a `raise` in TorchScript
        return True
    if last is None or isinstance(error, TimeoutError):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"

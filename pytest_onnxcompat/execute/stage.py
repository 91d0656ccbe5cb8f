"""The stage `execute`: one turn on the backend, or several for a model that samples."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ..backends.isolation.worker import Session, Worker
from ..core.outcome import Tracker
from ..verdict.judge import Judge
from .backend import Executed, Prepared, take_turn
from .sampling import SamplingCheck


def execute(
    prepared: Prepared,
    worker: Worker,
    judge: Judge | None = None,
    *,
    is_timed: bool = False,
    timeout: Callable[[], float] | None = None,
    tracker: Tracker | None = None,
) -> Executed:
    """The judge tells which crashes are known gaps, after which the other cases still run.

    `timeout` is for a trial with a budget of its own, whose engines are not worth caching.
    In a `tracker` of its own, the caller has what was found even after an interruption.
    """
    __tracebackhide__ = True
    turn = partial(take_turn, worker=worker, judge=judge, timeout=timeout)
    if not (prepared.comparer and (sampling := prepared.comparer.recording.sampling)):
        return turn(prepared, is_timed=is_timed, tracker=tracker)
    return SamplingCheck(
        prepared,
        prepared.comparer,
        sampling,
        turn,
        lambda graph: Session(worker, graph.path, timeout, cached=not timeout),
    ).run(is_timed)

"""Building a graph in a backend's process while its probes are still being searched for.

This is for speed alone. The backend's turn gets the answers that it would have got by asking.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..backends.base import Feed, Placement
from ..backends.builtin import is_our_own
from ..backends.isolation.worker import Session, Worker
from ..core.machine import has_idle_core
from ..core.progress import doing
from ..core.recording import Recording
from ..core.result import BackendUnavailable, Cause, Stage, StageError, TensorInfo
from ..graph.model import external_files, read_model
from ..graph.validate import misfit
from .witnesses import runtime_if_any

_MOST_BYTES = 500e6  # of weights. Several engines of a larger graph might not fit in memory


class _Answer(NamedTuple):
    value: Any = None
    error: StageError | None = None


class HeadStart(Session):
    """A session whose first requests have been made already, by a thread."""

    def __init__(self, worker: Worker, path: Path, example: Feed) -> None:
        super().__init__(worker, path)
        self.seconds: dict[str, float] = {}  # by stage
        self._answers: dict[str, _Answer] = {}
        worker.lend(self, lambda: self._build(example))

    def load(self) -> Sequence[TensorInfo]:
        parsed: Sequence[TensorInfo] = self._answer("load", super().load)
        return parsed

    def placement(self) -> Placement:
        placement: Placement = self._answer("placement", super().placement)
        return placement

    def compile(self, feeds: Sequence[Feed]) -> None:
        self._answer("compile", lambda: Session.compile(self, feeds))

    def _answer(self, request: str, ask: Callable[[], Any]) -> Any:
        if (answer := self._answers.pop(request, None)) is None:
            return ask()
        if answer.error:
            raise answer.error
        return answer.value

    def _build(self, example: Feed) -> None:
        requests: list[tuple[str, Stage, Callable[[], Any]]] = [
            ("load", Stage.LOAD, super().load),
            ("placement", Stage.LOAD, super().placement),
            ("compile", Stage.COMPILE, lambda: Session.compile(self, [example])),
        ]
        answers, seconds = dict[str, _Answer](), dict[str, float]()
        for request, stage, ask in requests:
            started = time.perf_counter()
            try:
                answers[request] = _Answer(ask())
            except BackendUnavailable:
                return
            except StageError as error:
                # It shared the machine, so time or memory may not run out in its own turn.
                if error.faults[0].cause is Cause.TIMEOUT or error.faults[0].party:
                    self.log = ""
                    return
                answers[request] = _Answer(error=error)
            seconds[stage.value] = seconds.get(stage.value, 0) + time.perf_counter() - started
            if answers[request].error:
                break
        self._answers, self.seconds = answers, seconds


def give_head_start(workers: Iterable[Worker], recording: Recording) -> None:
    graph, example = recording.graph, recording.feed(recording.cases[0])
    able = [w for w in workers if is_our_own(w.backend) and not (w.backend._needs_feeds or w.ahead)]
    if not (able and has_idle_core()) or _is_large(graph.path) or misfit(graph, example):
        return
    for worker in able:
        # On a GPU, the search and the build would compete for its memory.
        if (runtime := runtime_if_any(worker)) and not runtime.gpu:
            HeadStart(worker, graph.path, example)


def taken_over(worker: Worker, path: Path) -> HeadStart | None:
    """The session that was begun for this graph, if any."""
    if not isinstance(session := worker.ahead, HeadStart) or session.path != path.absolute():
        return None
    with doing(Stage.COMPILE.value):
        worker.take_back()
    worker.ahead = None
    return session


def _is_large(path: Path) -> bool:
    room = _MOST_BYTES - path.stat().st_size
    return room < 0 or room < sum(external_files(read_model(path)).values())

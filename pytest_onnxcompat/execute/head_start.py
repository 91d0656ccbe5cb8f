"""Building a graph in a backend's process while its probes are still being searched for.

This is for speed alone. The backend's turn gets the answers that it would have got by asking.
"""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..backends.base import Array, Feed, Placement
from ..backends.builtin import is_our_own
from ..backends.isolation.worker import Session, Worker
from ..core.machine import has_idle_core
from ..core.recording import Graph, Recording
from ..core.result import BackendUnavailable, Cause, Stage, StageError, TensorInfo
from ..graph.validate import misfit
from .witnesses import runtime_if_any

_MOST_BYTES = 500e6  # of weights. Several engines of a larger graph might not fit in memory


class _Answer(NamedTuple):
    value: Any = None
    error: StageError | None = None


class _Stamp(NamedTuple):
    size: int
    times: tuple[int, int]  # a copy can keep the time of its contents, but not that of its status


class HeadStart(Session):
    """A session whose first requests have been made already, by a thread."""

    def __init__(self, worker: Worker, graph: Graph, example: Feed) -> None:
        super().__init__(worker, graph.path)
        self._graph, self._stamps = graph, _stamps(graph)
        self._answers: dict[str, _Answer] = {}
        worker.lend(self, lambda: self._build(example))

    @property
    def is_stale(self) -> bool:
        """A user's own file is read where it lies, and their test may have rewritten it since."""
        return _stamps(self._graph) != self._stamps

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
        self._answers, self.seconds_ahead = answers, seconds


class RunsAhead(Session):
    """A session that runs feeds as they turn up, to have their outputs when it is asked."""

    def __init__(self, worker: Worker, path: Path) -> None:
        super().__init__(worker, path, cached=False)
        self._pending = deque[Feed]()
        self._outputs: dict[tuple[int, ...], tuple[Feed, list[Array]]] = {}  # by their arrays' ids
        self._has_failed = False

    def expect(self, feed: Feed) -> None:
        self._pending.append(feed)
        if not (self.worker.is_lent or self._has_failed):
            self.worker.lend(self, self._run_pending)

    def run(self, feed: Feed) -> list[Array]:
        self.worker.take_back()
        known = self._outputs.get(_identity(feed))
        return known[1] if known else super().run(feed)

    def _run_pending(self) -> None:
        try:
            while self._pending:
                feed = self._pending.popleft()
                self._outputs[_identity(feed)] = feed, super().run(feed)
        except (StageError, BackendUnavailable):  # whoever asks will get the same error
            self._has_failed = True


def give_head_start(workers: Iterable[Worker], recording: Recording) -> None:
    graph, example = recording.graph, recording.feed(recording.cases[0])
    able = [w for w in workers if is_our_own(w.backend) and not (w.backend._needs_feeds or w.ahead)]
    is_large = sum(stamp.size for stamp in _stamps(graph)) > _MOST_BYTES
    if not (able and has_idle_core()) or is_large or misfit(graph, example):
        return
    for worker in able:
        # On a GPU, the search and the build would compete for its memory.
        if (runtime := runtime_if_any(worker)) and not runtime.gpu:
            HeadStart(worker, graph, example)


def taken_over(worker: Worker, path: Path) -> Session | None:
    """The session that was begun for this graph, if any."""
    if not (session := worker.ahead) or session.path != path.absolute():
        return None
    if isinstance(session, HeadStart) and session.is_stale:
        worker.drop_ahead()
        return None
    worker.take_back()
    worker.ahead = None
    return session


def _identity(feed: Feed) -> tuple[int, ...]:
    return tuple(id(feed[name]) for name in sorted(feed))


def _stamps(graph: Graph) -> list[_Stamp]:
    """Of the graph's file and those with its weights. There are none if one has gone."""
    with contextlib.suppress(OSError):
        files = (graph.path, *(graph.path.parent / name for name in graph.external_files))
        return [_Stamp(s.st_size, (s.st_mtime_ns, s.st_ctime_ns)) for s in map(Path.stat, files)]
    return []

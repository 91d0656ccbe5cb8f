"""What another runtime makes of a graph. Blame, bare files and `doctor` all ask here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..backends.isolation.worker import Session, Worker
from ..core.recording import Array, Arrays
from ..core.result import BackendUnavailable, Fault, Runtime, Stage, StageError


@dataclass(frozen=True)
class Attempt:
    runs: Sequence[Sequence[Array]] = ()  # the outputs for each feed that was run
    fault: Fault | None = None
    skipped: str | None = None  # what this machine lacks to go on
    has_succeeded: bool = False  # as far as it was asked to go, or can go on this machine

    @property
    def outputs(self) -> Sequence[Array] | None:
        return self.runs[0] if self.runs else None

    @property
    def obstacle(self) -> str:
        return self.fault.message if self.fault else self.skipped or ""


def attempt(
    worker: Worker,
    path: Path,
    feeds: Sequence[Arrays],
    *,
    runs: int = 1,
    until: Stage = Stage.RUN,
    timeout: Callable[[], float] | None = None,
) -> Attempt:
    """Build the graph for all the feeds, and run the first `runs` of them."""
    try:
        with Session(worker, path, timeout, cached=False) as session:
            session.load()
            if until is not Stage.LOAD:
                session.compile(feeds)
            skipped = worker.runtime().cannot_run
            if until.order < Stage.RUN.order or skipped:
                return Attempt(skipped=skipped, has_succeeded=True)
            return Attempt([session.run(feed) for feed in feeds[:runs]], has_succeeded=True)
    except BackendUnavailable as reason:
        return Attempt(skipped=str(reason))
    except StageError as error:
        return Attempt(fault=error.faults[0])


def runtime_if_any(worker: Worker) -> Runtime | None:
    try:
        return worker.runtime()
    except (StageError, BackendUnavailable):
        return None

"""The graphs that one check of a file has loaded into a runtime."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from ..backends.isolation.worker import Session, Worker
from ..core.recording import Array, Arrays


@dataclass
class Engines:
    cleanup: contextlib.ExitStack  # which lets go of them
    _sessions: dict[tuple[Worker, Path], Session] = field(default_factory=dict)
    _seconds: float | None = None

    def load(self, worker: Worker, path: Path) -> Session:
        """Raises StageError or BackendUnavailable, as `run` does."""
        if (worker, path) not in self._sessions:
            session = Session(worker, path, lambda: self._seconds or worker.timeout, cached=False)
            self.cleanup.enter_context(session).load()
            session.compile([])
            self._sessions[worker, path] = session
        return self._sessions[worker, path]

    def run(
        self, worker: Worker, path: Path, feed: Arrays, seconds: float | None = None
    ) -> list[Array]:
        session = self.load(worker, path)
        self._seconds = seconds and min(seconds, worker.timeout)
        try:
            return session.run(feed)
        finally:
            self._seconds = None

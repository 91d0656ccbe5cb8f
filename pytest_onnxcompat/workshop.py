"""What the checks of one run share: workers and exports."""

from __future__ import annotations

from collections.abc import Mapping

from .backends.base import Backend
from .backends.worker import Worker
from .export.store import ExportStore
from .settings import Settings


class Workshop:
    def __init__(self, settings: Settings, backends: Mapping[str, Backend]) -> None:
        self.settings = settings
        self.exports = ExportStore()
        self.workers = {
            name: Worker(backend, settings.timeout) for name, backend in backends.items()
        }

    def close(self) -> None:
        for worker in self.workers.values():
            worker.stop()
        self.exports.close()

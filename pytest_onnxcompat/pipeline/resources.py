"""What the checks of one run share."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ..backends.base import Backend
from ..backends.pool import WorkerPool
from ..cache.disk import EngineCache
from ..cache.shared import ExportStore
from ..core.result import EXPORTERS
from ..core.settings import Settings
from ..verdict.baseline import Baseline
from ..verdict.expectations import Expectations


class Resources:
    def __init__(
        self,
        settings: Settings,
        backends: Mapping[str, Backend],
        report: Callable[[str], None] = lambda _: None,
        baseline: Baseline | None = None,
        cache: EngineCache | None = None,
        transforms: Mapping[str, Callable[..., None]] | None = None,
        exporters: Mapping[str, Callable[..., object]] | None = None,
    ) -> None:
        self.settings = settings
        self.cache = cache
        self.pool = WorkerPool(backends, settings, cache)
        self.transforms = transforms or {}  # the user's own, by name
        self.exporters = exporters or {}
        self.mended: dict[object, list[str]] = {}  # see `FailedCheck`
        self.exports = ExportStore()
        self.expectations = Expectations(baseline or Baseline(), settings.updates_baseline)
        self.report = report  # shows the progress of something slow

    def is_torchs(self, exporter: object) -> bool:
        """Whether it names one of torch's exporters, which a project may have replaced."""
        return exporter in EXPORTERS and exporter not in self.exporters

    def close(self) -> None:
        self.pool.close()
        self.exports.close()

"""What the checks of one run share."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from ..backends.base import Backend
from ..backends.pool import WorkerPool
from ..backends.profiles import Profile
from ..cache.disk import EngineCache
from ..cache.shared import ExportStore
from ..core.result import EXPORTERS
from ..core.settings import Settings
from ..verdict.baseline import Baseline
from ..verdict.expectations import Expectations
from ..verdict.markers import Marker, options_for


class Resources:
    def __init__(
        self,
        settings: Settings,
        backends: Mapping[str, Backend],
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

    def for_test(self, markers: Sequence[Marker]) -> Self:
        """With the backends as the test's `onnx_options` make them."""
        own = copy.copy(self)
        own.pool = self.pool.with_options({n: options_for(markers, n) for n in self._wanted})
        return own

    @property
    def profiles(self) -> list[Profile]:
        """Of the backends that will get a check's probes."""
        return [p for name in self._wanted for p in self.pool.workers[name].backend._profiles]

    @property
    def _wanted(self) -> Sequence[str]:
        """A recording may be replayed on any backend."""
        return [n for n in self.pool.workers if self.settings.record or n in self.pool.names]

    def is_torchs(self, exporter: object) -> bool:
        """Whether it names one of torch's exporters, which a project may have replaced."""
        return exporter in EXPORTERS and exporter not in self.exporters

    def close(self) -> None:
        self.pool.close()
        self.exports.close()

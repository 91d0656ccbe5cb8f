"""What the checks of one run share: workers and exports."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from .backends.base import Backend
from .backends.cache import EngineCache
from .backends.evaluator import EvaluatorBackend
from .backends.ort import OrtBackend
from .backends.worker import Worker
from .export.store import ExportStore
from .regression import Expectations
from .report.baseline import Baseline
from .settings import Settings


class Workshop:
    """A worker costs nothing until it is first used."""

    def __init__(
        self,
        settings: Settings,
        backends: Mapping[str, Backend],
        report: Callable[[str], None] = lambda _: None,
        baseline: Baseline | None = None,
        cache: EngineCache | None = None,
    ) -> None:
        self.expectations = Expectations(baseline or Baseline(), settings.updates_baseline)
        self.settings = settings
        self.report = report  # shows the progress of something slow
        self.exports = ExportStore()
        self.workers = {
            name: Worker(backend, settings.timeout, cache) for name, backend in backends.items()
        }
        #: For second opinions and intermediate values, the most literal first.
        self.witnesses = {
            "unoptimised onnxruntime": Worker(OrtBackend(optimization="none"), settings.timeout),
            "onnxruntime": Worker(OrtBackend(), settings.timeout),
            "the ONNX reference": Worker(EvaluatorBackend(), settings.timeout),
        }

    @property
    def selected(self) -> dict[str, Worker]:
        names = self.settings.backends
        return {
            name: worker
            for name, worker in self.workers.items()
            if (name in names or "all" in names) and worker.backend.is_installed()
        }

    def close(self) -> None:
        for worker in [*self.workers.values(), *self.witnesses.values()]:
            worker.stop()
        self.exports.close()

"""The built-in backends, and a run's workers. A worker costs nothing until it is first used."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ..cache.disk import EngineCache
from ..core.settings import Settings
from .base import Backend
from .evaluator import EvaluatorBackend
from .isolation.worker import Worker
from .ort import OrtBackend
from .tensorrt.backend import TrtBackend
from .tvm import TvmBackend

# The runtimes that give second opinions and intermediate values, the most literal first.
_WITNESSES = {
    "unoptimised onnxruntime": OrtBackend(optimization="none"),
    "onnxruntime": OrtBackend(),
    "the ONNX reference": EvaluatorBackend(),
}


def builtin_backends() -> dict[str, Backend]:
    return {"ort": OrtBackend(), "trt": TrtBackend(), "tvm": TvmBackend()}


def expand_all(names: Iterable[str], backends: Mapping[str, Backend]) -> tuple[str, ...]:
    """Replace "all" with the installed backends, or with "ort", which then says what is missing."""
    expanded = []
    for name in names:
        if name == "all":
            expanded += [n for n, backend in backends.items() if backend.is_installed()] or ["ort"]
        else:
            expanded.append(name)
    return tuple(dict.fromkeys(expanded))


class WorkerPool:
    def __init__(
        self, backends: Mapping[str, Backend], settings: Settings, cache: EngineCache | None = None
    ) -> None:
        self._names, timeout = expand_all(settings.backends, backends), settings.timeout
        self.workers = {name: Worker(b, timeout, cache, name) for name, b in backends.items()}
        self.witnesses = {name: Worker(b, timeout, name=name) for name, b in _WITNESSES.items()}
        self.for_transforms = Worker(EvaluatorBackend(), timeout)

    @property
    def selected(self) -> dict[str, Worker]:
        return {
            name: worker
            for name, worker in self.workers.items()
            if name in self._names and worker.backend.is_installed()
        }

    def others(self, worker: Worker) -> tuple[list[Worker], list[Worker]]:
        """Who can give a second opinion: our own witnesses, and the run's other backends."""
        known = [worker.backend, *(witness.backend for witness in self.witnesses.values())]
        return (
            [witness for witness in self.witnesses.values() if witness.backend != worker.backend],
            [other for other in self.selected.values() if other.backend not in known],
        )

    def retire(self) -> None:
        for worker in self._all:
            worker.retire()

    def close(self) -> None:
        for worker in self._all:
            worker.stop()

    @property
    def _all(self) -> list[Worker]:
        return [*self.workers.values(), *self.witnesses.values(), self.for_transforms]


def family_of(worker: Worker) -> object:
    """Variants of one runtime share their bugs, so together they count as one opinion."""
    return OrtBackend if isinstance(worker.backend, OrtBackend) else type(worker.backend)

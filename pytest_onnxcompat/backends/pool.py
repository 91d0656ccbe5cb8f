"""The built-in backends, and a run's workers. A worker costs nothing until it is first used."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from ..cache.disk import EngineCache
from ..core.settings import Settings
from ..core.text import unknown_name
from .base import Backend
from .builtin import BuiltinBackend, alike_but_for_release, interpreter_for, is_pinned
from .evaluator import EvaluatorBackend
from .isolation.worker import Worker
from .openvino import OpenVinoBackend
from .options import with_options
from .ort import CUDA, OrtBackend
from .ort_web import OrtWebBackend
from .tensorrt.backend import TrtBackend
from .tvm import TvmBackend

# The runtimes that give second opinions and intermediate values, the most literal first.
_WITNESSES = {
    "unoptimised onnxruntime": OrtBackend(optimization="none"),
    "onnxruntime": OrtBackend(),
    "the ONNX reference": EvaluatorBackend(),
}


def builtin_backends(project: Path | None = None) -> dict[str, Backend]:
    return {
        "ort": OrtBackend(),
        "trt": TrtBackend(),
        "tvm": TvmBackend(),
        "openvino": OpenVinoBackend(),
        "ort-web": OrtWebBackend(folder=project),
        "ort-cuda": OrtBackend(providers=[CUDA], _is_optional=True),
    }


def backend_named(name: str, backends: Mapping[str, Backend]) -> Backend:
    """The backend for a name such as "ort" or "ort==1.17.3". Raises ValueError if there is none."""
    plain, equals, version = name.partition("==")
    if plain not in backends:
        problem = unknown_name("backend", plain, [*backends, *([] if equals else ["all"])])
        has_version = not equals and set(name) & set("=<>@")
        raise ValueError(
            problem + (", and name a release as in ort==1.17.3" if has_version else "")
        )
    backend = backends[plain]
    if not equals:
        return backend
    if not isinstance(backend, BuiltinBackend):
        raise ValueError(f"{name!r}: only a built-in backend or its variant can name a release")
    return replace(backend, version=version, python=None)


def backend_names(text: str, backends: Mapping[str, Backend]) -> tuple[str, ...]:
    """Read a list such as "tvm,all". Raises ValueError for an unknown name, or for none."""
    names = text.replace(",", " ").split()
    for name in names or [""]:
        if name != "all":
            backend_named(name, backends)
    return expand_all(sorted(names, key=lambda name: name == "all"), backends)  # named ones first


def expand_all(names: Iterable[str], backends: Mapping[str, Backend]) -> tuple[str, ...]:
    """Replace "all" with those that work here, or with "ort", which then says what is missing."""
    expanded = []
    for name in names:
        if name == "all":
            able = [n for n, b in backends.items() if b.is_installed() and not b._lack_of_device()]
            expanded += able or ["ort"]
        else:
            expanded.append(name)
    return tuple(dict.fromkeys(expanded))


class WorkerPool:
    def __init__(
        self, backends: Mapping[str, Backend], settings: Settings, cache: EngineCache | None = None
    ) -> None:
        self.names, timeout = expand_all(settings.backends, backends), settings.timeout
        self.workers: dict[str, Worker] = {}
        for name in dict.fromkeys([*backends, *(name for name in self.names if "==" in name)]):
            backend = backend_named(name, backends)
            if isinstance(backend, BuiltinBackend) and backend.version:
                backend = replace(backend, _environments=settings.environments)
            self.workers[name] = Worker(backend, timeout, cache, name, settings.dashes)
        self.witnesses = {name: Worker(b, timeout, name=name) for name, b in _WITNESSES.items()}
        self.literal = self.witnesses["unoptimised onnxruntime"]  # computes each node as it stands
        self._variants: list[Worker] = []
        self.for_transforms = Worker(EvaluatorBackend(), timeout)

    @property
    def selected(self) -> dict[str, Worker]:
        return {
            name: worker
            for name, worker in self.workers.items()
            if name in self.names and worker.backend.is_installed()
        }

    def with_options(self, options: Mapping[str, Mapping[str, Any]]) -> Self:
        """The pool as one test sees it, given each backend's options. Raises ValueError."""
        pool = copy.copy(self)
        pool.workers = dict(self.workers)
        for name, own in options.items():
            worker = self.workers[name]
            pool.workers[name] = self._variant(worker, name, own) if own else worker
        return pool

    def _variant(self, worker: Worker, name: str, options: Mapping[str, Any]) -> Worker:
        """Only the latest of a name keeps its process, since each test may have other options."""
        backend, found = with_options(worker.backend, options), None
        for other in (other for other in self._variants if other.name == name):
            if (other.backend, other.options) == (backend, options):
                found = other
            else:
                other.stop()
        if found is None:
            self._variants.append(found := worker.variant(name, backend, options))
        return found

    def install(self, report: Callable[[str], None]) -> None:
        """Install the selected releases that are not there yet. Raises CannotInstall.

        A front calls this first, so that a bad release is one error and not one for each cell.
        """
        for worker in self.selected.values():
            interpreter_for(worker.backend, report)

    def launch(self, report: Callable[[str], None]) -> None:
        """Install the selected backends, and start them in the background. Raises CannotInstall."""
        self.install(report)
        for worker in self.selected.values():
            worker.launch()

    def other_releases(self, worker: Worker) -> list[Worker]:
        """The same runtime with the same options: in other columns, and as it is installed."""
        return [
            other
            for name, other in self.workers.items()
            if (backend := other.backend) != worker.backend and backend.is_installed()
            if alike_but_for_release(backend, worker.backend)
            if name in self.names or not is_pinned(backend)
        ]

    def others(self, worker: Worker) -> tuple[list[Worker], list[Worker]]:
        """Who can give a second opinion: our own witnesses, and the run's other backends."""
        known = [worker.backend, *(witness.backend for witness in self.witnesses.values())]
        own, witnesses = worker.backend, [*self.witnesses.values()]
        # Only its own release can tell whether a pinned onnxruntime's optimiser is at fault.
        if type(own) is OrtBackend and is_pinned(own):
            name = f"unoptimised {worker.name}"
            witnesses.append(self._variant(worker, name, {"optimization": "none"}))
        return (
            [witness for witness in witnesses if witness.backend != worker.backend],
            [other for other in self.selected.values() if other.backend not in known],
        )

    def await_head_starts(self) -> None:
        for worker in self._all:
            worker.take_back()

    def drop_head_starts(self) -> None:
        for worker in self._all:
            worker.drop_ahead()

    def retire(self) -> None:
        for worker in self._all:
            worker.retire()

    def close(self) -> None:
        for worker in self._all:
            worker.stop()

    @property
    def _all(self) -> list[Worker]:
        own = [*self.workers.values(), *self._variants]
        return [*own, *self.witnesses.values(), self.for_transforms]


def family_of(worker: Worker) -> object:
    """Variants of one runtime share their bugs, so together they count as one opinion."""
    return worker.backend._family or type(worker.backend)

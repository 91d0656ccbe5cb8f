"""The backends that a run knows: the built-in ones, which `pytest_onnx_backends` may replace."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from pathlib import Path

from ..core.text import describe_error, is_plain_name
from .base import Backend
from .pool import builtin_backends


class Registry:
    def __init__(self, project: Path | None = None) -> None:
        self.backends = builtin_backends(project)
        self._providers = dict[str, str]()

    def add(self, offered: object, provider: str) -> None:
        """Raises TypeError or ValueError, with words for whoever wrote the provider."""
        if not isinstance(offered, Mapping):
            raise TypeError(f"must return a dict of backends by name, not {offered!r}")
        for name, backend in offered.items():
            if not is_plain_name(name) or name == "all":
                raise ValueError(f"{name!r} cannot name a backend: use letters, digits, - _ and .")
            if name in self._providers:
                raise ValueError(
                    f"the backend '{name}' is already registered by {self._providers[name]}"
                )
            if not isinstance(backend, Backend):
                raise TypeError(f"'{name}' must be an instance of Backend, not {backend!r}")
            try:
                pickle.dumps(backend)
            except Exception as error:
                raise TypeError(
                    f"'{name}' cannot be sent to its worker process ({describe_error(error)}): "
                    "define its class at the top level of a module, and keep only options in it"
                ) from None
            self.backends[name], self._providers[name] = backend, provider

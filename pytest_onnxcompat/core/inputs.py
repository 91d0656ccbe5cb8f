"""The arguments of one call of a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Inputs:
    """Positional and keyword arguments. Index it by position, or by a parameter's name."""

    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    _by_name: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __getitem__(self, key: int | str) -> Any:
        if isinstance(key, str):
            return {**self._by_name, **self.kwargs}[key]
        return [*self.args, *self.kwargs.values()][key]

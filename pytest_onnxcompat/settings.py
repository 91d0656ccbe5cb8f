"""A run's options."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


# Not a dataclass, which is slower to define: every pytest run imports this module.
class Settings(NamedTuple):
    backends: tuple[str, ...] = ("ort",)
    required: tuple[str, ...] = ()
    exporters: tuple[str, ...] = ()
    opsets: tuple[int, ...] = ()
    seed: int = 0
    timeout: float = 300
    reports: tuple[Path, ...] = ()

"""What the check of one graph of a generation has, beyond an ordinary one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.recording import Array
from ..core.result import EXAMPLE


@dataclass(frozen=True)
class Part:
    name: str | None  # None where there is one graph
    example: str = EXAMPLE  # what its first call is named
    first_step: int = 0
    probes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    exported_from: str | None = None  # a probe, where the example has sizes of 0 or 1
    handed: Mapping[str, str] = field(default_factory=dict)
    spellings: Mapping[str, Sequence[str]] = field(default_factory=dict)  # in others' graphs
    last_logits: Array | None = None  # as `generate` had them on the last step
    notes: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()

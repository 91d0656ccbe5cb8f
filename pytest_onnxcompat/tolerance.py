"""What an `onnx_tolerance` marker asks for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .text import name_matches


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None
    atol: float | None = None
    min_cosine: float | None = None
    output: str | None = None

    def applies_to(self, output: str) -> bool:
        return self.output is None or name_matches(output, self.output)


def tolerance_for(output: str, tolerances: Sequence[Tolerance]) -> Tolerance | None:
    """The first that applies; they are ordered from the closest marker outwards."""
    return next((tolerance for tolerance in tolerances if tolerance.applies_to(output)), None)

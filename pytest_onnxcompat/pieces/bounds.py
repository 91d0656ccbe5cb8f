"""What is known of the values that a step can take."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Protocol

Range = tuple[float, float]
ANY: Range = (-math.inf, math.inf)


class Bounds(Protocol):
    def of(self, step: int) -> Range:
        """Most ranges are too wide. So they can rule a value out, and never show that it occurs."""

    def may_be_nan(self, steps: Collection[int]) -> bool: ...

    def grows_with_a_size(self, step: int) -> bool: ...


def hull(ranges: Sequence[Range]) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)

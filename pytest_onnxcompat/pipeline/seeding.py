"""Seeding the generators that a test may draw from."""

from __future__ import annotations

from contextlib import AbstractContextManager
from importlib.util import find_spec

from ..core.seeds import seeded_without_torch


def seeded_test(seed: int) -> AbstractContextManager[None]:
    if find_spec("torch") is None:  # so the tests can check only files
        return seeded_without_torch(seed)
    from ..model.eager.randomness import seeded

    return seeded(seed)

"""Seeds, and the global random generators of Python and NumPy."""

from __future__ import annotations

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np


def derive_seed(*parts: object) -> int:
    """A seed that is the same in every process and on every machine, unlike `hash`."""
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:4])


@contextlib.contextmanager
def seeded_without_torch(seed: int) -> Iterator[None]:
    """Seed Python and NumPy, and put their generators back afterwards."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])

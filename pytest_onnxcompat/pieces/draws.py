"""The edge values that a piece is compared on.

Each *draw* gives every input of the piece values of one kind, so that a whole row is tiny or huge,
as it must be for a norm or a softmax to go wrong. Draws of a kind go from mild to extreme.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ..compare.outputs import is_float
from ..core.trace import Array

DRAWS = 24
_LARGEST = 1e7  # a constant beyond this is a mask's fill, or is there to catch overflow
_HALVES = np.arange(-8, 9) / 2
# Float16 and float32 lose whole numbers, and int32 ends, a little before these.
_FAR_INTEGERS = (2**12 + 3, 2**16 + 3, 2**24 + 3, 2**30 + 3, 2**31 + 3, 2**40 + 3)


def draw(usual: Sequence[Array], numbers: Sequence[float], *, has_nan: bool) -> list[Array]:
    """For each input, its draws along a new first axis. The first is `usual` itself."""
    pool = sorted({abs(x) for x in numbers if 0 < abs(x) < _LARGEST})
    pool = pool[:: -(-len(pool) // 8) or 1]
    stacks = []
    for position, values in enumerate(usual):
        random = np.random.default_rng(position)
        drawn: Iterator[Array]
        if values.dtype == bool:
            drawn = (random.random(values.shape) < share / DRAWS for share in range(2, DRAWS + 1))
        elif is_float(values):
            # Adding zero turns -0 into 0. No input is likely to make the one and not the other.
            drawn = (
                x + 0.0 for x in _floats(values.astype(float), pool, position, has_nan, random)
            )
        else:
            drawn = _integers(values, pool, random)
        with np.errstate(all="ignore"):
            stacks.append(np.array([values, *drawn]).astype(values.dtype))
    return stacks


def _floats(
    usual: Array, pool: Sequence[float], position: int, has_nan: bool, random: np.random.Generator
) -> Iterator[Array]:
    shape = usual.shape
    size = float(np.abs(usual[np.abs(usual) < _LARGEST]).max(initial=0)) or 1.0
    # These keep what structure the values have, such as their sign, or rows that are all alike.
    alike = np.where(np.abs(usual) < _LARGEST, usual / size, 0) if usual.any() else np.ones(shape)

    def spread(low: float = -1) -> Array:
        return np.asarray(random.uniform(low, 1, shape))

    def near_constants(*factors: float) -> Array:
        values = [sign * x * by for x in pool or [1] for by in factors for sign in (1, -1)]
        # In turn, so that a small tensor gets as many of them as it can hold.
        return np.resize(random.permutation(values), shape)

    yield spread() * 2 * size
    yield near_constants(1.25, 0.8)
    yield np.where(spread() > 0, near_constants(1.02, 0.98, 2), usual)
    yield near_constants(1)
    yield random.choice(_HALVES, shape)
    yield random.choice([-1, 0, 1, 2.5, 0.5], shape)
    yield from (spread() * scale for scale in (8, 40))
    yield from (alike * scale for scale in (200, -200))
    yield spread() * 1e3
    yield from (alike * scale for scale in (1e5, 1e-2, 1e-4, 1e-6, 1e-9))
    yield spread() * 1e-3
    yield np.zeros(shape)
    # Two inputs take turns at being zero, beside the other's values of either sign.
    yield from (spread() * (position % 2 == turn) for turn in (0, 1))
    yield np.where(spread() > 0, 0, usual)
    yield -np.abs(usual) if position % 2 else np.abs(usual) + size
    yield np.where(np.resize([1, 0, 0], shape), np.nan, usual) if has_nan else spread(0) * 20


def _integers(usual: Array, pool: Sequence[float], random: np.random.Generator) -> Iterator[Array]:
    """Where the type cannot hold a value, it wraps around, which is as good a draw as any."""
    shape, usual = usual.shape, usual.astype(np.int64)
    low, high = int(usual.min(initial=0)), int(usual.max(initial=1))
    whole = [round(x) * by + off for x in pool or [1] for by in (1, 2, 3) for off in (-1, 0, 1)]

    def between(least: int, most: int) -> Array:
        return np.asarray(random.integers(least, most, shape, endpoint=True))

    yield from (between(low, high) for _ in range(3))
    yield from (np.full(shape, end) for end in (0, high, 1))
    yield between(0, 2)
    yield from (np.resize(random.permutation(whole), shape) for _ in range(3))
    yield between(0, 255)
    yield between(high // 2, min(4 * high, 2**62))
    yield between(-3, 3)
    yield -1 - usual
    yield -np.resize(random.permutation(whole), shape)
    yield between(-high, high)
    yield between(-(2**31) + 3, -(2**24))
    yield from (between(far, far + far // 2) for far in _FAR_INTEGERS)

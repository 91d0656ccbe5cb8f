"""Whether a backend's random outputs are distributed as eager torch's.

The test is Kolmogorov and Smirnov's, which holds for any distribution. Its threshold is so high
that a right graph fails less than once in a hundred million checks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ..core.recording import Array, Arrays

FEWEST_PAIRS = 24  # of draws. With fewer, no difference reaches the threshold
_MOST_PAIRS = 128
_BUDGET = 3e8  # for all the draws, in elements made or read
_PER_OPERATOR = 5000  # what calling an operator costs, in elements
_CHANCE = 1e-9  # of a false alarm, in each of the tests of an output
_ELEMENTS = 64  # of each output, whose own distributions are compared
_JOINED = 8  # outputs, among whose elements a wrong dependence is looked for
_SPREAD, _SIZE, _FIRST_ELEMENT = 0, 1, 2  # the columns of a summary


def affordable_pairs(elements: float, operators: float, effort: float, *, is_all: bool) -> int:
    """Where the draws are all that there is to go by, they are made whatever they cost."""
    each = elements + _PER_OPERATOR * (operators + 1)
    return min(max(int(_BUDGET * effort / each / 2), FEWEST_PAIRS if is_all else 2), _MOST_PAIRS)


def summarised(draws: Iterator[Arrays]) -> Arrays:
    """For each output, a row for each pair of draws.

    A row has their mean difference, and of the first one its size and some of its elements.
    """
    rows: dict[str, list[Array]] = {}
    for pair in zip(draws, draws, strict=False):
        for name in filter(pair[1].__contains__, pair[0]):
            one, other = (_numbers(draw[name]) for draw in pair)
            common = min(len(one), len(other))
            spread = np.abs(one[:common] - other[:common]).mean()
            picked = one[np.linspace(0, len(one) - 1, _ELEMENTS).astype(int)]
            rows.setdefault(name, []).append(np.array([spread, pair[0][name].size, *picked]))
    return {name: np.stack(own) for name, own in rows.items()}


def is_constant(summary: Array) -> bool:
    return not summary[:, _SPREAD].any() and bool((summary == summary[0]).all())


def difference(name: str, actual: Array, expected: Array, is_rough: bool) -> str | None:
    """How two summaries differ, if they do. `is_rough` is for a graph with a wide tolerance."""
    rounding = (20 if is_rough else 1) * _rounding(expected)
    got, wanted = actual[:, _SPREAD], expected[:, _SPREAD]
    slack = (0.3 if is_rough else 0.02) * wanted.mean() + rounding.mean() / 10
    if _are_apart(got, wanted, slack, _CHANCE):
        if is_constant(actual):
            return frozen(name)
        return (
            f"the noise in '{name}' is wrongly scaled, or partly frozen: two calls differ by "
            f"{got.mean():.2g} on average, and by {wanted.mean():.2g} in the model"
        )
    for column, slack in enumerate([0, *([] if is_rough else rounding)], _SIZE):
        got, wanted = actual[:, column], expected[:, column]
        if _are_apart(got, wanted, slack, _CHANCE / (_ELEMENTS + 1)):
            what = "its size" if column == _SIZE else "one of its elements"
            return (
                f"wrong distribution of '{name}', which depends on random noise: {what} is "
                f"{got.mean():.4g} +- {got.std():.2g}, and {wanted.mean():.4g} +- "
                f"{wanted.std():.2g} in the model"
            )
    return None


def dependence(actual: Arrays, expected: Arrays) -> tuple[str, str] | None:
    """An output, and how one of its elements goes with another otherwise than in eager torch."""
    if not (names := list(expected)[:_JOINED]):
        return None
    count = min(len(side[name]) for side in (actual, expected) for name in names)
    sides = np.stack(
        [
            np.hstack([side[n][:count, _FIRST_ELEMENT:] for n in names])
            for side in (actual, expected)
        ]
    )
    # Scaled alike on both sides, so that equal distributions stay equal.
    sides -= sides.mean((0, 1))
    spread, rounding = sides.std((0, 1)), np.hstack([_rounding(expected[n]) for n in names])
    sides /= np.where(spread > 50 * rounding, spread, np.inf)
    products = sides.transpose(0, 2, 1) @ sides / count
    change = np.triu(np.abs(products[0] - products[1]), 1)
    one, other = map(int, np.unravel_index(change.argmax(), change.shape))
    sign = np.sign(max(products[:, one, other], key=abs))
    got, wanted = np.abs(sides[..., one] - sign * sides[..., other])
    # The pair was picked from all, each with two signs, and the threshold allows for that.
    if not _are_apart(got, wanted, 0.05, _CHANCE / change.size):
        return None
    first, second = names[one // _ELEMENTS], names[other // _ELEMENTS]
    whose = f"'{first}'" if first == second else f"'{first}' and '{second}'"
    return second, (
        f"wrong dependence between two elements of {whose}: their correlation is "
        f"{products[0, one, other]:.1f}, and {products[1, one, other]:.1f} in the model, so the "
        "graph shares its draws otherwise than the model does"
    )


def wrong_generator(actual: Array, expected: Array) -> str | None:
    """How an operator's draws are off. Each row has those for one value of its input."""
    # In two halves, since drawing with 1 - p in place of p may leave the whole unchanged.
    for rows in np.array_split(np.argsort(expected.mean(1)), 2):
        got, wanted = _numbers(actual[rows]), _numbers(expected[rows])
        if _are_apart(got, wanted, 1e-2 * np.abs(wanted).mean(), _CHANCE):
            return (
                f"its draws are {got.mean():.3g} +- {got.std():.2g}, where they should be "
                f"{wanted.mean():.3g} +- {wanted.std():.2g}"
            )
    return None


def misuse(actual: Array, expected: Array, quiet: Array) -> str:
    """For results that differ with the same noise, and are both `quiet` without any."""
    if actual.shape == expected.shape == quiet.shape:
        got, wanted = (_numbers(side) - _numbers(quiet) for side in (actual, expected))
        sizes = np.linalg.norm(got), np.linalg.norm(wanted)
        if got @ wanted < 0.5 * sizes[0] * sizes[1]:
            return "they agree without noise, so the graph shares, reorders or negates its draws"
        ratio = f"{sizes[0] / (sizes[1] or 1):.3g} times the model's"
        return f"the noise is wrongly scaled: they agree without it, and its effect is {ratio}"
    return "the noise is wrongly scaled: they agree without it"


def frozen(name: str) -> str:
    return (
        f"the noise in '{name}' is frozen: the model is random, but the graph gives the same "
        "result on every call"
    )


def _rounding(summary: Array) -> Array:
    """How far rounding may move each of its elements."""
    elements = np.abs(summary[:, _FIRST_ELEMENT:])
    moved: Array = 1e-3 * (elements.mean(0) + np.median(elements))
    return moved


def _are_apart(one: Array, other: Array, slack: float, chance: float) -> bool:
    """Whether their distributions differ too much, even if one is moved by `slack`."""
    count = min(len(one), len(other))
    one, other = np.sort(one[:count]), np.sort(other[:count])
    lead = max(
        np.max(np.arange(1, count + 1) - np.searchsorted(b, a + slack, side="right"))
        for a, b in ((one, other), (other, one))
    )
    # For two samples of n from one distribution, a lead of k has a chance below 2e exp(-k² / n).
    return bool(lead > math.sqrt(count * math.log(2 * math.e / chance)))


def _numbers(array: Array) -> Array:
    """Flat, finite and not empty."""
    numbers = np.nan_to_num(array.real.astype(np.float64).ravel(), posinf=0, neginf=0)
    return numbers if numbers.size else np.zeros(1)

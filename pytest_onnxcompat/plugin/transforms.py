"""The transforms that conftests and plugins offer, and the names that a run uses for them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pytest

from ..core.result import EXPORTERS, NO_TRANSFORM, TRANSFORMS
from ..core.text import is_plain_name, unknown_name
from ..pipeline.plan import Plan
from .keys import SETTINGS


def registered_transforms(
    config: pytest.Config, plans: Iterable[Plan], problems: list[str]
) -> dict[str, Callable[..., None]]:
    found: dict[str, Callable[..., None]] = {}
    for offered in config.hook.pytest_onnx_transforms(config=config):
        wrong = list(_mistakes(offered, found))
        problems += [f"pytest_onnx_transforms: {problem}" for problem in wrong]
        found.update({} if wrong else offered)
    known = [NO_TRANSFORM, *TRANSFORMS, *found]
    for name in config.stash[SETTINGS].transforms:
        if name not in known:
            problems.append(f"--onnx-transforms: {unknown_name('transform', name, known)}")
    # A marker may also name a function that a check is given, so only a near miss is a mistake.
    for plan in plans:
        for name in filter(
            None, [g.transform for g in plan.gaps] + [t.transform for t in plan.tolerances]
        ):
            if name not in known and name.lower().replace("float", "fp") in known:
                problems.append(f"{plan.test}: {unknown_name('transform', name, known)}")
    return found


def _mistakes(offered: Any, taken: Mapping[str, Any]) -> Iterator[str]:
    if not isinstance(offered, Mapping):
        yield f"must return a dict of functions by name, not {offered!r}"
        return
    for name, function in offered.items():
        if not is_plain_name(name):
            yield f"{name!r} cannot name a transform: use letters, digits, - _ and ."
        elif name in (NO_TRANSFORM, *TRANSFORMS, *EXPORTERS, *taken):
            yield f"the name '{name}' is taken"
        elif not callable(function):
            yield f"'{name}' must be a function of (source, target, feeds), not {function!r}"

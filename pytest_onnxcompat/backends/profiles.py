"""The ranges of input shapes that a user builds engines for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

#: By input, its least, usual and greatest shape.
Profile = Mapping[str, Sequence[Sequence[int]]]
Shapes = Mapping[str, tuple[int, ...]]
_CORNERS = ("least", "usual", "greatest")


def check_profiles(profiles: Any) -> None:
    form = "[{'x': [(1, 3), (8, 3), (32, 3)]}]"
    if not _is_list(profiles) or not all(p and isinstance(p, Mapping) for p in profiles):
        raise ValueError(f"profiles must be a list of dicts by input name, such as {form}")
    for name, shapes in (entry for profile in profiles for entry in profile.items()):
        are_three = _is_list(shapes) and len(shapes) == 3 and all(map(_is_list, shapes))
        if not (isinstance(name, str) and are_three) or len(set(map(len, shapes))) > 1:
            raise ValueError(
                f"profiles: {name!r} needs its least, usual and greatest shape, as in {form}, "
                f"not {shapes!r}"
            )
        for axis, sizes in enumerate(zip(*shapes, strict=True)):
            if any(type(n) is not int or n < 0 for n in sizes) or sorted(sizes) != list(sizes):
                raise ValueError(
                    f"profiles: axis {axis} of {name!r} needs a least, a usual and a greatest "
                    f"size in that order, not {sizes}"
                )


def corners(profiles: Sequence[Profile]) -> dict[str, Shapes]:
    """By the goal that a probe with these shapes meets."""
    return {
        f"the {corner} shapes of " + (f"profile {number + 1}" if profiles[1:] else "the profile"): {
            name: tuple(shapes[at]) for name, shapes in profile.items()
        }
        for number, profile in enumerate(profiles)
        for at, corner in enumerate(_CORNERS)
    }


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)

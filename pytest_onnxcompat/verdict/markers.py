"""A test's markers as records, before they are narrowed to one backend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..core.text import name_matches
from ..core.tolerance import Tolerance
from .gaps import Gap


@dataclass(frozen=True)
class Marker:
    """One marker. Exactly one of `gap`, `tolerance` and `skip_reason` is set."""

    backends: tuple[str, ...] = ()  # names or globs; none stands for all
    gap: Gap | None = None
    tolerance: Tolerance | None = None
    skip_reason: str | None = None


def narrowed(
    markers: Sequence[Marker], backend: str
) -> tuple[list[Gap], list[Tolerance], str | None]:
    """The backend's gaps and tolerances, and why it is skipped if it is."""
    names = backend, backend.partition("==")[0]  # a marker for "ort" holds for "ort==1.17.3" too
    own = [
        marker
        for marker in markers
        if not marker.backends or any(name_matches(n, p) for n in names for p in marker.backends)
    ]
    return (
        [marker.gap for marker in own if marker.gap],
        [marker.tolerance for marker in own if marker.tolerance],
        next((marker.skip_reason for marker in own if marker.skip_reason), None),
    )

"""A test's markers as records, before they are narrowed to one backend."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.text import name_matches
from ..core.tolerance import Tolerance
from .gaps import Gap

# A recording holds no code, so an option in it must not choose any. These words in its name do.
_NAMES_CODE = re.compile(
    r"(^|_|\b)(version|python|exe|executable|program|command|lib|libs|library|libraries|plugins?"
    r"|paths?|dir|folder|files?)($|_|\b)",
    re.IGNORECASE,
)
_PLAIN_WORDS = re.compile(r"(?!.*\.(so|dll|dylib)\b)[\w.:,+ -]*", re.IGNORECASE)


@dataclass(frozen=True)
class Marker:
    """One marker. Exactly one of `gap`, `tolerance`, `skip_reason` and `options` is set."""

    backends: tuple[str, ...] = ()  # names or globs; none stands for all
    gap: Gap | None = None
    tolerance: Tolerance | None = None
    skip_reason: str | None = None
    options: Mapping[str, Any] | None = None  # of the backend's class, as JSON's types

    def __post_init__(self) -> None:
        for name, value in (self.options or {}).items():
            if _NAMES_CODE.search(name) or _may_name_code(name, value):
                raise ValueError(
                    f"{name}={value!r} may name a program, a release or a library, which a "
                    "recording must not choose: register such a backend in pytest_onnx_backends"
                )

    def is_for(self, backend: str) -> bool:
        names = backend, backend.partition("==")[0]  # one for "ort" holds for "ort==1.17.3" too
        return not self.backends or any(name_matches(n, p) for n in names for p in self.backends)


def narrowed(
    markers: Sequence[Marker], backend: str
) -> tuple[list[Gap], list[Tolerance], str | None]:
    """The backend's gaps and tolerances, and why it is skipped if it is."""
    own = [marker for marker in markers if marker.is_for(backend)]
    return (
        [marker.gap for marker in own if marker.gap],
        [marker.tolerance for marker in own if marker.tolerance],
        next((marker.skip_reason for marker in own if marker.skip_reason), None),
    )


def options_for(markers: Sequence[Marker], backend: str) -> dict[str, Any]:
    """Of each option, the closest marker counts."""
    given = (marker.options or {} for marker in reversed(markers) if marker.is_for(backend))
    return {name: value for options in given for name, value in options.items()}


def _may_name_code(name: str, value: Any) -> bool:
    """Also within an option, as in those of a provider."""
    if isinstance(value, str):
        return bool(_NAMES_CODE.search(name)) or not _PLAIN_WORDS.fullmatch(value)
    if isinstance(value, Mapping):
        return any(map(_may_name_code, value, value.values()))
    return isinstance(value, list | tuple) and any(_may_name_code(name, each) for each in value)

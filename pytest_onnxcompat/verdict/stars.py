"""What makes a star the same one in a later run, for markers and baselines under a strict run."""

from __future__ import annotations

import linecache
import re

_ANY = "…"  # stands for a number that may change
_QUOTED = r"`[^`]*`|(?<!\w)'[^']*'"  # code and names, which are taken as they are
_FIRST_SENTENCE = re.compile(rf"(?:{_QUOTED}|\([^()]*\)|(?!\. ).)*", re.DOTALL)
_PIECES = re.compile(
    rf"{_QUOTED}"
    r"|(?P<line>(?<=:)\d+(?= \(`))"  # a line moves, if only for the marker. Its code names it
    r"|(?P<measured>(?<![\w.])-?\d+(?:\.\d+(?:e[-+]?\d+)?|e[-+]?\d+"
    r"|(?= (?:steps?|calls?)\b| of \d+ differ)|(?= differ)))"
)
_PLACE = re.compile(r"(?<= at )(\S+\.py):(\d+)\b(?! \(`)")
_SPECIAL = re.compile(r"[\\.^$*+?{}\[\]|()]")  # re.escape would also put \ before each space


def with_code(star: str) -> str:
    """Adds its code to each "file:line", by which the star is known once that line has moved."""

    def quoted(place: re.Match[str]) -> str:
        linecache.checkcache(place[1])
        lines = [line.strip() for line in linecache.getlines(place[1])[: int(place[2])]]
        if len(lines) != int(place[2]):
            return place[0]
        twin = f", occurrence {count}" if (count := lines.count(lines[-1])) > 1 else ""
        return f"{place[0]} (`{lines[-1].replace('`', '')}`{twin})"

    return _PLACE.sub(quoted, star)


def gist(star: str) -> str:
    """Its first sentence, since the others are advice, without what differs between machines."""
    first = _FIRST_SENTENCE.match(star)
    assert first is not None
    return _PIECES.sub(lambda found: _ANY if found.lastgroup else found[0], first[0])


def pattern(star: str) -> str:
    """A marker's `match=` for the stars with this gist, and for no other."""
    escaped = _SPECIAL.sub(r"\\\g<0>", gist(star)).replace(_ANY, r"\S+")
    return rf"{escaped}(\. |$)"

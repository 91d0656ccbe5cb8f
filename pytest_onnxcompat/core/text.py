"""Small helpers for messages."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Controls other than tab and newline, bidirectional overrides, and what UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
# A CI runner takes these for commands: `::error::` after any indent, and `##[error]` anywhere.
_CI_COMMAND = re.compile(r"(?<!\S):(?=:)|#(?=#\w*\[)")


def printable(text: str) -> str:
    """Spell out the characters that a terminal, a CI runner or a file format would act on."""
    text = _UNPRINTABLE.sub(lambda found: ascii(found.group())[1:-1], text)
    return _CI_COMMAND.sub(lambda found: f"\\x{ord(found.group()):x}", text)


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def excerpt(text: str, lines: int = 12, width: int = 500, *, from_end: bool = False) -> str:
    """Cut a library's message or log down to what a person will read."""
    kept = [line.rstrip() for line in _COLOUR.sub("", text).splitlines() if line.strip()]
    if len(kept) > lines:
        kept = ["...", *kept[-lines:]] if from_end else [*kept[:lines], "..."]
    return "\n".join(line if len(line) <= width else f"{line[:width]}..." for line in kept)


def describe_error(error: BaseException, lines: int = 12) -> str:
    return excerpt(f"{type(error).__name__}: {error}".removesuffix(": "), lines)


def gist_of(error: str, operators: Collection[str] = ()) -> tuple[str, ...]:
    """The words of each line, without the names, numbers and types that depend on the graph."""
    text = re.sub(r"'[^']*'|\([^()]*\)|\[[^\[\]]*\]|\S*[\d/_]\S*", " ", error)
    lines = (re.findall(r"[A-Za-z]+", line) for line in text.splitlines())
    return tuple(" ".join([w for w in words if w not in operators][:14]) for words in lines)


def quoted(names: Iterable[object]) -> str:
    return ", ".join(f"'{name}'" for name in names) or "none"


def some_of(names: Iterable[object], most: int = 3) -> str:
    """As `quoted`, for a list that may be too long to read."""
    names = list(names)
    return quoted(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    known = list(dict.fromkeys(known))
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.5)
    guess = f"; did you mean '{nearest[0]}'?" if nearest else "."
    return f"unknown {kind} {name!r}{guess} Choose from {quoted(known)}"


def is_plain_name(name: object) -> bool:
    """Whether it can name a backend or a transform, and so appear in options and file names."""
    return isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name))


def function_name(function: Callable[..., object]) -> str:
    inner = getattr(function, "func", function)  # of a partial function
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


def name_matches(name: str | None, pattern: str) -> bool:
    """Whether a name is the pattern itself, brackets and all, or fits it as a glob."""
    return name is not None and (name == pattern or fnmatchcase(name, pattern))


def transform_matches(transform: str | None, pattern: str | None) -> bool:
    """A marker for one transform also holds for a chain, such as "slim+fp16", that has it."""
    names = [transform, *transform.split("+")] if transform else ["none"]
    return pattern is None or any(name_matches(name, pattern) for name in names)


def natural_order(text: str) -> tuple[list[tuple[int, int, str]], str]:
    """Sorts `[16]` before `[128]`."""
    parts = re.split(r"([0-9]{1,18})", text)
    return [(0, int(p), "") if i % 2 else (1, 0, p) for i, p in enumerate(parts)], text

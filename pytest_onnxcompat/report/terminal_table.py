"""A text table that fits a width. Where space is short, entries take a shorter wording."""

from __future__ import annotations

import textwrap
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..core.text import one_line, printable
from .matrix import Column

GUTTER = 2
_LABELS_SHARE = 0.4  # the largest share of the width that is reserved for the names


@dataclass(frozen=True)
class Wording:
    text: str
    below: str = ""  # goes on the next line, where it may extend under other columns

    @property
    def width(self) -> int:
        return width_of(self.text)


@dataclass(frozen=True)
class Entry:
    wordings: Sequence[Wording]  # the best first
    paint: Callable[[str], str] = str

    def within(self, width: int) -> Wording:
        return next(wording for wording in self.wordings if wording.width <= width)


def table(
    columns: Sequence[Column], rows: Sequence[tuple[str, Sequence[Entry]]], width: int
) -> Iterator[str]:
    """Columns that do not fit side by side continue in another table below."""
    labels = [one_line(label) for label, _ in rows]
    # A name that is too long for its column has a line of its own.
    names = [Entry([Wording("model")]), *(Entry([Wording(n), Wording("", n)]) for n in labels)]
    entries = [
        [_heading(column), *(row[index] for _, row in rows)] for index, column in enumerate(columns)
    ]
    usual = sorted(map(width_of, labels))[len(labels) * 9 // 10]
    name_width = max(len("model"), min(usual, int(width * _LABELS_SHARE)))
    for number, block in enumerate(_blocks(entries, width - name_width)):
        if number:
            yield ""
        widths = _widened([names, *block], [name_width, *map(_narrowest, block)], width)
        if any(column[0].within(w).below for column, w in zip(block, widths[1:], strict=True)):
            block = [[Entry(column[0].wordings[-1:]), *column[1:]] for column in block]
        for row in zip(names, *block, strict=True):
            yield from _lines(row, widths, width)


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def _heading(column: Column) -> Entry:
    name, details = one_line(column.backend), one_line(column.details)
    # Padded, since a heading's second line must stay above its own column.
    stacked = Wording(name.ljust(width_of(details)), details)
    return Entry([Wording(one_line(column.heading)), stacked])


def _narrowest(column: Sequence[Entry]) -> int:
    return max(min(wording.width for wording in entry.wordings) for entry in column)


def _blocks(columns: Sequence[list[Entry]], room: int) -> list[list[list[Entry]]]:
    blocks: list[list[list[Entry]]] = []
    left = 0
    for column in columns:
        needed = GUTTER + _narrowest(column)
        if needed > left:
            blocks.append([])
            left = room
        blocks[-1].append(column)
        left -= needed
    return blocks


def _widened(columns: Sequence[Sequence[Entry]], least: Sequence[int], width: int) -> list[int]:
    """Share out spare width: first to save lines, then for fuller wordings, smallest need first."""
    widths = list(least)
    for wanted in (_one_line_width, lambda entry: entry.wordings[0].width):
        requests = {(index, wanted(e)) for index, column in enumerate(columns) for e in column}
        for index, requested in sorted(requests, key=lambda w: (w[1] - widths[w[0]], w[0])):
            spare = width - sum(widths) - GUTTER * (len(widths) - 1)
            if 0 < requested - widths[index] <= spare:
                widths[index] = requested
    return widths


def _one_line_width(entry: Entry) -> int:
    return min(wording.width for wording in entry.wordings if not wording.below)


def _lines(row: Sequence[Entry], widths: Sequence[int], width: int) -> Iterator[str]:
    name, *wordings = (entry.within(w) for entry, w in zip(row, widths, strict=True))
    # Escape again: a break just before `::` would make a CI runner take the line for a command.
    yield from map(printable, textwrap.wrap(name.below, width))
    line, start = name.text + " " * (widths[0] - name.width), widths[0] + GUTTER
    below: list[str] = []
    for entry, wording, room in zip(row[1:], wordings, widths[1:], strict=True):
        line += " " * GUTTER + entry.paint(wording.text) + " " * (room - wording.width)
        if wording.below:
            _place(below, wording.below, max(0, min(start, width - width_of(wording.below))))
        start += room + GUTTER
    yield line.rstrip()
    yield from below


def _place(lines: list[str], text: str, start: int) -> None:
    """Put the text at column `start` of the first line that is free there, or of a new line."""
    free = next((i for i, line in enumerate(lines) if width_of(line) < start), len(lines))
    if free == len(lines):
        lines.append("")
    lines[free] += " " * (start - width_of(lines[free])) + text

"""A kind of piece that differs on some runtime, and what can be asked about it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from ..backends.isolation.worker import Session
from ..core.recording import Array, Arrays
from ..core.result import BackendUnavailable, StageError
from ..core.trace import LOOKUPS, Trace
from .bounds import ANY, Bounds, Range, hull
from .comparing import Bench, Difference, compare_pieces, differing
from .cutting import Piece
from .distinct import Distinct, Kind, join
from .drawn import Drawn
from .targets import Target, targets_of


@dataclass
class Suspect:
    """Enter it to run graphs, whose engines then last until it is left."""

    distinct: Distinct
    output: str
    difference: Difference
    bounds: Bounds
    bench: Bench
    complex_steps: Collection[int] = ()
    _sessions: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    _engines: dict[Path, Session] = field(default_factory=dict)
    _whole: dict[Piece, tuple[Drawn, Path] | None] = field(default_factory=dict)

    @property
    def trace(self) -> Trace:
        return self.distinct.drawer.sides.trace

    @cached_property
    def targets(self) -> list[Target]:
        """None if the piece differs only on values that it cannot get."""
        drawn, (actual, wrong) = self._possible
        with np.errstate(all="ignore"):
            errors = np.abs(actual.astype(float) - drawn.expected.astype(float)) / drawn.allowed
        excess = np.where(wrong, np.where(errors > 1, errors, np.inf), 0)
        is_elementwise = drawn.is_elementwise and not self._is_complex
        return targets_of(drawn.inputs, actual, drawn.expected, excess, is_elementwise)

    @cached_property
    def pieces(self) -> list[Piece]:
        """Those that can get the nearest target come first, and then the early ones."""

        def is_beyond(piece: Piece) -> bool:
            ranges = zip(self._ranges_of(piece), self.targets[0].values, strict=True)
            return any(value < low or value > high for (low, high), value in ranges)

        pieces = self._kind.pieces
        return sorted(pieces, key=lambda piece: (is_beyond(piece), self._is_rounded(piece)))

    @property
    def operators(self) -> str:
        sides = self.distinct.drawer.sides
        nodes = [n for n in self.pieces[0].nodes if not sides.is_linear_node(n)]
        names = dict.fromkeys(sides.cutter.nodes[n].op_type for n in nodes or self.pieces[0].nodes)
        return ", ".join(list(names)[:6]) or "no node"

    @property
    def why_impossible(self) -> str:
        ranges = " and ".join(f"from {low:.4g} to {high:.4g}" for low, high in self._ranges)
        return f"it differs only on values that it cannot get: its inputs stay {ranges}"

    @property
    def is_decided_by_rounding(self) -> bool:
        """Behind a weighted sum, no input gives exactly one value in every runtime."""
        is_rounded = all(map(self._is_rounded, self.pieces))
        return is_rounded and all(map(self._is_at_a_jump, self.targets))

    @property
    def is_behind_weights(self) -> bool:
        before = self.trace.needed([cut.step for cut in self.pieces[0].inputs], ())
        return any(self.trace.steps[step].weights > 1 for step in before)

    def label(self, target: Target) -> str:
        """The name for a probe that gets there."""
        if self._is_at_a_jump(target):
            return "on an edge"
        is_large = max(map(abs, target.values)) > 1
        return "near overflow" if is_large and not math.isfinite(target.actual) else "past a limit"

    def differs_on(self, piece: Piece, inputs: Sequence[Array]) -> bool:
        """For one of its pieces, at that piece's own size."""
        drawer = self.distinct.drawer
        if piece not in self._whole:
            drawn = drawer.drawn(piece, is_whole=True)
            joined = drawn and join({piece.end.value: drawn}, self.distinct.folder)
            self._whole[piece] = (drawn, joined.graph.path) if drawn and joined else None
        if (whole := self._whole[piece]) is None:
            return False
        if any(
            x.shape != usual.shape[1:] for x, usual in zip(inputs, whole[0].inputs, strict=True)
        ):
            return False
        drawn = drawer.with_inputs(whole[0], [values[None] for values in inputs])
        if not np.isfinite(drawn.allowed).any():
            return False
        outputs = self._run(whole[1], {name: x[0, ...] for name, x in drawn.feeds.items()})
        if not outputs or outputs[0].size != drawn.expected.size:
            return False
        actual = outputs[0].reshape(drawn.expected.shape)
        return bool(differing(actual, drawn.expected, drawn.allowed).any())

    def run_whole(self, feed: Arrays) -> list[Array] | None:
        """The whole graph's outputs. None if the runtime fails."""
        return self._run(self.distinct.drawer.sides.cutter.graph.path, feed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._sessions.close()
        self._engines.clear()

    def _run(self, path: Path, feed: Arrays) -> list[Array] | None:
        with contextlib.suppress(StageError, BackendUnavailable):
            if path not in self._engines:
                session = self._engines[path] = self._sessions.enter_context(
                    self.bench.session(path)
                )
                session.load()
                session.compile([feed])
            return self._engines[path].run(feed)
        return None

    @property
    def _kind(self) -> Kind:
        return self.distinct.kinds[self.output]

    @cached_property
    def _possible(self) -> tuple[Drawn, Difference]:
        """The draws once more, moved into the ranges that the piece's inputs stay in."""
        drawn, pieces = self._kind.drawn, self._kind.pieces
        if all(ends == ANY for ends in self._ranges):
            return drawn, self.difference
        has_nan = self.bounds.may_be_nan([cut.step for piece in pieces for cut in piece.inputs])
        within = self.distinct.drawer.within(drawn, self._ranges, has_nan=has_nan)
        found = compare_pieces(self.bench, join({self.output: within}, self.distinct.folder))
        return (within, found[self.output]) if found else (drawn, self.difference)

    @cached_property
    def _ranges(self) -> list[Range]:
        """For each input, over all the pieces of the kind."""
        by_input = zip(*map(self._ranges_of, self._kind.pieces), strict=True)
        return list(map(hull, by_input))

    def _is_rounded(self, piece: Piece) -> bool:
        return any(cut.step in self._behind_sums for cut in piece.inputs)

    @cached_property
    def _behind_sums(self) -> set[int]:
        """A table's row, or a product with one weight, is the same in every runtime."""
        found = set[int]()
        for number, step in enumerate(self.trace.steps):
            is_exact = step.is_elementwise or step.operator.startswith(LOOKUPS)
            if (step.weights > 1 and not is_exact) or not found.isdisjoint(step.parents):
                found.add(number)
        return found

    def _ranges_of(self, piece: Piece) -> list[Range]:
        """A piece has the example's size, at which larger values stand for a longer axis."""
        is_free = any(map(self.bounds.grows_with_a_size, piece.steps))
        return [ANY if is_free else self.bounds.of(cut.step) for cut in piece.inputs]

    @property
    def _is_complex(self) -> bool:
        piece = self._kind.drawn.piece
        return any(cut.step in self.complex_steps for cut in (*piece.inputs, piece.end))

    def _is_at_a_jump(self, target: Target) -> bool:
        drawn, (actual, wrong) = self._possible
        at = target.number
        return self.distinct.drawer.is_at_a_jump(drawn, at, actual[at], wrong[at])

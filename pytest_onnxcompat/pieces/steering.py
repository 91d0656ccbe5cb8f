"""Inputs of the whole model that may give a piece the values at which it differs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..compare.outputs import is_float
from ..core.recording import Array, Arrays
from ..core.trace import LOOKUPS, Trace
from .cutting import Piece
from .targets import Target

_FACTORS = (4, -4, 16, -16, 0, 1e-2, 100, -100, 1e-4, 1e3, -1e3, 1e-6, 1e4, 1e6, -1e6)
_ROWS = 8  # of a table, for each way in which a row may stand out
Conformed = Callable[[str, Array], Array | None]  # makes an input's values legal, or gives None


@dataclass
class Steering:
    trace: Trace
    piece: Piece
    start: Arrays  # the traced inputs
    conformed: Conformed

    @cached_property
    def sources(self) -> list[str]:
        """The inputs that the piece depends on."""
        before = {parent for step in self._before for parent in self.trace.steps[step].parents}
        before.update(cut.step for cut in self.piece.inputs)
        return [name for name, step in self.trace.inputs.items() if step in before]

    def arriving(self, tensors: Arrays) -> list[Array] | None:
        """What the piece gets for these inputs. None if the model rejects them on the way."""
        given = {step: tensors[name] for name, step in self.trace.inputs.items()}
        found = []
        for step, _ in self.piece.inputs:
            way = self.trace.needed([step], given)
            if (values := self.trace.compute(way, given) if way else given[step]) is None:
                return None
            found.append(values)
        return found

    def planted(self, targets: Sequence[Target]) -> Iterator[Arrays]:
        """The values themselves. Floats only where nothing changes them on their way, or NaN."""
        for target, is_whole in itertools.product(targets, (False, True)):
            changes = {}
            for name in self.sources:
                if (at := self._input_behind(name, target)) is not None:
                    changes[name] = _planted(self.start[name], target, at, is_whole)
            yield changes

    def from_tables(self, shifts: Mapping[str, Mapping[int, int]]) -> Iterator[Arrays]:
        """Ids of the rows that stand out, which no gradient could lead to.

        `shifts` has what is added to each input's ids, by the number of rows in the table.
        """
        lookups = (s for s in self._before if self.trace.steps[s].operator.startswith(LOOKUPS))
        for table in (table for step in lookups for table in self.trace.constants(step)[:1]):
            if not (is_float(table) and table.size and table.ndim):
                continue
            rows = table.reshape(len(table), -1).astype(np.float32, copy=False)
            norms, lows, highs = np.linalg.norm(rows, axis=1), rows.min(1), rows.max(1)
            scores = (norms, -norms, lows, highs, -lows, lows - highs)
            for score, name in itertools.product(scores, shifts):
                if name in self.sources and len(rows) in shifts[name]:
                    ids = np.argsort(-score, kind="stable")[:_ROWS] - shifts[name][len(rows)]
                    yield {name: _tiled(ids, self.start[name])}

    def scaled(self) -> Iterator[Arrays]:
        for factor in _FACTORS:
            yield {name: np.asarray(self.start[name] * factor) for name in self._floats}

    def descending(self, targets: Sequence[Target]) -> Iterator[Arrays]:
        """Along gradients, where the model has any."""
        return iter(())

    def is_as_traced(self, tensors: Arrays) -> bool:
        """Whether the model takes the same steps to the piece for these inputs."""
        return True

    def _input_behind(self, name: str, target: Target) -> int | None:
        """Which of the piece's inputs is to be set through this input of the model's."""
        are_floats, step = is_float(self.start[name]), self.trace.inputs[name]
        for at, cut in enumerate(self.piece.inputs):
            way = self.trace.needed([cut.step], self.trace.inputs.values())
            if cut.step != step and not any(step in self.trace.steps[s].parents for s in way):
                continue
            is_unchanged = all(self.trace.steps[s].is_view for s in way)
            is_whole_number = not are_floats and target.draws[at].dtype.kind in "iu"
            if is_unchanged or is_whole_number or (are_floats and math.isnan(target.values[at])):
                return at
        return None

    @cached_property
    def _before(self) -> list[int]:
        return self.trace.needed([c.step for c in self.piece.inputs], self.trace.inputs.values())

    @cached_property
    def _floats(self) -> list[str]:
        names = (name for name in self.sources if is_float(self.start[name]))
        return [name for name in names if self.conformed(name, self.start[name]) is not None]


def _planted(start: Array, target: Target, at: int, is_whole: bool) -> Array:
    """The whole draw, or else its telling value in place of every other element."""
    if is_whole or start.dtype.kind == "c":
        return _tiled(target.draws[at], start)
    is_chosen = _tiled(np.array([True, False]), start)
    return np.where(is_chosen, np.array(target.values[at]).astype(start.dtype), start)


def _tiled(values: Array, like: Array) -> Array:
    if like.dtype.kind == "c":
        return np.resize(values, (*like.shape, 2)).astype(like.real.dtype).view(like.dtype)[..., 0]
    return np.resize(values, like.shape)

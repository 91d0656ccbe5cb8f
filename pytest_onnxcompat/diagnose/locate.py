"""Where a graph parts from eager torch on a failing input: at the first piece that differs.

Each piece is given eager torch's own values, so one that only inherits an error is not blamed.
"""

from __future__ import annotations

import difflib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..compare.outputs import is_float
from ..core.recording import Arrays
from ..core.trace import Sample, Step
from ..graph.cutting import Cutter, Subgraph, reachable
from ..pieces.cutting import Piece, Sides
from ..pieces.matching import Cut, agree, find_cuts, is_distinctive
from .runner import deviation

_ROUNDS = 4  # of matching again, in a stretch that errors from earlier pieces have reached
_FRONT = 24  # the first steps and nodes of a stretch without cuts, among which the fault is sought
_MOST = 100  # steps and nodes of a piece that are held against each other
_WINDOW = 16  # nodes after a value, in which it must show that it was the wrong one
_ABOVE_ROUNDING, _STANDING_OUT = 0.02, 5  # of the default tolerance, and times the usual error
_SAME_OPERATION = 0.6  # how alike their names must be for a node to stand for a step
# Exporters put these around the operator that does the work.
_PLUMBING = ("Cast", "CastLike", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class Parting(NamedTuple):
    step: Step | None
    node: int | None  # only if more ties it to the fault than its place


@dataclass
class Locator:
    sides: Sides
    values: Arrays  # the graph's own
    #: The outputs of subgraphs that run side by side, for each of the feeds. None if they fail.
    run: Callable[[Sequence[Subgraph], Sequence[Sequence[Arrays]]], list[list[Arrays]] | None]
    threshold: float  # the error that counts as wrong, in multiples of the default tolerance

    def first_difference(self, outputs: Sequence[str]) -> Parting | None:
        ends = [cut for cut in self.sides.outputs if cut.value in outputs]
        errors: dict[Piece, float] = {}
        for _ in range(_ROUNDS):
            pieces = [piece for piece in self.sides.pieces(ends) if piece.steps or piece.nodes]
            errors |= self._errors([piece for piece in pieces if piece not in errors], ends)
            if all(piece in errors for piece in self.sides.pieces(ends) if piece.nodes):
                break
        errors = {piece: errors[piece] for piece in pieces if piece in errors}
        if wrong := next((piece for piece in errors if errors[piece] > self.threshold), None):
            return self._within(wrong) if wrong.end in ends else self._named(wrong)
        # No piece is wrong by itself, so later ones have magnified the error of the worst.
        usual = statistics.median([0, *errors.values()])
        worst = max(errors, key=errors.__getitem__, default=None)
        is_clear = worst and errors[worst] > max(_ABOVE_ROUNDING, _STANDING_OUT * usual)
        return self._named(worst) if worst and is_clear else None

    def _errors(self, pieces: Sequence[Piece], ends: Sequence[Cut]) -> dict[Piece, float]:
        """What each adds by itself. Inner values that now agree become cuts."""
        cutter, trace = self.sides.cutter, self.sides.trace
        computing = [piece for piece in pieces if piece.nodes]
        subgraphs = []
        for piece in computing:
            inner = cutter.tensors_of(piece.nodes) if piece.end in ends else [piece.end.value]
            given = self._given(piece.inputs, piece.nodes)
            subgraphs.append(cutter.cut(piece.nodes, given, outputs=inner, fixed_shapes=True))
        results = self.run(subgraphs, [[each.feed for each in subgraphs]]) if subgraphs else None
        values = dict(self.values)
        for made in results[0] if results else ():
            values |= made
        self.values, errors = values, {}
        for piece in (piece for piece in pieces if piece.end.value in values):
            [expected], actual = trace.values([piece.end.step]).values(), values[piece.end.value]
            is_reshaped = actual.size == expected.size and piece.end not in ends
            errors[piece] = deviation(
                actual.reshape(expected.shape) if is_reshaped else actual, expected
            )
        samples = {
            n: Sample.of(values[n]) if n in values else x for n, x in self.sides.data.items()
        }
        known = {cut.step for cut in self.sides.cuts}
        new = [cut for cut in find_cuts(trace.steps, samples) if cut.step not in known]
        self.sides = self.sides.with_cuts([*new, *self.sides.cuts])
        return errors

    def _within(self, stretch: Piece) -> Parting | None:
        """For the piece that ends at a wrong output, in which nothing after the fault agrees."""
        if cut := self._mending_cut(stretch):
            return self._named(self.sides.piece(cut))
        if self._wrong_constant(stretch) is not None and len(stretch.nodes) == 1:
            return self._named(stretch)
        # The types or shapes differ, or the graph has lost a part. That starts where the cuts end.
        steps, table = self.sides.trace.steps, self.sides.cutter.table
        lost = self._lost(stretch)
        lost = [s for s in lost if is_distinctive(steps[s].sample) or s == stretch.end.step]
        origins = [
            steps[s] for s in lost if set(self._ancestors(s, stretch)).intersection(lost) == {s}
        ]
        if len({step.place.module for step in origins}) != 1:
            return None if origins else self._named(stretch)
        step = origins[0]
        own = (n for n in stretch.nodes if table[n].module in (None, step.place.module))
        alike = (n for n in own if _likeness(step, table[n].op_type) >= _SAME_OPERATION)
        is_lost = sum(other.operator == step.operator for other in steps) > 1  # as in a loop
        return Parting(step, None if is_lost else next(alike, None))

    def _mending_cut(self, stretch: Piece) -> Cut | None:
        """The first value of the graph with a step that, in its place, makes later nodes right."""
        partly = None
        for cut, mended in self._substitutions(stretch):
            if mended > 1:  # one may be chance
                return cut
            partly = partly or (cut if mended else None)
        return partly

    def _substitutions(self, stretch: Piece) -> Iterator[tuple[Cut, float]]:
        cutter, steps = self.sides.cutter, self.sides.trace.steps
        names = [*(cut.value for cut in stretch.inputs), *cutter.tensors_of(stretch.nodes[:_FRONT])]
        front = [*(cut.step for cut in stretch.inputs), *stretch.steps[:_FRONT]]
        for name in (name for name in names if name in self.values):
            own, window = Sample.of(self.values[name]), self._window(name, stretch)
            alike = [s for s in front if _is_alike(steps[s].sample, own)]
            if not (others := [s for s in alike if not agree(steps[s].sample, own)]) or not window:
                continue
            given, outputs = self._given(stretch.inputs, window), cutter.tensors_of(window)
            subgraph = cutter.cut(window, given, outputs=outputs, fixed_shapes=True)
            values = self.sides.trace.values(others)
            feeds = [[{**subgraph.feed, name: values[s].reshape(own.shape)}] for s in others]
            runs = zip(others, self.run([subgraph], feeds) or (), strict=False)
            mended = {step: self._mended(step, made, stretch) for step, [made] in runs}
            if mended:
                best = max(mended, key=mended.__getitem__)
                # The node may stand for a later step, which does nothing to this input.
                idle = (
                    s
                    for s in stretch.steps
                    if s in mended and agree(steps[s].sample, steps[best].sample)
                )
                yield Cut(next((s for s in idle if not steps[s].is_view), best), name), mended[best]

    def _mended(self, step: int, made: Arrays, stretch: Piece) -> float:
        """How many of the values that follow from the step have become right."""
        steps, later = self.sides.trace.steps, [step]
        end = made.get(stretch.end.value)
        if end is not None and agree(steps[stretch.end.step].sample, Sample.of(end)):
            return math.inf
        for number in stretch.steps:
            if len(later) < 4 * _WINDOW and not {*later}.isdisjoint(steps[number].parents):
                later.append(number)
        samples = {name: Sample.of(array) for name, array in made.items()}
        changed = [x for n, x in samples.items() if not agree(x, self._sample(n) or x, 0)]
        seen = [steps[step].sample]
        for own in (steps[number].sample for number in later):
            is_new = is_distinctive(own) and not any(agree(own, other) for other in seen)
            seen += [own] if is_new and any(agree(own, sample) for sample in changed) else []
        return len(seen) - 1

    def _lost(self, piece: Piece) -> list[int]:
        """Those of its first steps whose values the graph does not have there."""
        names = [*(cut.value for cut in piece.inputs), *self.sides.cutter.makes(piece.nodes)]
        theirs, steps = [*filter(None, map(self._sample, names[:_MOST]))], self.sides.trace.steps
        return [
            s for s in piece.steps[:_MOST] if not any(agree(steps[s].sample, x) for x in theirs)
        ]

    def _wrong(self, piece: Piece) -> list[int]:
        """Those of its first nodes whose values eager torch does not have there."""
        numbers = [*(cut.step for cut in piece.inputs), *piece.steps[:_MOST]]
        ours, makes = [self.sides.trace.steps[s].sample for s in numbers], self.sides.cutter.makes
        samples = {node: self._sample(makes([node])[0]) for node in piece.nodes[:_MOST]}
        return [n for n, x in samples.items() if not (x and any(agree(own, x) for own in ours))]

    def _sample(self, name: str) -> Sample | None:
        return Sample.of(self.values[name]) if name in self.values else None

    def _window(self, name: str, stretch: Piece) -> list[int]:
        cutter, reached, window = self.sides.cutter, {name}, list[int]()
        for node in stretch.nodes:
            if len(window) < _WINDOW and reached.intersection(cutter.reads([node])):
                reached.update(cutter.makes([node]))
                window.append(node)
        return window

    def _given(self, cuts: Sequence[Cut], nodes: Sequence[int]) -> Arrays:
        """The graph's values around these nodes, with eager torch's at the cuts."""
        made = set(self.sides.cutter.makes(nodes))
        given = {name: value for name, value in self.values.items() if name not in made}
        known = [cut for cut in cuts if cut.value in given]
        values = self.sides.trace.values([cut.step for cut in known])
        for step, name in known:
            if _is_alike(Sample.of(values[step]), Sample.of(given[name])):
                given[name] = values[step].reshape(given[name].shape)
        return given

    def _wrong_constant(self, piece: Piece) -> int | None:
        """The node behind a value that depends on sizes alone, such as a mask, if it is wrong."""
        cutter, trace = self.sides.cutter, self.sides.trace
        ours = [Sample.of(x) for step in piece.steps[:_MOST] for x in trace.constants(step)]
        for name in filter(cutter.is_size, cutter.reads(piece.nodes[:_MOST])):
            if not (own := self._sample(name)) or own.size < 2:
                continue
            alike = [sample for sample in ours if _is_alike(sample, own)]
            if alike and not any(agree(sample, own) for sample in alike):
                nodes = cutter.ancestors([name], stop_at=self.sides.data)
                working = (n for n in reversed(nodes) if cutter.table[n].op_type not in _PLUMBING)
                return next(working, None)
        return None

    def _narrowing_cast(self, piece: Piece) -> int | None:
        """A node that rounds to a type which eager torch does not have there."""
        numbers = (*(cut.step for cut in piece.inputs), *piece.steps)
        ours = {self.sides.trace.steps[step].sample.dtype for step in numbers}
        for node in piece.nodes:
            own = self.sides.cutter.nodes[node]
            to = ir.DataType(own.attributes["to"].as_int()) if own.op_type == "Cast" else None
            if to and to.is_floating_point() and to.bitwidth < 32 and to.numpy().name not in ours:
                return node
        return None

    def _ancestors(self, step: int, stretch: Piece) -> Iterator[int]:
        steps = self.sides.trace.steps
        return reachable([step], lambda s: steps[s].parents if s in stretch.steps else ())

    def _named(self, piece: Piece) -> Parting:
        table = self.sides.cutter.table
        step = _telling_step(self.sides, self._lost(piece) or piece.steps)
        if (node := self._wrong_constant(piece)) is not None:
            # The step only reads it, and is named for want of the node's own place.
            return Parting(None if table[node].source else step, node)
        if (node := self._narrowing_cast(piece)) is not None:
            return Parting(None, node)
        # A slight fault leaves every value nearly right.
        wrong = piece.nodes if piece.end in self.sides.cuts else self._wrong(piece)
        nodes = [node for node in wrong if table[node].op_type not in _PLUMBING]
        nodes = nodes or list(wrong[-1:] if step is None or step.operator == "to_copy" else ())
        if step is None:
            return Parting(None, nodes[-1] if nodes else None)
        alike = [n for n in nodes if _likeness(step, table[n].op_type) >= _SAME_OPERATION]
        # Only dynamo records a node's line, and names the last node of a step after it.
        placed = [n for n in nodes if table[n].source and table[n].module == step.place.module]
        own = [n for n in nodes if table[n].module in (None, step.place.module)]
        return Parting(step, next(reversed(alike or placed or (own if not own[1:] else ())), None))


def step_behind(sides: Sides, node: int) -> Step | None:
    """The step that a node belongs to."""
    found = sides.cutter.table[node]
    piece = next((piece for piece in sides.pieces() if node in piece.nodes), None)
    steps = sides.trace.steps
    own = [
        s for s in (piece.steps if piece else ()) if found.module in (None, steps[s].place.module)
    ]
    alike = [s for s in own if _likeness(steps[s], found.op_type) >= _SAME_OPERATION]
    is_one_place = len({steps[step].place.module for step in alike or own}) == 1
    return _telling_step(sides, alike or own) if is_one_place else None


def first_non_finite(cutter: Cutter, nodes: Sequence[int], values: Arrays) -> int | None:
    """The node at which the NaN or infinity in the last of these nodes' results begins."""

    def is_bad(name: str) -> bool:
        return name in values and is_float(values[name]) and not np.isfinite(values[name]).all()

    origin, names = None, cutter.tensors_of(nodes[-1:])
    while bad := [name for name in names if is_bad(name) and name in cutter.producers]:
        origin = cutter.producers[bad[0]]
        names = cutter.reads([origin])
    return origin


def _telling_step(sides: Sides, numbers: Sequence[int]) -> Step | None:
    """The last that is more than a sum, or else the last that is more than a view."""
    steps = [sides.trace.steps[number] for number in reversed(numbers)]
    return min(steps, key=lambda step: step.is_linear + step.is_view, default=None)


def _is_alike(one: Sample, other: Sample) -> bool:
    return (one.dtype, one.size) == (other.dtype, other.size)


def _likeness(step: Step, op_type: str) -> float:
    names = (name.replace("_", "") for name in (step.operator, step.place.function))
    return max(difflib.SequenceMatcher(None, name, op_type.lower()).ratio() for name in names)

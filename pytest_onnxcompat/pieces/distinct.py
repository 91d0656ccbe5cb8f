"""One piece of each kind, as one graph that costs a runtime one build."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..core.recording import PieceGoal, Pieces
from ..graph.cutting import side_by_side
from ..graph.model import read_graph
from .comparing import Bench, Difference, compare_pieces
from .cutting import Piece
from .drawn import Drawer, Drawn
from .matching import Cut

_LARGE = 2**14  # elements of a piece's input
_TRIES = 2  # pieces of a kind, the smallest first, in case one cannot be run by itself


@dataclass(frozen=True)
class Kind:
    drawn: Drawn
    pieces: Sequence[Piece]  # all that do the same
    nodes: frozenset[int]  # of them all


@dataclass(frozen=True)
class Distinct:
    drawer: Drawer
    kinds: Mapping[str, Kind]  # by their output in the joined graph
    linear: frozenset[int]  # the nodes of the pieces that need no edge values
    nodes: int  # of the whole graph, without those that compute constants or sizes
    folder: Path
    joined: Pieces | None = None
    #: For each kind, where it differs on the runtime that it was first compared on.
    differences: Mapping[str, Difference] = field(default_factory=dict)

    def goals(self) -> list[PieceGoal]:
        """A node that is in several pieces counts for the first."""
        seen, goals, sides = set(self.linear), list[PieceGoal](), self.drawer.sides
        for output, kind in self.kinds.items():
            what, place = sides.names(kind.pieces[0])
            goal = f"{what} at {place.source}" if place.source else what
            count = sum(other.goal.startswith(f"edge values for {goal}") for other in goals)
            goal += f" ({count + 1})" if count else ""
            goals.append(PieceGoal(output, f"edge values for {goal}", len(kind.nodes - seen)))
            seen |= kind.nodes
        return goals


def distinct_pieces(drawer: Drawer, witness: Bench, folder: Path) -> Distinct:
    """Cut, and compare on the witness."""
    sides = drawer.sides.with_totals_cut(_LARGE)
    found = _compared(replace(drawer, sides=sides), sides.pieces(), witness, folder)
    # The graph may have fused an operator with a next one that does nothing to the example, as
    # `relu` and `clamp(max=6)`. Then the cut between the two is none, and lies after both.
    wrong = _wrong_draws(found)
    ends = (end for end in wrong if wrong[end])
    moved = {end: later for end in ends if (later := sides.latest_equal(end)) != end}
    if not moved:
        return found
    trial = sides.with_cuts(moved.get(cut, cut) for cut in sides.cuts)
    again = _compared(
        replace(drawer, sides=trial), map(trial.piece, moved.values()), witness, folder
    )
    still = _wrong_draws(again)
    moved = {end: to for end, to in moved.items() if still.get(to, math.inf) < wrong[end]}
    if not moved:
        return found
    outputs = tuple(moved.get(cut, cut) for cut in sides.outputs)
    sides = replace(sides, outputs=outputs).with_cuts(moved.get(cut, cut) for cut in sides.cuts)
    return _compared(replace(drawer, sides=sides), sides.pieces(), witness, folder)


def _wrong_draws(found: Distinct) -> dict[Cut, int]:
    counts = ((name, len(difference.draws)) for name, difference in found.differences.items())
    return {piece.end: count for name, count in counts for piece in found.kinds[name].pieces}


def join(drawn: Mapping[str, Drawn], folder: Path) -> Pieces:
    """The keys are the outputs' names, each of which ends with that of its piece's end."""
    prefixes = {name: name.removesuffix(each.piece.end.value) for name, each in drawn.items()}
    subgraphs = {prefixes[name]: each.subgraph for name, each in drawn.items()}
    path = side_by_side(subgraphs, Path(tempfile.mkdtemp(dir=folder), "pieces.onnx"))
    return Pieces(
        read_graph(path),
        {prefixes[n] + key: x for n, each in drawn.items() for key, x in each.feeds.items()},
        {name: each.expected for name, each in drawn.items()},
        {name: each.allowed for name, each in drawn.items()},
    )


def _compared(drawer: Drawer, pieces: Iterable[Piece], witness: Bench, folder: Path) -> Distinct:
    sides, alike = drawer.sides, dict[Hashable, list[tuple[Piece, Piece]]]()
    linear, nodes, kinds = set[int](), set[int](), dict[str, Kind]()
    for piece in pieces:
        nodes.update(piece.nodes)
        if sides.is_linear(piece):
            linear.update(piece.nodes)
        elif piece.inputs:
            alike.setdefault(sides.kind(trimmed := sides.trimmed(piece)), []).append(
                (trimmed, piece)
            )
    for pairs in alike.values():
        own = [trimmed for trimmed, _ in pairs]
        by_size = sorted(own, key=lambda piece: sides.trace.steps[piece.end.step].sample.size)
        if drawn := next(filter(None, map(drawer.drawn, by_size[:_TRIES])), None):
            covered = frozenset(node for _, piece in pairs for node in piece.nodes)
            kinds[f"piece{len(kinds)}_{drawn.piece.end.value}"] = Kind(drawn, own, covered)
    found = Distinct(drawer, kinds, frozenset(linear), len(nodes), folder)
    if not kinds:
        return found
    joined: Pieces | None = join({name: kind.drawn for name, kind in kinds.items()}, folder)
    assert joined is not None
    differences = compare_pieces(witness, joined)
    if len(differences) < len(kinds):  # what onnxruntime cannot run, no backend needs to try
        kinds = {name: kind for name, kind in kinds.items() if name in differences}
        joined = join({name: kind.drawn for name, kind in kinds.items()}, folder) if kinds else None
    return replace(found, kinds=kinds, joined=joined, differences=differences)

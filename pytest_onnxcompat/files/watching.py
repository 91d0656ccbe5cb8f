"""What a graph does in one run: how much each node makes, and which way it decides."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..core.recording import Array, Arrays
from ..core.result import BackendUnavailable, StageError
from ..pieces.cutting import RESHAPES
from ..probes.observe.observation import Decision, DecisionPoint, Kind, Observation
from . import copies
from .reference import FileReference
from .roles import bodies, names_of, place_of, tables_of

_COMPARING = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


class _Branch(NamedTuple):
    point: DecisionPoint
    condition: str
    compared: Sequence[str]  # what varies and its threshold, if the condition comes from two such
    is_equality: bool


class Watcher:
    def __init__(self, reference: FileReference) -> None:
        self._reference, cutter, roles = reference, reference.cutter, reference.roles
        nodes = [at for at, node in enumerate(cutter.nodes) if node.op_type not in RESHAPES]
        self._measured = list(filter(self._varies, cutter.tensors_of(nodes)))
        ifs = (at for at, node in enumerate(cutter.nodes) if node.op_type == "If")
        self._branches = [b for b in map(self._branch, ifs) if self._varies(b.condition)]
        # Positions end with their table. Ids are no positions, and a remainder starts over.
        self._tables = {
            DecisionPoint(Kind.TABLE, place_of(node), at, 0): (indices, rows)
            for at, node in enumerate(cutter.nodes)
            for indices, rows, _ in tables_of(node)
            if self._varies(indices) and not roles.copies[indices]
            if not self._varies(names_of(node)[0])
            if cutter.nodes[cutter.producers[indices]].op_type != "Mod"
        }
        shown = [name for b in self._branches for name in (b.condition, *b.compared)]
        self._shown = list(dict.fromkeys([*shown, *(name for name, _ in self._tables.values())]))
        self._path = None
        with contextlib.suppress(StageError, BackendUnavailable):
            path = copies.watched(cutter, self._measured, self._shown)
            reference.engines.load(reference.worker, path)
            self._path = path

    def run(self, feed: Arrays, seconds: float | None = None) -> tuple[list[Array], Observation]:
        """Raises StageError or BackendUnavailable."""
        roles, count = self._reference.roles, len(self._reference.graph.outputs)
        results = self._reference.run(feed, self._path, seconds)
        sizes, rest = results[count:][: len(self._measured)], results[count + len(self._measured) :]
        seen = Observation(lookups=roles.lookups, sought=roles.sought, uses=roles.uses)
        seen.work = list(map(int, sizes)) or [sum(x.size for x in (*feed.values(), *results))]
        if values := dict(zip(self._shown, rest, strict=False)):
            seen.decisions = dict(self._decisions(values))
        return results[:count], seen

    def unfollowed(self, runs: Iterable[Observation]) -> Iterator[tuple[str, str]]:
        """The goal and the star for each kind of branch that the search cannot speak of."""
        nodes, outcomes = self._reference.cutter.nodes, dict[DecisionPoint, set[object]]()
        graphs = (body for node in nodes for body in bodies(node))
        inner = [node for body in graphs for node in body.all_nodes() if node.op_type == "If"]
        if inner or (self._branches and self._path is None):
            place = place_of(inner[0]) if inner else self._branches[0].point.source
            goal = f"the branch at {place}"
            yield goal, f"{goal} could not be watched, so it may have gone only one way"
        for point, decision in (pair for run in runs for pair in run.decisions.items()):
            if point.kind is Kind.SIZE and decision.margin is None:
                outcomes.setdefault(point, set()).add(decision.outcome)
        for point in (point for point, sides in outcomes.items() if len(sides) == 1):
            goal = f"the branch at {point.source}"
            yield goal, f"{goal} went only one way: give probes= of a size that takes the other"

    def _decisions(self, values: Arrays) -> Iterator[tuple[DecisionPoint, Decision]]:
        sources = self._reference.roles.sources
        for point, condition, compared, is_equality in self._branches:
            decision = Decision(bool(values[condition].all()), sources[condition])
            if compared and all(values[name].size == 1 for name in compared):
                own, against = (float(values[name].item()) for name in compared)
                decision = Decision(
                    decision.outcome, decision.inputs, own - against, against, True, is_equality
                )
            yield point, decision
        for point, (name, rows) in self._tables.items():
            if values[name].size:
                margin = int(values[name].max()) + 1 - rows
                yield point, Decision(False, sources[name], margin, rows)

    def _branch(self, index: int) -> _Branch:
        cutter = self._reference.cutter
        node = cutter.nodes[index]
        name = condition = names_of(node)[0]
        maker = None
        while name in cutter.producers:
            maker = cutter.nodes[cutter.producers[name]]
            if maker.op_type not in (*RESHAPES, "Cast", "Not"):
                break
            name = names_of(maker)[0]
        compared = names_of(maker) if maker and maker.op_type in _COMPARING else []
        kind = Kind.BRANCH if cutter.is_data(condition) else Kind.SIZE
        return _Branch(
            DecisionPoint(kind, place_of(node), index, 0),
            condition,
            sorted(compared, key=lambda name: not self._varies(name)),
            bool(maker and maker.op_type == "Equal"),
        )

    def _varies(self, name: str) -> bool:
        return self._reference.cutter.is_data(name) or self._reference.cutter.is_size(name)

"""The smallest piece of a graph that still fails in the same way."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..backends.isolation.worker import Worker
from ..compare.outputs import default_factor, is_float
from ..core.recording import Array, Arrays
from ..core.result import Cause, Fault
from ..execute.witnesses import Attempt
from ..graph.cutting import Cutter, Subgraph
from ..graph.model import tensor_info
from .runner import Runner, largest_deviation

_ONE_BY_ONE = 16  # pieces up to this size are also tried without each single node
_NAMED_TRIES = 3


@dataclass
class Reducer:
    """Each piece is fed the true values, so a node that only inherits an error does not fail."""

    runner: Runner
    cutter: Cutter
    worker: Worker
    fault: Fault
    truth: Arrays  # the graph's intermediate values, from a runtime that gets them right
    other_truths: Sequence[Arrays]  # on the other probes, where the build depends on them
    threshold: float  # the deviation from which a result counts as wrong
    patience: float  # the time limit for each stage of a piece
    nodes: Sequence[int] = ()  # the fewest that are known to fail
    piece: Subgraph | None = None

    @property
    def expected(self) -> Arrays:
        """The true outputs of the piece, as far as they are known."""
        names = self.piece.outputs if self.piece else ()
        return {name: self.truth[name] for name in names if name in self.truth}

    def search(self, nodes: Sequence[int]) -> None:
        """Shrink `self.nodes` and `self.piece`, which hold the best so far if time runs out."""
        self.nodes = nodes
        named = sorted(self._named(), key=lambda i: self.cutter.table[i].name != self.fault.node)
        if not any(self._fails([index]) for index in named[:_NAMED_TRIES]):
            while len(self.nodes) > 1 and any(map(self._fails, self._smaller(self.nodes))):
                pass
        if self.piece is None:
            self._fails(self.nodes)
        if self._has_symbolic_sizes():
            self._fails(self.nodes, fixed_shapes=True)

    def refine(self, truth: Arrays) -> None:
        """Cut the same nodes out again, now that more of the values around them are known."""
        self.truth = truth
        if not self._fails(self.nodes, fixed_shapes=True):
            self._fails(self.nodes)

    def needs_symbolic_sizes(self) -> bool:
        """Whether the piece passes once its sizes are fixed. Another failure does not count."""
        return self._has_symbolic_sizes() and all(
            map(self._works_with_fixed_shapes, [self.truth, *self.other_truths])
        )

    def culprit(self) -> tuple[int, str | None]:
        """The node to name, and a remark if it takes several to fail."""
        table, nodes = self.cutter.table, self.nodes
        if len(nodes) == 1:
            return nodes[0], None
        together = " + ".join(table[index].op_type for index in nodes)
        if self.fault.cause is not Cause.MISMATCH:
            remark = f"the fault shows only with these nodes together: {together}"
            return (self._named() or nodes)[-1], remark
        names = self.cutter.tensors_of(nodes)
        given = {name: value for name, value in self.truth.items() if name not in names}
        inner = self.runner.values([self.worker], self.cutter, nodes, given, self.patience)
        made = {name: inner[name] for name in names if name in inner}
        if largest_deviation(made, self.truth) <= self.threshold:
            why = "it goes away when the values between them are outputs"
            return nodes[0], f"the fault is in a fusion of {together}: {why}"
        first = next((n for n in made if _differs_relatively(made[n], self.truth.get(n))), None)
        if first is None:
            return nodes[0], f"rounding errors grow through {together}"
        remark = f"the error begins at that operator, and grows through {together}"
        return self.cutter.producers[first], remark

    def also_refused(self) -> list[str]:
        """The other operators that do not load, since some runtimes stop at the first."""
        refused, tried = set(self.fault.operators), set()
        for index, node in enumerate(self.cutter.table):
            kind = (node.op_type, *(info.dtype for info in node.inputs))
            if node.op_type not in refused and node.op_type != "Constant" and kind not in tried:
                tried.add(kind)
                self.runner.step("looking for other unsupported operators")
                piece = self.cutter.cut([index], self.truth, fixed_shapes=True)
                fault = self._attempt(piece).fault if piece.outputs else None
                refused.update({node.op_type} & set(fault.operators if fault else ()))
        return sorted(refused)

    def feeds(self, piece: Subgraph) -> list[Arrays]:
        others = [truth for truth in self.other_truths if piece.feed.keys() <= truth.keys()]
        feeds = [{name: truth[name] for name in piece.feed} for truth in others]
        return [piece.feed, *(() if piece.has_fixed_shapes else feeds)]

    def _named(self) -> list[int]:
        """The remaining nodes whose operator the runtime's error names."""
        return [i for i in self.nodes if self.cutter.table[i].op_type in self.fault.operators]

    def _smaller(self, nodes: Sequence[int]) -> Iterator[Sequence[int]]:
        """Halves first. Then ever smaller cuts at the ends, for a fault that spans the middle."""
        count = len(nodes)
        yield from (nodes[: count // 2], nodes[count // 2 :])
        if count >= 4:
            yield nodes[count // 4 : -(count // 4)]
        cut = count // 4
        while cut > 1:
            yield from (nodes[:-cut], nodes[cut:])
            cut //= 2
        if count > _ONE_BY_ONE:
            # Nodes that are far apart in the file can still be neighbours in the graph.
            size = -(-count // 8)
            yield from ([*nodes[:i], *nodes[i + size :]] for i in range(size, count - size, size))
            yield from (nodes[:-1], nodes[1:])
        elif count > 2:
            yield from ([*nodes[:i], *nodes[i + 1 :]] for i in range(count))

    def _has_symbolic_sizes(self) -> bool:
        inputs = self.piece.model.graph.input if self.piece else ()
        shapes = (tensor_info(value).shape or () for value in inputs)
        return any(not isinstance(size, int) for shape in shapes for size in shape)

    def _works_with_fixed_shapes(self, truth: Arrays) -> bool:
        self.runner.step("trying fixed shapes")
        piece = self.cutter.cut(self.nodes, truth, fixed_shapes=True)
        with self.runner.saved(piece) as path:
            attempt = self.runner.attempt(self.worker, path, [piece.feed], patience=self.patience)
        actual = dict(zip(piece.outputs, attempt.outputs or (), strict=False))
        return attempt.has_succeeded and largest_deviation(actual, truth) <= self.threshold

    def _fails(self, nodes: Sequence[int], *, fixed_shapes: bool = False) -> bool:
        self.runner.step(f"narrowed down to {len(self.nodes)} of {len(self.cutter.table)} nodes")
        piece = self.cutter.cut(nodes, self.truth, fixed_shapes=fixed_shapes)
        if not piece.outputs:
            return False
        attempt = self._attempt(piece)
        if self.fault.cause is Cause.MISMATCH:
            actual = dict(zip(piece.outputs, attempt.outputs or (), strict=False))
            fails = largest_deviation(actual, self.truth) > self.threshold
        else:
            fails = attempt.fault is not None and is_same_fault(attempt.fault, self.fault)
        if fails:
            self.nodes, self.piece = nodes, piece
        return fails

    def _attempt(self, piece: Subgraph) -> Attempt:
        with self.runner.saved(piece) as path:
            return self.runner.attempt(
                self.worker, path, self.feeds(piece), until=self.fault.stage, patience=self.patience
            )


def is_same_fault(found: Fault, original: Fault) -> bool:
    """A piece may fail for a reason of its own, and following that would end at the wrong node."""
    if (found.stage, found.cause) != (original.stage, original.cause):
        return False
    if not set(found.operators) <= set(original.operators):
        return False
    # A runtime may list several complaints about the whole graph, of which a piece has only some.
    return set(found.gist[:2]) <= set(original.gist) if found.gist else not original.gist


def _differs_relatively(actual: Array, true: Array | None) -> bool:
    """Unlike a verdict, this also sees an error in a tiny value, which a later node may magnify."""
    if true is None or actual.shape != true.shape:
        return true is not None
    rtol = default_factor(true) if is_float(true) else 0
    return not np.allclose(actual.astype(float), true.astype(float), rtol, 0, equal_nan=True)

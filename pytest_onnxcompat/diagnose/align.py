"""Lining eager torch's intermediate values up with a graph's, to see where they first diverge.

A step is one operation of eager torch. It is *reproduced* if the graph computes an equal value
anywhere, and a value of the graph is *matched* if some step gives it. Names play no part, so this
works for either exporter, and for graphs that were rewritten afterwards.
"""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import TypeVar

import numpy as np

from ..compare.outputs import is_float, is_text
from ..core.recording import Arrays, Step, Trace
from ..graph.cutting import Cutter, reachable
from ..graph.nodes import Node
from .matching import Tensor, neighbour_search, values_match

T = TypeVar("T")
_Place = tuple[str | None, str | None]  # a module, and a line in it
_SAME_OPERATION = 0.6  # how alike their names must be for a node to be one step and no more
# Exporters put these around the operator that does the work.
_PLUMBING = {"Cast", "CastLike", "ConstantOfShape", "Identity", "Shape", "Size", "Unsqueeze"}
_CONVERSIONS = {"to", "type", "type_as", "bool", "int", "long", "half", "float", "double"}


class Alignment:
    """Steps and nodes go by their positions. `check_clock` raises when the time is up."""

    def __init__(
        self,
        trace: Trace,
        cutter: Cutter,
        values: Arrays,
        threshold: float,
        check_clock: Callable[[], None],
    ) -> None:
        self._steps = trace.steps
        self.outputs = trace.outputs
        self._cutter = cutter
        self._check_clock = check_clock
        self._results = [Tensor(step.value) for step in trace.steps]
        self._values = {name: Tensor(v) for name, v in values.items() if not is_text(v)}
        self._near_results = neighbour_search(_by_size(self._results), check_clock)
        self._near_values = neighbour_search(_by_size(self._values.values()), check_clock)
        self._near_weights = neighbour_search(self._weights_of_size, check_clock)
        self._match = cache(lambda theirs, torchs: values_match(theirs, torchs, threshold))
        self._is_reproduced = cache(self._look_up_step)
        self._is_matched = cache(self._look_up_value)
        self._counterparts: dict[object, int | None] = {}

    def first_divergence(self, outputs: Iterable[int]) -> tuple[Step, Node | None] | None:
        """The first step behind these outputs that the graph does not reproduce, and its node.

        None unless the graph is seen to give that step the right inputs.
        """
        suspects = set(outputs)
        while found := self._first_missing(suspects):
            step, node = found
            examined = self._likely_node(step) if node is None else node
            sources = self._nearest_before(step, self._is_reproduced)
            if suspects := {i for i in sources if self._is_coincidence(i, step, examined)}:
                continue
            if not self._has_right_inputs(step, examined):
                return None
            is_named = node is not None and self._is_no_bystander(step, node)
            return step, self._cutter.table[node] if node is not None and is_named else None
        return None

    def _is_no_bystander(self, step: Step, node: int) -> bool:
        """Whether more ties the node to the step than a wrong value of the same shape."""
        cutter, found = self._cutter, self._cutter.table[node]
        is_conversion = found.op_type == "Cast" and step.function in _CONVERSIONS
        if is_conversion or self._is_same_operation(step, node, by_name=False):
            return True
        if found.op_type in _PLUMBING:
            return False
        # Only dynamo records a node's line. Otherwise it must read what the step does, and a step
        # without parents reads the model's inputs or weights.
        names = list(filter(cutter.is_data, cutter.reads([node])))
        if not step.parents:
            return found.source is not None or any(name not in cutter.producers for name in names)
        reads_parent = (self._equals(name, parent) for name in names for parent in step.parents)
        return found.source is not None or any(reads_parent)

    def step_behind(self, node: int) -> Step | None:
        """The step that a node belongs to: the one that gives its result, or a later node's."""
        cutter, origin = self._cutter, self._cutter.table[node]
        reached = set(cutter.tensors_of([node]))
        for index in self._timed(range(node, len(cutter.table))):
            if index == node or reached.intersection(cutter.reads([index])):
                names = cutter.tensors_of([index])
                if matched := next(filter(self._is_matched, names), None):
                    return self._step_giving(matched, origin)
                reached.update(names)
        return None

    def _step_giving(self, name: str, node: Node) -> Step | None:
        steps = (
            step
            for index, step in self._timed(enumerate(self._steps))
            if _may_be_from(node, step) and self._equals(name, index)
        )
        first = next(steps, None)
        # Many steps may give, say, zeros. If the node has no module, theirs must all be the same.
        if first and node.module is None and not self._values[name].is_distinctive:
            return None if any(other.module != first.module for other in steps) else first
        return first

    def _first_missing(self, outputs: set[int]) -> tuple[Step, int | None] | None:
        """Walk back from the outputs through the steps that are not reproduced."""

        def missing_parents(index: int) -> list[int]:
            return [i for i in self._steps[index].parents if not self._is_reproduced(i)]

        missing = set(reachable(outputs, missing_parents))
        # A step is also missing if the export fused it away. Then what follows it is reproduced.
        fused = self._before_reproduced(missing) - outputs
        return self._first(missing - fused, missing) or self._first(missing, missing)

    def _first(self, suspects: set[int], missing: set[int]) -> tuple[Step, int | None] | None:
        steps = [self._steps[index] for index in sorted(suspects)]
        for step in self._timed(steps):
            node = self._counterpart(step)
            # A later step stands for an earlier one only if the two were fused into its node. If
            # that node does no more than the later step, the earlier is simply not in the graph.
            if node is not None and (
                missing.isdisjoint(step.parents) or not self._is_same_operation(step, node)
            ):
                return step, node
        origins = [step for step in steps if missing.isdisjoint(step.parents)]
        return (origins[0], None) if len({step.module for step in origins}) == 1 else None

    def _before_reproduced(self, missing: set[int]) -> set[int]:
        """The steps that lead to a reproduced step, of a kind that is not right by chance."""
        found: set[int] = set()
        for index in self._timed(reversed(range(min(missing, default=0), len(self._steps)))):
            may_prove = index not in missing and self._results[index].is_distinctive
            if index in found or (may_prove and self._is_reproduced(index)):
                found.update(self._steps[index].parents)
        return found

    def _counterpart(self, step: Step) -> int | None:
        """The node that was exported for a step."""
        key = (step.module, step.callers, step.function, step.value.shape)  # same in each iteration
        if key not in self._counterparts:
            nodes = [node for node in self._candidates(step) if not self._inherits_error(node)]
            self._counterparts[key] = self._most_like(step, nodes)
        return self._counterparts[key]

    def _likely_node(self, step: Step) -> int | None:
        """For a step with no counterpart: a node that inherits an error, or that has no module."""
        unplaced = self._unmatched.get(((None, None), step.value.shape), [])
        alike = [node for node in self._timed(unplaced) if self._is_same_operation(step, node)]
        return self._most_like(step, self._candidates(step) or alike)

    def _candidates(self, step: Step) -> list[int]:
        places = [(step.module, source) for source in {None, *step.callers}]
        return sorted(n for at in places for n in self._unmatched.get((at, step.value.shape), ()))

    def _most_like(self, step: Step, nodes: Sequence[int]) -> int | None:
        table = self._cutter.table
        return max(self._timed(nodes), key=lambda n: _likeness(step, table[n]), default=None)

    def _is_same_operation(self, step: Step, node: int, *, by_name: bool = True) -> bool:
        return _likeness(step, self._cutter.table[node], by_name=by_name) >= _SAME_OPERATION

    def _nearest_before(self, step: Step, fits: Callable[[int], bool]) -> set[int]:
        """On each path back from a step, the first step that fits."""
        earlier = reachable(step.parents, lambda i: () if fits(i) else self._steps[i].parents)
        return set(filter(fits, self._timed(earlier)))

    def _is_coincidence(self, source: int, step: Step, node: int | None) -> bool:
        """Whether a step's source is reproduced only by chance, and its node gets another value.

        A constant is soon found somewhere in a graph, and so is the branch that a Where leaves out.
        """
        if node is None or self._is_convincing(source):
            return False
        cutter, before = self._cutter, self._steps[source]
        # A node's inputs are the step's only if it is the whole step. The node's name does not
        # show that, since dynamo gives the step's name to the last of several nodes.
        is_whole = self._is_same_operation(step, node, by_name=False)
        names = cutter.reads([node]) if is_whole else self._outer_inputs(node)
        return not any(self._equals(name, source) for name in names) and any(
            name in cutter.producers
            and name in self._values
            and cutter.is_data(name)
            and self._values[name].array.shape == before.value.shape
            and _may_be_from(cutter.table[cutter.producers[name]], before)
            for name in names
        )

    def _has_right_inputs(self, step: Step, node: int | None) -> bool:
        """Whether all that the step's module gets from other modules is what torch had."""
        if node is not None and self._cutter.table[node].module is not None:
            return all(module == step.module for module, _ in self._unmatched_upstream[node])
        if node is not None and all(map(self._is_trusted, self._cutter.reads([node]))):
            return True

        def is_settled(index: int) -> bool:
            is_outside = self._steps[index].module != step.module
            return self._is_reproduced(index) and (is_outside or self._is_convincing(index))

        def is_right(index: int) -> bool:
            before = self._steps[index]
            is_placed = any(node.module == before.module for node in self._cutter.table)
            return self._is_convincing(index) or (is_placed and not self._candidates(before))

        return all(map(is_right, self._nearest_before(step, is_settled)))

    def _is_convincing(self, index: int) -> bool:
        """Whether an equal value would prove that the graph has this step. Not so for a no-op."""
        result, step = self._results[index], self._steps[index]
        return result.is_distinctive and not any(
            np.array_equal(step.value, self._steps[parent].value) for parent in step.parents
        )

    def _outer_inputs(self, node: int) -> list[str]:
        """What a node reads, looking through the unmatched values from its own line."""
        cutter, place = self._cutter, _place(self._cutter.table[node])

        def is_inner(name: str) -> bool:
            before = None if self._is_trusted(name) else cutter.table[cutter.producers[name]]
            return before is not None and (before.module is None or _place(before) == place)

        def behind(name: str) -> list[str]:
            return cutter.reads([cutter.producers[name]]) if is_inner(name) else []

        return [n for n in self._timed(reachable(cutter.reads([node]), behind)) if not is_inner(n)]

    def _inherits_error(self, node: int) -> bool:
        """Whether an unmatched value from another module or line flows into the node."""
        return bool(self._unmatched_upstream[node] - {_place(self._cutter.table[node])})

    @cached_property
    def _unmatched_upstream(self) -> list[set[_Place]]:
        """For each node, up to two of the places from which unmatched values flow into it."""
        cutter = self._cutter
        found: list[set[_Place]] = []
        for node in self._timed(range(len(cutter.table))):
            places: set[_Place] = set()
            for name in cutter.reads([node]):
                if not self._is_trusted(name):
                    before = cutter.producers[name]
                    places |= found[before]
                    if cutter.table[before].module is not None:
                        places.add(_place(cutter.table[before]))
            # The two extremes show whether there are several modules, or several lines.
            found.append({min(places, key=str), max(places, key=str)} if places else places)
        return found

    @cached_property
    def _unmatched(self) -> dict[tuple[_Place, tuple[int, ...]], list[int]]:
        """The nodes with an unmatched result, by their place and that result's shape."""
        nodes = defaultdict(list)
        for index, node in self._timed(enumerate(self._cutter.table)):
            for info in node.outputs if node.op_type != "Constant" else ():
                if info.name in self._values and not self._is_matched(info.name):
                    nodes[_place(node), self._values[info.name].array.shape].append(index)
        return nodes

    def _is_trusted(self, name: str) -> bool:
        """Whether a value is an input, a constant, a size or matched."""
        cutter = self._cutter
        return name not in cutter.producers or not cutter.is_data(name) or self._is_matched(name)

    def _equals(self, name: str, step: int) -> bool:
        return name in self._values and self._match(self._values[name], self._results[step])

    def _look_up_step(self, step: int) -> bool:
        """The weights are searched too, since an export folds constant steps into them."""
        result, searches = self._results[step], (self._near_values, self._near_weights)
        return any(self._match(value, result) for near in searches for value in near(result))

    def _look_up_value(self, name: str) -> bool:
        value = self._values.get(name)
        return value is not None and any(self._match(value, r) for r in self._near_results(value))

    def _weights_of_size(self, size: int) -> Iterator[Tensor]:
        return (Tensor(w) for w in self._cutter.weights_of_size(size) if not is_text(w))

    def _timed(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self._check_clock()
            yield item


def first_non_finite(cutter: Cutter, nodes: Sequence[int], values: Arrays) -> int | None:
    """The node at which the NaN or infinity in the last of these nodes' results begins."""

    def is_bad(name: str) -> bool:
        return name in values and is_float(values[name]) and not np.isfinite(values[name]).all()

    origin, names = None, cutter.tensors_of(nodes[-1:])
    while bad := [name for name in names if is_bad(name) and name in cutter.producers]:
        origin = cutter.producers[bad[0]]
        names = cutter.reads([origin])
    return origin


def _by_size(tensors: Iterable[Tensor]) -> Callable[[int], list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.array.size].append(tensor)
    return groups.__getitem__


def _place(node: Node) -> _Place:
    return node.module, node.source


def _may_be_from(node: Node, step: Step) -> bool:
    return node.module in (None, step.module) and node.source in (None, *step.callers)


def _likeness(step: Step, node: Node, *, by_name: bool = True) -> float:
    name = step.function.replace("_", "")
    spellings = [node.op_type.lower()]
    if by_name:
        spellings.append(node.name.removeprefix("node").replace("_", ""))
    return max(difflib.SequenceMatcher(None, name, spelling).ratio() for spelling in spellings)

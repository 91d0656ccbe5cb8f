"""Cutting a trace and a graph into pieces, each of which ends at one cut and starts at others."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from ..core.recording import Recording
from ..core.trace import SAMPLE, Array, Place, Sample, Trace
from ..graph.cutting import Cutter, reachable
from .matching import Cut, agree, find_cuts, is_total

_MOST_CUTS_GIVEN_UP = 64  # by one piece, which then takes the inputs of either side as they are
_FEW = 32  # elements, up to which a constant counts as numbers, and not as a weight
RESHAPES = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_VIEWS = RESHAPES | {"view", "unsafe_view", "squeeze", "unsqueeze"}
MOVES = RESHAPES | {"Concat", "Expand", "Gather", "Pad", "Slice", "Split", "Tile", "Transpose"}
_LINEAR = MOVES | frozenset(
    {"Add", "AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul", "Mul"}
    | {"GlobalAveragePool", "Neg", "ReduceMean", "ReduceSum", "Resize", "Sub", "Sum"}
)


@dataclass(frozen=True)
class Piece:
    end: Cut
    inputs: tuple[Cut, ...]
    steps: tuple[int, ...]
    nodes: tuple[int, ...]  # those that compute with data, and not with constants or sizes


@dataclass(frozen=True)
class Sides:
    """A trace and a graph on the same input, and the cuts between them."""

    trace: Trace
    cutter: Cutter
    samples: Mapping[str, Sample]  # of the graph's values
    inputs: tuple[Cut, ...]  # the model's
    outputs: tuple[Cut, ...]
    cuts: tuple[Cut, ...]  # those in between

    @staticmethod
    def of(
        recording: Recording, trace: Trace, cutter: Cutter, samples: Mapping[str, Sample]
    ) -> Sides:
        inputs = [Cut(trace.inputs[ours], theirs) for ours, theirs in recording.inputs.items()]
        steps = {recording.outputs.get(name): step for name, step in trace.outputs.items()}
        outputs = [Cut(step, name) for name, step in steps.items() if name]
        sides = Sides(trace, cutter, samples, tuple(inputs), tuple(outputs), ())
        return sides.with_cuts(find_cuts(trace.steps, sides.data))

    @cached_property
    def data(self) -> dict[str, Sample]:
        """The samples of what the nodes compute from the inputs' values, in their order."""
        names = self.cutter.makes(range(len(self.cutter.nodes)))
        return {n: self.samples[n] for n in names if n in self.samples and self.cutter.is_data(n)}

    @cached_property
    def sizes(self) -> dict[str, Array]:
        """The small values that the graph computes from the inputs' shapes."""
        small = {name: sample for name, sample in self.samples.items() if sample.size <= SAMPLE}
        return {n: s.values.reshape(s.shape) for n, s in small.items() if self.cutter.is_size(n)}

    @cached_property
    def varying_numbers(self) -> set[float]:
        """Those from sizes that the nodes compute with. To the trace, they look like constants."""
        nodes = enumerate(self.cutter.nodes)
        working = [at for at, node in nodes if node.op_type not in MOVES]
        on_data = (at for at in working if any(map(self.cutter.is_data, self.cutter.reads([at]))))
        sizes = (self.sizes[name] for name in self.cutter.reads(on_data) if name in self.sizes)
        return {float(number) for array in sizes for number in array.flat}

    def with_cuts(self, cuts: Iterable[Cut]) -> Sides:
        return replace(self, cuts=tuple(sorted({cut.value: cut for cut in cuts}.values())))

    def with_totals_cut(self, least: int) -> Sides:
        """Cut large pieces at their totals too, so that what follows can be made smaller.

        One or two numbers are no proof in a whole graph, but they are among a piece's few values.
        """
        steps, cuts = self.trace.steps, list(self.cuts)
        for piece in self.pieces():
            totals = [step for step in piece.steps[:-1] if is_total(steps[step].sample)]
            if totals and any(steps[cut.step].sample.size >= least for cut in piece.inputs):
                values = {n: self.data[n] for n in self.cutter.makes(piece.nodes) if n in self.data}
                cuts += find_cuts(steps, values, among=totals)
        return self.with_cuts(cuts) if len(cuts) > len(self.cuts) else self

    def pieces(self, ends: Iterable[Cut] | None = None) -> list[Piece]:
        """All that the outputs need, in the trace's order."""
        found: dict[Cut, Piece] = {}

        def inputs_of(end: Cut) -> Sequence[Cut]:
            if end.value and end not in self.inputs:
                found[end] = self.piece(end)
            return found[end].inputs if end in found else ()

        list(reachable(self.outputs if ends is None else ends, inputs_of))
        return [found[end] for end in sorted(found)]

    def piece(self, end: Cut) -> Piece:
        """Walk back on both sides. While they stop at different cuts, give up the latest."""
        given_up = {end}
        # An output may be a cut of the graph's, after which only the reference goes on.
        if (earlier := self._by_value.get(end.value)) and earlier not in self.inputs:
            given_up.add(earlier)
        while True:
            steps, ours = self._steps_behind(end.step, given_up)
            nodes, theirs = self._nodes_behind(end.value, given_up)
            lone = {cut for cut in ours ^ theirs if self.trace.steps[cut.step].parents}
            # The model's inputs cannot be given up, but what one side has made straight from them.
            inputs = {cut.step for cut in theirs - ours}
            made = [cut for cut in ours if inputs.intersection(self.trace.steps[cut.step].parents)]
            if not (lone or made) or len(given_up) > _MOST_CUTS_GIVEN_UP:
                return Piece(end, tuple(sorted(ours | theirs)), steps, nodes)
            given_up.add(self._in_the_way(max(lone), ours, theirs) if lone else max(made))

    def _in_the_way(self, lone: Cut, ours: set[Cut], theirs: set[Cut]) -> Cut:
        """The lone cut, unless the other side would get there if it did not stop at a later one."""
        shared, steps = ours & theirs, self.trace.steps
        if shared not in (ours, theirs) or self._steps_behind(lone.step, {lone})[1] <= shared:
            return lone

        def follows(cut: Cut) -> bool:
            before = reachable([cut.step], lambda s: steps[s].parents if s > lone.step else ())
            return lone.step in before

        return max(filter(follows, shared), default=lone)

    def trimmed(self, piece: Piece) -> Piece:
        """Without the reshapes that it starts with, which would tie it to one size."""
        steps, nodes, inputs, cutter = list(piece.steps), list(piece.nodes), [], self.cutter
        for step, value in piece.inputs:
            while (view := self._only_reader(step, steps)) is not None and view != piece.end.step:
                own, before = self.trace.steps[view], self.trace.steps[step].sample
                if not (own.is_view and own.operator in _VIEWS and agree(own.sample, before, 0)):
                    break
                steps.remove(step := view)
            while len(readers := [n for n in nodes if value in cutter.reads([n])]) == 1:
                made = cutter.makes(readers)[0]
                is_inner = made != piece.end.value and made in self.samples
                if not is_inner or cutter.nodes[readers[0]].op_type not in RESHAPES:
                    break
                nodes.remove(readers[0])
                value = made
            inputs.append(Cut(step, value))
        return Piece(piece.end, tuple(inputs), tuple(steps), tuple(nodes))

    def latest_equal(self, cut: Cut) -> Cut:
        """The cut after the operators that follow it, and that do nothing to this input."""
        steps, cutter, own = self.trace.steps, self.cutter, self.trace.steps[cut.step].sample

        def idle_steps(step: int) -> Iterator[int]:
            later = (child for child in self._children.get(step, ()) if not steps[child].is_linear)
            return (child for child in later if agree(steps[child].sample, own))

        def idle_values(name: str) -> Iterator[str]:
            nodes = (node for node in cutter.readers.get(name, ()) if not self.is_linear_node(node))
            return (
                n for n in cutter.makes(nodes) if n in self.samples and agree(self.samples[n], own)
            )

        value = max(reachable([cut.value], idle_values), key=lambda n: cutter.producers.get(n, -1))
        return Cut(max(reachable([cut.step], idle_steps)), value)

    def assumptions(self, piece: Piece) -> list[int]:
        """The further steps by which to see that the piece's own still hold on other inputs.

        They are the conditions of Python's branches, and the numbers that Python took where the
        piece's nodes compute them. Any other number or shape is built into both sides alike.
        """
        found, starts = list[int](), {cut.step for cut in piece.inputs}
        steps, names = self.trace.steps, self.cutter.makes(piece.nodes)
        computed = [self.samples[name] for name in names if name in self.samples]
        for assumed in self._assumed[: bisect.bisect(self._assumed, piece.end.step)]:
            own = steps[assumed].sample
            if own.dtype != "bool" and not any(agree(own, other) for other in computed):
                continue
            before = list(reachable([assumed], lambda s: () if s in starts else steps[s].parents))
            if all(steps[step].parents or step in starts for step in before):
                found += (step for step in before if step not in starts)
        return found

    def is_linear(self, piece: Piece) -> bool:
        """Two sums of products that agree on a random input agree on all."""
        steps = (self.trace.steps[step] for step in piece.steps)
        return all(step.is_linear for step in steps) and all(map(self.is_linear_node, piece.nodes))

    def is_linear_node(self, index: int) -> bool:
        return is_linear_node(self.cutter, index)

    def numbers(self, piece: Piece) -> list[float]:
        """The constants of either side, at which it may well behave otherwise."""
        ours = [number for step in piece.steps for number in self.trace.steps[step].numbers]
        return [*ours, *(number for index in piece.nodes for number in self._numbers_of(index))]

    def kind(self, piece: Piece) -> Hashable:
        """Equal for pieces that do the same, with whatever sizes and weights."""
        steps, nodes = self.trace.steps, self.cutter.nodes
        ours = {s: at for at, s in enumerate([*(cut.step for cut in piece.inputs), *piece.steps])}
        names = [*(cut.value for cut in piece.inputs), *self.cutter.makes(piece.nodes)]
        theirs = {name: at for at, name in enumerate(names)}
        return (
            tuple((steps[s].sample.dtype, len(steps[s].sample.shape)) for s, _ in piece.inputs),
            tuple((steps[s].settings, *map(ours.get, steps[s].parents)) for s in piece.steps),
            tuple(
                (
                    nodes[index].op_type,
                    *map(theirs.get, self.cutter.reads([index])),
                    *map(str, nodes[index].attributes.values()),
                    *self._numbers_of(index, most=1),
                )
                for index in piece.nodes
            ),
        )

    def names(self, piece: Piece) -> tuple[str, Place]:
        """What the piece does, in torch's words or else in the graph's, and where that is."""
        steps = [self.trace.steps[step] for step in piece.steps or [piece.end.step]]
        telling = [step for step in steps if not step.is_linear]
        names = [step.place.function.strip("_") for step in telling if step.parents]
        nodes = (self.cutter.nodes[n] for n in piece.nodes if not self.is_linear_node(n))
        names = list(dict.fromkeys(names or [node.op_type for node in nodes]))
        return ", ".join(names[:3]) + (", ..." if names[3:] else ""), (telling or steps)[0].place

    def _numbers_of(self, index: int, most: int = _FEW) -> Iterator[float]:
        return numbers_of(self.cutter, self.samples, index, most)

    def _steps_behind(
        self, end: int, given_up: Collection[Cut]
    ) -> tuple[tuple[int, ...], set[Cut]]:
        def is_start(step: int) -> bool:
            return step in self._by_step and self._by_step[step] not in given_up

        found = list(reachable([end], lambda s: () if is_start(s) else self.trace.steps[s].parents))
        inner = (step for step in found if not is_start(step))
        return tuple(sorted(inner)), {self._by_step[step] for step in found if is_start(step)}

    def _nodes_behind(
        self, end: str, given_up: Collection[Cut]
    ) -> tuple[tuple[int, ...], set[Cut]]:
        cutter = self.cutter

        def is_start(name: str) -> bool:
            return name in self._by_value and self._by_value[name] not in given_up

        def is_made(name: str) -> bool:
            return name in cutter.producers and cutter.is_data(name) and not is_start(name)

        found = list(
            reachable([end], lambda n: cutter.reads([cutter.producers[n]]) if is_made(n) else ())
        )
        nodes = sorted({cutter.producers[name] for name in found if is_made(name)})
        return tuple(nodes), {self._by_value[name] for name in found if is_start(name)}

    def _only_reader(self, step: int, among: Collection[int]) -> int | None:
        readers = [child for child in self._children.get(step, ()) if child in among]
        return readers[0] if len(readers) == 1 else None

    @cached_property
    def _by_step(self) -> dict[int, Cut]:
        """An input that the graph lacks is a cut too, with no name on that side."""
        lost = {step: Cut(step, "") for step in self.trace.inputs.values()}
        return lost | {cut.step: cut for cut in (*self.cuts, *self.inputs)}

    @cached_property
    def _by_value(self) -> dict[str, Cut]:
        return {cut.value: cut for cut in (*self.cuts, *self.inputs)}

    @cached_property
    def _children(self) -> dict[int, list[int]]:
        children: dict[int, list[int]] = {}
        for number, step in enumerate(self.trace.steps):
            for parent in step.parents:
                children.setdefault(parent, []).append(number)
        return children

    @cached_property
    def _assumed(self) -> list[int]:
        return [number for number, step in enumerate(self.trace.steps) if step.is_assumed]


def is_linear_node(cutter: Cutter, index: int) -> bool:
    node = cutter.nodes[index]
    if node.op_type == "Div":
        return not cutter.is_data(cutter.reads([index])[-1])
    if node.op_type == "Cast":
        return node.attributes["to"].value in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    return node.op_type in _LINEAR


def numbers_of(
    cutter: Cutter, samples: Mapping[str, Sample], index: int, most: int = _FEW
) -> Iterator[float]:
    """A node's attributes, and its constant operands of up to so many elements."""
    node = cutter.nodes[index]
    yield from (a.value for a in node.attributes.values() if a.type is ir.AttributeType.FLOAT)
    for name in cutter.reads([index]) if node.op_type not in MOVES else ():
        if cutter.is_data(name) or cutter.is_size(name):
            continue
        if name in samples and samples[name].size <= most:
            yield from samples[name].values.astype(float).tolist()
        elif (
            (weight := cutter.weight(name)) is not None
            and weight.size <= most
            and weight.dtype != ir.DataType.STRING
        ):
            yield from weight.numpy().astype(float).ravel().tolist()

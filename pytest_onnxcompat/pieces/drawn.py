"""A piece made ready to be compared: its subgraph, its draws, and what the reference gives."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from ..compare.outputs import default_factor, is_float
from ..core.trace import SAMPLE, Array
from ..graph.cutting import Subgraph
from ..graph.model import tensor_info
from .bounds import Range
from .comparing import differing
from .cutting import Piece, Sides
from .draws import DRAWS, draw

Shape = tuple[int, ...]

_SMALL = 2048  # elements of a piece's inputs, from which on it is compared at a smaller size
_MOST_VALUES = 2**17  # of its inputs and its result, which are kept for each draw
_MOST_WORK = 2**20  # elements that its nodes make, and of its weights
_ELEMENTWISE = 512  # elements that such a piece is given, however few the example has
_NUDGE = 3  # times the type's epsilon, by which rounding may have changed an input
_STEADY = 0.2  # the share of the tolerance that a nudge may use up
_ROOM = 30  # times the effect of a nudge, by which another order of adding may differ
_NOT_REPEATABLE = ("Loop", "Bernoulli", "Dropout", "Multinomial", "Random")


@dataclass(frozen=True)
class Drawn:
    """Each array has the draws along its first axis."""

    piece: Piece
    subgraph: Subgraph
    steps: Sequence[int]  # the piece's, and those that show whether its assumptions hold
    inputs: Sequence[Array]  # in the order of the piece's, and in the reference's shapes
    expected: Array
    allowed: Array  # the error of each element. Infinite for those that are not compared
    scale: float  # of its result on the example
    is_elementwise: bool

    @property
    def feeds(self) -> dict[str, Array]:
        feed, cuts = self.subgraph.feed, zip(self.piece.inputs, self.inputs, strict=True)
        return {
            c.value: x.reshape(len(x), *feed[c.value].shape) for c, x in cuts if c.value in feed
        }


@dataclass(frozen=True)
class Drawer:
    sides: Sides
    effort: float
    #: For the model's inputs that take only certain values, as masks do: some legal ones.
    legal: Mapping[int, Sequence[Array]]
    before_nan_tests: frozenset[int]  # the steps from which the model expects NaN

    def drawn(self, piece: Piece, *, is_whole: bool = False) -> Drawn | None:
        """None for a piece that is too large, or that cannot be run by itself.

        With `is_whole`, it has the example's size, and only the example's values.
        """
        trace, nodes = self.sides.trace, self.sides.cutter.nodes
        if any(nodes[index].op_type.startswith(_NOT_REPEATABLE) for index in piece.nodes):
            return None
        work = sum(trace.steps[step].weights for step in piece.steps)
        if work > _MOST_WORK * self.effort or not trace.steps[piece.end.step].sample.size:
            return None
        steps = sorted({*self.sides.assumptions(piece), *piece.steps})
        values = trace.values([cut.step for cut in (*piece.inputs, piece.end)])
        usual, result = [values[cut.step] for cut in piece.inputs], values[piece.end.step]
        for shapes in [None] if is_whole else self._shapes(piece, usual, result):
            inputs = usual if shapes is None else list(map(_fitted, usual, shapes))
            if (first := self._compute(piece, steps, inputs)) is None:
                continue
            if subgraph := self._subgraph(piece, inputs, first, is_resized=shapes is not None):
                stacks = [x[None] for x in inputs] if is_whole else self._draws(piece, inputs)
                is_elementwise = all(trace.steps[step].is_elementwise for step in piece.steps)
                blank = Drawn(
                    piece, subgraph, steps, (), first, first, _scale(result), is_elementwise
                )
                drawn = self.with_inputs(blank, stacks)
                # One that no edge value can be compared on has not been checked.
                return drawn if is_whole or np.isfinite(drawn.allowed[1:]).any() else None
        return None

    def with_inputs(self, drawn: Drawn, stacks: Sequence[Array]) -> Drawn:
        """A draw that the reference rejects is replaced, since it might crash a runtime."""
        stacks, like = [stack.copy() for stack in stacks], drawn.expected
        like = like[0] if drawn.inputs else like
        expected = np.zeros((len(stacks[0]), *like.shape), like.dtype)
        up, down, is_valid = expected.copy(), expected.copy(), np.zeros(len(expected), bool)
        nudged = [[_nudged(x, at, sign) for at, x in enumerate(stacks)] for sign in (1, -1)]
        for number in range(len(expected)):
            found = [self._compute(drawn.piece, drawn.steps, [x[number] for x in stacks], True)]
            for moved in nudged if found[0] is not None else ():
                found.append(self._compute(drawn.piece, drawn.steps, [x[number] for x in moved]))
            if all(each is not None and each.shape == like.shape for each in found):
                (expected[number], up[number], down[number]), is_valid[number] = found, True
        for stack, usual in zip(stacks, drawn.inputs or stacks, strict=True):
            stack[~is_valid] = usual[0]
        has_nan = np.any([(x != x).reshape(len(x), -1).any(1) for x in stacks], 0)
        allowed = _allowed(expected, (up, down), has_nan, drawn)
        allowed[~is_valid] = np.inf
        return replace(drawn, inputs=stacks, expected=expected, allowed=allowed)

    def within(self, drawn: Drawn, ranges: Sequence[Range], *, has_nan: bool) -> Drawn:
        """The same draws, moved into a range for each input."""
        stacks = []
        for stack, (low, high) in zip(drawn.inputs, ranges, strict=True):
            inside = np.where(stack < low, low, np.where(stack > high, high, stack))
            inside = inside if has_nan else np.where(stack != stack, stack[:1], inside)
            is_kept = (stack >= low) & (stack <= high)  # as they are, however large an integer
            stacks.append(np.where(is_kept, stack, inside.astype(stack.dtype)))
        return self.with_inputs(drawn, stacks)

    def is_at_a_jump(self, drawn: Drawn, number: int, actual: Array, wrong: Array) -> bool:
        """Whether the reference gives these wrong results too, a rounding error away."""
        is_near = np.zeros(wrong.shape, bool)
        for signs in ((1, 1), (-1, -1), (1, -1), (-1, 1)):
            inputs = [_shifted(x, number, signs[at % 2]) for at, x in enumerate(drawn.inputs)]
            if (result := self._compute(drawn.piece, drawn.steps, inputs)) is not None:
                is_near |= ~differing(actual, result.reshape(wrong.shape), drawn.allowed[number])
        return bool(is_near[wrong].all())

    def _compute(
        self, piece: Piece, steps: Sequence[int], inputs: Sequence[Array], is_checked: bool = False
    ) -> Array | None:
        given = {c.step: np.array(x) for c, x in zip(piece.inputs, inputs, strict=True)}
        if piece.end.step in given:  # only the graph does something
            return given[piece.end.step]
        return self.sides.trace.compute(steps, given, is_checked=is_checked)

    def _shapes(
        self, piece: Piece, usual: Sequence[Array], result: Array
    ) -> Iterator[list[Shape] | None]:
        """Those to try for the inputs, the cheapest first. None stands for the example's."""
        steps, samples = [self.sides.trace.steps[s] for s in piece.steps], self.sides.samples
        pairs = zip(piece.inputs, usual, strict=True)
        is_alike = all(c.value in samples and samples[c.value].shape == x.shape for c, x in pairs)
        size, is_free = sum(x.size for x in usual), not self.legal.keys() & dict(piece.inputs)
        if is_alike and is_free and all(step.is_elementwise for step in steps):
            yield [(_ELEMENTWISE,)] * len(usual)
        # Weights have their channels along the last axis or the second.
        for kept in (None, -1, 1) if is_alike and size > _SMALL else ():
            yield [_narrowed(x.shape, kept) for x in usual]
        made = (samples.get(name) for name in self.sides.cutter.makes(piece.nodes))
        work = sum(sample.size for sample in made if sample)
        if size + result.size <= _MOST_VALUES * self.effort and work <= _MOST_WORK * self.effort:
            yield None

    def _subgraph(
        self, piece: Piece, inputs: Sequence[Array], result: Array, *, is_resized: bool
    ) -> Subgraph | None:
        cutter, samples = self.sides.cutter, self.sides.samples
        values = {
            cut.value: x if is_resized else x.reshape(samples[cut.value].shape)
            for cut, x in zip(piece.inputs, inputs, strict=True)
            if cut.value in samples
        }
        end = piece.end.value
        if end not in samples or end in values or samples[end].dtype != result.dtype.name:
            return None
        # Sizes are those of the example, and so become constants.
        given = ChainMap(values, self.sides.sizes)
        nodes = cutter.ancestors([end], stop_at=given)
        values |= {name: given[name] for name in cutter.reads(nodes) if name in given}
        values[end] = result if is_resized else np.empty(samples[end].shape, result.dtype)
        subgraph = cutter.cut(nodes, values, outputs=[end], fixed_shapes=True)
        return subgraph if not is_resized or _gives(subgraph, result.shape) else None

    def _draws(self, piece: Piece, usual: Sequence[Array]) -> list[Array]:
        steps = self.sides.trace.steps
        has_nan = not self.before_nan_tests.isdisjoint(piece.steps)
        stacks = draw(usual, self.sides.numbers(piece), has_nan=has_nan)
        read = {piece.end.step, *(parent for step in piece.steps for parent in steps[step].parents)}
        for stack, (step, _) in zip(stacks, piece.inputs, strict=True):
            if step not in read:  # Python has read it, and the steps hold what it was
                stack[:] = stack[0]
            elif legal := self.legal.get(step):
                stack[:] = [_fitted(legal[at % len(legal)], stack.shape[1:]) for at in range(DRAWS)]
        return stacks


def _allowed(expected: Array, nudged: Sequence[Array], has_nan: Array, drawn: Drawn) -> Array:
    """The default tolerance and room for rounding, where the reference gives a steady number.

    At a jump, a nudge to one side changes nothing. So the exact halves of `round` are compared.
    """
    row = 1 if drawn.is_elementwise or expected.ndim < 2 else expected.shape[-1]
    kind = np.promote_types(expected.dtype, np.float32)
    values = expected.reshape(len(expected), -1, row).astype(kind, copy=False)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(values)
        sizes = np.where(is_finite, np.abs(values), 0)
        scales = np.maximum(sizes.mean(-1, keepdims=True) * (row > 1), drawn.scale)
        tolerance = (default_factor(expected) if is_float(expected) else 0) * (sizes + scales)
        moved = np.minimum(*(np.abs(each.reshape(values.shape) - values) for each in nudged))
        # One nudge may leave an element as it is by chance, but hardly a whole row.
        noise = np.fmax.reduce(moved, -1, keepdims=True, initial=0)
        is_steady = ~(moved > _STEADY * tolerance).any(-1, keepdims=True)
    is_number = is_finite | (np.isnan(values) & has_nan[:, None, None])
    allowed = np.where(is_number & is_steady, tolerance + _ROOM * noise, np.inf)
    return allowed.astype(np.float32).reshape(expected.shape)


def _nudged(stack: Array, position: int, sign: int) -> Array:
    if not is_float(stack):
        return stack
    pattern = np.random.default_rng(position).choice([-1, -0.5, 0.5, 1], stack.shape[1:])
    factors = 1 + sign * _NUDGE * np.finfo(stack.dtype).eps * pattern
    return np.asarray(stack * np.asarray(factors, stack.dtype))


def _shifted(stack: Array, number: int, sign: int) -> Array:
    """Unlike a nudge, this moves zeros too."""
    values: Array = stack[number]
    if not is_float(stack):
        return values
    step = _NUDGE * np.finfo(stack.dtype).eps * (np.abs(values) + _scale(stack[0]))
    return np.asarray(values + sign * step, stack.dtype)


def _scale(values: Array) -> float:
    sizes = np.abs(values.ravel()[:: max(1, values.size // (16 * SAMPLE + 7))].astype(float))
    sizes = sizes[sizes < 1e4]  # without a mask's fill
    return float(np.sqrt((sizes**2).mean())) if len(sizes) else 0.0


def _narrowed(shape: Shape, kept: int | None) -> Shape:
    axis = None if kept is None or not shape else kept % len(shape)
    most = [2] * (len(shape) - 2) + [6, 12][-len(shape) :] if kept != -1 else [2] * len(shape)
    return tuple(n if at == axis else min(n, most[at]) for at, n in enumerate(shape))


def _fitted(values: Array, shape: Shape) -> Array:
    if len(shape) == values.ndim and all(map(int.__le__, shape, values.shape)):
        return np.array(values[tuple(map(slice, shape))])
    return np.resize(values.ravel()[: math.prod(shape)], shape)


def _gives(subgraph: Subgraph, shape: Shape) -> bool:
    """Whether nothing in the nodes ties them to the example's size."""
    model = onnx.ModelProto()
    model.CopyFrom(subgraph.model)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    try:
        inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
    except onnx.shape_inference.InferenceError:
        return False
    return tensor_info(inferred.graph.output[0]).shape == shape

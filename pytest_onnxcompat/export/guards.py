"""What torch.export assumed about the dynamic axes. The ONNX file keeps none of it."""

from __future__ import annotations

import bisect
import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..core.recording import Guard
from ..graph.axes import Axis

UNKNOWN = "the limits that the exporter put on sizes were not probed"
_NO_LIMIT = 2**24  # larger limits only reflect what torch's kernels can index
_MOST_GUARDS = 64  # that are looked at for one axis


@dataclass(frozen=True)
class Limits:
    narrowed: tuple[tuple[tuple[str, int], int], ...] = ()  # by input and axis, the largest size
    guards: tuple[Guard, ...] = ()
    unchecked: tuple[str, ...] = ()

    def __add__(self, other: Limits) -> Limits:
        """An axis has one largest size, so a second one becomes a guard."""
        most = dict([*other.narrowed, *self.narrowed])
        more = (Guard(*at, n + 1, f"size <= {n}") for at, n in other.narrowed if n != most[at])
        guards = {guard[:3]: guard for guard in (*more, *other.guards, *self.guards)}
        stars = dict.fromkeys([*self.unchecked, *other.unchecked])
        return Limits(tuple(most.items()), tuple(guards.values()), tuple(stars))


def limits_of(program: Any, inputs: Sequence[str], axes: Sequence[Axis]) -> Limits:
    """`inputs` are the model's names for the program's input tensors, in order."""
    sizes = [pair for pair in _sizes(program, inputs, axes) if isinstance(pair[1], torch.SymInt)]
    narrowed = tuple(_narrowed(program, sizes))
    try:
        return Limits(narrowed, tuple(guard for pair in sizes for guard in _guards(*pair)))
    except (AttributeError, TypeError):  # what `_guards` reads is private to torch
        why = f"torch {torch.__version__} hides them from this pytest-onnxcompat. Upgrade that"
        return Limits(narrowed, unchecked=(f"{UNKNOWN}: {why}",))


def _narrowed(
    program: Any, sizes: Sequence[tuple[Axis, Any]]
) -> Iterator[tuple[tuple[str, int], int]]:
    limits = {str(symbol): limit.upper for symbol, limit in program.range_constraints.items()}
    for axis, size in sizes:
        if (most := float(limits.get(str(size), math.inf))) < _NO_LIMIT:
            yield (axis.input, axis.index), int(most)


def _guards(axis: Axis, size: Any) -> Iterator[Guard]:
    """For each condition on an axis, such as `s % 7 == 0`, a size that breaks it."""
    known, symbol = size.node.shape_env, size.node.expr
    asserted = (each for some in known.deferred_runtime_asserts.values() for each in some)
    conditions = dict.fromkeys(each.expr for each in (*known.guards, *asserted))
    hints = getattr(known, "backed_var_to_val", None) or known.var_to_val
    own = [c for c in conditions if symbol in c.free_symbols <= hints.keys()]
    for condition in own[:_MOST_GUARDS]:
        if breaking := _breaking_size(condition, symbol, dict(hints)):
            text = str(condition).replace(str(symbol), axis.symbol or "size")
            yield Guard(axis.input, axis.index, breaking, text)


def _sizes(program: Any, inputs: Sequence[str], axes: Sequence[Axis]) -> Iterator[tuple[Axis, Any]]:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    given = (values.get(name) for name in program.graph_signature.user_inputs)
    tensors = [value for value in given if isinstance(value, torch.Tensor)]
    by_input = dict(zip(inputs, tensors, strict=False))
    for axis in axes:
        if axis.input in by_input and axis.index < by_input[axis.input].dim():
            yield axis, by_input[axis.input].shape[axis.index]


def _breaking_size(condition: Any, symbol: Any, hints: dict[Any, Any]) -> int | None:
    """The other axes stay as in the example. Sizes near it and near the constants come first."""
    n = int(hints[symbol])
    constants = [abs(int(atom)) for atom in condition.atoms() if atom.is_Number and atom.is_finite]
    if max(constants, default=0) >= 2**31 - 1:
        return None

    def breaks(size: int) -> bool:
        with contextlib.suppress(ArithmeticError, TypeError):  # as for a division by zero
            return not condition.xreplace({**hints, symbol: type(hints[symbol])(size)})
        return False

    multiples = (m for c in constants if c for m in ((n // c + 1) * c, c, c + 1))
    sizes = sorted({2, n - 1, n + 1, n + 2, *multiples, _NO_LIMIT})
    found = next((size for size in sizes if 1 < size <= _NO_LIMIT and breaks(size)), None)
    if found is None or found < n:
        return found
    return n + bisect.bisect(range(n, found), False, key=breaks)  # a nearer one costs less

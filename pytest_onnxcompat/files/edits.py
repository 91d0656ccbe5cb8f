"""What was edited in a file whose nodes are still connected as they were.

Probes are a sample, and miss a class that seldom wins or a unit that seldom fires. The two files
show such an edit anyway. Of graphs that are built otherwise nothing is said, since a weight may
then differ to make up for that, as after a norm is folded into it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ..compare.outputs import is_float
from ..core.recording import Array
from ..graph.model import inlined, read_model
from ..pieces.cutting import MOVES
from .roles import FILL, bodies, place_of
from .trace import ELEMENTWISE

_ROUNDING = 1e-2  # a smaller scaled difference may come from storing a weight in 16 bits
_LEAST_HALF = 2e-7  # converters raise a smaller number to about this, to keep it from being 0
# Their later operands are sizes and axes, which can be written in many ways.
_LAID_OUT = (*MOVES - {"Concat", "Gather"}, "CumSum", "Reduce", "Resize")
_NUMBERS = (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS)
_Pair = tuple[ir.Value | None, ir.Value | None]


class _Rebuilt(Exception):
    """The graphs are not connected alike."""


def edits(old: Path, new: Path, outputs: Sequence[str]) -> list[str]:
    """The operators, weights and attributes that differ, of those behind these outputs."""
    graphs = _loaded(old), _loaded(new)
    ends = [{value.name: value for value in graph.outputs} for graph in graphs]
    pending: list[_Pair] = [(ends[0][name], ends[1][name]) for name in outputs]
    seen, found = set[tuple[ir.Node, ir.Node]](), list[str]()
    try:
        while pending:
            a, b = map(_source, pending.pop())
            before, after = (value.producer() if value else None for value in (a, b))
            if _is_constant(a) and _is_constant(b):
                continue
            if before is None or after is None:
                if before is not after or _position(a) != _position(b):
                    raise _Rebuilt
            elif (before, after) not in seen:
                seen.add((before, after))
                operands = _operands(before, after)
                found += _of_node(before, after, operands)
                pending += operands
    except _Rebuilt:
        return []
    return list(dict.fromkeys(found))


def _loaded(path: Path) -> ir.Graph:
    graph = ir.from_proto(inlined(read_model(path))).graph
    ir.external_data.set_base_dir(graph, path.parent)
    return graph


def _source(value: ir.Value | None) -> ir.Value | None:
    while value and (maker := value.producer()) and _passes_on(maker):
        value = maker.inputs[0]
    return value


def _passes_on(node: ir.Node) -> bool:
    """A conversion to 16 bits puts in casts, and leaves the rest as it was."""
    if node.op_type == "Cast":
        return ir.DataType(node.attributes["to"].as_int()).is_floating_point()
    return node.op_type == "Identity"


def _is_constant(value: ir.Value | None) -> bool:
    return value is not None and ir.convenience.get_const_tensor(value) is not None


def _position(value: ir.Value | None) -> int | None:
    """Among the inputs of its graph or loop."""
    if value is None or value.graph is None or _is_constant(value):
        return None
    return [own for own in value.graph.inputs if not own.is_initializer()].index(value)


def _operands(old: ir.Node, new: ir.Node) -> list[_Pair]:
    if old.op_type != new.op_type and not {old.op_type, new.op_type} <= ELEMENTWISE:
        raise _Rebuilt
    sides = [[*n.inputs, *(end for body in bodies(n) for end in body.outputs)] for n in (old, new)]
    is_slice = old.op_type == "Gather" and all(_is_constant(side[1]) for side in sides)
    if (is_slice and not _are_lists(sides[0][1], sides[1][1])) or old.op_type.startswith(_LAID_OUT):
        sides = [side[:1] for side in sides]
    elif old.op_type == "ConstantOfShape":
        return []
    elif old.op_type != new.op_type and min(map(len, sides)) == 1:  # as Relu in place of Clip
        sides = [[side[0], *(v for v in side[1:] if v and not _is_constant(v))] for side in sides]
    if len(sides[0]) != len(sides[1]):
        raise _Rebuilt
    return list(zip(*sides, strict=True))


def _are_lists(*indices: ir.Value | None) -> bool:
    """Whether they pick several entries, and can be written in only one way."""
    arrays = (_constant(value) for value in indices if value)
    return all(array.size > 1 and array.min() >= 0 for array in arrays)


def _of_node(old: ir.Node, new: ir.Node, operands: Sequence[_Pair]) -> list[str]:
    place, weights = place_of(new), list(_weights(operands))
    if old.op_type != new.op_type:
        if weights:  # as in `x / 2` and `x * 0.5`
            raise _Rebuilt
        return [f"{place}, which was {old.op_type}"]
    found = []
    for name in sorted({*old.attributes, *new.attributes}):
        a, b = _attribute(old, name), _attribute(new, name)
        if a is None or b is None:
            continue  # its default follows from the operands, as a kernel's shape does
        # The others say how the operands are laid out, except those of trees and encoders.
        if a.type in _NUMBERS or old.domain == "ai.onnx.ml":
            if _differ(_array(a.value), _array(b.value)):
                found.append(f"the attribute {name} of {place}")
        elif a.type is not ir.AttributeType.GRAPH and str(a) != str(b):
            weights = []  # they may be transposed to match
    return found + [f"the weight '{name}' of {place}" for name in weights]


def _attribute(node: ir.Node, name: str) -> ir.Attr | None:
    """One exporter spells out a default that another leaves out."""
    if name in node.attributes or not onnx.defs.has(node.op_type, node.domain):
        return node.attributes.get(name)
    declared = onnx.defs.get_schema(node.op_type, node.domain).attributes.get(name)
    if declared is None or not declared.default_value.type:
        return None
    return ir.serde.deserialize_attribute(declared.default_value)


def _weights(operands: Sequence[_Pair]) -> Iterator[str | None]:
    for old, new in (map(_source, pair) for pair in operands):
        if old and new and _is_constant(old) and _is_constant(new):
            a, b = _constant(old), _constant(new)
            if (a.size == b.size or not _may_be_broadcast(a, b)) and _differ(a.ravel(), b.ravel()):
                yield new.name


def _constant(value: ir.Value) -> Array:
    tensor = ir.convenience.get_const_tensor(value)
    assert tensor is not None
    return np.asarray(tensor.numpy())


def _may_be_broadcast(a: Array, b: Array) -> bool:
    return all(
        1 in pair or pair[0] == pair[1] for pair in zip(a.shape[::-1], b.shape[::-1], strict=False)
    )


def _array(value: Any) -> Array:
    return np.ravel(value.numpy() if hasattr(value, "numpy") else value)


def _differ(old: Array, new: Array) -> bool:
    if (is_same := np.array_equal(old, new)) or old.size != new.size:
        return not is_same
    if not (is_float(old) and is_float(new)):
        return True
    with np.errstate(all="ignore"):
        a, b = (np.nan_to_num(x.astype(np.float32), nan=FILL) for x in (old, new))
        is_halved = np.float16 in (old.dtype, new.dtype)
        if a.size == 1 or is_halved:  # any fill hides as well as another
            a, b = a.clip(-FILL), b.clip(-FILL)
        allowed = _ROUNDING * (np.fmin(abs(a), abs(b)) + np.median(abs(a)))
        return bool((abs(a - b) > allowed + _LEAST_HALF * is_halved).any())

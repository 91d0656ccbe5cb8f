"""What each of a graph's inputs is, going by the nodes that it reaches."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..core.recording import Array
from ..graph.cutting import Cutter
from ..pieces.cutting import MOVES
from ..probes.observe.observation import Column, Lookup, Use

# By operator, the positions of its indices, each with that of their table.
_TABLES = {
    **dict.fromkeys(["Gather", "GatherElements", "GatherBlockQuantized"], ((1, 0),)),
    "EmbedLayerNormalization": ((0, 2), (1, 4), (8, 3)),
}
#: By operator, the positions of the operands whose values say how much it makes.
SIZING = {
    **dict.fromkeys(["ConstantOfShape", "Loop"], (0,)),
    **dict.fromkeys(["Expand", "OneHot", "Pad", "Tile", "Upsample"], (1,)),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
}
_KEEPING_SHAPE = ("Cast", "DequantizeLinear", "Identity")
_ORDERING = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# Nobody gives these a mask, unless it is called one.
_ARITHMETIC = re.compile("Abs|Clip|Cos|Div|Exp$|Log|Max$|Min$|Mod|Norm|Pow|Relu|Sig|Sin|Sqrt|Tan")
_LOGIC = ("And", "Not", "Or", "Where")
FILL = 1e4  # a mask is multiplied by at least this before it is added to scores
_FEW = 8  # elements of a constant that counts as numbers


class _Copy(NamedTuple):
    """A value holds this input's elements, plus `shift`."""

    input: str
    shift: int = 0
    column: Column | None = None


class Roles:
    """The sets hold names of inputs."""

    def __init__(self, cutter: Cutter) -> None:
        self.lookups: dict[str, set[Lookup]] = {}
        #: The weights that an input's ids pick rows of, each with what is added to the ids.
        self.tables: dict[str, list[tuple[ir.TensorProtocol, int]]] = {}
        self.uses: dict[str, set[Use]] = {}
        self.sought: dict[str, set[int]] = {}  # as in `ids == image_token`
        self.lengths: set[str] = set()  # compared with positions
        self.sizing: set[str] = set()  # their values decide how large some tensor gets
        names = [info.name for info in cutter.graph.inputs]
        #: By value, the inputs whose elements it is computed from.
        self.sources = defaultdict(frozenset[str], {name: frozenset([name]) for name in names})
        self.copies = defaultdict(set[_Copy], {name: {_Copy(name)} for name in names})
        # The values that are made of one input and plain numbers, as a mask is before its use.
        self._prepared = {name: name for name in names}
        for node in (inner for outer in cutter.nodes for inner in _innermost_first(outer)):
            self._note(node)

    def is_mask(self, name: str) -> bool:
        """Whether zeros and ones are all that it may hold."""
        uses = self.uses.get(name, set())
        is_more = name in self.lookups or Use.DATA in uses or self.sought.get(name, set()) - {0, 1}
        return not is_more and (Use.SWITCH in uses or _is_called_mask(name))

    def _note(self, node: ir.Node) -> None:
        op, reads = node.op_type, names_of(node)
        inner = (value.name or "" for graph in bodies(node) for value in graph.outputs)
        sources = frozenset[str]().union(*(self.sources[name] for name in (*reads, *inner)))
        if not sources or op in ("Shape", "Size"):
            return
        for at in (at for at in SIZING.get(op, ()) if at < len(reads)):
            self.sizing |= self.sources[reads[at]]
        for indices, rows, weight in tables_of(node):
            for copy in self.copies[indices]:
                self.lookups.setdefault(copy.input, set()).add(Lookup(rows, *copy[1:]))
                if weight is not None and weight.shape[0] == rows and not copy.column:
                    self.tables.setdefault(copy.input, []).append((weight, copy.shift))
        self._note_integers(node, reads)
        prepared, copies = self._note_masks(node, reads, sources), self._copies_made(node, reads)
        for name in (value.name for value in node.outputs if value.name):
            self.sources[name], self.copies[name] = sources, copies
            self._prepared |= {name: prepared} if prepared else {}

    def _copies_made(self, node: ir.Node, reads: list[str]) -> set[_Copy]:
        op, first, number = node.op_type, self.copies[reads[0]], _number(node, 1)
        if op == "Gather" and first == {_Copy(reads[0])} and number is not None and not number.ndim:
            rank = len(node.inputs[0].shape or ()) if node.inputs[0] else 0
            if rank > 1 and (axis := node.attributes.get_int("axis", 0) % rank) and number >= 0:
                return {_Copy(reads[0], column=Column(axis, int(number)))}
        if op in ("Add", "Sub") and number is not None and number.size == 1 and not number % 1:
            shift = int(number.item()) * (1 if op == "Add" else -1)
            return {copy._replace(shift=copy.shift + shift) for copy in first}
        if op in ("Concat", "Where"):  # the latter may choose between i and i + n, for negative i
            found = (copy for name in reads[op == "Where" :] for copy in self.copies[name])
            return {copy for copy in found if op == "Concat" or not copy.shift}
        return first if op in MOVES or op == "Cast" else set()

    def _note_integers(self, node: ir.Node, reads: list[str]) -> None:
        op = node.op_type
        for at, copy in ((at, c) for at, name in enumerate(reads) for c in self.copies[name]):
            other = _number(node, 1 - at) if at < 2 else None
            if op == "Equal" and other is not None and other.dtype.kind in "iu":
                self.sought.setdefault(copy.input, set()).update(
                    (other - copy.shift).ravel().tolist()
                )
            is_held_to_positions = op in _ORDERING and other is None
            if is_held_to_positions or (op, at) in (("GRU", 4), ("LSTM", 4), ("RNN", 4)):
                self.lengths.add(copy.input)

    def _note_masks(self, node: ir.Node, reads: list[str], sources: frozenset[str]) -> str | None:
        """Returns the input that the node's result is still only prepared from."""
        op, numbers = node.op_type, [x for at in (0, 1) if (x := _number(node, at)) is not None]
        for at, name in (
            (at, self._prepared[n]) for at, n in enumerate(reads) if n in self._prepared
        ):
            is_made_bool = op == "Cast" and node.attributes["to"].value == ir.DataType.BOOL
            is_tested = op == "Equal" and any(np.isin(x, (0, 1)).all() for x in numbers)
            is_filled = op == "Mul" and any(_is_fill(x, node.inputs[at]) for x in numbers)
            if is_made_bool or is_tested or is_filled or (op in _LOGIC and (op, at) < ("Where", 1)):
                self.uses.setdefault(name, set()).add(Use.SWITCH)
            elif op in MOVES or op == "Cast" or (op in ("Add", "Mul", "Sub") and numbers):
                return name if len(sources) == 1 else None
            elif op in ("Conv", "Gemm", "MatMul") and len(sources) == 1:
                self.uses.setdefault(name, set()).add(Use.DATA)
            elif not _is_called_mask(name):
                # Such as `where(x == 0, default, x)`. A mask is turned before it is filled.
                is_chosen = op == "Where" and self.copies[reads[at]]
                if is_chosen or (_ARITHMETIC.search(op) and not op.startswith("Reduce")):
                    self.uses.setdefault(name, set()).add(Use.DATA)
        return None


def _is_called_mask(name: str) -> bool:
    return bool(re.search("mask(?!ed)", name.lower()))


def _is_fill(factor: Array, value: ir.Value | None) -> bool:
    """As in `mask * -1e9` or `(mask - 1) * 1e9`, and unlike `sound * 32768`."""
    maker = value.producer() if value else None
    terms = [_number(maker, at) for at in (0, 1)] if maker and maker.op_type == "Sub" else []
    is_turned = any(term is not None and (term == 1).all() for term in terms)
    factor = factor.astype(float)
    return bool(((abs(factor) if is_turned else -factor) >= FILL).all())


def names_of(node: ir.Node) -> list[str]:
    return [value.name or "" if value else "" for value in node.inputs]


def place_of(node: ir.Node) -> str:
    return f"{node.op_type} '{node.name or node.outputs[0].name}'"


def tables_of(node: ir.Node) -> list[tuple[str, int, ir.TensorProtocol | None]]:
    """The operands that index a table of a known size, each with that size and the table."""
    found, reads = [], names_of(node)
    axis = node.attributes.get_int("gather_axis") or node.attributes.get_int("axis", 0)
    for indices, at in _TABLES.get(node.op_type, ()):
        table = node.inputs[at] if max(indices, at) < len(reads) and reads[indices] else None
        while table and (maker := table.producer()) and maker.op_type in _KEEPING_SHAPE:
            table = maker.inputs[0]
        weight = ir.convenience.get_const_tensor(table) if table else None
        shape = weight.shape if weight is not None else table and table.shape
        if shape and isinstance(rows := shape[axis], int):
            found.append((reads[indices], rows, weight))
    return found


def _number(node: ir.Node, at: int) -> Array | None:
    value = node.inputs[at] if at < len(node.inputs) else None
    while value and (maker := value.producer()) and maker.op_type in ("Cast", "CastLike"):
        value = maker.inputs[0]
    constant = ir.convenience.get_const_tensor(value) if value else None
    if constant is None or constant.dtype == ir.DataType.STRING or constant.size > _FEW:
        return None
    return constant.numpy()


def bodies(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type is ir.AttributeType.GRAPH]


def _innermost_first(node: ir.Node) -> list[ir.Node]:
    return [*(n for body in bodies(node) for own in body for n in _innermost_first(own)), node]

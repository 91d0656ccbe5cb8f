"""Cutting a runnable piece out of a graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import onnx
from onnx import helper, numpy_helper

from ..core.recording import Array, Arrays, Graph
from .model import node_inputs, read_model
from .nodes import node_table, value_types
from .writing import save_model

T = TypeVar("T")
_INLINE_BYTES = 1 << 30  # protobuf's own limit is 2 GB
_NOT_TENSORS = (
    "SequenceConstruct",
    "SequenceEmpty",
    "SequenceErase",
    "SequenceInsert",
    "SequenceMap",
    "SplitToSequence",
    "Optional",
)


@dataclass(frozen=True)
class Piece:
    nodes: tuple[int, ...]  # positions in the whole graph
    model: onnx.ModelProto
    feed: Arrays
    outputs: tuple[str, ...]
    has_fixed_shapes: bool

    def save(self, path: Path) -> Path:
        save_model(self.model, path, _INLINE_BYTES)
        onnx.load_external_data_for_model(self.model, str(path.parent))  # it may be saved again
        return path


class Cutter:
    def __init__(self, graph: Graph) -> None:
        self.model = model = read_model(graph.path)
        self.types = value_types(model)
        self.table = node_table(model, graph.modules, self.types)
        onnx.load_external_data_for_model(model, str(graph.path.parent))
        self._nodes = list(model.graph.node)
        self._reads = [node_inputs(node) for node in self._nodes]
        self._weights = {weight.name: weight for weight in model.graph.initializer}
        self.producers = {name: i for i, n in enumerate(self._nodes) for name in n.output if name}
        # Runtimes treat constants and sizes differently from data, so a cut must keep them such.
        self._constants = set(self._weights)
        self._sizes: set[str] = set()
        for node, reads in zip(self._nodes, self._reads, strict=True):
            if self._constants.issuperset(reads):
                self._constants.update(node.output)
            elif node.op_type in ("Shape", "Size") or all(
                name in self._sizes or name in self._constants for name in reads
            ):
                self._sizes.update(node.output)

    def ancestors(self, names: Iterable[str], stop_at: Collection[str] = ()) -> list[int]:
        """The nodes that these values need, in the graph's order."""

        def producers(values: Iterable[str]) -> list[int]:
            return [self.producers[v] for v in values if v in self.producers and v not in stop_at]

        return sorted(reachable(producers(names), lambda node: producers(self._reads[node])))

    def weights_of_size(self, size: int) -> Iterator[Array]:
        weights = self._weights.values()
        return (numpy_helper.to_array(w) for w in weights if math.prod(w.dims) == size)

    def is_data(self, name: str) -> bool:
        return name not in self._constants and name not in self._sizes

    def reads(self, nodes: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(name for index in nodes for name in self._reads[index]))

    def tensors_of(self, nodes: Iterable[int]) -> list[str]:
        """What these nodes produce, without sequences and the like."""
        making = (self._nodes[i] for i in nodes if self._nodes[i].op_type not in _NOT_TENSORS)
        names = (name for node in making for name in node.output)
        return [n for n in names if n and (n not in self.types or self.types[n].dtype)]

    def cut(
        self,
        nodes: Sequence[int],
        values: Arrays,
        *,
        outputs: Sequence[str] | None = None,
        fixed_shapes: bool = False,
    ) -> Piece:
        """A piece with these nodes, fed from `values`. Nodes are added for what `values` lacks.

        Only values that no node of the piece reads become outputs, so that fusions still happen.
        """
        given = {name for name in values if fixed_shapes or name not in self._sizes}
        members = sorted({*nodes, *self.ancestors(self.reads(nodes), stop_at=given)})
        reads = self.reads(members)
        made = {name for index in members for name in self._nodes[index].output}
        if outputs is None:
            outputs = [name for name in self.tensors_of(nodes) if name not in reads]
        feed, weights = {}, []
        for name in (name for name in reads if name not in made):
            if name in self._weights:
                weights.append(self._weights[name])
            elif not self.is_data(name):
                weights.append(numpy_helper.from_array(values[name], name))
            else:
                feed[name] = values[name]
        model = onnx.ModelProto(
            ir_version=max(self.model.ir_version, 4),  # before that, weights had to be inputs too
            opset_import=self.model.opset_import,
            functions=self.model.functions,
        )
        graph = model.graph
        graph.name = "piece"
        graph.node.extend(self._nodes[index] for index in members)
        graph.initializer.extend(weights)
        graph.input.extend(self._input(name, array, fixed_shapes) for name, array in feed.items())
        graph.output.extend(value_info(name, values.get(name)) for name in outputs)
        return Piece(tuple(members), model, feed, tuple(outputs), fixed_shapes)

    def _input(self, name: str, array: Array, fixed_shapes: bool) -> onnx.ValueInfoProto:
        declared = self.types[name].shape if name in self.types else None
        if fixed_shapes or declared is None or len(declared) != array.ndim:
            return value_info(name, array, array.shape)
        sizes = zip(declared, array.shape, strict=True)
        return value_info(name, array, [n if isinstance(size, int) else size for size, n in sizes])


def value_info(
    name: str, like: Array | None, shape: Sequence[int | str | None] | None = None
) -> onnx.ValueInfoProto:
    """Declare a value with an array's type and rank. The runtime works out what is not given."""
    if like is None:
        return onnx.ValueInfoProto(name=name)
    kind = helper.np_dtype_to_tensor_dtype(like.dtype)
    return helper.make_tensor_value_info(name, kind, shape or [None] * like.ndim)


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """The starts, their neighbours, the neighbours of those and so on, each of them once."""
    pending, seen = list(starts), set()
    while pending:
        if (item := pending.pop()) not in seen:
            seen.add(item)
            yield item
            pending += neighbours(item)

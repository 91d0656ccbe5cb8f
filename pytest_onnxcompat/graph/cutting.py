"""Cutting runnable subgraphs out of a graph, and joining several into one."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import onnx
import onnx_ir as ir

from ..core.recording import Array, Arrays, Graph
from ..core.result import TensorInfo
from .model import node_inputs, read_model
from .nodes import Node, node_table, value_types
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
class Subgraph:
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
    """Nodes go by their positions, and values by their names. Weights are read when needed."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._proto = read_model(graph.path)
        self._model = ir.from_proto(self._proto)
        ir.external_data.set_base_dir(self._model.graph, graph.path.parent)
        self.nodes = list(self._model.graph)
        self._values = ir.convenience.create_value_mapping(self._model.graph)
        self._reads = [node_inputs(node) for node in self._proto.graph.node]
        self._makes = [[name for name in node.output if name] for node in self._proto.graph.node]
        self.producers = {name: i for i, names in enumerate(self._makes) for name in names}
        # Runtimes treat constants and sizes differently from data, so a cut must keep them such.
        self._constants = set(self._model.graph.initializers)
        self._sizes: set[str] = set()
        for node, reads, makes in zip(self.nodes, self._reads, self._makes, strict=True):
            if self._constants.issuperset(reads):
                self._constants.update(makes)
            elif node.op_type in ("Shape", "Size") or not any(map(self.is_data, reads)):
                self._sizes.update(makes)

    @cached_property
    def types(self) -> dict[str, TensorInfo]:
        return value_types(self._proto)

    @cached_property
    def table(self) -> tuple[Node, ...]:
        return node_table(self._proto, self.graph.modules, self.types)

    @cached_property
    def readers(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for index, names in enumerate(self._reads):
            for name in names:
                found.setdefault(name, []).append(index)
        return found

    def ancestors(self, names: Iterable[str], stop_at: Collection[str] = ()) -> list[int]:
        """The nodes that these values need, in the graph's order."""

        def producers(values: Iterable[str]) -> list[int]:
            return [self.producers[v] for v in values if v in self.producers and v not in stop_at]

        return sorted(reachable(producers(names), lambda node: producers(self._reads[node])))

    def is_data(self, name: str) -> bool:
        return name not in self._constants and name not in self._sizes

    def is_size(self, name: str) -> bool:
        """Whether it depends on the inputs' shapes, and not on their values."""
        return name in self._sizes

    def weight(self, name: str) -> ir.TensorProtocol | None:
        """The value of an initializer or of a Constant node."""
        return ir.convenience.get_const_tensor(self._values[name])

    def reads(self, nodes: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(name for index in nodes for name in self._reads[index]))

    def makes(self, nodes: Iterable[int]) -> list[str]:
        return [name for index in nodes for name in self._makes[index]]

    def tensors_of(self, nodes: Iterable[int]) -> list[str]:
        """What these nodes produce, without sequences and the like."""
        names = self.makes(i for i in nodes if self.nodes[i].op_type not in _NOT_TENSORS)
        return [name for name in names if name not in self.types or self.types[name].dtype]

    def cut(
        self,
        nodes: Sequence[int],
        values: Arrays,
        *,
        outputs: Sequence[str] | None = None,
        fixed_shapes: bool = False,
    ) -> Subgraph:
        """These nodes, fed from `values`. Nodes are added for what `values` lacks.

        Only values that none of the nodes reads become outputs, so that fusions still happen.
        """
        given = {name for name in values if fixed_shapes or name not in self._sizes}
        members = sorted({*nodes, *self.ancestors(self.reads(nodes), stop_at=given)})
        reads, made = self.reads(members), set(self.makes(members))
        if outputs is None:
            outputs = [name for name in self.tensors_of(nodes) if name not in reads]
        weights = self._model.graph.initializers
        outside = [name for name in reads if name not in made and name not in weights]
        graph = ir.GraphView(
            [self._values[name] for name in outside],
            [self._values[name] for name in outputs],
            nodes=[self.nodes[index] for index in members],
            initializers=[weights[name] for name in sorted(weights.keys() & {*reads, *outputs})],
            opset_imports=self._model.opset_imports,
            name="subgraph",
        ).clone()
        for value in (value for node in graph.all_nodes() for value in node.outputs):
            value.shape = None  # it may name a size that the subgraph does not have
        for name, value in zip(outputs, graph.outputs, strict=True):
            if name in values:
                _declare(value, values[name], [None] * values[name].ndim)
        for name, value in zip(outside, list(graph.inputs), strict=True):
            _declare(value, values[name], self._shape(name, values[name], fixed_shapes))
            if not self.is_data(name):
                graph.inputs.remove(value)
                value.const_value = ir.tensor(values[name], name=name)
                graph.register_initializer(value)
        feed = {name: values[name] for name in outside if self.is_data(name)}
        return Subgraph(tuple(members), self._serialized(graph), feed, (*outputs,), fixed_shapes)

    def _shape(self, name: str, array: Array, is_fixed: bool) -> Sequence[int | str | None]:
        declared = None if is_fixed or name not in self.types else self.types[name].shape
        if declared is None or len(declared) != array.ndim:
            return array.shape
        sizes = zip(declared, array.shape, strict=True)
        return [n if isinstance(size, int) else size for size, n in sizes]

    def _serialized(self, graph: ir.Graph) -> onnx.ModelProto:
        # Before version 4, weights had to be inputs too.
        model = ir.Model(graph, ir_version=max(self._model.ir_version, 4))
        proto: onnx.ModelProto = ir.to_proto(ir.external_data.load_to_model(model))
        proto.functions.extend(self._proto.functions)
        return proto


def _declare(value: ir.Value, like: Array, shape: Sequence[int | str | None]) -> None:
    value.type, value.shape = ir.TensorType(ir.DataType.from_numpy(like.dtype)), ir.Shape(shape)


def side_by_side(subgraphs: Mapping[str, Subgraph], path: Path) -> Path:
    """One graph that runs them all. Each has its key put before the names of its values."""
    first = next(iter(subgraphs.values())).model
    whole = onnx.ModelProto(
        ir_version=first.ir_version, opset_import=first.opset_import, functions=first.functions
    )
    for prefix, subgraph in subgraphs.items():
        # onnx's own `add_prefix_graph` misses the outer constants that an If's branches read.
        # It is a copy, since renaming a weight renames its proto.
        graph = ir.serde.deserialize_graph(copy.deepcopy(subgraph.model.graph))
        for name, value in ir.convenience.create_value_mapping(graph).items():
            value.name = prefix + name
        for node in graph.all_nodes():
            node.name = node.name and prefix + node.name
        whole.graph.MergeFrom(ir.to_proto(graph))
    return save_model(whole, path, _INLINE_BYTES)


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """The starts, their neighbours, the neighbours of those and so on, each of them once."""
    pending, seen = list(starts), set()
    while pending:
        if (item := pending.pop()) not in seen:
            seen.add(item)
            yield item
            pending += neighbours(item)

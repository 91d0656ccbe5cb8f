"""The operators of a graph that draw random numbers, and a copy in which they draw fixed ones.

To *pin* noise is to give element i of every draw entry i of one table. Eager torch does the same in
`model/eager/noise.py`, so both sides get the same numbers without our matching draws with nodes.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
import onnx
from onnx import FunctionProto, GraphProto, NodeProto, TensorProto, helper, numpy_helper

from ..core.recording import Array, Graph
from .model import nested, node_inputs, read_graph, read_model
from .writing import copy_weights


class Noise(StrEnum):
    NORMAL = "normal"
    UNIFORM = "uniform"
    GUMBEL = "gumbel"  # added to log-probabilities, whose largest is then a draw from them


_NOISES = {
    **dict.fromkeys(["RandomNormal", "RandomNormalLike"], Noise.NORMAL),
    **dict.fromkeys(["RandomUniform", "RandomUniformLike", "Bernoulli", "Dropout"], Noise.UNIFORM),
    "Multinomial": Noise.GUMBEL,
}
_LENGTH = 4099  # a prime, so that the table does not repeat in step with an axis
PLACES = 32  # of a random operator's input, at each of which `with_many_draws` draws a whole table


@functools.cache
def table(noise: Noise, is_quiet: bool = False) -> Array:
    """Recordings hold results for these very numbers, so they must never change.

    A quiet table has zeros in place of normal noise.
    """
    # The fifth power shuffles. The offset keeps clear of round thresholds, such as a half.
    uniform = np.array([(pow(i + 1234, 5, _LENGTH) + 0.37) / _LENGTH for i in range(_LENGTH)])
    if noise is Noise.NORMAL:
        return np.array([NormalDist().inv_cdf(u) * (not is_quiet) for u in uniform], np.float32)
    return (uniform if noise is Noise.UNIFORM else -np.log(-np.log(uniform))).astype(np.float32)


def noises_behind(graph: Graph) -> dict[str, set[Noise]]:
    """For each output that depends on random numbers, their kinds."""
    return {name: {_NOISES[op] for op in ops} for name, ops in operators_behind(graph).items()}


def operators_behind(graph: Graph) -> dict[str, set[str]]:
    """For each output that depends on random numbers, the operators that draw them."""
    model = read_model(graph.path)
    drawing = _drawing_nodes(model)
    functions = {(function.domain, function.name): function for function in model.functions}

    def drawn_by(node: NodeProto) -> Iterator[str]:
        for inner in (node, *nested(node, NodeProto)):
            if inner.op_type in _NOISES and inner in drawing:
                yield inner.op_type
            if function := functions.get((inner.domain, inner.op_type)):
                yield from (op for each in function.node for op in drawn_by(each))

    behind: dict[str, set[str]] = {}
    for node in model.graph.node if drawing else ():
        ops = set(drawn_by(node)).union(*(behind.get(name, ()) for name in node_inputs(node)))
        behind.update(dict.fromkeys(node.output, ops))
    return {info.name: behind[info.name] for info in graph.outputs if behind.get(info.name)}


def can_be_pinned(graph: Graph, kinds: set[Noise], drawn: set[Noise]) -> bool:
    """`kinds` are those that the graph draws, and `drawn` those that its model does."""
    # Low precision moves the thresholds that uniform noise is held against, so others cross them.
    is_exact = not graph.precision or kinds == {Noise.NORMAL}
    return bool(kinds) and kinds <= drawn and is_exact


def pinned(
    graph: Graph, folder: Path, *, is_quiet: bool = False, mirrored: Collection[Noise] = ()
) -> Graph:
    """A copy of the graph in this folder, with its noise pinned.

    The kinds that are `mirrored` get the opposite numbers, which are just as likely.
    """
    model = read_model(graph.path)
    drawing = _drawing_nodes(model)
    # The innermost first, since putting a node into a list copies its branches.
    scopes: list[Any] = list(nested(model, GraphProto, FunctionProto))
    for scope in reversed(scopes):
        nodes: list[NodeProto] = []
        for node in scope.node:
            if node.op_type in _NOISES and node in drawing:
                numbers = table(noise := _NOISES[node.op_type], is_quiet)
                numbers = (noise is Noise.UNIFORM) - numbers if noise in mirrored else numbers
                nodes += _Pinning(node, graph.opset or 0, numbers).nodes
            else:
                nodes.append(node)
        del scope.node[:]
        scope.node.extend(nodes)
    return _saved(model, graph, folder)


def seeded(graph: Graph, folder: Path) -> Graph:
    """A copy in which each random operator has a seed, so that its draws can be repeated."""
    model = read_model(graph.path)
    drawing = _drawing_nodes(model)
    # Not those in functions, since each call of a function would then draw the same numbers.
    for number, node in enumerate(n for n in nested(model.graph, NodeProto) if n in drawing):
        if all(attribute.name != "seed" for attribute in node.attribute):
            seed = zlib.crc32(str(number).encode()) >> 8  # small enough for a float32
            value = seed if node.op_type == "Dropout" else float(seed)
            node.attribute.append(helper.make_attribute("seed", value))
    return _saved(model, graph, folder)


def with_many_draws(graph: Graph, folder: Path) -> tuple[Graph, list[NodeProto]]:
    """A copy that tests the runtime's generators, on the values that the graph gives them.

    It has two more outputs for each of these nodes: many draws, and what the table makes of them.
    """
    model = read_model(seeded(graph, folder).path)
    drawing = _drawing_nodes(model)
    nodes = [n for n in model.graph.node if n in drawing and n.op_type != "Multinomial"]
    for node in nodes:
        many = _ManyDraws(node, graph.opset or 0)
        model.graph.node.extend(many.nodes)
        for name in many.outputs:
            output = helper.make_tensor_value_info(name, TensorProto.FLOAT, [PLACES, _LENGTH])
            model.graph.output.append(output)
    (path := folder / graph.path.name).write_bytes(model.SerializeToString())
    return read_graph(path), nodes


def _saved(model: onnx.ModelProto, graph: Graph, folder: Path) -> Graph:
    folder.mkdir(exist_ok=True)
    copy_weights(model, graph.path.parent, folder)
    (path := folder / graph.path.name).write_bytes(model.SerializeToString())
    return replace(graph, path=path)


def _drawing_nodes(model: onnx.ModelProto) -> list[NodeProto]:
    nodes = list(nested(model, NodeProto))
    constants = {w.name: w for graph in nested(model, GraphProto) for w in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in nodes if n.op_type == "Constant"}

    def is_off(dropout: NodeProto) -> bool:
        mode = "".join(dropout.input[2:])
        return not mode or (mode in constants and not numpy_helper.to_array(constants[mode]).any())

    drawing = (node for node in nodes if node.op_type in _NOISES and not node.domain)
    return [node for node in drawing if node.op_type != "Dropout" or not is_off(node)]


class _Builder:
    def __init__(self, prefix: str) -> None:
        self.nodes: list[NodeProto] = []
        self._prefix = prefix

    def _float(self, value: Any) -> str:
        return self._add("Cast", value, to=TensorProto.FLOAT)

    def _add(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Returns the name of the result. An input is a name, or an array for a constant."""
        names = [
            x
            if isinstance(x, str)
            else self._add("Constant", value=numpy_helper.from_array(np.asarray(x)))
            for x in inputs
        ]
        result = f"{self._prefix}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [result], result, **attributes))
        return result


class _ManyDraws(_Builder):
    def __init__(self, node: NodeProto, opset: int) -> None:
        super().__init__(f"{node.output[0]}/many")
        given, add = {a.name: helper.get_attribute_value(a) for a in node.attribute}, self._add
        inputs: list[str] = list(node.input)
        if inputs:
            places = add("Mul", np.arange(PLACES)[:, None], add("Size", inputs[0]))
            places = add("Div", places, np.array(PLACES))
            picked = add("Gather", add("Reshape", inputs[0], np.array([-1])), places)
            inputs[0] = add("Expand", picked, np.array([PLACES, _LENGTH]))
        else:
            given["shape"] = [PLACES, _LENGTH]
        is_dropout = node.op_type == "Dropout"  # whose draws are its mask
        own, twin = (
            helper.make_node(
                node.op_type, inputs, [name, f"{name}_mask"][: 1 + is_dropout], **given
            )
            for name in (f"{self._prefix}_own", f"{self._prefix}_twin")
        )
        self.nodes += [own, *_Pinning(twin, opset, table(_NOISES[node.op_type])).nodes]
        self.outputs = [self._float(own.output[-1]), self._float(twin.output[-1])]
        if is_dropout:
            # onnxruntime removes most Dropout nodes whose mask is unused, which keeps everything.
            x, y = self._float(node.input[0]), self._float(node.output[0])
            equal = (self._float(add("Equal", x, other)) for other in (y, np.float32(0)))
            is_idle = add("Sub", *(add("ReduceMin", each, keepdims=0) for each in equal))
            self.outputs[0] = add("Max", self.outputs[0], is_idle)


class _Pinning(_Builder):
    """`nodes` compute what one random node does, from a table of numbers."""

    def __init__(self, node: NodeProto, opset: int, numbers: Array) -> None:
        super().__init__(f"{node.output[0]}/pinned")
        self._node, self._opset, add = node, opset, self._add
        given = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        x = node.input[0] if node.input else add("ConstantOfShape", np.array(given["shape"], int))
        places = add("Range", np.array(0), add("Size", x), np.array(1))
        noise = add("Gather", numbers, add("Mod", places, np.array(_LENGTH)))
        noise = add("Reshape", noise, add("Shape", x), allowzero=1 if opset >= 14 else None)
        if node.op_type == "Dropout":
            results = self._dropout(x, noise)
        elif node.op_type == "Multinomial":
            best = add("ArgMax", add("Add", self._float(x), noise), axis=1)
            draws = add("Tile", best, np.array([1, given.get("sample_size", 1)]))
            results = [self._cast(draws, x, given.get("dtype", TensorProto.INT32))]
        elif node.op_type == "Bernoulli":
            results = [self._cast(add("Less", noise, self._float(x)), x, given.get("dtype"))]
        else:
            start, scale = given.get("mean", 0), given.get("scale", 1)
            if "Uniform" in node.op_type:
                start, scale = given.get("low", 0), given.get("high", 1) - given.get("low", 0)
            noise = add("Add", add("Mul", noise, np.float32(scale)), np.float32(start))
            results = [self._cast(noise, x, given.get("dtype"))]
        for result, name in zip(results, node.output, strict=False):
            if name:
                self.nodes.append(helper.make_node("Identity", [result], [name], f"{name}/pinned"))

    def _dropout(self, x: str, noise: str) -> list[str]:
        add, (_, ratio, is_on) = self._add, self._node.input
        ratio = add("Mul", self._float(ratio or np.float32(0.5)), self._float(is_on))
        kept = add("Sub", np.float32(1), ratio)
        mask = add("Less", noise, kept)
        return [add("Mul", x, self._cast(add("Div", self._float(mask), kept), x)), mask]

    def _cast(self, value: str, like: str, dtype: int | None = None) -> str:
        if dtype or self._opset < 15:  # which has no CastLike, so the usual type has to do
            return self._add("Cast", value, to=dtype or TensorProto.FLOAT)
        return self._add("CastLike", value, like)

"""A graph's run as a trace, so that another graph can be cut against it as against eager torch."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Collection, Hashable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..backends.isolation.worker import Worker
from ..compare.outputs import is_float
from ..core.recording import Array, Arrays
from ..core.result import BackendUnavailable, StageError
from ..core.trace import INPUT, Place, Sample, Step
from ..graph.cutting import Cutter, reachable
from ..pieces.cutting import MOVES, is_linear_node, numbers_of
from ..pieces.witness import whole_values
from .engines import Engines
from .roles import SIZING, names_of

ELEMENTWISE = frozenset(
    {"Abs", "Add", "And", "Cast", "Ceil", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp"}
    | {"Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "IsInf", "IsNaN"}
    | {"LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Min", "Mish", "Mod", "Mul", "Neg", "Not"}
    | {"Or", "Pow", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus"}
    | {"Softsign", "Sqrt", "Sub", "Tan", "Tanh", "Where", "Xor"}
)
# By operator, the operands that it trusts. Other values may exhaust memory, or write twice.
_TRUSTED = {**SIZING, **dict.fromkeys(["Scatter", "ScatterElements", "ScatterND"], (1,))}


class GraphTrace:
    """A step is a value that depends on the inputs' values. Its operator is its node's."""

    def __init__(self, cutter: Cutter, worker: Worker, engines: Engines, feed: Arrays) -> None:
        """Raises StageError or BackendUnavailable."""
        self._cutter, self._worker, self._engines = cutter, worker, engines
        self._values = whole_values(worker, cutter, feed)
        self._samples = {name: Sample.of(array) for name, array in self._values.items()}
        self._names = [name for name in self._values if cutter.is_data(name)]
        self._names.sort(key=lambda name: cutter.producers.get(name, -1))
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._fixed = {name: x for name, x in self._values.items() if cutter.is_size(name)}
        self._subgraphs: dict[Hashable, tuple[Path, Sequence[str]] | None] = {}
        self.steps = list(map(self._step, self._names))
        self.inputs, self.outputs = (
            {info.name: self._numbers[info.name] for info in side if info.name in self._numbers}
            for side in (cutter.graph.inputs, cutter.graph.outputs)
        )

    def needed(self, steps: Collection[int], given: Collection[int]) -> list[int]:
        found = reachable(steps, lambda step: () if step in given else self.steps[step].parents)
        return sorted(step for step in found if step not in given)

    def values(self, steps: Collection[int]) -> dict[int, Array]:
        return {step: self._values[self._names[step]] for step in steps}

    def constants(self, step: int) -> list[Array]:
        cutter, node = self._cutter, self._cutter.producers.get(self._names[step])
        names = (n for n in cutter.reads([] if node is None else [node]) if not cutter.is_data(n))
        weights = ((name, cutter.weight(name)) for name in names)
        found = (self._values.get(name) if w is None else w.numpy() for name, w in weights)
        return [array for array in found if array is not None]

    def compute(
        self, steps: Sequence[int], given: Mapping[int, Array], *, is_checked: bool = False
    ) -> Array | None:
        feed, end = {self._names[step]: x for step, x in given.items()}, self._names[steps[-1]]
        key = (end, *((name, array.shape) for name, array in feed.items()))
        if key not in self._subgraphs:
            self._subgraphs[key] = self._cut(end, feed)
        if (subgraph := self._subgraphs[key]) is None or not self._is_defined(steps, feed):
            return None
        with contextlib.suppress(StageError, BackendUnavailable):
            path, reads = subgraph
            return self._engines.run(self._worker, path, {name: feed[name] for name in reads})[0]
        return None

    def _cut(self, end: str, feed: Arrays) -> tuple[Path, Sequence[str]] | None:
        """The sizes are those of the traced run, as in a trace of eager torch."""
        cutter, known = self._cutter, {**self._fixed, **feed}
        nodes = cutter.ancestors([end], stop_at=known)
        known = {**{i.name: self._values[i.name] for i in cutter.graph.inputs}, **known}
        subgraph = cutter.cut(nodes, known, outputs=[end], fixed_shapes=True)
        if not subgraph.feed.keys() <= feed.keys():
            return None
        output = subgraph.model.graph.output[0]
        output.ClearField("type")  # since its inputs may have other sizes here
        path = subgraph.save(Path(tempfile.mkdtemp(dir=cutter.graph.path.parent), "steps.onnx"))
        with contextlib.suppress(StageError, BackendUnavailable):
            self._engines.load(self._worker, path)
            return path, list(subgraph.feed)
        return None

    def _is_defined(self, steps: Sequence[int], feed: Arrays) -> bool:
        """Whether ONNX says what these steps give for such values."""
        cutter = self._cutter
        for node in (cutter.nodes[cutter.producers[self._names[step]]] for step in steps):
            reads = names_of(node)
            trusted = [n for at, n in enumerate(reads) if at in _TRUSTED.get(node.op_type, ())]
            before = {*trusted, *cutter.reads(cutter.ancestors(trusted, stop_at=feed))}
            if any(not np.array_equal(feed[n], self._values[n]) for n in feed.keys() & before):
                return False
            result, first = self._samples.get(node.outputs[0].name or ""), feed.get(reads[0])
            if not result or "int" not in result.dtype:
                continue
            if node.op_type in ("Div", "Mod") and reads[1] in feed and not feed[reads[1]].all():
                return False
            if node.op_type == "Cast" and first is not None and is_float(first):
                limits = np.iinfo(result.dtype)
                if not ((first > limits.min - 1.0) & (first < limits.max + 1.0)).all():
                    return False
        return True

    def _step(self, name: str) -> Step:
        cutter, sample = self._cutter, self._samples[name]
        if (index := cutter.producers.get(name)) is None:
            return Step(INPUT, (), sample)
        node, op = cutter.table[index], cutter.nodes[index].op_type
        reads = cutter.reads([index])
        data = list(filter(cutter.is_data, reads))
        weights = (cutter.weight(n) for n in reads if n not in data)
        settings = tuple((key, str(value)) for key, value in sorted(node.attributes.items()))
        return Step(
            op,
            tuple(dict.fromkeys(self._parents(index))),
            sample,
            Place(node.module or "", node.module_class, node.source, op),
            tuple(numbers_of(cutter, self._samples, index)),
            sum(weight.size for weight in weights if weight is not None),
            (settings, op, *numbers_of(cutter, self._samples, index, most=1)),
            is_view=op in MOVES and len(data) == 1 and reads[0] in data,
            is_linear=is_linear_node(cutter, index),
            is_elementwise=op in ELEMENTWISE,
        )

    def _parents(self, node: int) -> list[int]:
        """Through sequences, which are no steps."""
        cutter, found = self._cutter, list[int]()
        for name in filter(cutter.is_data, cutter.reads([node])):
            if name in self._numbers:
                found.append(self._numbers[name])
            elif name in cutter.producers:
                found += self._parents(cutter.producers[name])
        return found

"""The overflow audit: whether float16 can hold a graph's values, whichever backend runs it.

It is needed because onnxruntime's CPU provider computes in float32, and so hides an overflow.
"""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from ..compare.fills import FILL_BY_SIZE
from ..compare.outputs import compare_outputs
from ..core.recording import Array, Arrays, Case, Recording
from ..core.result import Cause, Fault, Stage, Symptom
from ..core.text import plural
from ..graph.model import inlined, node_inputs, read_model, subgraphs
from ..graph.nodes import Node, node_table, value_types
from .in_float32 import OVERFLOW, Float32Runner, constants_of, float32_runner, to_float32
from .inner_values import add_inner_values

_LARGEST = 65504.0
_SMALLEST = 2.0**-24
_CUT_TO = (_LARGEST, 1e4)  # what onnxruntime's converter and onnxconverter-common clip to
# Operators whose result still holds a mask's fill, if one of their inputs does.
_CARRIERS = frozenset(
    {"Add", "Sub", "Mul", "Neg", "Where", "Min", "Max", "Clip", "Cast", "CastLike", "Identity"}
    | {"Expand", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Tile", "Trilu"}
    | {"Slice", "Concat", "Pad", "Gather", "ScatterND"}
)
_MOST_SUSPECTS = 8  # up to this many clipped constants are also tried one by one


@dataclass(frozen=True)
class Audit:
    fault: Fault | None = None
    headroom: float | None = None
    keep: tuple[str, ...] = ()  # the nodes that make or read what float16 cannot hold
    unchecked: tuple[str, ...] = ()


def audit(recording: Recording) -> Audit:
    """This loads the graph in onnxruntime, and so belongs in a worker process."""
    with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
        return _Auditor(recording, Path(folder)).run()


@dataclass(frozen=True)
class _Overflow:
    value: str  # the name of a value that float16 cannot hold
    problem: str  # follows the name of the node that makes or reads it: "makes 1e+06, ..."
    case: Case | None = None


class _Auditor:
    def __init__(self, recording: Recording, folder: Path) -> None:
        self._recording = recording
        self._model = inlined(read_model(recording.graph.path))
        self._types = value_types(self._model)
        self._table = node_table(self._model, recording.graph.modules, self._types)
        onnx.load_external_data_for_model(self._model, str(recording.graph.path.parent))
        self._graph = self._model.graph
        self._halves = {name for name, info in self._types.items() if info.dtype == "float16"}
        # Only the few constants at the ends of float16's range are held on to.
        self._extreme: dict[str, Array] = {}
        self._largest_weight = 0.0
        for name, tensor in constants_of(self._graph):
            if tensor.data_type in (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT):
                values = numpy_helper.to_array(tensor).astype(np.float32)
                size = _size(values)
                if size >= FILL_BY_SIZE or 0 < size <= 2 * _SMALLEST:
                    self._extreme[name] = values
                if name in self._halves and not _is_mask(values):
                    self._largest_weight = max(self._largest_weight, size)
        to_float32(self._graph)
        self._inner = add_inner_values(self._graph, self._halves)
        self._runner = partial(float32_runner, self._model, folder)

    def run(self) -> Audit:
        made = [n for node in self._graph.node for n in node.output if n in self._halves]
        constants = {name for name, _ in constants_of(self._graph)}
        watched = [name for name in made if name not in constants]
        self._exact = self._runner([*watched, *self._inner])
        found, largest = self._watch()
        inner = [self._inner_star(found.pop(name)) for name in self._inner if name in found]
        overflows = list(self._cut_constants())
        computed = [overflow for name, overflow in found.items() if name not in self._masked]
        if any(map(self._recording.graph.input, found)) or (overflows and computed):
            overflows += found.values()
        elif found and not overflows:
            # An infinity need not change an output: a mask's does not, nor one that a tanh reads.
            case = self._first_change(self._runner(overflowing=found))
            overflows = [o if computed else replace(o, case=case) for o in found.values() if case]
        unchecked = [
            f"the float16 values inside {node.op_type} '{node.name}' were not audited for overflow"
            for node in self._graph.node
            if any(subgraphs(node)) and self._halves & {*node_inputs(node), *node.output}
        ]
        if not overflows:
            largest = max(largest, self._largest_weight)
            headroom = _LARGEST / largest if largest else None
            hidden = map(self._hidden_star, computed[:1])
            return Audit(None, headroom, (), (*unchecked[:1], *inner[:1], *hidden))
        values = {overflow.value for overflow in overflows}
        around = (node for node in self._graph.node if values & {*node.input, *node.output})
        keep = tuple(node.name for node in around if node.op_type != "Constant" and node.name)
        return Audit(self._fault(overflows), keep=keep)

    def _watch(self) -> tuple[dict[str, _Overflow], float]:
        """The values that overflow, and the largest magnitude that is not a mask's fill."""
        found: dict[str, _Overflow] = {}
        largest = 0.0
        for case in self._recording.cases:
            feed = self._feed(case)
            given = {n: (-_size(x), _size(x)) for n, x in feed.items() if n in self._halves}
            for name, ends in {**given, **self._exact(feed)[1]}.items():
                sizes = [abs(end) for end in ends if np.isfinite(end)]
                if max(sizes, default=0) >= OVERFLOW and name not in found:
                    value = max(ends, key=abs) if name not in given else ends[1]
                    verb = "is given" if name in given else "makes"
                    problem = f"{verb} {value:.6g}, beyond its 65504 (the largest float16)"
                    found[name] = _Overflow(name, problem, case)
                least_fill = FILL_BY_SIZE if name in self._masked else np.inf
                if name not in self._inner:
                    largest = max([largest, *(size for size in sizes if size < least_fill)])
        return found, largest

    def _hidden_star(self, overflow: _Overflow) -> str:
        node = self._first_node(overflow.value)
        return (
            f"{node.op_type} '{node.name}' {overflow.problem}, but its infinity changed no output "
            "on these inputs. To be safe, keep that node in float32"
        )

    def _inner_star(self, overflow: _Overflow) -> str:
        node = self._inner[overflow.value]
        return (
            f"a sum or a square inside {node.op_type} '{node.name}' {overflow.problem}, so it "
            "overflows unless the runtime's kernel works in float32. To be safe, keep that node "
            "in float32"
        )

    @cached_property
    def _masked(self) -> set[str]:
        """The values that may hold a mask's fill."""
        masked = {n for n, x in self._extreme.items() if _is_mask(x)}
        example = self._feed(self._recording.cases[0])
        masked |= {n for n, x in example.items() if x.dtype.kind == "f" and _is_mask(x)}
        for node in self._graph.node:
            if node.op_type in _CARRIERS and masked.intersection(node.input):
                masked.update(node.output)
        return masked

    def _cut_constants(self) -> Iterator[_Overflow]:
        """The constants that a converter clipped to float16's range, where that does harm."""
        originals, suspects = self._originals(), {}
        for name, values in self._extreme.items():
            size, original = _size(values), originals.get(name)
            if name not in self._halves:
                continue
            if original is not None and original.shape == values.shape:
                if not np.isclose(_size(original), size, rtol=2e-3, atol=0):
                    problem = (
                        f"reads '{name}', which was cut from {_size(original):.6g} to {size:.6g}"
                    )
                    if size >= FILL_BY_SIZE and not _has_one_value(original):
                        yield _Overflow(name, problem)
                    else:
                        suspects[name] = original, problem
            elif size >= _LARGEST and not _has_one_value(values):
                yield _Overflow(name, f"reads '{name}', a weight that reaches {size:.6g}")
            elif size in _CUT_TO or size <= 2 * _SMALLEST:
                problem = f"reads '{name}', which is {size:.6g}: a converter seems to have cut it"
                suspects[name] = np.where(np.abs(values) == size, values * 4, values), problem
        yield from self._harmful(suspects, known=originals)

    def _harmful(
        self, suspects: Mapping[str, tuple[Array, str]], known: Collection[str]
    ) -> Iterator[_Overflow]:
        """Restore the suspects, and keep those that change an output. A clipped fill does not."""
        cases = self._recording.cases
        # Without the float32 graph, only eager torch can tell that a constant was ever another.
        if not suspects.keys() <= set(known) and not any(map(self._is_wrong, cases)):
            suspects = {name: suspect for name, suspect in suspects.items() if name in known}
        values = {name: value for name, (value, _) in suspects.items()}
        if not values or not (first := self._first_change(self._runner(constants=values))):
            return
        names = list(values)
        if 1 < len(names) <= _MOST_SUSPECTS:
            alone = {n: self._runner(constants={n: values[n]}) for n in names}
            names = [name for name in names if self._first_change(alone[name], [first])] or names
        yield from (_Overflow(name, suspects[name][1], first) for name in names)

    def _originals(self) -> dict[str, Array]:
        source = self._recording.untransformed
        if source is None or not self._extreme:
            return {}
        tensors = constants_of(read_model(source.graph.path).graph)
        return {
            name: numpy_helper.to_array(tensor, str(source.graph.path.parent)).astype(np.float32)
            for name, tensor in tensors
            if name in self._extreme and tensor.data_type == onnx.TensorProto.FLOAT
        }

    def _first_change(self, other: Float32Runner, cases: Sequence[Case] = ()) -> Case | None:
        for case in cases or self._recording.cases:
            feed = self._feed(case)
            if self._differ(other(feed)[0], self._exact(feed)[0], case):
                return case
        return None

    def _is_wrong(self, case: Case) -> bool:
        actual, expected = self._exact(self._feed(case))[0], self._recording.expected(case)
        wide = {name: array.astype(actual[name].dtype) for name, array in expected.items()}
        return self._differ({name: actual[name] for name in wide}, wide, case)

    def _differ(self, some: Arrays, others: Arrays, case: Case) -> bool:
        some = dict(some)
        for ours, where in case.undecided.items():
            name = self._recording.outputs.get(ours)
            if name in some and some[name].shape == others[name].shape == case.compared[ours].shape:
                some[name] = np.where(where, others[name], some[name])
        return bool(compare_outputs(some, others, types=dict.fromkeys(others, "float16")).faults)

    def _feed(self, case: Case) -> Arrays:
        """The inputs as torch got them, since a cast to float16 would hide their own overflow."""
        feed = self._recording.feed(case)
        uncast = replace(self._recording, casts=False).feed(case)
        return {
            n: uncast[n].astype(np.float32) if n in self._halves else x for n, x in feed.items()
        }

    def _fault(self, overflows: Sequence[_Overflow]) -> Fault:
        places = [(self._first_node(overflow.value), overflow) for overflow in overflows]
        node, first = min(places, key=lambda place: self._table.index(place[0]))
        message = f"float16 overflow: {node.op_type} '{node.name}' {first.problem}"
        where = [node.module and f"in module {node.module}", node.source and f"at {node.source}"]
        message += f"\n{', '.join(filter(None, where))}" if any(where) else ""
        message += f"\non {self._recording.describe(first.case)}" if first.case else ""
        if more := len(overflows) - 1:
            message += f"\nfloat16 cannot hold {plural(more, 'more value')} after it"
        stage = Stage.TRANSFORM if self._recording.transform else Stage.VALIDATE
        hint = "keep those nodes in float32, or scale the values down. A GPU would overflow there"
        fault = Fault(
            stage, Cause.ERROR, message, operator=node.op_type, about="overflow", hint=hint
        )
        return replace(fault, node=node.name, source=node.source, symptom=Symptom.OVERFLOW)

    def _first_node(self, value: str) -> Node:
        """The first node that makes or reads a value, preferably not a cast that was added."""
        nodes = [n for n in self._table if value in {v.name for v in (*n.inputs, *n.outputs)}]
        makers = [node for node in nodes if node.op_type not in ("Cast", "Constant")]
        return (makers or nodes or self._table)[0]


def _size(values: Array) -> float:
    return float(np.nanmax(np.abs(values), initial=0))


def _is_mask(values: Array) -> bool:
    return _size(values) >= FILL_BY_SIZE and _has_one_value(values)


def _has_one_value(values: Array) -> bool:
    """Whether it holds just one number, apart from zeros and ones."""
    return len(np.unique(values[(values != 0) & (values != 1)])) <= 1

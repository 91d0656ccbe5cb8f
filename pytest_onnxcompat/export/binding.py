"""Which of a graph's inputs and outputs are which of the model's."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ..compare import Array
from ..graph.model import Graph, invalid
from ..result import Fault, StageError, TensorInfo
from ..text import plural
from .arrays import to_array
from .call import Tensors


@dataclass(frozen=True)
class Binding:
    """A graph, with the graph's name for each of the model's inputs and outputs that it has."""

    graph: Graph
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    notes: tuple[str, ...] = ()

    def input_info(self, name: str) -> TensorInfo | None:
        return self.graph.input(self.inputs.get(name))

    def feed(self, tensors: Tensors) -> dict[str, Array]:
        return {theirs: to_array(tensors[ours]) for ours, theirs in self.inputs.items()}

    def named(self, outputs: Sequence[Array]) -> dict[str, Array]:
        """A backend's outputs under the model's names."""
        names = [info.name for info in self.graph.outputs]
        by_name = dict(zip(names, outputs, strict=True))
        return {ours: by_name[theirs] for ours, theirs in self.outputs.items()}


def bind_export(graph: Graph, inputs: Mapping[str, str], outputs: Sequence[str]) -> Binding:
    """For a graph that we exported, asking for these input names. It may have dropped some."""
    present = [info.name for info in graph.inputs]
    kept = {ours: theirs for ours, theirs in inputs.items() if theirs in present}
    if len(kept) != len(present):
        raise StageError(_ambiguous("inputs", list(inputs), graph.inputs))
    if len(outputs) != len(graph.outputs):
        raise StageError(_ambiguous("outputs", outputs, graph.outputs))
    by_position = {ours: info.name for ours, info in zip(outputs, graph.outputs, strict=True)}
    return Binding(graph, kept, by_position)


def bind_foreign(
    graph: Graph, inputs: Sequence[str], outputs: Sequence[str], invented: Collection[str]
) -> Binding:
    """For a graph from the user's own pipeline: by name, then by position.

    Names that we `invented` from positions do not count: a graph's `output_1` may be its first.
    """
    bound_inputs = _match("inputs", inputs, graph.inputs, invented)
    if len(bound_inputs) < len(graph.inputs):
        raise StageError(_ambiguous("inputs", inputs, graph.inputs))
    bound_outputs = _match("outputs", outputs, graph.outputs, invented)
    notes = [
        f"the graph's output '{info.name}' is not one of the model's, and was not compared"
        for info in graph.outputs
        if info.name not in bound_outputs.values()
    ]
    return Binding(graph, bound_inputs, bound_outputs, tuple(notes))


def _match(
    side: str, ours: Sequence[str], theirs: Sequence[TensorInfo], invented: Collection[str]
) -> dict[str, str]:
    names = [info.name for info in theirs]
    trusted = set(ours) <= set(names)
    matched = {n: n for n in ours if n in names and (trusted or n not in invented)}
    our_rest = [name for name in ours if name not in matched]
    their_rest = [name for name in names if name not in matched]
    if our_rest and their_rest and len(our_rest) != len(their_rest):
        raise StageError(_ambiguous(side, ours, theirs))
    matched.update(zip(our_rest, their_rest, strict=False))
    return {name: matched[name] for name in ours if name in matched}


def _ambiguous(side: str, ours: Sequence[str], theirs: Sequence[TensorInfo]) -> Fault:
    noun = side.removesuffix("s")
    return invalid(
        f"the graph's {side} cannot be matched with the model's, by name or by position\n"
        f"the model has {plural(len(ours), noun)}: {', '.join(ours)}\n"
        f"the graph has {plural(len(theirs), noun)}: "
        + ", ".join(f"{info.name} {info}" for info in theirs),
        f"give the graph's {side} the model's names, or wrap the model so that it has the graph's",
    )

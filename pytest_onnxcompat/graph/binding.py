"""Which of a graph's inputs and outputs are which of the model's."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ..core.recording import Case, Graph, Recording
from ..core.result import Fault, StageError, TensorInfo
from ..core.text import plural, some_of
from .model import invalid

_CACHE_NAME = re.compile(r"(?:past|present|cache)\D*(\d+)\D*?(key|value)s?$")


def bind_export(graph: Graph, cases: tuple[Case, ...], requested: Sequence[str]) -> Recording:
    """For a graph that we exported with the `requested` input names. Some may be dropped."""
    inputs, outputs = list(cases[0].inputs), list(cases[0].outputs)
    kept = {ours: name for ours, name in zip(inputs, requested, strict=True) if graph.input(name)}
    if len(kept) != len(graph.inputs):
        raise StageError(_ambiguous("inputs", inputs, graph.inputs))
    if len(outputs) != len(graph.outputs):
        raise StageError(_ambiguous("outputs", outputs, graph.outputs))
    by_position = {ours: info.name for ours, info in zip(outputs, graph.outputs, strict=True)}
    return Recording(graph, kept, by_position, cases)


def bind_foreign(
    graph: Graph,
    cases: tuple[Case, ...],
    invented: Collection[str],
    spellings: Mapping[str, Sequence[str]],
) -> Recording:
    """For a graph from the user's own pipeline: by name, then by position.

    Names that we `invented` from positions do not count: a graph's `output_1` may be its first.
    """
    inputs = _match("inputs", list(cases[0].inputs), graph.inputs, invented, spellings)
    if len(inputs) < len(graph.inputs):
        raise StageError(_ambiguous("inputs", list(cases[0].inputs), graph.inputs))
    outputs = _match("outputs", list(cases[0].outputs), graph.outputs, invented)
    unchecked = [
        f"the graph's output '{info.name}' is not one of the model's, and was not compared"
        for info in graph.outputs
        if info.name not in outputs.values()
    ]
    return Recording(graph, inputs, outputs, cases, unchecked=tuple(unchecked), casts=True)


def bind_transformed(source: Recording, graph: Graph) -> Recording:
    """Carry a recording over to the graph that a transform made, which must keep its outputs."""
    inputs = _match("inputs", list(source.inputs.values()), graph.inputs, ())
    outputs = _match("outputs", [info.name for info in source.graph.outputs], graph.outputs, ())
    if len(inputs) < len(graph.inputs):
        raise StageError(_ambiguous("inputs", list(source.inputs.values()), graph.inputs))
    if lost := [name for name in source.outputs.values() if name not in outputs]:
        raise StageError(invalid(f"the graph no longer has its output {some_of(lost)}"))
    return replace(
        source,
        graph=graph,
        inputs={ours: inputs[name] for ours, name in source.inputs.items() if name in inputs},
        outputs={ours: outputs[name] for ours, name in source.outputs.items()},
        casts=True,
    )


def cache_slot(name: str) -> tuple[int, bool, str] | None:
    """Read a name such as "present.3.encoder.key": (layer, is cross-attention, "key")."""
    found = _CACHE_NAME.search(name)
    return (int(found[1]), "cross" in name or "encoder" in name, found[2]) if found else None


def _match(
    side: str,
    ours: Sequence[str],
    theirs: Sequence[TensorInfo],
    invented: Collection[str],
    spellings: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, str]:
    names = [info.name for info in theirs]
    trusted = set(ours) <= set(names)
    matched = {n: n for n in ours if n in names and (trusted or n not in invented)}
    slots = {cache_slot(name): name for name in names if cache_slot(name) and name not in matched}
    for name in (name for name in ours if name not in matched):
        alike = [slots.get(cache_slot(name)), *(spellings or {}).get(name, ())]
        if found := next((n for n in alike if n in names and n not in matched.values()), None):
            matched[name] = found
    our_rest = [name for name in ours if name not in matched]
    their_rest = [name for name in names if name not in matched.values()]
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

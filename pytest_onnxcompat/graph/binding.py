"""Which of a graph's inputs and outputs are which of the model's."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ..core.recording import Case, Graph, Recording, is_cast
from ..core.result import Fault, StageError, Symptom, TensorInfo
from ..core.text import excerpt, plural, some_of
from .model import invalid
from .validate import fits

_CACHE_NAME = re.compile(r"(?:past|present|cache)\D*(\d+)\D*?(key|value)s?$")
# Inputs that exporters of language models add, and that stand for none of the model's tensors.
BRANCH, POSITIONS = "use_cache_branch", "cache_position"
KEPT_LOGITS = ("num_logits_to_keep", "logits_to_keep")
CONTROLS = (BRANCH, POSITIONS, *KEPT_LOGITS)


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
    not_given: Collection[str] = (),
    are_outputs_picked: bool = False,
) -> Recording:
    """For a graph from the user's own pipeline: by name, then by position.

    Names that we `invented` from positions do not count: a graph's `output_1` may be its first.
    `not_given` are the model's parameters for which the example has no tensor.
    """
    example, names = cases[0], [info.name for info in graph.outputs]
    inputs = _by_name(list(example.inputs), graph.inputs, invented, spellings)
    # A graph that uses the model's names means something else by a name that is left over.
    reserved = [*CONTROLS, *(not_given if inputs else ())]
    if lacking := [i for i in graph.inputs if i.name in reserved and i.name not in inputs.values()]:
        raise StageError(_not_given(lacking, list(example.inputs)))
    inputs = _by_position("inputs", list(example.inputs), graph.inputs, inputs)
    if len(inputs) < len(graph.inputs):
        raise StageError(_ambiguous("inputs", list(example.inputs), graph.inputs, inputs))
    outputs = _by_name(list(example.outputs), graph.outputs, invented)
    if are_outputs_picked and len(names) == len(example.outputs):  # so their order is known
        outputs = {ours: theirs for ours, theirs in outputs.items() if ours not in invented}
    try:
        outputs = _by_position("outputs", list(example.outputs), graph.outputs, outputs)
    except StageError as error:
        hint = _outputs_hint(graph, example, outputs) or error.faults[0].hint
        raise StageError(replace(error.faults[0], hint=hint)) from None
    # On a step, a merged decoder returns placeholders for the encoder's cache, which it was given.
    is_merged = BRANCH in inputs
    unchecked = [
        f"the graph's output '{info.name}' is not one of the model's, and was not compared"
        for info in graph.outputs
        if info.name not in outputs.values() and not (is_merged and ".encoder." in info.name)
    ]
    return Recording(graph, inputs, outputs, cases, unchecked=tuple(unchecked), casts=True)


def bind_transformed(source: Recording, graph: Graph) -> Recording:
    """Carry a recording over to the graph that a transform made, which must keep its outputs."""
    inputs = _match("inputs", list(source.inputs.values()), graph.inputs)
    outputs = _match("outputs", [info.name for info in source.graph.outputs], graph.outputs)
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


def _match(side: str, ours: Sequence[str], theirs: Sequence[TensorInfo]) -> dict[str, str]:
    return _by_position(side, ours, theirs, _by_name(ours, theirs))


def _by_name(
    ours: Sequence[str],
    theirs: Sequence[TensorInfo],
    invented: Collection[str] = (),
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
    return matched


def _by_position(
    side: str, ours: Sequence[str], theirs: Sequence[TensorInfo], named: Mapping[str, str]
) -> dict[str, str]:
    """Pair off what is left after the `named` pairs, and return all in the model's order."""
    our_rest = [name for name in ours if name not in named]
    their_rest = [info.name for info in theirs if info.name not in named.values()]
    if our_rest and their_rest and len(our_rest) != len(their_rest):
        raise StageError(_ambiguous(side, ours, theirs, named))
    matched = {**named, **dict(zip(our_rest, their_rest, strict=False))}
    return {name: matched[name] for name in ours if name in matched}


def _outputs_hint(graph: Graph, example: Case, named: Mapping[str, str]) -> str | None:
    """The `outputs=` under which each of the graph's outputs has a partner of its type."""
    partners = {theirs: ours for ours, theirs in named.items()}
    others: list[str] = []
    for info in (info for info in graph.outputs if info.name not in partners):
        fitting = [
            name
            for name, array in example.outputs.items()
            if name not in partners.values()
            if fits(replace(info, dtype=None), array)
            if info.dtype == array.dtype.name or is_cast(info.dtype, array.dtype.name)
        ]
        if not fitting:
            return None
        partners[info.name], others = fitting[0], others + fitting[1:]
    picked = [partners[info.name] for info in graph.outputs]
    hint = f"outputs={json.dumps(picked)} fits the types and shapes of the graph's outputs"
    others = [name for name in dict.fromkeys(others) if name not in picked]
    return hint + (f", though {some_of(others)} would fit as well" if others else "")


def _not_given(lacking: Sequence[TensorInfo], ours: Sequence[str]) -> Fault:
    listed = ", ".join(f"'{info.name}' {info}" for info in lacking)
    is_decoder = any(info.name in CONTROLS for info in lacking)
    return invalid(
        f"the graph takes {listed}, which the example does not give. It has {some_of(ours, 8)}",
        "check a decoder's graph with check_generation, which gives it such inputs"
        if is_decoder
        else "pass that to the model in the example, as a tensor",
        symptom=Symptom.UNMATCHED,
    )


def _ambiguous(
    side: str,
    ours: Sequence[str],
    theirs: Sequence[TensorInfo],
    named: Mapping[str, str] | None = None,
) -> Fault:
    noun, counts, named = side.removesuffix("s"), (len(ours), len(theirs)), named or {}
    our_rest = [name for name in ours if name not in named]
    their_rest = [f"{info.name} {info}" for info in theirs if info.name not in named.values()]
    lines = [
        f"the {who} has {plural(count, noun)}: "
        + ", ".join([*rest, *([f"{len(named)} that matched"] if named else [])])
        for who, count, rest in zip(("model", "graph"), counts, (our_rest, their_rest), strict=True)
    ]
    headline = f"the graph's {side} cannot be matched with the model's, by name or by position"
    return invalid(
        excerpt("\n".join([headline, *lines])),
        f"give the graph's {side} the model's names, or wrap the model so that it has the graph's",
        symptom=Symptom.UNMATCHED,
    )

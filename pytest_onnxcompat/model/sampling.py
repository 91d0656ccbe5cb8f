"""Models that sample: pinning their noise, and noting how their outputs vary without that."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from ..compare.draws import affordable_pairs, summarised
from ..compare.outputs import compare_outputs
from ..core.recording import Arrays, Graph, Recording, Sampling
from ..core.seeds import derive_seed
from ..graph import noise
from ..graph.noise import Noise, noises_behind
from .eager.noise import PinnedNoise
from .eager.randomness import seeded
from .eager.runs import Eager
from .reference import Reference


def sampling_of(reference: Reference, recording: Recording) -> Sampling | None:
    """None unless the model draws random numbers, and they reach an output of it or its graph."""
    eager, example = reference.eager, reference.example
    if not eager.has_drawn or reference.request.part:
        return None
    behind = noises_behind(recording.graph)
    if not (behind or eager.noise or eager.is_random):
        return None
    kinds = set[Noise]().union(*behind.values())
    can_pin = can_be_pinned(eager, recording.graph, kinds)
    drawing = {ours for ours, theirs in recording.outputs.items() if theirs in behind}
    # A random number in the state reaches every later output, and postprocess may mix them all.
    if drawing and (example.postprocessed is not None or drawing & {*recording.carry.values()}):
        drawing = set(example.compared)
    cost, weights = eager.usual_cost, sum(tensor.numel() for tensor in eager.state.tensors)
    work = cost.elements + weights
    pairs = affordable_pairs(work, cost.operators, eager.effort, is_all=bool(kinds) and not can_pin)
    varying: set[str] = set()
    with eager.state.in_a_series(), eager.with_noise(None):
        draws = summarised(_noting_changes(_draws(reference, 2 * pairs), varying))
    if not (outputs := [name for name in draws if name in drawing | varying]):
        return None
    quiet: Arrays = {}
    if can_pin and Noise.NORMAL in kinds:
        with contextlib.suppress(Exception), eager.with_noise(PinnedNoise(is_quiet=True)):
            tensors = reference.call.tensors
            results = reference.compared(eager.run_bounded(tensors), tensors)
            quiet = {name: results[name] for name in outputs}
    frozen = tuple(name for name in outputs if name not in drawing)
    return Sampling({name: draws[name] for name in outputs}, frozen, can_pin, quiet)


def can_be_pinned(eager: Eager, graph: Graph, kinds: set[Noise]) -> bool:
    """`kinds` are those that the graph draws."""
    return bool(eager.noise and noise.can_be_pinned(graph, kinds, eager.noise.drawn))


def _draws(reference: Reference, count: int) -> Iterator[Arrays]:
    """The example's outputs with other seeds, but for those on which the model fails."""
    eager, tensors = reference.eager, reference.call.tensors
    for number in range(count):
        with contextlib.suppress(Exception):
            with eager.bounded_calls(), seeded(derive_seed(eager.seed, "draw", number)):
                outputs = eager.call_bounded(reference.call.copies(tensors))
            yield reference.compared(outputs, tensors)


def _noting_changes(draws: Iterator[Arrays], varying: set[str]) -> Iterator[Arrays]:
    """Adds to `varying` the outputs that differ between draws by more than the tolerance."""
    for first in itertools.islice(draws, 1):
        yield first
        for draw in draws:
            rest = {name: array for name, array in first.items() if name not in varying}
            faults = compare_outputs(draw, rest).faults
            varying.update(fault.output for fault in faults if fault.output)
            yield draw

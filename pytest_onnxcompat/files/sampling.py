"""How the outputs of a file vary, if it draws random numbers."""

from __future__ import annotations

from collections.abc import Iterator

from ..compare.draws import affordable_pairs, summarised
from ..core.recording import Arrays, Recording, Sampling
from ..graph.noise import can_be_pinned, noises_behind, seeded
from .reference import FileReference
from .watching import Watcher


def sampling_of(reference: FileReference, recording: Recording) -> Sampling | None:
    example, request = reference.given[0], reference.request
    if not (random := [name for name in reference.names if name in reference.noises]):
        return None
    behind = noises_behind(recording.graph)
    frozen = [name for name in random if recording.outputs[name] not in behind]
    if request.postprocess:  # which may mix them all
        random, frozen = list(example.compared), [] if behind else list(example.compared)
    drawn, kinds = (set().union(*side.values()) for side in (reference.noises, behind))
    is_pinned = reference.is_pinned and not example.is_certain
    can_pin = is_pinned and can_be_pinned(recording.graph, kinds, drawn)
    work = Watcher(reference).run(example.inputs)[1].work
    elements, is_all = sum(work) + reference.weights, bool(kinds) and not can_pin
    pairs = affordable_pairs(elements, len(work), request.effort, is_all=is_all)
    path = seeded(reference.unpinned, reference.unpinned.path.parent / "seeded").path

    def draws() -> Iterator[Arrays]:
        for _ in range(2 * pairs):
            yield reference.case("", example.inputs, reference.run(example.inputs, path)).compared

    summaries = summarised(draws())
    return Sampling({name: summaries[name] for name in random}, tuple(frozen), can_pin)

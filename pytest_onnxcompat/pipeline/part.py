"""The recording of one graph of a generation."""

from __future__ import annotations

from dataclasses import replace

from ..compare.outputs import default_factor
from ..compare.probes import largest_difference
from ..core.recording import Recording, Role
from ..core.text import some_of
from ..graph.validate import misfit
from ..model.request import GenerationPart


def as_part(recording: Recording, part: GenerationPart) -> Recording:
    unfit = [
        case.name
        for case in recording.cases
        if case.name in part.probes and misfit(recording.graph, recording.feed(case))
    ]
    unchecked = [*recording.unchecked, *part.unchecked]
    if unfit:
        unchecked.append(
            f"the graph's fixed sizes kept out the probe {some_of(unfit)}: it was not run"
        )
    for (name, axis), most in recording.graph.narrowed.items():
        sizes = (case.inputs[name].shape[axis] for case in recording.cases)
        if axis and max(sizes) <= most < part.longest:
            unchecked.append(
                f"the exporter limited axis {axis} of '{name}' to {most}, and no call went beyond "
                "that. To check longer text, give a longer prompt or more max_new_tokens"
            )
            break
    if part.last_logits is not None:
        last = [recording.cases[0], *(c for c in recording.cases if c.role is Role.STEP)][-1]
        ours = last.outputs["logits"][:, -1]
        if largest_difference(ours, part.last_logits) > 100 * default_factor(ours):
            unchecked.append(
                "generate() gets other logits than these steps do, even in eager torch: it does "
                "something between the model's calls that this check leaves out"
            )
    return replace(
        recording,
        cases=tuple(case for case in recording.cases if case.name not in unfit),
        handed=part.handed,
        part=part.name,
        logits="logits" if "logits" in recording.cases[0].outputs else None,
        notes=(*recording.notes, *part.notes),
        unchecked=tuple(unchecked),
    )

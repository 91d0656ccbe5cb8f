"""The search for probes: more inputs for one export, to find what the export took for granted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..core.recording import Case, Recording
from ..core.text import some_of
from ..model.arguments.axes import Axis
from ..model.reference import Reference
from .domains.kinds import Floats
from .generate.axis_groups import is_fixed, layout_of, symbolic_axes
from .generate.decisions import probe_decisions, unchecked_decisions
from .generate.sizes import SizeProbes
from .generate.values import REFUSED, probe_near_example, probe_widely
from .hidden_modules import unchecked_modules
from .search import Search, repeats


class Probes(NamedTuple):
    cases: tuple[Case, ...] = ()
    unchecked: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def find_probes(reference: Reference, recording: Recording, *, stays_in_range: bool) -> Probes:
    """The probes that eager torch accepts, and what they and the user's own leave unchecked.

    With `stays_in_range`, values stay within the example's range unless `ranges=` gives another.
    """
    request = reference.request
    if request.auto_probes is None:
        return Probes()
    axes = reference.axes or ([] if request.settings or request.part else symbolic_axes(recording))
    axes = [axis for axis in axes if not axis.is_stepped]
    varying = [axis for axis in axes if axis.is_understood and not is_fixed(axis, recording)]
    search = Search(reference, recording, varying, stays_in_range)
    sizes = SizeProbes(search, layout_of(varying, recording))
    if request.auto_probes:
        probe_near_example(search)
        for group in sizes.layout.free:
            sizes.probe_near(group)
        probe_widely(search)
        for group in sizes.layout.free:
            sizes.probe_far(group)
        sizes.probe_jointly()
        probe_decisions(search)
    unchecked, notes = _unprobed_axes(sizes, axes)
    unchecked += _unprobed_values(search) if request.auto_probes else ()
    unchecked += [*search.unchecked, *unchecked_decisions(search), *unchecked_modules(search)]
    if search.is_blind:
        unchecked.append("the model fails while it is watched, so its branches were not looked for")
    cases = tuple(trial.case for trial in search.trials if trial.case.origin)
    return Probes(cases, tuple(dict.fromkeys(unchecked)), tuple(notes))


def varying_in_eager(
    reference: Reference, axes: Sequence[Axis], recording: Recording
) -> list[Axis]:
    """Those of the axes at which eager torch takes another size."""
    if not (axes := [axis for axis in axes if axis.is_understood]):
        return []
    search = Search(reference, recording, axes, stays_in_range=False)
    sizes = SizeProbes(search, layout_of(axes, recording))
    return [axis for group in sizes.layout.free if sizes.probe_near(group) for axis in group.axes]


def _unprobed_axes(sizes: SizeProbes, axes: Sequence[Axis]) -> tuple[list[str], list[str]]:
    """Sentences on the axes that kept one size: those that earn a star, and mere notes."""
    unchecked = [
        f"{axis} was not probed: torch {torch.__version__} hides the range of its Dim from "
        "this pytest-onnxcompat. Upgrade that, or give other sizes in probes="
        for axis in axes
        if not axis.is_understood
    ]
    notes, is_on = [], sizes.search.reference.request.auto_probes
    why = "eager torch rejects the other sizes that were tried. Give one in probes="
    why = why if is_on else "auto_probes is off, and no probe changes it"
    for group in sizes.layout.free:
        if len(sizes.visited(group)) > 1:
            continue
        # Dim.AUTO does not claim that an axis varies, even if the graph leaves it dynamic.
        if is_on and all(axis.may_be_fixed for axis in group.axes):
            notes.append(f"{group} was not probed, since eager torch takes no other size")
        elif group.least != group.most:
            unchecked.append(f"{group} was not probed: {why}")
    return unchecked, notes


def _unprobed_values(search: Search) -> Iterator[str]:
    constant, refused = [], []
    for name, in_graph in search.recording.inputs.items():
        domain, is_read = search.domains[name], in_graph in search.recording.graph.values_read
        if not is_read or domain.is_pinned or _has_other_values(search, name):
            continue
        if isinstance(domain, Floats) and domain.is_constant and not search.may_leave_range(name):
            constant.append(name)
        elif domain.example.numel() > 1:
            refused.append(name)
    if constant:
        yield (
            f"input {some_of(constant)} was probed with no other values, since its example is "
            "constant: use a random one, or give ranges="
        )
    if refused:
        yield f"input {some_of(refused)} was probed with no other values: {REFUSED}"


def _has_other_values(search: Search, name: str) -> bool:
    example = search.example[name]
    return any(
        not repeats(example, tensor)
        if tensor.shape == example.shape
        else bool((tensor != example.flatten()[0]).any())
        for tensor in (trial.tensors[name] for trial in search.trials)
    )

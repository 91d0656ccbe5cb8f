"""More inputs for one export, to find what the export took for granted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..core.recording import Case, Recording
from ..core.text import some_of
from ..model.arguments.axes import Axis
from ..model.reference import Reference
from .domains.kinds import Floats
from .generate.axis_groups import Group, is_fixed, layout_of, symbolic_axes
from .generate.decisions import probe_forks, unchecked_forks
from .generate.sizes import SizeProbes
from .generate.values import REFUSED, probe_near_example, probe_widely
from .hidden_modules import unchecked_modules
from .observe.observation import Observation
from .search import Search, are_equal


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
    sizes = _size_probes(reference, recording, varying, stays_in_range)
    search = sizes.search
    if request.auto_probes:
        probe_near_example(search)
        for group in sizes.layout.free:
            sizes.probe_near(group)
        probe_widely(search)
        for group in sizes.layout.free:
            sizes.probe_far(group)
        sizes.probe_jointly()
        probe_forks(search)
    unchecked = [*_unchecked_inputs(sizes, axes), *search.unchecked, *unchecked_forks(search)]
    remedy = "Use trained weights" + (", or redraw_weights=True" if request.settings else "")
    unchecked += unchecked_modules(reference.eager, _lifelike_runs(search), remedy)
    if search.is_blind:
        unchecked.append("the model fails while it is watched, so its branches were not looked for")
    cases = tuple(trial.case for trial in search.trials if trial.case.origin)
    rigid = [group for group in sizes.layout.free if _is_rigid(sizes, group)]
    notes = [f"{group} was not probed, since eager torch takes no other size" for group in rigid]
    return Probes(cases, tuple(dict.fromkeys(unchecked)), tuple(notes))


def varying_in_eager(
    reference: Reference, axes: Sequence[Axis], recording: Recording
) -> list[Axis]:
    """Those of the axes at which eager torch takes another size."""
    if not (axes := [axis for axis in axes if axis.is_understood]):
        return []
    sizes = _size_probes(reference, recording, axes)
    return [axis for group in sizes.layout.free if sizes.probe_near(group) for axis in group.axes]


def _size_probes(
    reference: Reference, recording: Recording, axes: Sequence[Axis], stays_in_range: bool = False
) -> SizeProbes:
    dynamic = {axis.input: {a.index for a in axes if a.input == axis.input} for axis in axes}
    return SizeProbes(
        Search(reference, recording, dynamic, stays_in_range), layout_of(axes, recording)
    )


def _unchecked_inputs(sizes: SizeProbes, axes: Sequence[Axis]) -> Iterator[str]:
    search = sizes.search
    is_on = search.reference.request.auto_probes
    for axis in axes:
        if not axis.is_understood:
            yield (
                f"{axis} was not probed: torch {torch.__version__} hides the range of its Dim from "
                "this pytest-onnxcompat. Upgrade that, or give other sizes in probes="
            )
    why = "eager torch rejects the other sizes that were tried. Give one in probes="
    for group in sizes.layout.free:
        if (
            not sizes.was_varied(group)
            and group.least != group.most
            and not _is_rigid(sizes, group)
        ):
            yield f"{group} was not probed: " + (
                why if is_on else "auto_probes is off, and no probe changes it"
            )
    stuck = [
        name
        for name, theirs in search.recording.inputs.items()
        if is_on
        and theirs in search.recording.graph.values_read
        and not search.domains[name].is_pinned
        and not _has_other_values(search, name)
    ]
    blank = [n for n in stuck if isinstance(d := search.domains[n], Floats) and d.is_constant]
    if blank := [name for name in blank if not search.may_leave_range(name)]:
        yield (
            f"input {some_of(blank)} was probed with no other values, since its example is "
            "constant: use a random one, or give ranges="
        )
    if refused := [
        name for name in stuck if name not in blank and search.example[name].numel() > 1
    ]:
        yield f"input {some_of(refused)} was probed with no other values: {REFUSED}"


def _is_rigid(sizes: SizeProbes, group: Group) -> bool:
    """Dim.AUTO does not say that an axis varies, and a graph may leave it open all the same."""
    is_open = all(axis.may_be_fixed for axis in group.axes)
    return (
        is_open and bool(sizes.search.reference.request.auto_probes) and not sizes.was_varied(group)
    )


def _lifelike_runs(search: Search) -> list[Observation]:
    """Beside an input of nearly nothing any block is visible, and does nearly nothing too."""
    floats = {n: d for n, d in search.domains.items() if isinstance(d, Floats) and any(d.span)}
    return [
        trial.seen
        for trial in search.trials
        if trial.case.origin is None
        or all((trial.tensors[n].abs() > d.magnitude / 10).any() for n, d in floats.items())
    ]


def _has_other_values(search: Search, name: str) -> bool:
    example = search.example[name]
    return any(
        not are_equal({name: example}, trial.tensors)
        if trial.tensors[name].shape == example.shape
        else bool((trial.tensors[name] != example.flatten()[0]).any())
        for trial in search.trials
    )

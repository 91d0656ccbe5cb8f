"""The search for probes: more inputs for one export, to find what the export took for granted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..core.recording import Case, Recording
from ..core.result import Goal
from ..model.arguments.axes import Axis
from ..model.reference import Reference
from .generate.axis_groups import is_fixed, symbolic_axes
from .generate.decisions import probe_decisions, settle_decisions
from .generate.doubts import probe_doubts
from .generate.far_sizes import probe_far, reach_far, settle_far
from .generate.sizes import SizeProbes
from .generate.sweep import sweep
from .generate.values import probe_ends, probe_near_example, probe_widely, settle_values
from .hidden_modules import settle_modules
from .search import Search


class Probes(NamedTuple):
    cases: tuple[Case, ...] = ()
    second_round: tuple[Case, ...] = ()
    goals: tuple[Goal, ...] = ()
    notes: tuple[str, ...] = ()


def find_probes(reference: Reference, recording: Recording, stays_in_range: bool) -> Probes:
    """The probes that eager torch accepts, and the goals that they and the user's own reach.

    With `stays_in_range`, values stay within the example's range unless `ranges=` gives another.
    The result is never cached: it depends on code and data that no run of the model has to touch.
    """
    if reference.request.auto_probes is None:
        return Probes()
    with reference.eager.state.in_a_series():
        probes = _found(reference, recording, stays_in_range)
    # If the model writes to its weights unseen, some calls did not start from the right ones.
    if reference.eager.state.hides_writes:
        return _found(reference, recording, stays_in_range)
    return probes


def _found(reference: Reference, recording: Recording, stays_in_range: bool) -> Probes:
    request = reference.request
    axes = reference.axes or ([] if request.settings or request.part else symbolic_axes(recording))
    axes = [axis for axis in axes if not axis.is_stepped]
    varying = [axis for axis in axes if axis.is_understood and not is_fixed(axis, recording)]
    search = Search(reference, recording, varying, stays_in_range)
    return _searched(search, SizeProbes(search, varying), axes)


def _searched(search: Search, sizes: SizeProbes, axes: Sequence[Axis]) -> Probes:
    if search.reference.request.auto_probes:
        probe_near_example(search)
        sizes.probe_near()
        probe_widely(search)
        search.renew_calls()
        probe_far(sizes)
        sizes.probe_jointly()
        probe_decisions(search)

        search.begin_second_round()
        probe_ends(search)
        reach_far(sizes)
        sweep(sizes)
        search.renew_calls()
        reach_far(sizes)  # the sweep may have shown that a decision depends on a size
        probe_decisions(search)
        probe_doubts(search)

        settle_far(sizes)
        settle_values(search)
    notes = tuple(sizes.settle(axes))
    settle_decisions(search)
    settle_modules(search)
    made = [trial.case for trial in (*search.trials, *search.doubtful)]
    return Probes(
        tuple(case for case in made if case.origin and not case.origin.goal),
        tuple(case for case in made if case.origin and case.origin.goal),
        search.settled_goals(),
        notes,
    )


def varying_in_eager(
    reference: Reference, axes: Sequence[Axis], recording: Recording
) -> list[Axis]:
    """Those of the axes at which eager torch takes another size."""
    if not (axes := [axis for axis in axes if axis.is_understood]):
        return []
    sizes = SizeProbes(Search(reference, recording, axes, stays_in_range=False), axes)
    sizes.probe_near()
    return [axis for group in sizes.layout.free if sizes.has_moved(group) for axis in group.axes]

"""The probes that a backend gets, where the user has limited it to profiles of input shapes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..backends.profiles import Profile, Shapes, corners
from ..core.outcome import Tracker
from ..core.recording import Case, Graph, PieceGoal, Recording, Role
from ..core.result import Goal, GoalState, mistake
from ..pieces.comparing import Bench
from .pieces import FollowUp

_STATIC = "the graph has no dynamic axes, so the profiles were not used"
_OUTSIDE = "outside the backend's profiles"


def within_profiles(whole: Recording, profiles: Sequence[Profile], tracker: Tracker) -> Recording:
    """Without the probes that are outside them, or that were made for another backend's."""
    graphs = [part.graph for part in whole.parts if _dynamic(part.graph)]
    unused = [p for p in profiles if graphs and not any(_own(graph, [p]) for graph in graphs)]
    if unused:  # which is in order if the test has other checks
        wanted = " or ".join(str(_dynamic(graph)) for graph in graphs)
        problem = f"the graph's dynamic inputs are {wanted}, but a profile has {list(unused[0])}"
        if len(unused) == len(profiles):
            raise mistake(f"profiles: {problem}")
        tracker.add(notes=(f"{problem}, and was not used",))
    if profiles and not graphs:  # they may be for another check, or dynamic_shapes= is missing
        misfits = (_misfit(whole.graph, shapes) for shapes in corners(profiles).values())
        if found := next(filter(None, misfits), None):
            tracker.add(unchecked=(f"{_STATIC}: {found}",))
        else:
            tracker.add(notes=(_STATIC,))
    before = None
    for part in whole.parts:
        before = replace(_of_part(part, _own(part.graph, profiles), tracker), before=before)
    return before or whole


def follow_up_within(
    follow_up: FollowUp,
    recording: Recording,
    profiles: Sequence[Profile],
    pieces: Sequence[PieceGoal],
    bench: Bench,
) -> tuple[Mapping[str, Goal], Sequence[Case]]:
    """These pieces differ on the backend, so a probe that it cannot take leaves a star."""
    goals, cases = follow_up(pieces, bench)
    kept = [case for case in cases if _is_within(recording, case, profiles)]
    if len(kept) < len(cases):
        star = "the graph differs from the model on {}, but a probe that gets there is " + _OUTSIDE
        goals = {p.output: Goal(p.goal, GoalState.UNMET, star.format(p.goal)) for p in pieces}
    return goals, kept


def _is_within(recording: Recording, case: Case, profiles: Sequence[Profile]) -> bool:
    if not (own := _own(recording.graph, profiles)):
        return True
    shapes = _shapes(recording, case)
    return any(
        all(
            low <= size <= high
            for name, (least, _, most) in profile.items()
            for low, size, high in zip(least, shapes[name], most, strict=False)
        )
        for profile in own
    )


def _of_part(recording: Recording, profiles: Sequence[Profile], tracker: Tracker) -> Recording:
    example, ends = recording.cases[0], corners(profiles)
    for shapes in ends.values():
        if problem := _misfit(recording.graph, shapes):
            raise mistake(f"profiles: {problem}")
    if not _is_within(recording, example, profiles):
        raise mistake(f"{recording.describe(example)} is {_OUTSIDE}")

    def is_at(case: Case, shapes: Shapes) -> bool:
        return shapes.items() <= _shapes(recording, case).items()

    def is_for_this_backend(case: Case) -> bool:
        is_corner = case.origin and case.origin.is_corner
        return not is_corner or any(is_at(case, shapes) for shapes in ends.values())

    def is_kept(case: Case) -> bool:  # steps and data are not ours to leave out
        return case.role is not Role.PROBE or _is_within(recording, case, profiles)

    first, second = recording.cases, tuple(filter(is_for_this_backend, recording.second_round))
    probes = [case for case in (*first, *second) if case.role is Role.PROBE]
    tracker.add(goals=tuple(_ruled_out(probes, [case for case in probes if not is_kept(case)])))
    for goal, shapes in ends.items():
        found = any(is_at(case, shapes) for case in probes)
        star = f"no probe had {goal}, {dict(shapes)}. Give such an input in probes="
        tracker.add(goals=(Goal(goal) if found else Goal(goal, GoalState.UNMET, star),))
    first, second = tuple(filter(is_kept, first)), tuple(filter(is_kept, second))
    return replace(recording, cases=first, second_round=second)


def _ruled_out(probes: Sequence[Case], outside: Sequence[Case]) -> Iterator[Goal]:
    def goals_of(case: Case) -> tuple[str, ...]:
        own = (case.origin and case.origin.goal) or f"the probe {case.name}"
        return (own, *(case.origin.other_goals if case.origin else ()))

    made, lost = (Counter(g for c in cases for g in goals_of(c)) for cases in (probes, outside))
    for goal, count in lost.items():
        what = "it is" if count == made[goal] else f"{count} of its {made[goal]} probes would be"
        yield Goal(goal, GoalState.RULED_OUT, f"{what} {_OUTSIDE}")


def _misfit(graph: Graph, shapes: Shapes) -> str | None:
    for info in graph.inputs:
        if info.shape is not None and (shape := shapes.get(info.name)) is not None:
            fixed = (
                n == own for n, own in zip(shape, info.shape, strict=False) if type(own) is int
            )
            if len(shape) != len(info.shape) or not all(fixed):
                return f"the graph's input '{info.name}' is {info}, not {shape}"
    return None


def _own(graph: Graph, profiles: Sequence[Profile]) -> list[Profile]:
    """Those that are for this graph. One without dynamic axes needs none."""
    dynamic, names = set(_dynamic(graph)), {info.name for info in graph.inputs}
    return [profile for profile in profiles if dynamic and dynamic <= profile.keys() <= names]


def _dynamic(graph: Graph) -> list[str]:
    return [info.name for info in graph.inputs if {*map(type, info.shape or ())} - {int}]


def _shapes(recording: Recording, case: Case) -> Shapes:
    return {theirs: case.inputs[ours].shape for ours, theirs in recording.inputs.items()}

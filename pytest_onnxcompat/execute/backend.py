"""A backend's turn: a prepared check is loaded, compiled, run and compared on it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ..backends.isolation.worker import Session, Worker
from ..cache.shared import Shared
from ..compare.cases import Comparer
from ..core.outcome import Outcome, Tracker
from ..core.progress import doing
from ..core.recording import Array, Case, Graph, Recording
from ..core.result import Goal, GoalState, Runtime, Stage, StageError, TensorInfo
from ..graph.validate import misfit
from ..pieces.comparing import Bench
from ..transforms.chain import Transform
from ..verdict.judge import Judge
from .calls import Calls
from .carried import Carried
from .head_start import taken_over
from .pieces import FollowUp, check_pieces
from .placement import with_placement
from .profiles import follow_up_within, within_profiles
from .timing import time_example


@dataclass(frozen=True)
class Prepared:
    """A check as it stands when its backend's turn comes."""

    outcome: Outcome
    comparer: Comparer | None = None  # holds the recording. None if the check ended before that
    graph: Graph | None = None  # the last that was read, even if it is invalid
    output_names: tuple[str, ...] = ()  # of the model, as they are compared
    chain: Sequence[Transform] = ()
    shared: Shared | None = None
    passed_on: Mapping[str, Runtime] = field(default_factory=dict)  # when recorded, by backend
    follow_up: FollowUp | None = None


@dataclass(frozen=True)
class Executed:
    outcome: Outcome  # of the whole check so far
    # For a diagnosis: what the runtime printed, and what it returned for each failing case.
    log: str = ""
    wrong_outputs: Mapping[str | None, Sequence[Array]] = field(default_factory=dict)
    is_undecided: bool = False  # whether a mismatch was seen that cannot be held against it
    further: Sequence[Case] = ()  # the probes that were made for this backend alone


def take_turn(
    prepared: Prepared,
    worker: Worker,
    judge: Judge | None,
    timeout: Callable[[], float] | None,
    is_timed: bool,
    tracker: Tracker | None = None,
) -> Executed:
    """The arguments are those of `execute`."""
    __tracebackhide__ = True
    comparer, session, carried = prepared.comparer, None, Carried()
    wrong_outputs: dict[str | None, Sequence[Array]] = {}
    is_undecided, further = False, list[Case]()
    bench = Bench(worker, timeout, is_cached=not timeout)
    with tracker or Tracker() as tracker:
        tracker.outcome = prepared.outcome + recorded_facts(comparer)
        if options := worker.options:
            given = ", ".join(f"{name}={value!r}" for name, value in options.items())
            tracker.add(options=options, notes=(f"the test gives the backend {given}",))
        tracker.add(runtime=(runtime := worker.runtime()))  # it has been starting meanwhile
        if comparer is None or tracker.outcome.faults:
            return Executed(tracker.outcome)
        if getattr(worker.backend, "static_shapes", False):
            comparer = _without_routine_sizes(comparer, tracker)
        profiles, follow_up = worker.backend._profiles, prepared.follow_up
        recording = within_profiles(comparer.recording, profiles, tracker)
        comparer = replace(comparer, recording=recording)
        follow_up = follow_up and partial(follow_up_within, follow_up, recording, profiles)
        for part in comparer.parts:  # one, unless the model is several graphs
            path = part.recording.graph.path
            with doing(Stage.COMPILE.value):
                begun = None if timeout else taken_over(worker, path)
            tracker.add(seconds=begun.seconds_ahead if begun else {})
            with begun or Session(worker, path, timeout, cached=not timeout) as session:
                parsed = build(session, part.recording, tracker)
                if runtime.cannot_run:
                    tracker.add(faults=part.compare_types(parsed))
                    continue
                calls = Calls(session, part, tracker, carried, judge)
                calls.make_all(lambda p: check_pieces(p, bench, follow_up))
                further += calls.further
                wrong_outputs |= calls.wrong_outputs
                is_undecided |= bool(calls.set_aside and calls.set_aside.faults)
                if is_timed:
                    tracker.outcome += time_example(session, part, tracker.outcome, prepared.shared)
        tracker.outcome += carried.findings(comparer.recording)
    log = session.log if session else ""
    return Executed(tracker.outcome, log, wrong_outputs, is_undecided, further)


def _without_routine_sizes(comparer: Comparer, tracker: Tracker) -> Comparer:
    kept, why = [], "with static_shapes, the backend would compile the graph for each size"
    for case in comparer.recording.second_round:
        if case.origin and case.origin.goal and case.origin.is_routine:
            tracker.add(goals=(Goal(case.origin.goal, GoalState.RULED_OUT, why),))
        else:
            kept.append(case)
    return replace(comparer, recording=replace(comparer.recording, second_round=tuple(kept)))


def recorded_facts(comparer: Comparer | None) -> Outcome:
    """What was found before any backend, and holds for them all."""
    found = Outcome()
    for part in comparer.recording.parts if comparer else ():
        cases = (*part.cases, *part.second_round)
        found += Outcome(
            notes=part.notes,
            unchecked=part.unchecked,
            goals=part.goals,
            faults=tuple(fault.in_part(part.part) for fault in part.faults),
            metrics=part.metrics,
            origins={case.name: case.origin for case in cases if case.origin},
        )
    return found


def build(session: Session, recording: Recording, tracker: Tracker) -> Sequence[TensorInfo]:
    """Returns the graph's inputs and outputs as the runtime understood them, if it can tell."""
    graph = recording.graph
    declared = {info.name: info.dtype for info in (*graph.inputs, *graph.outputs)}
    try:
        with tracker.stage(Stage.LOAD):
            parsed = session.load()
        for info in parsed:
            if (wanted := declared.get(info.name)) not in (None, info.dtype):
                note = f"the runtime silently changed '{info.name}' from {wanted} to {info.dtype}"
                tracker.add(notes=(note,))
        if placement := session.placement():
            tracker.outcome = with_placement(tracker.outcome, placement, graph)
        with tracker.stage(Stage.COMPILE):
            session.compile([feed for feed in recording.feeds() if not misfit(graph, feed)])
    except StageError as error:
        raise StageError(*(fault.in_part(recording.part) for fault in error.faults)) from None
    return parsed

"""A cell's latency. Like a diagnosis, it never changes a verdict."""

from __future__ import annotations

from dataclasses import replace

from ..backends.isolation.worker import Session
from ..cache.shared import Shared
from ..compare.cases import Comparer
from ..core.machine import describe_machine
from ..core.outcome import Outcome
from ..core.recording import EagerTime
from ..core.result import BackendUnavailable, Stage, StageError


def time_example(
    session: Session, comparer: Comparer, so_far: Outcome, shared: Shared | None = None
) -> Outcome:
    example = comparer.recording.cases[0]
    if any(f.stage is Stage.RUN and f.probe in (example.name, None) for f in so_far.faults):
        return Outcome()
    try:
        latency = session.time(comparer.recording.feed(example))
    except (StageError, BackendUnavailable) as error:
        return Outcome(notes=(f"not timed, since repeating the example failed: {error}",))
    machine = describe_machine()
    eager = (
        shared.remember("time", lambda: eager_time(comparer)) if shared else eager_time(comparer)
    )
    seconds = eager.seconds if eager and eager.machine == machine else None
    return Outcome(latency=replace(latency, eager=seconds, machine=machine))


def eager_time(comparer: Comparer) -> EagerTime | None:
    """The recorded time if there is one. Otherwise it is measured now."""
    recording, live = comparer.recording, comparer.live
    if live is None or recording.eager_time:
        return recording.eager_time
    seconds = live.median_seconds(recording.cases[0])
    return None if seconds is None else EagerTime(seconds, describe_machine())

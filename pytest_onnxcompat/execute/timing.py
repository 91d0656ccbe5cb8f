"""A cell's latency. Like a diagnosis, it never changes a verdict."""

from __future__ import annotations

from dataclasses import replace

from ..backends.isolation.worker import Session
from ..cache.shared import Shared
from ..core.machine import describe_machine
from ..core.outcome import Outcome
from ..core.recording import EagerTime, LiveModel, Recording
from ..core.result import BackendUnavailable, Stage, StageError


def time_example(
    session: Session,
    recording: Recording,
    live: LiveModel | None,
    outcome: Outcome,
    shared: Shared | None = None,
) -> None:
    example = recording.cases[0]
    if any(f.stage is Stage.RUN and f.probe in (example.name, None) for f in outcome.faults):
        return
    try:
        latency = session.time(recording.feed(example))
    except (StageError, BackendUnavailable) as error:
        outcome.notes.append(f"not timed, since repeating the example failed: {error}")
        return
    machine, eager = describe_machine(), with_eager_time(recording, live, shared).eager_time
    is_comparable = eager and eager.machine == machine
    seconds = eager.seconds if eager and is_comparable else None
    outcome.latency = replace(latency, eager=seconds, machine=machine)


def with_eager_time(
    recording: Recording, live: LiveModel | None, shared: Shared | None = None
) -> Recording:
    if live is None or recording.eager_time:
        return recording

    def measure() -> EagerTime | None:
        seconds = live.median_seconds(recording.cases[0])
        return None if seconds is None else EagerTime(seconds, describe_machine())

    return replace(recording, eager_time=shared.remember("time", measure) if shared else measure())

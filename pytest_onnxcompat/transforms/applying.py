"""From the exported graph to the one that is shipped: its transforms, and the float16 audit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..backends.isolation.worker import Worker
from ..cache.disk import EngineCache
from ..core.recording import Graph, Recording, Role
from ..core.result import Cause, Fault, Metric, Stage, StageError
from ..core.text import some_of
from ..graph.binding import bind_transformed
from ..graph.model import read_graph, read_model
from ..graph.validate import check_graph
from ..graph.writing import sorted_copy, without_links
from .audit import Audit, audit
from .builtin import LOWERING
from .chain import Transform, chain_name
from .isolated import Feeds, apply, run_isolated
from .reuse import reuse_or_apply

SORTED = (
    "the graph was repaired: its nodes were out of order, which ONNX forbids and only some "
    "runtimes forgive, so a sorted copy was checked"
)


def read_in_order(path: Path, folder: Path) -> tuple[Graph, tuple[str, ...]]:
    """The graph, and what is to be said if it had to be sorted."""
    graph = read_graph(path, model := read_model(path))
    graph = replace(graph, path=without_links(model, path, folder))
    repaired = sorted_copy(model, graph.path, folder)
    return (read_graph(repaired), (SORTED,)) if repaired else (graph, ())


def transformed(
    source: Recording,
    chain: Sequence[Transform],
    folder: Path,
    worker: Worker,
    timeout: float,
    cache: EngineCache | None = None,
) -> Recording:
    real = tuple(case for case in source.cases if case.role is Role.DATA)
    recording = source
    repairs: tuple[str, ...] = ()
    for number, transform in enumerate(chain):
        (own := folder / str(number)).mkdir()
        bare = replace(recording, cases=(), second_round=(), untransformed=None)
        feeds = Feeds(bare, real or source.cases)
        path = recording.graph.path
        job = partial(apply, transform, path, own / "model.onnx", feeds, worker, timeout)
        reuse_or_apply(cache, transform, path, feeds, own, job)
        try:
            graph, repairs = read_in_order(own / "model.onnx", own)
            graph = replace(graph, modules=source.graph.modules)
            check_graph(graph, is_users=source.casts)  # only the user's own graphs are cast
            recording = bind_transformed(recording, graph)
        except StageError as error:
            raise StageError(*(_of(transform, fault) for fault in error.faults)) from None
        if lost := _lost_inputs(source, recording):
            message = f"the graph no longer reads its input {some_of(lost)}"
            raise StageError(_of(transform, Fault(Stage.TRANSFORM, Cause.ERROR, message)))
    return replace(
        recording,
        transform=chain_name(chain),
        untransformed=source,
        unchecked=(*source.unchecked, *repairs, *_idle(chain, recording)),
    )


def run_audit(recording: Recording, worker: Worker, timeout: float | None = None) -> Audit:
    if not recording.graph.has_float16:
        return Audit()
    # The second round has the ends of declared ranges. Its sizes would take too much memory here.
    values = [c for c in recording.legal_second_round if c.origin and not c.origin.resizes]
    recording = replace(recording, cases=(*recording.cases, *values), second_round=())
    try:
        return run_isolated(worker, partial(audit, recording), timeout)
    except StageError as error:
        why = error.faults[0].message.partition("\n")[0]
        return Audit(unchecked=(f"the float16 values were not audited for overflow: {why}",))


def _idle(chain: Sequence[Transform], recording: Recording) -> list[str]:
    """A green int8 row must not be the float32 graph over again."""
    names = [transform.name for transform in chain if transform.name in LOWERING]
    if not names or recording.graph.precision:
        return []
    return [f"the transform '{names[0]}' found nothing to convert, and left the graph as it was"]


def audited(recording: Recording, found: Audit) -> Recording:
    return replace(
        recording,
        faults=(found.fault,) if found.fault else (),
        metrics=(Metric("headroom", None, found.headroom),) if found.headroom else (),
        unchecked=(*recording.unchecked, *found.unchecked),
    )


def _lost_inputs(source: Recording, shipped: Recording) -> list[str]:
    return [
        ours
        for ours, theirs in source.inputs.items()
        if theirs in source.graph.values_read
        and shipped.inputs.get(ours) not in shipped.graph.values_read
    ]


def _of(transform: Transform, fault: Fault) -> Fault:
    message = f"after the transform '{transform.name}', {fault.message}"
    return replace(fault, stage=Stage.TRANSFORM, message=message, hint=None, is_about_model=True)

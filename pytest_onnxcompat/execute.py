"""The backend's stages: load, compile, run and compare. They need no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from .backends.worker import Session, Worker
from .case import Case, type_of
from .compare import Array, Arrays, weakness
from .graph.model import Graph
from .graph.validate import misfit
from .progress import Progress
from .result import Cause, Fault, Stage, StageError, TensorInfo


def execute(
    worker: Worker,
    graph: Graph,
    cases: Sequence[Case],
    progress: Progress,
    is_expected: Callable[[Fault], bool],
) -> None:
    """Raises if the graph cannot be built. Faults of single cases go to `progress`."""
    with Session(worker, graph.path) as session:
        parsed = build(
            session, graph, [c.feed for c in cases if not misfit(graph, c.feed)], progress
        )
        if worker.runtime().cannot_run:
            progress.faults += _compare_types(parsed, cases[0])
            return
        for case in cases:
            faults = _run_case(session, graph, case, progress)
            progress.log = session.log
            progress.faults += [_located(fault, case) for fault in faults]
            # One known crash must not hide the other probes, but each may cost the whole timeout.
            if any(fault.cause.is_fatal and not is_expected(fault) for fault in faults):
                break
    for name in cases[0].compared:
        if weak := weakness([case.compared[name] for case in cases if name in case.compared]):
            progress.notes.append(f"output '{name}' is {weak}, so a match proves little")


def build(
    session: Session, graph: Graph, feeds: Sequence[Arrays], progress: Progress
) -> Sequence[TensorInfo]:
    try:
        with progress.stage(Stage.LOAD):
            parsed = session.load()
        declared = {info.name: info.dtype for info in (*graph.inputs, *graph.outputs)}
        progress.notes += [
            f"the runtime silently changed '{info.name}' from {declared[info.name]} to {info.dtype}"
            for info in parsed
            if declared.get(info.name) not in (None, info.dtype)
        ]
        with progress.stage(Stage.COMPILE):
            session.compile(feeds)
    finally:
        progress.log = session.log
    return parsed


def run(session: Session, graph: Graph, feed: Arrays) -> list[Array]:
    if problem := misfit(graph, feed):
        hint = "declare the axes that vary in dynamic_shapes="
        raise StageError(Fault(Stage.RUN, Cause.ERROR, problem, hint=hint))
    outputs = session.run(feed)
    if len(outputs) != len(graph.outputs):
        problem = f"the graph has {len(graph.outputs)} outputs, but the runtime gave {len(outputs)}"
        raise StageError(Fault(Stage.COMPARE, Cause.MISMATCH, problem))
    return outputs


def _run_case(session: Session, graph: Graph, case: Case, progress: Progress) -> Sequence[Fault]:
    try:
        with progress.stage(Stage.RUN):
            outputs = run(session, graph, case.feed)
    except StageError as error:
        return [replace(fault, probe=case.name) for fault in error.faults]
    with progress.stage(Stage.COMPARE):
        comparison = case.compare(outputs)
    progress.outputs += comparison.results
    progress.notes += [f"on {case.name}, {note}" for note in comparison.notes]
    if comparison.faults:
        progress.wrong_outputs[case.name] = outputs
    return comparison.faults


def _located(fault: Fault, case: Case) -> Fault:
    return replace(fault, message=f"{fault.message}\non {case.description}")


def _compare_types(parsed: Sequence[TensorInfo], example: Case) -> list[Fault]:
    """As much of the comparison as can be done without running."""
    faults = []
    for info in parsed:
        name = example.output_names.get(info.name)
        if name is None:
            continue
        expected = example.expected[info.name]
        sizes = expected.shape if info.shape is None else info.shape
        if len(sizes) != expected.ndim or any(
            size not in (None, wanted) for size, wanted in zip(sizes, expected.shape, strict=True)
        ):
            wrong = "shape"
        elif info.dtype != expected.dtype.name:
            wrong = "dtype"
        else:
            continue
        problem = f"wrong {wrong} of '{name}': parsed as {info}, expected {type_of(name, expected)}"
        faults.append(
            Fault(Stage.COMPARE, Cause.MISMATCH, problem, example.name, name, about=wrong)
        )
    return faults

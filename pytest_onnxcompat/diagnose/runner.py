"""Running graphs for a diagnosis: on any worker, within a time budget, surviving what happens."""

from __future__ import annotations

import contextlib
import itertools
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..backends.isolation.worker import Worker
from ..compare.cases import Comparer
from ..compare.outputs import compare_outputs, default_factor, is_float
from ..core.outcome import Outcome
from ..core.progress import got_to
from ..core.recording import Array, Arrays
from ..core.result import Cause, Stage
from ..execute.backend import Executed, Prepared
from ..execute.stage import execute
from ..execute.witnesses import Attempt, attempt, runtime_if_any
from ..graph.cutting import Cutter, Subgraph, side_by_side

_AUTO_SECONDS, _AUTO_EXPORTS = 60, 12


class OutOfTime(Exception):
    pass


def automatic_budget(export_seconds: float) -> float:
    return max(_AUTO_SECONDS, _AUTO_EXPORTS * export_seconds)


class Runner:
    def __init__(self, folder: Path, budget: float) -> None:
        self.folder = folder
        self._deadline = time.monotonic() + budget
        self._is_timed = True
        self._numbers = itertools.count()

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic() if self._is_timed else math.inf

    def extend(self, seconds: float) -> None:
        self._deadline += seconds

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        """This work neither uses up the budget, nor is cut short by it."""
        started, self._is_timed = time.monotonic(), False
        try:
            yield
        finally:
            self._is_timed = True
            self.extend(time.monotonic() - started)

    def step(self, doing: str) -> None:
        if self.seconds_left <= 0:
            raise OutOfTime
        got_to(doing)

    def attempt(
        self,
        worker: Worker,
        path: Path,
        feeds: Sequence[Arrays],
        *,
        until: Stage = Stage.RUN,
        patience: float = math.inf,
    ) -> Attempt:
        """Build for all the feeds, and run the first. `patience` is the limit for each stage.

        A fault that says nothing about the graph, such as the end of the budget, is left out.
        """
        found = attempt(
            worker, path, feeds, until=until, timeout=self.timeout_for(worker, patience)
        )
        fault = found.fault
        was_cut_short = fault and fault.cause is Cause.TIMEOUT and self.seconds_left <= 0
        return Attempt() if fault and (was_cut_short or not fault.is_about_model) else found

    def check_again(self, comparer: Comparer, worker: Worker) -> Executed | None:
        """All the cases of one graph, as in a check. None if the worker could not run it."""
        self.step("checking again")
        if not (runtime := runtime_if_any(worker)) or runtime.cannot_run:
            return None
        alone = replace(comparer.recording, before=None, faults=(), pieces=None)
        prepared = Prepared(Outcome(), replace(comparer, recording=alone))
        executed = execute(prepared, worker, timeout=self.timeout_for(worker))
        self.step("checking again")  # a run that the budget cut short says nothing
        if error := executed.outcome.error:
            raise error
        has_run = not executed.outcome.skipped and executed.outcome.reached.order >= Stage.RUN.order
        return executed if has_run else None

    def timeout_for(self, worker: Worker, patience: float = math.inf) -> Callable[[], float]:
        def timeout() -> float:
            return max(min(patience, worker.timeout, self.seconds_left), 0)

        return timeout

    @contextlib.contextmanager
    def saved(self, piece: Subgraph) -> Iterator[Path]:
        path = piece.save(self.folder / f"piece{next(self._numbers)}.onnx")
        try:
            yield path
        finally:
            for file in self.folder.glob(f"{path.name}*"):
                with contextlib.suppress(OSError):  # Windows keeps a file that is still mapped
                    file.unlink()

    def values(
        self,
        workers: Sequence[Worker],
        cutter: Cutter,
        nodes: Sequence[int],
        given: Arrays,
        patience: float = math.inf,
    ) -> dict[str, Array]:
        """`given`, and all that the nodes compute from it on the first worker that manages."""
        piece = cutter.cut(nodes, given, outputs=cutter.tensors_of(nodes))
        if piece.outputs:
            with self.saved(piece) as path:
                for worker in workers:
                    self.step("computing intermediate values")
                    if outputs := self.attempt(
                        worker, path, [piece.feed], patience=patience
                    ).outputs:
                        return {**given, **dict(zip(piece.outputs, outputs, strict=True))}
        return dict(given)

    def side_by_side(
        self,
        workers: Sequence[Worker],
        subgraphs: Sequence[Subgraph],
        runs: Sequence[Sequence[Arrays]],
    ) -> list[list[Arrays]] | None:
        """Each run has a feed for each subgraph, and gives its outputs. That takes one build."""
        self.step("comparing the graph piece by piece")
        named = {f"part{at}_": subgraph for at, subgraph in enumerate(subgraphs)}
        feeds = [
            {key + n: x for key, feed in zip(named, run, strict=True) for n, x in feed.items()}
            for run in runs
        ]
        with tempfile.TemporaryDirectory(dir=self.folder, ignore_cleanup_errors=True) as folder:
            path = side_by_side(named, Path(folder, "pieces.onnx"))
            for worker in workers:
                found = attempt(
                    worker, path, feeds, runs=len(feeds), timeout=self.timeout_for(worker)
                )
                if found.runs:
                    arrays = map(iter, found.runs)
                    return [[{n: next(a) for n in s.outputs} for s in subgraphs] for a in arrays]
        return None


def deviation(actual: Array, expected: Array) -> float:
    """The largest scaled error, in multiples of the default tolerance. Infinite if unlike."""
    comparison = compare_outputs({"": actual}, {"": expected})
    error = comparison.results[0].max_scaled_error
    if error is None or not is_float(expected):
        return math.inf if comparison.faults else 0
    return error / default_factor(expected)


def largest_deviation(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    shared = actual.keys() & expected.keys()
    return max((deviation(actual[name], expected[name]) for name in shared), default=0)

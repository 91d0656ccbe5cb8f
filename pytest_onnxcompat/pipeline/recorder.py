"""Keeping what one test gives its backends, for `onnxcompat replay`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..compare.outputs import is_float
from ..core.attribution import fault_of
from ..core.environment import current_environment, installed_version
from ..core.files import BadFile
from ..core.outcome import Outcome
from ..core.recording import Arrays, LiveModel, Recording
from ..core.result import Cell, Stage, StageError
from ..core.row import Row
from ..core.text import describe_error
from ..core.tolerance import Tolerance
from ..execute.timing import with_eager_time
from ..recordings.manifest import Answers, Check, Manifest
from ..recordings.writing import RowWriter
from ..verdict.judge import Judge
from . import stages
from .cells import Cells
from .plan import Plan, unknown_outputs
from .resources import Resources

OWN_ASSERTIONS = "the test has its own assertions, which need its code: run it with pytest"


class Recorder:
    """Stands between an item and the pipeline. A failure to write changes no cell."""

    def __init__(self, root: Path, plan: Plan, resources: Resources) -> None:
        self._root, self._plan, self._resources = root, plan, resources
        self._writers: dict[Row, RowWriter] = {}
        self._tolerances: list[Tolerance] = []
        self._output_names: set[str] = set()
        self.skipped: str | None = None  # by pytest, and so for every backend
        self.problem: str | None = None

    def check(
        self,
        source: stages.Source,
        tolerances: Sequence[Tolerance],
        judge: Judge,
        resources: Resources,
        outcome: Outcome,
        *more: Any,
    ) -> Cell:
        """As `stages.check`, also for a backend that cannot be asked here."""
        __tracebackhide__ = True
        made = None
        try:
            with outcome.catching():
                made = source()
        except Exception as error:
            faults = [*outcome.faults, fault_of(error, outcome.reached)]
            self._keep(judge.row, replace(outcome, faults=faults))
            raise
        if made and resources.settings.measures_latency:
            made = with_eager_time(*made), made[1]
        self._keep(judge.row, outcome, *made or ())
        self._tolerances += tolerances
        self._output_names.update(outcome.output_names)
        if skip := Cells(self._plan, resources).early_skip(judge.row):
            return skip
        return stages.check(
            partial(stages.given, made), tolerances, judge, resources, outcome, *more
        )

    def begin(self) -> list[str]:
        """What stays should this process die."""
        with self._writing():
            manifest = replace(self._manifest(self._plan.row), has_crashed=True)
            return [RowWriter(self._root).finish(manifest)]
        return []

    def finish(self, cells: Cells, has_finished: bool) -> list[str]:
        """Returns the names of the folders."""
        plan = self._plan
        # A replay finds these for itself, in the tolerances of its own backends.
        repeated = set(unknown_outputs(self._tolerances, self._output_names))
        faults = tuple(fault for fault in cells.own_faults if fault.message not in repeated)
        if own := cells.of_own_assertions:
            early = [
                replace(f, has_marker=False) for f in own.faults if _is_before_backend(f.stage)
            ]
            outcome = Outcome(exporter=own.exporter, opset=own.opset, faults=early)
            outcome.reached = early[0].stage if early else outcome.reached
            outcome.skipped = None if early else OWN_ASSERTIONS
            self._keep(replace(plan.row, name=own.name, transform=None), outcome)
        skipped = self.skipped
        if not (self._writers or faults or skipped):
            skipped = OWN_ASSERTIONS if plan.has_own_assertions else plan.skip_reason
        names = []
        with self._writing():
            if (faults or skipped or not self._writers) and plan.row not in self._writers:
                self._writers[plan.row] = RowWriter(self._root)
            for position, (row, writer) in enumerate(self._writers.items()):
                manifest = replace(self._manifest(row), position=position, rows=len(self._writers))
                manifest = replace(manifest, has_finished=has_finished)
                if row == plan.row:
                    manifest = replace(manifest, faults=faults, skipped=skipped)
                names.append(writer.finish(manifest))
        return names

    def _keep(
        self,
        row: Row,
        outcome: Outcome,
        recording: Recording | None = None,
        live: LiveModel | None = None,
    ) -> None:
        check = Check(
            recording=recording,
            answers=_answers(recording, live) if recording and live else (),
            exporter=outcome.exporter,
            opset=outcome.opset,
            export_reused=outcome.export_reused,
            transform=outcome.transform,
            output_names=tuple(outcome.output_names),
            notes=tuple(outcome.notes),
            reached=outcome.reached,
            faults=tuple(outcome.faults),
            skipped=outcome.skipped,
            graph=None if recording else outcome.graph,
        )
        with self._writing():
            self._writers[row] = RowWriter(self._root)
            self._writers[row].add(check)

    def _manifest(self, row: Row) -> Manifest:
        plan, workers = self._plan, self._resources.pool.workers.values()
        # A gap's runtime is judged where it is replayed. That machine may lack any other package.
        runtimes = {name for worker in workers for name in worker.backend.distributions}
        affected = {n for marker in plan.markers if marker.gap for n in marker.gap.packages}
        versions = {name: installed_version(name) for name in sorted(affected - runtimes)}
        packages = {name: version for name, version in versions.items() if version}
        return Manifest(
            row,
            plan.row,
            self._resources.settings.seed,
            {**current_environment(None).packages, **packages},
            backend=plan.variant.backend if plan.has_own_assertions else None,
            markers=tuple(plan.markers),
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (BadFile, OSError, StageError, TypeError, ValueError) as error:
            self.problem = f"{self._plan.row.key} could not be recorded: {describe_error(error, 1)}"


def _is_before_backend(stage: Stage) -> bool:
    return stage.order < Stage.LOAD.order


def _answers(recording: Recording, live: LiveModel) -> tuple[Answers, ...]:
    earlier = _answers(recording.before, live.before) if recording.before and live.before else ()
    return (*earlier, Answers(live.is_random, _InFloat64(recording, live)))


class _InFloat64(Mapping[str, Arrays]):
    """Without these a replay would fail what pytest excuses as rounding. Computed one at a time."""

    def __init__(self, recording: Recording, live: LiveModel) -> None:
        self._live = live
        is_lowered = recording.transform and all(map(recording.precision_of, recording.outputs))
        is_needed = not is_lowered and recording.cases[0].postprocessed is None
        self._cases = {case.name: case for case in recording.cases if is_needed}

    def __getitem__(self, name: str) -> Arrays:
        return {n: x for n, x in self._live.in_float64(self._cases[name]).items() if is_float(x)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._cases)

    def __len__(self) -> int:
        return len(self._cases)

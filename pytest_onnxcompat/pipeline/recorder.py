"""Keeping what one test gives its backends, for `onnxcompat replay`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path

from ..compare.cases import Comparer
from ..compare.outputs import is_float
from ..core.environment import current_environment, installed_version
from ..core.files import BadFile
from ..core.outcome import Outcome
from ..core.recording import Arrays, LiveModel, Recording
from ..core.result import Runtime, Stage, StageError, Status
from ..core.row import Row
from ..core.text import describe_error
from ..execute.backend import Prepared
from ..execute.timing import eager_time
from ..recordings.manifest import Answers, Check, Manifest
from ..recordings.writing import RowWriter
from .cells import Cells
from .plan import Plan
from .resources import Resources

OWN_ASSERTIONS = "the test has its own assertions, which need its code: run it with pytest"
# The fields that a stored check has in common with an outcome.
KEPT_OF_OUTCOME = {field.name for field in fields(Check)} & {
    field.name for field in fields(Outcome)
}


class Recorder:
    """Writes down one item's prepared checks. A failure to write changes no cell."""

    def __init__(self, root: Path, plan: Plan, resources: Resources) -> None:
        self._root, self._plan, self._resources = root, plan, resources
        self._writers: dict[Row, RowWriter] = {}
        self.skipped: str | None = None  # by pytest, and so for every backend
        self.problem: str | None = None

    def keep(self, row: Row, prepared: Prepared) -> Prepared:
        """Returns the check with eager torch's time in it, where the run measures latency."""
        outcome, comparer = prepared.outcome, prepared.comparer
        if comparer and self._resources.settings.measures_latency:
            timed = replace(comparer.recording, eager_time=eager_time(comparer))
            comparer = replace(comparer, recording=timed)
        check = Check(
            recording=comparer.recording if comparer else None,
            answers=tuple(map(_answers, comparer.parts)) if comparer else (),
            graph=None if comparer else prepared.graph,
            output_names=prepared.output_names,
            **{name: getattr(outcome, name) for name in KEPT_OF_OUTCOME},
        )
        with self._writing():
            self._writers[row] = RowWriter(self._root)
            self._writers[row].add(check)
        return replace(prepared, comparer=comparer)

    def begin(self) -> list[str]:
        """What stays should this process die."""
        with self._writing():
            manifest = replace(self._manifest(self._plan.row), has_crashed=True)
            return [RowWriter(self._root).finish(manifest)]
        return []

    def finish(self, cells: Cells, has_finished: bool) -> list[str]:
        """Returns the names of the folders."""
        plan, faults = self._plan, tuple(cells.own_faults)
        if own := cells.of_own_assertions:
            # Only a failure before any backend holds for the backends of a replay too.
            early = [f for f in own.faults if f.stage.order < Stage.LOAD.order]
            outcome = Outcome(
                own.exporter,
                own.opset,
                reached=early[0].stage if early else Stage.REFERENCE,
                faults=tuple(replace(fault, has_marker=False) for fault in early),
                skipped=None if early else OWN_ASSERTIONS,
            )
            self.keep(replace(plan.row, name=own.name, transform=None), Prepared(outcome))
        skipped = self.skipped
        if not (self._writers or faults or skipped):
            skipped = OWN_ASSERTIONS if plan.has_own_assertions else plan.skip_reason
        passes = {
            cell.model: {
                cell.backend.partition("==")[0]: Runtime(cell.runtime, cell.runtime_version)
            }
            for cell in cells.all
            if cell.status is Status.PASS and cell.runtime and cell.runtime_version
        }
        names = []
        with self._writing():
            if (faults or skipped or not self._writers) and plan.row not in self._writers:
                self._writers[plan.row] = RowWriter(self._root)
            for position, (row, writer) in enumerate(self._writers.items()):
                manifest = replace(self._manifest(row), position=position, rows=len(self._writers))
                manifest = replace(
                    manifest, has_finished=has_finished, passed_on=passes.get(row.key, {})
                )
                if row == plan.row:
                    manifest = replace(manifest, faults=faults, skipped=skipped)
                names.append(writer.finish(manifest))
        return names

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


def _answers(part: Comparer) -> Answers:
    assert part.live is not None
    return Answers(part.live.is_random, _InFloat64(part.recording, part.live))


class _InFloat64(Mapping[str, Arrays]):
    """Without these a replay would fail what pytest excuses as rounding. Computed one at a time."""

    def __init__(self, recording: Recording, live: LiveModel) -> None:
        self._live = live
        is_lowered = recording.transform and all(map(recording.precision_of, recording.outputs))
        is_needed = not is_lowered and recording.cases[0].postprocessed is None
        cases = (*recording.cases, *recording.second_round)
        self._cases = {case.name: case for case in cases if is_needed}

    def __getitem__(self, name: str) -> Arrays:
        return {n: x for n, x in self._live.in_float64(self._cases[name]).items() if is_float(x)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._cases)

    def __len__(self) -> int:
        return len(self._cases)

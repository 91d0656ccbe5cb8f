"""One recorded test on each backend: what `item.py` is to a live one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..compare.cases import blamed_on_randomness
from ..core.attribution import fault_of
from ..core.files import BadFile
from ..core.outcome import Outcome
from ..core.recording import Arrays, Case
from ..core.result import Cell, Fault, mistake
from ..core.row import Row
from ..core.tolerance import Tolerance
from ..pipeline import stages
from ..pipeline.cells import Cells
from ..pipeline.plan import Plan, Variant, unknown_outputs
from ..pipeline.resources import Resources
from ..recordings.manifest import Answers, Check, Manifest
from ..recordings.reading import OpenRow
from ..verdict.markers import narrowed
from .without_code import OTHER_BACKEND, Metrics, WithoutCode


@dataclass(frozen=True)
class RecordedModel:
    """The answers of a live model that could be written down."""

    answers: Sequence[Answers]  # the last are its own

    @property
    def is_random(self) -> bool:
        return self.answers[-1].is_random

    @property
    def before(self) -> RecordedModel | None:
        return RecordedModel(self.answers[:-1]) if self.answers[:-1] else None

    def postprocessed(self, case: Case, outputs: Arrays) -> Arrays:
        raise LookupError("a recording holds no code")

    def in_float64(self, case: Case) -> Arrays:
        return self.answers[-1].in_float64.get(case.name, {})

    def explained(self, fault: Fault, case: Case, actual: Arrays) -> Fault:
        return blamed_on_randomness(fault) if self.is_random and fault.output in actual else fault

    def median_seconds(self, case: Case) -> None:
        return None

    def trace(self, case: Case) -> None:
        return None

    def write_unoptimized_graph(self, folder: Path) -> None:
        return None


@dataclass(frozen=True)
class Replayed:
    """What would be one item in pytest."""

    node_id: str
    cells: Sequence[Cell]


def replay_test(rows: Sequence[OpenRow], resources: Resources, metrics: Metrics) -> list[Replayed]:
    """`rows` are all of one test."""
    # A check that fixes its exporter or opset was recorded for each that the run listed.
    done: dict[tuple[Row, str], Cell] = {}
    rows = sorted(rows, key=lambda row: (row.manifest.item.key, row.manifest.position))
    replayed = []
    for _, group in itertools.groupby(rows, lambda row: row.manifest.item):
        own = list(group)
        items = [_Item(own[0].manifest, name, resources) for name in resources.settings.backends]
        for row in own:
            with row.unpacked():
                for item in items:
                    item.check(row.manifest, metrics, done)
        replayed += [item.concluded([row.manifest for row in own]) for item in items]
    return replayed


class _Item:
    def __init__(self, manifest: Manifest, backend: str, resources: Resources) -> None:
        item, self._backend, self._resources = manifest.item, backend, resources
        variant = Variant(backend, item.exporter, item.opset, item.transform)
        self._plan = Plan(item.test, variant, *narrowed(manifest.markers, backend))
        self._cells = Cells(self._plan, resources, manifest)
        self._skip = self._cells.early_skip()
        self._tolerances: list[Tolerance] = []
        self._output_names: set[str] = set()

    def check(
        self, manifest: Manifest, metrics: Metrics, done: dict[tuple[Row, str], Cell]
    ) -> None:
        if self._skip or not manifest.check or manifest.backend not in (None, self._backend):
            return
        check, key = manifest.check, (manifest.row, self._backend)
        tolerances = [t for t in self._plan.tolerances if t.is_for(check.transform)]
        self._tolerances += tolerances
        self._output_names.update(check.output_names)
        if key not in done:
            done[key] = self._cell(manifest.row, check, tolerances, metrics)
        self._cells.add(done[key])

    def concluded(self, manifests: Sequence[Manifest]) -> Replayed:
        cells = self._cells
        own = [manifest for manifest in manifests if manifest.backend in (None, self._backend)]
        if self._skip:
            cells.add(self._skip)
        elif not own:
            cells.add_skip(OTHER_BACKEND)
        else:
            for fault in self._own_faults(own):
                cells.add_fault(fault)
            for manifest in own:
                if manifest.has_crashed:
                    cells.add(cells.if_crashed())
                if manifest.skipped:
                    cells.add_skip(manifest.skipped)
        return Replayed(Row(self._plan.test, transform=self._plan.variant.id).key, cells.all)

    def _own_faults(self, manifests: Sequence[Manifest]) -> Iterator[Fault]:
        yield from (fault for manifest in manifests for fault in manifest.faults)
        # With rows filtered out, an output that seems unknown may be one of theirs.
        if sum(m.has_finished for m in manifests) == manifests[0].rows:
            for problem in unknown_outputs(self._tolerances, self._output_names):
                yield mistake(problem).faults[0]

    def _cell(
        self, row: Row, check: Check, tolerances: Sequence[Tolerance], metrics: Metrics
    ) -> Cell:
        outcome = Outcome(exporter=check.exporter, opset=check.opset, transform=check.transform)
        outcome.skipped, outcome.export_reused = check.skipped, check.export_reused
        outcome.faults, outcome.notes = [*check.faults], [*check.notes]
        outcome.graph = check.recording.graph if check.recording else check.graph
        outcome.output_names, judge = check.output_names, self._cells.judge(row)
        made, review = None, None
        with outcome.stage(check.reached):
            if check.recording:
                part = WithoutCode(check.recording, tolerances, metrics)
                made, review = (part.recording, RecordedModel(check.answers)), part.review
                tolerances, judge = part.tolerances, replace(judge, gaps=part.lenient(judge.gaps))
        source = partial(stages.given, made)
        try:
            return stages.check(source, tolerances, judge, self._resources, outcome, review=review)
        except BadFile:
            raise
        except Exception as error:  # as in pytest, it costs one cell and not the run
            outcome.faults.append(fault_of(error, outcome.reached))
            return self._cells.judged(judge, outcome)

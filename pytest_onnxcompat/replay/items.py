"""One recorded test on each backend: what `pipeline/item.py` is to a live one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..compare.cases import blamed_on_randomness
from ..core.files import BadFile
from ..core.outcome import Outcome
from ..core.recording import Array, Arrays, Case
from ..core.result import Cell, Fault
from ..core.row import Row
from ..execute.backend import Prepared
from ..pipeline import stages
from ..pipeline.cells import Cells
from ..pipeline.plan import Plan, Variant
from ..pipeline.recorder import KEPT_OF_OUTCOME
from ..pipeline.resources import Resources
from ..recordings.manifest import Answers, Check, Manifest
from ..recordings.reading import OpenRow
from ..verdict.markers import narrowed
from .without_code import Metrics, comparer_for, gaps_for

_OTHER_BACKEND = (
    "the test asks for onnx_backend, so it may behave differently on each backend, and it was "
    "not recorded for this one"
)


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

    def scatters(self, case: Case, output: str) -> Iterator[Array]:
        return iter(())

    def explained(self, fault: Fault, case: Case, actual: Arrays) -> Fault:
        return blamed_on_randomness(fault) if self.is_random and fault.output in actual else fault

    def median_seconds(self, case: Case) -> None:
        return None

    def trace(self, case: Case) -> None:
        return None


@dataclass(frozen=True)
class Replayed:
    """What would be one item in pytest."""

    node_id: str
    cells: Sequence[Cell]


Keep = Callable[[Replayed], None]


def replay_test(
    rows: Sequence[OpenRow], resources: Resources, metrics: Metrics, keep: Keep
) -> list[Replayed]:
    """`rows` are all of one test. `keep` gets each item as it grows, in case of an interruption."""
    # A check that fixes its exporter or opset was recorded for each that the run listed.
    done: dict[tuple[Row, str], Cell] = {}
    rows = sorted(rows, key=lambda row: (row.manifest.item.key, row.manifest.position))
    replayed = []
    for _, group in itertools.groupby(rows, lambda row: row.manifest.item):
        own = list(group)
        manifest = own[0].manifest
        try:
            of_test = resources.for_test(manifest.markers)
        except ValueError as error:
            raise BadFile(f"the recording of {manifest.item.test}: onnx_options: {error}") from None
        items = [_Item(manifest, name, of_test, keep) for name in resources.settings.backends]
        for row in own:
            with row.unpacked():
                for item in items:
                    item.check(row.manifest, metrics, done)
        replayed += [item.concluded([row.manifest for row in own]) for item in items]
    return replayed


class _Item:
    def __init__(self, manifest: Manifest, backend: str, resources: Resources, keep: Keep) -> None:
        item, self._backend, self._resources = manifest.item, backend, resources
        variant = Variant(backend, item.exporter, item.opset, item.transform)
        self._plan = Plan(item.test, variant, *narrowed(manifest.markers, backend))
        self._cells = Cells(self._plan, resources, manifest)
        self._node_id = Row(item.test, transform=variant.id).key
        self._cells.on_change = lambda cells: keep(Replayed(self._node_id, cells))
        self._skip = self._cells.early_skip()

    def check(
        self, manifest: Manifest, metrics: Metrics, done: dict[tuple[Row, str], Cell]
    ) -> None:
        if self._skip or not manifest.check or manifest.backend not in (None, self._backend):
            return
        if (key := (manifest.row, self._backend)) not in done:
            done[key] = self._cell(manifest, manifest.check, metrics)
        self._cells.add_check(done[key], manifest.check.output_names)

    def concluded(self, manifests: Sequence[Manifest]) -> Replayed:
        cells = self._cells
        own = [manifest for manifest in manifests if manifest.backend in (None, self._backend)]
        if self._skip:
            cells.add(self._skip)
        elif not own:
            cells.add_skip(_OTHER_BACKEND)
        else:
            for fault in (fault for manifest in own for fault in manifest.faults):
                cells.add_fault(fault)
            # With rows filtered out, an output that seems unknown may be one of theirs.
            if sum(manifest.has_finished for manifest in own) == own[0].rows:
                cells.add_unknown_outputs()
            for manifest in own:
                if manifest.has_crashed:
                    cells.add(cells.if_crashed())
                if manifest.skipped:
                    cells.add_skip(manifest.skipped)
        return Replayed(self._node_id, cells.all)

    def _cell(self, manifest: Manifest, check: Check, metrics: Metrics) -> Cell:
        outcome = Outcome(**{name: getattr(check, name) for name in KEPT_OF_OUTCOME})
        prepared = Prepared(outcome, graph=check.graph)
        if recording := check.recording:
            tolerances = self._plan.tolerances_for(check.transform)
            comparer = comparer_for(recording, RecordedModel(check.answers), tolerances, metrics)
            prepared = Prepared(outcome, comparer, recording.graph)
        prepared = replace(prepared, passed_on=manifest.passed_on)
        gaps = gaps_for(prepared.comparer, self._plan.gaps)
        judge = replace(self._cells.judge(manifest.row), gaps=gaps)
        cell, executed = stages.check(prepared, judge, self._resources, self._cells.keep)
        # A damaged recording ends the run. As in pytest, any other exception costs one cell.
        if isinstance(executed.outcome.error, BadFile):
            raise executed.outcome.error
        return cell

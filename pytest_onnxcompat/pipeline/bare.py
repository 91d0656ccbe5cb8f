"""From a graph with no torch model behind it to a recording."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..backends.evaluator import EvaluatorBackend
from ..backends.isolation.worker import Worker
from ..backends.pool import WorkerPool, family_of
from ..compare.cases import Comparer
from ..core.files import BadFile
from ..core.outcome import Outcome
from ..core.recording import Array, Case, Graph, Recording
from ..core.result import Cause, Stage
from ..execute.witnesses import Witnesses
from ..graph.binding import bind_transformed
from ..graph.validate import check_graph, fits
from ..transforms.applying import Shipper, audited
from ..transforms.audit import Audit


@dataclass
class BareGraph:
    graph: Graph
    cases: Sequence[Case]  # those without outputs get a reference's
    pool: WorkerPool
    references: Sequence[str]  # witnesses, the preferred one first
    are_generated: bool
    shipped: Graph | None = None  # what is checked, where `graph` is only the reference for it
    repairs: tuple[str, ...] = ()
    _audit: Audit | None = field(default=None, init=False)
    undecided: list[Worker] = field(default_factory=list)  # the backends that got no verdict

    def record(self, worker: Worker, outcome: Outcome) -> tuple[Recording, None]:
        graph = outcome.graph = self.shipped or self.graph
        outcome.opset, outcome.runtime = graph.opset, worker.runtime()
        with outcome.stage(Stage.VALIDATE):
            check_graph(graph)
        sides = (self.graph.inputs, self.graph.outputs)
        inputs, outputs = ({info.name: info.name for info in side} for side in sides)
        recording = Recording(self.graph, inputs, outputs, tuple(self.cases))
        if not inputs:
            outcome.notes.append("the graph has no inputs, so it always computes the same result")
        elif self.are_generated:
            outcome.notes.append(f"on {recording.describe(self.cases[0])}")
        with outcome.stage(Stage.REFERENCE):
            if not all(case.outputs for case in self.cases):
                recording = self._completed(recording, worker)
        with outcome.stage(Stage.VALIDATE):
            if self.shipped:
                recording = replace(bind_transformed(recording, graph), untransformed=recording)
            self._audit = self._audit or Shipper(self.pool.for_transforms).audit(recording)
        return audited(replace(recording, unchecked=self.repairs), self._audit), None

    def cross_examine(self, worker: Worker, comparer: Comparer, outcome: Outcome) -> None:
        """Withdraw the mismatches that rest on nothing but a doubtful reference."""
        reference = comparer.recording.reference
        for given, case in zip(self.cases, comparer.recording.cases, strict=True):
            outputs = outcome.wrong_outputs.get(case.name)
            if not reference or given.outputs or outputs is None or self._defy_graph(outputs):
                continue
            allies = self._allies(worker, comparer, case, outputs)
            is_doubtful = isinstance(self._witnesses.workers[reference].backend, EvaluatorBackend)
            if allies is None or not (allies or is_doubtful):
                continue
            mismatches = [
                f for f in outcome.faults if f.probe == case.name and f.cause is Cause.MISMATCH
            ]
            outcome.faults = [fault for fault in outcome.faults if fault not in mismatches]
            del outcome.wrong_outputs[case.name]
            if allies and is_doubtful:
                ally, theirs = next(iter(allies.items()))
                agreed = comparer.compare(self._expecting(case, theirs), outputs).results
                outcome.outputs = [*(o for o in outcome.outputs if o.probe != case.name), *agreed]
                outcome.notes.append(
                    f"on {case.name}, {reference} is alone with its result, so {ally}'s is expected"
                )
            else:
                doubt = (
                    f"{next(iter(allies))} agrees with the backend"
                    if allies
                    else "it is not always right"
                )
                self.undecided.append(worker)
                outcome.skipped = (
                    f"undecided: only {reference} objects, and {doubt}. Give --inputs and "
                    f"--outputs, add a backend, or choose a --reference\n{mismatches[0].message}"
                )

    @cached_property
    def _witnesses(self) -> Witnesses:
        known = [worker.backend for worker in self.pool.witnesses.values()]
        selected = {n: w for n, w in self.pool.selected.items() if w.backend not in known}
        named = {name: self.pool.witnesses[name] for name in self.references}
        return Witnesses(self.graph, self.cases, {**named, **selected})

    def _completed(self, recording: Recording, worker: Worker) -> Recording:
        obstacles = []
        for name in self.references:
            # A runtime that is compared with itself would pass whatever it does.
            is_itself = not self.shipped and family_of(self.pool.witnesses[name]) == family_of(
                worker
            )
            answer = "is the same runtime" if is_itself else self._witnesses.ask(name)
            if isinstance(answer, str):
                obstacles.append(f"{name} {answer}")
                continue
            cases = tuple(
                c if c.outputs else self._expecting(c, answer[c.name]) for c in self.cases
            )
            source = f"{self.graph.path.name} on " if self.shipped else ""
            note = f"the expected outputs are those of {source}{name}"
            return replace(recording, cases=cases, notes=(note,), reference=name)
        if self.shipped:
            raise BadFile(f"the reference {self.graph.path} gives no outputs: {obstacles[0]}")
        return replace(recording, notes=(f"there is no reference: {'; '.join(obstacles)}",))

    def _allies(
        self, worker: Worker, comparer: Comparer, case: Case, outputs: Sequence[Array]
    ) -> dict[str, Sequence[Array]] | None:
        """The other runtimes that agree with the backend. None if any bears out the reference."""
        wrong = {fault.output for fault in comparer.compare(case, outputs).faults}
        allies = {}
        for name, witness in self._witnesses.workers.items():
            if witness is worker or name == comparer.recording.reference:
                continue
            if isinstance(answer := self._witnesses.ask(name), str):
                continue
            theirs = answer[case.name]
            if wrong - {fault.output for fault in comparer.compare(case, theirs).faults}:
                return None
            agrees = not comparer.compare(self._expecting(case, theirs), outputs).faults
            if agrees and family_of(witness) != family_of(worker):
                allies[name] = theirs
        return allies

    def _defy_graph(self, outputs: Sequence[Array]) -> bool:
        """Whether they are not of the declared types, for which no witness is needed."""
        pairs = zip(self.graph.outputs, outputs, strict=True)
        return not all(fits(info, array) for info, array in pairs)

    def _expecting(self, case: Case, outputs: Sequence[Array]) -> Case:
        return replace(case, outputs=self.graph.named(outputs))

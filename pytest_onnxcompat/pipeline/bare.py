"""The stage `prepare` for a graph with no torch model: another runtime says what is expected."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from ..backends.builtin import is_pinned
from ..backends.evaluator import EvaluatorBackend
from ..backends.isolation.worker import Worker
from ..backends.pool import WorkerPool, family_of
from ..compare.cases import Comparer
from ..compare.outputs import Comparison, is_float
from ..compare.scorecard import Scorecard
from ..core.files import BadFile
from ..core.outcome import Outcome, Tracker
from ..core.recording import Array, Case, Graph, Recording
from ..core.result import Stage
from ..core.text import natural_order, some_of
from ..core.tolerance import Tolerance
from ..execute.backend import Prepared
from ..execute.witnesses import Attempt, attempt, runtime_if_any
from ..graph.binding import bind_transformed
from ..graph.model import nested, read_model
from ..graph.validate import check_graph, fits
from ..transforms.applying import audited, run_audit
from ..transforms.audit import Audit

_ROUNDING_ROOM = 10  # a backend may be this many times as far off as rounding puts the reference


@dataclass
class BareGraph:
    graph: Graph
    cases: Sequence[Case]  # those without outputs get a reference's
    pool: WorkerPool
    references: Sequence[str]  # the names of witnesses, the preferred one first
    are_generated: bool
    shipped: Graph | None = None  # what is checked, where `graph` is only the reference for it
    repairs: tuple[str, ...] = ()
    _audit: Audit | None = None
    _attempts: dict[Worker, Attempt] = field(default_factory=dict)

    def prepare(self, worker: Worker, tolerances: Sequence[Tolerance]) -> Prepared:
        graph, comparer = self.shipped or self.graph, None
        sides = (self.graph.inputs, self.graph.outputs)
        inputs, outputs = ({info.name: info.name for info in side} for side in sides)
        recording = Recording(self.graph, inputs, outputs, tuple(self.cases))
        with Tracker(Outcome(opset=graph.opset)) as tracker:
            with tracker.stage(Stage.VALIDATE):
                tracker.add(notes=check_graph(graph, is_users=True))
            if not inputs:
                note = "the graph has no inputs, so it always computes the same result"
                tracker.add(notes=(note,))
            elif self.are_generated:
                made_up = recording.describe(self.cases[0])
                tracker.add(notes=(f"it ran on {made_up} inputs, since none were given",))
                tracker.add(unchecked=tuple(_beyond_generated(self.graph)))
            with tracker.stage(Stage.REFERENCE):
                if not all(case.outputs for case in self.cases):
                    recording = self._with_expected_outputs(recording, worker)
            with tracker.stage(Stage.VALIDATE):
                if self.shipped:
                    recording = replace(bind_transformed(recording, graph), untransformed=recording)
                self._audit = self._audit or run_audit(recording, self.pool.for_transforms)
            recording = audited(replace(recording, unchecked=self.repairs), self._audit)
            comparer = Comparer(recording, None, tolerances)
            if recording.reference and self.references[1:]:  # one that the user chose is believed
                comparer = _Vote(recording, None, tolerances, bare=self, worker=worker)
        return Prepared(tracker.outcome, comparer, graph)

    def ask(self, witness: Worker) -> Mapping[str, Sequence[Array]]:
        """Its outputs by case. Empty if it cannot run the graph."""
        if witness not in self._attempts:
            feeds = [case.inputs for case in self.cases]
            self._attempts[witness] = attempt(witness, self.graph.path, feeds, runs=len(feeds))
        runs = self._attempts[witness].runs
        return {case.name: outputs for case, outputs in zip(self.cases, runs, strict=False)}

    def expecting(self, case: Case, outputs: Sequence[Array]) -> Case:
        return replace(case, outputs=self.graph.named(outputs))

    def shaken(self, witness: Worker, case: Case) -> Sequence[Array] | None:
        """Its outputs once each float of the inputs has moved to a neighbouring one."""
        generator, feed = np.random.default_rng(0), dict(case.inputs)
        for name, x in case.inputs.items():
            if is_float(x):  # whole numbers are exact, and may well be indices
                ways = generator.choice([-np.inf, np.inf], x.shape).astype(x.dtype)
                feed[name] = np.where(x == np.floor(x), x, np.nextafter(x, ways))
        return attempt(witness, self.graph.path, [feed]).outputs

    def _is_chosen_release(self, witness: Worker, worker: Worker) -> bool:
        """Whether the user asks to hold a pinned release to another one, the installed."""
        if self.references[1:] or not is_pinned(worker.backend):
            return False
        own, theirs = runtime_if_any(worker), runtime_if_any(witness)
        return bool(own and theirs and own.version != theirs.version)

    def _with_expected_outputs(self, recording: Recording, worker: Worker) -> Recording:
        obstacles = []
        for witness in (self.pool.witnesses[name] for name in self.references):
            # A runtime that is compared with itself would pass whatever it does.
            is_same = not self.shipped and family_of(witness) == family_of(worker)
            if is_same and not self._is_chosen_release(witness, worker):
                obstacles.append(f"{witness.name} is the same runtime")
            elif answer := self.ask(witness):
                cases = [c if c.outputs else self.expecting(c, answer[c.name]) for c in self.cases]
                source = f"{self.graph.path.name} on " if self.shipped else ""
                note = f"the expected outputs are those of {source}{witness.name}"
                return replace(recording, cases=tuple(cases), notes=(note,), reference=witness.name)
            else:
                why = self._attempts[witness].obstacle.partition("\n")[0]
                obstacles.append(f"{witness.name} cannot run it ({why})")
        if self.shipped:
            raise BadFile(f"the reference {self.graph.path} gives no outputs: {obstacles[0]}")
        return replace(recording, notes=(f"there is no reference: {'; '.join(obstacles)}",))


def _beyond_generated(graph: Graph) -> Iterator[str]:
    """What one generated input does not show."""
    advice = "To check more, give several --inputs"
    if open_inputs := [
        info.name
        for info in graph.inputs
        if info.shape is None or not all(isinstance(size, int) for size in info.shape)
    ]:
        yield f"the dynamic axes of {some_of(open_inputs)} were run at one size only. {advice}"
    if integers := [info.name for info in graph.inputs if "int" in (info.dtype or "")]:
        yield f"the generated integers in {some_of(integers)} were only 0 and 1. {advice}"
    if any(node.op_type == "If" for node in nested(read_model(graph.path), onnx.NodeProto)):
        yield f"the graph has an If, of which one input may take only one side. {advice}"


def _is_later_release(one: Worker, other: Worker) -> bool:
    if family_of(one) != family_of(other):
        return False
    own, theirs = runtime_if_any(one), runtime_if_any(other)
    return bool(own and theirs and natural_order(own.version) > natural_order(theirs.version))


@dataclass(frozen=True, kw_only=True)
class _Vote(Comparer):
    """The reference is only another runtime. Where the backend differs from it, others vote."""

    bare: BareGraph
    worker: Worker

    @property
    def _reference(self) -> Worker:
        return self.bare.pool.witnesses[self.recording.reference or ""]

    @property
    def _is_doubtful(self) -> bool:
        return isinstance(self._reference.backend, EvaluatorBackend)

    def compare(
        self, case: Case, outputs: Sequence[Array], scorecard: Scorecard | None = None
    ) -> Comparison:
        found, reference = super().compare(case, outputs, scorecard), self.recording.reference
        is_given = any(given.outputs for given in self.bare.cases if given.name == case.name)
        # No vote is needed on the user's own outputs, or on those that defy the declared types.
        if not found.faults or is_given or not all(map(fits, self.bare.graph.outputs, outputs)):
            return found
        allies = self._allies(case, outputs, {fault.output for fault in found.faults})
        if allies is None or not (allies or self._is_doubtful or self._is_rounding(case, found)):
            return found
        if allies and self._is_doubtful:
            name, theirs = allies[0].name, self.bare.ask(allies[0])[case.name]
            note = (
                f"on {case.name}, {reference} is alone with its result, so {name} was the reference"
            )
            agreed = super().compare(self.bare.expecting(case, theirs), outputs)
            return replace(agreed, notes=(note,))
        doubt = "it is not always right" if self._is_doubtful else "rounding moves its own as far"
        doubt = f"{allies[0].name} agrees with the backend" if allies else doubt
        message = (
            f"undecided: only {reference} objects to its result, and {doubt}. Give --inputs and "
            f"--outputs, add a backend, or choose a --reference\n{found.faults[0].message}\n"
            f"on {self.recording.describe(case)}"
        )
        return replace(found, faults=(replace(found.faults[0], message=message),), is_binding=False)

    def reservations(self, set_aside: Comparison | None) -> Outcome:
        stars = [
            f"{later.name} is a later release and differs from {self.recording.reference}, which "
            "may share a bug with this one. To decide, give --inputs and --outputs"
            for later in (self._later_dissenters() if self._is_doubtful else ())
        ]
        skipped = set_aside.faults[0].message if set_aside else None
        return Outcome(skipped=skipped, unchecked=tuple(stars[:1]))

    def _later_dissenters(self) -> Iterator[Worker]:
        bare = self.bare
        given = {case.name for case in bare.cases if case.outputs}
        cases = [case for case in self.recording.cases if case.name not in given]
        for other in bare.pool.other_releases(self.worker):
            theirs = _is_later_release(other, self.worker) and bare.ask(other)
            if theirs and any(Comparer.compare(self, c, theirs[c.name]).faults for c in cases):
                yield other

    def _is_rounding(self, case: Case, found: Comparison) -> bool:
        """Whether the reference is about as far from itself, when its inputs round otherwise."""
        if (shaken := self.bare.shaken(self._reference, case)) is None:
            return False
        noise = {r.name: r.max_scaled_error or 0 for r in super().compare(case, shaken).results}
        return all(
            fault.size and fault.size <= _ROUNDING_ROOM * noise.get(fault.output or "", 0)
            for fault in found.faults
        )

    def _allies(
        self, case: Case, outputs: Sequence[Array], wrong: set[str | None]
    ) -> list[Worker] | None:
        """The other runtimes that agree with the backend. None if any bears out the reference."""
        bare, allies = self.bare, []
        references = [bare.pool.witnesses[name] for name in bare.references]
        for witness in [*references, *bare.pool.others(self.worker)[1]]:
            if witness.name == self.recording.reference or not bare.ask(witness):
                continue
            if self._is_doubtful and _is_later_release(self.worker, witness):
                continue  # they may share a bug that the backend's release has mended
            theirs = bare.ask(witness)[case.name]
            if wrong - {fault.output for fault in super().compare(case, theirs).faults}:
                return None
            agrees = not super().compare(bare.expecting(case, theirs), outputs).faults
            if agrees and family_of(witness) != family_of(self.worker):
                allies.append(witness)
        return allies

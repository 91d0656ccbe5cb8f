"""A file's expected outputs are only some runtime's.

So that runtime must not be the backend's own, and where the two differ, others vote.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from ..backends.builtin import is_pinned
from ..backends.isolation.worker import Session, Worker
from ..backends.pool import WorkerPool, family_of
from ..compare.cases import Comparer
from ..compare.outputs import Comparison, is_float
from ..compare.scorecard import Scorecard
from ..core.outcome import Outcome
from ..core.progress import got_to
from ..core.recording import EVALUATOR, Array, Case, Recording
from ..core.result import BackendUnavailable, Goal, GoalState, Stage, StageError
from ..core.text import natural_order, some_of
from ..execute.backend import Prepared
from ..execute.head_start import taken_over
from ..execute.witnesses import attempt, runtime_if_any
from ..graph.noise import pinned
from ..graph.validate import fits

_ROUNDING_ROOM = 10  # a backend may be this many times as far off as rounding puts the reference
_Answers = dict[str, Sequence[Array] | str]  # by case: the outputs, or why there are none


def for_backend(prepared: Prepared, worker: Worker, pool: WorkerPool) -> Prepared:
    """Any other check is returned as it is."""
    comparer = prepared.comparer
    if not comparer or not (name := comparer.recording.reference):
        return prepared
    recording, reference = comparer.recording, pool.witnesses[name]
    is_chosen = recording.is_reference_chosen
    if family_of(reference) == family_of(worker) and not (is_chosen and _differ(worker, reference)):
        # A runtime that is compared with itself would pass whatever it does.
        answers: _Answers = {}
        if not is_chosen:
            evaluator, shared = pool.witnesses[EVALUATOR], prepared.shared
            ask = partial(_answers, evaluator, recording)
            answers = shared.remember("evaluator", ask) if shared else ask()
        recording = _expecting(comparer, answers, f"{name} is the same runtime")
        if recording.left_out and not recording.sampling:
            prepared = replace(prepared, outcome=prepared.outcome + _unsampled(recording))
    if recording.reference and not all(
        c.is_certain for c in (*recording.cases, *recording.second_round)
    ):
        whose = "the probes' " if recording.cases[0].is_certain else "the "
        note = f"{whose}expected outputs are those of {recording.reference}"
        recording = replace(recording, notes=(*recording.notes, note))
    comparer = replace(comparer, recording=recording)
    if recording.reference and not is_chosen and type(comparer) is Comparer:
        comparer = _Vote(recording, comparer.live, comparer.tolerances, pool=pool, worker=worker)
    return replace(prepared, comparer=comparer)


def _answers(witness: Worker, recording: Recording) -> _Answers:
    found: _Answers = {}
    cases = [case for case in (*recording.cases, *recording.second_round) if not case.is_certain]
    with tempfile.TemporaryDirectory(prefix="onnxcompat-") as folder:
        can_pin = recording.sampling and recording.sampling.can_pin
        graph = pinned(recording.graph, Path(folder)) if can_pin else recording.graph
        session = taken_over(witness, graph.path) or Session(witness, graph.path, cached=False)
        with session:
            for number, case in enumerate(cases):
                got_to(f"{witness.name} has answered {number} of {len(cases)} calls")
                try:
                    found[case.name] = session.run(recording.feed(case))
                except (StageError, BackendUnavailable) as error:
                    found[case.name] = str(error).partition("\n")[0]
                    # A crash costs a new engine, and a time-out its whole limit.
                    if not number or (
                        isinstance(error, StageError) and error.faults[0].cause.is_fatal
                    ):
                        break
    return found


def _expecting(comparer: Comparer, answers: _Answers, obstacle: str) -> Recording:
    """With the evaluator's outputs. The probes that it cannot run are left out."""
    recording = replace(comparer.recording, pieces=None)
    if why := next((answer for answer in answers.values() if isinstance(answer, str)), None):
        obstacle += f"; {EVALUATOR} cannot run it ({why})"

    def answered(cases: Sequence[Case]) -> Iterator[Case]:
        for case in cases:
            if case.is_certain:
                yield case
            elif not isinstance(outputs := answers.get(case.name, ""), str):
                yield _with_outputs(comparer, case, outputs)
            elif not case.origin:
                yield replace(case, outputs={}, postprocessed=None, undecided={})

    cases, later = tuple(answered(recording.cases)), tuple(answered(recording.second_round))
    kept = {case.name for case in (*cases, *later)}
    lost = [c for c in (*recording.cases, *recording.second_round) if c.name not in kept]
    star = (
        f"there is no reference for the probe {some_of([c.name for c in lost] or [''])}: {obstacle}"
    )
    # Nothing says which goal a probe of the first round has met.
    is_unsure = any(case.origin and not case.origin.goal for case in lost)
    missed = {g for c in lost if c.origin for g in (c.origin.goal, *c.origin.other_goals)}
    goals = (
        Goal(g.goal, GoalState.UNMET, star)
        if g.state is GoalState.MET and (is_unsure or g.goal in missed)
        else g
        for g in recording.goals
    )
    recording = replace(recording, cases=cases, second_round=later, goals=tuple(goals))
    if any(not isinstance(answer, str) for answer in answers.values()):
        return replace(recording, reference=EVALUATOR)
    note = () if all(case.outputs for case in cases) else (f"there is no reference: {obstacle}",)
    return replace(recording, reference=None, sampling=None, notes=(*recording.notes, *note))


def _unsampled(recording: Recording) -> Outcome:
    """For random outputs, whose distribution is known only from the backend's own runtime."""
    why = (
        f"the random output {some_of(recording.left_out)} was not compared, since no other "
        "runtime is the reference. To check it, pass the noise in as an input"
    )
    is_all = {*recording.left_out} >= recording.cases[0].compared.keys()
    return Outcome(skipped=why) if is_all else Outcome(unchecked=(why,))


def _with_outputs(comparer: Comparer, case: Case, outputs: Sequence[Array]) -> Case:
    case = replace(case, outputs=comparer.recording.named(outputs))
    if case.postprocessed is None or comparer.live is None:
        return case
    return replace(case, postprocessed=comparer.live.postprocessed(case, case.outputs))


def _differ(worker: Worker, other: Worker) -> bool:
    """Whether it is a pinned release, and the other is the installed one."""
    return is_pinned(worker.backend) and (_is_later(worker, other) or _is_later(other, worker))


def _is_later(one: Worker, other: Worker) -> bool:
    if family_of(one) != family_of(other):
        return False
    own, theirs = runtime_if_any(one), runtime_if_any(other)
    return bool(own and theirs and natural_order(own.version) > natural_order(theirs.version))


@dataclass(frozen=True, kw_only=True)
class _Vote(Comparer):
    pool: WorkerPool
    worker: Worker
    _unable: set[Worker] = field(default_factory=set)  # to load the graph

    @property
    def _is_doubtful(self) -> bool:
        return self.recording.reference == EVALUATOR

    def compare(
        self, case: Case, outputs: Sequence[Array], scorecard: Scorecard | None = None
    ) -> Comparison:
        found, reference = super().compare(case, outputs, scorecard), self.recording.reference
        # No vote is needed on the user's own outputs, or on those that defy the declared types.
        is_typed = all(map(fits, self.recording.graph.outputs, outputs))
        if not found.faults or case.is_certain or not is_typed:
            return found
        allies = self._allies(case, outputs, {fault.output for fault in found.faults})
        if allies is None or not (allies or self._is_doubtful or self._is_rounding(case, found)):
            return found
        if allies and self._is_doubtful:
            name, theirs = next(iter(allies.items()))
            note = (
                f"on {case.name}, {reference} is alone with its result, so {name} was the reference"
            )
            agreed = super().compare(_with_outputs(self, case, theirs), outputs)
            return replace(agreed, notes=(note,))
        doubt = "it is not always right" if self._is_doubtful else "rounding moves its own as far"
        doubt = f"{next(iter(allies))} agrees with the backend" if allies else doubt
        doubt = f"only {reference} objects to its result, and {doubt}"
        if case.origin:  # the user's own inputs may still give a verdict
            doubts = {"": f"a probe, '{case.name}', is undecided: {doubt}. Add a backend"}
            if scorecard:
                scorecard.add_doubts(doubts)
            return Comparison(doubts=doubts)
        message = (
            f"undecided: {doubt}. Give --inputs and --outputs, add a backend, or choose a "
            f"--reference\n{found.faults[0].message}\non {self.recording.describe(case)}"
        )
        return replace(found, faults=(replace(found.faults[0], message=message),), is_binding=False)

    def reservations(self, set_aside: Comparison | None) -> Outcome:
        stars = [
            f"{later.name} is a later release and differs from {self.recording.reference}, which "
            "may share a bug with this one. To decide, give --inputs and --outputs"
            for later in (self._later_dissenters() if self._is_doubtful else ())
        ]
        skipped = set_aside.faults[0].message if set_aside else None
        return super().reservations(None) + Outcome(skipped=skipped, unchecked=tuple(stars[:1]))

    def _later_dissenters(self) -> Iterator[Worker]:
        recording = self.recording
        cases = [c for c in (*recording.cases, *recording.legal_second_round) if not c.is_certain]
        feeds = list(map(recording.feed, cases))
        for other in self.pool.other_releases(self.worker):
            if _is_later(other, self.worker):
                runs = attempt(other, recording.graph.path, feeds, runs=len(feeds)).runs
                if any(
                    Comparer.compare(self, *pair).faults for pair in zip(cases, runs, strict=False)
                ):
                    yield other

    def _is_rounding(self, case: Case, found: Comparison) -> bool:
        """Whether the reference moves about as far when its inputs round otherwise."""
        generator, feed = np.random.default_rng(0), dict(self.recording.feed(case))
        for name, x in feed.items():
            if is_float(x):  # whole numbers are exact, and may well be indices
                ways = generator.choice([-np.inf, np.inf], x.shape).astype(x.dtype)
                feed[name] = np.where(x == np.floor(x), x, np.nextafter(x, ways))
        if (
            shaken := attempt(self.pool.literal, self.recording.graph.path, [feed]).outputs
        ) is None:
            return False
        noise = {r.name: r.max_scaled_error or 0 for r in super().compare(case, shaken).results}
        return all(
            fault.size and fault.size <= _ROUNDING_ROOM * noise.get(fault.output or "", 0)
            for fault in found.faults
        )

    def _allies(
        self, case: Case, outputs: Sequence[Array], wrong: set[str | None]
    ) -> dict[str, Sequence[Array]] | None:
        """The other runtimes that agree with the backend. None if any bears out the reference."""
        pool, recording, allies = self.pool, self.recording, {}
        for witness in [pool.literal, pool.witnesses[EVALUATOR], *pool.others(self.worker)[1]]:
            if witness.name == recording.reference or witness in self._unable:
                continue
            if self._is_doubtful and _is_later(self.worker, witness):
                continue  # they may share a bug that the backend's release has mended
            asked = attempt(witness, recording.graph.path, [recording.feed(case)])
            if (theirs := asked.outputs) is None:
                if not asked.fault or asked.fault.stage is not Stage.RUN:
                    self._unable.add(witness)
                continue
            if wrong - {fault.output for fault in super().compare(case, theirs).faults}:
                return None
            agrees = not super().compare(_with_outputs(self, case, theirs), outputs).faults
            if agrees and family_of(witness) != family_of(self.worker):
                allies[witness.name] = theirs
        return allies

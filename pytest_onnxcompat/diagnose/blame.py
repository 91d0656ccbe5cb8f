"""Exporter or backend: decided by running the same graph on independent implementations."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from ..backends.builtin import alike_but_for_release
from ..backends.isolation.worker import Worker
from ..backends.ort import OrtBackend
from ..backends.pool import family_of
from ..compare.cases import Comparer
from ..core.recording import Array, Case, Precision, Role
from ..core.result import EXAMPLE, Cause, Stage
from ..core.text import natural_order
from ..execute.witnesses import Attempt
from .failed_check import FailedCheck
from .runner import Runner, deviation

_LEAST_PATIENCE = 5


@dataclass(frozen=True)
class Vote:
    voter: Worker
    attempt: Attempt
    is_right: bool

    @property
    def family(self) -> object:
        return family_of(self.voter)

    @property
    def objects(self) -> bool:
        """Whether it built the graph, and then failed or gave other results than expected."""
        fault = self.attempt.fault
        return not self.is_right and bool(
            self.attempt.outputs or (fault and fault.stage is Stage.RUN)
        )


@dataclass(frozen=True)
class Blame:
    party: str
    evidence: str
    votes: Sequence[Vote] = ()


def patience_for(failed: FailedCheck, runner: Runner) -> float:
    """How long to wait for a graph that may never finish."""
    if failed.fault.cause is not Cause.TIMEOUT:
        return max(runner.seconds_left / 3, 0)
    return min(failed.worker.timeout, max(_LEAST_PATIENCE, runner.seconds_left / 12))


def assign_blame(failed: FailedCheck, runner: Runner) -> Blame:
    """The run's other backends are slow, so they are asked only if our witnesses leave it open."""
    if failed.live and failed.live.is_random and failed.fault.cause is Cause.MISMATCH:
        return Blame("unknown", "the model is random, so no run can agree with torch")
    recording, patience = failed.recording, patience_for(failed, runner)
    path, example = recording.graph.path, recording.cases[0]

    def ask(voter: Worker, case: Case = failed.case) -> Attempt:
        return failed.remember(
            f"{voter.name} on {case.name}",
            lambda: runner.attempt(voter, path, [recording.feed(case)], patience=patience),
        )

    def is_right_on_example(voter: Worker) -> bool:
        outputs = ask(voter, example).outputs
        return outputs is not None and not failed.faults_of(outputs, example)

    def votes_of(voters: Sequence[Worker]) -> list[Vote]:
        runner.step(f"asking {_listed(voter.name for voter in voters)}")
        with ThreadPoolExecutor(len(voters) or 1) as threads:
            try:
                attempts = list(threads.map(ask, voters))
            except KeyboardInterrupt:  # the threads do not see it, and would wait for a hang to end
                for voter in voters:
                    voter.stop()
                raise
        return [Vote(v, a, _is_right(failed, a)) for v, a in zip(voters, attempts, strict=True)]

    releases = votes_of(failed.pool.other_releases(failed.worker))
    # Where no engine can be run, a release that builds is the most that can be found.
    can_only_build = failed.cell.cannot_run and failed.fault.stage.order < Stage.RUN.order
    working = [
        v.voter for v in releases if v.is_right or (can_only_build and v.attempt.has_succeeded)
    ]
    by_release = _release_evidence(failed, working)
    votes: list[Vote] = []
    blame = Blame("unknown", "no other runtime could be asked")
    for voters in filter(None, failed.pool.others(failed.worker)):
        votes += votes_of(voters)
        blame = Blame(*_weigh(failed, votes, is_right_on_example), votes)
        if by_release:  # which outweighs any witness that shares the bug
            break
        if recording.reference and blame.party == "exporter":
            blame = Blame("unknown", f"{blame.evidence}, so the reference may be wrong", votes)
        if blame.party != "unknown":
            break
    if not by_release:
        return blame
    if _is_optimisers(failed, votes):
        by_release += ", and on this one without its graph optimiser"
    return Blame("backend", by_release, [*releases, *votes])


def blame_as_a_whole(failed: FailedCheck, runner: Runner, party: str) -> Blame:
    """`party` made the graph, and is to blame if the whole check fails on another runtime too."""
    recording, fault = failed.recording, failed.fault
    if fault.probe and failed.case.role is not Role.STEP:
        cases = {case.name: case for case in (recording.cases[0], failed.case)}
        recording = replace(recording, cases=tuple(cases.values()), second_round=())
    tolerances = [t for t in failed.tolerances if not (fault.probe and t.is_pooled)]
    comparer = Comparer(recording, failed.live, tolerances)
    releases = failed.pool.other_releases(failed.worker)
    trials = {release: runner.check_again(comparer, release) for release in releases}
    working = [release for release, again in trials.items() if again and not again.outcome.faults]
    if by_release := _release_evidence(failed, working):
        return Blame("backend", by_release)
    right: list[Worker] = []
    own, is_half = family_of(failed.worker), recording.graph.precision is Precision.FLOAT16
    for voter in itertools.chain(*failed.pool.others(failed.worker)):
        # onnxruntime computes float16 in float32, so its word does not clear such a graph.
        if any(family_of(v) == family_of(voter) for v in right) or (right and not is_half):
            continue
        runner.step(f"asking {voter.name}")
        if not (again := runner.check_again(comparer, voter)):
            continue
        faults = again.outcome.faults
        if any(f.output in (fault.output, None) or not fault.output for f in faults):
            if family_of(voter) != own or party == "transform":
                was_right = "right before it, and " if recording.untransformed else ""
                return Blame(party, f"the graph is {was_right}wrong on {voter.name} too")
        else:
            right.append(voter)
    if right:
        return Blame("backend", f"the graph is right on {_listed(v.name for v in right)}")
    return Blame("unknown", "no independent runtime could run the graph")


def _release_evidence(failed: FailedCheck, working: Sequence[Worker]) -> str | None:
    """Names the other releases of the failing runtime that manage the same file, if any do."""
    cell, workers = failed.cell, failed.pool.workers
    runtimes = [worker.runtime() for worker in working]
    runtimes += [
        runtime
        for name, runtime in failed.prepared.passed_on.items()
        if name in workers and alike_but_for_release(workers[name].backend, failed.worker.backend)
    ]
    versions = {runtime.version for runtime in runtimes if runtime.distribution == cell.runtime}
    if not (others := _listed(versions - {cell.runtime_version or ""})):
        return None
    works = "builds" if cell.cannot_run else "is right"
    return f"its release: the same file {works} on {cell.runtime} {others}"


def _is_optimisers(failed: FailedCheck, votes: Sequence[Vote]) -> bool:
    """Whether the same release of onnxruntime is right where it does not optimise."""
    backend = failed.worker.backend
    if type(backend) is not OrtBackend or backend.optimization == "none":
        return False
    plain = OrtBackend(optimization="none", version=backend.version, python=backend.python)
    is_mended = any(vote.is_right and vote.voter.backend == plain for vote in votes)
    return is_mended and backend.providers == plain.providers


def _is_right(failed: FailedCheck, attempt: Attempt) -> bool:
    if attempt.outputs is None or not failed.case.outputs:
        return False
    wrong = {fault.output for fault in failed.faults_of(attempt.outputs)}
    return not wrong or (
        failed.fault.output is not None and not wrong & {failed.fault.output, None}
    )


def _weigh(
    failed: FailedCheck, votes: Sequence[Vote], is_right_on_example: Callable[[Worker], bool]
) -> tuple[str, str]:
    family, fault = family_of(failed.worker), failed.fault
    truth = "torch" if failed.live and not failed.is_of_a_file else "the expected outputs"
    if fault.cause is Cause.MISMATCH:  # the reference cannot be its own witness
        own = [v.family for v in votes if v.voter.name == failed.recording.reference]
        votes = [vote for vote in votes if vote.family not in own]
    right = [vote for vote in votes if vote.is_right]
    independent = [vote for vote in votes if vote.family != family]
    objecting = [vote for vote in independent if vote.objects]
    agreement = f"{_names(right)} {'agree' if len(right) > 1 else 'agrees'} with {truth}"
    if _is_optimisers(failed, right):
        return "backend", f"its graph optimiser: {agreement}"
    if fault.stage.order < Stage.RUN.order:
        if accepting := right or objecting:
            return "backend", agreement if right else f"{_names(accepting)} can load the graph"
        return "unknown", "the graph is valid ONNX, but nothing else could load it either"
    alike = [v for v in objecting if _same(failed, v.attempt.outputs, failed.outputs)]
    if right and alike:
        return "unknown", f"{agreement}, but {_names(alike)} gives the same wrong result"
    if right:
        return "backend", agreement
    if alike:
        return "exporter", f"the same wrong result on {_names(alike)}"
    for one, other in itertools.combinations(votes, 2):
        if one.family != other.family and _same(failed, one.attempt.outputs, other.attempt.outputs):
            return "exporter", f"{_names([one, other])} agree with each other, but not with {truth}"
    is_on_probe = failed.live and fault.probe != EXAMPLE
    if is_on_probe and (witnesses := [v for v in objecting if is_right_on_example(v.voter)]):
        where = _names(witnesses)
        return "exporter", f"right on the example, but not on this probe, also on {where}"
    stuck = [v for v in objecting if v.attempt.fault and v.attempt.fault.cause is Cause.TIMEOUT]
    if fault.cause is Cause.TIMEOUT and stuck and not any(vote.attempt.outputs for vote in votes):
        # The evaluator is slow, so its silence is a hint and no more.
        return "unknown", f"{_names(stuck)} does not finish either, so the graph may never end"
    if objecting:
        return "unknown", f"{_names(objecting)} is wrong too, but in another way"
    return "unknown", "no independent runtime could run the graph"


def _same(failed: FailedCheck, one: Sequence[Array] | None, other: Sequence[Array] | None) -> bool:
    if one is None or other is None:
        return False
    wrong = failed.wrong_outputs
    positions = [i for i, info in enumerate(failed.recording.graph.outputs) if info.name in wrong]
    return all(deviation(one[i], other[i]) <= 1 for i in positions)


def _names(votes: Sequence[Vote]) -> str:
    """One name for each family."""
    return _listed({vote.family: vote.voter.name for vote in votes}.values())


def _listed(names: Iterable[str]) -> str:
    *first, last = sorted(names, key=natural_order) or [""]
    return f"{', '.join(first)} and {last}" if first else last

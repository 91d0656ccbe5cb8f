"""The stage `execute` for a model that samples, whose random outputs no single call can confirm.

1. The graph runs as it is, and its other outputs are compared.
2. Where its noise can be pinned, a copy with eager torch's numbers is compared in full.
3. The graph runs many times on the example, to compare the distribution of its own draws.
4. Each of its random operators draws very many numbers at once, to test the runtime's generator.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..backends.isolation.worker import Session
from ..compare import draws
from ..compare.cases import Comparer
from ..compare.outputs import compare_outputs
from ..core.outcome import Outcome, Tracker
from ..core.recording import Array, Arrays, Graph, Recording, Sampling
from ..core.result import Cause, Fault, Stage, StageError
from ..core.text import some_of
from ..core.tolerance import tolerance_for
from ..graph.noise import Noise, noises_behind, operators_behind, pinned, seeded, with_many_draws
from .backend import Executed, Prepared, build
from .calls import run

NOISE = "noise"  # what a fault in the distribution of a graph's own draws is about
_HOW_TO_CHECK_ALL = "To check all of it, pass the noise in as an input"
_UNFREEZE = "draw the noise with torch inside forward(), or pass it in as an input"


def pinned_recording(
    recording: Recording, folder: Path, *, is_quiet: bool = False, mirrored: Collection[Noise] = ()
) -> Recording:
    """A recording like that of any model that does not sample."""
    graph = pinned(recording.graph, folder, is_quiet=is_quiet, mirrored=mirrored)
    return replace(recording, graph=graph, sampling=None, left_out=())


@dataclass(frozen=True)
class SamplingCheck:
    prepared: Prepared
    comparer: Comparer
    sampling: Sampling
    execute: Callable[..., Executed]  # for a recording that has no `sampling`
    open_session: Callable[[Graph], Session]

    def run(self, is_timed: bool) -> Executed:
        whole = near = replace(self.comparer.recording, sampling=None)
        if self.sampling.can_pin:
            # A wide probe is known to be legal with the pinned noise, but not with any other.
            cases = tuple(c for c in whole.cases if not (c.origin and c.origin.is_wide))
            near = replace(whole, cases=cases, second_round=())
        executed = self._execute(near, is_timed)
        # An error on a probe may be a known gap, which must not hide the random outputs.
        errors = {f.probe for f in executed.outcome.faults if f.stage is not Stage.COMPARE}
        if errors & {None, whole.cases[0].name} or not _was_compared(executed):
            return executed
        scratch = tempfile.TemporaryDirectory(prefix="onnxcompat-", ignore_cleanup_errors=True)
        with Tracker(executed.outcome) as tracker, scratch as folder:
            again = self._pinned(executed.outcome, Path(folder)) if self.sampling.can_pin else None
            if self.sampling.can_pin:
                executed = self._both(executed, again or self._execute(whole, is_timed))
                tracker.outcome = executed.outcome
            self._compare_own_draws(tracker, Path(folder), is_pinned=again is not None)
        return replace(executed, outcome=tracker.outcome)

    def _execute(self, recording: Recording, is_timed: bool = False) -> Executed:
        comparer = replace(self.comparer, recording=recording)
        return self.execute(replace(self.prepared, comparer=comparer), is_timed=is_timed)

    def _pinned(self, first: Outcome, folder: Path) -> Executed | None:
        """None if the backend cannot build our copy."""
        recording, example = self.comparer.recording, self.comparer.recording.cases[0]
        executed = self._execute(pinned_recording(recording, folder))
        if not _was_compared(executed):
            return None
        if any(fault.output in self.sampling.draws for fault in executed.outcome.faults):
            executed = self._mirrored(folder) or executed
        spent = {s: t for s, t in first.seconds.items() if Stage(s).order >= Stage.LOAD.order}
        outcome = executed.outcome + Outcome(seconds=spent, latency=first.latency)
        for name in self.sampling.draws:
            outcome = _with_line(outcome, name, "both sides were given the same random numbers")
        if self.sampling.quiet and (wrong := executed.wrong_outputs.get(example.name)):
            with contextlib.suppress(StageError):  # it would only have explained the fault
                for name, line in self._without_noise(self._compared(wrong), folder):
                    outcome = _with_line(outcome, name, line, example.name)
        return replace(executed, outcome=outcome)

    def _both(self, first: Executed, later: Executed) -> Executed:
        """The later run, which compares more, with what only the first has found."""
        shown = {(f.probe, f.stage, f.output, f.about) for f in later.outcome.faults}
        faults = [
            f for f in first.outcome.faults if (f.probe, f.stage, f.output, f.about) not in shown
        ]
        wrong = {(fault.output, fault.probe) for fault in faults}
        results = [r for r in first.outcome.outputs if (r.name, r.probe) in wrong]
        results += [r for r in later.outcome.outputs if (r.name, r.probe) not in wrong]
        names = {fault.output for fault in faults if fault.output}
        metrics = [m for m in first.outcome.metrics if m.output in names]
        metrics += [m for m in later.outcome.metrics if m.output not in names]
        outcome = replace(
            later.outcome,
            faults=(*faults, *later.outcome.faults),
            outputs=tuple(results),
            metrics=tuple(metrics),
        )
        # A diagnosis takes a random output to the pinned copy, and any other to the real graph.
        recording, wrong_outputs = self.comparer.recording, dict(later.wrong_outputs)
        random = {recording.outputs.get(name) for name in self.sampling.draws}
        for probe in {fault.probe for fault in faults} & first.wrong_outputs.keys():
            own = first.wrong_outputs[probe]
            sides = zip(recording.graph.outputs, own, wrong_outputs.get(probe, own), strict=True)
            wrong_outputs[probe] = [b if info.name in random else a for info, a, b in sides]
        return replace(later, outcome=outcome, wrong_outputs=wrong_outputs)

    def _mirrored(self, folder: Path) -> Executed | None:
        """A run in which the random outputs are right, as `mean - noise` is for `mean + noise`."""
        recording = self.comparer.recording
        kinds = set[Noise]().union(*noises_behind(recording.graph).values())
        for mirrored in ({Noise.NORMAL}, {Noise.UNIFORM}, {Noise.NORMAL, Noise.UNIFORM}):
            if mirrored <= kinds:
                executed = self._execute(pinned_recording(recording, folder, mirrored=mirrored))
                wrong = {fault.output for fault in executed.outcome.faults}
                if _was_compared(executed) and wrong.isdisjoint({None, *self.sampling.draws}):
                    return executed
        return None

    def _without_noise(self, wrong: Arrays, folder: Path) -> Iterator[tuple[str, str]]:
        """For each random output, what shows once the normal noise is zero on both sides."""
        recording = pinned_recording(self.comparer.recording, folder, is_quiet=True)
        [actual], quiet = self._calls(recording.graph, 1), self.sampling.quiet
        expected = recording.cases[0].compared
        types = {name: "float16" for name in quiet if recording.precision_of(name)}
        found = compare_outputs(actual, quiet, tolerances=self.comparer.tolerances, types=types)
        for name in quiet:
            if any(fault.output == name for fault in found.faults):
                yield name, "they differ without any noise too"
            else:
                yield name, draws.misuse(wrong[name], expected[name], quiet[name])

    def _compare_own_draws(self, tracker: Tracker, folder: Path, is_pinned: bool) -> None:
        recording, sampling = self.comparer.recording, self.sampling
        pairs = max(map(len, sampling.draws.values()))
        with tracker.stage(Stage.RUN):
            # With seeds the verdict is the same on every run. But some runtimes start from the seed
            # on each call, so only the graph as it is can be found frozen.
            actual = draws.summarised(self._calls(seeded(recording.graph, folder), 2 * pairs))
            if any(draws.is_constant(actual[name]) for name in actual.keys() & sampling.draws):
                actual = draws.summarised(self._calls(recording.graph, 2 * pairs))
        # onnxruntime's Dropout reseeds on each call, so badly that its first element never changes.
        must_only_vary = self._outputs_behind("Dropout")
        for name, found in (
            *self._differences(actual, must_only_vary),
            *dict(self._wrong_generators(folder)).items(),
        ):
            if any(fault.output == name for fault in tracker.outcome.faults):
                tracker.outcome = _with_line(tracker.outcome, name, found, recording.cases[0].name)
            else:
                tracker.add(faults=(self._fault(name, found),))
        star = _star(sampling, is_pinned, pairs, bool(must_only_vary))
        tracker.add(unchecked=(star,), noise_star=star)

    def _differences(
        self, actual: Arrays, must_only_vary: Collection[str]
    ) -> Iterator[tuple[str, str]]:
        """By output, how the summary of the backend's draws differs from eager torch's."""
        recording, alike = self.comparer.recording, {}
        for name, expected in self.sampling.draws.items():
            if name not in actual:
                continue
            is_constant = draws.is_constant(actual[name])
            is_rough = recording.precision_of(name) or tolerance_for(name, self.comparer.tolerances)
            if is_constant and name in self.sampling.frozen:
                yield name, draws.frozen(name)
            elif name in must_only_vary and not is_constant:
                continue
            elif found := draws.difference(name, actual[name], expected, bool(is_rough)):
                yield name, found
            elif not is_rough:
                alike[name] = expected
        if dependence := draws.dependence(actual, alike):
            yield dependence

    def _wrong_generators(self, folder: Path) -> Iterator[tuple[str, str]]:
        recording, results = self.comparer.recording, []
        graph, nodes = with_many_draws(recording.graph, folder)
        # A backend that cannot build our copy has still been through the other steps.
        with contextlib.suppress(StageError), self.open_session(graph) as session:
            build(session, replace(recording, graph=graph), Tracker())
            results = run(session, graph, recording.feed(recording.cases[0]))
        added = iter(results[len(recording.graph.outputs) :])
        for node, own, right in zip(nodes, added, added, strict=False):
            if how := draws.wrong_generator(own, right):
                for name in self._outputs_behind(node.op_type):
                    cause = f"the runtime's {node.op_type} is wrong: {how}"
                    yield name, f"wrong distribution of '{name}', since {cause}"

    def _outputs_behind(self, operator: str) -> list[str]:
        """The random outputs that it leads to. `postprocess` or a state may mix them all."""
        recording = self.comparer.recording
        theirs = {
            name for name, ops in operators_behind(recording.graph).items() if operator in ops
        }
        is_mixed = theirs and (recording.cases[0].postprocessed is not None or recording.carry)
        return [n for n in self.sampling.draws if is_mixed or recording.outputs.get(n) in theirs]

    def _calls(self, graph: Graph, count: int) -> Iterator[Arrays]:
        """What is compared of this graph's outputs, for each of many calls on the example."""
        recording = replace(self.comparer.recording, graph=graph)
        feed = recording.feed(recording.cases[0])
        with self.open_session(graph) as session:
            build(session, recording, Tracker())
            for _ in range(count):
                yield self._compared(run(session, graph, feed))

    def _compared(self, outputs: Sequence[Array]) -> Arrays:
        recording, live = self.comparer.recording, self.comparer.live
        example, named = recording.cases[0], recording.named(outputs)
        return live.postprocessed(example, named) if live and example.postprocessed else named

    def _fault(self, name: str, difference: str) -> Fault:
        example = self.comparer.recording.cases[0]
        message = f"{difference}\non {self.comparer.recording.describe(example)}"
        fault = Fault(Stage.COMPARE, Cause.MISMATCH, message, example.name, name)
        # A baseline knows a graph without random operators as a plain mismatch.
        is_frozen = name in self.sampling.frozen
        return replace(fault, hint=_UNFREEZE) if is_frozen else replace(fault, about=NOISE)


def _was_compared(executed: Executed) -> bool:
    outcome = executed.outcome
    return outcome.reached.order >= Stage.RUN.order and not (outcome.skipped or outcome.error)


def _with_line(outcome: Outcome, output: str, line: str, probe: str | None = None) -> Outcome:
    """Adds to the messages of that output's wrong values and shapes: all, or those of one probe."""

    def is_meant(fault: Fault) -> bool:
        is_there = fault.output == output and probe in (None, fault.probe)
        return is_there and fault.about in (None, "shape", NOISE)

    faults = (fault.with_line(line) if is_meant(fault) else fault for fault in outcome.faults)
    return replace(outcome, faults=tuple(faults))


def _star(sampling: Sampling, is_pinned: bool, pairs: int, must_only_vary: bool) -> str:
    how = "only checked to vary" if must_only_vary else "compared only in distribution"
    how += f", over {2 * pairs} calls on the example"
    if pairs < draws.FEWEST_PAIRS:
        how = "not compared, since enough calls would take too long"
    if is_pinned:
        how = f"compared with the same noise on both sides. The backend's own draws were {how}"
    each = "each of the outputs" if len(sampling.draws) > 1 else "output"
    return f"{each} {some_of(sampling.draws)} is random, and was {how}. {_HOW_TO_CHECK_ALL}"

"""The search's part in comparing pieces: what they may be given, and what follows a difference."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ..backends.isolation.worker import Worker
from ..core.attribution import WatcherError
from ..core.exhaustion import exhaustion
from ..core.recording import Case, PieceGoal, Pieces, Recording
from ..core.result import BackendUnavailable, Goal, StageError
from ..core.text import describe_error
from ..graph.cutting import Cutter
from ..model.eager.hooks import Args
from ..model.eager.replay import Call, TorchTrace
from ..model.eager.trace import record_trace
from ..pieces.bounds import ANY, Bounds, Range
from ..pieces.comparing import Bench, Difference, compare_pieces, coverage
from ..pieces.cutting import Sides
from ..pieces.distinct import Distinct, distinct_pieces, join
from ..pieces.drawn import Drawer
from ..pieces.suspect import Suspect
from ..pieces.thresholds import gaps
from ..pieces.witness import sample_values
from .domains.integers import Integers
from .domains.kinds import Causal, Complex, Domain, Floats, Mask
from .generate.reaching import Reaching
from .observe.limits import limits_of
from .observe.observation import Decision
from .search import Search

_MOST_WORK = 2e8  # elements that a call makes, all of which the witness holds at once
_NAN_TESTS = ("isnan", "nan_to_num", "isfinite")


@dataclass
class Piecewise:
    search: Search
    recording: Recording  # with the graph to cut, which may be a transformed one
    witness: Worker
    folder: Path
    first_round: Sequence[Case]  # the example first
    has_dynamic_axes: bool
    obstacle: str | None = None  # why there are no pieces
    _goals: list[PieceGoal] = field(default_factory=list)
    _crossed: dict[int, set[tuple[bool, float | None]]] = field(default_factory=dict)  # by step

    def compare(self) -> None:
        """Compare the pieces on the witness. The search keeps the probes that reach any."""
        known = [trial.case for trial in (*self.search.trials, *self.search.doubtful)]
        for goal in self._distinct.goals() if self._distinct else ():
            assert self._distinct is not None
            if (difference := self._distinct.differences[goal.output]).draws:
                outcome = self._follow(goal, difference, Bench(self.witness), known)
                goal = replace(goal, known_draws=difference.draws, outcome=outcome)
            self._goals.append(goal)

    def settled(self) -> tuple[Pieces | None, tuple[str, ...]]:
        """What the backends are to compare, and a note if that is nothing."""
        if (distinct := self._distinct) is None:
            note = f"the graph was not compared piece by piece, since {self.obstacle}"
            return None, (note,) if self.obstacle else ()
        if distinct.joined is None:
            self.search.goals.meet(coverage(len(distinct.linear), distinct.nodes))
            return None, ()
        counts = {"nodes": distinct.nodes, "linear": len(distinct.linear)}
        return replace(distinct.joined, goals=tuple(self._goals), **counts), ()  # type: ignore[arg-type]

    def follow_up(self, goal: PieceGoal, bench: Bench, known: Sequence[Case]) -> Goal | None:
        """For a piece that differs on a backend, and not alike on the witness."""
        if (distinct := self._distinct) is None or goal.output not in distinct.kinds:
            return None
        alone = join({goal.output: distinct.kinds[goal.output].drawn}, self.folder)
        difference = compare_pieces(bench, alone).get(goal.output)
        return self._follow(goal, difference, bench, known) if difference else None

    def piece_across(self, source: str | None, limit: Decision) -> str | None:
        """The output of a piece that was compared on the other side of an operator's limit."""
        sides = {(limit.is_upper, limit.against), (limit.is_upper, None)}
        for output, kind in self._distinct.kinds.items() if self._distinct else ():
            for at, step in enumerate(kind.drawn.piece.steps):
                is_crossed = not sides.isdisjoint(self._crossed.get(step, ()))
                if is_crossed and any(
                    self._has_limit(p.steps[at], source, limit) for p in kind.pieces
                ):
                    return output
        return None

    def meets(self, goal: str, source: str | None, limit: Decision) -> bool:
        """Leave the goal to such a piece, if there is one."""
        output = self.piece_across(source, limit)
        self._goals = [
            replace(piece, limits=(*piece.limits, goal)) if piece.output == output else piece
            for piece in self._goals
        ]
        return output is not None

    def why_uncrossed(self, source: str | None, limit: Decision) -> str | None:
        """Why no input can take the other side of an operator's limit to the outputs, if so."""
        if self.sides is None or not limit.operator or limit.against is None:
            return None
        trace = self.trace
        steps = [s for s in range(len(trace.steps)) if self._has_limit(s, source, limit)]
        if steps and set(steps).isdisjoint(trace.needed(trace.outputs.values(), ())):
            return "no output is computed from it"
        if not steps or any(trace.steps[step].parents[1:] for step in steps):
            return None
        ranges = [self._bounds.of(trace.steps[step].parents[0]) for step in steps]
        low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
        is_out = high <= limit.against if limit.is_upper else low >= limit.against
        return f"the values there stay from {low:.4g} to {high:.4g}" if is_out else None

    def thresholds(self, far: Case) -> list[tuple[str, float, float]]:
        """The graph's thresholds on sizes, each with its gap on the example and on this case."""
        with self._carefully():
            if (sides := self.sides) is None:
                return []
            cutter = sides.cutter
            near = {key: gap for key, gap in gaps(cutter, sides.samples).items() if gap >= 0}
            # A backend will show it if the graph fails there.
            with contextlib.suppress(StageError, BackendUnavailable):
                for samples in (
                    sample_values(self.witness, cutter, [self.recording.feed(far)]) if near else ()
                ):
                    found = (pair for pair in gaps(cutter, samples).items() if pair[0] in near)
                    return [(cutter.nodes[key[0]].op_type, near[key], gap) for key, gap in found]
        return []

    @contextlib.contextmanager
    def _carefully(self) -> Iterator[None]:
        """An error of ours says nothing about the conversion, so the search gives a star for it."""
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                yield
        except WatcherError:  # which has been noted
            pass
        except Exception as error:
            if exhaustion(error):
                raise
            self.search.reference.eager.watcher_errors.append(describe_error(error, lines=1))

    @cached_property
    def trace(self) -> TorchTrace:
        trace = record_trace(self.search.reference.eager, self.search.reference.tensors(self._case))
        trace.watcher = self._note_limits
        return trace

    @cached_property
    def sides(self) -> Sides | None:
        search, graph = self.search, self.recording.graph
        if not search.reference.request.auto_probes:
            return None
        if graph.precision:
            self.obstacle = f"the graph is {graph.precision}"
        elif sum(search.usual.work) > _MOST_WORK * search.effort:
            self.obstacle = "the example is too large at this effort"
        elif search.is_blind:
            self.obstacle = "the model fails while it is watched"
        if self.obstacle:
            return None
        cutter, feed = Cutter(graph), self.recording.feed(self._case)
        try:
            [samples] = sample_values(self.witness, cutter, [feed])
        except (StageError, BackendUnavailable):
            self.obstacle = "onnxruntime cannot run the graph"
            return None
        with self._carefully():
            return Sides.of(self.recording, self.trace, cutter, samples)
        return None

    @cached_property
    def _distinct(self) -> Distinct | None:
        if (sides := self.sides) is None:
            return None
        trace, legal = self.trace, {}
        for name, domain in self.search.domains.items():
            if domain.is_pinned or not isinstance(domain, Floats | Integers | Complex):
                values = (case.inputs[name] for case in (self._case, *self.first_round))
                legal[trace.inputs[name]] = [
                    x for x in values if x.shape == self._case.inputs[name].shape
                ]
        used = trace.needed(trace.outputs.values(), ())
        tests = [step for step in used if _tests_for_nan(trace.results[step][0])]
        drawer = Drawer(sides, self.search.effort, legal, frozenset(trace.needed(tests, ())))
        with self._carefully():
            return distinct_pieces(drawer, Bench(self.witness), self.folder)
        return None

    @cached_property
    def _case(self) -> Case:
        """The one to cut on. A dummy of zeros or ones would make many values equal."""
        example, domains = self.first_round[0], self.search.domains.items()
        varying = [n for n, d in domains if isinstance(d, Floats | Integers) and not d.is_pinned]

        def variety(case: Case) -> int:
            if any(x.shape != example.inputs[name].shape for name, x in case.inputs.items()):
                return -1
            return sum(bool((x := case.inputs[n].ravel()[:999]).max() > x.min()) for n in varying)

        return max(
            (case for case in self.first_round if case.origin or case is example), key=variety
        )

    @cached_property
    def _bounds(self) -> Bounds:
        ranges = {name: _range_of(domain) for name, domain in self.search.domains.items()}
        weights = {tensor.untyped_storage() for tensor in self.search.reference.eager.state.tensors}
        if self.has_dynamic_axes and self.sides:
            return Bounds(self.trace, ranges, weights, self.sides.varying_numbers)
        return Bounds(self.trace, ranges, None)

    def _follow(
        self, goal: PieceGoal, difference: Difference, bench: Bench, known: Sequence[Case]
    ) -> Goal | None:
        assert self._distinct is not None
        suspect = Suspect(self._distinct, goal.output, difference, self._bounds, bench)
        start = self.search.reference.tensors(self._case)
        with self._carefully():
            return Reaching(self.search, self.recording, suspect, goal.goal, start, known).outcome()
        return None

    def _note_limits(self, step: int, call: Call, args: Args) -> None:
        varying = [
            x for x, o in zip(args, call.args, strict=True) if getattr(o, "step", None) is not None
        ]
        for limit in limits_of(call.name, args, lambda value: any(value is x for x in varying)):
            if limit.is_crossed_by(limit.margin()):
                against = limit.against if limit.bounds is None else None
                self._crossed.setdefault(step, set()).add((limit.is_upper, against))

    def _has_limit(self, step: int, source: str | None, limit: Decision) -> bool:
        own = self.trace.steps[step]
        return (own.place.source, own.operator) == (source, limit.operator)


def _tests_for_nan(call: Call | None) -> bool:
    if call is None:
        return False
    steps = [operand.step for operand in call.operands]
    return call.name in _NAN_TESTS or (call.name in ("eq", "ne") and steps[1:] == steps[:1])


def _range_of(domain: Domain) -> Range:
    if isinstance(domain, Mask):
        return min(domain.kept, domain.hidden), max(domain.kept, domain.hidden)
    if isinstance(domain, Causal):
        return min(domain.below, domain.above), max(domain.below, domain.above)
    if isinstance(domain, Integers) and domain.context.lookups:
        return domain.whole_range()
    return domain.declared or ANY

"""The search's part in comparing pieces: what they may be given, and what follows a difference."""

from __future__ import annotations

import contextlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ..backends.isolation.worker import Worker
from ..core.attribution import WatcherError
from ..core.exhaustion import exhaustion
from ..core.recording import Case, Graph, PieceGoal, Pieces, Recording
from ..core.result import BackendUnavailable, Goal, StageError
from ..core.text import describe_error
from ..core.trace import Sample, Trace
from ..graph.cutting import Cutter
from ..pieces.bounds import ANY, Bounds, Range, hull
from ..pieces.comparing import Bench, Difference, compare_pieces, coverage
from ..pieces.cutting import Piece, Sides
from ..pieces.distinct import Distinct, distinct_pieces, join
from ..pieces.drawn import Drawer
from ..pieces.steering import Conformed, Steering
from ..pieces.suspect import Suspect
from ..pieces.thresholds import gaps
from ..pieces.witness import sample_values
from .domains.integers import Integers
from .domains.kinds import Causal, Complex, Domain, Floats, Mask
from .generate.reaching import Reaching
from .observe.observation import Decision
from .search import Search

_MOST_WORK = 2e8  # elements that a call makes, all of which the witness holds at once


@dataclass
class Piecewise(ABC):
    search: Search
    recording: Recording  # with the graph to cut, which may be a transformed one
    witness: Worker
    folder: Path
    probes: Sequence[Case] | None  # of the first round, unless the search is to make them
    has_dynamic_axes: bool
    obstacle: str | None = None  # why there are no pieces
    _goals: list[PieceGoal] = field(default_factory=list)
    _crossed: dict[int, set[tuple[bool, float | None]]] = field(default_factory=dict)  # by step

    @property
    @abstractmethod
    def trace(self) -> Trace:
        """Of `case`."""

    @property
    @abstractmethod
    def bounds(self) -> Bounds: ...

    @abstractmethod
    def steering(self, piece: Piece, conformed: Conformed) -> Steering: ...

    @abstractmethod
    def tests_for_nan(self, step: int) -> bool: ...

    @property
    def complex_steps(self) -> set[int]:
        return set()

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
        goals, linear = tuple(self._goals), len(distinct.linear)
        return replace(distinct.joined, goals=goals, nodes=distinct.nodes, linear=linear), ()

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
        low, high = hull([self.bounds.of(trace.steps[step].parents[0]) for step in steps])
        is_out = high <= limit.against if limit.is_upper else low >= limit.against
        return f"the values there stay from {low:.4g} to {high:.4g}" if is_out else None

    def thresholds(self, far: Case) -> list[tuple[str, float, float]]:
        """The graph's thresholds on sizes, each with its gap on the example and on this case."""
        with self._carefully():
            if self._sampled is None:
                return []
            cutter, usual = self._sampled
            near = {key: gap for key, gap in gaps(cutter, usual).items() if gap >= 0}
            if not near:
                return []
            feed, read = self.recording.feed(far), set(cutter.reads([at for at, _ in near]))
            # A backend will show it if the graph fails there.
            with contextlib.suppress(StageError, BackendUnavailable):
                samples = sample_values(self.witness, cutter, feed, read)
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
            self.search.errors.append(describe_error(error, lines=1))

    @cached_property
    def sides(self) -> Sides | None:
        with self._carefully():
            return self._sampled and Sides.of(self.recording, self.trace, *self._sampled)
        return None

    def cutter_of(self, graph: Graph) -> Cutter:
        return Cutter(graph)

    @cached_property
    def _sampled(self) -> tuple[Cutter, dict[str, Sample]] | None:
        search, graph = self.search, self.recording.graph
        if not search.is_on:
            return None
        if precision := self.recording.precision:
            self.obstacle = f"the {'graph' if graph.precision else 'model'} is {precision}"
        elif sum(search.usual.work) > _MOST_WORK * search.effort:
            self.obstacle = "the example is too large at this effort"
        elif search.is_blind:
            self.obstacle = "the model fails while it is watched"
        if self.obstacle:
            return None
        cutter, feed = self.cutter_of(graph), self.recording.feed(self.case)
        try:
            return cutter, sample_values(self.witness, cutter, feed)
        except (StageError, BackendUnavailable):
            self.obstacle = "onnxruntime cannot run the graph"
            return None

    @cached_property
    def _distinct(self) -> Distinct | None:
        if (sides := self.sides) is None:
            return None
        trace, legal = self.trace, {}
        for name, domain in self.search.domains.items():
            if domain.is_pinned or not isinstance(domain, Floats | Integers | Complex):
                values = (case.inputs[name] for case in (self.case, *self.first_round))
                legal[trace.inputs[name]] = [
                    x for x in values if x.shape == self.case.inputs[name].shape
                ]
        used = trace.needed(trace.outputs.values(), ())
        tests = [step for step in used if self.tests_for_nan(step)]
        drawer = Drawer(sides, self.search.effort, legal, frozenset(trace.needed(tests, ())))
        with self._carefully():
            return distinct_pieces(drawer, Bench(self.witness), self.folder)
        return None

    @cached_property
    def first_round(self) -> list[Case]:
        """The example, and its probes."""
        probes = [t.case for t in self.search.trials] if self.probes is None else self.probes
        return [self.search.given[0], *(c for c in probes if c.origin and not c.origin.goal)]

    @cached_property
    def case(self) -> Case:
        """The one to cut on. A dummy of zeros or ones would make many values equal."""
        example, domains = self.first_round[0], self.search.domains.items()
        varying = [n for n, d in domains if isinstance(d, Floats | Integers) and not d.is_pinned]

        def variety(case: Case) -> int:
            if any(x.shape != example.inputs[name].shape for name, x in case.inputs.items()):
                return -1
            return sum(bool((x := case.inputs[n].ravel()[:999]).max() > x.min()) for n in varying)

        return max(self.first_round, key=variety)

    @property
    def ranges(self) -> dict[str, Range]:
        return {name: _range_of(domain) for name, domain in self.search.domains.items()}

    def _follow(
        self, goal: PieceGoal, difference: Difference, bench: Bench, known: Sequence[Case]
    ) -> Goal | None:
        assert self._distinct is not None
        suspect = Suspect(
            self._distinct, goal.output, difference, self.bounds, bench, self.complex_steps
        )
        with self._carefully():
            search, recording = self.search, self.recording
            return Reaching(search, recording, suspect, goal.goal, self.steering, known).outcome()
        return None

    def _has_limit(self, step: int, source: str | None, limit: Decision) -> bool:
        own = self.trace.steps[step]
        return (own.place.source, own.operator) == (source, limit.operator)


def _range_of(domain: Domain) -> Range:
    if isinstance(domain, Mask):
        return min(domain.kept, domain.hidden), max(domain.kept, domain.hidden)
    if isinstance(domain, Causal):
        return min(domain.below, domain.above), max(domain.below, domain.above)
    if isinstance(domain, Integers) and domain.context.lookups:
        return domain.whole_range()
    return domain.declared or ANY

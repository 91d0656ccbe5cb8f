"""What other runtimes make of a graph with no torch model behind it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..backends.isolation.worker import Session, Worker
from ..core.outcome import Outcome
from ..core.recording import Array, Case, Graph


@dataclass
class Witnesses:
    graph: Graph
    cases: Sequence[Case]
    workers: Mapping[str, Worker]
    _answers: dict[str, dict[str, list[Array]] | str] = field(default_factory=dict)

    def ask(self, name: str) -> Mapping[str, Sequence[Array]] | str:
        """The outputs for each case, or why there are none."""
        if name not in self._answers:
            attempt, worker = Outcome(), self.workers[name]
            with attempt.catching(), Session(worker, self.graph.path) as session:
                attempt.skipped = worker.runtime().cannot_run
                if not attempt.skipped:
                    session.load()
                    session.compile([case.inputs for case in self.cases])
                    self._answers[name] = {c.name: session.run(c.inputs) for c in self.cases}
            if name not in self._answers:
                why = (attempt.skipped or attempt.faults[0].message).partition("\n")[0]
                self._answers[name] = f"cannot run it ({why})"
        return self._answers[name]

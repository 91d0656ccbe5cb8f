"""The pipeline again, for a diagnosis: on another worker, or with nodes kept in float32."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..backends.isolation.worker import Session, Worker
from ..compare.cases import Comparer
from ..core.outcome import Outcome
from ..core.recording import Recording
from ..core.result import BackendUnavailable, StageError
from ..core.tolerance import Tolerance
from ..diagnose.runner import Runner
from ..execute.calls import build, run_cases
from ..transforms.applying import Shipper, audited
from ..transforms.builtin import BUILT_IN, MayMiss
from ..transforms.chain import Transform

_Shipped = tuple[Recording, Sequence[str]] | None


@dataclass
class Rechecks:
    comparer: Comparer | None
    shipper: Shipper | None
    _last: tuple[list[str], Path, _Shipped] | None = field(default=None, init=False)

    @property
    def can_keep(self) -> bool:
        return self._lowering is not None

    def run(
        self, recording: Recording, tolerances: Sequence[Tolerance], worker: Worker, runner: Runner
    ) -> Outcome:
        assert self.comparer is not None
        outcome, comparer = Outcome(), Comparer(recording, self.comparer.live, tolerances)

        def timeout() -> float:
            runner.step("checking again")
            return min(worker.timeout, runner.seconds_left)

        with outcome.catching(), Session(worker, recording.graph.path, timeout, cached=False) as s:
            if not (reason := worker.runtime().cannot_run):
                build(s, recording, outcome)
                run_cases(s, comparer, outcome)
            outcome.skipped = outcome.skipped or reason
        runner.step("checking again")  # a run that the budget cut short says nothing
        return outcome

    def keeping(self, nodes: Sequence[str], runner: Runner) -> _Shipped:
        """The recording with these kept in float32 too, and the nodes that still overflow."""
        assert self.comparer is not None
        assert self.shipper is not None
        if self._last and self._last[0] == list(nodes):
            return self._last[2]
        if self._last:
            shutil.rmtree(self._last[1], ignore_errors=True)
        folder, recording = Path(tempfile.mkdtemp(dir=runner.folder)), self.comparer.recording
        shipper, shipped = replace(self.shipper, chain=self._chain(nodes), cache=None), None
        try:
            if nodes and recording.untransformed:
                recording = shipper.transformed(
                    recording.untransformed, folder, runner.seconds_left
                )
            found = shipper.audit(recording, runner.seconds_left)
            shipped = audited(recording, found), found.keep
        except (StageError, BackendUnavailable):
            pass
        runner.step("transforming again")
        self._last = list(nodes), folder, shipped
        return shipped

    def argument(self, nodes: Sequence[str]) -> Any:
        """What to give as `transform=`."""
        parts = [{t.name: dict(t.options)} if t.options else t.name for t in self._chain(nodes)]
        return parts[0] if len(parts) == 1 else parts

    @property
    def _lowering(self) -> Transform | None:
        chain = self.shipper.chain if self.shipper else ()
        takers = (BUILT_IN["fp16"], BUILT_IN["int8"])
        return next((transform for transform in chain if transform.function in takers), None)

    def _chain(self, nodes: Sequence[str]) -> list[Transform]:
        assert self.shipper is not None
        return [
            replace(t, options={"keep": [*map(MayMiss, t.options.get("keep", ())), *nodes]})
            if t is self._lowering
            else t
            for t in self.shipper.chain
        ]

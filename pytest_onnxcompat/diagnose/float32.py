"""Diagnosing a graph in reduced precision: which layers lose most, and which to keep in float32."""

from __future__ import annotations

import contextlib
import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ..backends.isolation.worker import Worker
from ..compare.cases import Comparer
from ..core.recording import Precision, Recording
from ..core.result import BackendUnavailable, StageError, Symptom
from ..core.text import plural
from ..core.tolerance import tolerance_for
from ..transforms.applying import audited, run_audit, transformed
from ..transforms.builtin import BUILT_IN, MayMiss
from ..transforms.chain import Transform
from .failed_check import FailedCheck
from .layers import layer_errors
from .runner import OutOfTime, Runner

_RANKED = 3
_Transformed = tuple[Recording, Sequence[str]] | None  # with the nodes that still overflow


class Float32Search:
    """Looks for the fewest nodes that, kept in float32, let the check pass."""

    def __init__(
        self, failed: FailedCheck, runner: Runner, witness: Worker, update: Callable[..., None]
    ) -> None:
        self._failed, self._runner, self._update = failed, runner, update
        # The witness stands in for a backend that cannot run here.
        self._workers = [failed.worker, witness]
        self._is_overflow = failed.fault.symptom is Symptom.OVERFLOW
        self._notes: list[str] = []
        takers = (BUILT_IN["fp16"], BUILT_IN["int8"])  # of keep=
        self._lowering = next((t for t in failed.prepared.chain if t.function in takers), None)
        self._last: tuple[list[str], _Transformed] | None = None

    def search(self, notes: Sequence[str]) -> None:
        """Keep ever more of the worst nodes until that mends it, then let go of what it can."""
        failed, self._notes = self._failed, list(notes)
        needed = self._overflowing() if self._is_overflow and self._lowering else []
        is_mended = bool(needed) and self._try(needed)
        ranked = [node for node in self._rank() if node not in needed]
        tolerance = tolerance_for(failed.fault.output or "", failed.tolerances)
        has_goal = tolerance or failed.recording.graph.precision is not Precision.QUANTISED
        if is_mended or not has_goal or not self._lowering:
            return
        count = 0
        while count < len(ranked):
            count = min(max(2 * count, 1), len(ranked))
            if self._try([*needed, *ranked[:count]]):
                with contextlib.suppress(OutOfTime):  # the last set that was offered does mend it
                    self._shrink(needed, ranked[:count])
                return
        self._update(notes=(*self._notes, "no set of nodes that is kept in float32 mends it"))

    def _rank(self) -> list[str]:
        failed = self._failed
        layers = layer_errors(failed.recording, failed.case, self._runner, self._workers)
        ranked = sorted((layer for layer in layers if layer.error), key=lambda layer: -layer.error)
        self._update(layers=tuple(layers))
        if ranked and not self._is_overflow:
            listed = ", ".join(
                f"{layer.module or layer.node} ({layer.op_type}, {layer.error:.1g})"
                for layer in ranked[:_RANKED]
            )
            self._notes.append(f"the layers that add the most error: {listed}")
            self._update(notes=tuple(self._notes))
        return [layer.node for layer in ranked]

    def _overflowing(self) -> list[str]:
        """A node that is kept may pass on a value that the next one cannot hold either."""
        kept: list[str] = []
        while True:
            self._runner.step("following the overflow")
            shipped = self._keeping(kept)
            more = [node for node in shipped[1] if node not in kept] if shipped else []
            if not more:
                return kept
            kept = [*kept, *more]

    def _shrink(self, needed: list[str], optional: list[str]) -> None:
        size = len(optional) // 2
        while size:
            for part in [optional[i : i + size] for i in range(0, len(optional), size)][::-1]:
                fewer = [node for node in optional if node not in part]
                if fewer and self._try([*needed, *fewer]):
                    optional = fewer
            size //= 2

    def _try(self, kept: list[str]) -> bool:
        """Offers the set, if the whole check passes with it."""
        failed = self._failed
        self._runner.step(f"trying with {plural(len(kept), 'node')} kept in float32")
        shipped = self._keeping(kept)
        if shipped is None or shipped[0].faults or not shipped[0].graph.precision:
            return False
        comparer = Comparer(shipped[0], failed.live, failed.tolerances)
        for worker in self._workers:
            if not (again := self._runner.check_again(comparer, worker)):
                continue
            if not again.outcome.faults:
                self._offer(kept, "" if worker is failed.worker else " on onnxruntime")
            return not again.outcome.faults
        return False

    def _offer(self, kept: list[str], place: str) -> None:
        part = self._failed.recording.part
        steps = [{t.name: dict(t.options)} if t.options else t.name for t in self._chain(kept)]
        argument = json.dumps(steps if steps[1:] else steps[0], ensure_ascii=False)
        mend = (
            f"with {plural(len(kept), 'node')} kept in float32, "
            f"{f'the {part} graph' if part else 'it'} passes{place}:\ntransform={argument}"
        )
        self._update(keep=tuple(kept), notes=(*self._notes, mend))

    def _keeping(self, kept: list[str]) -> _Transformed:
        """The graph transformed again with these nodes in float32. None if that fails."""
        if self._last and self._last[0] == kept:
            return self._last[1]
        runner, recording, worker = (
            self._runner,
            self._failed.recording,
            self._failed.pool.for_transforms,
        )
        for earlier in runner.folder.glob("kept-*"):  # the disk need hold only one graph at a time
            shutil.rmtree(earlier, ignore_errors=True)
        folder, shipped = Path(tempfile.mkdtemp(prefix="kept-", dir=runner.folder)), None
        with contextlib.suppress(StageError, BackendUnavailable):
            if kept and (source := recording.untransformed):
                recording = transformed(
                    source, self._chain(kept), folder, worker, runner.seconds_left
                )
            found = run_audit(recording, worker, runner.seconds_left)
            shipped = audited(recording, found), found.keep
        runner.step("transforming again")
        self._last = kept, shipped
        return shipped

    def _chain(self, kept: Sequence[str]) -> list[Transform]:
        return [
            replace(t, options={"keep": [*map(MayMiss, t.options.get("keep", ())), *kept]})
            if t is self._lowering
            else t
            for t in self._failed.prepared.chain
        ]

"""The backend's own state, from step to step and from one graph of a model to the next."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ..core.outcome import Outcome
from ..core.recording import Array, Arrays, Case, Recording, Role
from ..core.result import Metric
from ..core.text import plural

_LONG_RUN = 16  # steps in a row, over which drift has had its chance
# Rounding that merely adds up takes hundreds of steps to show in float32. Sooner, it was magnified.
_SOON = 64


@dataclass
class Carried:
    is_spoilt: bool = False  # by a step that was wrong by itself
    may_be_rounding: bool = False  # whether eager torch has strayed since the last restart
    _is_coarse_and_chaotic: bool = False  # then the graph strays earlier than eager torch did
    _runs: list[int] = field(default_factory=lambda: [1])  # the steps from restart to restart
    _outputs: dict[str, Array] = field(default_factory=dict)  # the latest of each name
    _handed: dict[str, Array] = field(default_factory=dict)
    _tokens: list[bool] = field(default_factory=list)  # for each token, whether eager chose it too

    def own_case(self, recording: Recording, case: Case) -> Case | None:
        """With the backend's state in place of eager's. None where it has none that would do."""
        if case is recording.cases[0]:
            is_chaotic = any(step.is_sensitive for step in recording.cases[:_SOON])
            is_lowered = any(
                recording.precision_of(name) and case.outputs[name].itemsize > 2
                for name in recording.carry.values()
            )
            self._is_coarse_and_chaotic = is_chaotic and is_lowered
            state = self._latest(recording.handed)
            self._handed = {name: state[name] for name in state.keys() - recording.carry.keys()}
        elif case.role is Role.STEP:
            self._runs[-1] += 1
            self.may_be_rounding |= case.is_sensitive or self._is_coarse_and_chaotic
            state = {**self._handed, **self._latest(recording.carry)}
        else:
            return None
        if not state:
            return None
        inputs = {name: state[name] if name in state else case.inputs[name] for name in case.inputs}
        return replace(case, inputs=inputs)

    def keep(self, recording: Recording, case: Case, outputs: Arrays) -> None:
        """An output of another shape or type has failed already: eager's takes its place."""
        wanted = {*recording.carry.values(), *(case.outputs if recording.part else ())}
        for name in filter(None, {*wanted, recording.logits}):
            self._outputs.pop(name, None)
            got, expected = outputs.get(name), case.outputs[name]
            if got is not None and (got.shape, got.dtype) == (expected.shape, expected.dtype):
                self._outputs[name] = got
        if recording.logits and (logits := self._outputs.get(recording.logits)) is not None:
            chosen = (x[:, -1].argmax(-1) for x in (logits, case.outputs[recording.logits]))
            self._tokens += np.equal(*chosen).tolist()

    def restart(self, recording: Recording, case: Case) -> None:
        """Go on from eager's state, after a drift that rounding explains."""
        self._outputs.update({name: case.outputs[name] for name in recording.carry.values()})
        if recording.part:
            self._outputs, self._handed = dict(case.outputs), {}
        self.may_be_rounding = False
        self._runs.append(0)

    def findings(self, recording: Recording) -> Outcome:
        share = sum(self._tokens) / max(1, len(self._tokens))
        found = Outcome(
            metrics=(Metric("tokens", recording.logits, share),) if self._tokens else ()
        )
        if len(self._runs) == 1:
            return found
        if recording.before:
            note = (
                "the rounding errors of an earlier graph showed in the logits, so the backend's "
                "state was reset to eager torch's for the remaining steps"
            )
            return replace(found, notes=(note,))
        note = (
            f"drift was followed for at most {plural(max(self._runs), 'step')} in a row: "
            "the model magnifies rounding errors that fast even in eager torch, so the backend's "
            "state was then reset to eager torch's. A slower drift would not show"
        )
        is_long = max(self._runs) >= _LONG_RUN and not self._is_coarse_and_chaotic
        return replace(found, notes=(note,)) if is_long else replace(found, unchecked=(note,))

    def _latest(self, sources: Mapping[str, str]) -> dict[str, Array]:
        return {name: self._outputs[s] for name, s in sources.items() if s in self._outputs}


def is_in_sequence(recording: Recording, case: Case) -> bool:
    has_sequence = recording.carry or recording.part or recording.logits
    return case.role is Role.STEP or (case is recording.cases[0] and bool(has_sequence))

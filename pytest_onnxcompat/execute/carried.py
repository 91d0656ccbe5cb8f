"""The backend's own state, from step to step and from one graph of a model to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..core.outcome import Outcome
from ..core.recording import Array, Arrays, Case, Recording, Role
from ..core.result import Fault, Metric, OutputResult
from ..core.text import plural

_DRIFT = "look for a small, one-sided error in how the state is updated, or a narrower type for it"
_LONG_RUN = 16  # steps in a row, over which drift has had its chance


@dataclass
class Carried:
    is_spoilt: bool = False  # by a step that was wrong by itself
    may_be_rounding: bool = False  # whether eager torch has strayed since the last restart
    _runs: list[int] = field(default_factory=lambda: [1])  # the steps from restart to restart
    _outputs: dict[str, Array] = field(default_factory=dict)  # the latest of each name
    _handed: dict[str, Array] = field(default_factory=dict)
    _tokens: list[bool] = field(default_factory=list)  # for each, whether it is eager's

    def own_case(self, recording: Recording, case: Case) -> Case | None:
        """With the backend's state in place of eager's. None where it has none that would do."""
        if case is recording.cases[0]:
            state = self._latest(recording.handed)
            self._handed = {name: state[name] for name in state.keys() - recording.carry.keys()}
        elif case.role is Role.STEP:
            self._runs[-1] += 1
            self.may_be_rounding |= case.is_sensitive
            state = {**self._handed, **self._latest(recording.carry)}
        else:
            return None
        if not state:
            return None
        inputs = {name: state[name] if name in state else case.inputs[name] for name in case.inputs}
        return replace(case, inputs=inputs)

    def keep(self, recording: Recording, case: Case, outputs: Arrays) -> None:
        """What is of another shape or type has failed already, and eager's takes its place."""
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

    def conclude(self, recording: Recording, outcome: Outcome) -> None:
        outcome.metrics += self._metrics(recording)
        if self._runs[1:] and recording.before:
            outcome.notes.append(
                "an earlier graph's rounding showed in the logits, so the steps went on from eager "
                "torch's state"
            )
        elif self._runs[1:]:
            (outcome.notes if max(self._runs) >= _LONG_RUN else outcome.unchecked).append(
                f"drift was followed for at most {plural(max(self._runs), 'step')} in a row: "
                "eager torch itself magnifies rounding that fast, so the backend then went on "
                "from eager's state"
            )

    def _metrics(self, recording: Recording) -> list[Metric]:
        share = sum(self._tokens) / max(1, len(self._tokens))
        return [Metric("tokens", recording.logits, share)] if self._tokens else []

    def _latest(self, sources: Mapping[str, str]) -> dict[str, Array]:
        return {name: self._outputs[s] for name, s in sources.items() if s in self._outputs}


def is_in_sequence(recording: Recording, case: Case) -> bool:
    has_sequence = recording.carry or recording.part or recording.logits
    return case.role is Role.STEP or (case is recording.cases[0] and bool(has_sequence))


def by_itself(fault: Fault) -> Fault:
    why = "this step is wrong by itself, even from eager torch's state"
    return replace(fault, message=f"{fault.message}\n{why}")


def by_drift(fault: Fault, alone: Sequence[OutputResult]) -> Fault:
    """`alone` are the step's results from eager's state."""
    why = "only by drift: from eager torch's state, this step is right"
    worst = max(alone, key=lambda result: result.max_scaled_error or 0, default=None)
    if worst and worst.max_scaled_error:
        why += f", with an error of {worst.max_scaled_error:.1g} in '{worst.name}'"
    return replace(fault, message=f"{fault.message}\n{why}", is_drift=True, hint=_DRIFT)

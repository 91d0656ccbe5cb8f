"""Trying candidate inputs in eager torch, within a budget of calls, and keeping some as probes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from ..core.recording import Case, Origin, Recording, Role
from ..model.arguments.axes import Axis
from ..model.arguments.call import Tensors
from ..model.eager.limits import NO_LIMIT
from ..model.eager.tensors import is_integer
from ..model.reference import Reference
from .domains.fields import as_fields
from .domains.integers import Integers
from .domains.kinds import Complex, Context, Domain, Draw, Flag, Floats, as_mask
from .observe.observation import Observation
from .observe.observer import observe
from .steadiness.admission import Admission

# A model is heavy if a call makes more elements than this, or if it has more weights. Each probe
# then costs a slow backend seconds, so it gets fewer.
_HEAVY_WORK, _HEAVY_WEIGHTS = 5e6, 2e7
_CALLS, _CALLS_IF_HEAVY = 400, 100


@dataclass(frozen=True)
class Trial:
    """A case, and what was seen while eager torch ran it."""

    case: Case
    tensors: Tensors
    seen: Observation


class Search:
    def __init__(
        self, reference: Reference, recording: Recording, axes: Sequence[Axis], stays_in_range: bool
    ) -> None:
        self._stays_in_range = stays_in_range
        self.reference, self.recording = reference, recording
        self.example = reference.call.tensors
        self.is_dynamo = getattr(reference.request.settings, "exporter", None) == "dynamo"
        #: The user's cases, and then the probes that were kept.
        self.trials: list[Trial] = []
        self.unchecked: list[str] = []
        self.is_blind = False  # whether the model fails when observed, though it runs otherwise
        # The first and the last step show which sizes and branches the state reaches.
        steps = [case for case in recording.cases if case.role is Role.STEP]
        for case in (*reference.given, *steps[:1], *steps[1:][-1:]):
            tensors = reference.tensors(case)
            seen = observe(reference.eager, tensors, NO_LIMIT)
            self.is_blind |= seen is None
            self.trials.append(Trial(case, tensors, seen or Observation()))
        self.usual = self.trials[0].seen  # what the example does
        self.domains = {name: domain_of(reference, name, self.usual, axes) for name in self.example}
        weights = sum(tensor.numel() for tensor in reference.eager.state.tensors)
        self.is_heavy = sum(self.usual.work) > _HEAVY_WORK or weights > _HEAVY_WEIGHTS
        self._last_call = reference.eager.calls + (_CALLS_IF_HEAVY if self.is_heavy else _CALLS)
        self._admission = Admission(reference, can_perturb=not self.is_blind)
        self._allowed = {hazard for trial in self.trials for hazard in trial.seen.hazards}

    @property
    def has_calls_left(self) -> bool:
        return self.reference.eager.calls < self._last_call

    def may_leave_range(self, name: str) -> bool:
        """A graph in reduced precision was made for the example's range, unless one is declared."""
        return not self._stays_in_range or name in self.reference.ranges

    def draws(self, *label: object, attempt: int = 0) -> dict[str, Draw]:
        """A `Draw` for each input, at the example's size. The label and the attempt seed them."""
        label += (attempt,) if attempt else ()
        generator = self.reference.eager.generator(*label)
        return {name: Draw(tuple(t.shape), generator) for name, t in self.example.items()}

    def observe(self, tensors: Tensors) -> Observation | None:
        """None where eager torch rejects the inputs, or leaves their result undefined."""
        if self.is_blind:
            return None if self.reference.eager.attempt(tensors) is None else Observation()
        seen = observe(self.reference.eager, tensors)
        return seen if seen and seen.hazards <= self._allowed else None

    def first_of(self, name: str, origin: Origin, attempts: Iterable[Tensors]) -> Trial | None:
        """Keep the first attempt that is new and is admitted, as the probe of this name."""
        for tensors in attempts:
            if origin.is_wide and not self.has_calls_left:
                break
            if any(all(repeats(tensors[n], t.tensors[n]) for n in tensors) for t in self.trials):
                continue
            seen = self.observe(tensors)
            if seen and (trial := self.keep(name, origin, tensors, seen)):
                return trial
        return None

    def keep(self, name: str, origin: Origin, tensors: Tensors, seen: Observation) -> Trial | None:
        changed = tuple(n for n, t in tensors.items() if not repeats(t, self.example[n]))
        has_new_integers = any(not tensors[name].is_floating_point() for name in changed)
        origin = replace(
            origin, changed=origin.changed or changed, has_new_integers=has_new_integers
        )
        if (case := self._admission.case(name, origin, tensors, seen)) is None:
            return None
        self.trials.append(Trial(case, tensors, seen))
        return self.trials[-1]


def domain_of(
    reference: Reference, name: str, seen: Observation, axes: Sequence[Axis] = ()
) -> Domain:
    tensors = reference.call.tensors
    example, declared = tensors[name], reference.ranges.get(name)
    if not example.numel():
        return Domain(example, declared)
    if example.is_complex():
        return Complex(example)
    sizes = {size for other, t in tensors.items() if other != name for size in t.shape}
    dynamic = {axis.index for axis in axes if axis.input == name}
    context = Context(name, declared, seen.lookups.get(name, set()), sizes, dynamic)
    if special := as_fields(example, context) or as_mask(example, context):
        return special
    if example.is_floating_point():
        return Floats(example, declared)
    return Integers(example, declared, context=context) if is_integer(example) else Flag(example)


def repeats(new: torch.Tensor, old: torch.Tensor) -> bool:
    """Whether `new` has nothing to add. Unlike in `is_same`, a NaN in it matches any value."""
    return new.shape == old.shape and bool(((new == old) | (new != new)).all())

"""Trying inputs in eager torch, within a budget of calls, and keeping the ones that count."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from ..core.recording import Case, Origin, Recording, Role
from ..model.arguments.call import Tensors
from ..model.eager.randomness import derive_seed
from ..model.reference import Reference
from .domains.fields import as_fields
from .domains.integers import Integers
from .domains.kinds import Complex, Context, Domain, Draw, Flag, Floats, two_valued
from .observe.observation import Observation
from .observe.observer import observe
from .observe.taint import is_integer
from .steadiness.admission import Admission

# Above either, a probe costs a slow backend seconds: the elements that a call makes, and weights.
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
        self,
        reference: Reference,
        recording: Recording,
        dynamic: Mapping[str, set[int]],
        stays_in_range: bool,
    ):
        self._stays_in_range = stays_in_range
        self.reference, self.recording = reference, recording
        self.example = reference.call.tensors
        #: The user's cases, and then the probes that were kept.
        self.trials: list[Trial] = []
        self.unchecked: list[str] = []
        self.is_blind = False  # whether the model fails under watch, though it runs without
        # A few steps show the sizes and the branches that the state reaches.
        steps = [case for case in recording.cases if case.role is Role.STEP]
        for case in (*reference.given, *steps[:1], *steps[1:][-1:]):
            tensors = reference.tensors(case)
            seen = observe(reference.eager, tensors)
            self.is_blind |= seen is None
            self.trials.append(Trial(case, tensors, seen or Observation()))
        self.domains = {
            name: domain_of(reference, name, self.trials[0].seen, dynamic.get(name, ()))
            for name in self.example
        }
        weights = sum(tensor.numel() for tensor in reference.eager.state.tensors)
        self.is_heavy = self.work > _HEAVY_WORK or weights > _HEAVY_WEIGHTS
        self._last_call = reference.eager.calls + (_CALLS_IF_HEAVY if self.is_heavy else _CALLS)
        self._admission = Admission(reference, can_shake=not self.is_blind)
        self._allowed = {hazard for trial in self.trials for hazard in trial.seen.hazards}

    @property
    def work(self) -> int:
        return sum(self.trials[0].seen.work)

    @property
    def has_calls_left(self) -> bool:
        return self.reference.eager.calls < self._last_call

    def may_leave_range(self, name: str) -> bool:
        """A graph in reduced precision was made for the example's range, unless one is declared."""
        return not self._stays_in_range or name in self.reference.ranges

    def draws(self, *label: object) -> dict[str, Draw]:
        """For each input, at the example's size. The same label gives the same numbers."""
        generator = torch.Generator().manual_seed(derive_seed(self.reference.eager.seed, *label))
        return {name: Draw(tuple(t.shape), generator) for name, t in self.example.items()}

    def observe(self, tensors: Tensors) -> Observation | None:
        """None where eager torch rejects the inputs, or leaves their result undefined."""
        if self.is_blind:
            return None if self.reference.eager.attempt(tensors) is None else Observation()
        seen = observe(self.reference.eager, tensors, self.trials[0].seen)
        return seen if seen and seen.hazards <= self._allowed else None

    def first_of(self, name: str, origin: Origin, attempts: Iterable[Tensors]) -> Trial | None:
        """Keep the first attempt that counts, as the probe of this name."""
        for tensors in attempts:
            if origin.is_wide and not self.has_calls_left:
                break
            if any(are_equal(tensors, trial.tensors) for trial in self.trials):
                continue
            if (seen := self.observe(tensors)) and (
                trial := self.keep(name, origin, tensors, seen)
            ):
                return trial
        return None

    def keep(self, name: str, origin: Origin, tensors: Tensors, seen: Observation) -> Trial | None:
        changed = tuple(n for n, t in tensors.items() if not _is_equal(t, self.example[n]))
        has_new_integers = any(not tensors[name].is_floating_point() for name in changed)
        origin = replace(
            origin, changed=origin.changed or changed, has_new_integers=has_new_integers
        )
        if (case := self._admission.case(name, origin, tensors, seen)) is None:
            return None
        self.trials.append(Trial(case, tensors, seen))
        return self.trials[-1]


def domain_of(reference: Reference, name: str, seen: Observation, dynamic: Iterable[int]) -> Domain:
    tensors = reference.call.tensors
    example, declared = tensors[name], reference.ranges.get(name)
    if not example.numel():
        return Domain(example, declared)
    if example.is_complex():
        return Complex(example)
    sizes = {size for other, t in tensors.items() if other != name for size in t.shape}
    context = Context(name, declared, seen.lookups.get(name, set()), sizes, set(dynamic))
    if special := as_fields(example, context) or two_valued(example, context):
        return special
    if example.is_floating_point():
        return Floats(example, declared)
    return Integers(example, declared, context=context) if is_integer(example) else Flag(example)


def are_equal(some: Tensors, others: Tensors) -> bool:
    return all(_is_equal(tensor, others[name]) for name, tensor in some.items())


def _is_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | (one != one)).all())

"""Hidden state: what a model keeps from one call to the next, which a graph cannot."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch

from ..compare.outputs import are_identical
from ..core.exhaustion import exhaustion
from ..core.result import Fault
from ..core.text import some_of
from ..graph.model import invalid
from ..model.arguments.arrays import output_arrays
from ..model.arguments.call import Tensors
from ..model.eager.randomness import seeded
from ..model.eager.state import Variable
from ..model.eager.tensors import is_same
from ..model.reference import Reference
from ..probes.domains.kinds import UNLIMITED, Causal, Mask
from ..probes.eager.inputs import example_domains
from .argument_state import differ, filled_containers, written_inputs

_CALLS = 4  # in a row, since a window or a warm-up may take a few to show
_MUCH_LATER = 10**6  # calls that a counter is then advanced by
_FAR = 100  # times the example's values


def lost_state(reference: Reference) -> list[Fault]:
    """Faults for state in the model itself, and for state that it leaves in its arguments."""
    eager, example = reference.eager, reference.call.tensors
    writes, other = _count_writes(reference), other_inputs(reference)
    start = dict(eager.state.variables())
    with eager.bounded_calls():
        copies = reference.call.copies(example)
        outputs = output_arrays(eager.call_again(copies), copy=False)
        # The example ran from this restored state before. Only state out of our reach can differ.
        is_out_of_reach = differ(outputs, reference.example.outputs, exactly=False)
        is_written = not all(is_same(copies[name], example[name]) for name in example)
        del outputs, copies  # they may be large
        copies = reference.call.copies(other)
        # An example of zeros may leave the state as it was, so try other values too.
        with contextlib.suppress(Exception):
            eager.call_bounded(copies)
        changed = list(eager.state.changes(start))
    is_written |= not all(is_same(copies[name], other[name]) for name in other)
    faults = list(written_inputs(reference, other)) if is_written else []
    if is_out_of_reach and not eager.is_on_gpu(example):
        names = [name for name, variable in changed if variable.holder is None]
        return [*faults, _fault(names or ["something outside its modules"])]
    if names := _state_that_matters(reference, start, other, [name for name, _ in changed]):
        return [*faults, _fault(names)]
    # A running maximum or a latch is written on every call, but changes only on an extreme input.
    for far in _extreme_inputs(reference) if changed or writes != _count_writes(reference) else ():
        with eager.bounded_calls():
            with contextlib.suppress(Exception):
                eager.call_bounded(reference.call.copies(far))
            names = [name for name, _ in eager.state.changes(start)]
        if names := _state_that_matters(reference, start, far, names):
            return [*faults, _fault(names)]
    return faults or list(filled_containers(reference, other))


def _state_that_matters(
    reference: Reference, start: Mapping[str, Variable], other: Tensors, changed: list[str]
) -> list[str]:
    """The changed variables that alter later results: all of them, if none does so alone."""
    eager, example = reference.eager, reference.call.tensors

    def alters_later_calls(only: str | None) -> bool:
        """With `only`, every other variable is put back between the calls."""
        *fresh, again = (output_arrays(eager.attempt(t)) for t in (example, other, example))
        is_repeatable = are_identical(fresh[0], again)
        with eager.bounded_calls():
            for call, which in enumerate([0, *[1] * (_CALLS - 2), 0, 1]):
                for name, variable in eager.state.changes(start):
                    if only not in (None, name):
                        variable.undo()
                    elif call == _CALLS:
                        variable.advance_if_counter(_MUCH_LATER)
                copies = reference.call.copies((example, other)[which])
                try:
                    with seeded(eager.seed):
                        outputs = eager.call_bounded(copies)
                except Exception as error:
                    if exhaustion(error):
                        raise
                    # A cache that is full is state too, unless we advanced its counter ourselves.
                    return call < _CALLS
                if differ(output_arrays(outputs), fresh[which], exactly=is_repeatable):
                    return True
        return False

    if not changed or not alters_later_calls(None):
        return []
    return list(filter(alters_later_calls, changed[:8])) or changed


def _count_writes(reference: Reference) -> int:
    """How often the model's tensors have been written to, even with the values that they had."""
    return sum(t._version for t in reference.eager.state.tensors if not t.is_inference())


def _extreme_inputs(reference: Reference) -> Iterator[Tensors]:
    """Floats far above the example's and far below, where the model takes them. No masks."""
    example = reference.call.tensors
    masks = {n for n, d in example_domains(reference).items() if isinstance(d, Mask | Causal)}
    for sign in (1, -1):
        far = {
            name: (sign * _FAR * (tensor.abs() + 1)).clamp(*reference.ranges.get(name, UNLIMITED))
            for name, tensor in example.items()
            if tensor.is_floating_point() and name not in masks
        }
        if far and reference.eager.attempt({**example, **far}) is not None:
            yield {**example, **far}


def other_inputs(reference: Reference) -> Tensors:
    """Other floats than the example's, if the model takes them. Integers only change places."""
    example = reference.call.tensors
    generator = reference.eager.generator("state")
    moved = {}
    for name, tensor in example.items():
        if tensor.is_floating_point():
            moved[name] = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor)
            if tensor.any():
                moved[name].div_(2).add_(0.5).mul_(tensor)
    rolled = {name: t.roll(1, -1) for name, t in example.items() if t.dim() and name not in moved}
    choices = ({**example, **moved, **rolled}, {**example, **moved})
    return next((new for new in choices if reference.eager.attempt(new) is not None), example)


def _fault(names: Sequence[str]) -> Fault:
    return invalid(
        f"the model keeps state in {some_of(names)}: a call changes it, and later results with "
        "it. The graph has no memory, so it is right for the first call at most",
        "pass the state in and out as tensors, and check the steps with carry=",
        about="lost state",
    )

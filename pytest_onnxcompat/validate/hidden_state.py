"""State that a model keeps from one call to the next, which a graph cannot."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence

import torch

from ..compare.outputs import are_identical
from ..core.result import Fault
from ..core.text import some_of
from ..graph.model import invalid
from ..model.arguments.arrays import output_arrays
from ..model.arguments.call import Tensors
from ..model.eager.contents import Change, Contents
from ..model.eager.randomness import derive_seed, seeded
from ..model.reference import Reference
from ..probes.domains.kinds import UNLIMITED
from .argument_state import differ, filled_containers, was_written, written_inputs

_CALLS = 4  # in a row: a window or a warm-up may take a few to show
_MUCH_LATER = 10**6  # calls, that a counter is put forward by
_FAR = 100  # times the example's values
_REMEDY = "pass the state in and out as tensors, and check the steps with carry="


def lost_state(reference: Reference) -> list[Fault]:
    eager, example = reference.eager, reference.call.tensors
    writes, other = _writes(reference), _elsewhere(reference)
    contents = Contents(eager.model, eager.modules)
    with eager.prepared(), warnings.catch_warnings(action="ignore"):
        copies = reference.call.copies(example)
        outputs = output_arrays(eager.forward_in_place(copies), copy=False)
        # Two calls from the same restored state differ only by what we cannot restore.
        is_outside = differ(outputs, reference.example.outputs, exactly=False)
        is_written = was_written(copies, example)
        del outputs, copies  # they may be large
        copies = reference.call.copies(other)
        # An example of zeros may leave the state as it was.
        with contextlib.suppress(Exception):
            eager.forward_in_place(copies)
        changed = list(contents.changes(eager.state.changed_tensors()))
    is_written |= was_written(copies, other)
    faults = list(written_inputs(reference, other)) if is_written else []
    if is_outside and not eager.is_on_gpu(example):
        names = [change.name for change in changed if not change.can_be_undone]
        return [*faults, _fault(names or ["something outside its modules"])]
    if found := _kept_state(reference, contents, other, changed):
        return [*faults, found]
    # A running maximum or a latch is written on every call, but moves only on a far input.
    for far in _far_away(reference) if changed or writes != _writes(reference) else ():
        with eager.prepared(), warnings.catch_warnings(action="ignore"):
            eager.forward_in_place(reference.call.copies(far))
            changed = list(contents.changes(eager.state.changed_tensors()))
        if found := _kept_state(reference, contents, far, changed):
            return [*faults, found]
    return faults or list(filled_containers(reference, other))


def _kept_state(
    reference: Reference, contents: Contents, other: Tensors, changed: Sequence[Change]
) -> Fault | None:
    if not changed or not _remembers(reference, contents, other, None):
        return None
    names = [change.name for change in changed]
    culprits = [name for name in names[:8] if _remembers(reference, contents, other, name)]
    return _fault(culprits or names)


def _writes(reference: Reference) -> int:
    """How often the model's tensors have been written to, even with the values that they had."""
    return sum(t._version for t in reference.eager.state.tensors if not t.is_inference())


def _far_away(reference: Reference) -> Iterator[Tensors]:
    """Floats far above the example's and far below, where the model takes them."""
    example = reference.call.tensors
    for sign in (1, -1):
        far = {
            name: (sign * _FAR * (tensor.abs() + 1)).clamp(*reference.ranges.get(name, UNLIMITED))
            for name, tensor in example.items()
            if tensor.is_floating_point() and "mask" not in name.lower()
        }
        if far and reference.eager.attempt({**example, **far}) is not None:
            yield {**example, **far}


def _fault(names: Sequence[str]) -> Fault:
    return invalid(
        f"the model keeps state in {some_of(names)}: a call changes it, and later results with "
        "it. The graph has no memory, so it is right for the first call at most",
        _REMEDY,
        about="lost state",
    )


def _remembers(reference: Reference, contents: Contents, other: Tensors, only: str | None) -> bool:
    """Whether earlier calls change a later one's result, through all the state or one part."""
    eager, example = reference.eager, reference.call.tensors
    fresh = [output_arrays(eager.attempt(tensors)) for tensors in (example, other)]
    is_repeatable = are_identical(fresh[0], reference.example.outputs)
    with eager.prepared(), warnings.catch_warnings(action="ignore"):
        for call, which in enumerate([0, *[1] * (_CALLS - 2), 0, 1]):
            for change in contents.changes(eager.state.changed_tensors()):
                if only not in (None, change.name):
                    change.undo()
                elif call == _CALLS:
                    change.put_forward(_MUCH_LATER)
            try:
                with seeded(eager.seed):
                    outputs = eager.forward_in_place(reference.call.copies((example, other)[which]))
            except Exception:
                # A cache that is full, or of another size, is state too.
                return call < _CALLS
            if differ(output_arrays(outputs), fresh[which], exactly=is_repeatable):
                return True
    return False


def _elsewhere(reference: Reference) -> Tensors:
    """Other floats than the example's, if the model takes them. Integers only change places."""
    example = reference.call.tensors
    generator = torch.Generator().manual_seed(derive_seed(reference.eager.seed, "state"))
    moved = {}
    for name, tensor in example.items():
        if tensor.is_floating_point():
            moved[name] = torch.rand(tensor.shape, generator=generator).to(tensor)
            if tensor.any():
                moved[name].div_(2).add_(0.5).mul_(tensor)
    rolled = {name: t.roll(1, -1) for name, t in example.items() if t.dim() and name not in moved}
    for tensors in ({**example, **moved, **rolled}, {**example, **moved}):
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            reference.eager.run(tensors)
            return tensors
    return example

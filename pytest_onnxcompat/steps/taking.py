"""The steps of a model with state, as eager torch takes them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim

from ..core.progress import got_to
from ..core.recording import Array, Arrays, Case, Role
from ..core.result import mistake
from ..core.text import describe_error, plural, some_of
from ..graph.axes import Axis
from ..graph.data import MOST_CALLS, bytes_of, check_room, read_calls
from ..graph.stored import spooled
from ..model.arguments.arrays import output_leaves
from ..model.arguments.call import Tensors
from ..model.eager.limits import TooCostly
from ..model.reference import Reference
from .drawing import StepDrawer
from .sensitivity import PerturbedSteps

_DEFAULT_STEPS = 16
_DRAWN = ". Give the steps as a list, since these were drawn"


@dataclass(frozen=True)
class Steps:
    cases: tuple[Case, ...] = ()
    axes: tuple[Axis, ...] = ()  # those whose size changes, and that the user did not declare
    exported_from: Case | None = None  # the step to export with, if not the example
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class _Borrowed(Mapping[str, Array]):
    """A step's inputs, each read from the case that has it on disk, such as the step before."""

    places: Mapping[str, tuple[Arrays, str]]

    def __getitem__(self, name: str) -> Array:
        arrays, theirs = self.places[name]
        return arrays[theirs]

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


def take_steps(reference: Reference, folder: Path) -> Steps:
    __tracebackhide__ = True
    request, call = reference.request, reference.call
    steps = _DEFAULT_STEPS if request.steps is None else request.steps
    drawer = StepDrawer(reference) if _is_count(steps) else None
    first, written = (request.part.first_step if request.part else 0) + 1, 0

    def name_of(number: int) -> str:
        return f"step={first + number}"

    read = partial(read_calls, reference.read_batch, steps, "steps", name_of)
    count, calls = (steps, iter(())) if drawer else read()
    given = (reference.tensors(Case("", inputs)) for inputs in calls)
    # A decoder's cache is only appended to, so its rounding errors do not compound.
    perturbed = None if request.part else PerturbedSteps(reference)
    cases, tensors, outputs = [reference.example], call.tensors, reference.structure
    shapes = [{name: tensor.shape for name, tensor in tensors.items()}]
    for number, step in enumerate([call.tensors] * count if drawer else given, 1):
        name = name_of(number - 1)
        got_to(f"eager torch has taken {plural(number, 'step')}")
        state = state_of(reference, outputs, cases[-1].name)
        others = drawer.next(name, tensors, state) if drawer else _checked(reference, step, name)
        tensors = {**others, **state}
        try:
            outputs = (reference.eager.run_bounded if drawer else reference.eager.run)(tensors)
        except TooCostly as error:
            raise mistake(f"eager torch was stopped on {name}, as {error}{_DRAWN}") from None
        except Exception as error:
            problem = f"eager torch fails on {name}: {describe_error(error)}"
            raise mistake(problem + (_DRAWN if drawer else "")) from error
        case = replace(reference.case(name, tensors, outputs), role=Role.STEP)
        # State is kept once, as an output. It may grow, but it does not shrink.
        size = bytes_of(case) - sum(tensor.nbytes for tensor in state.values())
        check_room("max_new_tokens" if request.part else "steps", written + size * (count - number))
        written += size
        if perturbed and perturbed.diverges_at(case, tensors, lambda o: state_of(reference, o, "")):
            case = replace(case, is_sensitive=True)
        cases.append(_stored(reference, case, tensors, cases[-1], folder / str(number)))
        shapes.append({name: tensor.shape for name, tensor in tensors.items()})
    state_of(reference, outputs, cases[-1].name)  # raises if the last step gave no usable state
    if len(cases) == 1 and not request.part:
        raise mistake("steps= is empty. If it is an iterator, something has used it up")
    return _with_axes(reference, cases, shapes)


def state_of(reference: Reference, outputs: Any, step: str) -> Tensors:
    results, state = output_leaves(outputs), {}
    for name, output in reference.carry.items():
        before, (_, after) = reference.call.tensors[name], results.get(output, (None, None))
        if not isinstance(after, torch.Tensor):
            raise mistake(f"carry: on {step}, the model gives no tensor '{output}' for '{name}'")
        if not _fits(after, before):
            fitting = [other for other, (_, leaf) in results.items() if _fits(leaf, before)]
            raise mistake(
                f"carry: '{name}' is {_described(before)}, but on {step} '{output}' is "
                f"{_described(after)}. State must keep its dtype and its number of axes"
                + (f", as {some_of(fitting)} would" if fitting else "")
            )
        state[name] = after
    return state


def _fits(new: Any, state: torch.Tensor) -> bool:
    return isinstance(new, torch.Tensor) and (new.dtype, new.dim()) == (state.dtype, state.dim())


def _described(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _is_count(steps: Any) -> bool:
    if type(steps) is int and 0 < steps <= MOST_CALLS:
        return True
    if isinstance(steps, torch.Tensor | Mapping | str) or not isinstance(steps, Iterable):
        shown = steps if isinstance(steps, int | float) else f"a {type(steps).__name__}"
        raise mistake(
            f"steps must be a list of calls, or a number from 1 to {MOST_CALLS}, not {shown}"
        )
    return False


def _checked(reference: Reference, tensors: Tensors, name: str) -> Tensors:
    example = reference.call.tensors
    for state in reference.carry:
        if not torch.equal(tensors[state], example[state]):
            raise mistake(f"{name} gives '{state}', which is carried: leave it out of the steps")
    return tensors


def _stored(reference: Reference, case: Case, tensors: Tensors, last: Case, folder: Path) -> Case:
    example = reference.call.tensors
    places = {
        name: (reference.example.inputs, name)
        for name, tensor in tensors.items()
        if tensor.is_set_to(example[name])
    }
    places.update({name: (last.outputs, output) for name, output in reference.carry.items()})
    own = {name: array for name, array in case.inputs.items() if name not in places}
    stored = spooled(replace(case, inputs=own), folder)
    every = {name: places.get(name, (stored.inputs, name)) for name in example}
    return replace(stored, inputs=_Borrowed(every))


def _with_axes(reference: Reference, cases: list[Case], shapes: list[dict[str, Any]]) -> Steps:
    """Make the axes that change from step to step dynamic, and choose the step to export with."""
    if reference.request.exporter is None or reference.request.part:
        return Steps(tuple(cases[1:]))
    changing = [
        (name, index)
        for name, shape in shapes[0].items()
        for index in range(len(shape))
        if any(later[name][index : index + 1] != shape[index : index + 1] for later in shapes)
    ]
    declared = {(axis.input, axis.index) for axis in reference.axes}
    axes = tuple(
        Axis(*place, Dim.DYNAMIC, is_stepped=True) for place in changing if place not in declared
    )
    axes = axes if reference.request.settings else ()  # the user's own exporter chooses its axes
    more = f", and {len(axes) - 1} more," if axes[1:] else ""
    notes = [f"{axes[0]}{more} was made dynamic, as it changes with the steps"] if axes else []

    def small_axes(step: int) -> int:
        sizes = ((shapes[step][name][index : index + 1] or (2,))[0] for name, index in changing)
        return sum(max(0, 2 - size) for size in sizes)

    if best := min(range(len(cases)), key=small_axes):
        notes.append(f"exported from {cases[best].name}, as torch may make a size of 0 or 1 static")
    return Steps(tuple(cases[1:]), axes, cases[best] if best else None, tuple(notes))

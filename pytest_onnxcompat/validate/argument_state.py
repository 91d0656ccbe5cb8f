"""State that a model leaves in its arguments for the next call, which a graph drops."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ..compare.outputs import are_identical, compare_outputs
from ..core.attribution import call_users
from ..core.recording import Arrays
from ..core.result import Fault
from ..graph.model import invalid
from ..model.arguments.arrays import output_arrays
from ..model.arguments.caches import is_cache
from ..model.arguments.call import Tensors
from ..model.arguments.containers import leaves, split
from ..model.eager.runs import Eager
from ..model.reference import Reference
from ..probes.observe.observer import Watcher
from ..probes.observe.taint import is_integer


def was_written(after: Tensors, before: Tensors) -> bool:
    return not all(_is_same(after[name], tensor) for name, tensor in before.items())


def written_inputs(reference: Reference, start: Tensors) -> Iterator[Fault]:
    eager, example = reference.eager, reference.call.tensors
    watcher = Watcher(eager)
    returned = _tensors_in(watcher.run(eager, start))
    for name, after in watcher.inputs.items():
        if _is_same(after, start[name]) or any(_holds(r, after) for r in returned):
            continue
        # Scaling an input in place spoils it for the caller, but passes nothing on.
        is_counter = after.numel() == 1 and len(example) > 1
        if watcher.reading(None, after).inputs == {name} and not is_counter:
            continue
        results = (
            [eager.attempt({**later, name: state}) for state in (after, start[name])]
            for later in _next_calls(example)
        )
        pairs = (pair for pair in results if all(result is not None for result in pair))
        if any(differ(*map(output_arrays, pair)) for pair in pairs):
            yield _lost_write(name, f"writes to its input '{name}' in place")


def filled_containers(reference: Reference, other: Tensors) -> Iterator[Fault]:
    """As by `cache["h"] = h`, where no tensor is written to."""
    call = reference.call
    for name, argument in call.arguments.items():
        if split(argument) is None or is_cache(argument):  # these have names and rules of their own
            continue
        inside = {n: call.tensors[n] for path, n in call.names.items() if path[0] == name}
        # Working on a container's own items spoils it for the caller, but passes nothing on.
        if len(inside) == len(call.tensors):
            continue
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            first = _after_filling(reference.eager, name, {**other, **inside})
            second = first and _after_filling(reference.eager, name, call.tensors)
            if first and second and differ(first, second):
                yield _lost_write(name, f"puts new tensors into its argument '{name}'")


def _after_filling(eager: Eager, name: str, tensors: Tensors) -> Arrays | None:
    """The example's outputs with the container as a call has left it, if that hid tensors in it."""
    call = eager.call
    with eager.prepared(), eager.inference(tensors):
        inputs = call.with_copies(tensors)
        given = _tensors_in(inputs[name])
        returned = _tensors_in(call_users(eager.model, *inputs.args, **inputs.kwargs))
        new = [t for t in _tensors_in(inputs[name]) if not any(t is old for old in given)]
        if all(any(_holds(output, tensor) for output in returned) for tensor in new):
            return None
        later = call.with_copies(call.tensors)
        args = [inputs[name] if value is later[name] else value for value in later.args]
        kwargs = {
            key: inputs[name] if key == name else value for key, value in later.kwargs.items()
        }
        return output_arrays(call_users(eager.model, *args, **kwargs))


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def _lost_write(name: str, deed: str) -> Fault:
    return invalid(
        f"the model {deed}, and does not return it. That changes later results, but the graph "
        "drops the write",
        f"return '{name}', and check the steps with carry=. If the caller never passes it again, "
        "write to a clone",
        about=f"lost write to {name}",
    )


def _holds(output: torch.Tensor, written: torch.Tensor) -> bool:
    """Whether it is that tensor, if reshaped or with its axes in another order."""
    if output.numel() != written.numel():
        return False
    orders = itertools.permutations(range(written.dim()))
    views = (written.permute(order) for order in orders)
    return _is_same(written.flatten(), output.flatten()) or any(_is_same(v, output) for v in views)


def _next_calls(example: Tensors) -> Iterator[Tensors]:
    """At the example's position, a call may overwrite all that the last one wrote."""
    yield example
    integers = {name: tensor for name, tensor in example.items() if is_integer(tensor)}
    for name, by in itertools.product(list(integers)[:4], (1, -1)):
        yield {**example, name: integers[name] + by}
        yield {**example, name: integers[name] + by * integers[name].numel()}
    for name, tensor in example.items():
        if tensor.dtype == torch.bool or "mask" in name:
            yield {**example, name: torch.ones_like(tensor)}


def differ(some: Arrays, others: Arrays, *, exactly: bool = True) -> bool:
    """A cached value and a fresh one may be rounded otherwise, so a few steps do not count."""
    if are_identical(some, others):
        return False
    found = compare_outputs(some, others)
    errors = [result.max_scaled_error or 0 for result in found.results]
    return bool(found.faults) or (exactly and max(errors) > 1e-6)


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    is_alike = one.shape == other.shape and one.dtype == other.dtype
    if not is_alike or torch.equal(one, other):
        return is_alike
    return bool(((one == other) | ((one != one) & (other != other))).all())

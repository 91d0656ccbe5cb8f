"""State that a model leaves in its arguments for the next call, which a graph drops."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..compare.outputs import are_identical, compare_outputs
from ..core.recording import Arrays
from ..core.result import Fault
from ..graph.model import invalid
from ..model.arguments.arrays import output_arrays
from ..model.arguments.caches import is_cache
from ..model.arguments.call import Tensors
from ..model.arguments.containers import split
from ..model.eager.runs import Eager, tolerating_failure
from ..model.eager.tensors import is_integer, is_same, tensor_leaves
from ..model.reference import Reference
from ..probes.observe.observer import Observer


def written_inputs(reference: Reference, start: Tensors) -> Iterator[Fault]:
    """Inputs that the model writes to, as by `cache[position] = key`, and does not return."""
    eager, example = reference.eager, reference.call.tensors
    observer = Observer(eager)
    returned = tensor_leaves(observer.run(eager, start))
    for name, after in observer.inputs.items():
        if is_same(after, start[name]) or any(_holds(r, after) for r in returned):
            continue
        # An input that is computed from itself alone, as by `x.mul_(2)`, carries no state.
        is_counter = after.numel() == 1 and len(example) > 1
        if observer.decision(None, after).inputs == {name} and not is_counter:
            continue
        results = (
            [eager.attempt({**later, name: state}) for state in (after, start[name])]
            for later in _next_calls(example)
        )
        pairs = (pair for pair in results if all(result is not None for result in pair))
        if any(differ(*map(output_arrays, pair)) for pair in pairs):
            yield _lost_write(name, f"writes to its input '{name}' in place")


def filled_containers(reference: Reference, other: Tensors) -> Iterator[Fault]:
    """Lists and dicts that the model puts new tensors into, as by `cache["h"] = h`."""
    call = reference.call
    for name, argument in call.arguments.items():
        if split(argument) is None or is_cache(argument):  # transformers' caches are carried apart
            continue
        inside = {n: call.tensors[n] for path, n in call.names.items() if path[0] == name}
        # A container that holds every input, as a feature pyramid does, is only scratch space.
        if len(inside) == len(call.tensors):
            continue
        with tolerating_failure():
            first = _after_filling(reference.eager, name, {**other, **inside})
            second = first and _after_filling(reference.eager, name, call.tensors)
            if first and second and differ(first, second):
                yield _lost_write(name, f"puts new tensors into its argument '{name}'")


def _after_filling(eager: Eager, name: str, tensors: Tensors) -> Arrays | None:
    """Call with `tensors`, then return the outputs of the example with that call's container.

    None if the first call returned every tensor that it put into the container.
    """
    call, limit = eager.call, eager.limit_for(tensors)

    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return eager.bounded(lambda: eager.model(*args, **kwargs), tensors, limit)

    with eager.bounded_calls(), eager.inference(tensors):
        inputs = call.with_copies(tensors)
        given = tensor_leaves(inputs[name])
        returned = tensor_leaves(run(inputs.args, inputs.kwargs))
        new = [t for t in tensor_leaves(inputs[name]) if not any(t is old for old in given)]
        if all(any(_holds(output, tensor) for output in returned) for tensor in new):
            return None
        later = call.with_copies(call.tensors)
        args = [inputs[name] if value is later[name] else value for value in later.args]
        kwargs = {key: inputs[name] if key == name else v for key, v in later.kwargs.items()}
        return output_arrays(run(args, kwargs))


def _lost_write(name: str, deed: str) -> Fault:
    return invalid(
        f"the model {deed}, and does not return it. That changes later results, but the graph "
        "drops the write",
        f"return '{name}', and check the steps with carry=. If the caller never passes it again, "
        "write to a clone",
        about=f"lost write to {name}",
    )


def _holds(output: torch.Tensor, written: torch.Tensor) -> bool:
    """Whether the output is the written tensor, perhaps reshaped or with its axes reordered."""
    if output.numel() != written.numel():
        return False
    orders = itertools.permutations(range(written.dim()))
    views = (written.permute(order) for order in orders)
    return is_same(written.flatten(), output.flatten()) or any(is_same(v, output) for v in views)


def _next_calls(example: Tensors) -> Iterator[Tensors]:
    """Other positions and masks too, since a call at the same one overwrites the last write."""
    yield example
    integers = {name: tensor for name, tensor in example.items() if is_integer(tensor)}
    for name, by in itertools.product(list(integers)[:4], (1, -1)):
        yield {**example, name: integers[name] + by}
        yield {**example, name: integers[name] + by * integers[name].numel()}
    for name, tensor in example.items():
        if tensor.numel() and ((tensor == 0) | (tensor == 1)).all():
            yield {**example, name: torch.ones_like(tensor)}


def differ(some: Arrays, others: Arrays, *, exactly: bool = True) -> bool:
    """Whether two eager results differ beyond the tolerance or, if `exactly`, beyond rounding."""
    if are_identical(some, others):
        return False
    found = compare_outputs(some, others)
    errors = [result.max_scaled_error or 0 for result in found.results]
    return bool(found.faults) or (exactly and max(errors) > 1e-6)

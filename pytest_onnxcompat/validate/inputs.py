"""Faults of an export that the ONNX checker accepts, and that the example alone would not show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from ..compare.outputs import are_identical, compare_outputs
from ..core.recording import Recording
from ..core.result import Fault, StageError
from ..core.text import some_of
from ..graph.axes import Axis
from ..graph.model import invalid
from ..graph.validate import misfit
from ..model.arguments.arrays import output_arrays
from ..model.arguments.call import Tensors
from ..model.reference import Reference
from ..probes.eager.task import varying_in_eager
from ..probes.generate.axis_groups import is_fixed
from .hidden_state import lost_state, other_inputs

_MOST_FLIPPED = 8  # inputs, since each costs several calls for every input that is unread


def check_graph_against_model(reference: Reference, recording: Recording) -> list[str]:
    """Raise if the graph lacks state, an input or a dynamic axis. Return notes on fixed axes."""
    example, graph, settings = reference.example, recording.graph, reference.request.settings
    if problem := misfit(graph, recording.feed(example)):
        raise StageError(invalid(problem, "pass an example with the graph's shapes and types"))
    # First, since a model with state that cannot be put back makes every input seem to matter.
    if faults := lost_state(reference):
        raise StageError(*faults)
    # A decoder's graph may compute these itself, or do without. The steps show whether it can.
    derivable = ("attention_mask", "position_ids") if reference.request.part else ()
    unread = [
        name
        for name in example.inputs
        if recording.inputs.get(name) not in graph.values_read and name not in derivable
    ]
    faults = [_lost_input(reference, name, recording) for name in _that_matter(reference, unread)]
    fixed = [axis for axis in reference.axes if is_fixed(axis, recording)]
    # Dim.AUTO leaves it to the export, which is right to fix an axis that cannot vary at all.
    frozen = [axis for axis in fixed if not axis.may_be_fixed and axis.least != axis.most]
    frozen += varying_in_eager(reference, [a for a in fixed if a.may_be_fixed], recording)
    faults += [_frozen_axis(a, example.inputs[a.input].shape[a.index]) for a in frozen]
    opset = settings.opset if settings else None
    if opset is not None and graph.opset != opset:
        message = f"opset {opset} was asked for, but the exporter wrote opset {graph.opset}"
        hint = "dynamo cannot convert every graph to an older opset: try exporter='torchscript'"
        faults.append(invalid(message, hint, about="opset"))
    if faults:
        raise StageError(*faults)
    if len(fixed) > 2:
        return [f"{fixed[0]} and {len(fixed) - 1} more are fixed in the graph, and were not probed"]
    return [f"{axis} is fixed in the graph, so it was not probed" for axis in fixed]


def _lost_input(reference: Reference, name: str, recording: Recording) -> Fault:
    state = "never reads its values" if name in recording.inputs else "does not have it"
    message = f"input '{name}' was lost: it changes eager torch's result, but the graph {state}"
    message += "" if recording.graph.inputs else " (the graph has no inputs at all)"
    hint = (
        f"the example's values of '{name}' are baked in. Look for .item(), .tolist(), .numpy(), "
        "torch.tensor(...) or an `if` on it, and use tensor operations there"
    )
    aliases = reference.call.aliases
    merged = [n for n in reference.call.tensors if aliases.get(n, n) == aliases.get(name, name)]
    if len(merged) > 1:
        message += f"\nthe example is one tensor for {some_of(merged)}, which an export merges"
        hint = "give each input a tensor of its own, with clone(), here and in your own export"
    return invalid(message, hint, about=f"lost input {name}")


def _frozen_axis(axis: Axis, size: int) -> Fault:
    hint = "look for len(x), int(x.shape[i]) or a literal size in view(), and use x.shape[i] or -1"
    if size < 2:
        hint = (
            f"torch treats a size of {size} as special, so use an example of 2 or more; or {hint}"
        )
    return invalid(
        f"{axis} was declared dynamic, but is frozen: the graph has it fixed at {size}",
        hint,
        about=f"frozen axis {axis.index} of {axis.input}",
    )


def _that_matter(reference: Reference, names: Sequence[str]) -> list[str]:
    """Those of the inputs whose values change eager torch's result."""
    left = names
    for example in _examples(reference) if names else ():
        if not (left := [name for name in left if not _matters_beside(reference, name, example)]):
            break
    return [name for name in names if name not in left]


def _examples(reference: Reference) -> Iterator[Tensors]:
    """The user's may hide an input's use, as a state of zeros hides the flag that resets it."""
    yield reference.call.tensors
    others = {n: _in_range(reference, n, x) for n, x in other_inputs(reference).items()}
    yield others
    # Integers have only changed places there, which does nothing to a flag or a constant.
    flipped = {
        name: _in_range(reference, name, (x.long() + 1) * (x != 1)).to(x.dtype)
        for name, x in others.items()
        if not (x.is_floating_point() or x.is_complex()) and len(x.long().unique()) == 1
    }
    for name in list(flipped)[:_MOST_FLIPPED]:
        yield {**others, name: flipped[name]}


def _matters_beside(reference: Reference, name: str, example: Tensors) -> bool:
    eager, tensor = reference.eager, example[name]
    others = [reference.tensors(case)[name] for case in reference.given[1:]]
    # Some GPU kernels differ from run to run, and then only a clear change counts.
    expected, again = (output_arrays(eager.attempt(example)) for _ in range(2))
    if not expected:  # the model rejects these inputs
        return False
    is_repeatable = are_identical(again, expected)
    for changed in [*others, *_variations(tensor, eager.generator(name))]:
        if changed.shape != tensor.shape:
            continue
        outputs = eager.attempt({**example, name: _in_range(reference, name, changed)})
        if outputs is None or are_identical(actual := output_arrays(outputs), expected):
            continue
        if is_repeatable or compare_outputs(actual, expected).faults:
            return True
    return False


def _in_range(reference: Reference, name: str, tensor: torch.Tensor) -> torch.Tensor:
    ends = reference.ranges.get(name)
    return tensor.double().clamp(*ends).to(tensor.dtype) if ends else tensor


def _variations(tensor: torch.Tensor, generator: torch.Generator) -> Iterator[torch.Tensor]:
    """Other values, near the example's and far from them: a threshold may be anywhere."""
    noise = torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor.device)
    yield torch.zeros_like(tensor)
    yield torch.ones_like(tensor)
    if tensor.dtype == torch.bool:
        yield from (~tensor, noise > 0)
        return
    wide = tensor if tensor.is_complex() else tensor.double()
    for changed in (
        wide.flatten().roll(1).reshape(wide.shape),
        wide + 1,
        wide - 1,
        wide / 2,
        -wide,
        wide + noise,
        *(wide * 0 + sign * size for size in (1e2, 1e4, 1e9) for sign in (1, -1)),
        noise * 1e3,
    ):
        yield changed.to(tensor.dtype)

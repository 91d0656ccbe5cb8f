"""Choosing an input's domain, from its example and from what the model was seen to do with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...compare.outputs import is_float
from ...core.recording import Arrays
from ...graph.axes import Axis
from ..observe.observation import Observation
from .fields import as_fields
from .integers import Integers
from .kinds import Complex, Context, Domain, Flag, Floats, Range, as_mask, is_integer


def domains_of(
    inputs: Arrays, ranges: Mapping[str, Range], seen: Observation, axes: Sequence[Axis] = ()
) -> dict[str, Domain]:
    def domain_of(name: str) -> Domain:
        example, declared = inputs[name], ranges.get(name)
        if not example.size or example.dtype.kind in "OSU":
            return Domain(example, (0, 0) if example.size else declared)  # text stays as it is
        if example.dtype.kind == "c":
            return Complex(example)
        sizes = {size for other, x in inputs.items() if other != name for size in x.shape}
        dynamic = {axis.index for axis in axes if axis.input == name}
        lookups, uses = seen.lookups.get(name, ()), seen.uses.get(name, ())
        context = Context(declared, lookups, sizes, dynamic, uses)
        if special := as_fields(example, context) or as_mask(example, context):
            return special
        if is_float(example):
            return Floats(example, declared)
        if is_integer(example):
            return Integers(example, declared, context=context)
        return Flag(example)

    return {name: domain_of(name) for name in inputs}

"""What has changed between two files, at the place where their values part."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..core.trace import Step
from ..graph.cutting import reachable
from ..pieces.cutting import Sides
from ..pieces.matching import agree


class Changed(NamedTuple):
    step: Step
    node: int | None
    what: str


def what_changed(sides: Sides, step: Step, node: int | None, file: str) -> Changed:
    """`step` is the old file's and `node` the new one's, where the first piece differs.

    A piece may be several nodes, so the change may lie a little before them.
    """
    steps, cutter = sides.trace.steps, sides.cutter

    def equals(number: int) -> list[str]:
        return [n for n, x in sides.samples.items() if agree(steps[number].sample, x, 1e-6)]

    own = steps.index(step)  # which may stand for a later one that does nothing in the old file
    near = [at for at in range(own, len(steps)) if at == own or own in steps[at].parents]
    operator = None if node is None else cutter.nodes[node].op_type
    idle = (at for at in near if steps[at].operator == operator)
    last = next((at for at in near if not equals(at)), next(idle, own))
    lost = reachable(
        [last], lambda s: [parent for parent in steps[s].parents if not equals(parent)]
    )
    first = min(lost)
    readers = (
        {reader for name in equals(parent) for reader in cutter.readers.get(name, ())}
        for parent in steps[first].parents
    )
    partners = sorted(set(range(len(cutter.nodes))).intersection(*readers))
    partners = [at for at in partners if _is_new(sides, at, first)]
    alike = [at for at in partners if cutter.nodes[at].op_type == steps[first].operator]
    if alike or (partners and first != last):
        last, node = first, (alike or partners)[0]
    step = steps[last]
    if node is None or cutter.nodes[node].op_type != step.operator:
        return Changed(step, node, f"in its place, {file} has {step.operator}")
    changes = [*_weights(sides, last, node, file), *_attributes(sides, step, node, file)]
    return Changed(step, node, "; ".join(changes) or f"it gets other inputs than in {file}")


def _is_new(sides: Sides, node: int, step: int) -> bool:
    """Whether it makes a value of the step's size that the old file does not have."""
    made, steps = sides.data.get(sides.cutter.makes([node])[0]), sides.trace.steps
    is_alike = made is not None and made.size == steps[step].sample.size
    return made is not None and is_alike and not any(agree(s.sample, made, 1e-6) for s in steps)


def _weights(sides: Sides, step: int, node: int, file: str) -> Iterator[str]:
    cutter = sides.cutter
    names = [name for name in cutter.reads([node]) if not cutter.is_data(name)]
    for name, old in zip(names, sides.trace.constants(step), strict=False):
        if (weight := cutter.weight(name)) is None or np.array_equal(new := weight.numpy(), old):
            continue
        if new.shape != old.shape:
            now, before = list(new.shape), list(old.shape)
            yield f"its weight '{name}' has the shape {now}, and {before} in {file}"
        elif new.size == 1:
            yield f"its constant '{name}' is {new.item():g}, and {old.item():g} in {file}"
        else:
            largest = np.abs(new.astype(float) - old.astype(float)).max()
            yield (
                f"its weight '{name}' has changed: {(new != old).sum():,} of {new.size:,} values "
                f"differ from those in {file}, by up to {largest:.3g}"
            )


def _attributes(sides: Sides, step: Step, node: int, file: str) -> Iterator[str]:
    """A graph's step has its node's plain attributes first among its settings."""
    assert isinstance(step.settings, tuple)
    old, new = dict(step.settings[0]), sides.cutter.table[node].attributes
    for name in sorted({*old, *new}):
        if (before := old.get(name, "not set")) != (after := str(new.get(name, "not set"))):
            yield f"its attribute {name} is {after}, and {before} in {file}"

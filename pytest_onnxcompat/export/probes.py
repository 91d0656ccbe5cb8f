"""More inputs for one export, to find what the export took for granted."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .axes import Axis
from .binding import Binding
from .call import Tensors
from .eager import Eager
from .randomness import derive_seed
from .tree import leaves

_LINEAR = re.compile(r"(?:(\d+)\*)?([A-Za-z_]\w*)(?: ?([+-]) ?(\d+))?")


@dataclass(frozen=True)
class Probe:
    name: str
    tensors: Tensors
    outputs: Any  # eager torch's


@dataclass(frozen=True)
class _Group:
    """Axes that move together, as functions of one n."""

    axes: tuple[Axis, ...]
    n: int  # in the example

    @property
    def label(self) -> str:
        first = self.axes[0]
        named = (axis.symbol for axis in self.axes if axis.symbol)
        return next(named, f"{first.input}.{first.index}")

    @property
    def least(self) -> int:
        return max(max(1, a.least, -((a.offset - 1) // a.factor)) for a in self.axes)

    def allows(self, n: int) -> bool:
        return n >= self.least and all(axis.most is None or n <= axis.most for axis in self.axes)


def automatic_probes(
    eager: Eager,
    given: Sequence[Probe],
    axes: Sequence[Axis],
    binding: Binding,
    may_be_traced: bool,
) -> tuple[list[Probe], list[str]]:
    """The probes that eager torch accepts, and notes on what could not be probed."""
    example = given[0]
    probes, notes = [], []
    redrawn = _resized(example.tensors, {}, derive_seed(eager.seed, "redrawn"))
    if any(not torch.equal(redrawn[name], tensor) for name, tensor in example.tensors.items()):
        if probe := _accepted(eager, example, "redrawn", redrawn):
            probes.append(probe)
        else:
            notes.append("eager torch rejects redrawn values, so other values were not probed")
    elif len(given) == 1:
        notes += [
            f"input '{name}' is constant, so no other values were probed: use a random example"
            for name, tensor in example.tensors.items()
            if tensor.is_floating_point() and tensor.numel() > 1
        ]
    if may_be_traced:
        probes += filter(None, (_nudged(eager, example, name) for name in binding.inputs))
    groups = _groups([axis for axis in axes if not is_fixed(axis, binding)], example, binding)
    for group in groups:
        found = _probe_sizes(eager, given, group, groups)
        probes += [probe for probe in found if all(probe.name != known.name for known in probes)]
        if not found and not any(_sizes(probe, group) != _sizes(example, group) for probe in given):
            notes.append(
                f"{group.axes[0]} was not probed: eager torch rejects the other sizes that were "
                "tried, or its range has none. Give one in probes="
            )
    return probes, notes


def is_fixed(axis: Axis, binding: Binding) -> bool:
    return isinstance(_graph_size(axis, binding), int)


def varying_in_eager(
    eager: Eager, example: Probe, axes: Sequence[Axis], binding: Binding
) -> list[Axis]:
    """Those of the axes at which eager torch takes another size."""
    groups = _groups(axes, example, binding)
    return [
        a for group in groups if _probe_sizes(eager, [example], group, groups) for a in group.axes
    ]


def symbolic_axes(binding: Binding) -> list[Axis]:
    """The axes that a graph from elsewhere declares dynamic by itself."""
    return [
        Axis(name, index, symbol=size if size and size.isidentifier() else None)
        for name in binding.inputs
        if (info := binding.input_info(name))
        for index, size in enumerate(info.shape or ())
        if not isinstance(size, int)
    ]


def _graph_size(axis: Axis, binding: Binding) -> int | str | None:
    info = binding.input_info(axis.input)
    return info.shape[axis.index] if info and info.shape and axis.index < len(info.shape) else None


def _groups(axes: Sequence[Axis], example: Probe, binding: Binding) -> list[_Group]:
    """Axes belong together where the user or the export gave them one symbol."""
    groups: list[tuple[set[tuple[str, str, int]], list[Axis], int]] = []
    for axis in axes:
        size = example.tensors[axis.input].shape[axis.index]
        symbols = [("declared", axis.symbol)] if axis.symbol else []
        if linear := _LINEAR.fullmatch(str(_graph_size(axis, binding) or "")):
            factor, offset = int(linear[1] or 1), int(f"{linear[3] or '+'}{linear[4] or 0}")
            symbols.append(("graph", linear[2]))
            if (axis.factor, axis.offset) == (1, 0):
                axis = replace(
                    axis,
                    factor=factor,
                    offset=offset,
                    symbol=axis.symbol if (factor, offset) == (1, 0) else None,
                    least=-((offset - axis.least) // factor),
                    most=None if axis.most is None else (axis.most - offset) // factor,
                )
        n = (size - axis.offset) // axis.factor
        keys, members = {(*symbol, n) for symbol in symbols}, [axis]
        for other in [group for group in groups if group[0] & keys]:
            groups.remove(other)
            keys, members = keys | other[0], other[1] + members
        groups.append((keys, members, n))
    return [_Group(tuple(members), n) for _, members, n in groups]


def _probe_sizes(
    eager: Eager, given: Sequence[Probe], group: _Group, groups: Sequence[_Group]
) -> list[Probe]:
    """The least size and a larger one, alone or else with the groups of the same size."""
    example = given[0]

    def attempt(moving: Sequence[_Group], n: int) -> Probe | None:
        if n == group.n or not all(member.allows(n) for member in moving):
            return None
        name = ",".join(f"{member.label}={n}" for member in moving)
        sizes = {(a.input, a.index): a.factor * n + a.offset for m in moving for a in m.axes}
        tensors = _resized(example.tensors, sizes, derive_seed(eager.seed, name))
        return _accepted(eager, example, name, tensors)

    alike = [other for other in groups if other.n == group.n]
    for moving in [[group], alike] if len(alike) > 1 else [[group]]:
        tries = (attempt(moving, n) for n in _other_sizes(group, given))
        if larger := next(filter(None, tries), None):
            smallest = attempt(moving, max(member.least for member in moving))
            return [smallest, larger] if smallest and smallest.name != larger.name else [larger]
    return list(filter(None, [attempt([group], group.least)]))


def _other_sizes(group: _Group, given: Sequence[Probe]) -> Iterator[int]:
    """Best first: odd and far from the example, then those that strides and limits allow."""
    n = group.n
    limits = [axis.most for axis in group.axes if axis.most is not None and axis.most < 2 * n + 3]
    candidates = dict.fromkeys([2 * n + 1, 2 * n + 3, 2 * n, *limits, n + 2, n + 1, 3 * n, n - 1])
    # A size that another axis has would hide a mix-up of the two.
    seen = {size for probe in given for tensor in probe.tensors.values() for size in tensor.shape}
    yield from sorted((c for c in candidates if c > 1), key=lambda c: (c < n, c in seen))


def _sizes(probe: Probe, group: _Group) -> list[tuple[int, ...]]:
    return [probe.tensors[axis.input].shape[axis.index :][:1] for axis in group.axes]


def _nudged(eager: Eager, example: Probe, name: str) -> Probe | None:
    """A single number has no range to redraw from, and is what a trace bakes in with `.item()`."""
    tensor = example.tensors[name]
    if tensor.numel() != 1:
        return None
    if tensor.dtype == torch.bool:
        values = [~tensor]
    elif tensor.is_floating_point() or tensor.is_complex():
        values = [tensor * 0.75 if tensor.item() else tensor + 0.25]
    else:
        values = [
            (tensor.long() + step).to(tensor.dtype)
            for step in ((-1, 1) if tensor.item() > 1 else (1,))
        ]
    tries = (
        _accepted(eager, example, f"other {name}", {**example.tensors, name: v}) for v in values
    )
    return next(filter(None, tries), None)


def _accepted(eager: Eager, example: Probe, name: str, tensors: Tensors) -> Probe | None:
    outputs = eager.attempt(tensors)
    # A NaN is how most operators reject an input that is outside their domain.
    if outputs is None or (_has_nan(outputs) and not _has_nan(example.outputs)):
        return None
    return Probe(name, tensors, outputs)


def _has_nan(outputs: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) and leaf.isnan().any() for _, leaf in leaves(outputs))


def _resized(tensors: Tensors, sizes: Mapping[tuple[str, int], int], seed: int) -> Tensors:
    generator = torch.Generator().manual_seed(seed)
    resized = {}
    for name, tensor in tensors.items():
        shape = [sizes.get((name, index), size) for index, size in enumerate(tensor.shape)]
        if not tensor.numel():
            resized[name] = tensor.new_zeros(shape)
        elif tensor.is_complex():
            resized[name] = torch.complex(
                *(_redrawn(p, shape, generator) for p in (tensor.real, tensor.imag))
            )
        elif tensor.is_floating_point():
            resized[name] = _redrawn(tensor, shape, generator)
        else:
            # Other integers could be out of range as indices, lengths or token ids.
            tiled = tensor.repeat(
                [-(-new // old) for new, old in zip(shape, tensor.shape, strict=True)]
            )
            resized[name] = tiled[tuple(map(slice, shape))].contiguous()
    return resized


def _redrawn(
    tensor: torch.Tensor, shape: Sequence[int], generator: torch.Generator
) -> torch.Tensor:
    values = tensor.cpu().double().flatten()
    finite = values[values.isfinite()]
    low, high = (finite.min(), finite.max()) if len(finite) else (values[0], values[0])
    has_two_values = ((finite == low) | (finite == high)).all() and (
        len(finite) == len(values) or low == high
    )
    # Any two random numbers are two values, but those of a mask are whole.
    is_random_pair = len(values) == 2 and low != high and finite.frac().any()
    if has_two_values and not is_random_pair:
        drawn = _redrawn_mask(values.reshape(-1, *tensor.shape[-1:] or [1]), shape, generator)
    else:
        share = torch.rand(shape, generator=generator, dtype=torch.float64)
        drawn = (low * (1 - share) + high * share).clamp(low, high)
    return drawn.to(tensor.device, tensor.dtype)


def _redrawn_mask(
    rows: torch.Tensor, shape: Sequence[int], generator: torch.Generator
) -> torch.Tensor:
    drawn = rows.flatten()[torch.randint(rows.numel(), shape, generator=generator)]
    # A row that is all masked is outside the domain of attention, so a value that every row of
    # the example has stays in every row.
    common = [value for value in rows.unique().flip(0) if (rows == value).any(1).all()]
    for column, value in zip(range(shape[-1] if shape else 0), common, strict=False):
        drawn[..., column] = value
    return drawn

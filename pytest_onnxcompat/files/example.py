"""An example for a file: what the user gave, and for the rest what the graph says that it takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ..compare.outputs import is_float
from ..core.recording import Array, Arrays, Graph
from ..core.result import StageError, TensorInfo, mistake
from ..core.text import excerpt
from ..probes.observe.observation import Use
from .roles import Roles

Shapes = Mapping[str, Sequence[int]]
_BATCH = 2  # 1 would hide a wrong broadcast
# A network that halves an image several times needs a multiple of 32, or the size it was made for.
_SIZES = (8, 2, 32, 64, 128, 224, 256, 512, 640, 1024, 16, 1)
_SAMPLES = 16_000  # a second of sound; as many tokens would cost their square
_MOST_ELEMENTS = 1 << 23  # in all the inputs of one try
_UNKNOWN = (10, 2, 1)  # the numbers of values to try for integers that the graph says nothing of


def example_for(
    graph: Graph,
    roles: Roles,
    given: Arrays,
    shapes: Shapes,
    seed: int,
    run: Callable[[Arrays], Sequence[Array]] | None,
) -> Arrays:
    """The first on which `run` gives numbers. `shapes` is by input, or by a dynamic axis's name."""
    shapes = {**shapes, **{name: array.shape for name, array in given.items()}}
    missing = [info for info in graph.inputs if info.name not in given]
    for info in missing:
        if info.dtype in (None, "object"):
            raise mistake(
                f"input '{info.name}' is not a tensor of numbers, so it cannot be generated"
            )
        if info.shape is None and info.name not in shapes:
            raise mistake(f"input '{info.name}' has no rank in the graph: give {_shape_for(info)}")
    has_unknown = any(is_unknown_integer(info, roles) for info in missing)
    candidates, feeds, failures = _candidates(graph, shapes), list[Arrays](), []
    for most in _UNKNOWN if has_unknown else _UNKNOWN[:1]:
        for sizes in candidates:
            random = np.random.default_rng(abs(seed))
            made = {i.name: _drawn(i, sizes, roles, most, random) for i in missing}
            feed = {info.name: {**made, **given}[info.name] for info in graph.inputs}
            try:
                if not (missing and run) or not any(map(_has_nan, run(feed))):
                    return feed
                feeds += [] if feeds else [feed]
            except StageError as error:
                failures.append(error.faults[0])
                if error.faults[0].party or error.faults[0].cause.is_fatal:
                    raise
    if feeds:
        return feeds[0]
    if len(candidates) == 1:
        raise StageError(failures[0])
    usual, *others = candidates
    are_open = [i for i in graph.inputs if any(s[i.name] != usual[i.name] for s in others)]
    options = " ".join(map(_shape_for, are_open[:4])) + (" ..." if are_open[4:] else "")
    raise mistake(
        f"the graph runs with none of the {len(candidates)} sets of sizes that were tried. Give "
        f"{options} with a number for each open size. For the first, the runtime says: "
        f"{excerpt(failures[0].message, 1, 200)}"
    )


def is_unknown_integer(info: TensorInfo, roles: Roles) -> bool:
    """Whether the graph gives no hint of which values are legal for it."""
    is_known = info.name in (*roles.lookups, *roles.lengths) or roles.is_mask(info.name)
    return info.dtype in ("int32", "int64", "uint32", "uint64") and not is_known


def _has_nan(array: Array) -> bool:
    return is_float(array) and bool(np.isnan(array).any())


def _drawn(
    info: TensorInfo, shapes: Shapes, roles: Roles, most: int, random: np.random.Generator
) -> Array:
    name, shape, blank = info.name, tuple(shapes[info.name]), np.empty(0, info.dtype)
    values: Array
    try:
        if lookups := roles.lookups.get(name):
            low = max(-lookup.shift for lookup in lookups)
            high = min(lookup.size - lookup.shift for lookup in lookups)
            values = random.integers(max(0, low), max(high, low + 1, 1), shape)
        elif roles.is_mask(name):
            # A mask that is added hides nothing with zeros, and so does torch's for padding.
            is_added = is_float(blank) and Use.SWITCH not in roles.uses.get(name, ())
            is_added = is_added and len(shape) > 2
            values = np.full(shape, not (is_added or "padding_mask" in name))
        elif is_float(blank):  # a small one may be a rate or a scale, which is no good below 0
            is_setting = name in roles.sizing and math.prod(shape) <= 8
            values = random.uniform(0.5, 1, shape) if is_setting else random.normal(size=shape)
        elif name in roles.lengths and len(shape) < 2:
            values = np.full(shape, next((s[1] for s in shapes.values() if len(s) > 1), 1))
        elif "position" in name and shape:
            values = np.broadcast_to(np.arange(shape[-1]), shape)
        elif blank.dtype == bool:
            values = random.random(shape) < 0.5
        else:
            limits = np.iinfo(blank.dtype)
            # Pixels and sound use their whole range.
            low, high = (limits.min, limits.max + 1) if limits.bits < 32 else (0, most)
            values = random.integers(low, high, shape)
        return np.asarray(values).astype(info.dtype, order="C")
    except (MemoryError, ValueError):
        raise mistake(f"an input '{name}' of shape {list(shape)} does not fit in memory") from None


def _candidates(graph: Graph, given: Shapes) -> list[Shapes]:
    """The shapes to try, in order. There is only one if no size is open."""
    found: list[Shapes] = []
    are_floats = all("float" in (info.dtype or "") for info in graph.inputs)
    for batch in (_BATCH, 1):
        for size in (*_SIZES, *([_SAMPLES] if are_floats else [])):
            for goes_by_role in (True, False)[: 1 if found[1:] else 2]:
                shapes = _filled(graph, given, size, batch, goes_by_role)
                is_small = sum(map(math.prod, shapes.values())) <= _MOST_ELEMENTS
                found += [shapes] if shapes not in found and (is_small or not found) else []
    return found


def _filled(graph: Graph, given: Shapes, size: int, batch: int, goes_by_role: bool) -> Shapes:
    """Every input's shape. A symbolic size is the same wherever it occurs."""
    symbols = {name: sizes[0] for name, sizes in given.items() if not graph.input(name)}
    for info in graph.inputs:
        pairs = zip(info.shape or (), given.get(info.name, ()), strict=False)
        symbols.update({symbol: number for symbol, number in pairs if isinstance(symbol, str)})

    def sizes(shape: Sequence[int | str | None]) -> Iterator[int]:
        for axis, symbol in enumerate(shape):
            name, number = str(symbol).lower(), size if axis or len(shape) == 1 else batch
            if "batch" in name:
                number = batch
            elif goes_by_role and "past" in name and "+" not in name:
                number = 0  # a decoder's cache is empty, so that its mask is as long as its text
            elif goes_by_role and ("channel" in name or (axis, len(shape)) == (1, 4)):
                number = 3
            if isinstance(symbol, int):
                yield symbol
            else:
                yield symbols.setdefault(symbol, number) if symbol else number

    return {info.name: given.get(info.name, [*sizes(info.shape or ())]) for info in graph.inputs}


def _shape_for(info: TensorInfo) -> str:
    """The command turns this into its option."""
    sizes = (s if isinstance(s, int) or str(s).isidentifier() else "N" for s in info.shape or "N")
    return f"an input {info.name}[{','.join(str(size or 'N') for size in sizes)}]"

"""Generated inputs for a bare graph, with sizes that it can run where it leaves them open."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..backends.isolation.worker import Session
from ..backends.pool import WorkerPool
from ..compare.outputs import is_float
from ..core.recording import Case, Graph
from ..core.result import BackendUnavailable, StageError, TensorInfo
from ..core.text import excerpt, unknown_name
from ..execute.witnesses import attempt
from . import BadInput
from .inputs import fitting

Shapes = Mapping[str, Sequence[int]]
_FIRST_SIZE = 2  # 1 would hide a wrong broadcast
# A network that halves an image several times needs a multiple of 32, or the size it was made for.
_OTHER_SIZES = (32, 64, 128, 224, 256, 512, 640, 1024, 16, 1)
_SAMPLES = 16_000  # a second of sound; as many tokens would cost their square
_MOST_ELEMENTS = 1 << 23  # in all the inputs of one try


def generated(graph: Graph, texts: Sequence[str], seed: int, pool: WorkerPool) -> Case:
    """`texts` are the values of `--shape`."""
    given = _read_shapes(graph, texts)
    for info in graph.inputs:
        if info.dtype in (None, "object"):
            raise BadInput(
                f"input '{info.name}' is not a tensor of numbers, so it cannot be generated"
            )
        if info.shape is None and info.name not in given:
            raise BadInput(
                f"input '{info.name}' has no rank in the graph: give --shape {info.name}=SIZES"
            )
    usual, *others = _candidates(graph, given)
    first, failures = _case(graph, usual, seed), []
    if not others:
        return first
    runtime = pool.witnesses["unoptimised onnxruntime"]
    try:
        with Session(runtime, graph.path, cached=False) as session:
            session.load()
            session.compile([first.inputs])
            for shapes in (usual, *others):
                try:
                    session.run((case := _case(graph, shapes, seed)).inputs)
                except StageError as error:
                    failures.append(error.faults[0])
                else:
                    return case
    except (StageError, BackendUnavailable):  # no size would help, and the check itself says why
        return first
    # If another runtime can run it, the fault is onnxruntime's, which the check is there to show.
    if attempt(pool.witnesses["the ONNX reference"], graph.path, [first.inputs]).runs:
        return first
    open_inputs = [i for i in graph.inputs if any(s[i.name] != usual[i.name] for s in others)]
    options = " ".join(map(_shape_option, open_inputs[:4])) + (" ..." if open_inputs[4:] else "")
    raise BadInput(
        f"the graph runs with none of the {len(failures)} sets of sizes that were tried. Give "
        f"{options} with a number for each open size, or real inputs with --inputs. With sizes "
        f"of {_FIRST_SIZE}, onnxruntime says: {excerpt(failures[0].message, 1, 200)}"
    )


def _candidates(graph: Graph, given: Shapes) -> list[Shapes]:
    """The shapes to try, in order. There is only one if no size is open."""
    found = [_filled(graph, given, _FIRST_SIZE, _FIRST_SIZE)]
    are_floats = all(is_float(np.empty(0, info.dtype)) for info in graph.inputs)
    for batch in (_FIRST_SIZE, 1):
        for size in (_FIRST_SIZE, *_OTHER_SIZES, *([_SAMPLES] if are_floats else [])):
            shapes = _filled(graph, given, size, batch, goes_by_role=True)
            if shapes not in found and sum(map(math.prod, shapes.values())) <= _MOST_ELEMENTS:
                found.append(shapes)
    return found


def _filled(
    graph: Graph, given: Shapes, size: int, batch: int, *, goes_by_role: bool = False
) -> Shapes:
    """Every input's shape. A symbolic size is the same wherever it occurs."""
    symbols = {name: sizes[0] for name, sizes in given.items() if not graph.input(name)}
    for info in graph.inputs:
        pairs = zip(info.shape or (), given.get(info.name, ()), strict=False)
        symbols.update({symbol: number for symbol, number in pairs if isinstance(symbol, str)})

    def sizes(shape: Sequence[int | str | None]) -> Iterator[int]:
        for axis, symbol in enumerate(shape):
            name, number = str(symbol).lower(), size if axis or len(shape) == 1 else batch
            if goes_by_role and "past" in name and "+" not in name:
                number = 0  # a decoder's cache is empty, so that its mask is as long as its text
            elif goes_by_role and ("channel" in name or (axis, len(shape)) == (1, 4)):
                number = 3
            if isinstance(symbol, int):
                yield symbol
            else:
                yield symbols.setdefault(symbol, number) if symbol else number

    return {info.name: given.get(info.name, [*sizes(info.shape or ())]) for info in graph.inputs}


def _case(graph: Graph, shapes: Shapes, seed: int) -> Case:
    generator, feed = np.random.default_rng(abs(seed)), {}
    for info in graph.inputs:
        shape = shapes[info.name]
        try:
            # 0 and 1 are the integers most likely to be valid, as indices and as masks.
            numbers = (
                generator.normal(size=shape)
                if is_float(np.empty(0, info.dtype))
                else generator.integers(2, size=shape)
            )
        except (MemoryError, ValueError):
            raise BadInput(
                f"an input '{info.name}' of shape {shape} does not fit in memory"
            ) from None
        feed[info.name] = np.asarray(numbers).astype(info.dtype)
    return fitting(graph, Case("generated", feed), "--shape")


def _shape_option(info: TensorInfo) -> str:
    sizes = (s if isinstance(s, int) or str(s).isidentifier() else None for s in info.shape or ())
    return f"--shape {info.name}={','.join('N' if s is None else str(s) for s in sizes)}"


def _read_shapes(graph: Graph, texts: Sequence[str]) -> dict[str, list[int]]:
    names = [info.name for info in graph.inputs]
    symbols = [size for info in graph.inputs for size in info.shape or () if isinstance(size, str)]
    shapes = {}
    for text in texts:
        found = re.fullmatch(r"(?:(.+)[=:])?\[?((?:[0-9]+(?: ?[,x] ?[0-9]+)*)?)\]?", text.strip())
        if not found or not (found[1] or (len(names) == 1 and found[2])):
            raise BadInput(f"--shape takes NAME=SIZES, such as image=1,3,224,224, not {text!r}")
        name, sizes = found[1] or names[0], list(map(int, re.findall("[0-9]+", found[2])))
        if name not in names + symbols:
            raise BadInput(
                f"--shape: {unknown_name('input', name, dict.fromkeys(names + symbols))}"
            )
        if name not in names and len(sizes) != 1:
            raise BadInput(f"--shape: '{name}' is a symbolic size, and takes one number")
        shapes[name] = sizes
    return shapes

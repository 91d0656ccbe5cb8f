"""Running pieces on a runtime, all as one graph, and seeing where they differ."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..backends.isolation.worker import Session, Worker
from ..compare.outputs import is_float
from ..core.recording import Array, Pieces
from ..core.result import BackendUnavailable, StageError
from ..graph.cutting import Cutter


class Difference(NamedTuple):
    """With the draws along the first axis."""

    actual: Array
    wrong: Array

    @property
    def draws(self) -> tuple[int, ...]:
        return tuple(np.flatnonzero(self.wrong.reshape(len(self.wrong), -1).any(1)).tolist())


@dataclass(frozen=True)
class Bench:
    """A runtime to compare pieces on."""

    worker: Worker
    timeout: Callable[[], float] | None = None
    is_cached: bool = False

    def session(self, path: Path) -> Session:
        return Session(self.worker, path, self.timeout, cached=self.is_cached)


def compare_pieces(bench: Bench, pieces: Pieces) -> dict[str, Difference]:
    """By the piece's output. Those that the runtime refuses or crashes on are left out."""
    outputs = [info.name for info in pieces.graph.outputs]
    results = _run(bench, pieces.graph.path, outputs, dict(pieces.inputs))
    if results is None:
        with tempfile.TemporaryDirectory(prefix="onnxcompat-") as folder:
            results = dict(_in_halves(bench, Cutter(pieces.graph), outputs, pieces, Path(folder)))
    found = {}
    for name, actual in results.items():
        expected = pieces.expected[name]
        if (actual.dtype, actual.size) == (expected.dtype, expected.size):
            actual = actual.reshape(expected.shape)
            found[name] = Difference(actual, differing(actual, expected, pieces.allowed[name]))
    # The first draw is from the example. A piece that differs there was not cut as it should be.
    return {name: difference for name, difference in found.items() if not difference.wrong[0].any()}


def coverage(covered: int, nodes: int) -> str:
    """The goal that says how much of a graph the pieces stand for."""
    return f"pieces that cover {covered} of the graph's {nodes} computing nodes"


def differing(actual: Array, expected: Array, allowed: Array) -> Array:
    with np.errstate(all="ignore"):
        is_equal = (actual == expected) | ((actual != actual) & (expected != expected))
        is_near = is_float(expected) and np.abs(actual - expected) <= allowed
    wrong: Array = ~(is_equal | is_near) & (allowed < np.inf)
    return wrong


def _in_halves(
    bench: Bench, cutter: Cutter, outputs: Sequence[str], pieces: Pieces, folder: Path
) -> Iterator[tuple[str, Array]]:
    """For outputs that fail together."""
    middle, stacks = len(outputs) // 2, dict(pieces.inputs)
    first = {name: stack[0, ...] for name, stack in stacks.items()}
    for half in (outputs[:middle], outputs[middle:]) if middle else ():
        subgraph = cutter.cut(cutter.ancestors(half), first, outputs=half, fixed_shapes=True)
        path = subgraph.save(Path(tempfile.mkdtemp(dir=folder), "pieces.onnx"))
        results = _run(bench, path, half, {name: stacks[name] for name in subgraph.feed})
        if results is None:
            yield from _in_halves(bench, cutter, half, pieces, folder)
        else:
            yield from results.items()


def _run(
    bench: Bench, path: Path, outputs: Sequence[str], stacks: Mapping[str, Array]
) -> dict[str, Array] | None:
    count = len(next(iter(stacks.values()), [None]))
    feeds = [{name: stack[at, ...] for name, stack in stacks.items()} for at in range(count)]
    try:
        with bench.session(path) as session:
            session.load()
            session.compile(feeds[:1])
            runs = [session.run(feed) for feed in feeds]
        by_output = zip(outputs, zip(*runs, strict=True), strict=True)
        return {name: np.stack(arrays) for name, arrays in by_output}
    except (StageError, BackendUnavailable, ValueError):  # the last for outputs that do not fit
        return None

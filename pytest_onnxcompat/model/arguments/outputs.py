"""Reading `outputs=`: which of the model's outputs the graph has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...core.result import mistake
from ...core.text import name_matches, unknown_name
from .arrays import output_leaves
from .containers import Path, leaves, map_leaves, name_of


def read_outputs(outputs: Any, results: Any) -> tuple[str, ...]:
    """The patterns, each of which must name something in the model's `results`."""
    if outputs is None:
        return ()
    patterns = [outputs] if isinstance(outputs, str) else outputs
    is_list = isinstance(patterns, list | tuple) and all(isinstance(p, str) for p in patterns)
    if not (is_list and patterns):
        raise mistake(f"outputs must be a list of names, such as ['output_0'], not {outputs!r}")
    present = [path for path, leaf in leaves(results) if leaf is not None]
    for pattern in patterns:
        if all(_place([pattern], path) is None for path in present):
            names = (name_of(path, "present") for path in present)
            raise mistake(f"outputs: {unknown_name('output', pattern, names)}")
    return tuple(patterns)


def picked(patterns: Sequence[str], results: Any) -> Any:
    """What the model returned, with None for each output that the graph does not have."""
    if not patterns:
        return results
    return map_leaves(lambda at, x: None if _place(patterns, at) is None else x, results)


def in_graph_order(patterns: Sequence[str], results: Any) -> dict[str, Any]:
    """Picked outputs by name. Those of one pattern keep the model's order."""
    found = sorted(output_leaves(results).items(), key=lambda o: _place(patterns, o[1][0]) or 0)
    return {name: leaf for name, (_, leaf) in found}


def positions(patterns: Sequence[str], results: Any) -> list[int]:
    """Where the graph's outputs are, in its order, among all the leaves of the model's results."""
    found = (
        (place, index)
        for index, (path, leaf) in enumerate(leaves(results))
        if leaf is not None and (place := _place(patterns, path)) is not None
    )
    return [index for _, index in sorted(found)]


def _place(patterns: Sequence[str], path: Path) -> int | None:
    """The index of the first pattern that names this output, or a container that it is in."""
    names = [name_of(path[:depth], "present") for depth in range(bool(path), len(path) + 1)]
    places = (i for i, pattern in enumerate(patterns) for n in names if name_matches(n, pattern))
    return next(places, None)

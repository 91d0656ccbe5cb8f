"""Reads from the user's own decoder graph which caches and sizes it takes and returns."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.recording import Graph
from ..core.result import TensorInfo
from ..graph.binding import cache_slot
from .decoder import ECHOED_STATES


@dataclass(frozen=True)
class Layout:
    """A decoder graph's interface. The defaults describe one that we export."""

    takes: frozenset[str] = frozenset({"decoder"})  # which caches: "decoder", "encoder"
    gives: frozenset[str] = frozenset({"decoder"})
    rows: int | None = None  # batch size, tokens per call and cache length, each only if fixed
    tokens: int | None = None
    past: int | None = None
    lacks: tuple[str, ...] = ()  # "attention_mask" or "position_ids", which padding needs


def layout_of(graph: Graph) -> Layout:
    caches = [info for info in graph.inputs if _is_cache(info)]
    own = next((info for info in caches if not _is_cross(info)), None)
    integers = [info for info in graph.inputs if len(info.shape or ()) == 2]
    ids = next((info for info in integers if "input_ids" in info.name), None)
    ids = ids or next(iter(integers), None)
    # Inputs with unknown names count by position: the ids, then the mask, then the positions.
    lacks = [
        name
        for place, (word, name) in enumerate([("mask", "attention_mask"), ("pos", "position_ids")])
        if not any(word in info.name for info in integers) and len(integers) <= place + 1
    ]
    echoed = {ECHOED_STATES} & {info.name for info in graph.outputs}
    gives = _sides([info for info in graph.outputs if _is_cache(info)]) | echoed
    return Layout(
        _sides(caches), gives, _fixed(ids, 0), _fixed(ids, 1), _fixed(own, 2), tuple(lacks)
    )


def _is_cache(info: TensorInfo) -> bool:
    return bool(cache_slot(info.name)) or (len(info.shape or ()) == 4 and "mask" not in info.name)


def _is_cross(info: TensorInfo) -> bool:
    return bool((slot := cache_slot(info.name)) and slot[1])


def _sides(caches: list[TensorInfo]) -> frozenset[str]:
    return frozenset("encoder" if _is_cross(info) else "decoder" for info in caches)


def _fixed(info: TensorInfo | None, axis: int) -> int | None:
    size = info.shape[axis] if info and info.shape and axis < len(info.shape) else None
    return size if isinstance(size, int) else None

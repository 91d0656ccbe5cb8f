"""What a decoder from the user's own pipeline takes and gives, as its graph says."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.recording import Graph
from ..core.result import TensorInfo
from ..graph.binding import cache_slot
from .decoder import ECHOED_STATES


@dataclass(frozen=True)
class Layout:
    """By default, that of an export of ours."""

    takes: frozenset[str] = frozenset({"decoder"})  # caches: "decoder" and "encoder"
    gives: frozenset[str] = frozenset({"decoder"})
    rows: int | None = None  # these three where the graph fixes them
    tokens: int | None = None
    past: int | None = None
    lacks: tuple[str, ...] = ()  # of the inputs that padding needs


def layout_of(graph: Graph) -> Layout:
    caches = [info for info in graph.inputs if _is_cache(info)]
    own = next((info for info in caches if not _is_cross(info)), None)
    integers = [info for info in graph.inputs if len(info.shape or ()) == 2]
    ids = next((info for info in integers if "input_ids" in info.name), None)
    ids = ids or next(iter(integers), None)
    # Inputs of other names are taken by position.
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

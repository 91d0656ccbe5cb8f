"""Reads from the user's own decoder graph which caches, sizes and switches it takes and returns."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..core.recording import Graph
from ..core.result import TensorInfo
from ..graph.binding import BRANCH, CONTROLS, POSITIONS, cache_slot
from .decoder import ECHOED_STATES

_FOR_PADDING = {"mask": "attention_mask", "pos": "position_ids"}  # by a word in a graph's name


@dataclass(frozen=True)
class Layout:
    """A decoder graph's interface. The defaults describe one that we export."""

    takes: frozenset[str] = frozenset({"decoder"})  # which caches: "decoder", "encoder"
    gives: frozenset[str] = frozenset({"decoder"})
    rows: int | None = None  # batch size, tokens per call and cache length, each only if fixed
    tokens: int | None = None
    past: int | None = None
    lacks: tuple[str, ...] = ()  # "attention_mask" or "position_ids", which padding needs
    controls: tuple[TensorInfo, ...] = ()  # inputs that a generation loop works out for itself
    kept_logits: int = 0  # 1 where it has logits for the last token alone, and 0 for all

    @property
    def is_merged(self) -> bool:
        """Whether it is two graphs in one, as optimum writes: a prefill, and the steps."""
        return any(info.name == BRANCH for info in self.controls)

    def control_inputs(self, past: int, tokens: int, logits: int = 0) -> dict[str, torch.Tensor]:
        """For a call of `tokens` after `past` others, which asks for the last `logits` or all."""
        values = {BRANCH: past > 0, POSITIONS: range(past, past + tokens)}
        return {
            info.name: torch.tensor(
                values.get(info.name, logits), dtype=getattr(torch, info.dtype or "int64")
            ).reshape(-1 if info.shape or info.name == POSITIONS else ())
            for info in self.controls
        }


def layout_of(graph: Graph) -> Layout:
    caches = [info for info in graph.inputs if _is_cache(info)]
    own = next((info for info in caches if not _is_cross(info) and not _is_state(info)), None)
    integers = [info for info in graph.inputs if len(info.shape or ()) == 2]
    ids = next((info for info in integers if "input_ids" in info.name), None)
    ids = ids or next(iter(integers), None)
    # Inputs with unknown names stand for those that no name says: the mask, then the positions.
    others = [info.name for info in integers if info is not ids]
    unknown = [name for name in others if not any(word in name for word in _FOR_PADDING)]
    unnamed = [ours for word, ours in _FOR_PADDING.items() if not any(word in n for n in others)]
    echoed = {ECHOED_STATES} & {info.name for info in graph.outputs}
    logits = next((info for info in graph.outputs if info.name == "logits"), None)
    return Layout(
        takes=_sides(caches),
        gives=_sides([info for info in graph.outputs if _is_cache(info)]) | echoed,
        rows=_fixed(ids, 0),
        tokens=_fixed(ids, 1),
        past=_fixed(own, 2),
        lacks=tuple(unnamed[len(unknown) :]),
        controls=tuple(info for info in graph.inputs if info.name in CONTROLS),
        kept_logits=int(_fixed(logits, 1) == 1),
    )


def _is_cache(info: TensorInfo) -> bool:
    has_four_axes = len(info.shape or ()) == 4 and "mask" not in info.name
    return bool(cache_slot(info.name)) or has_four_axes or _is_state(info)


def _is_state(info: TensorInfo) -> bool:
    """Whether it is part of a cache, but neither its keys nor its values."""
    return info.name.startswith(("past_key_values.", "present.")) and not cache_slot(info.name)


def _is_cross(info: TensorInfo) -> bool:
    return bool((slot := cache_slot(info.name)) and slot[1])


def _sides(caches: list[TensorInfo]) -> frozenset[str]:
    return frozenset("encoder" if _is_cross(info) else "decoder" for info in caches)


def _fixed(info: TensorInfo | None, axis: int) -> int | None:
    size = info.shape[axis] if info and info.shape and axis < len(info.shape) else None
    return size if isinstance(size, int) else None

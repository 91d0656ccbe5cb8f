"""The lengths of text at which a model's configuration makes it compute otherwise."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any


def thresholds_from(config: Any) -> dict[str, int]:
    """In tokens, by what lies below them."""
    text = config.get_text_config(decoder=True)
    found = {"the sliding window": _window(text), "the unscaled positions": _rescaling(text)}
    return {what: tokens for what, tokens in found.items() if tokens}


def longest_text(config: Any) -> float:
    """Slightly less than its table of positions, which some models start at 2."""
    most = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    return most - 2 if isinstance(most, int) and most > 0 else math.inf


def _window(config: Any) -> int | None:
    names = ("sliding_window", "attention_chunk_size", "window_size")
    sizes = (getattr(config, name, None) for name in names)
    window = next((size for size in sizes if isinstance(size, int) and size > 0), None)
    is_used = set(getattr(config, "layer_types", None) or ()) != {"full_attention"}
    return window if window and is_used and window < longest_text(config) else None


def _rescaling(config: Any) -> int | None:
    """Two kinds of rotary positions get other frequencies once the text is long."""
    given = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    for rope in (
        given,
        *(by_layer for by_layer in given.values() if isinstance(by_layer, Mapping)),
    ):
        kind = rope.get("rope_type") or rope.get("type") or ""
        if "dynamic" in kind:
            return int(config.max_position_embeddings)
        if kind == "longrope":
            name = "original_max_position_embeddings"
            return rope.get(name) or getattr(config, name, None)
    return None

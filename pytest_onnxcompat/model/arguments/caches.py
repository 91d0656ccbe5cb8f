"""transformers' caches as named tensors, and back. transformers is never imported from here."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ...core.result import mistake

_SLIDING, _STATIC_SLIDING = "DynamicSlidingWindowLayer", "StaticSlidingWindowLayer"
_DYNAMIC, _STATIC = ("DynamicLayer", _SLIDING), ("StaticLayer", _STATIC_SLIDING)
_ATTRIBUTES = {"key": "keys", "value": "values", "length": "cumulative_length"}


class CacheKey(str):
    """The name of a tensor in a cache, such as `0.key` or `0.encoder.value`."""


def is_cache(value: Any) -> bool:
    module = sys.modules.get("transformers.cache_utils")
    return module is not None and isinstance(value, module.Cache)


def cache_tensors(cache: Any) -> dict[CacheKey, Any]:
    """The cache's tensors, layer by layer, in the order that exported decoders list them."""
    return {
        CacheKey(f"{number}{side}.{part}"): getattr(layer, attribute)
        for number, side, layer in _layers(cache)
        for part, attribute in _ATTRIBUTES.items()
        if isinstance(getattr(layer, attribute, None), torch.Tensor)
    }


def with_tensors(cache: Any, tensors: Mapping[CacheKey, Any]) -> Any:
    """A copy of the cache with these tensors. Updating it leaves the original alone."""

    def filled(number: int, side: str, layer: Any) -> Any:
        new = copy.copy(layer)
        for part, attribute in _ATTRIBUTES.items():
            if (key := CacheKey(f"{number}{side}.{part}")) in tensors:
                setattr(new, attribute, tensors[key])
        if _kind(layer) == _SLIDING and isinstance(new.keys, torch.Tensor):
            new.cumulative_length = new.keys.shape[-2] + _evicted_tokens(layer)
        return new

    return _mapped(cache, filled)


def is_unshaped(cache: Any, *, only_static: bool) -> bool:
    """Whether the cache is unused, and so has no tensors yet that could be a graph's inputs."""
    layers = [layer for _, _, layer in _layers(cache)]
    if only_static and not any(_kind(layer) in _STATIC for layer in layers):
        return False
    return all(layer.keys is None for layer in layers)


def emptied(cache: Any) -> Any:
    """A copy of a used cache without its tokens. Unlike a new cache, it has shaped tensors."""

    def empty(number: int, side: str, layer: Any) -> Any:
        new = copy.copy(layer)
        if layer.keys is None:
            return new
        if side == ".encoder":  # any tensors here would be taken for the encoder's real keys
            return _uninitialised(layer)
        length = None if _kind(layer) in _STATIC else 0
        new.keys, new.values = (
            torch.zeros_like(t[..., :length, :]) for t in (new.keys, new.values)
        )
        for counter in ("cumulative_length", "cumulative_length_int"):
            if hasattr(new, counter):
                setattr(new, counter, getattr(new, counter) * 0)
        return new

    return _mapped(cache, empty)


def without_encoder_side(cache: Any) -> Any:
    return _mapped(
        cache, lambda _, side, layer: _uninitialised(layer) if side == ".encoder" else layer
    )


def carriable(cache: Any) -> Any:
    """A copy whose state is all in tensors, so that a graph can carry it from step to step.

    Sliding layers become plain ones that keep every token. The mask still applies the window.
    """

    def whole(number: int, side: str, layer: Any) -> Any:
        if _kind(layer) == _STATIC_SLIDING or (_kind(layer) == _SLIDING and _evicted_tokens(layer)):
            raise mistake(
                f"a {_kind(layer)} counts its tokens in a Python number, which no graph can carry. "
                "Start from DynamicCache() with no config, which keeps all the tokens"
            )
        if _kind(layer) != _SLIDING:
            return layer
        new = sys.modules["transformers.cache_utils"].DynamicLayer()
        if layer.keys is not None:
            new.update(layer.keys, layer.values)
        return new

    return _mapped(cache, whole)


def _uninitialised(layer: Any) -> Any:
    new = copy.copy(layer)
    new.keys, new.values, new.is_initialized = None, None, False
    if hasattr(new, "cumulative_length"):
        new.cumulative_length = new.cumulative_length * 0
    return new


def _sides(cache: Any) -> dict[str, Any]:
    if hasattr(cache, "cross_attention_cache"):
        return {".decoder": cache.self_attention_cache, ".encoder": cache.cross_attention_cache}
    return {"": cache}


def _layers(cache: Any) -> Iterator[tuple[int, str, Any]]:
    found = [
        (number, side, layer)
        for side, half in _sides(cache).items()
        for number, layer in enumerate(half.layers)
    ]
    for number, side, layer in sorted(found, key=lambda entry: entry[:2]):
        if _kind(layer) not in (*_DYNAMIC, *_STATIC):
            raise mistake(
                f"layer {number} of the {type(cache).__name__} is a {_kind(layer)}, and only "
                "caches of keys and values can be taken apart. Pass use_cache=False, or wrap the "
                "model in a function that takes and returns its state as tensors"
            )
        yield number, side, layer


def _mapped(cache: Any, change: Callable[[int, str, Any], Any]) -> Any:
    halves = []
    for side, half in _sides(cache).items():
        halves.append(copy.copy(half))
        halves[-1].layers = [change(n, side, layer) for n, layer in enumerate(half.layers)]
    if len(halves) == 1:
        return halves[0]
    new = copy.copy(cache)
    new.self_attention_cache, new.cross_attention_cache = halves
    new.is_updated = {n: layer.keys is not None for n, layer in enumerate(halves[1].layers)}
    return new


def _kind(layer: Any) -> str:
    return type(layer).__name__


def _evicted_tokens(layer: Any) -> Any:
    return 0 if layer.keys is None else layer.cumulative_length - layer.keys.shape[-2]

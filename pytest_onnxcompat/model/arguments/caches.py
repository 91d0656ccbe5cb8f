"""transformers' caches as named tensors, and back. transformers is never imported from here."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from packaging.version import Version

from ...core.result import mistake

OLDEST_TRANSFORMERS = (4, 56)
_SLIDING, _STATIC_SLIDING = "DynamicSlidingWindowLayer", "StaticSlidingWindowLayer"
_STATIC = "StaticLayer"
# Any other attribute of a layer, such as `conv_states`, keeps its own name.
_NAMES = {"keys": "key", "values": "value", "cumulative_length": "length"}
_NOT_STATE = ("layers", "_sliding_window_tensor")
_NO_WINDOW = 2**30  # tokens


class CacheKey(str):
    """The name of a tensor in a cache, such as `0.key`, `0.encoder.value` or `1.conv_states`."""


def is_cache(value: Any) -> bool:
    module = sys.modules.get("transformers.cache_utils")
    return module is not None and isinstance(value, module.Cache)


def is_by_token(name: str) -> bool:
    """Whether a cache's tensor holds attention's keys or values, with the tokens on axis 2."""
    return name.endswith((".key", ".value"))


def check_transformers(otherwise: str = "") -> None:
    version = sys.modules["transformers"].__version__
    if Version(version).release < OLDEST_TRANSFORMERS:
        oldest = ".".join(map(str, OLDEST_TRANSFORMERS))
        raise mistake(
            f"the caches of transformers {version} cannot be taken apart. "
            f"Upgrade to transformers {oldest} or later{otherwise}"
        )


def cache_tensors(cache: Any) -> dict[CacheKey, Any]:
    """The cache's tensors, layer by layer, in the order that exported decoders list them."""
    holders = [(f"{number}{side}.", layer) for number, side, layer in _layers(cache)]
    return {
        CacheKey(prefix + name): table[key]
        for prefix, holder in [*holders, ("", cache)]  # a few models keep state beside the layers
        for name, table, key in _slots(holder)
    }


def with_tensors(cache: Any, tensors: Mapping[CacheKey, Any]) -> Any:
    """A copy of the cache with these tensors. Updating it leaves the original alone."""

    def fill(holder: Any, prefix: str) -> None:
        for name, table, key in list(_slots(holder)):
            table[key] = tensors[CacheKey(prefix + name)]

    def filled(number: int, side: str, layer: Any) -> Any:
        fill(new := _copied(layer), f"{number}{side}.")
        if _is(layer, _SLIDING) and isinstance(new.keys, torch.Tensor):
            new.cumulative_length = new.keys.shape[-2] + _evicted_tokens(layer)
        return new

    fill(new := _mapped(cache, filled), "")
    return new


def is_unshaped(cache: Any, *, only_static: bool = False) -> bool:
    """Whether the cache is unused, and so has no tensors yet that could be a graph's inputs."""
    if only_static and not any(_is(layer, _STATIC) for _, _, layer in _layers(cache)):
        return False
    return not any(tensor.dim() for tensor in cache_tensors(cache).values())  # but for counters


def emptied(cache: Any, *, has_encoder_side: bool = False) -> Any:
    """A copy of a used cache without its tokens. Unlike a new cache, it has shaped tensors."""

    def empty(number: int, side: str, layer: Any) -> Any:
        if side == ".encoder":  # a model takes any tensors here for the encoder's real keys
            return layer if has_encoder_side else _uninitialised(layer)
        if getattr(layer, "keys", None) is not None and not _is(layer, _STATIC):
            layer.keys, layer.values = layer.keys[..., :0, :], layer.values[..., :0, :]
        for counter in ("cumulative_length", "cumulative_length_int"):
            if hasattr(layer, counter):
                setattr(layer, counter, getattr(layer, counter) * 0)
        return layer

    zeros = {name: torch.zeros_like(tensor) for name, tensor in cache_tensors(cache).items()}
    return _mapped(with_tensors(cache, zeros), empty)


def without_encoder_side(cache: Any) -> Any:
    return _mapped(
        cache, lambda _, side, layer: _uninitialised(layer) if side == ".encoder" else layer
    )


def carriable(cache: Any) -> Any:
    """A copy whose state is all in tensors, so that a graph can carry it from step to step.

    Sliding layers keep every token from now on. The mask still applies the window.
    """

    def whole(number: int, side: str, layer: Any) -> Any:
        if _is(layer, _STATIC_SLIDING) or (_is(layer, _SLIDING) and _evicted_tokens(layer)):
            raise mistake(
                f"a {type(layer).__name__} counts its tokens in a Python number, which no graph "
                "can carry. Start from DynamicCache() with no config, which keeps all the tokens"
            )
        if type(layer).__name__ == _SLIDING:
            new = sys.modules["transformers.cache_utils"].DynamicLayer()
            if layer.keys is not None:
                new.update(layer.keys, layer.values)
            return new
        new = _copied(layer)
        if _is(layer, _SLIDING):  # it has other state too, so no plain layer can stand in for it
            new.sliding_window = _NO_WINDOW
        return new

    return _mapped(cache, whole)


def _slots(holder: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each tensor that it holds: its name, the dict or list that it is in, and its key there."""
    attributes = vars(holder)
    for attribute in dict.fromkeys([*_NAMES, *attributes]):
        value, name = attributes.get(attribute), _NAMES.get(attribute, attribute)
        if attribute in _NOT_STATE:
            continue
        if isinstance(value, torch.Tensor):
            yield name, attributes, attribute
        elif isinstance(value, dict | list):
            keys = list(value) if isinstance(value, dict) else range(len(value))
            for key in (key for key in keys if isinstance(value[key], torch.Tensor)):
                yield (name if keys == [0] else f"{name}.{key}"), value, key


def _copied(holder: Any) -> Any:
    """With dicts and lists of its own, since a call writes its tensors and flags into those."""
    new = copy.copy(holder)
    vars(new).update({k: copy.copy(v) for k, v in vars(new).items() if isinstance(v, dict | list)})
    return new


def _uninitialised(layer: Any) -> Any:
    new = copy.copy(layer)
    new.keys, new.values, new.is_initialized = None, None, False
    if hasattr(new, "cumulative_length"):
        new.cumulative_length = new.cumulative_length * 0
    return new


def _sides(cache: Any) -> dict[str, Any]:
    check_transformers(", or pass use_cache=False")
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
        if _is(layer, "QuantizedLayer"):
            raise mistake(
                f"layer {number} of the {type(cache).__name__} is a {type(layer).__name__}, which "
                "does not hold plain tensors. Use a DynamicCache, or pass use_cache=False"
            )
        yield number, side, layer


def _mapped(cache: Any, change: Callable[[int, str, Any], Any]) -> Any:
    halves = []
    for side, half in _sides(cache).items():
        halves.append(_copied(half))
        halves[-1].layers = [change(n, side, layer) for n, layer in enumerate(half.layers)]
    if len(halves) == 1:
        return halves[0]
    new = copy.copy(cache)
    new.self_attention_cache, new.cross_attention_cache = halves
    new.is_updated = {n: layer.keys is not None for n, layer in enumerate(halves[1].layers)}
    return new


def _is(layer: Any, kind: str) -> bool:
    return any(base.__name__ == kind for base in type(layer).__mro__)


def _evicted_tokens(layer: Any) -> Any:
    return 0 if layer.keys is None else layer.cumulative_length - layer.keys.shape[-2]

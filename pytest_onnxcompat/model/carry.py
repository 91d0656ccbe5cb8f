"""Reading `carry=`: which output of one step is which input of the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..core.result import mistake
from ..core.text import plural, some_of, unknown_name
from .arguments.arrays import output_leaves
from .arguments.caches import CacheKey, carriable, emptied, is_cache, is_unshaped
from .arguments.call import Call
from .arguments.containers import Path, name_of
from .eager.runs import Eager

_CACHES = ("cache", "past_key_values")
_NOT_PICKED = ". Only what outputs= names can be carried"
_NO_CACHE = ". To start from an empty cache, pass DynamicCache() in the example"


def call_with_caches(
    model: Callable[..., Any], args: Any, kwargs: Any, is_carried: bool, seed: int
) -> Call:
    """The example's call. An unused cache gets empty tensors, so that it can be a graph input."""
    __tracebackhide__ = True
    call = Call(model, args, kwargs)
    caches = {name: value for name, value in call.arguments.items() if is_cache(value)}
    if is_carried and caches:
        call = call.replaced({name: carriable(cache) for name, cache in caches.items()})
    if new := [n for n, cache in caches.items() if is_unshaped(cache, only_static=not is_carried)]:
        inputs = call.with_copies(call.tensors)  # the model fills these in place
        Eager(lambda: model(*inputs.args, **inputs.kwargs), Call(lambda: 0, (), {}), seed).run({})
        call = call.replaced({name: emptied(inputs[name]) for name in new})
    return call


def read_carry(carry: Any, call: Call, outputs: Any) -> dict[str, str]:
    """For each carried input tensor, the name of the output that feeds it on the next step."""
    if carry is None:
        return {}
    is_named = isinstance(carry, Mapping) and all(
        isinstance(name, str) for pair in carry.items() for name in pair
    )
    if not is_named or not carry:
        raise mistake(f"carry must be like {{'state': 'output_1'}}, by name, not {carry!r}")
    inputs = {name: path for path, name in call.names.items()}
    results = {name: path for name, (path, _) in output_leaves(outputs).items()}
    pairs: dict[str, str] = {}
    for input_name, output_name in carry.items():
        ours = _under("input", input_name, inputs, _NO_CACHE if input_name in _CACHES else "")
        theirs = _under("output", output_name, results, _NOT_PICKED if call.outputs else "")
        by_place = {place: name for name, place in theirs.items()}
        if all(place in by_place for place in ours.values()) and (
            len(ours) == len(theirs) or isinstance(inputs[next(iter(ours))][-1], CacheKey)
        ):
            pairs.update({name: by_place[place] for name, place in ours.items()})
        elif len(ours) == len(theirs):
            pairs.update(zip(ours, theirs, strict=True))
        else:
            raise mistake(
                f"carry: '{input_name}' has {plural(len(ours), 'tensor')} ({some_of(ours)}), but "
                f"'{output_name}' has {len(theirs)} ({some_of(theirs)})"
            )
    return pairs


def _under(side: str, wanted: str, paths: Mapping[str, Path], advice: str) -> dict[str, Path]:
    """The tensors that a name such as `state` stands for, each with its path below that name."""
    groups: dict[str, dict[str, Path]] = {}
    for name, path in paths.items():
        for depth in range(side == "input", len(path)):
            groups.setdefault(name_of(path[:depth]), {})[name] = path[depth:]
        if path and isinstance(path[-1], CacheKey):
            for alias in (name.partition(".")[0], "past_key_values"):
                groups.setdefault(alias, {})[name] = path[-1:]
    groups.update({name: {name: ()} for name in paths})
    if wanted not in groups:
        known = [name for name in groups if not (name in paths and "." in name)]
        raise mistake(f"carry: {unknown_name(side, wanted, known)}{advice}")
    return groups[wanted]

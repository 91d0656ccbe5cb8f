"""Nested arguments and results as flat, named leaves, and back.

torch's pytree does the taking apart. On top of it come plain dataclasses and mappings that nobody
registered, transformers' caches, and names for the leaves.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from torch.utils import _pytree as pytree

from .caches import CacheKey, cache_tensors, is_cache, with_tensors

Path = tuple[Any, ...]  # keys, field names and positions, from the root down


@dataclasses.dataclass(frozen=True)
class Branch:
    children: dict[Any, Any]
    rebuild: Callable[[list[Any]], Any]
    is_known_to_torch: bool


def split(value: Any) -> Branch | None:
    """One level of a container, or None for a leaf."""
    if is_cache(value):  # before pytree, with which transformers may have registered caches
        tensors = cache_tensors(value)
        return Branch(
            dict(tensors),
            lambda new: with_tensors(value, dict(zip(tensors, new, strict=True))),
            False,
        )
    # Torch keeps `is_leaf` in a reference cycle, so it must not hold on to `value` itself.
    own = id(value)
    children, spec = pytree.tree_flatten(value, is_leaf=lambda child: id(child) != own)
    if not spec.is_leaf():
        keys = _keys(value, len(children))
        return Branch(dict(zip(keys, children, strict=True)), spec.unflatten, True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return Branch(fields, lambda new: _replaced(value, fields, new, object.__setattr__), False)
    if isinstance(value, MutableMapping):
        items = dict(value)
        return Branch(
            items, lambda new: _replaced(value, items, new, type(value).__setitem__), False
        )
    if isinstance(value, tuple | list):
        return Branch(dict(enumerate(value)), tuple if isinstance(value, tuple) else list, False)
    return None


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    branch = split(value)
    if branch is None:
        yield path, value
    else:
        for key, child in branch.children.items():
            yield from leaves(child, (*path, key))


def map_leaves(
    function: Callable[[Path, Any], Any], value: Any, path: Path = (), *, is_strict: bool = False
) -> Any:
    """With `is_strict`, a container may refuse its new leaves, as a PackedSequence does None."""
    branch = split(value)
    if branch is None:
        return function(path, value)
    children = {
        key: map_leaves(function, child, (*path, key), is_strict=is_strict)
        for key, child in branch.children.items()
    }
    try:
        return branch.rebuild(list(children.values()))
    except Exception:
        if is_strict:
            raise
        return _without_its_checks(value, children)


def containers(value: Any) -> Iterator[tuple[type, bool]]:
    """The type of each container in a value, and whether torch can take it apart."""
    if branch := split(value):
        yield type(value), branch.is_known_to_torch
        for child in branch.children.values():
            yield from containers(child)


def unique_names(wanted: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    used, names = set(taken), []
    for name in wanted:
        while name in used:
            name += "_"
        used.add(name)
        names.append(name)
    return names


def name_of(path: Path, cache: str = "past_key_values") -> str:
    """A leaf's name, such as `logits` or `boxes_0`. Unnamed results are `output` or `output_0`."""
    if path and isinstance(path[-1], CacheKey):
        return f"{cache}.{path[-1]}"
    parts = path if path and isinstance(path[0], str) and path[0] else ("output", *path)
    return "_".join(map(str, parts))


def _keys(container: Any, count: int) -> list[Any]:
    if isinstance(container, Mapping):
        keys = list(container)
    elif dataclasses.is_dataclass(container):
        names = [field.name for field in dataclasses.fields(container)]
        keys = [n for n in names if len(names) == count or getattr(container, n) is not None]
    else:
        keys = list(getattr(container, "__match_args__", ()))  # named tuples, and torch's own
    return keys if len(keys) == count else list(range(count))


def _without_its_checks(container: Any, children: dict[Any, Any]) -> Any:
    """A container like this one, made without its constructor. A dict where we know no way."""
    if isinstance(container, tuple):
        return tuple.__new__(type(container), children.values())
    are_fields = dataclasses.is_dataclass(container) and all(isinstance(k, str) for k in children)
    if are_fields and not isinstance(container, Mapping):
        return _replaced(container, children, list(children.values()), object.__setattr__)
    return children


def _replaced(
    original: Any, keys: Iterable[Any], values: list[Any], put: Callable[[Any, Any, Any], None]
) -> Any:
    duplicate = copy.copy(original)
    for key, value in zip(keys, values, strict=True):
        put(duplicate, key, value)
    return duplicate

"""How many elements an operator is about to make, worked out before it runs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .hooks import Args, Kwargs
from .tensors import dense_tensors

_NO_LARGER = frozenset(  # than their first operand
    {"native_batch_norm", "native_batch_norm_legit_no_training", "native_group_norm"}
    | {"native_layer_norm", "softmax", "safe_softmax", "to_copy", "unsafe_view"}
)


class _Blank(NamedTuple):
    """Stands for a tensor, without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def elements_to_make(name: str, func: Any, args: Args, kwargs: Kwargs, harmless: float) -> float:
    """The size of the operator's result. It may be given as 0 where it is at most `harmless`."""
    if _usual_bound(name, func, args) <= harmless:
        return 0
    operands = list(_flattened([*args, *kwargs.values()]))
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
    if name in ("cat", "stack"):
        return sum(tensor.numel() for tensor in tensors)
    if tensors and (count := _from_values(name, func, tensors)) > harmless:
        return count
    # No result is larger than the product of its operands' sizes and of the numbers beside them.
    # That settles most operators, and is far quicker than a run on the meta device.
    bound = math.prod(float(max(1, tensor.numel())) for tensor in tensors)
    bound *= math.prod(abs(n) + 1.0 for n in operands if isinstance(n, int | float))
    if tensors and bound <= harmless:
        return 0
    # The meta device does not know every operator. What those make is counted afterwards.
    with contextlib.suppress(Exception):
        return _on_meta_device(func, _blanked(args), tuple(kwargs), _blanked([*kwargs.values()]))
    return 0


def _usual_bound(name: str, func: Any, args: Args) -> float:
    """A quick upper bound on the result's size, for the operators that most models are made of."""
    shapes = [tensor.shape for tensor in dense_tensors(args)]
    if name in _NO_LARGER and shapes:
        return shapes[0].numel()
    if name in ("mm", "bmm", "addmm") and len(shapes) > 1:
        return math.prod((*shapes[-2][:-1], *shapes[-1][-1:]))
    if _is_pointwise(func):
        return math.prod(map(max, itertools.zip_longest(*map(reversed, shapes), fillvalue=1)))
    return math.inf


@functools.cache
def _is_pointwise(func: Any) -> bool:
    return torch.Tag.pointwise in getattr(func, "tags", ())


def _from_values(name: str, func: Any, tensors: list[torch.Tensor]) -> float:
    """For the operators whose result may be far larger than the shapes of their operands say."""
    first, last = tensors[0], tensors[-1]
    if name == "repeat_interleave" and "Tensor" in func.__name__ and last.numel():
        return float(last.double().sum()) * first.numel() / last.numel()
    if name in ("bincount", "one_hot") and first.numel():
        return float(first.max()) * (first.numel() if name == "one_hot" else 1)
    return first.numel() if name == "to_dense" else 0


@functools.lru_cache(maxsize=4096)
def _on_meta_device(func: Any, args: Args, keywords: tuple[str, ...], values: Args) -> int:
    kwargs = dict(zip(keywords, _with_meta_tensors(values), strict=True))
    if any(a.name == "device" and a.kwarg_only for a in func._schema.arguments):
        kwargs["device"] = torch.device("meta")
    elif not any(isinstance(a, torch.Tensor) for a in _flattened(_with_meta_tensors(args))):
        return 0  # nothing would keep it from really running
    try:
        results = _flattened([func(*_with_meta_tensors(args), **kwargs)])
    except Exception:
        return 0  # unlike an exception, this answer is cached
    return max((r.numel() for r in results if isinstance(r, torch.Tensor)), default=0)


def _blanked(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _Blank(tuple(value.shape), value.dtype)
    return tuple(map(_blanked, value)) if isinstance(value, list | tuple) else value


def _with_meta_tensors(value: Any) -> Any:
    if isinstance(value, _Blank):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return list(map(_with_meta_tensors, value)) if isinstance(value, tuple) else value


def _flattened(values: Args) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else (value,)

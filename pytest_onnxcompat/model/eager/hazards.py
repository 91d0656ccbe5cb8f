"""What operators demand of their operands, and do not always check. A probe must respect it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from .hooks import Args, Kwargs
from .tensors import is_integer

RANKINGS = frozenset({"argmax", "argmin", "max", "min", "sort", "topk", "kthvalue", "median"})
NO_KEYS = "attention to nothing"
_BY_DIM = frozenset(
    {"gather", "index_select", "index_add", "index_copy", "index_fill", "index_reduce"}
    | {"scatter", "scatter_add", "scatter_reduce"}
)
_SAFE_FOR_INTEGERS = frozenset(
    {
        "amax",
        "amin",
        "bucketize",
        "cumprod",
        "cumsum",
        "embedding_bag",
        "embedding_bag_forward_only",
    }
    | {"floor_divide", "index_put", "index_put_impl", "isin", "prod", "searchsorted", "take"}
    | {"masked_fill", "tril", "triu", "where"}
)


def indices_of(name: str, args: Args) -> Iterator[tuple[torch.Tensor, int]]:
    """Each tensor of indices that an operator takes, with the size that they must stay below."""
    if name == "embedding":
        yield args[1], len(args[0])
    elif name.startswith("embedding_bag"):
        yield args[1], len(args[0])
        yield args[2], args[1].numel() + (len(args) > 7 and bool(args[7]))
    elif name in _BY_DIM and args[0].dim():
        yield args[2], args[0].shape[args[1]]
    elif name.startswith("nll_loss"):
        yield args[1], args[0].shape[args[0].dim() > 1]
    elif name == "take":
        yield args[1], args[0].numel()
    elif name in ("index", "index_put", "index_put_impl"):
        axis = 0
        for index in args[1]:
            if index is not None and is_integer(index):
                yield index, args[0].shape[axis]
            axis += index.dim() if index is not None and index.dtype == torch.bool else 1


def checks_its_integers(name: str) -> bool:
    """Whether any integers are safe for it, as numbers to compute with or as checked indices."""
    return name in RANKINGS or name in _BY_DIM or name in _SAFE_FOR_INTEGERS


def has_misfit_shapes(name: str, args: Args) -> bool:
    """The fused attentions trust their operands to fit, and end the process if they do not."""
    if not name.startswith("scaled_dot_product"):
        return False
    query, key, value = (tensor.shape for tensor in args[:3])
    if key[:-1] != value[:-1] or query[:-3] != key[:-3] or not key.numel():
        return True
    return len(key) > 2 and query[-3] % key[-3] != 0  # several heads may share their keys


def hazard_of(name: str, args: Args, kwargs: Kwargs) -> str | None:
    """The reason, if any, why this call's result is undefined, so that a graph may give another."""
    if name in ("searchsorted", "bucketize"):
        edges = args[name == "bucketize"]
        is_unsorted = kwargs.get("sorter") is None and (edges[..., 1:] < edges[..., :-1]).any()
        return "unsorted edges" if is_unsorted else None
    if name.startswith("embedding_bag"):
        ends = torch.cat([args[2], args[2].new_tensor([args[1].numel()])])
        steps = (args[2] if len(args) > 7 and args[7] else ends).diff()
        return "falling offsets" if (steps < 0).any() else None
    if name in RANKINGS and args[0].is_floating_point() and args[0].isnan().any():
        return "a ranking of NaN"
    if name == "to_copy" and args[0].is_floating_point():
        return "a cast out of range" if _overflows(args[0], kwargs.get("dtype")) else None
    if (masked := fully_masked_rows(name, args, kwargs)) is not None:
        return NO_KEYS if masked.dim() > 1 and masked.all(-2).any() else None
    return "repeated indices" if _writes_twice(name, args, kwargs) else None


def ranking_axis(name: str, args: Args, kwargs: Kwargs) -> int | None:
    """None where all the elements are ranked together."""
    at, default = 2 if name in ("topk", "kthvalue") else 1, None if name.startswith("arg") else -1
    axis: int | None = args[at] if len(args) > at else kwargs.get("dim", default)
    return axis


def takes_first(name: str, kwargs: Kwargs) -> bool:
    """Whether torch and ONNX both promise the first of exactly equal scores."""
    return name.endswith(("max", "min")) or bool(kwargs.get("stable"))


def fully_masked_rows(name: str, args: Args, kwargs: Kwargs) -> torch.Tensor | None:
    """The queries of an attention whose mask hides every key, as for padding on the left.

    Eager torch gives them zeros, and graphs give them whatever is cheapest.
    """
    mask = kwargs.get("attn_mask") if name.startswith("scaled_dot_product") else None
    mask = args[0] if name == "safe_softmax" else mask
    return None if mask is None else mask.isneginf().all(-1, keepdim=True)


def _overflows(values: torch.Tensor, dtype: torch.dtype | None) -> bool:
    if dtype is None or dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        return False
    limits = torch.iinfo(dtype)
    return not ((values > limits.min - 1.0) & (values < limits.max + 1.0)).all()


def _writes_twice(name: str, args: Args, kwargs: Kwargs) -> bool:
    if name == "index_copy":
        return bool(len(args[2].unique()) < args[2].numel())
    if name == "scatter" and "reduce" not in kwargs and args[2].dim() and _varies(args[3]):
        return bool((args[2].sort(args[1]).values.diff(dim=args[1]) == 0).any())
    if name.startswith("index_put") and not (len(args) > 3 and args[3]) and _varies(args[2]):
        indices = [index for index in args[1] if index is not None and is_integer(index)]
        if indices and all(index.numel() for index in indices):
            places = torch.stack([index.flatten() for index in torch.broadcast_tensors(*indices)])
            return bool(places.unique(dim=1).shape[1] < places.shape[1])
    return False


def _varies(values: Any) -> bool:
    """Whether the values are not all the same. Writing one value to a place twice is harmless."""
    return isinstance(values, torch.Tensor) and bool((values != values.flatten()[:1]).any())

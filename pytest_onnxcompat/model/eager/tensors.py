"""Finding, comparing and hashing tensors, without copying them."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
from typing import Any

import torch

from ..arguments.containers import leaves

LARGE = 1 << 14  # elements, from which comparing a tensor takes long enough to be worth avoiding


def tensor_leaves(value: Any) -> list[torch.Tensor]:
    """The tensors in a model's arguments or results, in whatever containers."""
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def is_dense(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or value.is_meta)
    )


def dense_tensors(value: Any) -> list[torch.Tensor]:
    """The ordinary tensors among an operator's operands or results."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in dense_tensors(item)]
    return [value] if is_dense(value) else []


def is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether shape, dtype and values agree. A NaN agrees with a NaN."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if one.numel() > LARGE:
        with contextlib.suppress(RuntimeError):  # it cannot be read eight bytes at a time
            if torch.equal(one.view(-1).view(torch.int64), other.view(-1).view(torch.int64)):
                return True
    return torch.equal(one, other) or bool(((one == other) | (one != one) & (other != other)).all())


def tensor_digest(tensor: torch.Tensor) -> str:
    """A hash of the values alone, in row-major order. Raises TypeError unless they are dense."""
    # A subclass with a dispatch of its own may keep its values anywhere.
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or not is_dense(tensor):
        raise TypeError(f"cannot read the memory of this {type(tensor).__name__}")
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # Not through `numpy()`, which lacks some dtypes and forbids resizing the tensor for good.
    memory = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()) if dense.nbytes else b""
    return hashlib.sha256(memory).hexdigest()

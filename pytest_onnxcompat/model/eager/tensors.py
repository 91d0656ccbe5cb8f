"""Finding, comparing and hashing tensors, without copying them."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
from typing import Any

import numpy as np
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
    found = []
    for item in value if isinstance(value, (list, tuple)) else (value,):
        if isinstance(item, (list, tuple)):
            found += dense_tensors(item)
        elif not isinstance(item, int) and is_dense(item):  # numbers are many, and quick to tell
            found.append(item)
    return found


def is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether shape, dtype and values agree. A NaN agrees with a NaN."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if one.numel() > LARGE:  # NumPy compares several times as fast, eight bytes at a time
        with contextlib.suppress(TypeError, ValueError):
            if (np.frombuffer(_memory(one), "i8") == np.frombuffer(_memory(other), "i8")).all():
                return True
    return torch.equal(one, other) or bool(((one == other) | (one != one) & (other != other)).all())


def tensor_digest(tensor: torch.Tensor) -> str:
    """A hash of the values alone, in row-major order. Raises TypeError unless they are dense."""
    if is_dense(tensor):
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return hashlib.sha256(_memory(tensor)).hexdigest()


def _memory(tensor: torch.Tensor) -> Any:
    """The tensor's own bytes, while it lives. Raises TypeError unless they are its values."""
    # A subclass with a dispatch of its own may keep its values anywhere.
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_plain = is_dense(tensor) and tensor.is_cpu and tensor.is_contiguous()
    if is_wrapper or not is_plain or tensor.is_conj() or tensor.is_neg():
        raise TypeError(f"cannot read the memory of this {type(tensor).__name__}")
    # Not through `numpy()`, which lacks some dtypes and forbids resizing the tensor for good.
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()) if tensor.nbytes else b""

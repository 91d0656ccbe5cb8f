"""A dense tensor's memory, read where it lies. Copying weights costs more than hashing them."""

from __future__ import annotations

import ctypes
import hashlib

import torch


def tensor_digest(tensor: torch.Tensor) -> str:
    """Of the values alone, in row-major order. Raises TypeError unless the tensor is dense."""
    if not _is_plain(tensor):
        raise TypeError(f"cannot read the memory of this {type(tensor).__name__}")
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # Not through `numpy()`, which lacks some dtypes and forbids resizing the tensor for good.
    memory = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()) if dense.nbytes else b""
    return hashlib.sha256(memory).hexdigest()


def have_same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Eight bytes at a time. False also where the tensors cannot be read in that way."""
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    try:
        return torch.equal(one.view(-1).view(torch.int64), other.view(-1).view(torch.int64))
    except RuntimeError:
        return False


def _is_plain(tensor: torch.Tensor) -> bool:
    # A subclass with a dispatch of its own may keep its values anywhere.
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = is_wrapper or tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout == torch.strided and not is_special

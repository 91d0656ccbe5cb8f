"""Between torch tensors and the NumPy arrays that backends and the comparer work on."""

from __future__ import annotations

import contextlib
from typing import Any

import ml_dtypes
import numpy as np
import torch

from ...core.recording import Array
from ...core.result import mistake
from .containers import Path, leaves, map_leaves, name_of, split, unique_names

SCALARS = (bool, int, float)

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)  # what numbers are during an export


def to_array(tensor: torch.Tensor, *, copy: bool = True) -> Array:
    """A contiguous array. Complex numbers become pairs of floats, as in a dynamo export."""
    convert = np.array if copy else np.asarray
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.dtype == torch.bfloat16:
        return convert(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16), order="C")
    return convert(tensor.numpy(), order="C")


def to_tensor(array: Array, like: torch.Tensor, *, copy: bool = True) -> torch.Tensor:
    """`like` gives the device, and says whether pairs of floats stand for complex numbers."""
    if array.dtype.name == "bfloat16":
        tensor = torch.from_numpy(np.array(array).view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(np.array(array, order="C") if copy else array)
    if like.is_complex() and tensor.is_floating_point() and tensor.shape[-1:] == (2,):
        tensor = torch.view_as_complex(tensor)
    return tensor.to(like.device)


def check_tensor(tensor: torch.Tensor, what: str) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise mistake(
            f"{what} is a sparse, nested, quantized or meta tensor. A graph takes and returns "
            "plain dense tensors: convert it, for example with to_dense() or dequantize()"
        )
    if "float8" in str(tensor.dtype):
        raise mistake(f"{what} has the dtype {tensor.dtype}: cast it to a wider float")


def output_leaves(outputs: Any) -> dict[str, tuple[Path, Any]]:
    """The leaves that hold numbers, under the model's own names."""
    found = []
    for path, leaf in leaves(outputs):
        if isinstance(leaf, (torch.Tensor, np.ndarray, np.generic, *SCALARS, *_SYMBOLIC)):
            found.append((path, leaf))
        elif leaf is not None and not isinstance(leaf, str):
            raise mistake(
                f"output '{name_of(path)}' is a {type(leaf).__name__}, which cannot be a graph's "
                "output. Return tensors, in tuples, lists, dicts or dataclasses if you like"
            )
    names = unique_names(name_of(path, "present") for path, _ in found)
    return dict(zip(names, found, strict=True))


def output_arrays(outputs: Any, *, copy: bool = True) -> dict[str, Array]:
    arrays = {}
    for name, (_, leaf) in output_leaves(outputs).items():
        if isinstance(leaf, torch.Tensor):
            check_tensor(leaf, f"output '{name}'")
            arrays[name] = to_array(leaf, copy=copy)
        elif np.iscomplexobj(leaf):
            arrays[name] = np.stack([leaf.real, leaf.imag], -1)
        else:
            arrays[name] = np.array(leaf, np.float32 if type(leaf) is float else None)
    return arrays


def postprocessed_arrays(result: Any) -> dict[str, Array]:
    """As `output_arrays`, but text counts too, and a list of plain values is one output."""

    def gathered(value: Any) -> Any:
        is_plain = isinstance(value, list) and all(
            isinstance(x, (str, *SCALARS)) for _, x in leaves(value)
        )
        if is_plain or isinstance(value, str):
            with contextlib.suppress(ValueError):  # rows of different lengths
                array = np.array(value)
                # Python's floats are float64, but those that come from a model rarely were.
                return array.astype(np.float32) if array.dtype == float else array
        branch = split(value)
        return {key: gathered(child) for key, child in branch.children.items()} if branch else value

    return output_arrays(gathered(result))


def restructure(arrays: dict[str, Array], template: Any) -> Any:
    """A backend's outputs in the structure of eager torch's. What it lacks becomes None."""
    names = {path: name for name, (path, _) in output_leaves(template).items()}

    def fill(path: Path, leaf: Any) -> Any:
        if path not in names:
            return leaf
        array = arrays.get(names[path])
        if array is None:
            return None
        if isinstance(leaf, torch.Tensor):
            return to_tensor(array, leaf)
        return array.item() if isinstance(leaf, SCALARS) and array.size == 1 else array

    return map_leaves(fill, template)

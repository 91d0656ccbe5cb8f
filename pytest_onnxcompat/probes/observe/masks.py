"""Telling from its use whether an input of all ones or all zeros is a mask, or a dummy for data."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...model.arguments.call import Tensors
from ...model.eager.hooks import Kwargs
from .observation import Use
from .recorder import Taint

_TESTS = frozenset({"eq", "ne", "gt", "ge", "lt", "le", "logical_not", "logical_and"})
_SOFTMAXES = frozenset({"softmax", "safe_softmax", "log_softmax"})
# What models do to a mask on its way to being used. Anything else is done to data.
_PREPARATIONS = frozenset(
    {"add", "baddbmm", "bmm", "cat", "clamp", "clamp_min", "clone", "constant_pad_nd", "copy"}
    | {"cumsum", "div", "flip", "index", "masked_fill", "max", "maximum", "min", "mul", "neg"}
    | {"repeat", "rsub", "sub", "sum", "to_copy", "tril", "triu", "unsafe_view", "where"}
    | {
        "all",
        "any",
        "argmax",
        "bitwise_not",
        "bitwise_and",
        "local_scalar_dense",
        "upsample_nearest2d",
    }
)


class MaskUses:
    def __init__(self, inputs: Tensors, uses: dict[str, set[Use]]) -> None:
        self._blank = {name for name, tensor in inputs.items() if _is_blank(tensor)}
        self._uses = uses
        self._added: set[str] = set()  # by the last sum, which a softmax may be about to take

    def note(
        self, name: str, operands: Sequence[torch.Tensor], taints: Sequence[Taint], kwargs: Kwargs
    ) -> None:
        if not self._blank:
            return
        for added in self._added if name in _SOFTMAXES else ():
            self._uses.setdefault(added, set()).add(Use.SWITCH)
        if name not in ("add", "maximum", "to_copy", "mul", "div"):
            self._added = set()
        for tensor, taint in zip(operands, taints, strict=True):
            # Once it is mixed with anything else, it is the other values that are worked on.
            if taint.has_weights or len(taint.inputs) != 1 or not taint.inputs <= self._blank:
                continue
            uses = self._uses.setdefault(min(taint.inputs), set())
            data = [t for t, its in zip(operands, taints, strict=True) if its.inputs - taint.inputs]
            is_made_bool = name == "to_copy" and kwargs.get("dtype") == torch.bool
            if name in _TESTS or is_made_bool or tensor is kwargs.get("attn_mask"):
                uses.add(Use.SWITCH)
            elif name not in _PREPARATIONS or any(t.has_weights and not t.inputs for t in taints):
                uses.update([Use.DATA] if tensor.is_floating_point() else ())
            elif name in ("mul", "bmm") and not all(map(_is_blank, data)):
                uses.add(Use.FACTOR)
            elif name in ("add", "baddbmm") and data:
                self._added |= taint.inputs


def _is_blank(tensor: torch.Tensor) -> bool:
    first = tensor[(0,) * tensor.dim()] if tensor.numel() and not tensor.is_complex() else None
    return first is not None and float(first) in (0, 1) and bool((tensor == first).all())

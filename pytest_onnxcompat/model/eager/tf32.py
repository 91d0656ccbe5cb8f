"""Turning TF32 off, which would make the reference a thousand times coarser than what it judges.

torch has old switches for it and new ones. Reading an old one raises unless the new ones agree,
and models do read them, as in `torch.backends.cudnn.flags(...)`. So both kinds are set.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    backends: Any = torch.backends
    cudnn, products = backends.cudnn, (backends.cuda.matmul, backends.mkldnn.matmul)
    switches = (cudnn, cudnn.conv, cudnn.rnn, *products)  # the first is the parent of CUDA's
    before = [switch.fp32_precision for switch in switches]
    with warnings.catch_warnings(action="ignore"):  # torch 2.9 calls the old ones deprecated
        for switch in switches:
            switch.fp32_precision = "ieee"
        old_products, old_cudnn = torch.get_float32_matmul_precision(), _old_switch_is_on(cudnn)
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False
    try:
        yield
    finally:
        with warnings.catch_warnings(action="ignore"):
            torch.set_float32_matmul_precision(old_products)
            cudnn.allow_tf32 = old_cudnn
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = "none"  # one that followed its parent goes on doing so
            if switch.fp32_precision != precision:
                switch.fp32_precision = precision


def _old_switch_is_on(cudnn: Any) -> bool:
    """For when the new switches are off: reading the old one then raises only if it is on."""
    try:
        return bool(cudnn.allow_tf32)
    except RuntimeError:
        return True

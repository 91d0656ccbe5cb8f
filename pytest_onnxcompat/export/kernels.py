"""Keeping an export from depending on those that the process has made before."""

from __future__ import annotations

import torch


def forget_recurrent_kernels() -> None:
    """The exporter swaps in kernels that allow a dynamic length, but torch caches the last used.

    So only the first LSTM or GRU of a process would get them, as in a user's own export script.
    """
    for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        getattr(operator, "_dispatch_cache", {}).clear()

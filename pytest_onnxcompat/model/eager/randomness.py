"""The global random generators of Python, NumPy and torch."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch

from ...core.seeds import seeded_without_torch


def generator_states() -> list[object]:
    """The states of the generators, which change with every draw. Does not start CUDA."""
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    of_torch = [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_gpus)]
    of_numpy: Any = np.random.get_state()
    return [random.getstate(), of_numpy[1].tobytes(), of_numpy[2:], *of_torch]


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python, NumPy and torch, and put their generators back afterwards."""
    state = torch.get_rng_state()
    cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
    torch.default_generator.manual_seed(seed)
    if _has_gpu():
        torch.cuda.manual_seed_all(seed)  # does not start CUDA
    try:
        with seeded_without_torch(seed):
            yield
    finally:
        torch.set_rng_state(state)
        if cuda_states is not None:
            torch.cuda.set_rng_state_all(cuda_states)
        elif _has_gpu():
            # A seed for CUDA waits until it starts, and ours has taken the place of the caller's.
            torch.cuda.manual_seed_all(torch.initial_seed())


@cache
def _has_gpu() -> bool:
    """Seeding CUDA before it has started formats a traceback, which can outlast a model's call."""
    return torch.cuda.device_count() > 0

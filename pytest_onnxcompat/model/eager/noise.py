"""Pinning the noise of an eager run, as `graph/noise.py` pins that of a graph."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...core.attribution import own_code
from ...graph.noise import Noise, table
from .hooks import Args, Kwargs

# Those that both exporters write with a known random operator. Any other keeps its own numbers.
_NOISES = {
    **dict.fromkeys(["randn", "randn_like", "normal"], Noise.NORMAL),
    **dict.fromkeys(["rand", "rand_like", "uniform", "bernoulli", "native_dropout"], Noise.UNIFORM),
    "multinomial": Noise.GUMBEL,
}


class PinnedNoise(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, *, is_quiet: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_quiet = is_quiet
        self.drawn: set[Noise] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        return self._pinned(func(*args, **(kwargs or {})), func, args, kwargs or {})

    @own_code()
    def _pinned(self, result: Any, func: Any, args: Args, kwargs: Kwargs) -> Any:
        name = func.__name__.partition(".")[0]
        if (kind := _NOISES.get(name.rstrip("_"))) is None:
            return result
        names = (argument.name for argument in func._schema.arguments)
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        like = args[0] if name in ("multinomial", "native_dropout") else result
        if given.get("generator") or given.get("train") is False or like.is_meta:
            return result
        self.drawn.add(kind)
        numbers = torch.tensor(table(kind, self._is_quiet), device=like.device)
        noise = numbers[torch.arange(like.numel(), device=like.device) % len(numbers)]
        noise = noise.view(like.shape)
        if name == "native_dropout":
            kept = noise < 1 - given["p"]
            return like * kept / (1 - given["p"]), kept
        return result.copy_(_values(name, noise, given))


def _values(name: str, noise: torch.Tensor, given: dict[str, Any]) -> Any:
    if name == "multinomial":
        count = 1 if given.get("replacement") else given["num_samples"]
        return (given["self"].log() + noise).topk(count).indices
    if name.startswith("bernoulli"):
        return noise < given.get("p", 0.5 if name == "bernoulli_" else given["self"])
    if name.startswith("uniform"):
        return given.get("from", 0) + noise * (given.get("to", 1) - given.get("from", 0))
    return given.get("mean", 0) + noise.double() * given.get("std", 1)

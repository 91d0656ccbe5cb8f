"""The check that an installation passes once before any of its exports is reused.

Reuse captures a model and translates it in two separate steps, which torch does not promise to be
the same as one call of `torch.onnx.export`. So both ways are tried on a small model.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import Dim

from ...cache.disk import EngineCache, engine_key
from ...releases.folders import users_cache
from . import NotReusable
from .capture import capture
from .patches import noting_own_changes
from .toolchain import installation


class _Sample(nn.Module):
    """Has what an exporter could learn from a model or its call, and not from its program."""

    def __init__(self) -> None:
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(2, 2))
        self.tied = self.inner[0].weight

    def forward(self, x: torch.Tensor, *, pair: dict[str, torch.Tensor]) -> dict[str, Any]:
        y = self.inner(x) * (2 if torch.onnx.is_in_onnx_export() else 3)
        return {"y": y @ self.tied, "both": torch.cat([pair["a"], pair["b"]])}


def check_installation(results: EngineCache) -> None:
    """A pass is kept for all of the user's projects, and in `results`, which CI may restore."""
    key = engine_key("", "export self-check", installation())
    places = [results, *_of_the_user()]
    lacking = [place for place in places if place.get(key) is None]
    if lacking == places and not _are_both_ways_alike():
        raise NotReusable(
            f"with torch {torch.__version__}, capturing and translating apart does not give "
            "the graph of torch.onnx.export. A later pytest-onnxcompat may mend that"
        )
    for place in lacking:
        place.put(key, b"passed")


def _of_the_user() -> Iterator[EngineCache]:
    """Nobody asked for this folder, so no home is made for it, and nothing is said if it fails."""
    with contextlib.suppress(RuntimeError, OSError):  # the user has no home, or may not read it
        if users_cache().parents[1].is_dir():
            yield EngineCache(users_cache() / "self-checks", warn=lambda _: None)


@cache
def _are_both_ways_alike() -> bool:
    # The axes are declared in each of the three ways, and one has the size 1, which torch may fix.
    pair = {"a": {0: Dim("length", max=9)}, "b": {0: Dim.AUTO}}
    options: dict[str, Any] = {
        "kwargs": {"pair": {"a": torch.ones(3), "b": torch.ones(4)}},
        "dynamic_shapes": {"x": {0: "batch"}, "pair": pair},
        "output_names": ["first"],
        "dynamo": True,
        "verbose": False,
    }
    with torch.random.fork_rng(devices=[]):
        model, args = _Sample().eval(), (torch.ones(1, 2),)
    program = capture(model, args, options)
    with tempfile.TemporaryDirectory(prefix="onnxcompat-") as folder, noting_own_changes():
        path = Path(folder, "model.onnx")
        torch.onnx.export(program, (), path, **options)
        apart = path.read_bytes()
        torch.onnx.export(model, args, path, **options)
        return path.read_bytes() == apart

"""Modules whose weights keep their faults out of the outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from ..core.text import some_of
from ..model.eager.runs import Eager
from ..model.weights import TINY
from .observe.negligible import is_within
from .observe.observation import Observation


def unchecked_modules(eager: Eager, seen: Sequence[Observation], remedy: str) -> Iterator[str]:
    modules = dict(eager.root.named_modules())
    visible = {name for run in seen for name in run.visible}
    drowned = {name for run in seen for name in run.drowned} - visible
    called = {name for run in seen for name in run.called}
    fresh = [name for name in modules if name in called - drowned and _is_fresh_norm(modules[name])]
    # A parent stands for its children, unless anything in it is visible.
    shown = {ancestor for name in visible for ancestor in _lineage(name)}
    hidden = dict.fromkeys(
        next((a for a in _lineage(name) if a not in shown), name)
        for name in modules
        if name in drowned
    )
    weights = dict(eager.root.named_parameters())
    idle = [name for name in weights if name in drowned]
    # Without weights among them, it is these inputs that made them vanish.
    if any(next(modules[name].parameters(), None) is not None for name in hidden):
        names = "the model" if "" in hidden else f"module {some_of(hidden)}"
        yield (
            f"{names} could be wrong unseen: weights that are zero or tiny keep the result out "
            f"of the outputs. {remedy}"
        )
    elif any(is_within(weights[name].detach(), TINY) for name in idle):
        yield (
            f"the use of parameter {some_of(idle)} could be wrong unseen: weights that are zero "
            f"or tiny keep it out of the outputs. {remedy}"
        )
    if fresh:
        yield (
            f"batch norm {some_of(name or 'the model itself' for name in fresh)} could be lost "
            f"unseen: with the statistics that it was made with, it changes nothing. {remedy}"
        )


def _lineage(name: str) -> list[str]:
    """From the model itself down."""
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


def _is_fresh_norm(module: nn.Module) -> bool:
    mean, variance = (getattr(module, name, None) for name in ("running_mean", "running_var"))
    if not isinstance(mean, torch.Tensor) or not isinstance(variance, torch.Tensor):
        return False
    return not mean.any() and bool((variance == 1).all())

"""Modules whose faults could not show in the outputs, such as a block scaled by 1e-6."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from ...core.text import some_of
from ...model.weights import TINY
from ..domains.kinds import Floats
from ..observe.negligible import is_within
from ..search import Search, Trial


def settle_modules(search: Search, root: nn.Module) -> None:
    hidden = list(_hidden(search, root))
    for goal, problem in hidden:
        search.goals.miss(goal, f"{goal} {problem}")
    if search.weights and not hidden:
        search.goals.meet("each module has a visible effect on the outputs")


def _hidden(search: Search, root: nn.Module) -> Iterator[tuple[str, str]]:
    remedy = "Use trained weights" + (", or redraw_weights=True" if search.exporter else "")
    modules = dict(root.named_modules())
    seen = [trial.seen for trial in search.trials if _has_usual_magnitude(search, trial)]
    visible = {name for run in seen for name in run.visible}
    negligible = {name for run in seen for name in run.negligible} - visible
    called = {name for run in seen for name in run.called} - negligible
    untrained = [name for name in modules if name in called and _is_untrained_norm(modules[name])]
    # Name the outermost module in which nothing is visible, and not each of its children.
    shown = {ancestor for name in visible for ancestor in _ancestors(name)}
    hidden = dict.fromkeys(
        next((a for a in _ancestors(name) if a not in shown), name)
        for name in modules
        if name in negligible
    )
    weights = dict(root.named_parameters())
    parameters = [name for name in weights if name in negligible]
    # If none of these modules has weights, the inputs made them negligible, not the training.
    if any(next(modules[name].parameters(), None) is not None for name in hidden):
        names = "the model" if "" in hidden else f"module {some_of(hidden)}"
        yield (
            names,
            "could be wrong unseen: weights that are zero or tiny keep the result out of the "
            f"outputs, so a fault there would not show. {remedy}",
        )
    elif any(is_within(weights[name].detach(), TINY) for name in parameters):
        yield (
            f"the use of parameter {some_of(parameters)}",
            "could be wrong unseen: weights that are zero or tiny keep it out of the outputs, so "
            f"a fault there would not show. {remedy}",
        )
    if untrained:
        yield (
            f"batch norm {some_of(name or 'the model itself' for name in untrained)}",
            "could be lost unseen: it still has its initial statistics (mean 0, variance 1), so "
            f"the outputs would match even if the export dropped it. {remedy}",
        )


def _has_usual_magnitude(search: Search, trial: Trial) -> bool:
    """False for probes such as `zeros`, on which a hidden module would look visible.

    In `x + 1e-6 * block(x)`, the block is most of the sum when x is nearly zero. But the block has
    next to nothing to work on then, so its faults would still not show.
    """
    return trial.case.origin is None or all(
        (abs(trial.tensors[name]) > domain.magnitude / 10).any()
        for name, domain in search.domains.items()
        if isinstance(domain, Floats) and any(domain.span)
    )


def _ancestors(name: str) -> list[str]:
    """For "a.b", these are "" (the model), "a" and "a.b"."""
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


def _is_untrained_norm(module: nn.Module) -> bool:
    mean, variance = (getattr(module, name, None) for name in ("running_mean", "running_var"))
    if not isinstance(mean, torch.Tensor) or not isinstance(variance, torch.Tensor):
        return False
    return not mean.any() and bool((variance == 1).all())

"""`redraw_weights=`: random weights like a trained model's, for the duration of one check."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..core.attribution import own_code
from ..core.result import mistake
from ..core.seeds import derive_seed
from .arguments.call import Call
from .eager.limits import Cost, TooCostly
from .eager.randomness import seeded
from .eager.runs import Eager
from .request import Request

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)
TINY = 1e-2  # a larger constant, such as a temperature, is deliberate and is not redrawn


@contextlib.contextmanager
def redrawn_weights(request: Request, seed: int) -> Iterator[None]:
    """Swap in new weights. The model's own tensors stay untouched, and are always put back."""
    __tracebackhide__ = True
    if request.exporter is None:
        raise mistake("redraw_weights cannot go with onnx_model=, whose weights are in its file")
    call = Call(request.model, request.args, request.kwargs)
    original = Eager(request.model, call, seed)
    root, limit = original.root, original.limit_for(call.tensors)
    del original  # it holds a copy of every weight
    originals = [(tensor, tensor.data) for tensor in (*root.parameters(), *root.buffers())]
    try:
        for tensor, data in originals:
            tensor.data = data.clone()
        with seeded(derive_seed(seed, "weights")), torch.no_grad():
            for module in root.modules():
                _redraw(module)
        try:
            _normalise_gains(Eager(request.model, call, seed), limit)
        except TooCostly as error:
            raise mistake(
                f"with redrawn weights, eager torch was stopped on the example, as {error}. "
                "Leave redraw_weights out for this model"
            ) from None
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data


def _redraw(module: nn.Module) -> None:
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    for name, tensor in own:
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        values, is_learned = tensor.data, isinstance(tensor, nn.Parameter)
        is_matrix = sum(size > 1 for size in values.shape) > 1
        if name == "running_var":
            values.uniform_(0.7, 1.4)
        elif name == "running_mean" or (name == "bias" and (is_learned or not values.any())):
            values.normal_(std=0.2)
        elif not is_learned:
            continue
        elif isinstance(module, _LAYERS) or (is_matrix and values.abs().max() < TINY):
            values.normal_(std=math.sqrt(len(values) / values.numel()))
        elif (values == 1).all():
            values.uniform_(0.8, 1.2)
        elif values.abs().max() < TINY:
            values.uniform_(0.3, 0.8)


def _normalise_gains(eager: Eager, limit: Cost) -> None:
    """Scale each layer's output to about 1. Otherwise a deep network's signal dies or explodes."""
    gains: dict[nn.Module, float] = {}

    @own_code()
    def normalised(layer: nn.Module, _: Any, output: Any) -> Any:
        if not isinstance(output, torch.Tensor):
            return None
        size = float(output.double().square().mean().sqrt())
        return output * gains.setdefault(layer, 1 / size if 0 < size < math.inf else 1)

    with contextlib.ExitStack() as hooks:
        for module in eager.root.modules():
            if isinstance(module, _LAYERS):
                hooks.enter_context(module.register_forward_hook(normalised))
        try:
            with eager.prepared(), warnings.catch_warnings(action="ignore"):
                eager.call_bounded(eager.call.copies(eager.call.tensors), limit=limit)
        except TooCostly:
            raise
        except Exception:
            return  # the example's own run will show the error
    for module, gain in gains.items():
        for name, parameter in module.named_parameters(recurse=False):
            if name in ("weight", "bias"):
                parameter.data.mul_(gain)

"""The outputs of a transformers decoder that belong to padding on the left, and are not compared.

Such a token attends to nothing, so any result is right for it. This finds the elements from the
mask that transformers is given, and so serves every case at no cost. For automatic probes of any
other model, `probes/eager/admission.py` finds them by experiment.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import numpy as np

from ..core.attribution import own_code
from ..core.recording import Array, Arrays
from .arguments.caches import is_by_token
from .eager.runs import Eager, tolerating_failure

LEFT_OUT = (
    "the outputs for the padding on the left were not compared: such a position attends to no "
    "token, so any result is right for it"
)
_BY_TOKEN = ("logits", "last_hidden_state")


def attention_mask_of(eager: Eager) -> str | None:
    """The input that the model hands to transformers as its mask, whatever it is called here."""
    tensors, found = eager.call.copies(eager.call.tensors), list[str]()

    @own_code()
    def note(module: object, args: object, kwargs: Mapping[str, object]) -> None:
        found.extend(name for name in tensors if tensors[name] is kwargs.get("attention_mask"))

    with tolerating_failure(), eager.bounded_calls(), contextlib.ExitStack() as hooks:
        for module in eager.root.modules():
            if type(module).__module__.startswith("transformers."):
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        eager.call_again(tensors)
    return next(iter(found), None)


def has_cache(outputs: Arrays) -> bool:
    return any(name.startswith("present.") for name in outputs)


def left_padding(mask: Array | None, outputs: Arrays, *, is_decoder: bool) -> Arrays:
    """A mask for each output. A model that returns a cache of only its own tokens is a decoder."""
    cached = [name for name in outputs if name.startswith("present.")]
    if mask is None or mask.ndim != 2 or not (is_decoder or cached):
        return {}
    is_padding = np.cumsum(mask != 0, 1) == 0
    if not is_padding.any() or any(".decoder." in name for name in cached):
        return {}
    found = {}
    for name, output in outputs.items():
        if name in _BY_TOKEN and output.ndim == 3 and output.shape[1] <= mask.shape[1]:
            found[name] = is_padding[:, mask.shape[1] - output.shape[1] :, None]
        elif name in cached and is_by_token(name) and output.ndim == 4:
            # A sliding cache has the last tokens, and a static one has room after them.
            room = np.pad(is_padding, [(0, 0), (0, max(0, output.shape[2] - mask.shape[1]))])
            found[name] = room[:, None, room.shape[1] - output.shape[2] :, None]
    return {name: where for name, where in found.items() if len(where) == len(outputs[name])}

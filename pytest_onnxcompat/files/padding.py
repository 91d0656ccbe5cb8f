"""The elements of a file's outputs that belong to padding, which no caller reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ..core.recording import Arrays, Case, Graph
from ..core.text import some_of
from .roles import Roles

LEFT_OUT = "the outputs for positions that {} hides as padding were not compared"
_IN_DOUBT = (
    "{} was taken to hide padding, whose outputs were not compared. If those count, give an input "
    "in probes= whose mask has a 0 between two 1s"
)


def masks_in(example: Arrays, roles: Roles) -> list[str]:
    """Those with a row for each text, in which 1 is a token. A row of all ones shows that."""
    return [
        name
        for name, mask in example.items()
        if roles.is_mask(name) and mask.ndim == 2 and mask.size
        if np.isin(mask, (0, 1)).all() and (mask.all(1).any() or "attention_mask" in name)
    ]


def padding_in(
    case: Case, example: Arrays, graph: Graph, roles: Roles, *, only_left: bool
) -> Arrays:
    """A mask for each output that has a row for each token.

    Under causal attention, padding on the left attends to nothing, so any result is right for it.
    Other padding has a right result, but a low precision need not keep it.
    """
    masks, found = masks_in(example, roles), {}
    if len(masks) != 1:  # with several, nothing says which one an output's tokens go by
        return {}
    mask, declared = case.inputs[masks[0]], graph.input(masks[0])
    is_padding = np.cumsum(mask != 0, 1) == 0
    if not only_left:
        is_trailing = np.cumsum(mask[:, ::-1] != 0, 1)[:, ::-1] == 0
        is_padding = mask == 0 if _is_for_padding(masks[0]) else is_padding | is_trailing
    length = declared.shape[1] if declared and declared.shape else None
    # A step of a decoder has outputs for only the last of the tokens.
    lengths = {x.shape[1] for x in case.inputs.values() if x.ndim == 2 and len(x) == len(mask)}
    for info in graph.outputs if is_padding.any() else ():
        output = case.outputs.get(info.name)
        if output is None or output.ndim not in (3, 4) or len(output) != len(mask):
            continue
        stated = info.shape[-2] if info.shape and len(info.shape) == output.ndim else None
        is_by_token = stated == length if isinstance(stated, int) else True
        if is_by_token and (tokens := output.shape[-2]) in lengths and tokens <= mask.shape[1]:
            shape = (len(mask), *[1] * (output.ndim - 3), tokens, 1)
            found[info.name] = is_padding[:, mask.shape[1] - tokens :].reshape(shape)
    return found


def doubts_about(masks: Sequence[str], cases: Sequence[Case]) -> Iterator[str]:
    """A mask of another name may mark what the model is to fill in. Only a hole in it tells."""
    for name in (name for name in masks if not _is_for_padding(name)):
        rises = (np.diff((case.inputs[name] != 0).astype(int), prepend=0) > 0 for case in cases)
        if not any((each.sum(1) > 1).any() for each in rises):
            yield _IN_DOUBT.format(some_of([name]))


def _is_for_padding(mask: str) -> bool:
    return any(word in mask.lower() for word in ("attention", "attn", "pad"))

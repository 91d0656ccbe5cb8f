"""Prompts derived from the user's: a padded batch of another size, and a very long prompt."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch


def padded(
    inputs: Mapping[str, Any], rows: int | None, *, on_left: bool | None, keeps_length: bool
) -> dict[str, Any]:
    """A batch of another length, with one more row by default. The last row is half padding.

    If `on_left` is None, nothing is padded.
    """
    count, width = _sizes(inputs)
    other = width - 1 if width > 4 else width + 3
    new = resized(inputs, rows or count + 1, width if keeps_length else other)
    if on_left is not None and "input_ids" in new:
        mask = new["attention_mask"] = torch.ones_like(new["input_ids"])
        mask[-1, : mask.shape[1] // 2] = 0
        new["attention_mask"] = mask if on_left else mask.flip(1)
    return new


def resized(inputs: Mapping[str, Any], rows: int, length: int) -> dict[str, Any]:
    """Repeat the user's tokens to fill this size. Added rows of floats are rotated, to differ."""
    count, new = _sizes(inputs)[0], dict(inputs)
    for name, value in inputs.items():
        if torch.is_tensor(value) and value.dim() > 1 and len(value) == count:
            is_shifted = value.is_floating_point()
            new[name] = torch.stack(
                [value[row % count].roll(row // count * is_shifted, -1) for row in range(rows)]
            )
        elif isinstance(value, list) and len(value) == count:  # such as Whisper's languages
            new[name] = [value[row % count] for row in range(rows)]
    if (ids := inputs.get("input_ids")) is not None:
        mask = inputs.get("attention_mask", torch.ones_like(ids))
        tokens = ids[mask.bool()]
        new["input_ids"] = tokens[torch.arange(rows * length).view(rows, length) % len(tokens)]
        new["attention_mask"] = mask.new_ones(rows, length)
        new.pop("position_ids", None)
    return new


def _sizes(inputs: Mapping[str, Any]) -> tuple[int, int]:
    first = inputs.get("input_ids", next(filter(torch.is_tensor, inputs.values())))
    return len(first), first.shape[-1]

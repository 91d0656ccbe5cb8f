"""Finding out whether transformers' plain attention would mend a failed export."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..core.result import Cause, StageError
from ..model.eager.runs import Eager

_HINT = 'load the model with attn_implementation="eager": with that, it was exported'


def with_attention_hint(error: StageError, eager: Eager, export: Callable[[], Any]) -> StageError:
    """The export is tried again, so that the advice is known to work."""
    configs = {id(c): c for m in eager.root.modules() if (c := getattr(m, "config", None))}
    # transformers has a public way to set this, but not on an inner module, and none to read it.
    others = [
        (config, kind)
        for config in configs.values()
        if (kind := getattr(config, "_attn_implementation", None)) not in (None, "eager")
    ]
    if not others or error.faults[0].cause is not Cause.ERROR or error.faults[0].party:
        return error
    try:
        for config, _ in others:
            config._attn_implementation = "eager"
        with contextlib.suppress(StageError):
            export()
            return StageError(*(replace(fault, hint=_HINT) for fault in error.faults))
    finally:
        for config, kind in others:
            config._attn_implementation = kind
    return error

"""The sentences for what a run found. The stages decide on typed facts, and never read these."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.result import Fault, OnlyRounding, OutputResult
from ..core.text import plural

ONLY_BY_DRIFT = "only by drift"  # markers in users' suites match these words


def rounding_note(found: Sequence[OnlyRounding]) -> str:
    first, more = found[0], f" (and {len(found) - 1} more like it)" if found[1:] else ""
    return (
        f"on {first.probe}, '{first.output}' is over the default tolerance by rounding alone: "
        f"against float64, the backend is off by {first.backend_error:.1g} "
        f"and eager torch by {first.eager_error:.1g}{more}"
    )


def with_repeats(fault: Fault) -> Fault:
    line = f"and on {plural(fault.repeats, 'later call')}"
    return fault.with_line(line) if fault.repeats else fault


def wrong_by_itself(fault: Fault) -> Fault:
    return fault.with_line("this step is wrong by itself, even from eager torch's state")


def wrong_by_drift(fault: Fault, alone: Sequence[OutputResult]) -> Fault:
    """`alone` are the step's results when it starts from eager torch's state."""
    why = f"{ONLY_BY_DRIFT}: from eager torch's state, this step is right"
    worst = max(alone, key=lambda result: result.max_scaled_error or 0, default=None)
    if worst and worst.max_scaled_error:
        why += f", with an error of {worst.max_scaled_error:.1g} in '{worst.name}'"
    hint = (
        "look for a small, one-sided error in how the state is updated, or a narrower type for it"
    )
    return fault.with_line(why, is_drift=True, hint=hint)

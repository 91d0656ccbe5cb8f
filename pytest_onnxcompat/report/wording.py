"""The sentences for what a run found. The stages decide on the facts, and never read these."""

from __future__ import annotations

from ..core.result import OnlyRounding


def rounding_note(found: OnlyRounding) -> str:
    return (
        f"on {found.probe}, '{found.output}' is over the default tolerance by rounding alone: "
        f"against float64, the backend is off by {found.backend_error:.1g} "
        f"and eager torch by {found.eager_error:.1g}"
    )

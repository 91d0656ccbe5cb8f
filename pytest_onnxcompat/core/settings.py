"""A run's options."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


# Not a dataclass, which is slower to define: every pytest run imports this module.
class Settings(NamedTuple):
    backends: tuple[str, ...] = ("ort",)
    required: tuple[str, ...] = ()
    environments: Path | None = None  # for pinned releases, if not in the user's cache folder
    exporters: tuple[str, ...] = ()
    opsets: tuple[int, ...] = ()
    transforms: tuple[str, ...] = ()
    seed: int = 0
    timeout: float = 300
    export_timeout: float = 900
    reports: tuple[Path, ...] = ()
    baseline: Path | None = None
    updates_baseline: bool = False
    diagnose_seconds: float | None = None  # for each failed cell; None is `auto`
    artifacts: Path = Path("onnx-artifacts")
    wants_artifacts: bool = False  # even where there is no diagnosis
    is_strict: bool = False
    measures_latency: bool = False
    record: Path | None = None
    save: Path | None = None
    effort: float = 1  # multiplies the work that the search for probes may spend
    # How advice begins the name of an option. The function `check` has none of its own.
    dashes: str = "pytest's --onnx-"


def diagnose_seconds(flag: str, text: str) -> float | None:
    if text in ("auto", "off"):
        return None if text == "auto" else 0
    if not text.replace(".", "", 1).isdecimal():
        raise ValueError(f"{flag} takes auto, off or a number of seconds, not {text!r}")
    return float(text)


def positive_seconds(flag: str, seconds: float) -> float:
    if not 0 < seconds < float("inf"):
        raise ValueError(f"{flag} must be a positive number, not {seconds:g}")
    return seconds

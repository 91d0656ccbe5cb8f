"""Diagnosing a model that samples."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ..core.result import Stage
from ..execute.sampling import NOISE, pinned_recording
from .failed_check import FailedCheck

PINNED = "the diagnosis and model.onnx are of a copy of the graph with pinned noise"


def with_noise_pinned(failed: FailedCheck, folder: Path) -> FailedCheck | None:
    """The check of the copy whose noise is pinned. None unless the fault showed on that copy."""
    comparer, fault = failed.comparer, failed.fault
    sampling = comparer and comparer.recording.sampling
    if not (comparer and sampling and sampling.can_pin and fault.stage is Stage.COMPARE):
        return None
    if fault.output not in sampling.draws or blame_for_draws(failed):
        return None
    try:
        recording = pinned_recording(comparer.recording, folder / "pinned")
        if source := recording.untransformed:
            source = pinned_recording(source, folder / "source")
    except OSError:  # a diagnosis must not fail the run
        return None
    recording = replace(recording, untransformed=source)
    comparer = replace(comparer, recording=recording)
    # Without `shared`, since what other backends remember there is about files that are gone.
    prepared = replace(failed.prepared, comparer=comparer, graph=recording.graph, shared=None)
    return replace(failed, prepared=prepared)


def blame_for_draws(failed: FailedCheck) -> tuple[str, str] | None:
    """The party and the evidence, for a fault in the graph's own draws. No node can show that."""
    if not (sampling := failed.comparer and failed.recording.sampling):
        return None
    if failed.fault.output in sampling.frozen:
        return "exporter", "no operator that draws random numbers leads to this output"
    if failed.fault.about != NOISE:
        return None
    if sampling.can_pin:
        return "unknown", "the runtime draws wrongly, or the graph uses one draw for several"
    return "unknown", "the noise cannot be pinned, so no two runs can be compared"

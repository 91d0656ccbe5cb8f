"""The search for the fewest nodes that, kept in float32, let a check in reduced precision pass."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from ...core.result import LayerError, Symptom
from ...core.text import plural
from ...graph.nodes import unwrapped
from ..runner import OutOfTime
from .change import Change, Cost, Step, Trial
from .trials import Trials


def keeping(nodes: Sequence[str]) -> Change:
    what = f"keep {plural(len(nodes), 'node') if nodes else 'nodes'} in float32"
    step = Step(what, None, Cost.NOTHING, "nodes_in_float32")
    return Change((step,), keep=[*dict.fromkeys(map(unwrapped, nodes))])


def find_nodes_to_keep(trials: Trials, layers: Sequence[LayerError]) -> Trial | None:
    """Keep ever more of the worst nodes until that mends it, then let go of what it can."""
    best: Trial | None = None

    def mends(nodes: Sequence[str]) -> bool:
        nonlocal best
        trial = trials.run(keeping(nodes))
        # A graph that is float32 throughout is not what the test ships, and only a place to start.
        if trial.works and any(part.graph.precision for part in trial.parts):
            best = trial
        trials.clear_out(but=best)
        return trial.works

    with trials.time_for_a_change():
        needed = _overflowing(trials) if trials.failed.fault.symptom is Symptom.OVERFLOW else []
        if needed and mends(needed):
            return best
        # A node with no error of its own may matter too: a runtime can round less where it fuses.
        ranked = sorted(layers, key=lambda layer: -layer.error)
        optional, count = [layer.node for layer in ranked if layer.node not in needed], 0
        is_mended = False
        while count < len(optional) and not is_mended:
            count = min(max(2 * count, 1), len(optional))
            is_mended = mends([*needed, *optional[:count]])
    optional, size = optional[:count], count // 2
    with contextlib.suppress(OutOfTime):  # the best set so far does mend it
        while is_mended and size and (best or size >= count // 4):
            for part in [optional[i : i + size] for i in range(0, len(optional), size)][::-1]:
                fewer = [node for node in optional if node not in part]
                if fewer and mends([*needed, *fewer]):
                    optional = fewer
            size //= 2
    return best


def _overflowing(trials: Trials) -> list[str]:
    """A node that is kept may pass on a value that the next one cannot hold either."""
    kept: list[str] = []
    while True:
        trials.runner.step("following the overflow")
        more = [node for node in trials.prepared(keeping(kept))[1] if node not in kept]
        trials.clear_out(but=None)
        if not more:
            return kept
        kept += dict.fromkeys(more)

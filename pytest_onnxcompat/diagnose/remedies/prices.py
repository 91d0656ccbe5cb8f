"""What a remedy gives up: by its nature, and as the check with it shows."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.text import plural
from ...graph.model import read_model
from ..runner import OutOfTime
from .change import Cost, Trial
from .trials import Trials


def price_of(trial: Trial, trials: Trials) -> tuple[str | None, Cost]:
    """In words, and as a rank."""
    losses = [(step.price, step.cost) for step in trial.change.steps]
    losses += [*_measured(trial, trials.original), *_new_stars(trial, trials)]
    losses += _on_other_backends(trial, trials)
    if trials.retry and trials.retry.has_own_assertions:
        losses.append(("only the example was compared, not the test's own assertions", Cost.SOME))
    words = dict.fromkeys(price for price, _ in losses if price)
    return "; ".join(words) or None, max(cost for _, cost in losses)


def _measured(trial: Trial, original: Trial) -> Iterator[tuple[str, Cost]]:
    if original.parts:
        (nodes, probes), (had_nodes, had_probes) = _counts(trial), _counts(original)
        if nodes >= 2 * had_nodes > 0:
            yield f"{nodes} nodes instead of {had_nodes}", Cost.SOME
        if probes < had_probes:
            yield f"it was checked on {plural(probes, 'probe')} instead of {had_probes}", Cost.SOME
    opset, had_opset = trial.parts[-1].graph.opset, (original.prepared.graph or original.cell).opset
    if opset and had_opset and opset != had_opset and "opset" not in trial.change.keywords:
        yield f"opset {opset} instead of {had_opset}", Cost.SOME
    for info in (info for part in trial.parts for info in part.graph.inputs):
        before = original.prepared.graph.input(info.name) if original.prepared.graph else None
        for axis, size in enumerate(info.shape or ()):
            # torch may give a size that it has frozen a name, such as "5", which looks dynamic.
            had = before.shape[axis] if before and before.shape else size
            if str(size).isdecimal() and not isinstance(had, int) and trial.change.axes is None:
                yield f"axis {axis} of '{info.name}' is fixed at {size}", Cost.FIXED
    if trial.change.captures and _axis_names(trial) - _axis_names(original):
        yield "the graph's axes get torch's own names", Cost.SOME


def _new_stars(trial: Trial, trials: Trials) -> Iterator[tuple[str, Cost]]:
    pretends = _stuck_axes(trial) - _stuck_axes(trials.original)
    for sentence in trial.compared.unchecked:
        # The failed check did not get as far as this star, which is no fault of the change.
        if sentence in trials.noise_stars and not trials.failed.executed.outcome.noise_star:
            yield "a star, as for every graph of a model that samples", Cost.NOTHING
        elif sentence not in trials.failed.cell.unchecked:
            yield f"a star, since {sentence}", Cost.PRETENCE if pretends else Cost.NARROWER


def _stuck_axes(trial: Trial) -> set[tuple[str, int]]:
    """Those that are dynamic in a graph, and for which the search has found no second size."""
    stuck = set[tuple[str, int]]()
    for part in (part for part in trial.parts if any(case.origin for case in part.cases)):
        ours = {theirs: name for name, theirs in part.inputs.items()}
        for info in (info for info in part.graph.inputs if info.name in ours):
            shapes = [case.inputs[ours[info.name]].shape for case in part.cases]
            for axis, size in enumerate(info.shape or ()):
                if not isinstance(size, int) and len({s[axis : axis + 1] for s in shapes}) == 1:
                    stuck.add((ours[info.name], axis))
    return stuck


def _axis_names(trial: Trial) -> set[object]:
    inputs = trial.prepared.graph.inputs if trial.prepared.graph else ()
    return {size for info in inputs for size in info.shape or () if isinstance(size, str)}


def _on_other_backends(trial: Trial, trials: Trials) -> Iterator[tuple[str, Cost]]:
    """Those that the run has selected, and that take the graph without the change."""
    original = trials.original.prepared
    if not original.comparer or trial.change.kinds == ("backend_options",):
        return
    for name, worker in trials.failed.pool.selected.items():
        if worker is trials.failed.worker:
            continue
        try:
            trials.runner.step(f"trying the remedy on {name}")
            cell = trials.cell_on(worker, trial.prepared)
            if cell.faults and not trials.cell_on(worker, original).faults:
                yield f"it breaks {name}, at stage {cell.stage}", Cost.FIXED
        except OutOfTime:
            yield f"there was no time to try it on {name}", Cost.SOME


def _counts(trial: Trial) -> tuple[int, int]:
    """The number of nodes, and of cases beside the example and before the second round."""
    nodes = sum(len(read_model(part.graph.path).graph.node) for part in trial.parts)
    origins = (case.origin for part in trial.parts for case in part.cases)
    return nodes, sum(not (origin and origin.goal) for origin in origins) - 1

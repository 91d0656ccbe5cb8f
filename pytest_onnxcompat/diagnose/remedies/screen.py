"""Trying a change on a small part of a large model first, so that a hopeless one costs little."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from ...compare.cases import Comparer
from ...core.outcome import Outcome
from ...core.recording import Case, Recording
from ...core.result import Cause, Fault, Stage
from ...execute.backend import Prepared
from ...graph.model import read_graph
from ..investigate import Investigation
from ..reduce import is_same_fault
from .change import Change, Kind
from .trials import Trial, Trials

_LEAST_NODES = 100  # a smaller model is exported nearly as soon as one of its modules
_LARGEST_SHARE = 1 / 4  # of the nodes, for a part to be much cheaper than the whole
_UNCHANGED = 0.9  # an error that keeps this share of its size has not been touched
# These are about the model's own weights, inputs or configuration, which a part does not have.
_ONLY_FOR_THE_WHOLE = {Kind.AXES, Kind.KEEP, Kind.QUANTISE}


class Screen:
    """The reduced graph stands in for changes to the graph or the backend, and the blamed module
    for changes to the export. Either is used only if it shows the check's own fault.
    """

    def __init__(self, trials: Trials, investigation: Investigation) -> None:
        self._trials, self._investigation = trials, investigation

    def failure(self, change: Change) -> Trial | None:
        """The change's trial on a part, if that leaves no hope for the whole model."""
        if change.statements or _ONLY_FOR_THE_WHOLE.intersection(change.kinds):
            return None
        needs_export = change.keywords or change.decomposed or change.axes is not None
        if not (part := self._module if needs_export else self._reduced_graph):
            return None
        trial = part.run(replace(change, axes=None))  # a module is exported with fixed sizes
        if trial.works or trial.obstacle or not trial.cell.faults:
            return None
        fault, before = trial.cell.faults[0], part.failed.fault
        # An operator that is refused in the part is refused in the whole as well.
        is_refused = fault.operator and fault.stage.order < Stage.RUN.order
        is_smaller = fault.size and fault.size < _UNCHANGED * (before.size or 0)
        is_hopeless = is_refused or (_is_alike(fault, before) and not is_smaller)
        return replace(trial, change=self._trials.completed(change)) if is_hopeless else None

    @cached_property
    def _reduced_graph(self) -> Trials | None:
        reducer = self._investigation.reducer
        if not (reducer and (piece := reducer.piece) and self._is_small(len(piece.nodes))):
            return None
        graph = read_graph(piece.save(self._trials.runner.folder / "screen.onnx"))
        cases = [Case(f"feed {number}", feed) for number, feed in enumerate(reducer.feeds(piece))]
        cases[0] = replace(cases[0], outputs=reducer.expected)  # the rest only add their shapes
        inputs, outputs = ({name: name for name in side} for side in (piece.feed, piece.outputs))
        comparer = Comparer(Recording(graph, inputs, outputs, tuple(cases)))
        return self._if_it_fails_alike(Prepared(Outcome(), comparer, graph), "the reduced graph")

    @cached_property
    def _module(self) -> Trials | None:
        trials, investigation = self._trials, self._investigation
        name, failed = investigation.diagnosis.module, investigation.failed
        if not (name and trials.retry and failed.live):
            return None
        modules = (f"{node.module}." for node in investigation.cutter.table)
        if not self._is_small(sum(module.startswith(f"{name}.") for module in modules)):
            return None
        trials.runner.step(f"exporting the module {name} by itself")
        prepared = trials.retry.prepare_module(name, failed, trials.export_seconds)
        return self._if_it_fails_alike(prepared, f"the module '{name}'") if prepared else None

    def _is_small(self, nodes: int) -> bool:
        investigation = self._investigation
        # What reads no input may be folded away in the whole graph, and yet not in a part.
        if (reducer := investigation.reducer) and reducer.piece and not reducer.piece.feed:
            return False
        total = len(investigation.cutter.table)
        return total >= _LEAST_NODES and nodes <= _LARGEST_SHARE * total

    def _if_it_fails_alike(self, prepared: Prepared, name: str) -> Trials | None:
        part = self._trials.on_part(prepared, name)
        faults = part.failed.cell.faults
        return part if faults and _is_alike(faults[0], self._trials.failed.fault) else None


def _is_alike(found: Fault, original: Fault) -> bool:
    if original.cause is Cause.MISMATCH:  # whose message is about an output of the whole
        return (found.cause, found.symptom) == (Cause.MISMATCH, original.symptom)
    return is_same_fault(found, original)

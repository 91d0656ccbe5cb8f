"""The course of one diagnosis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import onnx

from ..backends.isolation.worker import Worker
from ..compare.cases import Comparer
from ..compare.outputs import default_factor, is_text, least_atol
from ..core.outcome import Outcome
from ..core.recording import Arrays
from ..core.result import Cause, Diagnosis, Fault, Stage, Symptom
from ..core.tolerance import Tolerance
from ..core.trace import Sample, Step
from ..execute.backend import Executed, Prepared
from ..execute.witnesses import Attempt
from ..graph.cutting import Cutter
from ..graph.nodes import Node, find_node, unwrapped
from ..graph.validate import misfit
from ..pieces.cutting import Sides
from .blame import Blame, Vote, assign_blame, blame_as_a_whole, patience_for
from .changed import what_changed
from .failed_check import Clues, FailedCheck, torch_operators_behind
from .layers import layer_errors
from .locate import Locator, first_non_finite, step_behind
from .reduce import Reducer
from .runner import Runner, largest_deviation
from .sampling import PINNED, blame_for_draws, with_noise_pinned

_ROUNDING = 2e-6  # a scaled error in float32
_PLACE = ("op_type", "node", "node_details", "module", "module_class", "source")
_STANDING_OUT = 3  # times the median layer's error
_MOST_NODES_NAMED = 16  # of a larger piece, no single node is worth pointing at


class Investigation:
    """`diagnosis` holds the best answer so far, whenever the work is broken off."""

    def __init__(self, failed: FailedCheck, runner: Runner) -> None:
        pinned = with_noise_pinned(failed, runner.folder)
        self.failed, self._runner = pinned or failed, runner
        notes = (PINNED,) if pinned else ()
        self.diagnosis = Diagnosis(evidence="there was no time to ask other runtimes", notes=notes)
        self.reducer: Reducer | None = None
        self._function: str | None = None  # eager torch's, at the place of the fault
        self._is_about_sizes = False
        self._votes: Sequence[Vote] = ()

    def run(self) -> None:
        failed, fault = self.failed, self.failed.fault
        if fault.stage is Stage.TRANSFORM or fault.symptom is Symptom.OVERFLOW:
            self._explain_transform()
            return
        if fault.stage.order < Stage.LOAD.order:
            self._explain_export()
            return
        if fault.symptom is Symptom.TIES:
            self.update(evidence="the scores tie, so the mismatch says nothing of the conversion")
            return
        if fault.about == "missing":  # no value is wrong, so there is nothing to locate
            self.update(blame="exporter", evidence="the graph has no such output")
            return
        if found_in_draws := blame_for_draws(failed):
            self.update(blame=found_in_draws[0], evidence=found_in_draws[1])
            return
        if fault.is_drift and not failed.recording.graph.precision:
            self._explain_drift()
            return
        if fault.stage.order >= Stage.RUN.order and self._is_settled_as_a_whole():
            return
        if misfit(failed.recording.graph, failed.feed):
            self.update(blame="exporter", evidence="the graph was not exported for this input")
            return
        blame = assign_blame(failed, self._runner)
        self.update(blame=blame.party, evidence=blame.evidence)
        self._votes = blame.votes
        if fault.about == "version":  # every piece of the graph would be refused alike
            return
        refusing = [v for v in blame.votes if v.objects and v.attempt.fault]
        is_mismatch = fault.cause is Cause.MISMATCH
        is_backends_result = blame.party == "backend" and failed.outputs is not None
        if is_backends_result and is_mismatch and not self._repeats():
            return
        if is_backends_result and is_mismatch and not any(vote.is_right for vote in blame.votes):
            # Only the recording knows a release that is right, so there are no true inner values.
            self.note("to find the operator, add a release without this fault to --backends")
        elif not is_mismatch or is_backends_result:
            self.reducer = self._reducer(blame, failed.worker, fault)
            self._reduce(self.reducer, blame)
        elif blame.party == "exporter" and refusing and refusing[0].attempt.fault:
            # This backend runs an impossible graph in silence. Another says what is wrong.
            self._reduce(self._reducer(blame, refusing[0].voter, refusing[0].attempt.fault), blame)
        elif blame.party == "exporter":
            key = f"parting on {failed.case.name} in {failed.wrong_outputs}"
            found, self._function = failed.remember(key, lambda: self._find_parting(blame))
            self.diagnosis = replace(found, evidence=blame.evidence)
        elif blame.party == "backend" and fault.about == "dtype":
            self._name_first_of_dtype(failed.expected[failed.wrong_outputs[0]].dtype.name)
        elif blame.votes and failed.outputs is not None:
            # Whoever is to blame, the backend's own values show where it parts from torch.
            own = Vote(failed.worker, Attempt([failed.outputs]), is_right=False)
            self._find_parting(replace(blame, votes=[own]))
        if self.diagnosis.node is None:
            self._name_only_node()

    def clues(self) -> Clues:
        found, fault = self.diagnosis, self.failed.fault
        types = [*(() if found.node else fault.operators), *found.unsupported]
        operators = torch_operators_behind(self.failed.prepared, found.node or fault.node, types)
        suspects = [] if self._is_about_sizes else [*operators, *filter(None, [self._function])]
        right = [vote.voter.backend for vote in self._votes if vote.is_right]
        return Clues(found, suspects, self._is_about_sizes, right)

    def name_kept(self, keep: Sequence[str]) -> None:
        """These nodes mend the check in float32, so any other that was named is a bystander."""
        self.update(keep=tuple(keep))
        source = self.failed.recording.untransformed
        if source and unwrapped(self.diagnosis.node or "") not in keep:
            self.update(**dict.fromkeys(_PLACE))
            kept = (layer for layer in self.diagnosis.layers if unwrapped(layer.node) == keep[0])
            if (layer := next(kept, None)) and (node := find_node(source.graph, layer.node)):
                self._name(node)

    @cached_property
    def threshold(self) -> float:
        """The deviation that counts as wrong: well above rounding, well below the failure's."""
        failed = self.failed
        if failed.outputs is None:
            return 1
        named = failed.recording.graph.named(failed.outputs)
        actual = {name: named[name] for name in failed.wrong_outputs}
        found = largest_deviation(actual, failed.expected)
        return found / 2 if 0 < found < 2 else min(max(1, found / 100), 10)

    @cached_property
    def cutter(self) -> Cutter:
        return Cutter(self.failed.recording.graph)

    def _repeats(self) -> bool:
        """If the backend's wrong result does not, a piece of the graph fails only by chance."""
        failed = self.failed
        self._runner.step("running the failing input again")
        feeds = [failed.feed, *failed.feeds]  # an engine is built for all of their shapes
        outputs = self._runner.attempt(failed.worker, failed.recording.graph.path, feeds).outputs
        if outputs is None or failed.faults_of(outputs):
            return True
        self.note(
            "no operator is named, since this input gives the right result when it is the first "
            "that a new session runs: the fault depends on earlier runs, or on chance"
        )
        return False

    def _explain_transform(self) -> None:
        failed, fault = self.failed, self.failed.fault
        if fault.symptom is not Symptom.OVERFLOW:
            self.update(blame="transform", evidence="the graph was valid before the transform")
            return
        self.update(blame="transform", evidence="float16 cannot hold the model's values")
        if node := find_node(failed.recording.graph, fault.node or ""):
            self._name(node)
        self._rank_layers()

    def _explain_drift(self) -> None:
        """What one step adds is within the tolerance, so it is looked for under a tighter one."""
        failed, runner = self.failed, self._runner
        blame = blame_as_a_whole(failed, runner, "exporter")
        self.update(blame=blame.party, evidence=blame.evidence)
        if failed.outputs is None or failed.comparer is None:
            return
        alone = replace(failed.recording, cases=(failed.case,), carry={}, handed={}, before=None)
        results = Comparer(alone).compare(failed.case, failed.outputs).results
        worst = max(results, key=lambda result: result.max_scaled_error or 0)
        if (error := worst.max_scaled_error or 0) < _ROUNDING:
            self.note("each step is right to within rounding, so no operator stands out")
            return
        expected = failed.case.outputs[worst.name]
        atol = error / 3 * least_atol(expected) / default_factor(expected)
        comparer = Comparer(alone, failed.live, [Tolerance(error / 3, atol, output=worst.name)])
        if (again := runner.check_again(comparer, failed.worker)) and again.outcome.faults:
            try:
                self._investigate_instead(comparer, again)
            finally:
                self.update(blame=blame.party, evidence=blame.evidence)

    def _is_settled_as_a_whole(self) -> bool:
        """For a transformed or reduced graph, and for a verdict that rests on several calls."""
        failed, runner = self.failed, self._runner
        recording, source = failed.recording, failed.recording.untransformed
        is_lowered = recording.graph.precision and recording.casts and failed.live
        if not (source or is_lowered or (failed.outputs is None and failed.fault.output)):
            return False
        if source:
            runner.step("running the graph as it was before the transform")
            tolerances = [t for t in failed.tolerances if t.transform is None]
            comparer = Comparer(source, failed.live, tolerances)
            before = runner.check_again(comparer, failed.worker)
            if before and before.outcome.faults and failed.live:
                try:
                    self._investigate_instead(comparer, before)
                finally:
                    self.note("the graph fails without its transform too")
                return True
        party = "transform" if source or is_lowered else "exporter"
        blame = blame_as_a_whole(failed, runner, party)
        self.update(blame=blame.party, evidence=blame.evidence)
        if failed.fault.cause is Cause.MISMATCH:
            if blame.party == "backend" and failed.outputs is not None and not self._repeats():
                return True
            self._rank_layers()
        # A backend's own error, or its mismatch in float32, can be cut down as any other.
        is_plain = failed.fault.stage is Stage.RUN or not recording.graph.precision
        is_one_call = failed.fault.probe and not failed.fault.is_drift
        return not (blame.party == "backend" and is_plain and is_one_call)

    def _investigate_instead(self, comparer: Comparer, executed: Executed) -> None:
        """Explain the failure by that of a simpler check."""
        cell = replace(self.failed.cell, faults=executed.outcome.faults, transform=None)
        prepared = Prepared(Outcome(), comparer, comparer.recording.graph)
        inner = Investigation(FailedCheck(cell, prepared, executed, self.failed.pool), self._runner)
        try:
            inner.run()
        finally:
            self.diagnosis = replace(inner.diagnosis, reduced_nodes=None, total_nodes=None)
            self._function, self._is_about_sizes = inner._function, inner._is_about_sizes
            self._votes = inner._votes

    def _rank_layers(self) -> None:
        failed, source = self.failed, self.failed.recording.untransformed
        witnesses, _ = failed.pool.others(failed.worker)
        if not (source and failed.recording.graph.precision and witnesses):
            return
        # The witness stands in for a backend that cannot run here.
        workers = [failed.worker, witnesses[0]]
        layers = layer_errors(failed.recording, failed.case, self._runner, workers)
        self.update(layers=tuple(layers))
        worst = sorted((layer for layer in layers if layer.error), key=lambda layer: -layer.error)
        if worst and failed.fault.symptom is not Symptom.OVERFLOW:
            listed = (
                f"{w.module or unwrapped(w.node)} ({w.op_type}, {w.error:.1g})" for w in worst[:3]
            )
            self.note(f"the layers that add the most error: {', '.join(listed)}")
        # Where all the layers round about alike, the worst of them is no more than a bystander.
        usual = worst[len(worst) // 2].error if worst[2:] else 0
        stands_out = worst and worst[0].error > _STANDING_OUT * usual and not self.diagnosis.node
        if stands_out and (node := find_node(source.graph, worst[0].node)):
            self._name(node)

    def _explain_export(self) -> None:
        failed = self.failed
        graph, fault = failed.prepared.graph, failed.fault
        what = "could not convert the model" if graph is None else "wrote an unusable graph"
        evidence = f"it {what}" if failed.cell.exporter else "the file is unusable as it is"
        source = fault.source or next(iter(graph.baked_at if graph else ()), None)
        operator = fault.operator or (None if graph else fault.node)
        self.update(blame="exporter", evidence=evidence, op_type=operator, source=source)
        if graph and fault.node and (node := find_node(graph, fault.node)):
            self._name(node)

    def _name_only_node(self) -> None:
        """Where one node computes what is wrong, no runtime has to be right to tell which it is."""
        nodes = (self.cutter.table[i] for i in self.cutter.ancestors(self.failed.wrong_outputs))
        if len(computing := [node for node in nodes if node.op_type != "Constant"]) == 1:
            self._name(computing[0])

    def _name_first_of_dtype(self, dtype: str) -> None:
        """For a backend that could only parse the graph, and gave up this type in doing so."""
        nodes = (self.cutter.table[i] for i in self.cutter.ancestors(self.failed.wrong_outputs))
        computing = (node for node in nodes if node.op_type != "Constant")
        if first := next((n for n in computing if any(o.dtype == dtype for o in n.outputs)), None):
            self._name(first)
            self.note(f"this is the first node that computes in {dtype}")

    def _values(self, blame: Blame, nodes: Sequence[int], feed: Arrays | None = None) -> Arrays:
        workers, patience = self._workers(blame, nodes), patience_for(self.failed, self._runner)
        return self._runner.values(workers, self.cutter, nodes, feed or self.failed.feed, patience)

    def _workers(self, blame: Blame, nodes: Sequence[int]) -> list[Worker]:
        """The runtimes that are right if there are any, else those that ran."""
        votes = [vote for vote in blame.votes if vote.is_right]
        votes = votes or [vote for vote in blame.votes if vote.attempt.outputs]
        if len(nodes) < len(self.cutter.table):
            votes = votes or list(blame.votes)  # part of the graph may run where the whole does not
        return [vote.voter for vote in votes]

    def _reducer(self, blame: Blame, worker: Worker, fault: Fault) -> Reducer:
        everything = range(len(self.cutter.table))
        truth = self._values(blame, everything)
        others = []
        if fault.stage is Stage.COMPILE:  # a build can depend on the range of shapes that it is for
            by_shapes = {tuple(x.shape for x in feed.values()): feed for feed in self.failed.feeds}
            del by_shapes[tuple(x.shape for x in self.failed.feed.values())]
            others = [self._values(blame, everything, feed) for feed in by_shapes.values()]
        patience = (
            patience_for(self.failed, self._runner) if fault.cause is Cause.TIMEOUT else math.inf
        )
        return Reducer(
            self._runner, self.cutter, worker, fault, truth, others, self.threshold, patience
        )

    def _reduce(self, reducer: Reducer, blame: Blame) -> None:
        cutter = self.cutter
        try:
            reducer.search(cutter.ancestors(self.failed.wrong_outputs))
            if reducer.piece is None:
                self.note(
                    "the graph could not be reduced: when it was run again, it did not fail alike"
                )
                return
            if len(reducer.truth) == len(self.failed.feed):
                reducer.refine(
                    self._values(blame, cutter.ancestors(cutter.reads(reducer.nodes[:1])))
                )
        finally:
            if reducer.piece and reducer is self.reducer:
                self.update(reduced_nodes=len(reducer.piece.nodes), total_nodes=len(cutter.table))
        if len(reducer.nodes) <= _MOST_NODES_NAMED:
            index, remark = reducer.culprit()
            node = cutter.table[index]
            self._name(node, values=reducer.truth)
            self.note(remark)
            # Eager torch knows the innermost line; a node at best that of a `forward`.
            if (sides := self._sides(reducer.truth)) and (step := step_behind(sides, index)):
                self._place(step)
        if reducer.needs_symbolic_sizes():
            self._is_about_sizes = True
            self.note("the symbolic sizes are the trigger: with fixed ones, this piece works")
        if reducer.fault.stage is Stage.LOAD and len(refused := reducer.also_refused()) > 1:
            self.update(unsupported=tuple(refused))

    def _find_parting(self, blame: Blame) -> tuple[Diagnosis, str | None]:
        failed, cutter = self.failed, self.cutter
        values = self._values(blame, everything := range(len(cutter.table)))
        if sides := self._sides(values):
            # Stricter than for a verdict, so as to see an error before later nodes magnify it.
            threshold = min(1, max(self.threshold / 5, min(0.1, self.threshold)))
            run = partial(self._runner.side_by_side, self._workers(blame, everything))
            locator = Locator(sides, values, run, threshold)
            step, index = locator.first_difference(failed.wrong_outputs) or (None, None)
            if step and (file := failed.recording.model_file):
                step, index, change = what_changed(sides, step, index, file)
                self.note(change)
            if index is not None:
                self._name(cutter.table[index], values=values)
            if step and not failed.is_of_a_file:
                self._place(step)
                self.note(
                    f"the graph first differs from eager torch at its call of {step.place.function}"
                )
        origin = first_non_finite(cutter, cutter.ancestors(failed.wrong_outputs), values)
        if origin is not None and failed.fault.symptom is Symptom.NON_FINITE:
            node = cutter.table[origin]
            self.note(f"NaN or infinity begins at {node.op_type} '{node.name}'")
            if self.diagnosis.node is None and self.diagnosis.module in (None, node.module):
                self._name(node, values=values)
        return self.diagnosis, self._function

    def _sides(self, values: Arrays) -> Sides | None:
        failed = self.failed
        self._runner.step("comparing with the model's intermediate values")
        if not (trace := failed.live and failed.live.trace(failed.case)):
            return None
        samples = {name: Sample.of(x) for name, x in values.items() if not is_text(x)}
        return Sides.of(failed.recording, trace, self.cutter, samples)

    def _name(self, node: Node, values: Arrays | None = None) -> None:
        node = node.with_shapes_from(values or {})
        settings = "".join(f", {key}={value}" for key, value in _unusual_attributes(node).items())
        self.update(
            op_type=node.op_type, node=node.name, node_details=f"{settings}   {node.signature}"
        )
        if node.module is not None:
            # A function is checked as a list of the modules that it uses.
            kind = None if node.module_class == "ModuleList" else node.module_class
            self.update(module=node.module, module_class=kind)
        self.update(source=node.source or self.diagnosis.source)

    def _place(self, step: Step) -> None:
        if self.failed.is_of_a_file:  # whose steps know no more than its nodes
            return
        module, module_class, source, self._function = step.place
        self.update(module=module, module_class=module_class, source=source)

    def note(self, note: str | None) -> None:
        if note:
            self.update(notes=(*self.diagnosis.notes, note))

    def update(self, **fields: Any) -> None:
        self.diagnosis = replace(self.diagnosis, **fields)


def _unusual_attributes(node: Node) -> dict[str, Any]:
    known = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
    defaults = {name: onnx.helper.get_attribute_value(a.default_value) for name, a in known.items()}
    return {
        name: f"{value:g}" if isinstance(value, float) else value
        for name, value in sorted(node.attributes.items())
        if not isinstance(value, list) and defaults.get(name) not in (value, str(value).encode())
    }

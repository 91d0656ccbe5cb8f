"""The course of one diagnosis."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import onnx

from ..backends.worker import Worker
from ..case import Case, Step
from ..compare import Arrays
from ..graph.cutting import Cutter
from ..graph.nodes import Node
from ..graph.validate import misfit, named_node
from ..result import Cause, Diagnosis, Fault, Stage
from .align import Alignment, first_non_finite
from .blame import Blame, Voter, assign_blame, patience_for
from .lab import Lab, largest_deviation
from .reduce import Reducer
from .subject import Subject

Remember = Callable[[str, Callable[[], Any]], Any]
_MOST_NODES_NAMED = 16  # of a larger piece, no single node is worth pointing at


class Investigation:
    """`diagnosis` holds the best answer so far, whenever the work is broken off."""

    def __init__(
        self,
        subject: Subject,
        lab: Lab,
        voters: tuple[Sequence[Voter], Sequence[Voter]],
        remember: Remember,
    ) -> None:
        self.subject = subject
        self.diagnosis = Diagnosis(evidence="there was no time to ask other runtimes")
        self.reducer: Reducer | None = None
        self._lab = lab
        self._voters = voters
        self._remember = remember  # for what the other backends of this export need not repeat

    def run(self) -> None:
        subject, fault = self.subject, self.subject.fault
        if fault.stage.order < Stage.LOAD.order:
            self._explain_export()
            return
        assert subject.graph is not None
        if misfit(subject.graph, subject.case.feed):
            self.update(blame="exporter", evidence="the graph was not exported for this input")
            return
        blame = assign_blame(subject, self._lab, *self._voters, self._remember)
        self.update(blame=blame.party, evidence=blame.evidence)
        if fault.about == "version":  # every piece of the graph would be refused alike
            return
        refusing = [v for v in blame.votes if v.objects and v.attempt.fault]
        if fault.cause is not Cause.MISMATCH or (
            blame.party == "backend" and subject.outputs is not None
        ):
            self.reducer = self._reducer(blame, subject.worker, fault)
            self._reduce(self.reducer, blame)
        elif blame.party == "exporter" and refusing and refusing[0].attempt.fault:
            # This backend runs an impossible graph in silence. Another says what is wrong.
            self._reduce(
                self._reducer(blame, refusing[0].voter.worker, refusing[0].attempt.fault), blame
            )
        elif blame.party == "exporter":
            key = f"parting on {subject.case.name} in {subject.wrong_outputs}"
            found = self._remember(key, lambda: self._find_parting(blame))
            self.diagnosis = replace(found, evidence=self._with_optimizer(blame))
        elif blame.party == "backend" and fault.about == "dtype":
            self._name_first_of_dtype(subject.case.expected[subject.wrong_outputs[0]].dtype.name)

    @cached_property
    def threshold(self) -> float:
        """The deviation that counts as wrong: well above rounding, well below the failure's."""
        subject = self.subject
        if subject.outputs is None or subject.graph is None:
            return 1
        names = [info.name for info in subject.graph.outputs]
        actual = {
            n: v for n, v in zip(names, subject.outputs, strict=True) if n in subject.wrong_outputs
        }
        found = largest_deviation(actual, subject.case.expected)
        return found / 2 if 0 < found < 2 else min(max(1, found / 100), 10)

    @cached_property
    def _cutter(self) -> Cutter:
        assert self.subject.graph is not None
        return Cutter(self.subject.graph.path, self.subject.modules)

    def _explain_export(self) -> None:
        subject = self.subject
        what = "could not convert the model" if subject.graph is None else "wrote an unusable graph"
        evidence = f"it {what}" if subject.cell.exporter else "the file is unusable as it is"
        self.update(blame="exporter", evidence=evidence, op_type=subject.fault.operator)
        texts = "\n".join([subject.fault.message, *subject.cell.notes])
        if source := re.search(r"(?:^|constant )at (.+:\d+)$", texts, re.MULTILINE):
            self.update(source=source[1])
        if subject.graph and (
            node := named_node(subject.graph, subject.fault.message, subject.modules)
        ):
            self._name(node)

    def _name_first_of_dtype(self, dtype: str) -> None:
        """For a backend that could only parse the graph, and gave up this type in doing so."""
        nodes = (self._cutter.table[i] for i in self._cutter.ancestors(self.subject.wrong_outputs))
        computing = (node for node in nodes if node.op_type != "Constant")
        if first := next((n for n in computing if any(o.dtype == dtype for o in n.outputs)), None):
            self._name(first)
            self.note(f"this is the first node that computes in {dtype}")

    def _values(self, blame: Blame, nodes: Sequence[int], case: Case | None = None) -> Arrays:
        """From a runtime that is right if there is one, else from any that ran."""
        votes = [vote for vote in blame.votes if vote.is_right]
        votes = votes or [vote for vote in blame.votes if vote.attempt.outputs]
        if len(nodes) < len(self._cutter.table):
            votes = votes or list(blame.votes)  # part of the graph may run where the whole does not
        workers = [vote.voter.worker for vote in votes]
        patience = patience_for(self.subject, self._lab)
        return self._lab.values(
            workers, self._cutter, nodes, (case or self.subject.case).feed, patience
        )

    def _reducer(self, blame: Blame, worker: Worker, fault: Fault) -> Reducer:
        everything = range(len(self._cutter.table))
        truth = self._values(blame, everything)
        others = []
        if fault.stage is Stage.COMPILE:  # a build can depend on the range of shapes that it is for
            by_shapes = {tuple(x.shape for x in c.feed.values()): c for c in self.subject.cases}
            del by_shapes[tuple(x.shape for x in self.subject.case.feed.values())]
            others = [self._values(blame, everything, case) for case in by_shapes.values()]
        patience = (
            patience_for(self.subject, self._lab) if fault.cause is Cause.TIMEOUT else math.inf
        )
        return Reducer(
            self._lab, self._cutter, worker, fault, truth, others, self.threshold, patience
        )

    def _reduce(self, reducer: Reducer, blame: Blame) -> None:
        cutter = self._cutter
        try:
            reducer.search(cutter.ancestors(self.subject.wrong_outputs))
            if reducer.piece is None:
                self.note("the failure needs the whole graph, or does not repeat")
                return
            if len(reducer.truth) == len(self.subject.case.feed):
                reducer.refine(
                    self._values(blame, cutter.ancestors(cutter.reads(reducer.nodes[:1])))
                )
        finally:
            if reducer.piece and reducer is self.reducer:
                self.update(reduced_nodes=len(reducer.piece.nodes), total_nodes=len(cutter.table))
        if reducer.needs_symbolic_sizes:
            self.note("with fixed shapes this piece works: the symbolic sizes are the trigger")
        if len(reducer.nodes) <= _MOST_NODES_NAMED:
            index, remark = reducer.culprit()
            node = cutter.table[index]
            self._name(node, values=reducer.truth)
            self.note(remark)
            # Eager torch knows the innermost line; a node at best that of a `forward`.
            if alignment := self._align(reducer.truth, 1):
                step = alignment.step_behind(index)
                if (
                    step
                    and node.module in (None, step.module)
                    and node.source in (None, *step.callers)
                ):
                    self._place(step)
        if reducer.fault.stage is Stage.LOAD and len(refused := reducer.also_refused()) > 1:
            self.update(unsupported=tuple(refused))

    def _find_parting(self, blame: Blame) -> Diagnosis:
        subject, cutter = self.subject, self._cutter
        values = self._values(blame, range(len(cutter.table)))
        # Stricter than for a verdict, so as to see an error before later nodes magnify it.
        alignment = self._align(values, min(1, max(self.threshold / 5, 0.1)))
        if alignment:
            names = subject.output_names or {}
            wrong = [
                s for n, s in alignment.outputs.items() if names.get(n) in subject.wrong_outputs
            ]
            if found := alignment.parting(wrong):
                step, node = found
                if node:
                    self._name(node, values=values)
                self._place(step)
                self.note(f"the graph first parts from eager torch at its call of {step.function}")
        origin = first_non_finite(cutter, cutter.ancestors(subject.wrong_outputs), values)
        if origin is not None and "NaN and infinities" in subject.fault.message:
            node = cutter.table[origin]
            self.note(f"NaN or infinity begins at {node.op_type} '{node.name}'")
            if self.diagnosis.node is None and self.diagnosis.module in (None, node.module):
                self._name(node, values=values)
        return self.diagnosis

    def _with_optimizer(self, blame: Blame) -> str:
        """The evidence, extended if the graph is right without the exporter's optimisations."""
        subject, lab = self.subject, self._lab
        side = subject.torch_side

        def is_mended() -> bool:
            lab.step("exporting again, without optimisation")
            path = side.write_unoptimized_graph(lab.folder) if side else None
            witness = next(vote.voter.worker for vote in blame.votes if vote.attempt.outputs)
            outputs = lab.attempt(witness, path, [subject.case.feed]).outputs if path else None
            return outputs is not None and not subject.case.compare(outputs).faults

        # An export cannot be interrupted, so it is begun only if it is likely to fit.
        fits = lab.seconds_left > subject.cell.seconds.get("export", 0)
        if not fits or not self._remember(f"unoptimised on {subject.case.name}", is_mended):
            return blame.evidence
        option = "optimize" if subject.cell.exporter == "dynamo" else "do_constant_folding"
        return f"its optimiser: right with export_options={{'{option}': False}}"

    def _align(self, values: Arrays, threshold: float) -> Alignment | None:
        if self.subject.torch_side is None:
            return None
        self._lab.step("comparing with eager torch's intermediate values")
        trace = self.subject.torch_side.trace(self.subject.case.name)
        return Alignment(trace, self._cutter, values, threshold)

    def _name(self, node: Node, values: Arrays | None = None) -> None:
        node = node.with_shapes_from(values or {})
        settings = "".join(f", {key}={value}" for key, value in _unusual_attributes(node).items())
        self.update(
            op_type=node.op_type, node=node.name, node_details=f"{settings}   {node.signature}"
        )
        if node.module is not None:
            self.update(module=node.module, module_class=node.module_class)
        self.update(source=node.source or self.diagnosis.source)

    def _place(self, step: Step) -> None:
        self.update(module=step.module, module_class=step.module_class, source=step.source)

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

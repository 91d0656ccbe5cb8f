"""The stage `prepare` for a model that is an ONNX file. It needs no torch."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..backends.pool import family_of
from ..core.changes import findings, interface_changes
from ..core.machine import has_idle_core
from ..core.outcome import OWN
from ..core.recording import EVALUATOR, Arrays, Case, Graph, Precision, Recording, Sampling
from ..core.result import Interface, Stage, StageError, Symptom, TensorInfo, mistake
from ..core.text import plural, some_of
from ..execute.backend import Prepared
from ..execute.head_start import RunsAhead
from ..files.arguments import FileRequest, arrays_of
from ..files.edits import edits
from ..files.padding import LEFT_OUT, doubts_about, masks_in
from ..files.reference import FileReference
from ..files.sampling import sampling_of
from ..files.search import FileTask
from ..graph.binding import bind_transformed
from ..graph.data import data_cases
from ..graph.interface import interface_of
from ..graph.model import invalid
from ..graph.validate import check_graph
from ..graph.writing import write_own_graph
from ..transforms.applying import read_in_order
from .preparation import Context, Preparation

_ACCEPT = "if the change is meant, check the new file by itself, or against its torch model"


def prepare_file(request: FileRequest, context: Context, cleanup: contextlib.ExitStack) -> Prepared:
    """`cleanup` must last until the check has been diagnosed."""
    __tracebackhide__ = True
    return _OfFile(request, context, cleanup).prepared()


class _OfFile(Preparation):
    reference: FileReference

    def __init__(self, request: FileRequest, context: Context, cleanup: contextlib.ExitStack):
        super().__init__(context, request.is_transform_optional)
        self._request, self._cleanup = request, cleanup
        self._is_pair = request.onnx_model is not None
        self._on_probe: Callable[[Arrays], None] = lambda _: None

    def record(self) -> Recording:
        __tracebackhide__ = True
        request, context, tracker = self._request, self._context, self.tracker
        context.resources.pool.literal.launch()
        with tracker.stage(Stage.VALIDATE):
            model, repairs = self._read(request.model, "model")
            graph = model
            if self._is_pair:
                graph, repairs = self._read(request.onnx_model, "onnx_model")
            self.graph = graph
            tracker.add(opset=graph.opset, weights=OWN)
            notes = check_graph(graph, is_users=True)
            if self._is_pair:
                self._compare_interfaces(model, graph)
        with tracker.stage(Stage.REFERENCE):
            own = self._run(model, graph)
        with tracker.stage(Stage.VALIDATE):
            recording = bind_transformed(own, graph) if self._is_pair else own
        recording = self._extended(
            replace(recording, notes=(*notes, *own.notes), unchecked=(*repairs, *own.unchecked))
        )
        if self._is_pair and graph.precision and not (model.precision or context.chain):
            source = replace(own, cases=recording.cases, second_round=recording.second_round)
            recording = replace(recording, untransformed=source)  # a conversion made elsewhere
        if any(case.undecided.keys() & own.outputs for case in recording.cases):
            masks = masks_in(own.cases[0].inputs, self.reference.roles)
            left_out = [LEFT_OUT.format(some_of([mask])) for mask in masks]
            stars = () if self.reference.is_exact else doubts_about(masks, recording.cases)
            recording = replace(recording, notes=(*recording.notes, *left_out))
            recording = replace(recording, unchecked=(*recording.unchecked, *stars))
        return self._finished(recording)

    def _read(self, source: Any, keyword: str) -> tuple[Graph, tuple[str, ...]]:
        folder = self.shared.obtain(keyword, Path)
        try:
            return read_in_order(write_own_graph(source, folder, keyword), folder)
        except OSError as error:
            raise mistake(f"cannot read {error.filename}: {error.strerror}") from None

    def _compare_interfaces(self, model: Graph, graph: Graph) -> None:
        before, after = interface_of(model.path), interface_of(graph.path)
        changes = interface_changes(before, after, between_files=True)
        if _have_nothing_in_common(before, after):
            sides = (
                f"{_listed(side.inputs)} -> {_listed(side.outputs)}" for side in (before, after)
            )
            message = "the two files have no input or output in common: one is {}, and the other {}"
            fault = invalid(message.format(*sides), symptom=Symptom.UNMATCHED, is_about_model=False)
            raise StageError(fault)
        found = findings(changes, self._name)
        self.tracker.add(warnings=found.warnings)
        if found.faults:
            raise StageError(*(replace(fault, hint=_ACCEPT) for fault in found.faults))

    def _run(self, model: Graph, graph: Graph) -> Recording:
        """The model's own recording."""
        __tracebackhide__ = True
        request, context = self._request, self._context
        pool, is_alone = context.resources.pool, not (self._is_pair or context.chain)
        folder = self.shared.obtain("reference", Path)
        is_rough = any(tolerance.has_metrics for tolerance in context.tolerances)
        is_exact = not (context.chain or graph.precision or model.precision or is_rough)
        # A file's own pieces would only compare onnxruntime with itself.
        others = [w for w in pool.selected.values() if family_of(w) != family_of(pool.literal)]
        needs_pieces = bool(others or context.resources.settings.record or not is_alone)
        reference = self.reference = FileReference(
            request, model, pool, context.seed, folder, self._cleanup, is_exact, needs_pieces
        )
        if is_alone and self._needs_evaluator():
            evaluator = pool.witnesses[EVALUATOR]
            self._cleanup.callback(evaluator.drop_ahead)
            self._on_probe = RunsAhead(evaluator, model.path).expect
            for case in (case for case in reference.given if not case.is_certain):
                self._on_probe(case.inputs)
        example, notes, stars = reference.given[0], list[str](), list[str]()
        self.output_names = tuple(example.compared or reference.names)
        self.shared = self.shared.identified(partial(reference.fingerprint, graph))
        inputs, outputs = ({n: n for n in side} for side in (example.inputs, reference.names))
        recording = Recording(model, inputs, outputs, tuple(reference.given), casts=not is_alone)
        if not inputs:
            notes.append("the graph has no inputs, so it always computes the same result")
        elif reference.generated:
            made_up, described = some_of(reference.generated), recording.describe(example)
            notes.append(f"it ran on {described}, since no input was given for {made_up}")
        if not reference.can_run and not (is_alone or example.outputs):
            raise mistake(f"the reference {self._name} gives no outputs: {reference.obstacles[0]}")
        if not reference.can_run:
            notes.append(f"there is no reference: {'; '.join(reference.obstacles)}")
            stars.append("no probes were made, since no reference can run the graph")
        elif is_alone:
            recording = replace(recording, reference=reference.worker.name)
            recording = replace(recording, is_reference_chosen=request.runtime is not None)
        else:
            notes.append(
                f"the expected outputs are those of {self._name} on {reference.worker.name}"
            )
            halves = {n: p for n, p in model.precisions.items() if p is not Precision.QUANTISED}
            recording = replace(recording, model_file=self._name, model_precisions=halves)
        if self._is_pair and not is_rough:  # a metric says that the files are meant to differ
            find_edits = partial(edits, model.path, graph.path, reference.names)
            stars += _edit_stars(self.shared.remember("edits", find_edits))
        return replace(recording, notes=tuple(notes), unchecked=tuple(stars))

    def _needs_evaluator(self) -> bool:
        """Whether `vote.py` is about to ask it for every probe, and a core is free to begin now."""
        context, reference = self._context, self.reference
        pool, is_timed = context.resources.pool, context.resources.settings.measures_latency
        families = [family_of(pool.workers[name]) for name in context.waiting[:1]]
        is_same = reference.worker is pool.literal and families == [family_of(pool.literal)]
        is_plain = not (self._request.runtime or reference.is_pinned)
        return is_same and is_plain and has_idle_core() and not is_timed

    @property
    def _name(self) -> str:
        model = self._request.model
        return Path(model).name if isinstance(model, str | os.PathLike) else "the model's graph"

    def _live(self) -> FileReference:
        return self.reference

    def _data(self, recording: Recording, folder: Path) -> tuple[Case, ...]:
        __tracebackhide__ = True
        reference, data = self.reference, self._request.data

        def run(name: str, inputs: Arrays) -> Case:
            if not reference.can_run:
                return Case(name, inputs)
            try:
                return reference.case(name, inputs, reference.run(inputs))
            except StageError as error:
                party = error.faults[0].party
                raise error if party else mistake(f"the model fails on {name}: {error}") from None

        read = partial(arrays_of, reference.graph)
        return () if data is None else data_cases(data, read, run, recording, folder)

    def _task(
        self, recording: Recording, stays_in_range: bool, to_cut: Recording
    ) -> FileTask | None:
        witness = self._context.resources.pool.literal
        task = FileTask(recording, stays_in_range, to_cut, witness, self.reference, self._on_probe)
        return task if self.reference.can_run else None

    def _sampling(self, recording: Recording) -> Sampling | None:
        return sampling_of(self.reference, recording) if self.reference.can_run else None


def _edit_stars(found: Sequence[str]) -> Iterator[str]:
    if found:
        more = f", and in {plural(len(found) - 3, 'more place')}" if found[3:] else ""
        yield (
            f"the files differ in {'; '.join(found[:3])}{more}, so outputs that match here may "
            "differ on other inputs. To see whether that matters, give real inputs in probes="
        )


def _have_nothing_in_common(one: Interface, other: Interface) -> bool:
    """Neither a name, nor the kinds of their tensors, as they would after mere renaming."""
    names, kinds = [], []
    for side in (one, other):
        names.append({info.name for info in (*side.inputs, *side.outputs)})
        ends = (side.inputs, side.outputs)
        kinds.append([[len(info.shape or ()) for info in end] for end in ends])
    return names[0].isdisjoint(names[1]) and kinds[0] != kinds[1]


def _listed(infos: Sequence[TensorInfo]) -> str:
    return ", ".join(f"{info.name} {info}" for info in infos[:3]) + (", ..." if infos[3:] else "")

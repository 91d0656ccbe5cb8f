"""`check`: the same stages as in a test, for a graph without a torch model."""

from __future__ import annotations

import contextlib
import math
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

from ..backends.registry import builtin_backends
from ..backends.worker import Session, Worker
from ..case import Case
from ..compare import Array, Arrays, Comparison, compare_outputs
from ..diagnose.blame import family_of
from ..diagnose.clinic import diagnosed
from ..diagnose.subject import Subject
from ..execute import execute
from ..graph.model import Graph, read_model
from ..graph.validate import check_graph
from ..progress import Progress
from ..report.account import account
from ..report.formats import clear_report_paths, write_report
from ..result import Cell, Stage, Status
from ..settings import Settings, diagnose_seconds
from ..text import one_line, unknown_name
from ..tolerance import Tolerance
from ..verdict import Judge
from ..workshop import Workshop
from . import BadInput
from .inspect import open_graph
from .reports import print_matrix
from .samples import Sample, from_files, generated

_REFERENCES = {"ort": "unoptimised onnxruntime", "onnx": "the ONNX reference"}


def check(options: Namespace) -> int:
    settings, tolerances = _settings(options), _tolerances(options)
    clear_report_paths(options.report)
    graph = open_graph(options.model)
    for value in read_model(graph.path).graph.output:
        if value.type.WhichOneof("value") not in (None, "tensor_type"):
            raise BadInput(f"output '{value.name}' is not a tensor, and only those can be compared")
    if options.inputs and options.shape:
        raise BadInput("--shape is for generated inputs, and does not go with --inputs")
    samples = from_files(graph, options.inputs, options.outputs) or [
        generated(graph, options.shape, options.seed)
    ]
    with contextlib.closing(Workshop(settings, builtin_backends(), _show_progress)) as workshop:
        for worker in workshop.selected.values():
            worker.launch()
        bare = _BareGraph(graph, samples, tolerances, workshop, options.reference)
        cells = [bare.cell(backend) for backend in settings.backends]
    for cell in cells:
        if cell.status.is_red:
            print(account(cell), end="\n\n")
    print_matrix(cells)
    for path in options.report:
        write_report(path, cells)
    if all(cell.status is Status.SKIP for cell in cells):
        raise BadInput(f"nothing was checked: {cells[0].message}")
    return int(any(cell.status.is_red for cell in cells))


class _BareGraph:
    def __init__(
        self,
        graph: Graph,
        samples: Sequence[Sample],
        tolerances: Sequence[Tolerance],
        workshop: Workshop,
        reference: str | None,
    ) -> None:
        self._graph, self._samples, self._tolerances = graph, samples, tolerances
        self._workshop = workshop
        self._references = [_REFERENCES[reference]] if reference else list(_REFERENCES.values())
        self._results: dict[str, list[Arrays] | str] = {}  # of each reference, or why it has none

    def cell(self, backend: str) -> Cell:
        graph, worker = self._graph, self._workshop.workers[backend]
        progress = Progress(opset=graph.opset)
        judge = Judge(graph.path.as_posix(), backend, self._workshop.settings.seed)
        if not worker.backend.is_installed():
            return judge.cell(
                Progress(skipped=f"{backend} is not installed; {worker.backend.install_hint}")
            )
        cases: list[Case] = []
        reference = None
        with progress.recording():
            progress.runtime = worker.runtime()
            with progress.stage(Stage.VALIDATE):
                check_graph(graph)
            with progress.stage(Stage.REFERENCE):
                reference, cases = self._cases(worker, progress)
            execute(worker, graph, cases, progress, lambda _: False)
        cell = judge.cell(progress)
        if cell.status is Status.PASS and not all(case.expected for case in cases):
            reason = "it ran, but there is nothing to compare with. Give --inputs and --outputs"
            return replace(cell, status=Status.SKIP, message=reason)
        if cell.stage is Stage.RUN and self._samples[0].name == "generated":
            advice = "generated inputs may be outside the model's domain: try --inputs"
            cell = replace(cell, notes=(*cell.notes, advice))
        if cell.status is not Status.FAIL or not cell.faults[0].is_excusable:
            return cell
        outputs = progress.wrong_outputs.get(cell.faults[0].probe)
        subject = Subject(
            cell, worker, graph, cases, outputs=outputs, log=progress.log, reference=reference
        )
        return diagnosed(subject, self._workshop, lambda _, answer: answer())

    def _cases(self, worker: Worker, progress: Progress) -> tuple[Worker | None, list[Case]]:
        samples, reference = self._samples, None
        if not self._graph.inputs:
            progress.notes.append("the graph has no inputs, so it always computes the same result")
        elif samples[0].name == "generated":
            progress.notes.append(f"on {self._case(samples[0]).description}")
        if any(sample.expected is None for sample in samples):
            obstacles = []
            for name in self._references:
                witness = self._workshop.witnesses[name]
                # A runtime that is compared with itself would pass whatever it does.
                results = (
                    "is the same runtime"
                    if family_of(witness) == family_of(worker)
                    else self._run(name)
                )
                if isinstance(results, str):
                    obstacles.append(f"{name} {results}")
                    continue
                progress.notes.append(f"the expected outputs are those of {name}")
                pairs = zip(samples, results, strict=True)
                samples, reference = (
                    [replace(s, expected=s.expected or r) for s, r in pairs],
                    witness,
                )
                break
            else:
                progress.notes.append(f"there is no reference: {'; '.join(obstacles)}")
        return reference, list(map(self._case, samples))

    def _run(self, name: str) -> list[Arrays] | str:
        if name not in self._results:
            attempt = Progress()
            with (
                attempt.recording(),
                Session(self._workshop.witnesses[name], self._graph.path) as session,
            ):
                session.load()
                self._results[name] = [self._named(session.run(s.feed)) for s in self._samples]
            if name not in self._results:
                why = attempt.skipped or attempt.faults[0].message.partition("\n")[0]
                self._results[name] = f"cannot run it ({why})"
        return self._results[name]

    def _case(self, sample: Sample) -> Case:
        expected = sample.expected or {}

        def compare(outputs: Sequence[Array]) -> Comparison:
            actual = self._named(outputs) if expected else {}
            return compare_outputs(actual, expected, probe=sample.name, tolerances=self._tolerances)

        return Case(sample.name, sample.feed, expected, expected, {n: n for n in expected}, compare)

    def _named(self, outputs: Sequence[Array]) -> Arrays:
        return {info.name: array for info, array in zip(self._graph.outputs, outputs, strict=True)}


def _settings(options: Namespace) -> Settings:
    known = builtin_backends()
    names = options.backends.replace(",", " ").split()
    for name in names or [""]:
        if name not in (*known, "all"):
            raise BadInput(unknown_name("backend", name, [*known, "all"]))
    if "all" in names:
        names += [name for name, backend in known.items() if backend.is_installed()]
    if not 0 < options.timeout < math.inf:
        raise BadInput(f"--timeout must be a positive number, not {options.timeout:g}")
    try:
        seconds = diagnose_seconds(options.diagnose)
    except ValueError as error:
        raise BadInput(f"--diagnose {error}") from None
    return Settings(
        backends=tuple(name for name in dict.fromkeys(names) if name != "all"),
        seed=options.seed,
        timeout=options.timeout,
        diagnose_seconds=seconds,
        artifacts=options.artifacts or Settings().artifacts,
        wants_artifacts=options.artifacts is not None,
    )


def _tolerances(options: Namespace) -> list[Tolerance]:
    figures = (options.rtol, options.atol, options.min_cosine)
    try:
        return [Tolerance(*figures)] if figures != (None, None, None) else []
    except ValueError as error:
        raise BadInput(str(error)) from None


def _show_progress(line: str) -> None:
    print(one_line(line), file=sys.stderr)

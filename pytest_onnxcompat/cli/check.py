"""`check`: the same stages as in a test, for a graph without a torch model."""

from __future__ import annotations

import contextlib
import re
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ..backends.pool import WorkerPool
from ..core.outcome import Outcome
from ..core.progress import show_progress
from ..core.result import Cell, Stage, Status
from ..core.row import Row
from ..core.tolerance import Tolerance
from ..graph.model import read_model
from ..pipeline import stages
from ..pipeline.bare import BareGraph
from ..pipeline.resources import Resources
from ..report.formats import clear_report_paths
from ..transforms.applying import read_in_order
from ..verdict.judge import Judge
from . import BadInput
from .generated import generated
from .inputs import from_files
from .inspect import open_graph
from .running import load_metric, publish, read_settings
from .selection import report_unmet, select_backends

_REFERENCES = {"ort": "unoptimised onnxruntime", "onnx": "the ONNX reference"}


def check(options: Namespace) -> int:
    selection = select_backends(options)
    settings = read_settings(options, selection)._replace(seed=options.seed)
    tolerances = _tolerances(options)
    clear_report_paths(options.report)
    graph = open_graph(options.model)
    for value in read_model(graph.path).graph.output:
        if value.type.WhichOneof("value") not in (None, "tensor_type"):
            raise BadInput(f"output '{value.name}' is not a tensor, and only those can be compared")
    if options.inputs and options.shape:
        raise BadInput("--shape is for generated inputs, and does not go with --inputs")
    with _published_if_interrupted(options.report) as keep, contextlib.ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="onnxcompat-")))
        resources = Resources(settings, selection.known, show_progress)
        cleanup.callback(resources.close)
        bare = _bare_graph(options, scratch, resources.pool)
        resources.pool.install(show_progress)
        for worker in resources.pool.selected.values():
            worker.launch()
        row = Row(options.model.as_posix())
        checked = []
        for name in settings.backends:
            checked.append(_cell(bare, row, name, tolerances, resources, keep))
            keep(checked[-1][0])
    cells = [cell for cell, _ in checked]
    publish(cells, options.report)
    is_red = any(cell.status.is_red and cell.stage is not Stage.REFERENCE for cell in cells)
    if report_unmet(cells, settings.required) or is_red:
        return 1
    for cell, is_undecided in checked:
        if cell.stage is Stage.REFERENCE:  # a metric that does not fit, or that raises
            raise BadInput(cell.message)
        if is_undecided:
            raise BadInput(f"{cell.backend} is {cell.message}")
    if all(cell.status is Status.SKIP for cell in cells):
        raise BadInput(f"nothing was checked: {cells[0].message}")
    return 0


@contextlib.contextmanager
def _published_if_interrupted(reports: Sequence[Path]) -> Iterator[stages.Keep]:
    found: dict[str, Cell] = {}
    try:
        yield lambda cell: found.update({cell.backend: cell})
    except KeyboardInterrupt:
        publish([*found.values()], reports, "the check was interrupted")
        raise


def _bare_graph(options: Namespace, scratch: Path, pool: WorkerPool) -> BareGraph:
    graph, repairs = read_in_order(options.model, scratch)
    references, shipped = [*_REFERENCES.values()], None
    if options.reference in _REFERENCES:
        references = [_REFERENCES[options.reference]]
    elif options.reference:
        if not Path(options.reference).is_file():
            raise BadInput(
                f"--reference takes ort, onnx or a file, and there is no {options.reference}"
            )
        if options.outputs:
            raise BadInput("--outputs and a --reference file both say what is right: give one")
        (own := scratch / "reference").mkdir()
        shipped, graph = graph, read_in_order(Path(options.reference), own)[0]
        references = references[:1]
    given = from_files(graph, options.inputs, options.outputs)
    cases = given or [generated(graph, options.shape, options.seed, pool)]
    return BareGraph(graph, cases, pool, references, not given, shipped, repairs)


def _cell(
    bare: BareGraph,
    row: Row,
    backend: str,
    tolerances: Sequence[Tolerance],
    resources: Resources,
    keep: stages.Keep,
) -> tuple[Cell, bool]:
    """The cell, and whether the runtimes disagree so that there is no verdict."""
    worker = resources.pool.workers[backend]
    settings = resources.settings
    judge = Judge(row, backend, settings.seed, is_strict=settings.is_strict, dashes=settings.dashes)
    if not worker.backend.is_installed():
        reason = f"{backend} is not installed; {worker.backend.install_hint}"
        return judge.cell(Outcome(skipped=reason)), False
    cell, executed = stages.check(bare.prepare(worker, tolerances), judge, resources, keep)
    if executed.outcome.error:
        raise executed.outcome.error
    if cell.stage is Stage.RUN and bare.are_generated:
        advice = "the generated inputs may be invalid for this model: give real ones with --inputs"
        cell = replace(cell, notes=(*cell.notes, advice))
    return cell, executed.is_undecided


def _tolerances(options: Namespace) -> list[Tolerance]:
    keys = ("rtol", "atol", "min_cosine", "axis", "min_agreement", "at_least")
    given = {key: getattr(options, key) for key in keys if getattr(options, key) is not None}
    given |= {"metric": load_metric(options.metric)} if options.metric else {}
    try:
        return [Tolerance(**given)] if given else []
    except ValueError as error:  # which names the keywords of the marker
        keyword = rf"\b({'|'.join(keys)}|metric)\b"
        message = re.sub(keyword, lambda found: f"--{found[0].replace('_', '-')}", str(error))
        raise BadInput(message) from None

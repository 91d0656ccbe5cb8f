"""`check`: the same check as in a test, for a model that is a file."""

from __future__ import annotations

import ast
import contextlib
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ..cache.shared import Shared
from ..core.outcome import Outcome
from ..core.progress import show_progress, ticking
from ..core.recording import EVALUATOR
from ..core.result import Cell, Party, Stage, Status
from ..core.row import Row
from ..core.tolerance import Tolerance
from ..execute.backend import Prepared
from ..files.arguments import FileRequest
from ..pipeline import stages
from ..pipeline.of_file import prepare_file
from ..pipeline.preparation import Context
from ..pipeline.resources import Resources
from ..report.formats import clear_report_paths
from ..verdict.judge import Judge
from . import BadInput
from .inputs import from_files, read_limits, read_shapes
from .inspect import open_graph
from .running import load_metric, publish, read_settings
from .selection import known_backends, report_unmet

_REFERENCES = {"ort": "unoptimised onnxruntime", "onnx": EVALUATOR}
_ADVICE = ("faults", "goals", "hint", "message", "notes", "reason", "rule_out", "unchecked")
# Advice names the keywords of a test. These are the options that stand for them.
_OPTIONS = {
    r"\bprobes=(?!\S*[\[\]])": "--inputs",
    r"\branges=(\{[^{}]*\})": r'--ranges="\1"',
    r"(?<!-)\branges=": "--ranges",
    r"\beffort=(\d+)": r"--effort=\1",
    r"(?<!-)\beffort=": "--effort",
    r"\ban input (\S+)\[(\S*)\]": r"--shape \1=\2",
    r"\bDim\(\.\.\., max=\)": "--max",
    r"\bDim\(\.\.\., min=, max=\) in dynamic_shapes=": "--min or --max",
    r"\bauto_probes=False": "--no-probes",
    r"\bauto_probes is off": "--no-probes is given",
}


def check(options: Namespace) -> int:
    known = known_backends(options.backends_from)
    settings = read_settings(options, known)._replace(seed=options.seed)
    tolerances = _tolerances(options)
    clear_report_paths(options.report)
    request, row = _request(options), Row(options.model.as_posix())
    with _published_if_interrupted(options.report) as keep, contextlib.ExitStack() as cleanup:
        cleanup.enter_context(ticking(row.label))
        resources = Resources(settings, known)
        cleanup.callback(resources.close)
        resources.pool.launch(show_progress)
        shared = Shared(resources.exports, row.test, row.key)
        resources.exports.alone.update([] if settings.backends[1:] else [row.test])
        context = Context(resources, settings.seed, shared, (), tolerances, settings.backends)
        prepared, checked = prepare_file(request, context, cleanup), []
        for fault in prepared.outcome.faults[:1]:
            if not prepared.outcome.error and (
                fault.party is Party.TEST or not fault.is_about_model
            ):
                raise BadInput(_with_options(fault.message))
        for name in settings.backends:
            checked.append(_cell(prepared, row, name, resources, keep, not options.inputs))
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


def _request(options: Namespace) -> FileRequest:
    model, shipped, runtime = options.model, None, _REFERENCES.get(options.reference)
    if options.inputs and options.shape:
        raise BadInput("--shape is for generated inputs, and does not go with --inputs")
    if options.reference and not runtime:
        if not Path(options.reference).is_file():
            raise BadInput(
                f"--reference takes ort, onnx or a file, and there is no {options.reference}"
            )
        if options.outputs:
            raise BadInput("--outputs and a --reference file both say what is right: give one")
        model, shipped = Path(options.reference), options.model
    if not 0 < options.effort < float("inf"):
        raise BadInput(f"--effort must be a positive number, not {options.effort}")
    try:
        ranges = options.ranges and ast.literal_eval(options.ranges)
    except (ValueError, SyntaxError):
        raise BadInput(
            f"--ranges takes \"{{'image': (0, 255)}}\", not {options.ranges!r}"
        ) from None
    is_described = options.inputs or options.outputs or options.shape
    graph = open_graph(model) if is_described or not model.is_file() else None
    return FileRequest(
        model,
        shipped,
        auto_probes=not options.no_probes,
        ranges=ranges,
        effort=options.effort,
        cases=from_files(graph, options.inputs, options.outputs) if graph else (),
        shapes=read_shapes(graph, options.shape) if graph else {},
        smallest=read_limits("--min", options.min),
        largest=read_limits("--max", options.max),
        runtime=runtime,
    )


def _with_options(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_options(part) if key in _ADVICE else part for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_options, value))
    for keyword, option in _OPTIONS.items() if isinstance(value, str) else ():
        value = re.sub(keyword, option, value)
    return value


def _cell(
    prepared: Prepared,
    row: Row,
    backend: str,
    resources: Resources,
    keep: stages.Keep,
    are_generated: bool,
) -> tuple[Cell, bool]:
    """The cell, and whether the runtimes disagree so that there is no verdict."""
    worker = resources.pool.workers[backend]
    settings = resources.settings
    judge = Judge(row, backend, settings.seed, is_strict=settings.is_strict, dashes=settings.dashes)
    if not worker.backend.is_installed():
        reason = f"{backend} is not installed; {worker.backend.install_hint}"
        return judge.cell(Outcome(skipped=reason)), False
    cell, executed = stages.check(prepared, judge, resources, keep)
    if executed.outcome.error:
        raise executed.outcome.error
    if cell.stage is Stage.RUN and are_generated:
        advice = "the generated inputs may be invalid for this model: give real ones with --inputs"
        cell = replace(cell, notes=(*cell.notes, advice))
    return msgspec.convert(_with_options(msgspec.to_builtins(cell)), Cell), executed.is_undecided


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

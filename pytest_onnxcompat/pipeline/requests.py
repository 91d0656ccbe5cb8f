"""From the keywords of a check to its preparation, where the model is a torch model."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from functools import partial
from typing import Any

from ..core.outcome import OWN, REDRAWN, Outcome, Tracker
from ..core.result import EXPORTERS, mistake
from ..core.text import function_name, unknown_name
from ..execute.backend import Prepared
from ..generation.trace import check_can_generate, one_call
from ..model.request import ExportSettings, OwnExporter, Request
from ..model.weights import redrawn_weights
from ..verdict.stars import with_code
from .generation import prepare_generation
from .plan import Variant
from .preparation import Context
from .prepare import prepare
from .resources import Resources
from .retry import Prepare, with_retry


def prepare_model(
    variant: Variant,
    context: Context,
    cleanup: contextlib.ExitStack,
    *,
    redraw_weights: bool = False,
    **arguments: Any,
) -> Prepared:
    """Redrawn weights stay until `cleanup` ends."""
    __tracebackhide__ = True
    is_generation = "max_new_tokens" in arguments
    with Tracker() as reading:  # a mistake in the arguments is a cell like any other
        reading.add(weights=REDRAWN if redraw_weights else OWN)
        request = request_of(variant, context.resources, **arguments)
        reading.outcome += asked(request)
        if is_generation:
            check_can_generate(request.model, request.kwargs, request.max_new_tokens)
        if redraw_weights:
            sample = one_call(request) if is_generation else request
            cleanup.enter_context(redrawn_weights(sample, context.seed))
    if reading.outcome.faults:
        return Prepared(reading.outcome)
    stage = partial(_quoting_code, prepare_generation if is_generation else prepare)
    prepared = with_retry(stage, request, context)
    return replace(prepared, outcome=reading.outcome + prepared.outcome)


def request_of(
    variant: Variant,
    resources: Resources,
    *,
    exporter: Any,
    opset: int | None,
    export_options: Any,
    onnx_model: Any,
    **arguments: Any,
) -> Request:
    if onnx_model is not None:
        if exporter or opset or export_options:
            raise mistake("onnx_model= takes the place of exporter=, opset= and export_options=")
        return Request(source=onnx_model, **arguments)
    chosen = variant.exporter or EXPORTERS[0] if exporter is None else exporter
    if not resources.is_torchs(chosen):
        own = _own_exporter(chosen, resources)
        # Where only the run lists this exporter, these are for the test's other rows.
        is_listed = exporter is None and variant.exporter
        if not is_listed and (opset or export_options):
            raise mistake(
                f"opset= and export_options= are for torch's exporters, not for '{own.name}'"
            )
        return Request(source=own, **arguments)
    settings = ExportSettings(
        chosen,
        variant.opset if opset is None else opset,
        export_options or {},
        resources.settings.export_timeout,
        resources.cache,
    )
    return Request(source=settings, **arguments)


def _own_exporter(chosen: Any, resources: Resources) -> OwnExporter:
    known, timeout = resources.exporters, resources.settings.export_timeout
    if callable(chosen):  # a registered function keeps the name that markers know it by
        name = next((n for n in known if known[n] is chosen), function_name(chosen))
        return OwnExporter(name, chosen, timeout)
    if not isinstance(chosen, str) or chosen not in known:
        problem = unknown_name("exporter", chosen, [*EXPORTERS, *known])
        raise mistake(f"{problem}, or give a function")
    return OwnExporter(chosen, known[chosen], timeout)


def _quoting_code(stage: Prepare, request: Request, context: Context) -> Prepared:
    """The stars get the code of the lines that they name here, since a replay has no source."""
    __tracebackhide__ = True
    prepared = stage(request, context)
    if not (comparer := prepared.comparer):
        return prepared
    goals = (replace(g, reason=g.reason and with_code(g.reason)) for g in comparer.recording.goals)
    recording = replace(comparer.recording, goals=tuple(goals))
    return replace(prepared, comparer=replace(comparer, recording=recording))


def asked(request: Request) -> Outcome:
    return Outcome(request.exporter, request.settings.opset if request.settings else None)

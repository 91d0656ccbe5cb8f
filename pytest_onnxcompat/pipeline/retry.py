"""The stage `prepare` once more, for a request with a remedy's change."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from ..core.outcome import Outcome
from ..core.text import describe_error
from ..diagnose.failed_check import Repeatable
from ..execute.backend import Prepared
from ..model.request import Request
from ..transforms.chain import Transform, chain_name
from .preparation import Context

if TYPE_CHECKING:  # a green run never needs these
    from ..diagnose.remedies.change import Change, Trial
    from ..diagnose.remedies.exporting import Model

Prepare = Callable[[Request, Context], Prepared]


def with_retry(prepare: Prepare, request: Request, context: Context) -> Repeatable:
    __tracebackhide__ = True
    prepared = prepare(request, context)
    return Repeatable(**vars(prepared), retry=TorchRetry(prepare, request, context, prepared))


class TorchRetry:
    def __init__(self, prepare: Prepare, request: Request, context: Context, first: Prepared):
        self._prepare, self._request, self._context = prepare, request, context
        source = first.comparer.recording.untransformed if first.comparer else None
        self._exported = source.graph if source else first.graph
        self.has_own_assertions = request.has_own_assertions
        # The later backends of a test take no time over the export, since they share it.
        spent, of_row = sum(first.outcome.seconds.values()), context.shared
        self.seconds = replace(of_row, key=of_row.row).remember("seconds", lambda: spent)

    @cached_property
    def _model(self) -> Model:
        from ..diagnose.remedies.exporting import Model

        return Model(self._request, self._exported)

    def changes(self, trial: Trial) -> Iterator[Change]:
        from ..diagnose.remedies.of_model import CATALOGUE

        return CATALOGUE.changes(self._model, trial)

    def keywords(self, change: Change) -> dict[str, str]:
        return self._model.keywords(change)

    def can_write(self, change: Change) -> bool:
        return self._model.can_write(change)

    def source(self, change: Change) -> str:
        from ..diagnose.remedies.export_source import export_source

        return export_source(self._model, change)

    def prepare(self, change: Change, chain: Sequence[Transform], seconds: float) -> Prepared:
        # A second reading would give nothing, and the check would pass for being shorter.
        if any(isinstance(calls, Iterator) for calls in (self._request.data, self._request.steps)):
            return Prepared(Outcome(skipped="data= or steps= can be read only once: give a list"))
        shared = self._context.shared  # so the backends of a test share their trial exports too
        row = shared.row and f"{shared.row} {replace(change, steps=(), odds=None, options={})}"
        tolerances = [t for t in self._context.tolerances if t.is_for(chain_name(chain))]
        context = replace(self._context, shared=replace(shared, row=row))
        context = replace(context, chain=chain, tolerances=tolerances, waiting=())
        try:
            with self._model.pasted(change, self.source(change)) as request:
                request = replace(request, trial_seconds=seconds, replaces=self._exported)
                prepared = self._prepare(request, context)
        except Exception as error:  # such as a model that cannot be copied
            return Prepared(Outcome(skipped=describe_error(error, lines=1)))
        return replace(prepared, outcome=Outcome(request.exporter) + prepared.outcome)

"""The stage `prepare` once more, for a request with a remedy's change."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..core.outcome import Outcome
from ..core.result import EXPORTERS
from ..core.text import describe_error
from ..execute.backend import Prepared
from ..model.eager.runs import cloned, tolerating_failure
from ..model.request import Request
from ..transforms.builtin import BUILT_IN
from ..transforms.chain import read_chain
from .live import TorchModel
from .prepare import Context, prepare

if TYPE_CHECKING:  # a green run never needs these
    from ..diagnose.failed_check import FailedCheck
    from ..diagnose.remedies.change import Change
    from ..diagnose.remedies.of_model import ModelChanges
    from ..diagnose.remedies.trials import Trial

Prepare = Callable[[Request, Context], Prepared]
_NAMES_OF_THE_WHOLE = ("input_names", "output_names")


def with_retry(prepare: Prepare, request: Request, context: Context) -> Prepared:
    __tracebackhide__ = True
    prepared = prepare(request, context)
    return replace(prepared, retry=TorchRetry(prepare, request, context, prepared))


class TorchRetry:
    def __init__(self, prepare: Prepare, request: Request, context: Context, first: Prepared):
        self._prepare, self._request, self._context = prepare, request, context
        self._graph = first.graph
        source = first.comparer.recording.untransformed if first.comparer else None
        self._exported = source.graph if source else first.graph
        self.has_own_assertions = request.auto_probes is None and not request.max_new_tokens
        self.transforms = context.resources.transforms
        self.replaced = {*self.transforms, *context.resources.exporters} & {*BUILT_IN, *EXPORTERS}
        # The later backends of a test take no time over the export, since they share it.
        spent = sum(first.outcome.seconds.values())
        self.seconds = first.shared.remember("seconds", lambda: spent) if first.shared else spent

    @cached_property
    def _model(self) -> ModelChanges:
        from ..diagnose.remedies.of_model import ModelChanges

        return ModelChanges(self._request, self._graph)

    def changes(self, trial: Trial, suspects: Sequence[str]) -> Iterator[Change]:
        return self._model.changes(trial, suspects)

    def completed(self, change: Change) -> Change:
        return self._model.completed(change)

    def prepare(self, change: Change, export_seconds: float) -> Prepared:
        # A second reading would give nothing, and the check would pass for being shorter.
        if any(isinstance(calls, Iterator) for calls in (self._request.data, self._request.steps)):
            return Prepared(Outcome(skipped="data= or steps= can be read only once: give a list"))
        shared = self._context.shared  # so the backends of a test share their trial exports too
        row = shared.row and f"{shared.row} {change.statements} {change.arguments} {change.script}"
        context = replace(self._context, shared=replace(shared, row=row))
        if "transform" in change.keywords:  # here, since the probes depend on it and calibrate it
            chain = read_chain(ast.literal_eval(change.keywords["transform"]), BUILT_IN)
            context = replace(context, chain=chain)
        try:
            with self._model.pasted(change) as request:
                request = replace(request, trial_seconds=export_seconds, replaces=self._exported)
                prepared = self._prepare(request, context)
        except Exception as error:  # such as a model that cannot be copied
            return Prepared(Outcome(skipped=describe_error(error, lines=1)))
        return replace(prepared, outcome=Outcome(request.exporter) + prepared.outcome)

    def prepare_module(self, name: str, failed: FailedCheck, seconds: float) -> Prepared | None:
        """A check of one module, on what it is first given in the failing case."""
        from ..diagnose.remedies.change import Change

        if not (settings := self._request.settings) or not isinstance(failed.live, TorchModel):
            return None
        reference, calls = failed.live.reference, list[Any]()

        def note_first_call(_: object, args: Any, kwargs: Any) -> None:
            if not calls:
                calls.append(cloned((args, kwargs)))

        with tolerating_failure():  # as for a scripted module, which takes no hooks
            module = reference.eager.root.get_submodule(name)
            with module.register_forward_pre_hook(note_first_call, with_kwargs=True, prepend=True):
                reference.eager.run(reference.tensors(failed.case))
        if not calls:
            return None
        options = {k: v for k, v in settings.options.items() if k not in _NAMES_OF_THE_WHOLE}
        (args, kwargs), source = calls[0], replace(settings, options=options)
        request = Request(module, args, kwargs, None, source, auto_probes=False)
        shared = replace(self._context.shared, row=None)
        context = replace(self._context, tolerances=(), shared=shared)
        retry = TorchRetry(prepare, request, context, Prepared(Outcome()))
        return replace(retry.prepare(Change(), seconds), retry=retry)

"""Reusing the search of an earlier run, once the model has been seen to behave as it did then.

The export's key covers only the way through the model that the example takes, and no key could
cover all the code and data that the other ways read. So the model is asked again. It is watched on
one input for each way that the search found and on every input that was refused, and is run on
every probe. A changed threshold, a new branch or another result shows in one of those calls, and
the search then starts afresh. What reuse saves is watching the other inputs, and perturbing them.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import pickle
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..cache.disk import EngineCache, engine_key
from ..cache.sources import source_digest
from ..core.attribution import WatcherError
from ..core.recording import Arrays, Case
from ..core.result import Goal
from ..model.reference import Reference
from .observe.observation import Observation
from .search import Search
from .ways import MOST_BYTES, Question


class Probes(NamedTuple):
    cases: tuple[Case, ...] = ()
    second_round: tuple[Case, ...] = ()
    goals: tuple[Goal, ...] = ()
    notes: tuple[str, ...] = ()


class _Earlier(NamedTuple):
    given: list[Observation]  # of the user's own cases
    answers: list[tuple[Question, object]]
    probes: Probes  # without their outputs, which are never taken from the cache
    outputs: dict[str, str]  # a digest for each probe


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor is copied, since a view such as `data[:2]` would take all of `data` along."""
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def key_of(search: Search, export_key: str | None) -> str | None:
    """None for a search that is not to be kept."""
    reference, request = search.reference, search.reference.request
    # Only the model is asked again, so a search that also runs other code is not reused.
    is_plain = not (request.postprocess or request.part or reference.carry or search.is_blind)
    if not (export_key and request.auto_probes and is_plain):
        return None
    inputs = [(case.name, _digest(case.inputs)) for case in reference.given]
    axes = [replace(axis, declared=None) for axis in reference.axes]
    settings = reference.eager.seed, search.effort, search.leaves_range, reference.ranges
    ours = source_digest("pytest_onnxcompat", "probes", "compare", "core")
    return engine_key(export_key, "search", inputs, axes, settings, ours)


def keep(search: Search, key: str, probes: Probes) -> None:
    cases = (*probes.cases, *probes.second_round)
    size = sum(array.nbytes for case in cases for array in case.inputs.values())
    if size + search.ways.size > MOST_BYTES or search.reference.eager.watcher_errors:
        return
    first, second = (tuple(replace(case, outputs={}) for case in part) for part in probes[:2])
    earlier = _Earlier(
        _given(search),
        list(search.ways.answers.values()),
        probes._replace(cases=first, second_round=second),
        {case.name: _digest(case.outputs) for case in cases},
    )
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
        _Pickler(stored := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(earlier)
        _cache(search).put(key, stored.getvalue())


def read(search: Search, key: str) -> bytes | None:
    return _cache(search).get(key)


def confirmed(search: Search, stored: bytes) -> Probes | None:
    """Its probes with today's outputs, or None unless the model still does all that it did."""
    with contextlib.suppress(Exception, WatcherError):  # as for a probe that now raises
        earlier: _Earlier = pickle.loads(stored)
        answers = (ask(search) == answer for ask, answer in earlier.answers)
        if earlier.given == _given(search) and all(answers):
            first, second = (
                tuple(_with_outputs(search.reference, case) for case in part)
                for part in earlier.probes[:2]
            )
            if {case.name: _digest(case.outputs) for case in (*first, *second)} == earlier.outputs:
                return earlier.probes._replace(cases=first, second_round=second)
    return None


def _with_outputs(reference: Reference, case: Case) -> Case:
    tensors = reference.tensors(case)
    with reference.eager.bounded_calls():
        results = reference.eager.call_again(reference.call.copies(tensors))
    return replace(case, outputs=reference.case(case.name, tensors, results, copy=False).outputs)


def _given(search: Search) -> list[Observation]:
    return [trial.seen for trial in search.trials[: len(search.reference.given)]]


def _cache(search: Search) -> EngineCache:
    settings = search.reference.request.settings
    assert settings is not None
    assert settings.cache is not None
    return settings.cache


def _digest(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name, array in arrays.items():
        digest.update(ascii((name, array.dtype, array.shape)).encode())
        digest.update(array.reshape(-1).view("uint8").data)
    return digest.hexdigest()

"""From markers to records, with every argument checked."""

from __future__ import annotations

import json
import operator
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from typing import Any

import pytest
from packaging.requirements import InvalidRequirement, Requirement

from ..backends.base import Backend
from ..backends.options import with_options
from ..core.result import Cause, Stage
from ..core.text import name_matches, unknown_name
from ..core.tolerance import Tolerance
from ..pipeline.plan import Plan
from ..verdict.gaps import Gap
from ..verdict.markers import Marker


def markers_of(item: pytest.Item, known: Mapping[str, Backend]) -> list[Marker]:
    """The item's markers for all backends, the closest first. Raises ValueError for a bad one."""
    found = []
    for node in reversed(item.listchain()):
        # Within one node pytest lists the nearest decorator first, but a parameter's marks last.
        of_parameter = getattr(getattr(node, "callspec", None), "marks", [])
        marks = [mark for mark in node.own_markers if mark.name in _KINDS]
        for mark in sorted(marks, key=lambda mark: not any(mark is m for m in of_parameter)):
            field, parse = _KINDS[mark.name]
            try:
                _check_backends(mark.args, known)
                found.append(Marker(tuple(mark.args), **{field: parse(mark.kwargs)}))
                _check_options(found[-1], known)
            except ValueError as error:
                raise ValueError(f"{mark.name}: {error}") from None
    return found


def has_more(item: pytest.Item, plan: Plan) -> bool:
    """Whether the item has been given a marker of ours since its plan was made."""
    return plan.has_cells and sum(m.name in _KINDS for m in item.iter_markers()) > len(plan.markers)


def skip_marks(item: pytest.Item) -> int:
    """pytest's own."""
    return sum(mark.name in ("skip", "skipif") for mark in item.iter_markers())


def _check_backends(patterns: Collection[Any], known: Collection[str]) -> None:
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ValueError(f"name each backend as a string of its own, not {pattern!r}")
        # A marker may name a release that this run does not.
        if not any(name_matches(name, pattern.partition("==")[0]) for name in known):
            raise ValueError(unknown_name("backend", pattern, known))


def _gap(keywords: Mapping[str, Any]) -> Gap:
    _check_keywords(keywords, [field.name for field in fields(Gap)])
    given = {key: value for key, value in keywords.items() if value is not None}
    given["reason"] = _reason(given)
    if type(given.get("probe")) is int:
        given["probe"] = f"probes[{given['probe']}]"
    if given.get("stage") == Stage.REFERENCE:
        raise ValueError("a failure at stage 'reference' is the test's own, and no gap covers it")
    for key, choices in (("stage", list(Stage)[1:]), ("cause", Cause)):
        if key in given:
            by_name = {str(choice): choice for choice in choices}
            if not isinstance(given[key], str) or given[key] not in by_name:
                raise ValueError(unknown_name(key, given[key], by_name))
            given[key] = by_name[given[key]]
    strings = dict.fromkeys(["name", "probe", "output", "match", "exporter", "transform"], str)
    for key, kind in {"strict": bool, "opset": int, **strings}.items():
        if key in given and type(given[key]) is not kind:
            raise ValueError(f"{key} must be of type {kind.__name__}, not {given[key]!r}")
    try:
        re.compile(given.get("match", ""))
    except re.error as error:
        raise ValueError(f"match={given['match']!r} is not a regular expression: {error}") from None
    return Gap(**{**given, "affects": _requirements(given.get("affects", ()))})


def _requirements(affects: Any) -> tuple[Requirement, ...]:
    try:
        return tuple(map(Requirement, [affects] if isinstance(affects, str) else affects))
    except (InvalidRequirement, TypeError):
        raise ValueError(
            f"affects must be a requirement such as 'apache-tvm<0.28', or a list of them, "
            f"not {affects!r}"
        ) from None


def _tolerance(keywords: Mapping[str, Any]) -> Tolerance:
    _check_keywords(keywords, [field.name for field in fields(Tolerance)])
    return Tolerance(**keywords)


def _skip_reason(keywords: Mapping[str, Any]) -> str:
    _check_keywords(keywords, ["reason"])
    return _reason(keywords)


def _options(keywords: Mapping[str, Any]) -> Any:
    """As a replay will read them."""
    if not keywords:
        raise ValueError("give at least one option, such as static_shapes=True")
    try:
        return json.loads(json.dumps(keywords, allow_nan=False, default=_plain))
    except (TypeError, ValueError) as error:
        raise ValueError(f"an option must be numbers, text, lists or dicts: {error}") from None


def _plain(value: Any) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else operator.index(value)


def _check_options(marker: Marker, known: Mapping[str, Backend]) -> None:
    if marker.options and not marker.backends:
        raise ValueError('name the backend first, as in onnx_options("tvm", static_shapes=True)')
    patterns = [pattern.partition("==")[0] for pattern in marker.backends]
    for name, backend in known.items() if marker.options else ():
        try:
            if any(name_matches(name, pattern) for pattern in patterns):
                with_options(backend, marker.options or {})
        except ValueError as error:
            raise ValueError(f"for '{name}': {error}") from None


def _reason(keywords: Mapping[str, Any]) -> str:
    reason = keywords.get("reason")
    if not isinstance(reason, str) or not reason.strip():
        raise ValueError("reason= is required")
    return reason


def _check_keywords(keywords: Collection[str], known: Collection[str]) -> None:
    for keyword in keywords:
        if keyword not in known:
            raise ValueError(unknown_name("keyword", keyword, known))


_KINDS: dict[str, tuple[str, Callable[[Mapping[str, Any]], Any]]] = {
    "onnx_gap": ("gap", _gap),
    "onnx_tolerance": ("tolerance", _tolerance),
    "onnx_skip": ("skip_reason", _skip_reason),
    "onnx_options": ("options", _options),
}

"""What the exporters print, warn and raise: silenced, or cut down to what matters."""

from __future__ import annotations

import contextlib
import io
import logging
import re
import traceback
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ..core.exhaustion import machine_fault
from ..core.result import Cause, Fault, Stage
from ..core.text import excerpt
from ..graph.nodes import frames_in, users_line

_TORCH_OPERATOR = re.compile(
    r"(?:Exporting the operator '|No ONNX function found for <OpOverload\(op=')([\w:.]+)"
)
# torch has two ways of saying that a dynamic axis is static: for a `Dim`, and for an unnamed one.
_SUGGESTED_SIZE = re.compile(r"^\s*(\w+) = \d+$", re.MULTILINE)
_FOUND_STATIC = re.compile(r"static shape of (\d+) for dimension .*?shape\[(\d+)\]")
_BAKING_WARNINGS = ("Python number", "Python integer", "Python list", "Python float", "NumPy array")


@contextlib.contextmanager
def quietly() -> Iterator[list[warnings.WarningMessage]]:
    """Keep torch's chatter out of the run, and its warnings away from `filterwarnings = error`."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            without_structured_trace(),
            warnings.catch_warnings(record=True, action="always") as caught,
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield caught
    finally:
        logging.disable(disabled)


@contextlib.contextmanager
def without_structured_trace() -> Iterator[None]:
    """torch writes that trace, at some cost, as soon as its logger has a handler.

    pytest gives every logger one, but only the handler behind TORCH_TRACE is meant to listen.
    """
    trace = logging.getLogger("torch.__trace")
    handlers = trace.handlers
    trace.handlers = [h for h in handlers if type(h).__module__.startswith("torch")]
    try:
        yield
    finally:
        trace.handlers = handlers


def baked_constants(caught: Sequence[warnings.WarningMessage]) -> tuple[str, ...]:
    places = [
        users_line([(warning.filename, warning.lineno)])
        for warning in caught
        if warning.category.__name__ == "TracerWarning"
        and any(words in str(warning.message) for words in _BAKING_WARNINGS)
    ]
    return tuple(dict.fromkeys(filter(None, places)))


def export_fault(error: BaseException) -> Fault:
    """The root cause and the user's own line, out of several screens of advice and graph."""
    if lack := machine_fault(error, Stage.EXPORT):
        return lack
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    frames = [
        (frame.filename, frame.lineno or 0)
        for link in chain
        for frame in traceback.extract_tb(link.__traceback__)
    ]
    text = "\n".join(map(str, chain))
    # After tracing, no frame is the user's. The fx node being translated has their stack trace.
    variables = (f.f_locals for link in chain for f, _ in traceback.walk_tb(link.__traceback__))
    nodes = [v["node"] for v in variables if isinstance(v.get("node"), torch.fx.Node)]
    recorded = nodes[-1].meta.get("stack_trace") or "" if nodes else text
    source = users_line(frames) or users_line(frames_in(recorded))
    message = _cause(chain[-1]) + (f"\nat {source}" if source else "")
    operator = _TORCH_OPERATOR.search(text)
    # A line in a library, such as transformers, is not the user's to edit.
    is_editable = bool(source) and Path(str(source).rpartition(":")[0]).is_file()
    is_branch = is_editable and "Could not guard on data-dependent" in text
    hint = "write that line's branch with torch.where or torch.cond" if is_branch else None
    fault = Fault(Stage.EXPORT, Cause.ERROR, message, about=type(chain[-1]).__name__, hint=hint)
    # The operator has an ONNX function, which raised. There is no graph, so the node is torch's.
    is_mistranslated = any(type(link).__name__ == "GraphConstructionError" for link in chain)
    node = str(nodes[-1].target) if nodes and is_mistranslated else None
    unnamed = [(int(index), int(size)) for size, index in _FOUND_STATIC.findall(message)]
    fault = replace(fault, static_axes=(*_SUGGESTED_SIZE.findall(message), *unnamed))
    return replace(fault, operator=operator[1] if operator else None, source=source, node=node)


def overdue_fault(interruption: BaseException, seconds: float) -> Fault:
    frames = traceback.extract_tb(interruption.__traceback__)
    source = users_line([(frame.filename, frame.lineno or 0) for frame in frames])
    message = f"the export did not end within {seconds:g} s, and was stopped"
    hint = "if it is merely slow, raise pytest's --onnx-export-timeout"
    return Fault(Stage.EXPORT, Cause.TIMEOUT, message, hint=hint, source=source)


def _cause(error: BaseException) -> str:
    """torch puts the cause in a first paragraph, and advice for its own developers after it."""
    paragraph = str(error).strip().partition("\n\n")[0]
    return excerpt(f"{type(error).__name__}: {paragraph}", lines=5)

"""Sparing each export after the first a third of its time, without changing what it writes.

Every dynamo export lists onnxscript's functions, and asks each for the domain in its signature.
onnxscript answers by reading and parsing that function's source again, several hundred times.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any
from unittest import mock


@contextlib.contextmanager
def signatures_kept() -> Iterator[None]:
    from onnxscript import TracedOnnxFunction

    parse = TracedOnnxFunction.function_ir.__get__
    kept = property(lambda function: _parsed(parse, function, function.func.__code__))
    with mock.patch.object(TracedOnnxFunction, "function_ir", kept):
        yield


@cache
def _parsed(parse: Any, function: Any, code: object) -> Any:
    return parse(function)

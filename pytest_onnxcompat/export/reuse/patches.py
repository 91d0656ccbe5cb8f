"""Whether the exporter in this process is still the one that its files describe.

People mend an export by replacing a function, dropping a decomposition or a rewrite rule, or
raising a limit. None of that shows in a version, and all of it acts after the capture.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator, Mapping
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch

from ...cache.sources import location
from . import NotReusable
from .module_snapshot import ModuleSnapshot

# Code from elsewhere prevents reuse if it is patched into a module that takes part in an export.
# Beside those listed here, every private module of torch does, whatever a later torch calls it.
_PUBLIC = ("onnx.", "torch.export.", "torch.fx.", "torch.functional.")
# Except for these, which are built on GPU libraries.
_UNINVOLVED = ("torch._inductor.", "torch._native.", "torch._vendor.")
# These do not act on a captured program, and change with use or with the optional libraries.
_UNWATCHED = ("torch._dynamo.", "torch.onnx._internal.torchscript_exporter", "torch.onnx.symbolic_")
# The modules that translate. Their constants and tables go into the key, as their functions do.
_TRANSLATORS = ("onnxscript.", "onnx_ir.", "torch.onnx.")
_TABLES = "torch._decomp"
# The modules that decompositions call. Their functions go into the key, in case one was replaced.
_OPERATIONS = ("torch", "torch._refs", "torch.linalg", "torch.nn.functional")
# Libraries such as lightning wrap these of torch's functions, which few translations call.
_SELDOM_CALLED = ("compile", "load", "save")
_NOT_CONSULTED = ("Meta", "MPS", "CUDA")

# Cutting a graph imports a module of onnx-ir's on first use. If that were left to come between two
# exports, the second would have another key in a run that reuses the first.
ir.Graph([], [], nodes=[]).clone()

_snapshots: dict[str, ModuleSnapshot] = {}
# By a module's name and digest, the digest that it had before the exporter itself changed it.
# That is None if it was the exporter that imported the module.
_originals: dict[tuple[str, str], str | None] = {}


def check_not_customised() -> None:
    """Raises if code that no key describes has been patched into the exporter, or registered."""
    if torch.overrides.has_torch_function([torch.empty(0)]) or torch._C._len_torch_dispatch_stack():
        raise NotReusable("a torch function mode or dispatch mode is active")
    for kernel in torch.library._impls:  # such as "aten/add.Tensor/CPU"
        if kernel.startswith("aten/") and not _is_harmless(kernel):
            raise NotReusable(f"the kernel {kernel} was registered from outside torch")
    for name, snapshot in _current_snapshots(filter(_is_watched, list(sys.modules))):
        for attribute, culprit in snapshot.foreign.items():
            if name != "torch" or attribute not in _SELDOM_CALLED:
                raise NotReusable(_patched(f"{name}.{attribute}", culprit))


def tolerated_patches() -> dict[str, str]:
    """The functions of torch that are patched although that check has passed, and by whom."""
    return dict(next(_current_snapshots(iter(["torch"])))[1].foreign)


@contextlib.contextmanager
def noting_calls(patches: Mapping[str, str]) -> Iterator[list[str]]:
    """A translation that calls none of the tolerated patches does not depend on their code."""
    reached: list[str] = []

    def call(name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        reached.append(_patched(f"torch.{name}", patches[name]))
        return function(*args, **kwargs)

    with contextlib.ExitStack() as undo:
        for name in patches:
            watched = partial(call, name, getattr(torch, name))
            undo.enter_context(mock.patch.object(torch, name, watched))
        yield reached


def _patched(name: str, culprit: str) -> str:
    return f"{name} is patched with code from {culprit}"


def _is_harmless(kernel: str) -> bool:
    """Whether no decomposition consults a kernel written in Python, or it is torch's own."""
    _, operator, device = kernel.split("/")
    if device in _NOT_CONSULTED:
        return True
    # The dump has a line such as "CPU: registered at /path/file.py:12 :: ..." for each kernel.
    dump = torch._C._dispatch_dump(f"aten::{operator}")
    files = re.findall(rf"^{device}\b.*?registered at (.+?\.py):\d+", dump, re.MULTILINE)
    # What a user registers through the functions of torch.library is filed under that module.
    return bool(files) and all(
        Path(file).is_relative_to(location("torch")) and file != torch.library.__file__
        for file in files
    )


def exporters_state() -> list[tuple[str, str]]:
    """The digest of each module that somebody may have patched, for the cache key.

    What the exporter has itself imported or changed does not count. So a run that translates and a
    run that reuses arrive at the same key.
    """
    for name in (_TABLES, *_OPERATIONS):
        import_module(name)  # which raises if torch has moved it
    return sorted((name, digest) for name, digest in _original_digests().items() if digest)


@contextlib.contextmanager
def noting_own_changes() -> Iterator[None]:
    """For a call of the exporter, which imports modules and fills their tables as it goes."""
    before = None
    with contextlib.suppress(Exception):  # at worst, its changes go into the key
        before = _original_digests()
    try:
        yield
    finally:
        with contextlib.suppress(Exception):
            if before is not None:
                _original_digests(before)


def _original_digests(before: Mapping[str, str | None] | None = None) -> dict[str, str | None]:
    """A digest that is new stands for the module's digest `before`, or else for itself."""
    found = {}
    for name, snapshot in _current_snapshots(filter(_is_in_key, list(sys.modules))):
        original = snapshot.digest if before is None else before.get(name)
        found[name] = _originals.setdefault((name, snapshot.digest), original)
    return found


def _current_snapshots(names: Iterator[str]) -> Iterator[tuple[str, ModuleSnapshot]]:
    for name in names:
        if isinstance(module := sys.modules.get(name), ModuleType):
            if name not in _snapshots or not _snapshots[name].is_current(module):
                with_data = name == _TABLES or f"{name}.".startswith(_TRANSLATORS)
                _snapshots[name] = ModuleSnapshot(module, with_data=with_data)
            yield name, _snapshots[name]


@cache
def takes_part(name: str) -> bool:
    """Whether an export may run the code of this module."""
    is_covered = f"{name}.".startswith(("torch._", *_PUBLIC, *_TRANSLATORS)) or name in _OPERATIONS
    return is_covered and not f"{name}.".startswith(_UNINVOLVED)


@cache
def _is_watched(name: str) -> bool:
    return takes_part(name) and not f"{name}.".startswith(_UNWATCHED)


@cache
def _is_in_key(name: str) -> bool:
    is_listed = name in (_TABLES, *_OPERATIONS) or f"{name}.".startswith(_TRANSLATORS)
    return is_listed and _is_watched(name)

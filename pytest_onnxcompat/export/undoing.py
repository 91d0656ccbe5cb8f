"""Undoing what the user's exporter patches, which would change eager torch's results too.

A fork would need none of this, but CUDA does not survive one, and OpenMP hangs in it as soon as a
converter sets the number of threads.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch

from ..cache.sources import location
from ..model.eager.holdings import CONTAINERS, LIBRARIES, attributes_of, modules_behind
from ..model.eager.runs import Eager
from ..model.eager.state import ModelState

_MISSING = object()


class _Rebinding(NamedTuple):
    owner: Any  # a module or a class
    name: str
    old: Any
    new: Any

    def put(self, value: Any) -> None:
        kind: Any = type if isinstance(self.owner, type) else ModuleType  # not their own hooks
        if value is _MISSING:
            kind.__delattr__(self.owner, self.name)
        else:
            kind.__setattr__(self.owner, self.name, value)


# What installed packages patched as an exporter imported them. They will not do so a second time.
_made_by_imports: list[_Rebinding] = []


@contextlib.contextmanager
def undoing_patches(eager: Eager) -> Iterator[None]:
    """Put back every function and class, and the variables that the model's code names.

    Other variables are left, since a library may note in them what it has set up for good.
    """
    names, packages = _named_by_model(eager)
    imported = set(sys.modules)
    saved = [(owner, vars(owner).copy()) for owner in _modules_and_classes()]
    read = {id(owner) for owner, _ in saved if _package(owner) in packages}
    values = (old[name] for owner, old in saved if id(owner) in read for name in names & old.keys())
    states = [ModelState(value) for value in values if _has_contents(value)]
    for patch in _made_by_imports:
        patch.put(patch.new)
    try:
        with _keeping_switches():
            yield
    finally:
        changes = [change for owner, old in saved for change in _changes(owner, old)]
        patches = [c for c in changes if _is_code(c) or (id(c.owner) in read and c.name in names)]
        for patch in patches:
            patch.put(patch.old)
        for state in states:
            state.restore()
        if patches:
            _allow_again(patches, changes, sys.modules.keys() - imported)


def _allow_again(
    patches: list[_Rebinding], changes: list[_Rebinding], imported: Collection[str]
) -> None:
    """A patch that is made only once, behind a flag or by an import, is due at the next export."""
    for change in changes:
        is_flag = change.new is True and (change.old is _MISSING or _is_users(change.owner))
        if is_flag and vars(change.owner).get(change.name) is True:
            change.put(change.old)
    for name in sorted(imported, reverse=True):
        if _is_users(sys.modules[name]):
            parent, _, child = name.rpartition(".")
            getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)
            del sys.modules[name]
        else:
            _made_by_imports.extend(p for p in patches if _defined_in(p.new) == name)


def _named_by_model(eager: Eager) -> tuple[set[str], set[str]]:
    """The names in the code that the model runs, and the packages in which it may look them up."""
    codes: dict[Any, dict[str, Any]] = {}

    def note(frame: FrameType, *_: object) -> None:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in LIBRARIES or module.startswith("torch.nn."):
            codes[frame.f_code] = frame.f_globals

    tracer = sys.gettrace()
    sys.settrace(note)
    try:
        eager.run(eager.call.tensors)
    finally:
        sys.settrace(tracer)
    named = [known[n] for code, known in codes.items() for n in code.co_names if n in known]
    packages = {_package(owner) for owner in named if issubclass(type(owner), type | ModuleType)}
    packages |= {str(known.get("__name__")).partition(".")[0] for known in codes.values()}
    names = {name for code in codes for name in code.co_names if not name.startswith("__")}
    return names, (packages - LIBRARIES) | {"torch.nn"}


def _modules_and_classes() -> Iterator[Any]:
    yield from (m for m in list(sys.modules.values()) if issubclass(type(m), ModuleType))
    pending, seen = [object], set[int]()
    while pending:
        if id(kind := pending.pop()) not in seen:
            seen.add(id(kind))
            pending += type.__subclasses__(kind)
            yield kind


def _changes(owner: Any, old: dict[str, Any]) -> Iterator[_Rebinding]:
    new = vars(owner).copy()
    if len(old) != len(new) or not all(map(operator.is_, old.values(), new.values())):
        for name in old.keys() | new.keys():
            before, after = old.get(name, _MISSING), new.get(name, _MISSING)
            # An import makes a module an attribute of its package.
            is_import = before is _MISSING and issubclass(type(after), ModuleType)
            if before is not after and not is_import:
                yield _Rebinding(owner, name, before, after)


def _is_code(change: _Rebinding) -> bool:
    """Whether it replaces or overrides a function or a class, and torch did not do so itself."""
    old = change.old
    if old is _MISSING and isinstance(change.owner, type):
        bases = map(vars, change.owner.__mro__[1:])
        old = next((base[change.name] for base in bases if change.name in base), None)
    if not callable(old) and not isinstance(old, property | classmethod):
        return False
    new: Any = change.new.fget if type(change.new) is property else change.new
    layers = [new.func if type(new) is functools.partial else new]
    while hasattr(layers[-1], "__code__") and hasattr(layers[-1], "__wrapped__"):
        layers.append(layers[-1].__wrapped__)
    files = (layer.__code__.co_filename if hasattr(layer, "__code__") else "" for layer in layers)
    if not all(Path(file).is_relative_to(location("torch")) for file in files):
        return True
    # As it loads its compiler, torch wraps some functions, and puts helpers in place of others.
    name = layers[-1].__qualname__
    return not (layers[-1] is old or name.startswith("_") or "<locals>" in name)


def _has_contents(value: Any) -> bool:
    is_mutable = issubclass(type(value), (*CONTAINERS, torch.Tensor)) or attributes_of(value)
    return bool(is_mutable) and not modules_behind(value)


def _module_name(owner: Any) -> str:
    return str(vars(owner).get("__module__" if issubclass(type(owner), type) else "__name__"))


def _package(owner: Any) -> str:
    name = _module_name(owner)
    return "torch.nn" if name.startswith("torch.nn.") else name.partition(".")[0]


def _defined_in(value: Any) -> str | None:
    """Not `__module__`, which a wrapper copies from the function that it wraps."""
    return getattr(value, "__globals__", {}).get("__name__") or getattr(value, "__module__", None)


def _is_users(owner: Any) -> bool:
    name = _module_name(owner) if issubclass(type(owner), type | ModuleType) else ""
    file = str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__"))
    is_installed = "-packages" in file or name.partition(".")[0] in LIBRARIES
    return file.endswith(".py") and not is_installed


@contextlib.contextmanager
def _keeping_switches() -> Iterator[None]:
    with mock.patch.dict(os.environ), contextlib.ExitStack() as undo:
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        for device in ("cpu", "cuda"):
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
        yield

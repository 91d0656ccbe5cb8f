"""A digest of a library module's functions, constants and tables, which shows monkeypatching."""

from __future__ import annotations

import hashlib
import logging
import operator
import os
import sysconfig
from collections import OrderedDict, defaultdict
from functools import cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any
from unittest.mock import ANY

import torch

from ...cache.sources import location

OPERATOR: Any = type(torch.ops.aten.add.Tensor)
_LIBRARIES = (
    *("torch", "torchgen", "onnx", "onnx_ir", "onnxscript"),
    *("numpy", "sympy", "google.protobuf", "typing_extensions"),
)
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, torch.dtype})
_STANDARD = sysconfig.get_path("stdlib")
_RULE_STATE = ("_matcher", "_target_pattern")
_REMADE = "_pt_onnx_signature"  # every export rewrites this, and it is slow to compare
_BODY = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")  # each can be assigned
_HOLDERS = ("onnxscript", "functools", "torch.onnx")  # whose objects may hold a translation
_DEEPEST = 6  # enough to get from a registry to the function that it holds


class ModuleSnapshot:
    """Covers the module's functions and methods, and `with_data` also its constants and tables."""

    def __init__(self, module: ModuleType, *, with_data: bool) -> None:
        self._module, self._with_data = module, with_data
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._functions: list[FunctionType] = []
        #: The names that hold code from outside the libraries, which no digest describes, each
        #: with the module that this code is from.
        self.foreign: dict[str, str] = {}
        self._name = ""  # the one that is being described
        described = self._namespace(vars(module), _DEEPEST)
        self._bodies = list(map(_BODY, self._functions))
        self.digest = hashlib.sha256(ascii(described).encode()).hexdigest()

    def is_current(self, module: ModuleType) -> bool:
        """Whether nothing has changed. This is fast, since `==` skips identical objects."""
        try:
            is_alike = module is self._module and self._containers == self._copies
            return is_alike and list(map(_BODY, self._functions)) == self._bodies
        except Exception:  # something was replaced by a thing that cannot be compared
            return False

    def _watched(self, container: Any) -> Any:
        self._containers.append(container)
        self._copies.append(container.copy())
        return self._copies[-1]

    def _namespace(self, names: Any, depth: int) -> object:
        copy = self._watched(names)
        described = (
            (name, self._named(name, value, depth))
            for name, value in copy.items()
            if (callable(value) and not _is_generated(name))
            or issubclass(type(value), classmethod | property)
            or (self._with_data and not _changes_with_use(name))
        )
        # Sorted, since undoing a patch may put a name back in another place.
        found = sorted((name, value) for name, value in described if value is not None)
        if _REMADE in copy:
            copy[_REMADE] = ANY
        return found

    def _named(self, name: str, value: Any, depth: int) -> object:
        if depth == _DEEPEST:
            self._name = name
        return self._value(value, depth)

    def _blame(self, module: str | None) -> None:
        if module:
            self.foreign.setdefault(self._name, module)

    def _value(self, value: Any, depth: int) -> object:
        kind: Any = type(value)
        if kind in _PLAIN:
            return repr(value)
        if kind is FunctionType:
            self._blame(_foreign_module(value))
            inner = value.__dict__.get("__wrapped__")
            self._functions.append(value)
            named = self._watched(value.__kwdefaults__).values() if value.__kwdefaults__ else ()
            defaults = [x for x in (*(value.__defaults__ or ()), *named) if type(x) in _PLAIN]
            return value.__code__.co_qualname, defaults, inner and self._value(inner, depth)
        if kind is BuiltinFunctionType:
            return value.__name__
        if issubclass(kind, ModuleType):
            return None  # each has its own snapshot, and they come and go with lazy imports
        if issubclass(kind, logging.Logger):
            return None  # transformers, for one, adds methods to them all
        if issubclass(kind, type):
            # Helper modules import classes from optional libraries, such as tqdm, and may do so.
            self._blame(_foreign_methods(value) if self._with_data else None)
            is_own = depth == _DEEPEST and value.__module__ == self._module.__name__
            return value.__qualname__, self._namespace(vars(value), depth - 1) if is_own else None
        if issubclass(kind, OPERATOR):
            for kernel in self._watched(value.py_kernels).values():
                self._value(kernel, 1)  # only fills `foreign`, as imports also add kernels
            return str(value)
        self._blame(_foreign_methods(kind))
        return kind.__name__, self._contents(value, kind, depth) if depth else None

    def _contents(self, value: Any, kind: Any, depth: int) -> object:
        if kind in (staticmethod, classmethod, MethodType):
            return self._value(value.__func__, depth)
        if kind is property:
            return self._value(value.fget, depth)
        if kind is partial:
            return self._value((value.func, value.args, value.keywords), depth)
        if kind in (dict, defaultdict, OrderedDict):
            items = [
                item for item in self._watched(value).items() if not _is_custom_operator(item[0])
            ]
            return sorted(ascii(self._value(item, depth)) for item in items)
        if kind in (set, frozenset):
            return sorted(ascii(self._value(item, depth - 1)) for item in self._watched(value))
        if kind in (list, tuple):
            items = self._watched(value) if kind is list else value
            return [self._value(item, depth - 1) for item in items]
        if kind.__module__.startswith(_HOLDERS) and hasattr(value, "__dict__"):
            return self._namespace(vars(value), depth - 1)
        return None


def _is_generated(name: str) -> bool:
    """torch.compile leaves its results, as for `torch.cond`, in a module under such a name."""
    return name.startswith("__") and not name.endswith("__")


def _changes_with_use(name: str) -> bool:
    """Whether the attribute changes in normal use, as a cache or a rule's last match does."""
    return name.startswith("__") or "cache" in name.lower() or name in _RULE_STATE


def _is_custom_operator(key: Any) -> bool:
    """Such keys can be ignored, since a program with a custom operator is never reused."""
    return issubclass(type(key), OPERATOR) and key.namespace not in ("aten", "prims")


def _foreign_module(function: FunctionType) -> str | None:
    """Not `__module__`, which a wrapper copies from the function that it wraps."""
    file = function.__code__.co_filename
    return None if is_library(file) else str(function.__globals__.get("__name__") or file)


@cache
def _foreign_methods(kind: type) -> str | None:
    if kind.__module__ == "unittest.mock":
        return kind.__module__
    methods = (value for value in vars(kind).values() if type(value) is FunctionType)
    return next(filter(None, map(_foreign_module, methods)), None)


@cache
def is_library(file: str) -> bool:
    if file.startswith("<"):
        return file.startswith(("<string>", "<frozen "))  # as the methods of a dataclass
    is_standard = file.startswith(_STANDARD) and "-packages" not in file
    return is_standard or file.startswith(_library_paths())


@cache
def _library_paths() -> tuple[str, ...]:
    paths = map(location, _LIBRARIES)
    return tuple(f"{path}{os.sep}" if path.is_dir() else str(path) for path in paths)

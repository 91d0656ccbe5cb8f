"""Whether the exporter in this process is still the one that its files describe.

People mend an export by replacing a function, dropping a decomposition or a rewrite rule, or
raising a limit. None of that shows in a version, and all of it acts after the capture.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

from .module_snapshot import ModuleSnapshot

# The modules that translate. Their constants and tables go into the key, as their functions do.
_TRANSLATORS = (
    "onnxscript.",
    "onnx_ir.",
    "torch.onnx._constants.",
    "torch.onnx._internal.exporter.",
    "torch.onnx._internal.fx.",
)
_TABLES = "torch._decomp"
# The modules that decompositions call. Their functions go into the key, in case one was replaced.
_OPERATIONS = ("torch", "torch._refs", "torch._tensor", "torch.linalg", "torch.nn.functional")
# These do not go into the key, but third-party code patched into them prevents reuse.
_HELPERS = (
    *("onnx.", "torch.onnx.", "torch.export.", "torch._export.", "torch.fx.", "torch._functorch."),
    *("torch._decomp.", "torch._refs.", "torch._prims", "torch._subclasses.", "torch.functional."),
)
_OTHER_EXPORTER = ("torch.onnx._internal.torchscript_exporter", "torch.onnx.symbolic_")
_FILLS_REGISTRIES = (
    "torch.onnx._internal.exporter._compat",
    "onnxscript.function_libs.torch_lib.ops",
)
_TORCHS_OWN_KERNELS = ("Meta", "MPS", "CUDA")  # none of which a decomposition consults

_snapshots: dict[str, ModuleSnapshot] = {}
_as_imported: dict[str, str] = {}  # digests, of the modules that an export itself imported


def is_customised() -> bool:
    """Whether code that no key describes has been patched into the exporter, or registered."""
    if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
        return True
    kernels = (name for name in torch.library._impls if name.startswith("aten/"))
    if not all(name.endswith(_TORCHS_OWN_KERNELS) for name in kernels):
        return True
    return any(
        snapshot.is_foreign
        for _, snapshot in _current_snapshots(filter(_is_watched, list(sys.modules)))
    )


def exporters_state() -> list[tuple[str, str]]:
    """The digest of each module that somebody may have patched, for the cache key.

    Modules that are not imported, or are still as an export imported them, cannot have been patched
    and are left out. So a run that translates and a run that reuses arrive at the same key.
    """
    if "onnxscript" in sys.modules:
        with noting_imports():  # now, or its registries would differ after the first export
            for name in _FILLS_REGISTRIES:
                import_module(name)
    snapshots = _current_snapshots(filter(_is_in_key, list(sys.modules)))
    return sorted((name, s.digest) for name, s in snapshots if s.digest != _as_imported.get(name))


@contextlib.contextmanager
def noting_imports() -> Iterator[None]:
    """Remember the digests of the modules that are first imported inside this block."""
    before = set(sys.modules)
    try:
        yield
    finally:
        with contextlib.suppress(Exception):  # at worst these modules go into the key
            added = filter(_is_in_key, sys.modules.keys() - before)
            _as_imported.update(
                (name, snapshot.digest) for name, snapshot in _current_snapshots(added)
            )


def _current_snapshots(names: Iterator[str]) -> Iterator[tuple[str, ModuleSnapshot]]:
    for name in names:
        if isinstance(module := sys.modules.get(name), ModuleType):
            if name not in _snapshots or not _snapshots[name].is_current(module):
                with_data = name == _TABLES or f"{name}.".startswith(_TRANSLATORS)
                _snapshots[name] = ModuleSnapshot(module, with_data=with_data)
            yield name, _snapshots[name]


@cache
def _is_in_key(name: str) -> bool:
    return name == _TABLES or name in _OPERATIONS or f"{name}.".startswith(_TRANSLATORS)


@cache
def _is_watched(name: str) -> bool:
    is_helper = f"{name}.".startswith(_HELPERS) and not name.startswith(_OTHER_EXPORTER)
    return is_helper or _is_in_key(name)

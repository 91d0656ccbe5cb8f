"""What the built-in backends share: releases, options to try as a remedy, and a source to print."""

from __future__ import annotations

import os
import re
import shutil
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from ..core.result import Cell, Fault
from ..releases.folders import CannotInstall
from .base import Backend, Feed

_VERSION = re.compile(
    r"\d+(\.\d+)*(\.\*|((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[\w.]+)?)", re.ASCII
)
SLOWER = "the runtime optimises less, and may be slower"


class Alternative(NamedTuple):
    """Other options for a backend, which may mend a failure."""

    options: dict[str, Any]
    price: str
    is_narrower: bool = False  # whether it gives up more than speed or memory


@dataclass(frozen=True, kw_only=True)
class BuiltinBackend(Backend):
    version: str | None = None  # a release to install, such as "1.17.3" or "1.20.*"
    python: str | os.PathLike[str] | None = None  # or an interpreter that has the runtime
    # Where the run keeps its environments. It travels with every copy that a diagnosis makes.
    _environments: Path | None = field(default=None, compare=False, repr=False)

    #: The modules that can provide the runtime.
    _modules: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        if self.version is not None and self.python is not None:
            raise ValueError("give version= or python=, since each says which release to use")
        is_text = isinstance(self.version, str)
        if self.version is not None and not (is_text and _VERSION.fullmatch(self.version)):
            raise ValueError(
                f"a version is a string like '1.17.3' or '1.20.*', not {self.version!r}"
            )
        if self.python is not None:  # found now, since a test may change the current folder
            found = shutil.which(Path(self.python).expanduser())
            object.__setattr__(
                self, "python", str(Path(found).absolute() if found else self.python)
            )

    def is_installed(self) -> bool:
        """A release that was asked for is never skipped: if it cannot be had, that is an error."""
        return is_pinned(self) or any(map(find_spec, self._modules))

    def _unpinned(self) -> Self:
        return replace(self, version=None, python=None)

    def _requirements(self) -> list[str]:
        """What pip is to install for `version`, the runtime first."""
        return [f"{self.distributions[0]}=={self.version}", "onnx"]

    @abstractmethod
    def _load_options(self, cell: Cell, feeds: Sequence[Feed]) -> dict[str, Any]:
        """The keywords for the function `_load` of the class's module: see `standalone.py`."""

    def _alternatives(self, fault: Fault, is_dynamic: bool) -> Iterable[Alternative]:
        """In the order in which they are to be tried."""
        return ()


def is_our_own(backend: Backend) -> bool:
    """False for a project's class or subclass, whose code may do anything."""
    return type(backend).__module__.startswith("pytest_onnxcompat.")


def alternatives(backend: Backend, fault: Fault, is_dynamic: bool) -> list[Alternative]:
    """`is_dynamic` says whether an input of the graph has an axis that can vary."""
    if not isinstance(backend, BuiltinBackend) or not is_our_own(backend):
        return []
    return list(backend._alternatives(fault, is_dynamic))


def is_pinned(backend: Backend) -> bool:
    return isinstance(backend, BuiltinBackend) and bool(backend.version or backend.python)


def alike_but_for_release(one: Backend, other: Backend) -> bool:
    if not isinstance(one, BuiltinBackend) or not isinstance(other, BuiltinBackend):
        return False
    return one._unpinned() == other._unpinned()


def interpreter_for(backend: Backend, report: Callable[[str], None] = lambda _: None) -> str:
    """The Python that has the backend's runtime, installed if need be. Raises CannotInstall."""
    if not isinstance(backend, BuiltinBackend) or not is_pinned(backend):
        return sys.executable
    if backend.python:
        if not shutil.which(backend.python):
            raise CannotInstall(f"python={backend.python!r} is not a program on this machine")
        return os.fspath(backend.python)
    from ..releases.environments import interpreter_with  # most runs never install anything
    from ..releases.pip import Pip

    return str(interpreter_with(backend._requirements(), Pip(backend._environments, report)))

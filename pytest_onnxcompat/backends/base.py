"""The interface that every runtime is wrapped in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from ..core.environment import installed_version
from ..core.result import Runtime, TensorInfo

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ..cache.disk import EngineCache
    from .profiles import Profile

Array: TypeAlias = "NDArray[Any]"  # quoted, so that loading a backend does not import NumPy
Feed = Mapping[str, "Array"]
# By provider, the preferred one first: the name and the operator of each node that it took.
Placement = Mapping[str, Sequence[tuple[str, str]]]


class BrokenInstallation(Exception):
    """The runtime is there but unusable. The cell fails, and no gap covers that."""


class Refusal(Exception):
    """A runtime's failure, already put into words."""

    def __init__(
        self,
        message: str,
        operators: Sequence[str] = (),
        *,
        node: str | None = None,
        about: str | None = None,
        hint: str | None = None,
        spoils_process: bool = False,
    ) -> None:
        super().__init__(message)
        self.operator = ", ".join(sorted(set(operators))) or None
        self.node, self.about, self.hint = node, about, hint
        self.spoils_process = spoils_process


class Backend(ABC):
    """A runtime that ONNX graphs are checked on.

    The object is pickled into a worker process, where everything but `is_installed` is called.
    So it holds options only, and imports its runtime inside its methods.
    """

    #: The distributions that can provide the runtime, the preferred one first.
    distributions: Sequence[str] = ()
    #: What it has its kernels from, if other classes have the same.
    _family: ClassVar[str | None] = None

    @property
    def install_hint(self) -> str:
        return f"pip install {self.distributions[0]}" if self.distributions else "install it"

    def is_installed(self) -> bool:
        """Called in the pytest process, so it should not import the runtime."""
        return not self.distributions or any(map(installed_version, self.distributions))

    def start(self) -> Runtime:
        """Prepare the process, once, and say which runtime it holds."""
        for distribution in self.distributions:
            if version := installed_version(distribution):
                return Runtime(distribution, version)
        return Runtime(type(self).__name__, "0")

    @abstractmethod
    def load(self, path: Path) -> Any:
        """Parse or import the ONNX file. The result goes to `compile`."""

    def compile(self, loaded: Any, feeds: Sequence[Feed]) -> Any:
        """Build the engine that `run` gets. `feeds` are the inputs known so far."""
        return loaded

    @abstractmethod
    def run(self, engine: Any, feed: Feed) -> Sequence[NDArray[Any]]:
        """Run on inputs keyed by graph input name. Return the outputs in the graph's order."""

    @property
    def _takes_any_gpu(self) -> bool:
        """Whether a worker should pick a GPU for it: not if it uses none, or was told which."""
        return True

    @property
    def _needs_feeds(self) -> bool:
        """Whether its engine depends on which inputs it is compiled for."""
        return type(self).compile is not Backend.compile

    @property
    def _profiles(self) -> Sequence[Profile]:
        """The only shapes that it takes, if the user has limited them."""
        return ()

    def _lack_of_device(self) -> str | None:
        """Why it can do nothing here although it is installed, so that "all" leaves it out."""
        return None

    def _load_with_cache(self, path: Path, cache: EngineCache) -> Any:
        return self.load(path)

    def _placement(self, engine: Any) -> Placement:
        """Empty, unless the runtime shares a graph out among providers and can tell how."""
        return {}

    def _parsed_types(self, loaded: Any) -> Sequence[TensorInfo]:
        """The graph's inputs and outputs as the runtime understood them, if it can tell."""
        return ()

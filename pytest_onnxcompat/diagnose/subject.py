"""What a diagnosis starts from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..backends.worker import Worker
from ..case import Case, Trace
from ..compare import Array
from ..graph.model import Graph
from ..result import Cell, Fault


class TorchSide(Protocol):
    """The torch model behind a graph, where there is one."""

    @property
    def is_random(self) -> bool: ...

    @property
    def module_classes(self) -> Mapping[str, str]: ...

    def trace(self, probe: str) -> Trace: ...

    def write_unoptimized_graph(self, folder: Path) -> Path | None: ...


@dataclass(frozen=True)
class Subject:
    cell: Cell
    worker: Worker
    graph: Graph | None  # None if the export failed
    cases: Sequence[Case] = ()
    output_names: Mapping[str, str] | None = None  # the graph's name for each of the model's
    outputs: Sequence[Array] | None = None  # the backend's on the failing case, if it gave any
    log: str = ""
    torch_side: TorchSide | None = None
    reference: Worker | None = None  # the runtime that the expected outputs are from, if any

    @property
    def fault(self) -> Fault:
        return self.cell.faults[0]

    @property
    def modules(self) -> Mapping[str, str]:
        return self.torch_side.module_classes if self.torch_side else {}

    @property
    def case(self) -> Case:
        """The failing one; the example where the failure came before any was run."""
        return next((case for case in self.cases if case.name == self.fault.probe), self.cases[0])

    @property
    def wrong_outputs(self) -> list[str]:
        """The graph outputs that the fault is about: all of them, unless it names one."""
        assert self.graph is not None
        named = [name for name, ours in self.case.output_names.items() if ours == self.fault.output]
        return named or [info.name for info in self.graph.outputs]

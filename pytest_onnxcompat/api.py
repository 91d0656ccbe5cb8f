"""`pytest_onnxcompat.check`: the front for a script or a notebook, which needs no pytest run."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .backends.pool import backend_names
from .backends.registry import Registry
from .core.progress import show_progress, ticking
from .core.result import Cell, Party, Status
from .core.row import Row
from .core.seeds import seeded_without_torch
from .core.settings import Settings
from .core.text import function_name
from .files.arguments import is_file
from .pipeline.compat import TURN, Compat
from .pipeline.item import Item
from .pipeline.plan import Plan, Variant
from .pipeline.resources import Resources
from .pipeline.seeding import seeded_test
from .report.formats import check_report_path, write_report
from .report.notebook import to_html_fragment, to_text
from .saving.held import Held


@dataclass(frozen=True, repr=False)
class Matrix:
    """What `check` found, with a cell for each backend."""

    cells: tuple[Cell, ...]
    _held: Held = field(default_factory=Held, compare=False)

    @property
    def ok(self) -> bool:
        """Whether no cell failed, and at least one backend ran and matched."""
        statuses = {cell.status for cell in self.cells}
        return Status.PASS in statuses and not any(status.is_red for status in statuses)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .json, .md or .html report, or as .onnx the graph that passed."""
        if Path(path).suffix.lower() == ".onnx":
            self._held.save(self.cells, Path(path))
            return
        check_report_path(Path(path))
        write_report(Path(path), self.cells)

    def __bool__(self) -> bool:  # or `assert check(...)` could never fail
        return self.ok

    def __repr__(self) -> str:
        return to_text(self.cells, shutil.get_terminal_size().columns)

    def _repr_html_(self) -> str:
        return to_html_fragment(self.cells)


def check(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backends: str | Sequence[str] = "ort",
    **keywords: Any,
) -> Matrix:
    """Export the model, run it on each backend, and compare with eager torch.

    The model may be an ONNX file instead. `keywords` are those of the fixture's
    `onnx_compat.check`. A failure does not raise.
    Calls from several threads take turns.
    """
    known = Registry().backends
    names = [backends] if isinstance(backends, str) else backends
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"backends takes names, such as ['ort', 'ort==1.17.3'], not {backends!r}. "
            "A variant of a backend needs pytest, and the hook pytest_onnx_backends"
        )
    held, name = Held([model, keywords.get("onnx_model")]), _name_of(model)
    settings = Settings(backends=backend_names(",".join(names), known), save=held.root)
    test, cells = Row.of_call(name).test, []
    # Each backend makes a check of its own, and must not find `data=` or `steps=` used up.
    copies = {
        key: iter(itertools.tee(value, len(settings.backends)))
        for key, value in keywords.items()
        if isinstance(value, Iterator)
    }
    with TURN, ticking(name), contextlib.closing(Resources(settings, known)) as resources:
        resources.pool.launch(show_progress)
        for turn, backend in enumerate(settings.backends, 1):
            item = Item(Plan(test, Variant(backend)), resources, later=settings.backends[turn:])
            own = {**keywords, **{key: next(copy) for key, copy in copies.items()}}
            with (seeded_without_torch if is_file(model) else seeded_test)(settings.seed):
                cells.append(_cell(item, model, args, kwargs, **own))
    return Matrix(tuple(cells), held)


def _name_of(model: Any) -> str:
    return Path(model).name if isinstance(model, str | os.PathLike) else function_name(model)


def _cell(item: Item, /, *args: Any, **keywords: Any) -> Cell:
    if skip := item.cells.early_skip(Row(item.plan.test, name=keywords.get("name"))):
        return skip
    try:
        return Compat(item).check(*args, **keywords)
    except Exception:
        # Without a cell it is an unknown keyword, say. A bug of ours is of no use without its
        # traceback. All else, such as a model that raises, is told by the cell.
        if not item.cells.all or item.cells.all[0].faults[0].party is Party.PLUGIN:
            raise
        return item.cells.all[0]

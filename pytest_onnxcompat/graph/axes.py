"""Dynamic axes: those that a graph has, and those that a user declares for one tensor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..core.recording import Recording
from ..core.result import mistake
from ..core.text import plural


@dataclass(frozen=True)
class Axis:
    """A dynamic axis. Its size is `factor * n + offset`, for an n from `least` to `most`."""

    input: str
    index: int
    declared: Any = None  # the user's own Dim or string
    symbol: str | None = None  # the name of n; None for Dim.AUTO and Dim.DYNAMIC
    factor: int = 1
    offset: int = 0
    least: int = 0
    most: int | None = None
    may_be_fixed: bool = False  # Dim.AUTO
    is_stepped: bool = False  # we made it dynamic because it changes from step to step
    is_understood: bool = True  # False where this torch hides the range from us

    def __str__(self) -> str:
        return f"axis {self.index} of '{self.input}'" + (f" ({self.symbol})" if self.symbol else "")


def dynamic_axes(recording: Recording) -> list[Axis]:
    """The axes that the graph itself declares dynamic."""
    return [
        Axis(name, index, symbol=size if size and size.isidentifier() else None)
        for name in recording.inputs
        if (info := recording.input_info(name))
        for index, size in enumerate(info.shape or ())
        if not isinstance(size, int)
    ]


def tensor_axes(spec: Any, name: str, rank: int, where: str) -> Iterator[Axis]:
    if not isinstance(spec, Mapping | list | tuple):
        raise mistake(f"{where} must be like {{0: 'batch'}}, not {spec!r}")
    for index, dim in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
        if not isinstance(index, int) or not -rank <= index < rank:
            raise mistake(f"{where} names axis {index!r}, but it has {plural(rank, 'dimension')}")
        if axis := _axis(name, index % rank, dim, where):
            yield axis


def _axis(name: str, index: int, dim: Any, where: str) -> Axis | None:
    if dim is None or isinstance(dim, int):
        return None
    if isinstance(dim, str):
        return Axis(name, index, dim, dim)
    if not type(dim).__module__.startswith("torch.export."):
        raise mistake(f"{where}: axis {index} must be a string, a Dim or None, not {dim!r}")
    try:
        return _read_dim(name, index, dim)
    except AttributeError:  # the attributes that we read are private to torch
        return Axis(name, index, dim, may_be_fixed=True, is_understood=False)


def _read_dim(name: str, index: int, dim: Any) -> Axis | None:
    if not hasattr(dim, "__name__"):  # such as Dim.AUTO
        is_auto = dim.type.name == "AUTO"
        axis = Axis(name, index, dim, least=dim.min or 0, most=dim.max, may_be_fixed=is_auto)
        return None if dim.type.name == "STATIC" else axis
    # A derived Dim has a name such as `2*n + 1`, and is linear in its root.
    root, size_at = (dim, int) if dim.__name__.isidentifier() else (dim.root, dim.fn)
    offset, most = int(size_at(0)), root.max if isinstance(root.max, int) else None
    return Axis(name, index, dim, root.__name__, int(size_at(1)) - offset, offset, root.min, most)

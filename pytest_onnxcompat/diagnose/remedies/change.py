"""A change to a check. It is kept as the code that the user pastes, and that code is run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, IntEnum
from functools import cached_property
from typing import Any

from ...backends.base import Backend
from ..reproducer import TEMPLATES

WITHOUT_GRADIENTS = "@torch.no_grad()"

Kind = Enum(
    "Kind",
    "EXPERTS ATTENTION GRADIENTS FLOAT32 FLOAT64 EXPORTER OPSET OPTIMISER DECOMPOSITION AXES FIXED "
    "INFERRED QUANTISE SLIM FOLD INLINE IR_VERSION KEEP BACKEND",
)


class Cost(IntEnum):
    """How much a change gives up, by which one remedy is preferred to another."""

    NOTHING = 0
    SOME = 1  # speed or memory. The search is content with this
    NARROWER = 2  # some sizes, or a part of the check
    FIXED = 3  # all sizes but one, or another backend
    PRETENCE = 4  # an axis stays dynamic in the graph, though the model takes only one size


@dataclass(frozen=True)
class Step:
    """One thing that is changed, in words."""

    kind: Kind
    what: str
    price: str | None = None
    cost: Cost = Cost.NOTHING


@dataclass(frozen=True)
class Change:
    steps: tuple[Step, ...] = ()
    # These need a new export.
    statements: tuple[str, ...] = ()  # about `model`, for the line before the check
    cast: str | None = None  # "float" or "double": the method that is called on the inputs
    keywords: Mapping[str, str] = field(default_factory=dict)  # of the check, as source code
    decomposed: tuple[str, ...] = ()  # the names of aten operators
    infers_axes: bool | None = None  # as an export with a decomposition always does
    axes: Sequence[Any] | None = None  # the dynamic axes, if they are other than the check's
    # `Retry.completed` works these two out from all of the above.
    arguments: Mapping[str, str] = field(default_factory=dict)  # the keywords that are pasted
    export: Mapping[str, Any] | None = None  # what the template needs to write `export`
    # These start from the exported graph.
    keep: tuple[str, ...] = ()
    transforms: tuple[str, ...] = ()  # to follow those of the check
    inlined: tuple[str, ...] = ()  # the ONNX operators that the transform `inline` replaces
    backend: Backend | None = None

    def __add__(self, later: Change) -> Change:
        """Lists are joined. Of anything else, the later one counts."""
        joined: dict[str, Any] = {"keywords": {**self.keywords, **later.keywords}}
        for name in (item.name for item in fields(self) if item.name != "keywords"):
            own, new = getattr(self, name), getattr(later, name)
            joined[name] = own + new if isinstance(own, tuple) else own if new is None else new
        if self.axes is not None and later.axes is not None:  # the later step says it all
            outdated = (Kind.AXES, Kind.FIXED, *(() if later.axes else (Kind.INFERRED,)))
            joined["steps"] = (*(s for s in self.steps if s.kind not in outdated), *later.steps)
            joined["infers_axes"] = joined["infers_axes"] and bool(later.axes)
        return Change(**joined)

    @property
    def kinds(self) -> list[Kind]:
        return [step.kind for step in self.steps]

    @property
    def what(self) -> str:
        return " and ".join(step.what for step in self.steps)

    @property
    def cost(self) -> Cost:
        return max(step.cost for step in self.steps)

    @cached_property
    def script(self) -> str | None:
        """The text of remedy.py, if the change takes code."""
        parts = {"export": self.export, "inlined": self.inlined, "folds": "fold" in self.transforms}
        template = TEMPLATES.get_template("remedies/remedy.py.jinja")
        return template.render(parts) if any(parts.values()) else None

    def functions(self) -> dict[str, Any]:
        """What importing remedy.py gives."""
        namespace: dict[str, Any] = {"__name__": "remedy"}
        exec(compile(self.script or "", "<remedy.py>", "exec"), namespace)
        return namespace


def one(
    kind: Kind, what: str, price: str | None = None, cost: Cost | None = None, **changed: Any
) -> Change:
    """A change of one step."""
    cost = cost or (Cost.SOME if price else Cost.NOTHING)
    return Change((Step(kind, what, price, cost),), **changed)


def source_of(value: object) -> str:
    """As Python code, with the double quotes that a formatter would give it where that is safe."""
    text = repr(value)
    return text if '"' in text or "\\" in text else text.replace("'", '"')

"""The fixtures: what a test sees of the plugin."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from .keys import ITEM

if TYPE_CHECKING:
    import onnx_ir
    from onnx import ModelProto

    from ..core.result import Cell
    from ..model.arguments.call import Inputs
    from ..pipeline.item import Item
    from ..pipeline.own_assertions import ExportedModel

    OwnGraph = str | os.PathLike[str] | ModelProto | onnx_ir.Model | Any  # or an ONNXProgram


class Compat:
    def __init__(self, item: Item) -> None:
        self._item = item

    def check(
        self,
        model: Callable[..., Any],
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        dynamic_shapes: Any = None,
        probes: Sequence[Any] = (),
        auto_probes: bool = True,
        exporter: str | Callable[..., Any] | None = None,
        opset: int | None = None,
        export_options: Mapping[str, Any] | None = None,
        onnx_model: OwnGraph | None = None,
        postprocess: Callable[[Any, Inputs], Any] | None = None,
        name: str | None = None,
        ranges: Mapping[str, tuple[float, float]] | None = None,
        redraw_weights: bool = False,
        transform: Any = None,
        data: Iterable[Any] | None = None,
        carry: Mapping[str, str] | None = None,
        steps: Iterable[Any] | int | None = None,
    ) -> Cell:
        """Export the model, run it on this item's backend, and compare with eager torch.

        Raises if the cell is a `fail`, and returns it otherwise.
        """
        __tracebackhide__ = True
        auto_probes = bool(auto_probes)  # None would stand for a test with its own assertions
        return self._item.check(**_arguments(locals()))

    def check_generation(
        self,
        model: Any,
        inputs: Mapping[str, Any],
        max_new_tokens: int = 16,
        *,
        exporter: str | Callable[..., Any] | None = None,
        opset: int | None = None,
        export_options: Mapping[str, Any] | None = None,
        onnx_model: OwnGraph | Mapping[str, OwnGraph] | None = None,
        name: str | None = None,
        redraw_weights: bool = False,
        transform: Any = None,
    ) -> Cell:
        """Check a transformers model's prefill and each decoding step, on the backend's own cache.

        `inputs` is what `generate` takes as keywords. The other arguments are those of `check`.
        """
        __tracebackhide__ = True
        arguments = _arguments(locals())
        arguments["kwargs"] = arguments.pop("inputs")
        return self._item.check(args=(), dynamic_shapes=None, **arguments)


class Exporter:
    def __init__(self, item: Item) -> None:
        self._item = item

    def __call__(
        self,
        model: Callable[..., Any],
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        dynamic_shapes: Any = None,
        exporter: str | Callable[..., Any] | None = None,
        opset: int | None = None,
        export_options: Mapping[str, Any] | None = None,
        onnx_model: OwnGraph | None = None,
    ) -> ExportedModel:
        """Export and validate the model. The arguments are those of `check`."""
        __tracebackhide__ = True
        return self._item.export(**_arguments(locals()))


class SelectedBackend:
    def __init__(self, item: Item) -> None:
        self._item = item
        self.name = item.plan.variant.backend

    def __repr__(self) -> str:
        return f"<backend {self.name}>"

    def load(self, exported: ExportedModel) -> Callable[..., Any]:
        """A function with the model's arguments and outputs that runs on this backend."""
        __tracebackhide__ = True
        return self._item.load(exported)


@pytest.fixture
def _onnx_variant(request: pytest.FixtureRequest) -> None:
    if not hasattr(request, "param"):
        pytest.fail(_TOO_LATE, pytrace=False)


@pytest.fixture
def onnx_compat(request: pytest.FixtureRequest, _onnx_variant: None) -> Compat:
    """`onnx_compat.check(model, args)` checks a conversion on each selected backend."""
    return Compat(_item(request))


@pytest.fixture
def onnx_export(request: pytest.FixtureRequest) -> Exporter:
    """`onnx_export(model, args)` returns the exported and validated model."""
    return Exporter(_item(request))


@pytest.fixture
def onnx_backend(request: pytest.FixtureRequest, _onnx_variant: None) -> SelectedBackend:
    """`onnx_backend.load(exported)` returns a function that runs on each selected backend."""
    return SelectedBackend(_item(request))


_TOO_LATE = (
    "the onnx fixtures must be arguments of a test function or of its fixtures: they have to be "
    "known at collection, so getfixturevalue() and unittest classes cannot use them"
)


def _arguments(variables: Mapping[str, Any]) -> dict[str, Any]:
    """A method's own arguments, from its `locals()`, to pass on by name."""
    return {n: value for n, value in variables.items() if n != "self" and not n.startswith("_")}


def _item(request: pytest.FixtureRequest) -> Item:
    if ITEM not in request.node.stash:
        pytest.fail(_TOO_LATE, pytrace=False)
    item: Item = request.node.stash[ITEM]
    return item

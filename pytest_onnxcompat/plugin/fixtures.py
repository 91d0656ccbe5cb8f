"""The fixtures: what a test sees of the plugin."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from ..pipeline.compat import Compat, arguments_in
from .keys import ITEM

if TYPE_CHECKING:
    from ..pipeline.compat import OwnGraph
    from ..pipeline.item import Item
    from ..pipeline.own_assertions import ExportedModel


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
        dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
        outputs: Sequence[str] | None = None,
        exporter: str | Callable[..., Any] | None = None,
        opset: int | None = None,
        export_options: Mapping[str, Any] | None = None,
        onnx_model: OwnGraph | None = None,
    ) -> ExportedModel:
        """Export and validate the model. The arguments are those of `check`."""
        __tracebackhide__ = True
        return self._item.export(**arguments_in(locals()))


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


def _item(request: pytest.FixtureRequest) -> Item:
    if ITEM not in request.node.stash:
        pytest.fail(_TOO_LATE, pytrace=False)
    item: Item = request.node.stash[ITEM]
    return item

"""The hooks that we offer to conftests and other plugins."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ..backends.base import Backend


@pytest.hookspec
def pytest_onnx_backends(config: pytest.Config) -> Mapping[str, Backend] | None:
    """Return backends by name: new runtimes, or configured variants of the built-in ones."""


@pytest.hookspec
def pytest_onnx_transforms(config: pytest.Config) -> Mapping[str, Callable[..., None]] | None:
    """Return transforms by name, each a function of `(source, target, feeds)`."""


@pytest.hookspec
def pytest_onnx_exporters(config: pytest.Config) -> Mapping[str, Callable[..., object]] | None:
    """Return exporters by name, each a function of `(model, args, kwargs, target)`."""

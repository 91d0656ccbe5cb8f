"""The names under which the plugin's parts find each other's state."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from contextlib import ExitStack

    from ..core.settings import Settings
    from ..pipeline.item import Item

SETTINGS: pytest.StashKey[Settings] = pytest.StashKey()
ITEM: pytest.StashKey[Item] = pytest.StashKey()
LAST_CLEANUP: pytest.StashKey[ExitStack] = pytest.StashKey()  # closed after our other cleanups
WAS_TERMINATED: pytest.StashKey[bool] = pytest.StashKey()

LISTENER = "onnxcompat-listener"  # the plugin that takes in the reports
VARIANT = "_onnx_variant"  # the fixture that is parametrized with backend, exporter and opset
FIXTURES = frozenset({VARIANT, "onnx_export"})

# Attributes of test reports. Each is one JSON string, since xdist can send few other types.
CELLS = "onnx_cells"
CELLS_IF_CRASHED = "onnx_cells_if_crashed"
CELLS_SO_FAR = "onnx_cells_so_far"  # of an item that has a failure, and is still running
ENDING = "onnx_ending"  # the test's name, and whether it ran to its end
RECORDED = "onnx_recorded"  # the item's row, the folders that it wrote, and what went wrong
WORKER_PID = "onnx_worker_pid"  # a plain number, from an xdist worker that handles SIGTERM

DESELECTED = "onnx_deselected"  # node ids, in the output of an xdist worker
BASELINE_TEXT = "onnx_baseline"  # in the input of an xdist worker

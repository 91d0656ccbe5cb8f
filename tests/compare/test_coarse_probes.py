"""A float16 graph on an automatic probe, where the model may magnify rounding."""

from types import SimpleNamespace

import numpy as np
import pytest

from pytest_onnxcompat.compare.cases import Comparer
from pytest_onnxcompat.core.recording import Case, Graph, Origin, Precision, Recording
from pytest_onnxcompat.core.result import TensorInfo
from tests.compare.arrays import normal


@pytest.mark.parametrize(
    ("origin", "scatter", "error", "is_starred"),
    [
        (Origin("far"), 1e-5, 0.04, True),
        (None, 1e-5, 0.04, False),
        (Origin("far"), 1e-7, 0.04, False),
        (Origin("far"), 1e-3, 0.4, False),
    ],
    ids=["magnified", "the user's input", "steady", "far off"],
)
def test_only_magnified_rounding_is_a_star(tmp_path, origin, scatter, error, is_starred):
    y, outputs = normal(8, 8), (TensorInfo("y", "float32", (8, 8)),)
    graph = Graph(tmp_path, (), outputs, 20, 10, frozenset(), {"y": Precision.FLOAT16})
    case = Case("probe", {}, {"y": y}, origin=origin)
    live = SimpleNamespace(
        in_float64=lambda _: {"y": y},
        scatters=lambda *_: iter([np.full(y.shape, scatter)]),
        explained=lambda fault, *_: fault,
    )
    comparer = Comparer(Recording(graph, {}, {"y": "y"}, (case,)), live)
    found = comparer.compare(case, [y + np.float32(error)])
    assert (bool(found.doubts), bool(found.faults)) == (is_starred, not is_starred)

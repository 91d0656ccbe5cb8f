"""ONNX's own reference evaluator: slow, and not always right, but independent of the rest."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..core.result import BackendUnavailable
from .base import Array, Backend, Feed


class EvaluatorBackend(Backend):
    distributions = ("onnx",)
    _takes_any_gpu = False

    def load(self, path: Path) -> Any:
        import onnx
        from onnx.reference import ReferenceEvaluator

        from ..graph.model import inlined, opset_of
        from .evaluator_operators import operators_for

        model = inlined(onnx.load(path))  # it would not hand our operators on to local functions
        opset = opset_of(model)
        return ReferenceEvaluator(model, new_ops=operators_for(opset) if opset else None)

    def run(self, engine: Any, feed: Feed) -> Sequence[Array]:
        try:
            return list(engine.run(None, dict(feed)))
        except NotImplementedError as error:  # its own limit, and no objection to the graph
            raise BackendUnavailable(str(error)) from error

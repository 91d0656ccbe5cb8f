"""Saying before an export, which may take minutes, that the backend cannot compute in its type."""

from __future__ import annotations

import tempfile
from pathlib import Path

import onnx

from ..backends.isolation.worker import Worker
from ..core.result import Stage
from ..execute.witnesses import attempt
from ..model.eager.holdings import modules_behind
from ..model.request import Request

_PRODUCT = """<ir_version: 8, opset_import: ["": 18]>
product (bfloat16[2, 2] x) => (bfloat16[2, 2] y) { y = MatMul(x, x) }"""


def type_warning(request: Request, worker: Worker) -> str | None:
    """transformers loads many models in bfloat16, and not every runtime has kernels for it."""
    types = {str(w.dtype) for root in modules_behind(request.model) for w in root.parameters()}
    if "torch.bfloat16" not in types or not request.exporter:
        return None
    with tempfile.TemporaryDirectory(prefix="onnxcompat-", ignore_cleanup_errors=True) as folder:
        onnx.save(onnx.parser.parse_model(_PRODUCT), path := Path(folder, "product.onnx"))
        fault = attempt(worker, path, [], until=Stage.LOAD).fault
    if not fault or not fault.is_about_model:
        return None
    return (
        f"the model has weights in bfloat16, and {worker.name} refuses even one MatMul in that "
        "type. This check will probably fail after its export: model.float() gives float32"
    )

"""What many tests need and is no fixture."""

from importlib.util import find_spec

import onnx.parser
import pytest
import torch
from torch import nn

from pytest_onnxcompat.core.result import (
    Cause,
    Cell,
    Environment,
    Fault,
    OutputResult,
    Stage,
    Status,
)

TS = "torchscript"
both_exporters = pytest.mark.parametrize("exporter", ["dynamo", TS])
needs_tvm = pytest.mark.skipif(not find_spec("tvm"), reason="needs apache-tvm")
needs_rtx = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs tensorrt-rtx")


def module(forward, **children):
    """A module with this function as its `forward`."""
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, child in children.items():
        setattr(model, name, child)
    return model


def jit(name):
    """`torch.jit.script` or `torch.jit.trace`. torch 2.16 has neither, so the test is skipped."""
    return getattr(torch.jit, name, None) or pytest.skip(f"this torch has no torch.jit.{name}")


def verdict(cell):
    return " ".join(str(part) for part in (cell.status, cell.stage, cell.cause) if part)


def make_cell(model="test_a.py::test_a", backend="ort", status="pass", **fields):
    defaults = {
        "environment": Environment("3.11.7", {"torch": "2.13.0"}),
        "runtime": "onnxruntime",
        "runtime_version": "1.32.0",
    }
    return Cell(model, backend, Status(status), **{**defaults, **fields})


def failed_cell(model="test_a.py::test_a", backend="ort", status="fail", stage="load", **fault):
    fault = Fault(Stage(stage), Cause.ERROR, **{"message": "it broke", **fault})
    fields = {"stage": fault.stage, "cause": fault.cause, "message": fault.message}
    return make_cell(model, backend, status, faults=(fault,), **fields)


def graph(text, opset=20):
    """A model from ONNX's text format."""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]>\n{text}')


def shard(backend, rows):
    """Made-up cells, of which every tenth fails."""
    outputs = tuple(
        OutputResult("y", probe, 1e-6, 1e-6, 0.01, 0, 64) for probe in ("example", "redrawn")
    )
    for row in range(rows):
        fault = Fault(Stage.LOAD, Cause.ERROR, "not supported", operator=f"Op{row % 7}")
        failed = {
            "stage": fault.stage,
            "cause": fault.cause,
            "message": fault.message,
            "faults": (fault,),
        }
        status, fields = (Status.PASS, {"outputs": outputs}) if row % 10 else (Status.FAIL, failed)
        yield Cell(
            f"test_all.py::test_model[{row}]",
            backend,
            status,
            Environment("3.11.7", {"torch": "2.13.0"}),
            backend,
            "1.0",
            **fields,
        )

"""A graph of one node, on which a runtime shows that it works on this machine at all."""

from __future__ import annotations

import tempfile
from pathlib import Path

from .base import Backend, BrokenInstallation

OPSET, IR_VERSION = 13, 7  # old enough for every runtime
# `square (float[2] x) => (float[2] y) {y = Mul(x, x)}` as a field of a ModelProto. It is spelt out
# because a worker need not have onnx, which is slow to import besides.
_GRAPH = (
    b":\x3a\n\x0e\n\x01x\n\x01x\x12\x01y\x22\x03Mul\x12\x06square"
    b"Z\x0f\n\x01x\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x02"
    b"b\x0f\n\x01y\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x02"
)


def square_model(opset: int = OPSET, ir_version: int = IR_VERSION) -> bytes:
    return b"\x08%c%bB\x04\n\x00\x10%c" % (ir_version, _GRAPH, opset)


def square(backend: Backend, model: bytes, can_run: bool) -> None:
    """Build the graph and, if the backend can, see that it squares [1, -2]."""
    import numpy as np

    feed = {"x": np.array([1, -2], np.float32)}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (path := Path(folder, "square.onnx")).write_bytes(model)
        engine = backend.compile(backend.load(path), [feed])
        if can_run and (result := np.ravel(backend.run(engine, feed)[0]).tolist()) != [1, 4]:
            raise BrokenInstallation(
                f"even a graph of one node is wrong: it squares [1, -2] to {result}"
            )

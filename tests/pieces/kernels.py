"""onnxruntime with one faulty kernel. Apart from the tests, so as to start without torch."""

import os
import signal
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime

from pytest_onnxcompat import Backend


@dataclass(frozen=True)
class WrongAbove(Backend):
    """Its Softsign is right up to a limit. It can also fail on a Sin that reads an input."""

    limit: float = 5e3
    on_sin: str | None = None

    def load(self, path):
        model = onnx.load(path)
        graph, inputs = model.graph, {value.name for value in model.graph.input}
        if any(node.op_type == "Sin" and node.input[0] in inputs for node in graph.node):
            if self.on_sin == "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            elif self.on_sin:
                raise RuntimeError("no such kernel")
        for name, value in {"limit": self.limit, "zero": 0}.items():
            graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
        for at, node in reversed(list(enumerate(graph.node))):
            if node.op_type == "Softsign":
                x, node.input[0] = node.input[0], f"wrapped{at}"
                make = onnx.helper.make_node
                graph.node.insert(at, make("Where", [f"fits{at}", x, "zero"], [node.input[0]]))
                graph.node.insert(at, make("Less", [x, "limit"], [f"fits{at}"]))
        return onnxruntime.InferenceSession(model.SerializeToString())

    def run(self, engine, feed):
        return engine.run(None, feed)

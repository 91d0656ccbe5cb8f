"""Backends for diagnoses. Apart from the tests, so as to start without torch."""

from dataclasses import dataclass

import onnx
import onnxruntime

from pytest_onnxcompat import Backend, BackendUnavailable
from pytest_onnxcompat.backends.base import Refusal
from tests.fakes import BadFusion, Fake


class Second(Fake):
    """Another family of runtimes."""


class Third(Fake):
    pass


@dataclass(frozen=True)
class RefusesSymbolicTanh(Backend):
    with_fixed_shapes: str

    def load(self, path):
        model = onnx.load(path)
        sizes = [size for x in model.graph.input for size in x.type.tensor_type.shape.dim]
        for node in (node for node in model.graph.node if node.op_type == "Tanh"):
            if not all(size.HasField("dim_value") for size in sizes):
                raise RuntimeError("no such kernel")
            if self.with_fixed_shapes == "fails otherwise":
                raise RuntimeError("quite another complaint")
            if self.with_fixed_shapes == "cannot be tried":
                raise BackendUnavailable("needs a GPU")
            if self.with_fixed_shapes == "is wrong":
                node.op_type = "Exp"
        return onnxruntime.InferenceSession(model.SerializeToString())

    def run(self, engine, feed):
        return engine.run(None, feed)


@dataclass(frozen=True)
class NeedsItsNeighbours(Backend):
    """Refuses a Tanh beside a Sin, and for another reason any graph without a Tanh."""

    def load(self, path):
        operators = {node.op_type for node in onnx.load(path).graph.node}
        if "Tanh" not in operators:
            raise RuntimeError("quite another complaint")
        if "Sin" in operators:
            raise RuntimeError("no such kernel")

    def run(self, engine, feed):
        raise NotImplementedError


@dataclass(frozen=True)
class Refuses(Backend):
    """onnxruntime, but for some operators or one IR version."""

    operators: str = ""  # with spaces between them
    ir_version: int = 0

    def load(self, path):
        model = onnx.load(path)
        if model.ir_version == self.ir_version:
            raise Refusal("the file is too new", about="version", hint='transform="ir9"')
        for node in model.graph.node:
            if node.op_type in self.operators.split():
                raise Refusal(f"there is no {node.op_type}", [node.op_type])
        return onnxruntime.InferenceSession(path)

    def run(self, engine, feed):
        return engine.run(None, feed)


@dataclass(frozen=True)
class GoesStale(Backend):
    """Right on a session's first run, and wrong on all later ones."""

    def load(self, path):
        return onnxruntime.InferenceSession(path), []

    def run(self, engine, feed):
        session, runs = engine
        runs.append(feed)
        return [output + (len(runs) > 1) for output in session.run(None, feed)]


@dataclass(frozen=True)
class Overshoots(Backend):
    """Its Sin is an Exp, and from opset 20 on a Tanh, which is nearly right for small values."""

    def load(self, path):
        model = onnx.load(path)
        for node in (node for node in model.graph.node if node.op_type == "Sin"):
            node.op_type = "Tanh" if model.opset_import[0].version >= 20 else "Exp"
        return onnxruntime.InferenceSession(model.SerializeToString())

    def run(self, engine, feed):
        return engine.run(None, feed)


WAYS = ("works", "fails otherwise", "cannot be tried", "is wrong")
PICKY = {
    **{way: RefusesSymbolicTanh(way) for way in WAYS},
    "picky": Refuses("Celu DynamicQuantizeLinear Gelu GRU Mish Range Sin Softplus"),
    "no-gemm": Refuses("Gemm"),
    "ir9": Refuses(ir_version=10),
    "pair": NeedsItsNeighbours(),
    "stale": GoesStale(),
    "overshoots": Overshoots(),
    "fusing": BadFusion(),
    "segv": Fake("run", "crash"),
}

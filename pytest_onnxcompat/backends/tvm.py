"""Apache TVM, through its Relax frontend."""

from __future__ import annotations

import contextlib
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..environment import installed_version
from ..result import Runtime
from ..text import describe_error
from .base import Backend, Feed, Refusal

if TYPE_CHECKING:
    from numpy.typing import NDArray

_Shapes = tuple[tuple[int, ...], ...]


@dataclass
class _Model:
    """A graph and what was made of it, for each set of fixed input shapes, or for any (None)."""

    path: Path
    input_names: list[str]
    output_types: list[Any]
    imported: dict[_Shapes | None, Any] = field(default_factory=dict)
    executables: dict[_Shapes | None, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TvmBackend(Backend):
    """TVM. With `static_shapes`, the graph is compiled anew for each probe's shapes."""

    target: str | Mapping[str, Any] = "llvm"
    pipeline: str = "default"
    static_shapes: bool = False

    distributions = ("apache-tvm",)
    install_hint = "pip install apache-tvm"

    def is_installed(self) -> bool:
        return find_spec("tvm") is not None

    def start(self) -> Runtime:
        with _hidden("torch"):  # TVM imports it wherever it can, which doubles its start-up
            import tvm
            import tvm.relax.frontend.onnx

        tvm.relax.get_pipeline(self.pipeline)  # a wrong option is no fault of any model
        if not self._device().exist:
            raise RuntimeError(f"there is no device for the target {self.target!r}")
        return Runtime("apache-tvm", installed_version("apache-tvm") or tvm.__version__)

    def load(self, path: Path) -> _Model:
        import onnx

        graph = onnx.load(path, load_external_data=False).graph
        weights = {weight.name for weight in graph.initializer}
        model = _Model(
            path,
            [value.name for value in graph.input if value.name not in weights],
            [value.type.tensor_type.elem_type for value in graph.output],
        )
        if not self.static_shapes:
            model.imported[None] = _import(model, None)
        return model

    def compile(self, loaded: _Model, feeds: Sequence[Feed]) -> _Model:
        for feed in feeds:
            self._executable(loaded, feed)
        return loaded

    def run(self, engine: _Model, feed: Feed) -> Sequence[NDArray[Any]]:
        import tvm

        device = self._device()
        machine = tvm.relax.VirtualMachine(self._executable(engine, feed), device)
        result = machine["main"](*(tvm.runtime.tensor(feed[n], device) for n in engine.input_names))
        outputs = [result] if len(engine.output_types) == 1 else list(result)
        return list(map(_to_array, outputs, engine.output_types))

    def _executable(self, model: _Model, feed: Feed) -> Any:
        import tvm

        shapes = tuple(feed[n].shape for n in model.input_names) if self.static_shapes else None
        if shapes not in model.executables:
            module = model.imported.pop(shapes, None) or _import(model, shapes)
            module = tvm.relax.transform.DecomposeOpsForInference()(module)
            model.executables[shapes] = tvm.compile(
                module, target=self.target, relax_pipeline=self.pipeline
            )
        return model.executables[shapes]

    def _device(self) -> Any:
        import tvm

        return tvm.device(tvm.target.Target(self.target).get_target_device_type())


def _import(model: _Model, shapes: _Shapes | None) -> Any:
    import onnx
    from tvm.relax.frontend.onnx import from_onnx

    fixed = dict(zip(model.input_names, map(list, shapes), strict=True)) if shapes else None
    try:
        return from_onnx(onnx.load(model.path), shape_dict=fixed)
    except Exception as error:
        if unsupported := re.search(r"not supported for frontend ONNX: (.*)", str(error)):
            operators = sorted(unsupported[1].split(", "))  # TVM's own order changes between runs
            message = f"operators not supported by the Relax frontend: {', '.join(operators)}"
            raise Refusal(message, operators) from error
        # The error does not say which node was being imported, but the frontend's frames do.
        frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
        nodes = [f["node"] for f in frames if isinstance(f.get("node"), onnx.NodeProto)]
        if nodes:
            message = f"cannot import {nodes[-1].op_type} '{nodes[-1].name}': "
            raise Refusal(message + describe_error(error), [nodes[-1].op_type]) from error
        raise


def _to_array(output: Any, onnx_type: int) -> NDArray[Any]:
    import numpy as np
    import onnx

    if hasattr(output, "numpy"):
        array: NDArray[Any] = output.numpy()
        return array
    # Sizes come back as a Shape or a plain number, which carry no dtype of their own.
    values = output if isinstance(output, int | float) else list(output)
    return np.array(values, onnx.helper.tensor_dtype_to_np_dtype(onnx_type))


@contextlib.contextmanager
def _hidden(module: str) -> Iterator[None]:
    if module in sys.modules:
        yield
        return
    sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[module]

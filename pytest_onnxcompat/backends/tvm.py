"""Apache TVM, through its Relax frontend."""

from __future__ import annotations

import contextlib
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..cache.disk import EngineCache, engine_key, graph_digest
from ..core.environment import installed_version
from ..core.exhaustion import exhaustion
from ..core.result import BackendUnavailable, Cell, Fault, Runtime
from ..core.text import describe_error
from .base import Array, Feed, Refusal
from .builtin import Alternative, BuiltinBackend
from .gpu import describe_gpu
from .ort import OrtBackend

_Shapes = tuple[tuple[int, ...], ...]


@dataclass
class _Model:
    """A graph, and a virtual machine for each set of fixed input shapes, or for any (None)."""

    path: Path
    input_names: list[str]
    output_types: list[Any]
    imported: Any = None  # the Relax module for any shapes, between `load` and `compile`
    machines: dict[_Shapes | None, Any] = field(default_factory=dict)
    cache: EngineCache | None = None
    digest: str = ""  # of the graph, where there is a cache


@dataclass(frozen=True, kw_only=True)
class TvmBackend(BuiltinBackend):
    """TVM. With `static_shapes`, the graph is folded and compiled anew for each probe's shapes."""

    target: str | Mapping[str, Any] = "llvm"
    pipeline: str = "default"
    static_shapes: bool = False

    distributions = ("apache-tvm",)
    install_hint = "pip install apache-tvm"
    _modules = ("tvm",)

    def start(self) -> Runtime:
        with _hidden("torch"):  # TVM imports it wherever it can, which doubles its start-up
            import tvm
            import tvm.relax.frontend.onnx

        tvm.relax.get_pipeline(self.pipeline)  # a wrong option is no fault of any model
        if not self._device().exist:
            raise RuntimeError(f"there is no device for the target {self.target!r}")
        gpu = describe_gpu() if self._target().kind.name == "cuda" else None
        return Runtime("apache-tvm", installed_version("apache-tvm") or tvm.__version__, gpu=gpu)

    def load(self, path: Path) -> _Model:
        return self._imported(_Model(path, *_ends(path)))

    def compile(self, loaded: _Model, feeds: Sequence[Feed]) -> _Model:
        for feed in feeds:
            self._machine(loaded, feed)
        return loaded

    def run(self, engine: _Model, feed: Feed) -> Sequence[Array]:
        inputs = [feed[name] for name in engine.input_names]
        return _run(self._machine(engine, feed), self._device(), inputs, engine.output_types)

    @property
    def _takes_any_gpu(self) -> bool:
        return self.target != "llvm"

    @property
    def _needs_feeds(self) -> bool:
        return self.static_shapes

    def _requirements(self) -> list[str]:
        # The last two fold a graph with static shapes.
        return [f"apache-tvm=={self.version}", "onnx", "onnxruntime", "onnxscript"]

    def _load_options(self, cell: Cell, feeds: Sequence[Feed]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("target", "pipeline", "static_shapes")}

    def _alternatives(self, fault: Fault, is_dynamic: bool) -> Iterator[Alternative]:
        if is_dynamic and not self.static_shapes:
            price = "TVM compiles the graph anew for each input shape"
            yield Alternative({"static_shapes": True}, price, is_narrower=True)

    def _load_with_cache(self, path: Path, cache: EngineCache) -> _Model:
        # A key cannot cover a subclass's code, edits to a source build of TVM, or a GPU.
        is_known = type(self) is TvmBackend and installed_version("apache-tvm")
        if not is_known or self._target().kind.name != "llvm":
            return self.load(path)
        model = _Model(path, *_ends(path))
        model.cache, model.digest = cache, graph_digest(path)
        if not self.static_shapes and (machine := self._cached_machine(model, None)):
            model.machines[None] = machine
            return model
        return self._imported(model)

    def _imported(self, model: _Model) -> _Model:
        if not self.static_shapes:
            model.imported = _import(model, None)
        return model

    def _machine(self, model: _Model, feed: Feed) -> Any:
        shapes = tuple(feed[n].shape for n in model.input_names) if self.static_shapes else None
        if shapes not in model.machines:
            cached = self._cached_machine(model, shapes) if self.static_shapes else None
            model.machines[shapes] = cached or self._compiled_machine(model, shapes)
        return model.machines[shapes]

    def _compiled_machine(self, model: _Model, shapes: _Shapes | None) -> Any:
        import tvm

        module, model.imported = model.imported or _import(model, shapes), None
        executable = _compile(module, self._target(), self.pipeline)
        # Running from the library spares generating the machine code a second time, in memory.
        library = _as_library(executable) if model.cache else None
        if model.cache and library and (machine := self._machine_from(library)):
            model.cache.put(self._cache_key(model, shapes), library)
            return machine
        return tvm.relax.VirtualMachine(executable, self._device())

    def _cached_machine(self, model: _Model, shapes: _Shapes | None) -> Any:
        library = model.cache.get(self._cache_key(model, shapes)) if model.cache else None
        return self._machine_from(library) if library else None

    def _machine_from(self, library: bytes) -> Any:
        import tvm

        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                path = Path(folder, "model.so")
                path.write_bytes(library)
                return tvm.relax.VirtualMachine(tvm.runtime.load_module(str(path)), self._device())
        except Exception:  # as where temporary files may not be executed
            return None

    def _cache_key(self, model: _Model, shapes: _Shapes | None) -> str:
        packages = ("apache-tvm", "apache-tvm-ffi", "onnx", *OrtBackend.distributions)
        return engine_key(model.digest, self, *map(installed_version, packages), shapes)

    def _target(self) -> Any:
        import tvm

        return tvm.target.Target(self.target)

    def _device(self) -> Any:
        import tvm

        return tvm.device(self._target().get_target_device_type())


def _as_library(executable: Any) -> bytes | None:
    """The bytes of a shared library, or None without a C compiler to link it."""
    from tvm.support import cc

    if not cc.get_cc():
        return None
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.so")
            executable.export_library(str(path))
            return path.read_bytes()
    except Exception:
        return None


def _import(model: _Model, shapes: _Shapes | None) -> Any:
    import onnx

    fixed = dict(zip(model.input_names, map(list, shapes), strict=True)) if shapes else None
    try:
        return _to_relax(model.path, fixed, _unless_refused)
    except Exception as error:
        if isinstance(error, ImportError) and error.name in ("onnxruntime", "onnxscript"):
            lack = f"static_shapes=True needs {error.name}: pip install {error.name}"
            raise BackendUnavailable(lack) from error
        if unsupported := re.search(r"not supported for frontend ONNX: (.*)", str(error)):
            operators = sorted(unsupported[1].split(", "))  # TVM's own order changes between runs
            message = f"operators not supported by the Relax frontend: {', '.join(operators)}"
            raise Refusal(message, operators) from error
        # The error does not say which node was being imported, but the frontend's frames do.
        frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
        nodes = [f["node"] for f in frames if isinstance(f.get("node"), onnx.NodeProto)]
        if nodes:
            node = nodes[-1]
            message = f"cannot import {node.op_type} '{node.name}': {describe_error(error)}"
            raise Refusal(message, [node.op_type], node=node.name) from error
        raise


def _ends(path: Path) -> tuple[list[str], list[Any]]:
    """The names of the graph's inputs, and the types of its outputs."""
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    weights = {weight.name for weight in graph.initializer}
    inputs = [value.name for value in graph.input if value.name not in weights]
    return inputs, [value.type.tensor_type.elem_type for value in graph.output]


def _to_relax(path: Path, shapes: Any, unless_refused: Callable[[], Any]) -> Any:
    import onnx
    from tvm.relax.frontend.onnx import from_onnx

    graph = _folded(path, shapes, unless_refused) if shapes else onnx.load(path)
    return from_onnx(graph, shape_dict=shapes)


def _folded(path: Path, shapes: Any, unless_refused: Callable[[], Any]) -> Any:
    """The graph for these input shapes, with all that follows from them computed beforehand.

    Fixed inputs alone are not enough, since Relax treats even a constant size as symbolic once a
    node has computed it. A graph that onnxruntime cannot load is left as it is.
    """
    import onnx
    import onnxruntime

    model = onnx.load(path)
    for value in model.graph.input:
        sizes = shapes.get(value.name, ())
        for dim, size in zip(value.type.tensor_type.shape.dim, sizes, strict=False):
            dim.dim_value = size
    del model.graph.value_info[:]  # it has the symbolic sizes
    # onnxruntime refuses a branch that these shapes do not fit, even if it is never taken.
    if any(node.op_type == "If" for node in model.graph.node):
        import onnxscript.optimizer

        for value in model.graph.output:  # its rank may depend on the branch
            value.type.tensor_type.ClearField("shape")
        with unless_refused():
            onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True)
    with tempfile.TemporaryDirectory() as folder:
        fixed, folded = Path(folder, "fixed.onnx"), Path(folder, "folded.onnx")
        # onnx refuses a name for the weights that is taken in the working folder.
        onnx.save(model, fixed, save_as_external_data=True, location=f"{fixed.parent.name}.data")
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded)
        with unless_refused():
            onnxruntime.InferenceSession(str(fixed), options, ["CPUExecutionProvider"])
            return onnx.load(folded)
    return onnx.load(path)


def _compile(module: Any, target: Any, pipeline: str) -> Any:
    import tvm

    module = tvm.relax.transform.DecomposeOpsForInference()(module)
    if pipeline == "zero":  # it folds and fuses, and leaves the lowering to another
        with target:
            module, pipeline = tvm.relax.get_pipeline("zero")(module), "default"
    return tvm.compile(module, target=target, relax_pipeline=pipeline)


def _run(
    machine: Any, device: Any, inputs: Sequence[Any], output_types: Sequence[Any]
) -> list[Any]:
    import tvm

    result = machine["main"](*(tvm.runtime.tensor(array, device) for array in inputs))
    return list(map(_to_array, [result] if len(output_types) == 1 else result, output_types))


def _load(
    path: str,
    feed: Any,
    enter: Callable[[str], None],
    *,
    target: Any,
    pipeline: str,
    static_shapes: bool,
) -> Callable[[Any], Any]:
    import tvm

    names, output_types = _ends(Path(path))
    target = tvm.target.Target(target)
    device, machines = tvm.device(target.get_target_device_type()), {}

    def machine(feed: Any, enter: Callable[[str], None] = lambda stage: None) -> Any:
        shapes = {name: list(feed[name].shape) for name in names} if static_shapes else None
        if (key := str(shapes)) not in machines:
            enter("compile" if static_shapes else "load")
            module = _to_relax(Path(path), shapes, lambda: contextlib.suppress(Exception))
            enter("compile")
            machines[key] = tvm.relax.VirtualMachine(_compile(module, target, pipeline), device)
        return machines[key]

    machine(feed, enter)
    return lambda feed: _run(machine(feed), device, [feed[name] for name in names], output_types)


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    """TVM may take a graph that another tool refuses. A full disk is no such refusal."""
    try:
        yield
    except Exception as error:
        if exhaustion(error):
            raise
        print(f"the graph could not be folded: {describe_error(error)}")  # into the runtime's log


def _to_array(output: Any, onnx_type: int) -> Any:
    import numpy as np
    import onnx

    if hasattr(output, "numpy"):
        return output.numpy()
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

"""TensorRT and TensorRT-RTX. We parse and build; Polygraphy's runner executes."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ...cache.disk import EngineCache, engine_key, graph_digest
from ...core.files import sha256
from ...core.result import Runtime, TensorInfo
from ..base import Array, Feed, Refusal
from ..builtin import BuiltinBackend
from .execution import Execution
from .library import CLASSIC, RTX, Library, load_library

_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}
# For each input that can vary: the least, usual and greatest of its shapes, or of its values.
_Profile = dict[str, tuple[list[int], list[int], list[int]]]


@dataclass
class _Model:
    builder: Any
    network: Any
    parser: Any  # owns the weights that the network points to
    input_names: list[str]
    output_names: list[str]
    profile: _Profile | None = None
    engine: Any = None
    execution: Execution | None = None  # of that engine, from its first run on
    cache: EngineCache | None = None
    digest: str = ""  # of the graph, where there is a cache

    @property
    def inputs(self) -> list[Any]:
        return [self.network.get_input(index) for index in range(self.network.num_inputs)]

    @property
    def outputs(self) -> list[Any]:
        return [self.network.get_output(index) for index in range(self.network.num_outputs)]

    def graph_name(self, tensor: Any) -> str:
        """TensorRT puts `__` before the name of an input that is also an output."""
        name: str = tensor.name
        return name if name in self.input_names else name.removeprefix("__")


@dataclass(frozen=True, kw_only=True)
class TrtBackend(BuiltinBackend):
    """TensorRT, strongly typed: the precision of every layer is that of the ONNX graph."""

    tf32: bool = False
    workspace_bytes: int | None = None
    optimization_level: int | None = None
    plugin_libraries: Sequence[str | os.PathLike[str]] = ()

    distributions = ("tensorrt", "tensorrt-rtx")
    install_hint = "pip install tensorrt-rtx (or tensorrt) polygraphy nvidia-cuda-runtime-cu12"
    _modules = (CLASSIC, RTX)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.optimization_level not in (None, *range(6)):
            raise ValueError(f"optimization_level must be 0 to 5, not {self.optimization_level!r}")

    def start(self) -> Runtime:
        import onnx  # noqa: F401 (now, while the first model is still being exported)

        return self._library().runtime

    def load(self, path: Path) -> _Model:
        import onnx

        library = self._library()
        trt = library.trt
        graph = onnx.load(path, load_external_data=False).graph
        builder = trt.Builder(library.logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, library.logger)
        if not parser.parse_from_file(str(path)) or not network.num_outputs:
            errors = [parser.get_error(index) for index in range(parser.num_errors)]
            operators = [_operator(error) for error in errors]
            lines = dict.fromkeys(map(_describe_parser_error, errors)) or ["no outputs were parsed"]
            node = next((error.node_name() for error in errors if error.node() >= 0), None)
            raise library.failure("\n".join(lines), [name for name in operators if name], node)
        inputs, outputs = ([value.name for value in side] for side in (graph.input, graph.output))
        return _Model(builder, network, parser, inputs, outputs)

    def compile(self, loaded: _Model, feeds: Sequence[Feed]) -> _Model:
        """Build one engine for these feeds and all earlier ones, unless it exists already."""
        profile = _profile_spanning(loaded, feeds)
        if profile == loaded.profile:
            return loaded
        library = self._library()
        cache = loaded.cache
        key = self._cache_key(library, loaded, profile) if cache else ""
        plan = cache.get(key) if cache else None
        if plan is None or not _deserialize(library, loaded, plan):
            plan = self._build(library, loaded, profile)
            if not _deserialize(library, loaded, plan):
                raise library.failure("the engine was built, but could not be deserialized")
            if cache:  # without a GPU, all that is ever needed again is that it was built
                cache.put(key, b"" if library.runtime.cannot_run else bytes(plan))
        loaded.profile = profile
        return loaded

    def run(self, engine: _Model, feed: Feed) -> Sequence[Array]:
        import numpy as np

        model = self.compile(engine, [feed])  # a test with its own assertions brings new shapes
        library = self._library()
        inputs = {
            # Contiguous, since shape inputs are read through a bare pointer.
            tensor.name: np.array(feed[model.graph_name(tensor)], _dtype(tensor), order="C")
            for tensor in model.inputs
        }
        try:
            model.execution = model.execution or Execution(library, model.engine)
            outputs = model.execution.run(inputs, {t.name: _dtype(t) for t in model.outputs})
        except Exception as error:
            # After a failure on the device, CUDA may refuse everything that follows.
            failure = library.failure(f"{type(error).__name__}: {error}")
            if isinstance(failure, Refusal):
                failure.spoils_process = True
            raise failure from error
        return [outputs[name] for name in model.output_names]

    def _requirements(self) -> list[str]:
        numbers = (self.version or "").split(".")
        # TensorRT-RTX counts from 1, and the first TensorRT on PyPI was 7.
        distribution = "tensorrt-rtx" if numbers[0] in tuple("0123456") else "tensorrt"
        # Its releases end in the number of a build, which nobody knows them by.
        rest = ".*" if len(numbers) < 4 and numbers[-1].isdecimal() else ""
        runtime = f"{distribution}=={self.version}{rest}"
        return [runtime, "onnx", "polygraphy>=0.53", "nvidia-cuda-runtime-cu12"]

    def _load_with_cache(self, path: Path, cache: EngineCache) -> _Model:
        model = self.load(path)
        if type(self) is TrtBackend:  # a key cannot cover a subclass's code
            model.cache, model.digest = cache, graph_digest(path)
        return model

    def _cache_key(self, library: Library, model: _Model, profile: _Profile) -> str:
        plugins = [sha256(Path(path)) for path in self.plugin_libraries]
        tf32_override = os.environ.get("NVIDIA_TF32_OVERRIDE")
        return engine_key(model.digest, self, library.runtime, profile, plugins, tf32_override)

    def _parsed_types(self, loaded: _Model) -> Sequence[TensorInfo]:
        inputs = [_info(loaded.graph_name(tensor), tensor) for tensor in loaded.inputs]
        return [*inputs, *(_info(tensor.name, tensor) for tensor in loaded.outputs)]

    def _library(self) -> Library:
        library = load_library(tuple(os.fspath(path) for path in self.plugin_libraries))
        library.errors.clear()
        return library

    def _build(self, library: Library, model: _Model, profile: _Profile) -> Any:
        config = self._configure(library, model.builder)
        if profile:
            ranges = model.builder.create_optimization_profile()
            for tensor in model.inputs:
                if tensor.name in profile:
                    setter = ranges.set_shape_input if tensor.is_shape_tensor else ranges.set_shape
                    setter(tensor.name, *profile[tensor.name])
            if config.add_optimization_profile(ranges) < 0:
                raise library.failure(f"the optimization profile was refused: {profile}")
        plan = model.builder.build_serialized_network(model.network, config)
        if plan is None:
            raise library.failure("the build failed")
        return plan

    def _configure(self, library: Library, builder: Any) -> Any:
        trt = library.trt
        config = builder.create_builder_config()
        (config.set_flag if self.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
        if self.workspace_bytes is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, self.workspace_bytes)
        if self.optimization_level is not None:
            config.builder_optimization_level = self.optimization_level
        if not library.is_rtx:
            # Kernel timings are shared by all the builds of this process. RTX takes none.
            if not _timing_caches:
                _timing_caches.append(config.create_timing_cache(b""))
            config.set_timing_cache(_timing_caches[0], False)
        elif not library.runtime.cannot_run:
            # The default targets leave out some GPUs that RTX runs on, such as the T4.
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
        return config


_timing_caches: list[Any] = []


@cache
def _runtime(trt: Any, logger: Any) -> Any:
    """Kept for the life of the process, since it must outlive its engines."""
    return trt.Runtime(logger)


def _deserialize(library: Library, model: _Model, plan: Any) -> bool:
    if library.runtime.cannot_run:
        return True
    engine = _runtime(library.trt, library.logger).deserialize_cuda_engine(plan)
    if engine is not None:
        model.execution, model.engine = None, engine
    return engine is not None


def _profile_spanning(model: _Model, feeds: Sequence[Feed]) -> _Profile:
    """The model's profile, widened. It stands for the earlier feeds, so they are not read again."""
    profile = {}
    for tensor in model.inputs:
        arrays = [feed[model.graph_name(tensor)] for feed in feeds]
        if tensor.is_shape_tensor:
            seen = [[int(value) for value in array.ravel()] for array in arrays]
        elif -1 in tuple(tensor.shape):
            seen = [list(array.shape) for array in arrays]
        else:
            continue
        if model.profile:
            least, usual, greatest = model.profile[tensor.name]
            seen = [usual, least, greatest, *seen]
        by_axis = list(zip(*seen, strict=False))
        profile[tensor.name] = (list(map(min, by_axis)), seen[0], list(map(max, by_axis)))
    return profile


def _describe_parser_error(error: Any) -> str:
    reason = re.sub(r"\s+", " ", error.desc()).strip()
    node = f"'{error.node_name()}'" if error.node() >= 0 else ""
    place = f"{_operator(error)} {node}".strip()
    return ": ".join(filter(None, [place, error.code().name, reason]))


def _operator(error: Any) -> str:
    """Some errors have no node, and name the operator only through the function that raised."""
    if error.node() >= 0:
        return str(error.node_operator())
    import onnx

    name = str(error.func()).removeprefix("import")
    return name if onnx.defs.has(name) else ""


def _dtype(tensor: Any) -> str:
    name: str = tensor.dtype.name
    return _DTYPES.get(name, name.lower())


def _info(name: str, tensor: Any) -> TensorInfo:
    try:
        shape = tuple(None if size < 0 else size for size in tensor.shape)
    except ValueError:  # the rank is not known before the build
        return TensorInfo(name, _dtype(tensor), None)
    return TensorInfo(name, _dtype(tensor), shape)

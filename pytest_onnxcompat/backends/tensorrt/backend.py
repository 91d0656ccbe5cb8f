"""TensorRT and TensorRT-RTX. We parse and build; Polygraphy's runner executes."""

from __future__ import annotations

import ctypes
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from ...cache.disk import EngineCache, engine_key, graph_digest
from ...core.files import sha256
from ...core.result import Cell, Fault, Runtime, Stage, TensorInfo
from ..base import Array, Feed, Refusal
from ..builtin import SLOWER, Alternative, BuiltinBackend
from ..profiles import Profile, check_profiles
from .execution import Execution
from .library import CLASSIC, RTX, Library, load_library

_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}
# The example's engine takes inputs up to this many times its size. Larger ones get others.
_NEAR = 16


@dataclass
class _Model:
    builder: Any
    network: Any
    parser: Any  # owns the weights that the network points to
    input_names: list[str]
    output_names: list[str]
    known: list[Any] = field(default_factory=list)  # the `_sizes` of the feeds so far
    # Each engine as its profile and its plan. Only one at a time takes the GPU's memory.
    plans: list[tuple[Profile, Any]] = field(default_factory=list)
    profile: Profile | None = None
    engine: Any = None
    execution: Execution | None = None  # of that engine, from its first run on
    cache: EngineCache | None = None
    digest: str = ""  # of the graph, where there is a cache

    @property
    def inputs(self) -> list[Any]:
        return _inputs(self.network)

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
    profiles: Sequence[Profile] = ()

    distributions = ("tensorrt", "tensorrt-rtx")
    install_hint = "pip install tensorrt-rtx (or tensorrt) polygraphy nvidia-cuda-runtime-cu12"
    _modules = (CLASSIC, RTX)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.optimization_level not in (None, *range(6)):
            raise ValueError(f"optimization_level must be 0 to 5, not {self.optimization_level!r}")
        check_profiles(self.profiles)

    def start(self) -> Runtime:
        import onnx  # noqa: F401 (now, while the first model is still being exported)

        return self._library().runtime

    def load(self, path: Path) -> _Model:
        import onnx

        library = self._library()
        graph = onnx.load(path, load_external_data=False).graph
        builder, network, parser = _tools(library.trt, library.logger)
        if not parser.parse_from_file(str(path)) or not network.num_outputs:
            errors = [parser.get_error(index) for index in range(parser.num_errors)]
            operators = [_operator(error) for error in errors]
            lines = dict.fromkeys(map(_describe_parser_error, errors)) or ["no outputs were parsed"]
            node = next((error.node_name() for error in errors if error.node() >= 0), None)
            raise library.failure("\n".join(lines), [name for name in operators if name], node)
        inputs, outputs = ([value.name for value in side] for side in (graph.input, graph.output))
        return _Model(builder, network, parser, inputs, outputs)

    def compile(self, loaded: _Model, feeds: Sequence[Feed]) -> _Model:
        """Build for the user's profiles, or else for the first feed and those that are near it."""
        new = [_sizes(feed) for feed in feeds]
        loaded.known += [sizes for sizes in new if sizes not in loaded.known]
        for profile in _users(loaded.network, self.profiles, loaded.known):
            self._take_engine(loaded, profile)
        return self._ready_for(loaded, new[0]) if new else loaded

    def run(self, engine: _Model, feed: Feed) -> Sequence[Array]:
        import numpy as np

        model = self._ready_for(engine, _sizes(feed))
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

    @property
    def _profiles(self) -> Sequence[Profile]:
        return self.profiles

    def _requirements(self) -> list[str]:
        numbers = (self.version or "").split(".")
        # TensorRT-RTX counts from 1, and the first TensorRT on PyPI was 7.
        distribution = "tensorrt-rtx" if numbers[0] in tuple("0123456") else "tensorrt"
        # Its releases end in the number of a build, which nobody knows them by.
        rest = ".*" if len(numbers) < 4 and numbers[-1].isdecimal() else ""
        runtime = f"{distribution}=={self.version}{rest}"
        return [runtime, "onnx", "polygraphy>=0.53", "nvidia-cuda-runtime-cu12"]

    def _load_options(self, cell: Cell, feeds: Sequence[Feed]) -> dict[str, Any]:
        is_rtx = cell.runtime_edition == "RTX"
        # Not `_sizes`, which has values of the user's inputs.
        shapes = [{name: array.shape for name, array in feed.items()} for feed in feeds]
        return {
            "module": RTX if is_rtx else CLASSIC,
            "libraries": [Path(path).absolute() for path in self.plugin_libraries],
            "shapes": list({str(each): each for each in shapes}.values()),
            "profiles": self.profiles,
            "settings": self._settings(is_rtx and not cell.cannot_run),
        }

    def _alternatives(self, fault: Fault, is_dynamic: bool) -> Iterator[Alternative]:
        if self.optimization_level != 0 and fault.stage is not Stage.LOAD:
            yield Alternative({"optimization_level": 0}, SLOWER)

    def _load_with_cache(self, path: Path, cache: EngineCache) -> _Model:
        model = self.load(path)
        if type(self) is TrtBackend:  # a key cannot cover a subclass's code
            model.cache, model.digest = cache, graph_digest(path)
        return model

    def _cache_key(self, library: Library, model: _Model, profile: Profile) -> str:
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

    def _ready_for(self, model: _Model, sizes: Any) -> _Model:
        """With an engine that takes a feed of these sizes."""
        built = [*([] if model.profile is None else [model.profile]), *(p for p, _ in model.plans)]
        try:
            profile = _profile_for(model.network, sizes, model.known, self.profiles, built)
        except ValueError as error:
            raise Refusal(str(error)) from None
        if profile not in built:
            model.known.append(sizes)
        self._take_engine(model, profile)
        return model

    def _take_engine(self, model: _Model, profile: Profile) -> None:
        if profile == model.profile:
            return
        library, cache = self._library(), model.cache
        model.profile = model.execution = model.engine = None
        key = self._cache_key(library, model, profile) if cache else ""
        plan = next((plan for own, plan in model.plans if own == profile), None)
        plan = cache.get(key) if plan is None and cache else plan
        if plan is None or not _deserialize(library, model, plan):
            plan = self._build(library, model, profile)
            if not _deserialize(library, model, plan):
                raise library.failure("the engine was built, but could not be deserialized")
            if library.runtime.cannot_run:  # all that is ever needed again is that it was built
                plan = b""
            if cache:
                cache.put(key, bytes(plan))
        model.plans = [pair for pair in model.plans if not _contains(profile, pair[0])]
        model.plans.append((profile, plan))
        model.profile = profile

    def _build(self, library: Library, model: _Model, profile: Profile) -> Any:
        config = self._configure(library, model.builder)
        if (plan := _plan(model.builder, model.network, config, profile)) is None:
            ranges = (
                f"'{name}' from {least} to {most}" for name, (least, _, most) in profile.items()
            )
            raise library.failure(
                f"the build failed for {', '.join(ranges)}" if model.plans else "the build failed"
            )
        return plan

    def _configure(self, library: Library, builder: Any) -> Any:
        is_for_this_gpu = library.is_rtx and not library.runtime.cannot_run
        config = _config(library.trt, builder, **self._settings(is_for_this_gpu))
        if not library.is_rtx:
            # Kernel timings are shared by all the builds of this process. RTX takes none.
            if not _timing_caches:
                _timing_caches.append(config.create_timing_cache(b""))
            config.set_timing_cache(_timing_caches[0], False)
        return config

    def _settings(self, is_for_this_gpu: bool) -> dict[str, Any]:
        own = ("tf32", "workspace_bytes", "optimization_level")
        return {**{name: getattr(self, name) for name in own}, "is_for_this_gpu": is_for_this_gpu}


_timing_caches: list[Any] = []


@cache
def _runtime(trt: Any, logger: Any) -> Any:
    """Kept for the life of the process, since it must outlive its engines."""
    return trt.Runtime(logger)


def _deserialize(library: Library, model: _Model, plan: Any) -> bool:
    if library.runtime.cannot_run:
        return True
    model.engine = _runtime(library.trt, library.logger).deserialize_cuda_engine(plan)
    return model.engine is not None


def _tools(trt: Any, logger: Any) -> tuple[Any, Any, Any]:
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    return builder, network, trt.OnnxParser(network, logger)


def _inputs(network: Any) -> list[Any]:
    return [network.get_input(index) for index in range(network.num_inputs)]


def _config(
    trt: Any,
    builder: Any,
    tf32: bool,
    workspace_bytes: int | None,
    optimization_level: int | None,
    is_for_this_gpu: bool,
) -> Any:
    config = builder.create_builder_config()
    (config.set_flag if tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if workspace_bytes is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_bytes)
    if optimization_level is not None:
        config.builder_optimization_level = optimization_level
    if is_for_this_gpu:  # RTX's default targets leave out some GPUs that it runs on, such as the T4
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    return config


def _plan(builder: Any, network: Any, config: Any, profile: Any) -> Any:
    """None if the build fails, and then only the logger has the reason."""
    if profile:
        ranges = builder.create_optimization_profile()
        for tensor in _inputs(network):
            if tensor.name in profile:
                setter = ranges.set_shape_input if tensor.is_shape_tensor else ranges.set_shape
                setter(tensor.name, *profile[tensor.name])
        if config.add_optimization_profile(ranges) < 0:
            return None
    return builder.build_serialized_network(network, config)


def _sizes(feed: Any) -> Any:
    """Each input's shape, and its values if they may be sizes themselves."""
    return {
        name: [list(x.shape), x.ravel().tolist() if x.dtype.kind in "ib" and x.size <= 64 else []]
        for name, x in feed.items()
    }


def _varying(network: Any, sizes: Any) -> dict[str, list[int]]:
    """Of a feed's sizes, those that a profile must cover."""
    found = {}
    for tensor in _inputs(network):
        # TensorRT puts `__` before the name of an input that is also an output.
        shape, values = sizes.get(tensor.name) or sizes[tensor.name.removeprefix("__")]
        if tensor.is_shape_tensor or -1 in tuple(tensor.shape):
            found[tensor.name] = list(map(int, values)) if tensor.is_shape_tensor else shape
    return found


def _spanning(points: Sequence[Mapping[str, list[int]]]) -> Any:
    """The profile of each input's least, usual and greatest sizes. The first point is usual."""
    profile = {}
    for name, usual in points[0].items():
        by_axis = list(zip(*(point[name] for point in points), strict=False))
        profile[name] = [list(map(min, by_axis)), usual, list(map(max, by_axis))]
    return profile


def _contains(outer: Any, inner: Any) -> bool:
    return all(
        low <= size <= high
        for name, shapes in inner.items()
        for shape in shapes
        for low, size, high in zip(outer[name][0], shape, outer[name][2], strict=False)
    )


def _users(network: Any, profiles: Sequence[Any], known: Sequence[Any]) -> list[Any]:
    """Those of the user's profiles that are for this graph, and not for one that it is cut from."""
    if not (profiles and known):
        return []
    own, found = _spanning([_varying(network, sizes) for sizes in known]), []
    dynamic = {tensor.name for tensor in _inputs(network) if -1 in tuple(tensor.shape)}
    for profile in profiles:
        given = {name: profile.get(name, profile.get(name.removeprefix("__"))) for name in dynamic}
        if dynamic and all(given.values()) and profile.keys() <= known[0].keys():
            found.append(own | {name: list(map(list, shapes)) for name, shapes in given.items()})
    return found


def _profile_for(
    network: Any, sizes: Any, known: Sequence[Any], profiles: Sequence[Any], built: Sequence[Any]
) -> Any:
    """The profile of the engine for a feed: one that is built, the user's, or a new one.

    Memory follows each axis's maximum, all at once. So a new profile takes in other known feeds
    only while that is at most twice the largest of them.
    """
    point, users = _varying(network, sizes), _users(network, profiles, [*known, sizes])
    for profile in (*built, *users):
        if _contains(profile, _spanning([point])):
            return profile
    if users:
        raise ValueError(f"the input shapes {point} are outside the backend's profiles")

    def elements(*points: Any) -> int:
        return sum(
            math.prod(max(abs(n), 1) for n in ends[2]) for ends in _spanning(points).values()
        )

    others = sorted((_varying(network, other) for other in known), key=elements)
    most, taken = 2 * max(map(elements, [point, *others])), [point]
    if not built:
        most = min(most, _NEAR * elements(point))
    for other in reversed(others) if built else others:
        taken += [other] if elements(*taken, other) <= most else []
    widest = _spanning([point, *others])  # smaller sizes cost nothing
    return {name: [widest[name][0], *ends[1:]] for name, ends in _spanning(taken).items()}


def _load(
    path: str,
    feed: Any,
    enter: Callable[[str], None],
    *,
    module: str,
    libraries: Sequence[str],
    shapes: Sequence[Any],
    profiles: Sequence[Any],
    settings: Mapping[str, Any],
) -> Callable[[Any], Any]:
    import onnx

    is_rtx = module == "tensorrt_rtx"
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(is_rtx))
    trt = import_module(module)
    logger = trt.Logger(trt.Logger.WARNING)
    for library in libraries:
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    trt.init_libnvinfer_plugins(logger, "")
    builder, network, parser = _tools(trt, logger)
    outputs = [output.name for output in onnx.load(path, load_external_data=False).graph.output]
    own, built, plans = _sizes(feed), list[Any](), []
    known = [{n: [each[n], own[n][1]] for n in own} for each in shapes if each.keys() == own.keys()]
    known.append(own)

    def plan_for(sizes: Any) -> Any:
        profile = _profile_for(network, sizes, known, profiles, built)
        if profile not in built:
            plan = _plan(builder, network, _config(trt, builder, **settings), profile)
            if plan is None:
                raise RuntimeError("the build failed; the log says why")
            built.append(profile)
            plans.append((plan, parser))  # which owns the weights that the network points to
        return plans[built.index(profile)][0]

    def run(feed: Any) -> Any:
        from polygraphy.backend.trt import TrtRunner

        runtime = trt.Runtime(logger)
        engine = runtime.deserialize_cuda_engine(plan_for(_sizes(feed)))
        configs = [engine.create_runtime_config()] if is_rtx else []
        for runtime_config in configs:  # or a new shape runs on fallback kernels at first
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            runtime_config.dynamic_shapes_kernel_specialization_strategy = eager
        with TrtRunner(engine.create_execution_context(*configs)) as runner:
            results = runner.infer({t.name: feed[t.name] for t in _inputs(network)})
            return [results[name].copy() for name in outputs]

    enter("load")
    if not parser.parse_from_file(path):
        raise RuntimeError([str(parser.get_error(index)) for index in range(parser.num_errors)])
    enter("compile")
    for profile in _users(network, profiles, known):
        plan_for({**known[0], **{name: [ends[2], ends[1]] for name, ends in profile.items()}})
    plan_for(known[0])
    return run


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

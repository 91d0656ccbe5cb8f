"""onnxruntime."""

from __future__ import annotations

import ctypes
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..core.environment import installed_version
from ..core.result import BackendUnavailable, Cause, Cell, Fault, Runtime, Stage
from ..core.text import quoted, unknown_name
from .base import Array, BrokenInstallation, Feed, Placement, Refusal
from .builtin import SLOWER, Alternative, BuiltinBackend, is_pinned
from .gpu import NoGpu, describe_gpu, visible_gpus

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# Each provider of TensorRT, with the module in which pip installs the libraries that it needs.
_TENSORRT = {
    "TensorrtExecutionProvider": "tensorrt_libs",
    "NvTensorRTRTXExecutionProvider": "tensorrt_rtx_libs",
}
_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_OPERATOR_IN_MESSAGE = re.compile(
    r"implementation for (\w+)\(|while running (\w+) node|No Op registered for (\w+)"
    r"|[Oo]p(?:erator)? \((\w+)\)|(\w+)\(-?\d+\) is not a registered function"
)
_NODE_IN_MESSAGE = re.compile(r"(?:Name:|with name |node \()'([^']+)'")
# The types that NumPy lacks. They travel as ONNX's bytes, in which the narrowest are packed.
_FOREIGN_TYPE = re.compile(r"bfloat16|float[468]_?e|int[24]\b")

# The file, line and C++ signature that precede the words of a message.
_CPP_ORIGIN = re.compile(
    r"\S+\.(?:h|cc):\d+ [^()\n]*::[^()\n]*\((?:[^()]|\([^()]*\))*\)(?: const)? "
)
# How an error of loading begins. It is dropped, because it holds a temporary path.
_PREAMBLE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : Load model from .*? failed:"
    r"|^.* ERROR_CODE: \d+, ERROR_MESSAGE: "  # and onnxruntime-web's, which says nothing
)
_TO_IR9 = 'transform="ir9" (after another transform, as in ["fp16", "ir9"])'
_TOO_NEW = {
    "opset": re.compile(r"Opset (\d+) is under development.* ai\.onnx is till opset (\d+)"),
    "IR version": re.compile(r"model IR version: (\d+), max supported IR version: (\d+)"),
}


@dataclass(frozen=True, kw_only=True)
class OrtBackend(BuiltinBackend):
    """onnxruntime, on the CPU unless other providers are named."""

    providers: Sequence[str | tuple[str, Mapping[str, Any]]] = (CPU,)
    optimization: str = "all"
    custom_op_libraries: Sequence[str | os.PathLike[str]] = ()
    tf32: bool = False
    # Whether to skip without the provider or a GPU. One that a user has named must be there.
    _is_optional: bool = field(default=False, compare=False, repr=False)

    # The special builds come first: this plugin's own dependency installs the plain one too.
    distributions = (
        "onnxruntime-gpu",
        "onnxruntime-directml",
        "onnxruntime-openvino",
        "onnxruntime",
    )
    _modules = ("onnxruntime",)
    _family = "onnxruntime"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_optimization(self.optimization)
        if isinstance(self.providers, str) or not self.providers:
            raise ValueError("providers must be a list, such as ['CUDAExecutionProvider']")

    @property
    def install_hint(self) -> str:
        if not self._nvidia_options:
            return "pip install onnxruntime"
        # The two share one folder, and this plugin's own dependency installs the first.
        return (
            "pip uninstall -y onnxruntime onnxruntime-gpu && "
            'pip install "onnxruntime-gpu[cuda,cudnn]"'
        )

    def is_installed(self) -> bool:
        if self._is_optional and not is_pinned(self):
            return bool(installed_version("onnxruntime-gpu")) or _has_cuda_library()
        return super().is_installed()

    def start(self) -> Runtime:
        onnxruntime = _start(self._provider_names, self._environment)
        available = onnxruntime.get_available_providers()
        if self._is_optional and CUDA not in available:
            raise BackendUnavailable(f"this onnxruntime has no {CUDA}; {self.install_hint}")
        if lack := self._lack_of_device():
            raise BackendUnavailable(f"{CUDA} needs an NVIDIA GPU ({lack})")
        self._require_providers(available, "this onnxruntime has")
        nvidia = self._nvidia_options
        gpu = describe_gpu(int(nvidia[0].get("device_id", 0))) if nvidia else None
        self._session_options()  # a library that does not load is no fault of any model
        version = onnxruntime.__version__
        owners = [name for name in self.distributions if installed_version(name) == version]
        return Runtime(owners[0] if owners else "onnxruntime", version, gpu=gpu)

    def load(self, path: Path) -> Any:
        try:
            session = _session(str(path), self._session_options(), self._providers)
        except Exception as error:
            raise refusal(error) from error
        # A provider whose libraries do not load is dropped with a mere warning.
        self._require_providers(session.get_providers(), "the session could start only")
        if self._accelerators and [p for p, n in self._placement(session).items() if n] == [CPU]:
            raise Refusal(
                f"provider {quoted(self._accelerators)} takes none of the graph's nodes, "
                "so it would run wholly on the CPU",
                about="provider",
            )
        return session

    def run(self, engine: Any, feed: Feed) -> Sequence[Array]:
        # OrtValues rather than plain arrays, because `run` knows only NumPy's own types. But
        # no OrtValue can be made of text.
        has_text = any(array.dtype.kind in "OU" for array in feed.values())
        values = {name: array if has_text else _to_value(array) for name, array in feed.items()}
        try:
            outputs = (engine.run if has_text else engine.run_with_ort_values)(None, values)
        except Exception as error:
            raise refusal(error) from error
        return [output if has_text else _to_array(output, feed) for output in outputs]

    def _requirements(self) -> list[str]:
        distribution = "onnxruntime-gpu[cuda,cudnn]" if self._nvidia_options else "onnxruntime"
        has_tensorrt = "TensorrtExecutionProvider" in self._provider_names
        tensorrt = ["tensorrt-cu12-libs==10.*"] if has_tensorrt else []
        return [f"{distribution}=={self.version}", "onnx", *tensorrt]

    def _load_options(self, cell: Cell, feeds: Sequence[Feed]) -> dict[str, Any]:
        return {
            "providers": self._providers,
            "optimization": self.optimization,
            "libraries": [Path(path).absolute() for path in self.custom_op_libraries],
            "environment": self._environment,
        }

    def _alternatives(self, fault: Fault, is_dynamic: bool) -> Iterator[Alternative]:
        return less_optimised(self.optimization, fault)

    def _lack_of_device(self) -> str | None:
        try:
            if self._is_optional:
                visible_gpus()
        except NoGpu as reason:
            return str(reason)
        return None

    def _placement(self, engine: Any) -> Placement:
        can_tell = hasattr(engine, "get_provider_graph_assignment_info")
        if self._provider_names == [CPU] or not can_tell:
            return {}
        taken: dict[str, list[tuple[str, str]]] = {name: [] for name in self._provider_names}
        for part in engine.get_provider_graph_assignment_info():
            taken.setdefault(part.ep_name, []).extend((n.name, n.op_type) for n in part.get_nodes())
        return taken

    def _session_options(self) -> Any:
        options = _options(self.optimization, self.custom_op_libraries)
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "0").split(",")[0])
        # Idle threads that spin would take the cores from the next export.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if self._provider_names != [CPU]:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return options

    @property
    def _providers(self) -> list[tuple[str, dict[str, Any]]]:
        """Names with options. CUDA's own default, TF32, is too coarse for our tolerance."""
        defaults = {CUDA: {"use_tf32": str(int(self.tf32))}}
        pairs = [(entry, {}) if isinstance(entry, str) else entry for entry in self.providers]
        return [(name, {**defaults.get(name, {}), **options}) for name, options in pairs]

    @property
    def _environment(self) -> dict[str, str]:
        """The TensorRT providers have no option for TF32, but TensorRT heeds this variable."""
        is_asked_for = self.tf32 or any(
            str(options.get("use_tf32")) in ("1", "True", "true") for _, options in self._providers
        )
        has_tensorrt = any(name in _TENSORRT for name in self._provider_names)
        return {"NVIDIA_TF32_OVERRIDE": "0"} if has_tensorrt and not is_asked_for else {}

    @property
    def _provider_names(self) -> list[str]:
        return [name for name, _ in self._providers]

    @property
    def _nvidia_options(self) -> list[dict[str, Any]]:
        return [options for name, options in self._providers if name in (CUDA, *_TENSORRT)]

    @property
    def _takes_any_gpu(self) -> bool:
        chosen = (int(options.get("device_id", 0)) for options in self._nvidia_options)
        return bool(self._nvidia_options) and not any(chosen)

    @property
    def _accelerators(self) -> list[str]:
        """The providers that are preferred to the CPU."""
        return list(itertools.takewhile(lambda name: name != CPU, self._provider_names))

    def _require_providers(self, present: Sequence[str], what: str) -> None:
        if missing := [name for name in self._provider_names if name not in present]:
            raise BrokenInstallation(
                f"provider {quoted(missing)} is missing: {what} {quoted(present)}"
            )


def _has_cuda_library() -> bool:
    """As in a build from conda or for a Jetson, which may have any name."""
    spec = find_spec("onnxruntime")
    folders = spec.submodule_search_locations or () if spec else ()
    return any(any(Path(folder).glob("capi/*onnxruntime_providers_cuda.*")) for folder in folders)


def check_optimization(level: str) -> None:
    if level not in _LEVELS:
        raise ValueError(unknown_name("optimization", level, _LEVELS))


def less_optimised(optimization: str, fault: Fault) -> Iterator[Alternative]:
    # A refusal is seldom the optimiser's, and one trial shows whether it is.
    is_refusal = (fault.stage, fault.cause) == (Stage.LOAD, Cause.ERROR)
    if optimization not in ("basic", "none") and not is_refusal:
        yield Alternative({"optimization": "basic"}, SLOWER)
    if optimization != "none":
        yield Alternative({"optimization": "none"}, SLOWER)


def _start(providers: Sequence[str], environment: Mapping[str, str]) -> Any:
    os.environ.update(environment)
    import onnxruntime

    # Or it misses the CUDA, cuDNN and TensorRT that pip has installed.
    if {CUDA, *_TENSORRT} & {*providers} and hasattr(onnxruntime, "preload_dlls"):  # since 1.21
        onnxruntime.preload_dlls()
    for name in providers:
        if name in _TENSORRT and find_spec(_TENSORRT[name]):
            import_module(_TENSORRT[name])
    return onnxruntime


def _options(optimization: str, libraries: Sequence[Any]) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    level = getattr(onnxruntime.GraphOptimizationLevel, _LEVELS[optimization])
    options.graph_optimization_level = level
    for library in libraries:
        options.register_custom_ops_library(os.fspath(library))
    return options


def _session(path: str, options: Any, providers: Sequence[Sequence[Any]]) -> Any:
    import onnxruntime

    pairs = list(map(tuple, providers))
    session = onnxruntime.InferenceSession(path, options, pairs, enable_fallback=False)
    session.disable_fallback()  # an older release ignores the keyword above
    return session


def _load(
    path: str,
    feed: Any,
    enter: Callable[[str], None],
    *,
    providers: Sequence[Sequence[Any]],
    optimization: str,
    libraries: Sequence[str],
    environment: Mapping[str, str],
) -> Callable[[Any], Any]:
    _start([name for name, _ in providers], environment)
    options = _options(optimization, libraries)
    enter("load")
    session = _session(path, options, providers)
    return lambda feed: session.run(None, feed)


def refusal(error: Exception) -> Refusal:
    for what, pattern in _TOO_NEW.items():
        if versions := pattern.search(str(error)):
            needed, limit = versions.groups()
            message = f"the model has {what} {needed}; this onnxruntime takes up to {limit}"
            older = f"an export with opset={limit}, or a newer runtime"
            hint = older if what == "opset" else _TO_IR9 if limit == "9" else None
            return Refusal(message, about="version", hint=hint)
    found = _OPERATOR_IN_MESSAGE.search(str(error))
    operators = [name for name in found.groups() if name] if found else []
    message = _CPP_ORIGIN.sub("", _PREAMBLE.sub("", str(error)))
    node = _NODE_IN_MESSAGE.search(message)
    return Refusal(message, operators, node=node and node[1], spoils_process="CUDA" in message)


def _require_bytes(value: Any, dtype: str) -> None:
    if not hasattr(value, "tensor_size_in_bytes"):
        raise BackendUnavailable(f"this onnxruntime's Python API cannot pass {dtype} in or out")


def _to_value(array: Array) -> Any:
    from onnxruntime import OrtValue

    if not _FOREIGN_TYPE.search(array.dtype.name):
        return OrtValue.ortvalue_from_numpy(array)
    _require_bytes(OrtValue, array.dtype.name)
    from onnx.numpy_helper import from_array  # slow to import, and rarely needed

    tensor = from_array(array)
    value = OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, value.tensor_size_in_bytes())
    return value


def _to_array(value: Any, feed: Feed) -> Array:
    import numpy as np

    if not value.is_tensor():
        raise Refusal(f"an output is a {value.data_type()}, and only tensors can be compared")
    if not _FOREIGN_TYPE.search(value.data_type()):
        array: Array = value.numpy()
        # An output may lie in an input's memory, which it does not keep alive.
        return array.copy() if any(np.may_share_memory(array, x) for x in feed.values()) else array
    _require_bytes(value, value.data_type())
    import onnx

    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = onnx.TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=data)
    return onnx.numpy_helper.to_array(tensor)

"""OpenVINO."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.environment import installed_version
from ..core.result import Cell, Runtime
from ..core.text import quoted
from .base import Array, BrokenInstallation, Feed, Refusal
from .builtin import BuiltinBackend

# The places in OpenVINO's source that an error has passed through.
_CPP_ORIGIN = re.compile(r"(Exception from|Check 'false' failed at) \S+:\d+:\s*| at src/\S+:\d+")
_UNCONVERTED = re.compile(r"(?:(?:rule found for|ONNX) operations|Conversion is failed for): (.*)")
_NODE_IN_MESSAGE = re.compile(r"<Node\(\w+\): (.*?)>'|node with name '([^']+)'")


@dataclass(frozen=True, kw_only=True)
class OpenVinoBackend(BuiltinBackend):
    """OpenVINO, in the graph's own precision."""

    device: str = "CPU"

    distributions = ("openvino",)
    _modules = ("openvino",)
    _takes_any_gpu = False

    def start(self) -> Runtime:
        import onnx  # noqa: F401 (now, while the first model is still being exported)

        openvino = _openvino()
        devices = openvino.Core().available_devices
        kind = re.split(r"[.:]", self.device)[0]
        if kind not in ("AUTO", "HETERO", "MULTI", *(name.partition(".")[0] for name in devices)):
            raise BrokenInstallation(f"device '{self.device}' is missing: it has {quoted(devices)}")
        return Runtime("openvino", installed_version("openvino") or openvino.__version__)

    def load(self, path: Path) -> Any:
        return _in_words(_read, str(path))

    def compile(self, loaded: Any, feeds: Sequence[Feed]) -> Any:
        return _in_words(_compile, *loaded, self.device)

    def run(self, engine: Any, feed: Feed) -> Sequence[Array]:
        outputs: Sequence[Array] = _in_words(engine, feed)
        return outputs

    @property
    def _needs_feeds(self) -> bool:
        return False

    def _load_options(self, cell: Cell, feeds: Sequence[Feed]) -> dict[str, Any]:
        return {"device": self.device}


def _in_words(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except RuntimeError as error:
        message = _CPP_ORIGIN.sub("", str(error))
        listed = (name for names in _UNCONVERTED.findall(message) for name in names.split(", "))
        operators = [re.sub(r".*\.|-\d+$", "", name.strip()) for name in listed]
        node = _NODE_IN_MESSAGE.search(message)
        # Its summary says most, and comes after a log that may be long.
        details, _, summary = message.partition("\nSummary:\n")
        details = re.sub(r"FrontEnd API failed .*\n|Model wasn't fully converted.*\n?", "", details)
        message = f"{summary.strip()}\n{details}".replace("-- ", "").strip()
        raise Refusal(message, operators, node=node and (node[1] or node[2])) from error


def _openvino() -> Any:
    # Or the mere import would send usage statistics over the network.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def _read(path: str) -> tuple[Any, list[str]]:
    """The model, and the graph's names for its inputs, which OpenVINO does not always keep."""
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    weights = {weight.name for weight in graph.initializer}
    names = [value.name for value in graph.input if value.name not in weights]
    model = _openvino().Core().read_model(path)
    if len(model.inputs) != len(names):  # some releases drop those that are not used
        sources = {name: name for name in names}
        for node in graph.node:  # an input that is only passed on may have the name of its copy
            if node.input and node.input[0] in sources:
                sources[node.output[0]] = sources[node.input[0]]
        names = [sources[min(port.names)] for port in model.inputs]
    return model, names


def _compile(model: Any, names: Sequence[str], device: str) -> Callable[[Any], Any]:
    import numpy as np

    openvino = _openvino()
    bfloat16 = openvino.Type.bf16  # which it keeps in NumPy's float16
    # Left to itself, it computes in half precision wherever the device can.
    settings = {"EXECUTION_MODE_HINT": "ACCURACY"}
    if device == "CPU" and (threads := os.environ.get("OMP_NUM_THREADS")):
        settings |= {"INFERENCE_NUM_THREADS": threads.split(",")[0], "ENABLE_CPU_PINNING": "NO"}
    compiled = openvino.Core().compile_model(model, device, settings)
    request = compiled.create_infer_request()

    def tensor(array: Any) -> Any:
        array = np.array(array, str if array.dtype == object else None, order="C")
        if array.dtype.name == "bfloat16":
            return openvino.Tensor(array.view("float16"), list(array.shape), bfloat16)
        return array

    def run(feed: Any) -> Any:
        # On one thread, a plain call drops an error and returns the outputs of the call before.
        request.start_async([tensor(feed[name]) for name in names], share_inputs=True)
        request.wait()
        results = request.results
        return [
            results[at].view("bfloat16") if port.element_type == bfloat16 else results[at]
            for at, port in enumerate(compiled.outputs)
        ]

    return run


def _load(path: str, feed: Any, enter: Callable[[str], None], *, device: str) -> Any:
    _openvino()
    enter("load")
    model, names = _read(path)
    enter("compile")
    return _compile(model, names, device)

"""Choosing between TensorRT and TensorRT-RTX, and holding the one that a process has loaded."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ...core.environment import installed_version
from ...core.machine import own_share
from ...core.result import BackendUnavailable, Runtime
from ..base import BrokenInstallation, Refusal
from ..gpu import Gpu, NoGpu, claim_gpu

CLASSIC, RTX = "tensorrt", "tensorrt_rtx"
_CUDA_TROUBLE = re.compile(r"cuda (runtime|driver|error)|cudaError|out of ?memory", re.IGNORECASE)
_CALL_FOR_GPU = re.compile(r"cuda ?(runtime|driver|error)", re.IGNORECASE)
# Without a GPU, RTX adds this to refusals of any kind, in its log and in the parser's errors.
_SPURIOUS_CUDA_ERROR = re.compile(r" ?\[\S*catchCudaError.*?\(cudaError [^()]*\)\)")
# RTX's words for what it builds for other GPUs, but not for this one.
_LIMIT_OF_GPU = re.compile(
    r"Cannot compile (?:operation .* for \w+ \(SM\d+\): |for target\(s\) \S+ because )"
    r"(.+? is not (?:currently )?supported|the model contains HW-specific datatypes[^.]*)"
)


@dataclass(frozen=True)
class Library:
    trt: Any
    logger: Any  # one for the process: TensorRT keeps the first without holding a reference
    errors: list[str]  # what was logged as an error since it was last cleared
    runtime: Runtime

    @property
    def is_rtx(self) -> bool:
        return self.runtime.edition == "RTX"

    def failure(
        self, message: str, operators: Sequence[str] = (), node: str | None = None
    ) -> Exception:
        """The exception for a step that failed, with the reason that only the logger heard."""
        errors = self.errors
        if self.runtime.cannot_run:
            message, *errors = (_SPURIOUS_CUDA_ERROR.sub("", text) for text in (message, *errors))
            errors = [line for line in errors if line]
            if errors and _CALL_FOR_GPU.search(errors[0]):  # the later ones only follow from it
                what = ", ".join(operators) or "this graph"
                return BackendUnavailable(f"TensorRT needs a GPU to take {what}: {errors[0]}")
        elif self.is_rtx and (limit := _LIMIT_OF_GPU.search("\n".join(errors))):
            return BackendUnavailable(
                f"a limit of this GPU, not of the model: TensorRT-RTX refuses it on "
                f"{self.runtime.gpu}: {limit[1]}. Use a newer GPU, or pip install tensorrt"
            )
        logged = [line for line in dict.fromkeys(errors) if line not in message]
        text = message if operators else "\n".join([message, *logged])
        spoiled = not self.runtime.cannot_run and _CUDA_TROUBLE.search("\n".join([text, *logged]))
        return Refusal(text, operators, node=node, spoils_process=bool(spoiled))


@cache
def load_library(plugin_libraries: tuple[str, ...] = ()) -> Library:
    gpu, cannot_run = None, None
    try:
        gpu = claim_gpu(own_share()[0])
    except NoGpu as reason:
        cannot_run = str(reason)
    module = CLASSIC if gpu and find_spec(CLASSIC) else RTX
    if module == RTX and not find_spec(RTX):
        raise BackendUnavailable(
            f"tensorrt needs a GPU ({cannot_run}). To build without one: pip install tensorrt-rtx"
        )
    if gpu and (too_old := _driver_problem(module, gpu)):
        raise BrokenInstallation(too_old)
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1" if module == RTX else "0"
    trt = import_module(module)
    if gpu and module == RTX:
        cannot_run = _missing_target(trt, gpu)
    errors: list[str] = []
    logger = _make_logger(trt, errors)
    for path in plugin_libraries:
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)  # loading registers its plugins
    trt.init_libnvinfer_plugins(logger, "")
    runtime = Runtime(
        module.replace("_", "-"),
        trt.__version__,
        "RTX" if module == RTX else None,
        cannot_run,
        str(gpu) if gpu else None,
    )
    library = Library(trt, logger, errors, runtime)
    if not cannot_run:
        _check_can_execute(library)
    return library


def _driver_problem(module: str, gpu: Gpu) -> str | None:
    built_for = [major for major in (12, 13) if installed_version(f"{module}_cu{major}_libs")]
    if built_for and gpu.cuda_version < 1000 * min(built_for):
        return (
            f"driver too old: {module} is built for CUDA {min(built_for)}, and this is {gpu}. "
            f"Upgrade the driver, or install {module}-cu{gpu.cuda_version // 1000}"
        )
    return None


def _missing_target(trt: Any, gpu: Gpu) -> str | None:
    if hasattr(trt.ComputeCapability, f"SM{gpu.capability.replace('.', '')}"):
        return None
    return (
        f"unsupported GPU: TensorRT-RTX has no target for {gpu.name} (SM {gpu.capability}), "
        "whatever the model; pip install tensorrt"
    )


def _check_can_execute(library: Library) -> None:
    """Fail once and for all here, rather than in a stage where a gap could excuse it."""
    try:
        library.trt.Builder(library.logger)
    except TypeError as error:  # how the bindings report a null pointer
        raise BrokenInstallation("\n".join(["TensorRT cannot start", *library.errors])) from error
    try:
        from polygraphy import cuda

        cuda.wrapper()
    except (ImportError, OSError) as error:
        remedy = "pip install polygraphy nvidia-cuda-runtime-cu12"
        raise BrokenInstallation(f"engines cannot be run ({error}): {remedy}") from error


def _make_logger(trt: Any, errors: list[str]) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                errors.append(message)
            if int(severity) <= int(trt.ILogger.Severity.WARNING):
                print(message, file=sys.stderr)

    return Logger()

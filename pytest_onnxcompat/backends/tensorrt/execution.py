"""Running an engine through Polygraphy's runner, on one context for as long as the engine lives."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping
from typing import Any

from ..base import Array, Feed
from .library import Library


class Execution:
    def __init__(self, library: Library, engine: Any) -> None:
        from polygraphy.backend.trt import TrtRunner

        runtime_config = None
        if library.is_rtx:
            # By default a new shape runs on fallback kernels while its own are being compiled,
            # so those that a deployment ends up with would never be checked.
            runtime_config = engine.create_runtime_config()
            runtime_config.dynamic_shapes_kernel_specialization_strategy = (
                library.trt.DynamicShapesKernelSpecializationStrategy.EAGER
            )
            context = engine.create_execution_context(runtime_config)
        else:
            context = engine.create_execution_context()
        if context is None:
            raise RuntimeError("no execution context could be made")
        library.errors.clear()  # like a build, this may log errors and succeed
        self._errors = library.errors
        self._inputs: Feed = {}
        self._runner = TrtRunner(context)
        self._runner.activate()
        weakref.finalize(self, _free, self._runner, runtime_config, engine)

    def run(self, inputs: Feed, output_dtypes: Mapping[str, str]) -> dict[str, Array]:
        # The runner tells TensorRT of a shape input only when its address changes. Holding on to
        # the arrays keeps the next call's from being allocated in the same place.
        self._inputs = inputs
        # The runner knows bfloat16 only in torch tensors, so it is left to move mere bytes.
        inputs = {n: x.view("float16") if x.dtype == "bfloat16" else x for n, x in inputs.items()}
        raw = self._runner.infer(inputs, check_inputs=False, return_raw_buffers=True)
        if self._errors:
            raise RuntimeError("TensorRT logged an error, so the outputs cannot be trusted")
        # Copied at once: the runner owns these buffers, and reuses them.
        return {name: _copy(raw[name], dtype) for name, dtype in output_dtypes.items()}


def _free(runner: Any, *must_outlive_context: object) -> None:
    from polygraphy.cuda import DeviceArray

    # The runner frees the inputs' device memory, but not the outputs'.
    for buffer in runner.output_allocator.buffers.values():
        if isinstance(buffer, DeviceArray):
            buffer.free()
    runner.deactivate()


def _copy(output: Any, dtype: str) -> Array:
    import numpy as np

    return np.frombuffer(output.array, dtype, math.prod(output.shape)).reshape(output.shape).copy()
